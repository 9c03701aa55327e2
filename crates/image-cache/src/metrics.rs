//! The controller's counters. Those that kube-image-keeper has keep its names.

use std::time::Duration;

use controller_kit::metrics::{BoundedValues, Counter, Durations, Gauge, Labelled, Metrics};
use kuik_core::ImageRef;
use oci_serve::Pull;

use crate::store::Reason;

/// The full name of one of kube-image-keeper's metrics.
pub fn keeper_name(suffix: &str) -> String {
    format!("kube_image_keeper_controller_{suffix}")
}

/// How long pulls wait for their replies, at the cache or at a proxy.
pub struct PullTimes {
    durations: Durations,
}

impl PullTimes {
    pub fn new(metrics: &Metrics) -> Self {
        Self {
            durations: metrics.add_durations(
                "kuik_image_cache_pull_duration_seconds",
                "How long a request for a manifest, a blob or referrers waited for its reply to begin",
            ),
        }
    }

    pub fn observe(&self, pull: &Pull, took: Duration) {
        let labels = [("kind", pull.wanted.kind())];
        self.durations
            .get_or_create(&labels)
            .observe(took.as_secs_f64());
    }
}

/// Clones count together.
#[derive(Clone)]
pub struct Counters {
    /// This only ever rises. It is a gauge because a counter's name would get `_total`.
    fills: Labelled<Gauge, 2>,
    registries: BoundedValues,
    pub stored_images: Counter,
    pub removed_images: Counter,
    deletions: Labelled<Counter, 1>,
    pub hits: Counter,
    pub misses: Counter,
    pub denials: Counter,
    pub upstream_bytes: Counter,
    pub node_bytes: Counter,
    pub saved_bytes: Counter,
    pub evictions: Counter,
    pub scrubbed_bytes: Counter,
    pub damaged_blobs: Counter,
}

impl Counters {
    /// Registers the counters, which can be done once for each process.
    pub fn new(metrics: &Metrics) -> Self {
        metrics.add_build_info(&keeper_name("build_info"));
        metrics.register(
            &keeper_name("is_leader"),
            "1 while this replica holds the lease",
            metrics.leader.clone(),
        );
        Self {
            fills: metrics.add(
                &keeper_name("image_caching_request"),
                "Fills that have ended, by result and registry",
            ),
            registries: BoundedValues::default(),
            stored_images: metrics.add(
                &keeper_name("image_put_in_cache"),
                "Images stored, or replaced by a newer one",
            ),
            removed_images: metrics.add(
                &keeper_name("image_removed_from_cache"),
                "Images removed from the store",
            ),
            deletions: metrics.add(
                "kuik_image_cache_deletions",
                "Images whose content has left the store, by reason: expired, evicted, deleted, withdrawn or replaced",
            ),
            hits: metrics.add(
                "kuik_image_cache_hits",
                "Requests that were answered from the store",
            ),
            misses: metrics.add("kuik_image_cache_misses", "Requests that needed upstream"),
            denials: metrics.add(
                "kuik_image_cache_denials",
                "Requests for a private image that were refused",
            ),
            upstream_bytes: metrics.add(
                "kuik_image_cache_upstream_bytes",
                "Bytes of blobs downloaded from upstream",
            ),
            node_bytes: metrics.add(
                "kuik_image_cache_node_bytes",
                "Bytes of blobs taken from nodes, because upstream could not supply them",
            ),
            saved_bytes: metrics.add(
                "kuik_image_cache_saved_bytes",
                "Bytes served without a download of their own",
            ),
            evictions: metrics.add(
                "kuik_image_cache_evictions",
                "Unused images removed to stay within --store-limit",
            ),
            scrubbed_bytes: metrics.add(
                "kuik_image_cache_scrubbed_bytes",
                "Bytes checked against their digest",
            ),
            damaged_blobs: metrics.add(
                "kuik_image_cache_damaged_blobs",
                "Blobs that failed that check",
            ),
        }
    }

    /// Logs and counts that the content which a name served is given up.
    pub fn count_deletion(&self, image: &ImageRef, reason: Reason) {
        tracing::info!(%image, %reason, "deleting an image from the store");
        let labels = [("reason", reason.to_string())];
        self.deletions.get_or_create(&labels).inc();
    }

    /// Counts a fill that has ended with `result`.
    pub fn count_fill<T, E>(&self, image: &ImageRef, result: Result<T, E>) {
        let labels = [
            ("successful", result.is_ok().to_string()),
            (
                "upstream_registry",
                self.registries.label(image.repo().registry()),
            ),
        ];
        self.fills.get_or_create(&labels).inc();
    }
}
