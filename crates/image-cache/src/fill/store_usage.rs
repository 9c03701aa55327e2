//! Keeps the [`Ledger`] in step with the store and the cluster, without walking either.
//!
//! Whatever changes an image's content or its users marks its name in the store's index, and only
//! the marked names are counted again. Three things change without a mark:
//!
//! - A download adds a blob. Names with an incomplete image are therefore counted every time.
//! - A protection runs out by the clock. Those names are counted every time too.
//! - A pull or an admission touches an idle image. So a victim is counted again before it is chosen.

use std::{collections::HashSet, sync::Arc};

use jiff::Timestamp;
use kuik_core::{ImageRef, api::cache::upstream_state};
use parking_lot::Mutex;

use crate::{
    demand::{Demand, Use},
    store::{
        IndexedImage, Store,
        byte_counts::{Account, Ledger},
    },
};

pub struct Accounts {
    demand: Arc<Demand>,
    store: Arc<Store>,
    books: Mutex<Books>,
}

#[derive(Default)]
struct Books {
    ledger: Ledger,
    /// The names whose accounts can change without a mark.
    unsettled: HashSet<ImageRef>,
}

/// The bytes of all images.
pub struct Totals {
    pub stored: u64,
    /// The part of `stored` that cannot be evicted.
    pub protected: u64,
}

/// Whether an image may be evicted.
#[derive(Clone, Copy, PartialEq)]
enum Standing {
    /// It has been neither wanted nor pulled since this time.
    Idle(Timestamp),
    Protected,
    /// It is protected for a reason that ends by itself.
    ProtectedForNow,
}

impl Accounts {
    pub fn new(demand: Arc<Demand>, store: Arc<Store>) -> Self {
        let index = store.index.clone();
        demand.on_use_change(move |image| index.mark_as_changed(image));
        Self {
            demand,
            store,
            books: Mutex::default(),
        }
    }

    pub fn totals(&self) -> Totals {
        let mut books = self.books.lock();
        self.catch_up(&mut books);
        Totals {
            stored: books.ledger.stored_bytes(),
            protected: books.ledger.protected_bytes(),
        }
    }

    /// The images that must go for the rest to fit in `limit`, the least recently used first.
    pub fn victims(&self, limit: u64) -> Vec<ImageRef> {
        let mut books = self.books.lock();
        self.catch_up(&mut books);

        let mut recounted = HashSet::new();
        loop {
            let victims = books.ledger.victims(limit);
            if victims.iter().all(|image| recounted.contains(image)) {
                return victims;
            }
            for image in victims {
                self.recount(&mut books, &image);
                recounted.insert(image);
            }
        }
    }

    /// Whether an image is stored, and may be evicted now.
    pub fn is_idle(&self, image: &ImageRef) -> bool {
        let versions = self.store.index.named(image);
        matches!(self.standing(image, &versions), Standing::Idle(_))
    }

    fn catch_up(&self, books: &mut Books) {
        let mut due = self.store.index.take_changed();
        due.extend(std::mem::take(&mut books.unsettled));
        for image in &due {
            self.recount(books, image);
        }
    }

    fn recount(&self, books: &mut Books, image: &ImageRef) {
        let versions = self.store.index.named(image);
        // This is read first, so that an image which is completed meanwhile is counted once more.
        let is_incomplete = versions.iter().any(|version| !version.is_complete());
        let standing = self.standing(image, &versions);
        if is_incomplete || standing == Standing::ProtectedForNow {
            books.unsettled.insert(image.clone());
        }

        let footprints = versions.iter().flat_map(|version| version.footprint());
        let content: HashSet<_> = footprints
            .map(|(digest, size)| (digest.clone(), size))
            .collect();
        let account = Account {
            content: content.into_iter().collect(),
            idle_since: match standing {
                Standing::Idle(since) => Some(since),
                Standing::Protected | Standing::ProtectedForNow => None,
            },
        };
        books.ledger.set(image, account);
    }

    /// `versions` are all the images in the index under this name.
    fn standing(&self, image: &ImageRef, versions: &[Arc<IndexedImage>]) -> Standing {
        let Some(stored) = self.store.image(image) else {
            return Standing::Protected;
        };
        let key = Use::Image(image.clone());
        if self.demand.has_workload_with(&key) {
            return Standing::Protected;
        }
        if !self.demand.is_synced()
            || self.demand.admitted.contains(&key)
            || versions.iter().any(|version| version.is_being_filled())
        {
            return Standing::ProtectedForNow;
        }

        let mut idle_since = stored.pulled_at().max(stored.stored_at.0);
        for entry in self.demand.cached_images.find(&key) {
            let object = &entry.object;
            if object.spec.is_retained() || !object.spec.requests.is_empty() {
                return Standing::Protected;
            }

            // The leader warns of an unused last copy when it sets this time.
            let status = object.status.as_ref();
            let kept_until = status.and_then(|status| status.last_copy_kept_until.as_ref());
            if object.upstream_state() == Some(upstream_state::LOST)
                && kept_until.is_none_or(|time| Timestamp::now() < time.0)
            {
                return Standing::ProtectedForNow;
            }

            // Without this time, the image has only just become unused.
            let last_used = status.and_then(|status| status.last_used.as_ref());
            idle_since = idle_since.max(last_used.map_or(Timestamp::MAX, |time| time.0));
        }
        Standing::Idle(idle_since)
    }
}
