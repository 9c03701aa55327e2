//! Records withdrawals in the store, and removes what they cover.
//!
//! Each cluster writes a file for each of its withdrawals, and deletes it when that is lifted. The
//! files of other clusters bind this one too, since they share the content. When such a cluster has
//! gone, this one creates its ImageWithdrawals again, and so can lift them.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
    time::Duration,
};

use cache_client::cached_images::create_named;
use controller_kit::{explain, watch::Key};
use kube::{Api, ResourceExt};
use kuik_core::{
    Digest,
    api::withdrawal::{
        ImageWithdrawal, ImageWithdrawalSpec, ImageWithdrawalStatus, REMOVED_FROM_CACHE,
    },
    conditions,
};
use oci_registry::Manifest;
use serde::{Deserialize, Serialize};
use tokio::{
    sync::{Mutex, watch},
    time::{sleep, timeout},
};
use withdrawals::{Withdrawal, Withdrawals, platform_manifests, set_condition, survey};

use super::Holds;
use crate::store::{IndexedImage, Reason, WithdrawalKey};

/// Changes are gathered for this long.
const GATHER: Duration = Duration::from_millis(100);
const RETRY: Duration = Duration::from_secs(1);

/// A withdrawal's file. Its JSON is part of the store's format.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct WithdrawalFile {
    name: String,
    spec: ImageWithdrawalSpec,
    /// These are kept here, since the index that lists them is about to be deleted.
    manifests: BTreeSet<Digest>,
}

impl WithdrawalFile {
    fn to_withdrawal(&self) -> Option<Withdrawal> {
        Some(Withdrawal {
            manifests: self.manifests.iter().cloned().collect(),
            ..Withdrawal::of(ImageWithdrawal::new(&self.name, self.spec.clone()))?
        })
    }
}

/// What the store has recorded.
#[derive(Default)]
struct Files {
    contents: HashMap<WithdrawalKey, WithdrawalFile>,
    /// The version that each was read at.
    versions: HashMap<WithdrawalKey, String>,
}

pub struct Withdrawer {
    holds: Arc<Holds>,
    withdrawals: Withdrawals,
    changes: watch::Receiver<()>,
    /// How often the store is looked at while nothing changes.
    interval: Duration,
    /// This is locked across requests, so that no listing is older than a write of this process.
    files: Mutex<Files>,
}

/// What every replica does.
impl Withdrawer {
    pub fn new(holds: Arc<Holds>, interval: Duration) -> Arc<Self> {
        let withdrawals = holds.demand.withdrawals.clone();
        Arc::new(Self {
            holds,
            changes: withdrawals.changes(),
            withdrawals,
            interval,
            files: Mutex::default(),
        })
    }

    /// Never returns.
    pub async fn keep_following_store(&self) {
        let mut changes = self.changes.clone();
        loop {
            // A change and the end of the interval both lead to a look.
            let _ = timeout(self.interval, changes.changed()).await;
            sleep(GATHER).await;
            self.follow_store().await;
        }
    }

    /// Learns what the store has recorded, and lets go of withdrawn content that this replica pins.
    pub async fn follow_store(&self) {
        // What was known stands, and a store that cannot be read is reported by its own check.
        if let Err(error) = self.try_follow_store().await {
            tracing::debug!(%error, "cannot read the store's withdrawals");
        }
    }

    async fn try_follow_store(&self) -> std::io::Result<()> {
        let store = &self.holds.store;
        let mut files = self.files.lock().await;
        let versions = store.withdrawals().await?;
        files.contents.retain(|key, _| versions.contains_key(key));
        for (key, version) in &versions {
            if files.versions.get(key) != Some(version)
                && let Some(file) = store.read_withdrawal(key).await?
            {
                files.contents.insert(key.clone(), file);
            }
        }
        files.versions = versions;
        self.publish(&files);
        drop(files);
        store
            .drop_retired(|record| self.withdrawals.of_record(record).is_some())
            .await
    }

    /// This cluster's own files count only until its ImageWithdrawals are known.
    fn publish(&self, files: &Files) {
        let recorded = &self.withdrawals.recorded;
        let is_listed = self.withdrawals.declared.is_installed();
        let own = self.holds.cluster.get().filter(|_| is_listed);
        let mut outdated: BTreeSet<Key> = recorded.keys().into_iter().collect();
        for (file_key, file) in &files.contents {
            if own.is_none_or(|own| own != file_key.cluster())
                && let Some(withdrawal) = file.to_withdrawal()
            {
                let key = Key::global(&file_key.name);
                outdated.remove(&key);
                recorded.insert(&key, withdrawal);
            }
        }
        for key in &outdated {
            recorded.remove(key);
        }
    }
}

/// What the leader does.
impl Withdrawer {
    /// Never returns.
    pub async fn lead(&self) {
        let process = &self.holds.process;
        let surveying = survey::keep_reporting(process, &self.withdrawals, self.changes.clone());
        tokio::join!(self.keep_acting(), surveying);
    }

    async fn keep_acting(&self) {
        let mut changes = self.changes.clone();
        loop {
            // Content is removed also where a store that is full takes no record of that.
            let recorded = self.record().await;
            let removed = self.remove_images().await;
            let reported = self.report().await;
            let mut pause = self.interval;
            if let Err(error) = recorded.and(removed).and(reported) {
                tracing::warn!("a withdrawal is not carried out yet: {}", explain(&error));
                pause = RETRY;
            }
            let _ = timeout(pause, changes.changed()).await;
            sleep(GATHER).await;
        }
    }

    async fn record(&self) -> anyhow::Result<()> {
        let declared = &self.withdrawals.declared;
        let mut files = self.files.lock().await;
        if !declared.is_installed() || (declared.len() == 0 && files.contents.is_empty()) {
            return Ok(());
        }
        let store = &self.holds.store;
        self.holds.join().await?;
        let own = self.holds.cluster().await?;

        let mut wanted = HashMap::new();
        for withdrawal in declared.values() {
            let key = WithdrawalKey::new(own, &withdrawal.digest);
            let mut manifests = self.manifests_of(&withdrawal).await?;
            let earlier = files.contents.get(&key);
            manifests.extend(earlier.into_iter().flat_map(|file| file.manifests.clone()));
            wanted.entry(key).or_insert(WithdrawalFile {
                name: withdrawal.object.name_any(),
                spec: withdrawal.object.spec.clone(),
                manifests,
            });
        }
        for (key, file) in &wanted {
            if files.contents.get(key) != Some(file) {
                store.write_withdrawal(key, file).await?;
                files.contents.insert(key.clone(), file.clone());
            }
        }

        let mut has_gone = HashMap::new();
        for (key, file) in files.contents.clone() {
            let cluster = key.cluster();
            let is_obsolete = if cluster == own {
                !wanted.contains_key(&key)
            } else {
                if !has_gone.contains_key(cluster) {
                    has_gone.insert(cluster.to_owned(), self.has_gone(cluster).await?);
                }
                has_gone[cluster] && self.inherit(&file, own, &wanted).await?
            };
            if is_obsolete {
                store.delete_withdrawal(&key).await?;
                files.contents.remove(&key);
            }
        }
        self.publish(&files);
        Ok(())
    }

    /// What is known of the platforms of a withdrawn index, from the store or from a withdrawal.
    async fn manifests_of(&self, withdrawal: &Withdrawal) -> anyhow::Result<BTreeSet<Digest>> {
        let digest = &withdrawal.digest;
        let mut manifests: BTreeSet<_> = withdrawal.manifests.iter().cloned().collect();
        for other in self.withdrawals.recorded.find(digest) {
            if other.digest == *digest {
                manifests.extend(other.manifests.iter().cloned());
            }
        }
        let images = self.holds.store.index.naming(digest);
        if let Some(image) = images.iter().find(|image| image.root == *digest)
            && let Some(root) = self.root_of(image).await?
        {
            manifests.extend(platform_manifests(&root).into_iter().cloned());
        }
        Ok(manifests)
    }

    async fn root_of(&self, image: &IndexedImage) -> anyhow::Result<Option<Manifest>> {
        let bytes = self.holds.store.manifest(&image.root).await?;
        let (Some(bytes), Some(entry)) = (bytes, image.manifests.get(&image.root)) else {
            return Ok(None);
        };
        // What an import has brought may be no manifest, and then lists none.
        Ok(Manifest::parse(image.root.clone(), Some(&entry.media_type), bytes).ok())
    }

    async fn has_gone(&self, cluster: &str) -> anyhow::Result<bool> {
        let is_known = self.holds.store.clusters().await?.contains_key(cluster);
        Ok(!is_known || self.holds.succeeded_at(cluster).await?.is_some())
    }

    /// Creates the withdrawal of a cluster that has gone. Tells whether it is recorded as ours.
    async fn inherit(
        &self,
        file: &WithdrawalFile,
        own: &str,
        recorded: &HashMap<WithdrawalKey, WithdrawalFile>,
    ) -> anyhow::Result<bool> {
        let Some(digest) = file.spec.digest() else {
            return Ok(true);
        };
        if recorded.contains_key(&WithdrawalKey::new(own, &digest)) {
            return Ok(true);
        }
        let process = &self.holds.process;
        let api = Api::all(process.client.clone());
        let make = |name: &str| ImageWithdrawal::new(name, file.spec.clone());
        let is_same = |other: &ImageWithdrawal| other.spec.digest().as_ref() == Some(&digest);
        create_named(&api, process.name, &file.name, make, is_same).await?;
        Ok(false)
    }

    /// No hold keeps a withdrawn image, whichever cluster has it.
    async fn remove_images(&self) -> anyhow::Result<()> {
        let store = &self.holds.store;
        let Withdrawals { declared, recorded } = &self.withdrawals;
        for digest in declared.index_keys().iter().chain(&recorded.index_keys()) {
            for version in store.index.naming(digest) {
                let image = &version.image;
                let _lock = self.holds.locks.acquire(image.clone()).await;
                if !self.is_withdrawn(&version).await? {
                    continue;
                }
                // The name may stand for a good release by now.
                store.catch_up_on(image).await?;
                if store
                    .image(image)
                    .is_some_and(|stored| stored.root == version.root)
                {
                    self.holds.remove(image, Reason::Withdrawn).await?;
                    store.announce_change();
                }
            }
        }
        Ok(())
    }

    async fn is_withdrawn(&self, image: &IndexedImage) -> anyhow::Result<bool> {
        if self.withdrawals.of_record(image).is_some() {
            return Ok(true);
        }
        let root = self.root_of(image).await?;
        Ok(root.is_some_and(|root| self.withdrawals.of_manifest(&root).is_some()))
    }

    async fn report(&self) -> anyhow::Result<()> {
        let declared = &self.withdrawals.declared;
        for key in declared.keys() {
            let Some(withdrawal) = declared.get(&key) else {
                continue;
            };
            let own = WithdrawalKey::new(self.holds.cluster().await?, &withdrawal.digest);
            let file = self.files.lock().await.contents.get(&own).cloned();
            let is_stored = self.is_stored(&withdrawal).await?;
            let describe = |status: &mut ImageWithdrawalStatus| {
                let (reason, message) = match &file {
                    _ if is_stored => (
                        "StillStored",
                        "the cache does not serve it, and has yet to delete it",
                    ),
                    None => (
                        "NotRecorded",
                        "the cache does not have it, and has yet to record that in its store",
                    ),
                    Some(_) => (
                        "Removed",
                        "the cache does not have it, and will not fetch it",
                    ),
                };
                let is_removed = !is_stored && file.is_some();
                set_condition(status, REMOVED_FROM_CACHE, is_removed, reason, message);
                if let Some(file) = &file {
                    status.manifests = file.manifests.iter().map(ToString::to_string).collect();
                }
            };
            self.withdrawals
                .update_status(&self.holds.process, &withdrawal, describe)
                .await?;
        }
        Ok(())
    }

    /// The backend is asked until it has once said no, and again whenever an image has the digest.
    async fn is_stored(&self, withdrawal: &Withdrawal) -> anyhow::Result<bool> {
        let store = &self.holds.store;
        let status = withdrawal.object.status.as_ref();
        let was_removed = status
            .is_some_and(|status| conditions::is_true(&status.conditions, REMOVED_FROM_CACHE));
        if was_removed && !store.index.needs(&withdrawal.digest) {
            return Ok(false);
        }
        if store.has_content(&withdrawal.digest).await? {
            // A pull or another replica may have pinned it while its record was removed.
            store.empty_garbage().await?;
            return Ok(store.has_content(&withdrawal.digest).await?);
        }
        Ok(false)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// This is what a release has stored. Every later version must read it.
    #[test]
    fn a_stored_withdrawal_is_read() {
        let [index, platform] = ["index", "platform"].map(Digest::of);
        let stored = format!(
            r#"{{"name":"bad","spec":{{"image":"app:1@{index}","reason":"it mines"}},"manifests":["{platform}"]}}"#
        );
        let file: WithdrawalFile = serde_json::from_str(&stored).unwrap();
        let withdrawal = file.to_withdrawal().unwrap();
        assert_eq!(withdrawal.digests(), [platform, index]);
        assert!(withdrawal.to_string().ends_with("bad: it mines"));
    }
}
