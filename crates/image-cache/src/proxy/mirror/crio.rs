//! Keeps CRI-O's drop-in written, with the repositories that the cache knows. [`node_runtime::crio`]
//! writes it.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use anyhow::Context;
use controller_kit::{Process, watch::Cache};
use kuik_core::{Repo, api::cache::Repository, probe, rewrite::Proxy};
use node_runtime::crio::{self, Directories};
use oci_serve::file::blocking;
use tokio::{
    sync::Notify,
    time::{sleep, timeout},
};

use super::{RESCAN, bypass::Reach};

/// CRI-O reads all its files again after each write, so changes that come together share one.
const GATHER: Duration = Duration::from_secs(1);

/// Runs until shutdown, and then removes the file.
pub async fn run(
    process: &Process,
    directories: &Directories,
    port: u16,
    reach: &Reach,
    written: &Notify,
) -> anyhow::Result<()> {
    let repositories = Cache::<Repo>::default();
    let changed = Arc::new(Notify::new());
    let notifier = changed.clone();
    repositories.on_change(move |_, old, new| {
        if old != new {
            notifier.notify_one();
        }
    });
    repositories.watch(process, |object: Repository| object.spec.name.parse().ok());

    let gate = process.health.gate("CRI-O's registries");
    let mut logged = BTreeSet::new();
    process
        .shutdown
        .run_until_cancelled(repositories.synced())
        .await;
    // A write is never cut short by the shutdown, since it could then undo the removal.
    while !process.shutdown.is_cancelled() {
        let mut repos: BTreeSet<Repo> = repositories
            .values()
            .iter()
            .map(|repo| Repo::clone(repo))
            .collect();
        repos.extend(probe::REPOSITORY.parse::<Repo>().ok());
        let owned = directories.clone();
        match blocking(move || crio::configure(&owned, &Proxy::new(port), &repos)).await {
            Ok(outcome) => {
                for problem in outcome.skipped.difference(&logged) {
                    tracing::info!("{problem}");
                }
                logged = outcome.skipped;
                reach.set(outcome.mirrored);
                written.notify_one();
                gate.open();
            }
            Err(error) => gate.close(format!(
                "cannot write {}: {error}",
                directories.own_file().display()
            )),
        }
        let next_round = async {
            if timeout(RESCAN, changed.notified()).await.is_ok() {
                sleep(GATHER).await;
            }
        };
        process.shutdown.run_until_cancelled(next_round).await;
    }

    let owned = directories.clone();
    let removal = blocking(move || crio::remove(&owned)).await;
    removal.with_context(|| format!("cannot remove {}", directories.own_file().display()))
}
