//! The metrics that are particular to remote sync.

use controller_kit::metrics::{Counter, Gauge, Labelled, Metrics};
use kuik_core::conditions::{self, READY};

use super::{dependencies::Resources, status::has_failed_as_a_whole};

/// Counts the passes over targets.
pub struct TargetPasses {
    by_result: Labelled<Counter, 1>,
}

impl TargetPasses {
    pub fn register(metrics: &Metrics) -> Self {
        Self {
            by_result: metrics.add(
                "kuik_remote_sync_target_passes",
                "Passes over a target, by result",
            ),
        }
    }

    pub fn count_success(&self) {
        self.by_result
            .get_or_create(&[("result", "ok".into())])
            .inc();
    }

    pub fn count_failure(&self) {
        self.by_result
            .get_or_create(&[("result", "error".into())])
            .inc();
    }
}

/// Exports how many targets are ready and how many are not, as the resources' statuses say.
pub fn export_targets(metrics: &Metrics, resources: Resources) {
    let targets: Labelled<Gauge, 1> =
        metrics.add("kuik_remote_sync_targets", "Targets, by readiness");
    metrics.before_scrape(move || {
        let mut total = 0;
        let mut ready = 0;
        for resource in resources.values() {
            if let Some(status) = &resource.status
                && let Some(aggregated) = &status.aggregated
            {
                total += i64::from(aggregated.total);
                if !has_failed_as_a_whole(status) {
                    ready += i64::from(aggregated.ready);
                }
            }
        }
        targets
            .get_or_create(&[("ready", "true".into())])
            .set(ready);
        targets
            .get_or_create(&[("ready", "false".into())])
            .set(total - ready);
    });
}

/// Exports how many resources cannot get their package, and so can roll nothing out.
pub fn export_unavailable_packages(metrics: &Metrics, resources: Resources) {
    let unavailable: Gauge = metrics.add(
        "kuik_remote_sync_unavailable_packages",
        "RemoteRootSyncSets whose package cannot be pulled, or fails its verification",
    );
    metrics.before_scrape(move || {
        let mut count = 0;
        for resource in resources.values() {
            if !resource.spec.suspend
                && let Some(status) = &resource.status
                && let Some(ready) = conditions::find_false(&status.conditions, READY)
                && matches!(ready.reason.as_str(), "PullFailed" | "VerificationError")
            {
                count += 1;
            }
        }
        unavailable.set(count);
    });
}
