//! What the passes over pods and the checks have found, until a source's status tells of it.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
};

use controller_kit::{
    metrics::{Gauge, Labelled, Metrics},
    queue::Queue,
    watch::Key,
};
use kuik_core::{
    api::failover::{COVERED, FILLED, Uncovered},
    conditions::find_false,
};
use parking_lot::Mutex;

use crate::{
    source::{Source, Sources},
    work::{GATHER, Work},
};

/// Why a failing pod cannot be moved.
#[derive(Clone, PartialEq)]
pub struct Blocked {
    pub source: Key,
    /// The reason of the pod's event.
    pub reason: &'static str,
    pub message: String,
}

/// The result of one source's check.
#[derive(Clone, Default, PartialEq)]
pub struct Findings {
    /// The generation of the source that was checked.
    pub generation: Option<i64>,
    /// How many images were checked.
    pub checked: usize,
    pub uncovered: BTreeSet<Uncovered>,
    /// By the digest of an index: the manifest of each of its platforms.
    pub indexes: BTreeMap<String, BTreeMap<String, String>>,
    /// What each tag in use was last known to stand for.
    pub originals: BTreeMap<String, String>,
}

pub struct Reports {
    queue: Queue<Work>,
    by_pod: Mutex<HashMap<Key, Blocked>>,
    by_source: Mutex<HashMap<Key, Findings>>,
}

/// Empties the reports when it is dropped.
pub struct TermGuard<'a> {
    reports: &'a Reports,
}

impl Drop for TermGuard<'_> {
    fn drop(&mut self) {
        self.reports.by_pod.lock().clear();
        self.reports.by_source.lock().clear();
    }
}

impl Reports {
    /// Only a leader's passes keep the reports true, so they must end with its term.
    pub fn for_one_term(&self) -> TermGuard<'_> {
        TermGuard { reports: self }
    }

    pub fn new(queue: Queue<Work>) -> Self {
        Self {
            queue,
            by_pod: Mutex::default(),
            by_source: Mutex::default(),
        }
    }

    /// Notes why a pod is blocked, or that it is not. Tells whether that is a change.
    pub fn set_blocked(&self, pod: &Key, blocked: Option<&Blocked>) -> bool {
        let before = match blocked {
            Some(blocked) => self.by_pod.lock().insert(pod.clone(), blocked.clone()),
            None => self.by_pod.lock().remove(pod),
        };
        if before.as_ref() == blocked {
            return false;
        }
        for Blocked { source, .. } in before.iter().chain(blocked) {
            self.queue.push_after(Work::Status(source.clone()), GATHER);
        }
        true
    }

    /// The distinct reasons why pods of this source are blocked.
    pub fn blocked_messages(&self, source: &Key) -> BTreeSet<String> {
        let by_pod = self.by_pod.lock();
        let ours = by_pod.values().filter(|blocked| blocked.source == *source);
        ours.map(|blocked| blocked.message.clone()).collect()
    }

    pub fn blocked_pods(&self) -> Vec<Key> {
        self.by_pod.lock().keys().cloned().collect()
    }

    pub fn set_findings(&self, source: &Key, findings: Findings) {
        let before = self
            .by_source
            .lock()
            .insert(source.clone(), findings.clone());
        if before != Some(findings) {
            self.queue.push(Work::Status(source.clone()));
        }
    }

    pub fn findings(&self, source: &Key) -> Option<Findings> {
        self.by_source.lock().get(source).cloned()
    }

    pub fn forget_findings(&self, source: &Key) {
        self.by_source.lock().remove(source);
    }

    pub fn uncovered_images(&self) -> usize {
        let by_source = self.by_source.lock();
        by_source
            .values()
            .map(|findings| findings.uncovered.len())
            .sum()
    }
}

/// Exports the totals of the reports as metrics.
pub fn count_on_scrape(metrics: &Metrics, reports: Arc<Reports>, sources: Sources) {
    let blocked: Gauge = metrics.add(
        "kuik_image_failover_blocked_pods",
        "Pods that cannot pull and have no alternate",
    );
    let uncovered: Gauge = metrics.add(
        "kuik_image_failover_uncovered_images",
        "Images in use with no working alternate",
    );
    let failing: Labelled<Gauge, 1> = metrics.add(
        "kuik_image_failover_failing_sources",
        "Sources whose condition Filled or Covered is False, by condition",
    );
    let problems = metrics.problems.clone();
    metrics.before_scrape(move || {
        let sources: Vec<_> = sources
            .keys()
            .iter()
            .filter_map(|key| sources.get(key))
            .collect();
        for kind in [FILLED, COVERED] {
            let is_failing =
                |source: &&Arc<Source>| find_false(&source.status.conditions, kind).is_some();
            let count = sources.iter().filter(is_failing).count();
            failing
                .get_or_create(&[("condition", kind.into())])
                .set(count as i64);
        }
        let statuses = || sources.iter().map(|source| &source.status);
        let without_alternate = statuses().flat_map(|status| &status.uncovered);
        problems.name(
            "uncovered",
            without_alternate.map(|uncovered| &uncovered.image),
        );
        let failed_copies = statuses().flat_map(|status| &status.unfilled);
        problems.name("unfilled", failed_copies.map(|unfilled| &unfilled.image));
        blocked.set(problems.name("no-alternate", reports.blocked_pods()));
        uncovered.set(reports.uncovered_images() as i64);
    });
}
