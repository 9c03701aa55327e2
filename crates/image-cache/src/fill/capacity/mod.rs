//! Keeps the store within `--store-limit` and each namespace within its own, and warns before the
//! store is full.
//!
//! This carries evictions out. [`StoreUsage`] knows how full the store is, and which images must go.
//!
//! Room is made for an image once all of it has come, so that a fill which fails has evicted nothing.
//! Until then its downloads lie beside the limit.

mod namespaces;

use std::{collections::HashSet, io, sync::Arc};

use bytesize::ByteSize;
use controller_kit::{Process, events::Event, explain};
use kube::Resource;
use kuik_core::{ImageRef, api::cache::upstream_state, record::Record};
use tokio::sync::Mutex;
use withdrawals::refuse_withdrawn;

use super::{
    FillError,
    store_usage::{Fit, StoreUsage},
};
use crate::{
    demand::Demand,
    holds::{Holds, Release},
    metrics::Counters,
    store::{GcLease, IndexedImage, Reason, Store},
};

const WARN_AT_PERCENT: u64 = 85;
/// The warning is given again only after the store has been below this.
const REARM_BELOW_PERCENT: u64 = 75;

/// The store's size limit.
pub struct Capacity {
    process: Process,
    demand: Arc<Demand>,
    store: Arc<Store>,
    holds: Arc<Holds>,
    counters: Counters,
    limit: Option<u64>,
    usage: StoreUsage,
    /// This is locked while room is made, so that two fills do not count on the same room.
    warning: Mutex<Warning>,
}

#[derive(Clone, Copy, PartialEq)]
enum Warning {
    Armed,
    Given,
}

/// How full the store is, in bytes.
pub struct Fullness {
    pub stored: u64,
    /// The part of `stored` that cannot be evicted.
    pub protected: u64,
    /// The limit, or else the size of the volume.
    pub capacity: Option<u64>,
}

impl Capacity {
    pub fn new(
        process: Process,
        demand: Arc<Demand>,
        store: Arc<Store>,
        holds: Arc<Holds>,
        counters: Counters,
        limit: Option<u64>,
    ) -> Self {
        Self {
            usage: StoreUsage::new(demand.clone(), store.clone()),
            process,
            demand,
            store,
            holds,
            counters,
            limit,
            warning: Mutex::new(Warning::Armed),
        }
    }

    pub fn measure(&self) -> Fullness {
        let totals = self.usage.totals();
        Fullness {
            stored: totals.stored.saturating_add(self.store.partial_bytes()),
            protected: totals.protected,
            capacity: self.limit.or_else(|| self.store.volume_size()),
        }
    }

    /// Reserves the room of `newcomer`, unless no eviction could make it fit.
    ///
    /// If the volume cannot hold its download beside the limit, room must be made first. That is done
    /// only once `can_be_had` has succeeded.
    pub async fn reserve_room_for(
        &self,
        newcomer: &IndexedImage,
        can_be_had: impl Future<Output = Result<(), FillError>>,
    ) -> Result<(), FillError> {
        let reserving = async {
            self.admit(newcomer).await?;
            if let Some(limit) = self.limit
                && self.is_volume_too_small(limit).await?
            {
                can_be_had.await?;
                let _making_room = self.warning.lock().await;
                self.evict_down_to(limit, Fit::Everything).await?;
            }
            Ok(())
        };
        reserving.await.inspect_err(|_| newcomer.release_room())
    }

    /// Fails as [`Self::reserve_room_for`] would, and keeps no room.
    pub(super) async fn check_room_for(&self, record: &Record) -> Result<(), FillError> {
        let candidate = self.store.index.pin(record.clone());
        self.admit(&candidate).await
    }

    async fn admit(&self, newcomer: &IndexedImage) -> Result<(), FillError> {
        refuse_withdrawn(self.demand.withdrawals.of_record(newcomer))?;
        let _making_room = self.warning.lock().await;
        newcomer.reserve_room();
        self.store.index.mark_as_changed(&newcomer.image);
        if let Some(limit) = self.limit {
            self.drop_leftovers_over(limit, Some(&newcomer.image))
                .await?;
            if self.usage.totals().protected > limit {
                return Err(FillError::OverLimit(ByteSize(limit)));
            }
        }
        self.check_namespaces(newcomer)
    }

    async fn is_volume_too_small(&self, limit: u64) -> io::Result<bool> {
        if self.usage.totals().stored <= limit {
            return Ok(false);
        }
        let free_bytes = self.store.free_bytes().await?;
        Ok(free_bytes.is_some_and(|free| free < self.usage.unfinished_bytes()))
    }

    /// Evicts until the images are within the limit, because that may have been lowered, or because
    /// `newcomer` is about to be committed.
    pub async fn enforce_limit(&self, newcomer: Option<&ImageRef>) -> Result<(), FillError> {
        let mut warning = self.warning.lock().await;
        if let Some(limit) = self.limit {
            self.drop_leftovers_over(limit, newcomer).await?;
            self.evict_down_to(limit, Fit::WholeImages).await?;
        }
        self.warn_if_almost_full(&mut warning).await;
        Ok(())
    }

    /// Makes room for an image whose content is all there, and has its name serve it.
    pub async fn commit(&self, lease: &GcLease) -> Result<(), FillError> {
        let image = &lease.pinned.image;
        refuse_withdrawn(self.demand.withdrawals.of_record(&lease.pinned))?;
        self.enforce_limit(Some(image)).await?;
        if self.store.commit(lease).await?.is_some() {
            self.counters.count_deletion(image, Reason::Replaced);
        }
        Ok(())
    }

    /// Partial downloads and replaced images go before any image that is served. Those of `newcomer`
    /// and of the running fills are spared, since they are being used.
    async fn drop_leftovers_over(&self, limit: u64, newcomer: Option<&ImageRef>) -> io::Result<()> {
        if self.measure().stored <= limit {
            return Ok(());
        }
        let mut spared = self.usage.images_being_filled();
        spared.extend(newcomer.cloned());
        self.store.drop_leftovers(&spared).await
    }

    async fn evict_down_to(&self, limit: u64, fit: Fit) -> Result<(), FillError> {
        // A victim may gain a user before its turn comes, and then another must go in its place.
        let mut tried = HashSet::new();
        loop {
            let mut victims = self.usage.victims(limit, fit);
            victims.retain(|image| tried.insert(image.clone()));
            if victims.is_empty() {
                return Ok(());
            }
            for image in victims {
                if let Err(error) = self.evict(&image).await {
                    let why = explain(&error);
                    return Err(FillError::Store(format!("cannot evict {image}: {why}")));
                }
            }
        }
    }

    async fn evict(&self, image: &ImageRef) -> anyhow::Result<()> {
        let entries = self.demand.cached_images_of(image);
        if !self.usage.is_idle(image) || entries.iter().any(|entry| entry.is_being_deleted()) {
            return Ok(());
        }
        let objects: Vec<_> = entries.iter().map(|entry| &entry.object).collect();
        let release = self.holds.let_go(image, &objects, Reason::Evicted).await?;
        if matches!(release, Release::Outdated | Release::StillNeeded) {
            return Ok(());
        }
        self.counters.evictions.inc();
        for object in objects {
            let message = format!(
                "{image} was the least recently used of the unused images, and the store needed room"
            );
            let event = match object.upstream_state() {
                Some(upstream_state::LOST) => {
                    Event::warning("Evicted", format!("{message}; its registry has lost it"))
                }
                _ => Event::normal("Evicted", message),
            };
            event.publish(&self.process, &object.object_ref(&())).await;
        }
        Ok(())
    }

    async fn warn_if_almost_full(&self, warning: &mut Warning) {
        let fullness = self.measure();
        let Some(capacity) = fullness.capacity else {
            return;
        };
        if fullness.stored < capacity / 100 * REARM_BELOW_PERCENT {
            *warning = Warning::Armed;
        }
        if *warning == Warning::Given || fullness.stored < capacity / 100 * WARN_AT_PERCENT {
            return;
        }

        *warning = Warning::Given;
        let message = format!(
            "the store holds {} of {}, and {} of that is in use or retained",
            ByteSize(fullness.stored),
            ByteSize(capacity),
            ByteSize(fullness.protected)
        );
        Event::warning("StoreAlmostFull", message)
            .publish_on_namespace(&self.process)
            .await;
    }
}
