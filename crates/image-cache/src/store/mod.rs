//! The content-addressed store, and the images that are whole in it.
//!
//! Content is stored by digest, on a disk or in a bucket ([`layout`] shows the files). An image
//! is a record that lists its content. The record is written last, so an image is either whole or
//! absent. A fill goes through these steps:
//!
//! 1. [`DigestIndex::pin`] makes the image known in this process.
//! 2. [`Store::lease`] keeps its content from garbage collection on every replica.
//! 3. [`Store::put`] and [`Store::keep`] store the content.
//! 4. [`Store::commit`] writes the record.
//!
//! [`garbage`] says which content may be deleted, and [`collect`] explains why a collection never
//! deletes what a fill is about to rely on.
//!
//! # Lock order
//!
//! Two locks are held across requests to the backend. A task never holds both.
//!
//! - `listing` is shared by those who write a record or a grant, and exclusive while those are
//!   listed. So a listing is never older than a write that this process has finished.
//! - `sweeping` is exclusive while content is deleted. A fill takes it only to wait for that.
//!
//! The other locks guard memory, and are never held across an `await`. Dropping a [`PinnedImage`]
//! takes the lock of the index, and may happen under `images` or `grace_period`. So the order is:
//!
//! 1. `listing` or `sweeping`,
//! 2. one of `images`, `grace_period`, `missing`, `grants`, `failed_revocations`, `manifests`,
//!    `shared_images` and `backend_error`,
//! 3. the lock of the [`DigestIndex`],
//! 4. the lock of one [`IndexedImage`].
//!
//! A backend's own locks, such as `open_files`, are taken last and alone. The fill's accounts take
//! their `counts` between steps 1 and 2.

mod backend;
mod bucket;
mod bucket_lease;
pub mod byte_counts;
mod clusters;
mod collect;
mod disk;
mod garbage;
mod grants;
mod incoming;
mod index;
mod layout;
mod open_files;
mod partial;
mod scan;
pub mod scrub;
#[cfg(test)]
mod tests;
mod withdrawals;

use std::{
    collections::{HashMap, HashSet},
    io,
    ops::Range,
    path::Path,
    sync::Arc,
    time::Duration,
};

use bytes::Bytes;
use controller_kit::memo::Memo;
use futures::{StreamExt, TryStreamExt};
use kuik_core::{Digest, ImageRef, Repo, record::Record, text::some_of};
use parking_lot::{Mutex, RwLock};
use tokio::{sync::Notify, time::timeout};

use self::{
    backend::Backend,
    clusters::SharedImages,
    collect::GracePeriod,
    disk::Disk,
    layout::{MARKER, blob_key, record_key},
    partial::Partials,
    scan::Listing,
};
pub use self::{
    backend::Content,
    bucket::{Bucket, OpenError},
    clusters::HoldKey,
    collect::GcLease,
    disk::is_read_only,
    garbage::Reason,
    grants::Fingerprint,
    incoming::Incoming,
    index::{DigestIndex, IndexedImage, PinnedImage, Role, Trust},
    withdrawals::WithdrawalKey,
};

/// How many requests one step has in flight at the backend.
const REQUESTS_AT_ONCE: usize = 16;
/// The manifests in memory are all dropped when they would pass this.
const MANIFEST_CACHE_BYTES: usize = 4 << 20;
/// A backend hangs if it takes this long to tell the size of a file.
const HANG_DEADLINE: Duration = Duration::from_secs(2);

/// A disk or a bucket, with what this process knows of its contents.
pub struct Store {
    backend: Backend,
    /// Every image that is stored, being filled, or in its grace period.
    pub index: DigestIndex,
    /// The images whose records are stored.
    images: RwLock<HashMap<ImageRef, Arc<PinnedImage>>>,
    grace_period: Mutex<GracePeriod>,
    /// Content of stored images that was found to be gone.
    missing: RwLock<HashSet<Digest>>,
    /// The names of the stored grants.
    grants: RwLock<HashSet<String>>,
    /// The grants that have ended, and that the backend may still have.
    failed_revocations: RwLock<HashSet<Fingerprint>>,
    manifests: RwLock<ManifestCache>,
    partials: Partials,
    shared_images: RwLock<SharedImages>,
    listing: tokio::sync::RwLock<Listing>,
    sweeping: tokio::sync::RwLock<()>,
    backend_error: RwLock<Option<String>>,
    is_hanging: Memo<(), bool>,
    changed: Notify,
    rescan_requested: Notify,
}

/// The manifests that were read lately.
#[derive(Default)]
struct ManifestCache {
    by_digest: HashMap<Digest, Bytes>,
    total_bytes: usize,
}

impl ManifestCache {
    fn insert(&mut self, digest: Digest, bytes: Bytes) {
        if self.total_bytes + bytes.len() > MANIFEST_CACHE_BYTES {
            *self = Self::default();
        }
        self.total_bytes += bytes.len();
        self.by_digest.insert(digest, bytes);
    }
}

impl Store {
    /// Opens or creates a store in a directory. It is empty until [`Self::verify_contents`] has
    /// run.
    pub fn on_disk(root: &Path) -> anyhow::Result<Self> {
        let disk = Disk::open(root)?;
        let partials = Partials::left_on(&disk)?;
        Ok(Self::new(Backend::Disk(disk.into()), partials))
    }

    /// Like [`Self::on_disk`], for a bucket whose format has been checked.
    pub fn in_bucket(bucket: Bucket) -> Self {
        Self::new(Backend::Bucket(bucket.into()), Partials::default())
    }

    fn new(backend: Backend, partials: Partials) -> Self {
        Self {
            backend,
            index: DigestIndex::default(),
            images: RwLock::default(),
            grace_period: Mutex::default(),
            missing: RwLock::default(),
            grants: RwLock::default(),
            failed_revocations: RwLock::default(),
            manifests: RwLock::default(),
            partials,
            shared_images: RwLock::default(),
            listing: Default::default(),
            sweeping: Default::default(),
            backend_error: RwLock::default(),
            is_hanging: Memo::new(HANG_DEADLINE * 2),
            changed: Notify::new(),
            rescan_requested: Notify::new(),
        }
    }

    /// Only a bucket is shared with other replicas.
    fn bucket(&self) -> Option<&Arc<Bucket>> {
        match &self.backend {
            Backend::Bucket(bucket) => Some(bucket),
            Backend::Disk(_) => None,
        }
    }

    /// The size of the volume at the last check of the contents, where there is a volume.
    pub fn volume_size(&self) -> Option<u64> {
        match &self.backend {
            Backend::Disk(disk) => disk.volume_size(),
            Backend::Bucket(_) => None,
        }
    }

    /// The room that is left on the volume, where there is one.
    pub async fn free_bytes(&self) -> io::Result<Option<u64>> {
        self.backend.free_bytes().await
    }

    /// Why nothing can be served, while that is so.
    pub fn backend_error(&self) -> Option<String> {
        self.backend_error.read().clone()
    }

    /// Whether the backend leaves even the simplest request unanswered. Callers share one try.
    pub async fn is_hanging(&self) -> bool {
        let probe = async |_last| {
            let size = self.backend.size(MARKER);
            timeout(HANG_DEADLINE, size).await.is_err()
        };
        self.is_hanging.get((), |_| HANG_DEADLINE, probe).await
    }

    /// Waits until images have changed by other means than a fill or a removal. Only one task may
    /// wait for this.
    pub async fn changed(&self) {
        self.changed.notified().await;
    }

    /// Wakes the task that waits in [`Self::changed`].
    pub fn announce_change(&self) {
        self.changed.notify_one();
    }

    /// Brings the next check of the store's contents forward, because a read or a write has failed.
    pub fn request_rescan(&self) {
        self.rescan_requested.notify_one();
    }

    /// The image, if it was stored whole. It may have lost content since.
    pub fn image(&self, image: &ImageRef) -> Option<Arc<PinnedImage>> {
        self.images.read().get(image).cloned()
    }

    /// The same as [`Self::image`], but holding it does not keep its content from collection.
    pub fn unpinned_image(&self, image: &ImageRef) -> Option<Arc<IndexedImage>> {
        self.image(image).map(|stored| stored.unpinned())
    }

    /// Whether this is the very image that its name serves.
    fn is_served(&self, image: &Arc<IndexedImage>) -> bool {
        let stored = self.unpinned_image(&image.image);
        stored.is_some_and(|stored| Arc::ptr_eq(&stored, image))
    }

    /// Every image that was stored whole.
    pub fn images(&self) -> Vec<Arc<PinnedImage>> {
        self.images.read().values().cloned().collect()
    }

    /// The images of `repo` that have this manifest, the newest first. One in its grace period is
    /// left out if its successor has the manifest too, since upstream may have withdrawn a
    /// signature.
    pub fn current_with_manifest(&self, repo: &Repo, digest: &Digest) -> Vec<Arc<IndexedImage>> {
        let is_superseded = |image: &Arc<IndexedImage>| match self.image(&image.image) {
            Some(stored) if !Arc::ptr_eq(&stored.unpinned(), image) => {
                image.is_complete() && stored.manifests.contains_key(digest)
            }
            _ => false,
        };
        let mut images = self.index.with_manifest(repo, digest);
        images.retain(|image| !is_superseded(image));
        images
    }

    /// Whether the image is stored whole, and came from a registry and not from a node.
    pub fn has_registrys_copy(&self, image: &ImageRef) -> bool {
        let stored = self.image(image);
        stored.is_some_and(|stored| stored.node_copy.is_none() && self.is_intact(&stored))
    }

    /// Whether none of an image's content is known to be lost.
    pub fn is_intact(&self, record: &Record) -> bool {
        let missing = self.missing.read();
        missing.is_empty() || !record.content().any(|(digest, _)| missing.contains(digest))
    }

    /// Whether the backend has this content, with this size.
    pub async fn has(&self, digest: &Digest, size: u64) -> io::Result<bool> {
        Ok(self.backend.size(&blob_key(digest)).await? == Some(size))
    }

    /// A part of stored content, unless that is missing or has another size.
    pub async fn open(
        &self,
        digest: &Digest,
        size: u64,
        range: Range<u64>,
    ) -> io::Result<Option<Content>> {
        let opened = self.backend.open(&blob_key(digest), size, range).await;
        opened.inspect_err(|_| self.request_rescan())
    }

    /// A manifest, from memory if it was read lately. A damaged one is discarded.
    pub async fn manifest(&self, digest: &Digest) -> io::Result<Option<Bytes>> {
        if let Some(bytes) = self.manifests.read().by_digest.get(digest) {
            return Ok(Some(bytes.clone()));
        }
        Box::pin(self.load_manifest(digest)).await
    }

    async fn load_manifest(&self, digest: &Digest) -> io::Result<Option<Bytes>> {
        let is_damaged = |bytes: &Bytes| digest.of_same_algorithm(bytes) != *digest;
        let key = blob_key(digest);
        let read = async || {
            self.backend
                .read(&key)
                .await
                .inspect_err(|_| self.request_rescan())
        };
        let mut bytes = read().await?;
        // The fault may have been on the way, and this may be the last copy.
        if bytes.as_ref().is_some_and(is_damaged) {
            bytes = read().await?;
        }
        let Some(bytes) = bytes else {
            return Ok(None);
        };
        if is_damaged(&bytes) {
            self.discard(digest).await?;
            return Ok(None);
        }
        // A slice of a network buffer would keep all of that buffer in memory.
        let bytes = Bytes::copy_from_slice(&bytes);
        self.manifests.write().insert(digest.clone(), bytes.clone());
        Ok(Some(bytes))
    }

    /// Stores small content whose digest has been checked.
    pub async fn put(&self, digest: &Digest, bytes: Bytes) -> io::Result<()> {
        if self.has(digest, bytes.len() as u64).await? {
            return Ok(());
        }
        self.backend.write(&blob_key(digest), bytes).await
    }

    /// Starts a file for large content.
    pub async fn begin(&self, size: u64) -> io::Result<Incoming> {
        self.backend.begin(size).await
    }

    /// Stores a finished file whose digest has been checked.
    pub async fn keep(&self, digest: &Digest, incoming: Incoming) -> io::Result<()> {
        self.backend.keep(&blob_key(digest), incoming).await
    }

    /// Deletes content that is damaged, so that it is fetched again.
    async fn discard(&self, digest: &Digest) -> io::Result<()> {
        let owners = self.index.needing(digest);
        let images = some_of(owners.iter().map(|owner| &owner.image), 3);
        tracing::warn!(%digest, images, "deleting stored content, because it is damaged");
        self.backend.delete(&blob_key(digest)).await?;
        self.mark_as_missing(digest);
        Ok(())
    }

    /// The images that need this content stop being whole, until a fill or a listing finds it.
    fn mark_as_missing(&self, digest: &Digest) {
        if self.index.needs(digest) && self.missing.write().insert(digest.clone()) {
            self.announce_change();
        }
    }

    /// Makes an image the one that its name serves. All its content must be stored and proven.
    ///
    /// Gives the digest that the name served before, if that was another.
    pub async fn commit(&self, lease: &GcLease) -> io::Result<Option<Digest>> {
        let pinned = &lease.pinned;
        // Nodes may be in the middle of pulling the image that this one replaces.
        let replaced = match self.image(&pinned.image) {
            Some(stored) if !Arc::ptr_eq(&stored, pinned) => Some(self.protect(stored).await?),
            _ => None,
        };
        self.renew(lease).await?;
        if !self.has_all_content(pinned).await? || !pinned.has_all_blobs() {
            return Err(io::Error::other(
                "content of the image is missing, or not of the size that its manifest gives",
            ));
        }

        let writing = self.listing.read().await;
        if let Some(replaced) = &replaced {
            self.add_to_garbage(&replaced.pinned, Reason::Replaced)
                .await?;
        }
        let json = serde_json::to_vec(pinned.record())?;
        self.backend
            .write(&record_key(&pinned.image), json.into())
            .await?;
        pinned.prove_all();
        self.start_serving(pinned.clone());
        drop(writing);
        let old_root = replaced
            .as_ref()
            .map(|replaced| replaced.pinned.root.clone());
        if let Some(replaced) = replaced {
            self.keep_for_grace_period(replaced);
        }
        self.mark_as_found(pinned);

        self.drop_partials_of(&pinned.image).await;
        if let Some(key) = &lease.garbage_key
            && let Err(error) = self.backend.delete(key).await
        {
            tracing::debug!(%error, "{key} is left to the next collection");
        }
        Ok(old_root.filter(|root| *root != pinned.root))
    }

    /// Gives the image that was served under the same name before.
    fn start_serving(&self, pinned: Arc<PinnedImage>) -> Option<Arc<PinnedImage>> {
        let image = pinned.image.clone();
        let replaced = self.images.write().insert(image.clone(), pinned);
        self.index.mark_as_changed(&image);
        replaced
    }

    /// Gives the image that was served under this name.
    fn stop_serving(&self, image: &ImageRef) -> Option<Arc<PinnedImage>> {
        let removed = self.images.write().remove(image);
        self.index.mark_as_changed(image);
        removed
    }

    async fn has_all_content(&self, record: &Record) -> io::Result<bool> {
        let checks: Vec<_> = record
            .content()
            .map(|(digest, size)| self.has(digest, size))
            .collect();
        futures::stream::iter(checks)
            .buffer_unordered(REQUESTS_AT_ONCE)
            .try_all(std::future::ready)
            .await
    }

    /// Other images may have lacked the content that this one has brought.
    fn mark_as_found(&self, record: &Record) {
        let mut missing = self.missing.write();
        let missing_before = missing.len();
        for (digest, _) in record.content() {
            missing.remove(digest);
        }
        if missing.len() < missing_before {
            self.announce_change();
        }
    }
}
