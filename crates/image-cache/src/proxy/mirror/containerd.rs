//! Keeps containerd's `hosts.toml` files edited. [`node_runtime::hosts`] edits them.

use std::collections::HashSet;

use anyhow::Context;
use controller_kit::Process;
use node_runtime::hosts::{self, Directories, Findings, Mirror};
use oci_serve::file::blocking;
use tokio::{sync::Notify, time::sleep};

use super::RESCAN;

/// Runs until shutdown, and then takes the mirror out again.
pub async fn run(
    process: &Process,
    directories: &Directories,
    port: u16,
    written: &Notify,
) -> anyhow::Result<()> {
    keep_written(process, directories, port, written).await;
    for problem in configure(directories, Mirror::Removed).await?.skipped {
        tracing::warn!("{problem}");
    }
    Ok(())
}

/// Returns on shutdown, but never in the middle of a write, which could then undo the removal.
async fn keep_written(process: &Process, directories: &Directories, port: u16, written: &Notify) {
    let gate = process.health.gate("containerd's hosts");
    let mut logged = HashSet::new();
    while !process.shutdown.is_cancelled() {
        match configure(directories, Mirror::OnPort(port)).await {
            Ok(Findings { skipped, hidden }) => {
                for problem in skipped.difference(&logged) {
                    tracing::warn!("{problem}");
                }
                logged = skipped;
                if let Some(file) = hidden {
                    gate.close(format!(
                        "a default mirror would hide {}; move its directory to {}",
                        file.display(),
                        directories.hosts.display()
                    ));
                } else {
                    written.notify_one();
                    gate.open();
                }
            }
            Err(error) => gate.close(format!("{error:#}")),
        }
        process.shutdown.run_until_cancelled(sleep(RESCAN)).await;
    }
}

async fn configure(directories: &Directories, mirror: Mirror) -> anyhow::Result<Findings> {
    let owned = directories.clone();
    let outcome = blocking(move || hosts::configure(&owned, mirror)).await;
    outcome.with_context(|| format!("cannot write to {}", directories.hosts.display()))
}
