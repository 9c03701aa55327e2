//! Exports what a registry client has learned of each registry.

use controller_kit::metrics::{BoundedValues, Counter, Gauge, Labelled, Metrics};
use oci_registry::{Client, RegistryHealth};

/// The series, which are made anew from the client's own counts at each scrape.
pub(crate) struct RegistryMetrics {
    registries: BoundedValues,
    requests: Labelled<Counter, 3>,
    failing: Labelled<Gauge, 1>,
    paused_seconds: Labelled<Gauge, 1>,
    quota_limit: Labelled<Gauge, 1>,
    quota_remaining: Labelled<Gauge, 1>,
}

impl RegistryMetrics {
    pub fn register(metrics: &Metrics, client: Client) {
        let series = Self {
            registries: BoundedValues::default(),
            requests: metrics.add(
                "kuik_registry_requests",
                "Requests to registries, by registry, kind and result",
            ),
            failing: metrics.add(
                "kuik_registry_failing",
                "1 while the last requests to a registry have failed or stalled",
            ),
            paused_seconds: metrics.add(
                "kuik_registry_paused_seconds",
                "What is left of the longest pause after a 429",
            ),
            quota_limit: metrics.add(
                "kuik_registry_quota_limit",
                "The pulls that a registry allows in a period, where it says so",
            ),
            quota_remaining: metrics.add(
                "kuik_registry_quota_remaining",
                "How many of those are left, for the login that has the fewest",
            ),
        };
        metrics.before_scrape(move || {
            series.clear();
            for (registry, health) in client.registries() {
                series.add(&registry, &health);
            }
        });
    }

    fn clear(&self) {
        self.requests.clear();
        self.failing.clear();
        self.paused_seconds.clear();
        self.quota_limit.clear();
        self.quota_remaining.clear();
    }

    fn add(&self, registry: &str, health: &RegistryHealth) {
        let registry = ("registry", self.registries.label(registry));
        for ((kind, result), count) in &health.requests {
            let labels = [
                registry.clone(),
                ("kind", kind.as_str().into()),
                ("result", result.as_str().into()),
            ];
            self.requests.get_or_create(&labels).inc_by(*count);
        }

        let labels = [registry];
        let set = |gauge: &Labelled<Gauge, 1>, value: u64| {
            let value = i64::try_from(value).unwrap_or(i64::MAX);
            gauge.get_or_create(&labels).set(value);
        };
        set(&self.failing, health.is_failing.into());
        set(&self.paused_seconds, health.paused_for.as_secs());
        if let Some(quota) = health.quota {
            set(&self.quota_limit, quota.limit);
            set(&self.quota_remaining, quota.remaining);
        }
    }
}
