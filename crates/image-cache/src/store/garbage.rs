//! Which content may be deleted.
//!
//! Content is never deleted merely because no record lists it. A record may be unreadable, or still
//! on its way from a backup. So whoever may leave content behind first puts its record in
//! `garbage/`, and a collection looks at nothing else. [`super::collect`] then spares what another
//! image needs.

use std::{collections::HashSet, io, time::Duration};

use derive_more::Display;
use futures::{StreamExt, TryStreamExt};
use kuik_core::{Digest, ImageRef, record::Record};
use serde::{Deserialize, Serialize};

use super::{
    REQUESTS_AT_ONCE, Store,
    bucket_lease::SWEEPS,
    layout::{GARBAGE, name_hash, record_key},
};

/// Why an image's content leaves the store. The words are the labels of a metric.
#[derive(Clone, Copy, Debug, PartialEq, Display, Serialize, Deserialize)]
#[display(rename_all = "lowercase")]
#[serde(rename_all = "lowercase")]
pub enum Reason {
    Expired,
    Evicted,
    /// A person has deleted its CachedImage.
    Deleted,
    Withdrawn,
    /// Its name stands for other content now.
    Replaced,
    /// Its fill has not ended, and may never.
    Unfinished,
}

/// Each entry has a name of its own, so that none is deleted on the strength of an older one.
fn new_key(reason: Reason) -> String {
    format!("{GARBAGE}/{reason}-{:016x}.json", fastrand::u64(..))
}

fn digests_of(record: &Record) -> impl Iterator<Item = Digest> {
    record.content().map(|(digest, _)| digest.clone())
}

impl Store {
    /// Allows the deletion of a record's content. Gives the key of the entry.
    pub(super) async fn add_to_garbage(
        &self,
        record: &Record,
        reason: Reason,
    ) -> io::Result<String> {
        let key = new_key(reason);
        self.backend
            .write(&key, serde_json::to_vec(record)?.into())
            .await?;
        Ok(key)
    }

    /// Removes an image, and deletes the content that no other needs. Tells whether it was stored.
    pub async fn remove(&self, image: &ImageRef, reason: Reason) -> io::Result<bool> {
        let writing = self.listing.read().await;
        let was_stored = self
            .backend
            .rename(&record_key(image), new_key(reason))
            .await?;
        let stored = self.stop_serving(image);
        drop(writing);

        let mut content = self.end_grace_periods(|retired| retired.image == image);
        // The pin is dropped here, since the sweep spares whatever is pinned.
        if let Some(stored) = stored {
            content.extend(digests_of(&stored));
        }
        // The entry in `garbage/` stays, so the next collection finishes what fails here.
        if let Err(error) = self.sweep(content).await {
            tracing::warn!(%image, %error, "its content is left to the next collection");
        }
        self.drop_partials_of(image).await;
        Ok(was_stored)
    }

    pub(super) async fn drop_partials_of(&self, image: &ImageRef) {
        let name = name_hash(image);
        if let Err(error) = self.drop_partials(|other| other == name).await {
            tracing::warn!(%image, %error, "its partial downloads are left to the next collection");
        }
    }

    /// Deletes now what was kept of replaced images and of failed fills, but not those of `spared`.
    pub async fn drop_leftovers(&self, spared: &[ImageRef]) -> io::Result<()> {
        let content = self.end_grace_periods(|retired| !spared.contains(retired.image));
        self.sweep(content).await?;
        let spared: HashSet<_> = spared.iter().map(name_hash).collect();
        self.drop_partials(|name| !spared.contains(name)).await
    }

    /// Deletes the garbage. A replaced image has `grace_period` first. So has a failed fill, and the
    /// last one of an image in `awaited` is kept for its next attempt however long that takes.
    pub async fn collect(
        &self,
        grace_period: Duration,
        awaited: &HashSet<ImageRef>,
    ) -> io::Result<()> {
        let content = self.end_grace_periods(|retired| {
            let is_awaited = retired.is_last_failure && awaited.contains(retired.image);
            retired.kept_for >= grace_period && !is_awaited
        });
        self.sweep(content).await?;
        let awaited: HashSet<_> = awaited.iter().map(name_hash).collect();
        self.drop_partials(|name| !awaited.contains(name)).await?;

        self.empty_garbage().await?;
        if let Some(bucket) = self.bucket() {
            // Listing the leases deletes those of dead replicas.
            bucket.live_leases(SWEEPS).await?;
            bucket.abort_abandoned_uploads().await?;
        }
        Ok(())
    }

    /// Sweeps the content of each entry in `garbage/`, and deletes those that have served.
    pub async fn empty_garbage(&self) -> io::Result<()> {
        let entries = self.read_garbage().await?;
        if entries.is_empty() {
            return Ok(());
        }
        // An entry is written after its lease, so this shows every fill that has one of them.
        self.read_records().await?;
        let mut content = HashSet::new();
        let mut repos = HashSet::new();
        for (_, record) in &entries {
            content.extend(digests_of(record));
            repos.extend([record.image.repo().clone(), record.origin().clone()]);
        }
        // This is taken before the sweep, since content that loses its pin later has been spared.
        let mut undecided = content.clone();
        undecided.retain(|digest| self.is_pinned_for_now(digest));
        self.sweep(content.into_iter().collect()).await?;
        self.collect_grants(&repos).await?;

        for (key, record) in entries {
            // Of the entries that list such content, the first is enough.
            let kept = digests_of(&record).filter(|digest| undecided.remove(digest));
            if kept.count() == 0 {
                self.backend.delete(&key).await?;
            }
        }
        Ok(())
    }

    /// Whether a fill, a replaced image or a running pull needs this content.
    fn is_pinned_for_now(&self, digest: &Digest) -> bool {
        let owners = self.index.needing(digest);
        owners.iter().any(|owner| !self.is_served(owner))
    }

    /// The entries, by their keys and in the order of those. One that is unreadable allows nothing.
    async fn read_garbage(&self) -> io::Result<Vec<(String, Record)>> {
        let listed = self.backend.list(GARBAGE).await?;
        let mut keys: Vec<_> = listed
            .iter()
            .map(|file| format!("{GARBAGE}/{}", file.name))
            .collect();
        keys.sort();
        let read = |key: String| async move {
            let record = self.read_json(&key).await?;
            io::Result::Ok(record.map(|record| (key, record)))
        };
        let entries = futures::stream::iter(keys)
            .map(read)
            .buffered(REQUESTS_AT_ONCE);
        let entries: Vec<_> = entries.try_collect().await?;
        Ok(entries.into_iter().flatten().collect())
    }
}
