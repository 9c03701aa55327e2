//! The eraser's own metrics. Those that Eraser has keep their names.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use controller_kit::metrics::{Counter, Metrics};
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kuik_core::{
    api::eraser::{ImageJobStatus, Tally, phase},
    expiring::ExpiringMap,
};
use parking_lot::Mutex;
use prometheus_client::metrics::histogram::Histogram;

use super::results::FILTERED;
use crate::task::SUCCEEDED;

/// A node that has failed is named for as long as the alert about it lasts.
const NAMED_FOR: Duration = Duration::from_secs(3600);

pub struct Counters {
    /// What is said of each node that has failed of late, by its name.
    failed_nodes: Arc<Mutex<ExpiringMap<String, String>>>,
    images_removed: Counter,
    bytes_removed: Counter,
    images_vulnerable: Counter,
    nodes_succeeded: Counter,
    nodes_failed: Counter,
    jobs_ended: Counter,
    durations: Histogram,
}

impl Counters {
    pub fn new(metrics: &Metrics) -> Self {
        let durations = Histogram::new([10.0, 60.0, 300.0, 1800.0, 3600.0, 21_600.0]);
        metrics.register(
            "imagejob_duration_run_seconds",
            "How long a job took",
            durations.clone(),
        );
        let failed_nodes = Arc::<Mutex<ExpiringMap<String, String>>>::default();
        let (recent, problems) = (failed_nodes.clone(), metrics.problems.clone());
        metrics.before_scrape(move || {
            problems.name("eraser-node-failed", recent.lock().values(Instant::now()));
        });
        Self {
            failed_nodes,
            images_removed: metrics.add("images_removed_run", "Images removed"),
            bytes_removed: metrics.add(
                "kuik_node_eraser_removed_bytes",
                "The sizes of the images removed",
            ),
            images_vulnerable: metrics
                .add("vulnerable_images_run", "Images that the scanner rejected"),
            nodes_succeeded: metrics.add("pods_completed_run", "Nodes that succeeded"),
            nodes_failed: metrics.add("pods_failed_run", "Nodes that failed"),
            jobs_ended: metrics.add("imagejob_run", "Jobs that have ended"),
            durations,
        }
    }

    /// Counts what one write of a running job's status has added.
    pub fn count(&self, old: &ImageJobStatus, new: &ImageJobStatus, now: Timestamp) {
        let before: &Tally = &old.report.tally;
        let after: &Tally = &new.report.tally;
        if !after.dry_run {
            advance(
                &self.images_removed,
                before.images_removed,
                after.images_removed,
            );
            advance(&self.bytes_removed, before.bytes_freed, after.bytes_freed);
        }
        advance(
            &self.images_vulnerable,
            before.images_vulnerable,
            after.images_vulnerable,
        );
        advance(&self.nodes_succeeded, old.succeeded, new.succeeded);
        advance(&self.nodes_failed, old.failed, new.failed);
        for node in &new.report.nodes {
            if new.failed > old.failed && ![SUCCEEDED, FILTERED].contains(&node.reason.as_str()) {
                let subject = format!("{} ({})", node.name, node.reason);
                self.failed_nodes.lock().insert(
                    node.name.clone(),
                    subject,
                    Instant::now(),
                    NAMED_FOR,
                );
            }
        }

        if new.phase != phase::RUNNING
            && let Some(Time(started)) = new.start_time
        {
            self.jobs_ended.inc();
            self.durations
                .observe(now.duration_since(started).as_secs_f64());
        }
    }
}

fn advance(counter: &Counter, from: i64, to: i64) {
    counter.inc_by(to.saturating_sub(from).try_into().unwrap_or(0));
}
