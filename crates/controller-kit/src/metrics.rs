//! The Prometheus registry, with the series that every controller has.
//!
//! ```
//! use controller_kit::metrics::{BoundedValues, Counter, Labelled};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() {
//! # let process = controller_kit::testing::offline_process();
//! let pulls: Labelled<Counter, 1> = process.metrics.add("pulls", "Pulls, by registry");
//! // Users choose the registries, so their number must be bounded.
//! let registries = BoundedValues::default();
//! pulls.get_or_create(&[("registry", registries.label("ghcr.io"))]).inc();
//! # }
//! ```

use std::{
    collections::{BTreeSet, HashSet},
    sync::Arc,
    time::Duration,
};

use kuik_core::text::shorten;
use parking_lot::Mutex;
pub use prometheus_client::metrics::{counter::Counter, gauge::Gauge};
use prometheus_client::{
    metrics::{family::Family, histogram::Histogram},
    registry::{Metric, Registry},
};

/// A metric with `N` labels. Their values must come from a small set: never a pod or an image.
pub type Labelled<M, const N: usize> = Family<[(&'static str, String); N], M>;

/// A histogram of seconds, with one label.
pub type Durations = Family<[(&'static str, &'static str); 1], Histogram, fn() -> Histogram>;

fn durations() -> Durations {
    Family::new_with_constructor(|| Histogram::new([0.001, 0.01, 0.1, 1.0, 10.0, 60.0]))
}

/// Bounds a label whose values come from users, such as registry hosts.
#[derive(Clone, Default)]
pub struct BoundedValues {
    seen: Arc<Mutex<HashSet<String>>>,
}

impl BoundedValues {
    const LIMIT: usize = 50;

    /// `value` if it is among the first fifty seen, and `other` if not.
    pub fn label(&self, value: &str) -> String {
        let mut seen = self.seen.lock();
        if seen.len() < Self::LIMIT && !seen.contains(value) {
            seen.insert(value.into());
        }
        seen.get(value).cloned().unwrap_or_else(|| "other".into())
    }
}

/// The encoder escapes nothing, and one stray quote would spoil the whole page.
pub fn label_value(text: &str) -> String {
    shorten(text, 300).replace(|c: char| c == '"' || c == '\\' || c.is_control(), " ")
}

/// Names what a gauge only counts, so that an alert can say which.
#[derive(Clone, Default)]
pub struct Problems {
    series: Labelled<Gauge, 2>,
}

impl Problems {
    const MAX_SUBJECTS: usize = 10;

    /// Exports the first ten of `subjects` by name, for this scrape alone. Gives how many there are.
    pub fn name(&self, problem: &str, subjects: impl IntoIterator<Item = impl ToString>) -> i64 {
        let subjects: BTreeSet<String> = subjects
            .into_iter()
            .map(|subject| subject.to_string())
            .collect();
        for subject in subjects.iter().take(Self::MAX_SUBJECTS) {
            let labels = [
                ("problem", problem.into()),
                ("subject", label_value(subject)),
            ];
            self.series.get_or_create(&labels).set(1);
        }
        subjects.len() as i64
    }
}

/// The metrics of one process.
#[derive(Clone)]
pub struct Metrics {
    inner: Arc<Mutex<Inner>>,
    /// 1 while this replica leads.
    pub leader: Gauge,
    /// This is for the closures of [`Self::before_scrape`].
    pub problems: Problems,
    reconciles: Family<[(&'static str, &'static str); 2], Counter>,
    durations: Durations,
}

#[derive(Default)]
struct Inner {
    registry: Registry,
    /// The HELP and TYPE lines of each metric.
    headers: Vec<String>,
    before_scrape: Vec<Box<dyn Fn() + Send>>,
}

impl Metrics {
    pub(crate) fn new() -> Self {
        let metrics = Self {
            inner: Arc::default(),
            leader: Gauge::default(),
            problems: Problems::default(),
            reconciles: Family::default(),
            durations: durations(),
        };
        metrics.add_build_info("kuik_build_info");
        metrics.register(
            "kuik_leader",
            "1 while this replica holds the lease",
            metrics.leader.clone(),
        );
        metrics.register(
            "kuik_problem",
            "1 for up to ten subjects of each problem that an alert tells of",
            metrics.problems.series.clone(),
        );
        metrics.register(
            "kuik_reconciles",
            "Passes, by queue and result",
            metrics.reconciles.clone(),
        );
        metrics.register(
            "kuik_reconcile_duration_seconds",
            "How long a pass took",
            metrics.durations.clone(),
        );
        metrics
    }

    /// Exports `metric`. A counter's name gains `_total`.
    pub fn register(&self, name: &str, help: &str, metric: impl Metric) {
        let mut inner = self.inner.lock();
        inner.headers.push(format!(
            "# HELP {name} {help}.\n# TYPE {name} {}\n",
            metric.metric_type().as_str()
        ));
        inner.registry.register(name, help, metric);
    }

    /// Exports a new metric and returns its handle.
    pub fn add<M: Metric + Clone + Default>(&self, name: &str, help: &str) -> M {
        let metric = M::default();
        self.register(name, help, metric.clone());
        metric
    }

    /// Exports a new histogram of seconds, and returns its handle.
    pub fn add_durations(&self, name: &str, help: &str) -> Durations {
        let metric = durations();
        self.register(name, help, metric.clone());
        metric
    }

    /// Exports the constant 1 with the version as a label.
    pub fn add_build_info(&self, name: &str) {
        let info: Labelled<Gauge, 1> = self.add(name, "Always 1, with the version as a label");
        info.get_or_create(&[("version", env!("CARGO_PKG_VERSION").into())])
            .set(1);
    }

    /// Runs `refresh` before each scrape, for gauges that are counted from a cache.
    pub fn before_scrape(&self, refresh: impl Fn() + Send + 'static) {
        self.inner.lock().before_scrape.push(Box::new(refresh));
    }

    pub(crate) fn reconciled(&self, queue: &'static str, result: &'static str, took: Duration) {
        self.reconciles
            .get_or_create(&[("queue", queue), ("result", result)])
            .inc();
        self.durations
            .get_or_create(&[("queue", queue)])
            .observe(took.as_secs_f64());
    }

    pub(crate) fn encode(&self) -> String {
        let inner = self.inner.lock();
        self.problems.series.clear();
        for refresh in &inner.before_scrape {
            refresh();
        }
        let mut page = String::new();
        // Writing to a String cannot fail.
        let _ = prometheus_client::encoding::text::encode_registry(&mut page, &inner.registry);
        // The library leaves out a metric that has no series yet. We list it, so that it can be
        // found.
        for header in &inner.headers {
            if !page.contains(header) {
                page += header;
            }
        }
        page + "# EOF\n"
    }
}
