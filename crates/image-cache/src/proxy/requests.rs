//! What the proxy keeps count of.

use std::{
    sync::atomic::{AtomicBool, Ordering},
    time::Duration,
};

use controller_kit::metrics::{BoundedValues, Counter, Labelled, Metrics};
use http::StatusCode;
use oci_serve::{Pull, Reply};

use crate::{headers, metrics::PullTimes};

/// The requests that the proxy has answered.
pub struct Requests {
    counter: Labelled<Counter, 3>,
    /// A series of `counter` begins with its first request, which Prometheus cannot see as a rise.
    failures: Counter,
    times: PullTimes,
    registries: BoundedValues,
    was_asked_as_mirror: AtomicBool,
}

impl Requests {
    pub fn new(metrics: &Metrics) -> Self {
        metrics.add_build_info("kube_image_keeper_proxy_build_info");
        Self {
            counter: metrics.add(
                "kube_image_keeper_proxy_http_requests",
                "Requests for manifests, blobs and referrers",
            ),
            failures: metrics.add(
                "kuik_image_cache_proxy_failures",
                "Requests that no source could answer",
            ),
            times: PullTimes::new(metrics),
            registries: BoundedValues::default(),
            was_asked_as_mirror: AtomicBool::new(false),
        }
    }

    pub fn count(&self, pull: &Pull, reply: &Reply, took: Duration) {
        self.times.observe(pull, took);
        if reply.status().is_server_error() || reply.status() == StatusCode::TOO_MANY_REQUESTS {
            self.failures.inc();
        }
        if pull.is_mirrored {
            self.was_asked_as_mirror.store(true, Ordering::Relaxed);
        }
        let registry = reply.header(headers::REGISTRY).unwrap_or_default();
        let is_hit = reply.header(headers::CACHE) == Some(headers::HIT);
        let labels = [
            ("registry", self.registries.label(registry)),
            ("statusCode", reply.status().as_str().into()),
            ("cacheHit", is_hit.to_string()),
        ];
        self.counter.get_or_create(&labels).inc();
    }

    /// Whether the runtime has ever used the proxy as its mirror.
    pub fn was_asked_as_mirror(&self) -> bool {
        self.was_asked_as_mirror.load(Ordering::Relaxed)
    }
}
