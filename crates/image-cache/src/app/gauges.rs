//! The controller's gauges, which are counted at each scrape.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use controller_kit::{
    Process,
    metrics::{Gauge, Labelled, Problems},
};
use kuik_core::api::cache::{
    CachedImage,
    upstream_state::{LOST, MOVED, SAME},
};

use crate::{
    demand::{CachedImageEntry, Demand},
    fill::{Capacity, Fullness},
    metrics::keeper_name,
};

const MAX_NAMESPACES: usize = 50;

pub struct Gauges {
    up: Gauge,
    cached_images: Labelled<Gauge, 3>,
    containers: Labelled<Gauge, 2>,
    repositories: Labelled<Gauge, 1>,
    upstream_states: Labelled<Gauge, 1>,
    held_tags: Gauge,
    namespace_bytes: Labelled<Gauge, 1>,
    stored_bytes: Gauge,
    kept_bytes: Gauge,
    capacity_bytes: Gauge,
    problems: Problems,
}

impl Gauges {
    pub fn register(process: &Process, demand: Arc<Demand>, capacity: Arc<Capacity>) {
        let metrics = &process.metrics;
        let gauges = Self {
            problems: metrics.problems.clone(),
            up: metrics.add(&keeper_name("up"), "1 while the replica is ready"),
            cached_images: metrics.add(&keeper_name("cached_images"), "CachedImages, by phase"),
            containers: metrics.add(
                &keeper_name("containers_with_cached_image"),
                "Containers, by the phase of their CachedImage",
            ),
            repositories: metrics.add(&keeper_name("repositories"), "Repositories, by phase"),
            upstream_states: metrics.add(
                "kuik_image_cache_upstream_images",
                "Cached images, by whether upstream has the same, has moved the tag, or has lost it",
            ),
            held_tags: metrics.add(
                "kuik_image_cache_held_tags",
                "Tags that have moved upstream, and whose new digest is not released",
            ),
            namespace_bytes: metrics.add(
                "kuik_image_cache_namespace_bytes",
                "Bytes of the images that each of the 50 largest namespaces uses, as tenant, with a shared layer split evenly. The rest are (other)",
            ),
            stored_bytes: metrics.add("kuik_image_cache_stored_bytes", "Bytes in the store"),
            kept_bytes: metrics.add(
                "kuik_image_cache_kept_bytes",
                "Bytes of the images that cannot be evicted",
            ),
            capacity_bytes: metrics.add(
                "kuik_image_cache_capacity_bytes",
                "--store-limit, or else the size of the volume, or else 0",
            ),
        };
        let health = process.health.clone();
        metrics.before_scrape(move || {
            gauges.up.set(health.problems().is_empty().into());
            gauges.set_fullness(&capacity.measure());
            gauges.count_objects(&demand);
            gauges.count_upstream_states(&demand);
            gauges.set_namespace_bytes(capacity.namespace_bytes());
        });
    }

    /// The label is not `namespace`, which a scrape sets to the cache's own.
    fn set_namespace_bytes(&self, by_namespace: BTreeMap<Arc<str>, u64>) {
        let mut largest_first = Vec::from_iter(by_namespace);
        largest_first.sort_by_key(|(_, bytes)| Reverse(*bytes));
        self.namespace_bytes.clear();
        for (rank, (namespace, bytes)) in largest_first.iter().enumerate() {
            let name = if rank < MAX_NAMESPACES {
                namespace
            } else {
                "(other)"
            };
            let labels = [("tenant", name.to_owned())];
            self.namespace_bytes
                .get_or_create(&labels)
                .inc_by(saturated(*bytes));
        }
    }

    fn set_fullness(&self, fullness: &Fullness) {
        self.stored_bytes.set(saturated(fullness.stored));
        self.kept_bytes.set(saturated(fullness.protected));
        self.capacity_bytes
            .set(saturated(fullness.capacity.unwrap_or(0)));
    }

    fn count_upstream_states(&self, demand: &Demand) {
        let entries = demand.cached_images.values();
        let images_that = |holds: fn(&CachedImage) -> bool| {
            let chosen = entries.iter().filter(move |entry| holds(&entry.object));
            chosen.filter_map(|entry| entry.image())
        };
        let held = images_that(|object| object.held_back_digest().is_some());
        self.held_tags.set(self.problems.name("held-tag", held));
        let last_copies = images_that(|object| object.upstream_state() == Some(LOST));
        self.problems.name("last-copy", last_copies);
        for state in [SAME, MOVED, LOST] {
            let in_state = entries
                .iter()
                .filter(|entry| entry.object.upstream_state() == Some(state));
            let labels = [("state", state.to_owned())];
            self.upstream_states
                .get_or_create(&labels)
                .set(in_state.count() as i64);
        }
    }

    fn count_objects(&self, demand: &Demand) {
        self.cached_images.clear();
        for entry in demand.cached_images.values() {
            let [status, cached] = status_labels(&entry);
            let expiring = (
                "expiring",
                entry.object.spec.expires_at.is_some().to_string(),
            );
            self.cached_images
                .get_or_create(&[status, cached, expiring])
                .inc();
        }

        self.containers.clear();
        let mut not_cached = BTreeSet::new();
        for used in demand.pods.values().iter().flat_map(|usage| &usage.images) {
            if let Some(entry) = demand.cached_images_of(&used.image).first() {
                self.containers.get_or_create(&status_labels(entry)).inc();
                if !entry.object.is_ready() {
                    not_cached.insert(used.image.clone());
                }
            }
        }
        self.problems.name("not-cached", not_cached);

        self.repositories.clear();
        for entry in demand.repositories.values() {
            let status = entry.object.status.as_ref();
            let phase = status.and_then(|status| status.phase.clone());
            let labels = [("status", phase.unwrap_or_default())];
            self.repositories.get_or_create(&labels).inc();
        }
    }
}

fn saturated(bytes: u64) -> i64 {
    i64::try_from(bytes).unwrap_or(i64::MAX)
}

fn status_labels(entry: &CachedImageEntry) -> [(&'static str, String); 2] {
    let is_cached = entry
        .object
        .status
        .as_ref()
        .is_some_and(|status| status.is_cached);
    [
        ("status", entry.phase().into()),
        ("cached", is_cached.to_string()),
    ]
}
