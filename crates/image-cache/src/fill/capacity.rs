//! Keeps the store within `--store-limit`, and warns before it is full.
//!
//! This carries evictions out. [`StoreUsage`] knows how full the store is, and which images must go.

use std::sync::Arc;

use bytesize::ByteSize;
use controller_kit::{Process, describe, events::Event, write};
use k8s_openapi::api::core::v1::ObjectReference;
use kube::{Api, Resource};
use kuik_core::{ImageRef, api::cache::upstream_state};
use tokio::sync::Mutex;

use super::{
    FillError,
    store_usage::{StoreUsage, Totals},
};
use crate::{
    demand::Demand,
    metrics::Counters,
    store::{IndexedImage, Store},
};

const WARN_AT_PERCENT: u64 = 85;
/// The warning is given again only after the store has been below this.
const REARM_BELOW_PERCENT: u64 = 75;

/// The store's size limit.
pub struct Capacity {
    process: Process,
    demand: Arc<Demand>,
    store: Arc<Store>,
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

/// What is done if the images that cannot be evicted pass the limit by themselves.
#[derive(Clone, Copy, PartialEq)]
enum IfProtectedExceedLimit {
    /// Nothing is evicted for an image that could not be stored anyway.
    Fail,
    EvictAll,
}

impl Capacity {
    pub fn new(
        process: Process,
        demand: Arc<Demand>,
        store: Arc<Store>,
        counters: Counters,
        limit: Option<u64>,
    ) -> Self {
        Self {
            usage: StoreUsage::new(demand.clone(), store.clone()),
            process,
            demand,
            store,
            counters,
            limit,
            warning: Mutex::new(Warning::Armed),
        }
    }

    pub fn measure(&self) -> Fullness {
        let Totals { stored, protected } = self.usage.totals();
        Fullness {
            stored,
            protected,
            capacity: self.limit.or_else(|| self.store.volume_size()),
        }
    }

    /// Reserves the room of `newcomer`, and evicts until it fits. If it cannot fit, nothing is
    /// evicted.
    pub async fn make_room_for(&self, newcomer: &IndexedImage) -> Result<(), FillError> {
        let mut warning = self.warning.lock().await;
        newcomer.reserve_room();
        self.store.index.mark_as_changed(&newcomer.image);

        if let Err(error) = self.evict_down_to_limit(IfProtectedExceedLimit::Fail).await {
            newcomer.release_room();
            return Err(error);
        }
        self.warn_if_almost_full(&mut warning).await;
        Ok(())
    }

    /// Evicts until the store is within its limit, which may have been lowered.
    pub async fn enforce_limit(&self) -> Result<(), FillError> {
        let mut warning = self.warning.lock().await;
        self.evict_down_to_limit(IfProtectedExceedLimit::EvictAll)
            .await?;
        self.warn_if_almost_full(&mut warning).await;
        Ok(())
    }

    async fn evict_down_to_limit(
        &self,
        if_exceeded: IfProtectedExceedLimit,
    ) -> Result<(), FillError> {
        let Some(limit) = self.limit else {
            return Ok(());
        };
        if self.usage.totals().stored > limit {
            self.store.drop_retired().await?;
        }

        // A victim may gain a user before its turn comes, and then another must go in its place.
        loop {
            let victims = self.usage.victims(limit);
            if if_exceeded == IfProtectedExceedLimit::Fail && self.usage.totals().protected > limit
            {
                return Err(FillError::OverLimit(ByteSize(limit)));
            }
            if victims.is_empty() {
                return Ok(self.store.drop_orphans().await?);
            }
            for image in victims {
                if let Err(error) = self.evict(&image).await {
                    return Err(FillError::Store(format!("cannot evict {image}: {error}")));
                }
            }
        }
    }

    /// A pod may come for the image at any moment, so each step checks again that it is idle.
    async fn evict(&self, image: &ImageRef) -> anyhow::Result<()> {
        let api = Api::all(self.process.client.clone());
        for entry in self.demand.cached_images_of(image) {
            if !self.usage.is_idle(image) || entry.is_being_deleted() {
                continue;
            }
            // The deletion is conditional, so an image that has just been retained stays.
            if let Err(error) = write::delete(&api, &entry.object).await {
                anyhow::bail!(describe(&error));
            }

            let message = format!(
                "{image} was the least recently used of the unused images, and the store needed room"
            );
            let event = match entry.object.upstream_state() {
                Some(upstream_state::LOST) => {
                    Event::warning("Evicted", format!("{message}; its registry has lost it"))
                }
                _ => Event::normal("Evicted", message),
            };
            event
                .publish(&self.process, &entry.object.object_ref(&()))
                .await;
        }

        // The CachedImage's finalizer may have removed the image already.
        if self.usage.is_idle(image) || self.store.image(image).is_none() {
            if self.store.remove(image).await? {
                self.counters.removed_images.inc();
            }
            self.counters.evictions.inc();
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
        let namespace = ObjectReference {
            api_version: Some("v1".into()),
            kind: Some("Namespace".into()),
            name: Some(self.process.namespace.clone()),
            ..Default::default()
        };
        Event::warning("StoreAlmostFull", message)
            .publish(&self.process, &namespace)
            .await;
    }
}
