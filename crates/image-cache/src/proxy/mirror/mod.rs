//! The runtime's mirror: the proxy is containerd's first host for every registry while it runs.
//!
//! [`node_runtime::hosts`] edits the files. This keeps them edited, and reports on readiness what
//! stands in the way.

mod bypass;

use std::{collections::HashSet, time::Duration};

use anyhow::Context;
use controller_kit::Process;
use node_runtime::hosts::{self, Directories, Findings, Mirror};
use oci_serve::file::blocking;
use tokio::{sync::Notify, time::sleep};

use super::Requests;

/// How soon a directory or a file that someone adds gets the mirror too.
const RESCAN: Duration = Duration::from_secs(10);

/// Runs until shutdown, and then takes the mirror out again.
pub async fn run(
    process: &Process,
    node: &str,
    directories: &Directories,
    port: u16,
    requests: &Requests,
) -> anyhow::Result<()> {
    let detector = bypass::Detector::watch(process, node, &directories.hosts);
    let written = Notify::new();
    let detect = async {
        written.notified().await;
        detector.run(requests).await;
    };
    tokio::join!(
        process.shutdown.run_until_cancelled(detect),
        keep_written(process, directories, port, &written)
    );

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
