//! Keeps the [`ByteCounts`] and the [`NamespaceShares`] in step with the store and the cluster,
//! without walking either.
//!
//! Whatever changes an image's content or its users marks the image as changed in the store's
//! index, and a count looks only at the marked images. Three changes leave no mark:
//!
//! - A download adds a blob. So every count also looks at the images that are still downloading.
//! - An image stops being protected because time has passed. So every count looks at those too.
//! - An idle image is pulled or admitted. So an image is looked at again just before it is evicted.

use std::{
    collections::{BTreeMap, HashSet},
    sync::Arc,
};

use jiff::Timestamp;
use kuik_core::{ImageRef, api::cache::upstream_state};
use parking_lot::Mutex;

use super::namespace_shares::{NamespaceShares, UsedContent};
use crate::{
    demand::{Demand, Use},
    store::{
        DigestIndex, IndexedImage, Store,
        byte_counts::{ByteCounts, ImageBytes, SizedDigest},
    },
};

pub struct StoreUsage {
    demand: Arc<Demand>,
    store: Arc<Store>,
    counts: Mutex<Counts>,
}

#[derive(Default)]
struct Counts {
    bytes: ByteCounts,
    shares: NamespaceShares,
    /// The images whose counts can change without a mark.
    always_recounted: HashSet<ImageRef>,
    /// What was counted for those of them that are not whole.
    unfinished: HashSet<SizedDigest>,
}

impl Counts {
    fn unfinished_bytes(&self, index: &DigestIndex) -> u64 {
        let unfinished = self.unfinished.iter();
        unfinished
            .filter(|(digest, _)| !index.is_in_whole_image(digest))
            .fold(0, |sum, (_, size)| sum.saturating_add(*size))
    }
}

/// The bytes of all images.
pub struct Totals {
    pub stored: u64,
    /// The part of `stored` that cannot be evicted.
    pub protected: u64,
}

/// Which bytes must fit in a limit.
#[derive(Clone, Copy)]
pub enum Fit {
    /// The stored images, and those of which all has come.
    WholeImages,
    /// Those, and the fills that have not ended.
    Everything,
}

/// Whether an image may be evicted.
#[derive(Clone, Copy, PartialEq)]
enum Evictability {
    /// It has been neither wanted nor pulled since this time.
    Idle(Timestamp),
    Protected,
    /// It is protected for a reason that ends by itself.
    ProtectedForNow,
}

impl StoreUsage {
    pub fn new(demand: Arc<Demand>, store: Arc<Store>) -> Self {
        let index = store.index.clone();
        demand.on_use_change(move |image| index.mark_as_changed(image));
        Self {
            demand,
            store,
            counts: Mutex::default(),
        }
    }

    pub fn totals(&self) -> Totals {
        let mut counts = self.counts.lock();
        self.catch_up(&mut counts);
        Totals {
            stored: counts.bytes.stored_bytes(),
            protected: counts.bytes.protected_bytes(),
        }
    }

    /// The bytes of the images that each namespace uses.
    pub fn by_namespace(&self) -> BTreeMap<Arc<str>, u64> {
        let mut counts = self.counts.lock();
        self.catch_up(&mut counts);
        counts.shares.by_namespace()
    }

    /// The part of the stored bytes that only fills have, which are running or have failed.
    pub fn unfinished_bytes(&self) -> u64 {
        let mut counts = self.counts.lock();
        self.catch_up(&mut counts);
        counts.unfinished_bytes(&self.store.index)
    }

    pub fn images_being_filled(&self) -> Vec<ImageRef> {
        let mut counts = self.counts.lock();
        self.catch_up(&mut counts);
        let mut images: Vec<_> = counts.always_recounted.iter().cloned().collect();
        images.retain(|image| {
            self.store
                .index
                .named(image)
                .iter()
                .any(|version| version.is_being_filled())
        });
        images
    }

    /// The images that must go for the rest to fit in `limit`, the least recently used first.
    pub fn victims(&self, limit: u64, fit: Fit) -> Vec<ImageRef> {
        let mut counts = self.counts.lock();
        self.catch_up(&mut counts);
        let limit = match fit {
            Fit::WholeImages => limit.saturating_add(counts.unfinished_bytes(&self.store.index)),
            Fit::Everything => limit,
        };

        let mut recounted = HashSet::new();
        loop {
            let victims = counts.bytes.victims(limit);
            if victims.iter().all(|image| recounted.contains(image)) {
                return victims;
            }
            for image in victims {
                self.recount(&mut counts, &image);
                recounted.insert(image);
            }
        }
    }

    /// Whether an image is stored, and may be evicted now.
    pub fn is_idle(&self, image: &ImageRef) -> bool {
        let versions = self.store.index.named(image);
        matches!(self.evictability(image, &versions), Evictability::Idle(_))
    }

    fn catch_up(&self, counts: &mut Counts) {
        let mut due = self.store.index.take_changed();
        due.extend(std::mem::take(&mut counts.always_recounted));
        counts.unfinished.clear();
        for image in &due {
            self.recount(counts, image);
        }
    }

    fn recount(&self, counts: &mut Counts, image: &ImageRef) {
        let versions = self.store.index.named(image);
        // This is read first, so that an image which is completed meanwhile is counted once more.
        let is_incomplete = versions.iter().any(|version| !version.is_complete());
        let evictability = self.evictability(image, &versions);
        if is_incomplete || evictability == Evictability::ProtectedForNow {
            counts.always_recounted.insert(image.clone());
        }

        let mut content = HashSet::new();
        // What only other clusters hold counts towards their limits.
        let is_ours = !self.store.is_held_elsewhere(image) || self.demand.has_image(image);
        for version in versions
            .iter()
            .filter(|version| is_ours || version.is_being_filled())
        {
            let footprint: Vec<_> = version
                .footprint()
                .map(|(digest, size)| (digest.clone(), size))
                .collect();
            if !version.is_whole() {
                counts.unfinished.extend(footprint.iter().cloned());
            }
            content.extend(footprint);
        }
        let image_bytes = ImageBytes {
            content: content.into_iter().collect(),
            idle_since: match evictability {
                Evictability::Idle(since) => Some(since),
                Evictability::Protected | Evictability::ProtectedForNow => None,
            },
        };
        counts.bytes.set(image, image_bytes);
        counts
            .shares
            .set(image, self.used_content(image, &versions));
    }

    /// A fill that is under way counts in place of what it will replace.
    fn used_content(&self, image: &ImageRef, versions: &[Arc<IndexedImage>]) -> UsedContent {
        let arriving = versions.iter().rfind(|version| version.is_being_filled());
        let stored = || self.store.unpinned_image(image);
        let Some(version) = arriving.cloned().or_else(stored) else {
            return UsedContent::default();
        };
        let content = version.content();
        UsedContent {
            content: content
                .map(|(digest, size)| (digest.clone(), size))
                .collect(),
            namespaces: self.demand.namespaces_of(image).into_iter().collect(),
        }
    }

    /// `versions` are all the images in the index under this name.
    fn evictability(&self, image: &ImageRef, versions: &[Arc<IndexedImage>]) -> Evictability {
        let Some(stored) = self.store.image(image) else {
            return Evictability::Protected;
        };
        let key = Use::Image(image.clone());
        if self.demand.has_workload_with(&key) {
            return Evictability::Protected;
        }
        if !self.demand.is_synced()
            || self.demand.admitted.contains(&key)
            || versions.iter().any(|version| version.is_being_filled())
        {
            return Evictability::ProtectedForNow;
        }

        let entries = self.demand.cached_images.find(&key);
        // Its CachedImage is about to be restored, and may retain it.
        if entries.is_empty() {
            return Evictability::Protected;
        }
        let mut idle_since = stored.pulled_at().max(stored.stored_at.0);
        for entry in entries {
            let object = &entry.object;
            if object.spec.is_retained() || !object.spec.requests.is_empty() {
                return Evictability::Protected;
            }

            // The leader warns of an unused last copy when it sets this time.
            let status = object.status.as_ref();
            let kept_until = status.and_then(|status| status.last_copy_kept_until.as_ref());
            let is_under_notice = match kept_until {
                Some(time) => Timestamp::now() < time.0,
                None => object.upstream_state() == Some(upstream_state::LOST),
            };
            if is_under_notice {
                return Evictability::ProtectedForNow;
            }

            // Without this time, the image has only just become unused.
            let last_used = status.and_then(|status| status.last_used.as_ref());
            idle_since = idle_since.max(last_used.map_or(Timestamp::MAX, |time| time.0));
        }
        Evictability::Idle(idle_since)
    }
}
