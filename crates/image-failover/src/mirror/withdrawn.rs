//! Deletes the copies of withdrawn content, and tells each withdrawal of those that are left.
//!
//! A copy goes with its signatures, and with those manifests of its index that no other image lists.
//! What a tag stood for before is still in the registry under its digest, and goes too.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use controller_kit::{Process, describe, has_code};
use kuik_core::{
    Digest, ImageRef, Reference, Repo,
    api::{
        failover::ImageCopy,
        withdrawal::{ImageWithdrawalStatus, REMOVED_FROM_MIRRORS},
    },
    text::some_of,
};
use oci_registry::{Content, Error};
use parking_lot::Mutex;
use tokio::time::sleep;
use withdrawals::{Withdrawals, set_condition};

use super::{clean_up, destination::Mirror, error::FillError, ownership};
use crate::{copies::Copies, source::Sources, usage::Uses};

/// How often the records in memory are compared with the statuses.
const REPORT_INTERVAL: Duration = Duration::from_secs(1);
const RETRY: Duration = Duration::from_secs(30);

pub struct Remover {
    process: Process,
    withdrawals: Withdrawals,
    sources: Sources,
    copies: Copies,
    /// The earlier contents of tags that have been looked for, and are not ours to delete any more.
    settled: Arc<Mutex<HashSet<ImageRef>>>,
    /// Why the last try in a repository has failed.
    failures: Mutex<HashMap<Repo, String>>,
}

impl Remover {
    pub fn new(process: Process, uses: &Uses, copies: Copies) -> Self {
        let settled = Arc::new(Mutex::new(HashSet::new()));
        // What is lifted may be copied again.
        let to_clear = settled.clone();
        uses.withdrawals.on_change(move || to_clear.lock().clear());
        Self {
            process,
            withdrawals: uses.withdrawals.clone(),
            sources: uses.sources.clone(),
            copies,
            settled,
            failures: Mutex::default(),
        }
    }

    /// Gives the time after which to try again, if something is left. With nothing withdrawn in the
    /// repository, it sends no request.
    pub async fn remove_from(&self, mirror: &Mirror<'_>) -> Option<Duration> {
        let repo = mirror.records.repo;
        if self.withdrawals.is_empty() || !mirror.source.targets_for(repo).contains(repo) {
            return None;
        }
        let Err(error) = self.try_remove_from(mirror).await else {
            self.failures.lock().remove(repo);
            return None;
        };
        self.failures.lock().insert(repo.clone(), error.to_string());
        Some(RETRY)
    }

    async fn try_remove_from(&self, mirror: &Mirror<'_>) -> Result<(), FillError> {
        let records = mirror.records;
        let mut earlier_contents = BTreeSet::new();
        let mut due = Vec::new();
        for (name, copy) in records.all() {
            earlier_contents.extend(self.earlier_contents(&name, &copy));
            if self.withdrawals.of_copy(&copy).is_some() {
                due.push((name, copy));
            }
        }

        // Signatures come last, so that no image is left without its own if this is cut short.
        due.sort_by_key(|(_, copy)| copy.attached_to.is_some());
        for (name, copy) in &due {
            let found = mirror.look_up(&name.reference()).await?;
            if let Some(found) = found.filter(|found| ownership::is_ours(Some(copy), found)) {
                // A withdrawn image that was only about to be written has not replaced the good one.
                let written = ImageCopy {
                    digest: Some(found.to_string()),
                    pending: None,
                    ..copy.clone()
                };
                if self.withdrawals.of_copy(&written).is_none() {
                    records.set(name, &written)?;
                    continue;
                }
                delete(mirror, &found).await?;
            }
            records.forget(name)?;
            records.progress.forget_attempt(mirror.source, name);
        }

        for name in earlier_contents {
            if let Some(found) = mirror.look_up(&name.reference()).await?
                && !held_by_tags(mirror).await?.contains(&found)
            {
                delete(mirror, &found).await?;
            }
            self.settled.lock().insert(name);
        }
        Ok(())
    }

    /// The withdrawn digests that a copy's tag may have stood for, each with its repository.
    fn earlier_contents(&self, name: &ImageRef, copy: &ImageCopy) -> Vec<ImageRef> {
        let digests = copy.stands_for.iter().filter_map(|text| text.parse().ok());
        digests
            .map(|digest| name.repo().image(Reference::Digest(digest)))
            .filter(|earlier| self.withdrawals.of_name(earlier).is_some())
            .filter(|earlier| !self.settled.lock().contains(earlier))
            .collect()
    }

    /// Never returns.
    pub async fn keep_reporting(&self) {
        loop {
            sleep(REPORT_INTERVAL).await;
            if let Err(error) = self.report().await
                && !has_code(&error, 409)
            {
                tracing::warn!("cannot report on a withdrawal: {}", describe(&error));
                sleep(RETRY).await;
            }
        }
    }

    async fn report(&self) -> kube::Result<()> {
        let declared = &self.withdrawals.declared;
        // One that comes after the records were read waits for the next round.
        let keys = declared.keys();
        if keys.is_empty() {
            return Ok(());
        }
        let left = self.copies_left();
        for withdrawal in keys.iter().filter_map(|key| declared.get(key)) {
            let copies = left.get(&withdrawal.digest).cloned().unwrap_or_default();
            let describe = |status: &mut _| self.describe(&copies, status);
            self.withdrawals
                .update_status(&self.process, &withdrawal, describe)
                .await?;
        }
        Ok(())
    }

    /// By the digest that their withdrawal names.
    fn copies_left(&self) -> HashMap<Digest, BTreeSet<ImageRef>> {
        let mut left = HashMap::<_, BTreeSet<_>>::new();
        let keys = self.sources.keys();
        for source in keys.iter().filter_map(|key| self.sources.get(key)) {
            self.copies.read(&source, |records| {
                for (name, copy) in records {
                    let Ok(name) = name.parse::<ImageRef>() else {
                        continue;
                    };
                    let earlier = self.earlier_contents(&name, copy).into_iter();
                    let earlier = earlier.map(|name| (self.withdrawals.of_name(&name), name));
                    for (withdrawal, name) in
                        earlier.chain([(self.withdrawals.of_copy(copy), name)])
                    {
                        if let Some(withdrawal) = withdrawal {
                            left.entry(withdrawal.digest.clone())
                                .or_default()
                                .insert(name);
                        }
                    }
                }
            });
        }
        left
    }

    fn describe(&self, copies: &BTreeSet<ImageRef>, status: &mut ImageWithdrawalStatus) {
        let names: BTreeSet<_> = copies.iter().map(ToString::to_string).collect();
        status.mirrors = Some((&names).into());
        let failures = self.failures.lock();
        let failure = copies.iter().find_map(|copy| failures.get(copy.repo()));
        let listed = some_of(&names, 5);
        let (reason, message) = match failure {
            _ if names.is_empty() => ("Removed", "no source has a copy of it".into()),
            Some(why) => ("DeletionFailed", format!("cannot delete {listed}: {why}")),
            None => (
                "CopiesLeft",
                format!("these go once a source fills their repositories: {listed}"),
            ),
        };
        set_condition(
            status,
            REMOVED_FROM_MIRRORS,
            names.is_empty(),
            reason,
            &message,
        );
    }
}

async fn held_by_tags(mirror: &Mirror<'_>) -> Result<BTreeSet<Digest>, FillError> {
    clean_up::held_by_other_tags(mirror, &clean_up::Copies::new()).await
}

/// Deletes a manifest with each of its tags, and then what only it has listed.
async fn delete(mirror: &Mirror<'_>, digest: &Digest) -> Result<(), FillError> {
    let remote = mirror.remote().await?;
    let manifest = remote.manifest(&Reference::Digest(digest.clone())).await;
    let content = manifest.map_err(FillError::Write)?.content;
    mirror.delete(digest).await?;
    mirror.shared.counters.deletions.inc();
    tracing::info!("deleted {}@{digest}, which is withdrawn", remote.repo());

    let Content::Index(children) = content else {
        return Ok(());
    };
    let held = held_by_tags(mirror).await?;
    for child in children.iter().map(|child| &child.descriptor.digest) {
        if held.contains(child) {
            continue;
        }
        match mirror.delete(child).await {
            Ok(()) | Err(FillError::Write(Error::NotFound { .. })) => {}
            Err(error) => return Err(error),
        }
    }
    Ok(())
}
