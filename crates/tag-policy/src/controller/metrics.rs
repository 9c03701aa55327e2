//! The tag policy's own metrics.

use std::time::Duration;

use controller_kit::{
    metrics::{Counter, Gauge, Labelled, Metrics},
    watch::{Cache, Key},
};
use jiff::Timestamp;
use kuik_core::{
    api::flux::{ImagePolicy, ImageRepository, Pass},
    conditions::{self, READY},
    duration,
};
use prometheus_client::metrics::{
    family::Family,
    histogram::{Histogram, exponential_buckets},
};

pub fn scans(metrics: &Metrics) -> Labelled<Counter, 1> {
    metrics.add(
        "kuik_tag_policy_scans",
        "Scans of an ImageRepository, by result",
    )
}

/// Counts the objects of both kinds at each scrape.
pub fn count_objects(
    metrics: &Metrics,
    repositories: Cache<ImageRepository>,
    policies: Cache<ImagePolicy, Key>,
) {
    let objects: Labelled<Gauge, 2> =
        metrics.add("kuik_tag_policy_objects", "Objects, by kind and readiness");
    let problems = metrics.problems.clone();
    metrics.before_scrape(move || {
        let mut not_ready = Vec::new();
        let mut count = |kind: &str, key: Key, pass: Option<&Pass>| {
            let is_ready = pass.is_some_and(|pass| conditions::is_true(&pass.conditions, READY));
            let labels = [("kind", kind.into()), ("ready", is_ready.to_string())];
            objects.get_or_create(&labels).inc();
            if !is_ready {
                not_ready.push(format!("{kind} {key}"));
            }
        };
        objects.clear();
        for repository in repositories.values() {
            let pass = repository.status.as_ref().map(|status| &status.pass);
            count("ImageRepository", Key::of(&*repository), pass);
        }
        for policy in policies.values() {
            let pass = policy.status.as_ref().map(|status| &status.pass);
            count("ImagePolicy", Key::of(&*policy), pass);
        }
        problems.name("tag-policy-not-ready", not_ready);
    });
}

/// Counts at each scrape the ImageRepositories whose tags are no longer current.
pub fn count_stale_scans(metrics: &Metrics, repositories: Cache<ImageRepository>) {
    let stale: Gauge = metrics.add(
        "kuik_tag_policy_stale_scans",
        "ImageRepositories that have had no successful scan for three of their intervals",
    );
    let problems = metrics.problems.clone();
    metrics.before_scrape(move || {
        let now = Timestamp::now();
        let mut repositories = repositories.values();
        repositories.retain(|repository| is_stale(repository, now));
        let names = repositories
            .iter()
            .map(|repository| format!("{} ({})", Key::of(&**repository), repository.spec.image));
        stale.set(problems.name("stale-scan", names));
    });
}

fn is_stale(repository: &ImageRepository, now: Timestamp) -> bool {
    const MISSED_INTERVALS: u32 = 3;

    let status = repository.status.as_ref();
    let scanned = status.and_then(|status| status.last_scan_result.as_ref()?.scan_time.as_ref());
    let Some(since) = scanned.or(repository.metadata.creation_timestamp.as_ref()) else {
        return false;
    };
    let interval = duration::parse(&repository.spec.interval).unwrap_or_default();
    let allowed = interval
        .max(Duration::from_secs(1))
        .saturating_mul(MISSED_INTERVALS);
    let age = Duration::try_from(now.duration_since(since.0)).unwrap_or_default();
    !repository.spec.suspend && age > allowed
}

type ObjectLabels = [(&'static str, String); 3];

/// The one metric that Flux's controller exports for each object, under its name and its labels.
#[derive(Clone)]
pub struct Durations {
    by_object: Family<ObjectLabels, Histogram, fn() -> Histogram>,
    is_on: bool,
}

impl Durations {
    pub fn new(metrics: &Metrics, is_on: bool) -> Self {
        // Flux has ten buckets, from 10 ms to half an hour.
        let histogram: fn() -> Histogram = || {
            let factor = (1800.0_f64 / 0.01).powf(1.0 / 9.0);
            Histogram::new(exponential_buckets(0.01, factor, 10))
        };
        let by_object = Family::new_with_constructor(histogram);
        metrics.register(
            "gotk_reconcile_duration_seconds",
            "How long a pass took, by kind, name and namespace",
            by_object.clone(),
        );
        Self { by_object, is_on }
    }

    pub fn observe(&self, kind: &str, key: &Key, took: Duration) {
        if !self.is_on {
            return;
        }
        self.by_object
            .get_or_create(&object_labels(kind, key))
            .observe(took.as_secs_f64());
    }

    pub fn forget(&self, kind: &str, key: &Key) {
        self.by_object.remove(&object_labels(kind, key));
    }
}

fn object_labels(kind: &str, key: &Key) -> ObjectLabels {
    [
        ("kind", kind.into()),
        ("name", key.name().into()),
        ("namespace", key.namespace().into()),
    ]
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_scan_is_stale_after_three_intervals_unless_it_is_suspended() {
        let is_stale_at = |now: &str, suspend: bool| {
            let repository = json!({
                "metadata": {"creationTimestamp": "2026-01-01T00:00:00Z"},
                "spec": {"image": "web", "interval": "10m", "suspend": suspend},
                "status": {"lastScanResult": {"tagCount": 1, "scanTime": "2026-01-01T12:00:00Z"}},
            });
            let repository = serde_json::from_value(repository).unwrap();
            is_stale(&repository, now.parse().unwrap())
        };
        assert!(!is_stale_at("2026-01-01T12:30:00Z", false));
        assert!(is_stale_at("2026-01-01T12:30:01Z", false));
        assert!(!is_stale_at("2026-01-02T00:00:00Z", true));
    }
}
