//! Deletes the content that [`super::garbage`] has given up, while fills run here and on other replicas.
//!
//! The danger is a fill that finds a blob stored, and so does not download it, just before a sweep
//! deletes that blob. Each side therefore announces itself first, and only then looks for the
//! other:
//!
//! | | a fill | a sweep |
//! |---|---|---|
//! | 1 | announces the content that it needs | announces the content that it may delete |
//! | 2 | waits for the sweeps that name any of it | reads what images and fills need |
//! | 3 | looks for its blobs | deletes the rest |
//!
//! If the fill announces first, the sweep sees that in its step 2, and spares the blob. If the
//! sweep announces first, the fill waits for it, and then finds the blob gone and downloads it.
//!
//! Within one process, a fill announces itself by a pin in the index, and a sweep by the `sweeping`
//! lock. Between the replicas of a bucket, each also takes a [`BucketLease`]. A lease can run out,
//! so a sweep stops after half of its own, and a fill renews its own just before it commits.

use std::{
    collections::HashMap,
    io,
    sync::Arc,
    time::{Duration, Instant},
};

use futures::{StreamExt, TryStreamExt};
use kuik_core::{Digest, ImageRef, record::Record};
use tokio::time::{sleep, timeout_at};

use super::{
    Bucket, PinnedImage, REQUESTS_AT_ONCE, Reason, Store,
    bucket_lease::{BucketLease, FILLS, SWEEPS},
    layout::blob_key,
};

/// A sweep deletes this many digests at a time, and fills wait while it does.
const BATCH_SIZE: usize = 128;
const SWEEP_POLL: Duration = Duration::from_millis(200);

/// Keeps an image's content from garbage collection on every replica, until it is dropped.
pub struct GcLease {
    pub pinned: Arc<PinnedImage>,
    /// Tells the other replicas, where there can be any.
    pub(super) bucket_lease: Option<BucketLease>,
    /// The entry in `garbage/` by which a fill's content is found, should it never be committed.
    pub(super) garbage_key: Option<String>,
}

/// Replaced images and failed fills, by name and root digest. Their content is kept a while for
/// the pulls that are under way, and for the next attempt.
pub type GracePeriod = HashMap<(ImageRef, Digest), Retired>;

/// An image in its grace period.
pub struct Retired {
    since: Instant,
    lease: GcLease,
}

/// What the end of a grace period is decided by.
pub struct RetiredImage<'a> {
    pub image: &'a ImageRef,
    pub record: &'a Record,
    pub kept_for: Duration,
    /// Whether it is the latest of the image's fills that have failed.
    pub is_last_failure: bool,
}

impl Store {
    /// Takes a fill's first two steps. Content that is found stored afterwards stays stored.
    pub async fn lease(&self, pinned: Arc<PinnedImage>) -> io::Result<GcLease> {
        let mut lease = self.protect(pinned).await?;
        let adding = self.add_to_garbage(&lease.pinned, Reason::Unfinished);
        lease.garbage_key = Some(adding.await?);
        Ok(lease)
    }

    /// Like [`Self::lease`], for an image that brings no content.
    pub(super) async fn protect(&self, pinned: Arc<PinnedImage>) -> io::Result<GcLease> {
        let bucket_lease = match self.bucket() {
            Some(bucket) => Some(bucket.take_lease(FILLS, pinned.record()).await?),
            None => None,
        };
        self.wait_for_sweeps(&pinned).await?;
        Ok(GcLease {
            pinned,
            bucket_lease,
            garbage_key: None,
        })
    }

    /// Makes sure that a lease stands, however long the bucket was out of reach.
    pub(super) async fn renew(&self, lease: &GcLease) -> io::Result<()> {
        let Some(bucket_lease) = &lease.bucket_lease else {
            return Ok(());
        };
        bucket_lease.renew().await?;
        self.wait_for_sweeps(&lease.pinned).await
    }

    async fn wait_for_sweeps(&self, pinned: &PinnedImage) -> io::Result<()> {
        drop(self.sweeping.read().await);
        let Some(bucket) = self.bucket() else {
            return Ok(());
        };
        loop {
            let sweeps: Vec<Vec<Digest>> = bucket.read_leases(SWEEPS).await?;
            if !sweeps.iter().flatten().any(|digest| pinned.needs(digest)) {
                return Ok(());
            }
            sleep(SWEEP_POLL).await;
        }
    }

    /// Keeps the content of a replaced image or a failed fill until a later collection.
    pub fn keep_for_grace_period(&self, lease: GcLease) {
        lease.pinned.release_room();
        let key = (lease.pinned.image.clone(), lease.pinned.root.clone());
        let mut grace_period = self.grace_period.lock();
        // This attempt may have failed before it got to the blobs that the last one brought.
        if let Some(earlier) = grace_period.get(&key) {
            lease.pinned.prove_like(&earlier.lease.pinned);
        }
        let since = Instant::now();
        grace_period.insert(key, Retired { since, lease });
    }

    /// Ends the grace periods for which `is_over` holds. Returns the content of those images.
    pub(super) fn end_grace_periods(&self, is_over: impl Fn(RetiredImage) -> bool) -> Vec<Digest> {
        let mut grace_period = self.grace_period.lock();
        let mut last_failures = HashMap::new();
        for ((image, _), retired) in grace_period.iter() {
            if !retired.lease.pinned.is_complete() {
                let last = last_failures.entry(image.clone()).or_insert(retired.since);
                *last = retired.since.max(*last);
            }
        }
        let ended = grace_period.extract_if(|(image, _), retired| {
            is_over(RetiredImage {
                image,
                record: retired.lease.pinned.record(),
                kept_for: retired.since.elapsed(),
                is_last_failure: last_failures.get(image) == Some(&retired.since),
            })
        });
        let mut content = Vec::new();
        for (_, retired) in ended {
            let pinned = &retired.lease.pinned;
            content.extend(pinned.content().map(|(digest, _)| digest.clone()));
        }
        content
    }

    /// Deletes those of `candidates` that no image needs.
    pub(super) async fn sweep(&self, mut candidates: Vec<Digest>) -> io::Result<()> {
        candidates.retain(|digest| !self.index.needs(digest));
        for batch in candidates.chunks(BATCH_SIZE) {
            match self.bucket() {
                Some(bucket) => self.sweep_under_lease(bucket, batch).await?,
                None => self.delete_unneeded(batch, None).await?,
            }
        }
        Ok(())
    }

    async fn sweep_under_lease(&self, bucket: &Arc<Bucket>, batch: &[Digest]) -> io::Result<()> {
        let deadline = Instant::now() + bucket.leases.duration / 2;
        let lease = bucket.take_lease(SWEEPS, &batch).await?;
        self.read_records().await?;
        let deleting = self.delete_unneeded(batch, Some(deadline));
        let outcome = match timeout_at(deadline.into(), deleting).await {
            Ok(outcome) => outcome,
            Err(elapsed) => Err(elapsed.into()),
        };
        if outcome.is_err() {
            // A request that was given up on may still be carried out, so fills must go on waiting.
            lease.let_expire();
        }
        outcome
    }

    async fn delete_unneeded(&self, batch: &[Digest], deadline: Option<Instant>) -> io::Result<()> {
        let _sweeping = self.sweeping.write().await;
        let unneeded: Vec<String> = batch
            .iter()
            .filter(|digest| !self.index.needs(digest))
            .map(blob_key)
            .collect();
        let delete = |key: String| async move {
            // A process that wakes from a long pause runs before its timers do. So the caller's
            // timeout is not enough, and each request checks the time.
            if deadline.is_some_and(|deadline| Instant::now() >= deadline) {
                return Err(io::ErrorKind::TimedOut.into());
            }
            self.backend.delete(&key).await
        };
        futures::stream::iter(unneeded)
            .map(Ok)
            .try_for_each_concurrent(REQUESTS_AT_ONCE, delete)
            .await
    }
}
