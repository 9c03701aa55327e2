//! The metrics that are particular to remote sync.

use controller_kit::{
    metrics::{Counter, Gauge, Labelled, Metrics, label_value},
    watch::Key,
};
use kuik_core::{
    api::rollout::{SOAKING, WAITING_FOR_APPROVAL},
    conditions::{self, READY},
};

use super::{dependencies::Resources, status::has_failed_as_a_whole};

/// Each failed revision has a series of its own, up to this many.
const MAX_FAILED_SERIES: usize = 100;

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

/// Exports how many targets are ready and how many are not, as the resources' statuses say. Those
/// that only wait for a soak or an approval are counted apart.
pub fn export_targets(metrics: &Metrics, resources: Resources) {
    let targets: Labelled<Gauge, 1> =
        metrics.add("kuik_remote_sync_targets", "Targets, by readiness");
    let problems = metrics.problems.clone();
    metrics.before_scrape(move || {
        let mut names = Vec::new();
        let mut total = 0;
        let mut ready = 0;
        let mut waiting = 0;
        for resource in resources.values() {
            if let Some(status) = &resource.status
                && let Some(aggregated) = &status.aggregated
            {
                total += i64::from(aggregated.total);
                if !has_failed_as_a_whole(status) {
                    ready += i64::from(aggregated.ready);
                }
                if conditions::find(&status.conditions, READY)
                    .is_some_and(|ready| [SOAKING, WAITING_FOR_APPROVAL].contains(&&*ready.reason))
                {
                    waiting += i64::from(aggregated.total - aggregated.ready);
                    continue;
                }
                for target in &status.targets {
                    if has_failed_as_a_whole(status)
                        || !conditions::is_true(&target.conditions, READY)
                    {
                        names.push(format!(
                            "{} of {}",
                            target.reference.label(),
                            Key::of(&*resource)
                        ));
                    }
                }
            }
        }
        problems.name("target-not-ready", names);
        let not_ready = total - ready - waiting;
        for (state, count) in [("true", ready), ("waiting", waiting), ("false", not_ready)] {
            targets.get_or_create(&[("ready", state.into())]).set(count);
        }
    });
}

/// Exports how many resources cannot get their package, and so can roll nothing out.
pub fn export_unavailable_packages(metrics: &Metrics, resources: Resources) {
    let unavailable: Gauge = metrics.add(
        "kuik_remote_sync_unavailable_packages",
        "RemoteRootSyncSets whose package cannot be pulled, or fails its verification",
    );
    let problems = metrics.problems.clone();
    metrics.before_scrape(move || {
        let mut names = Vec::new();
        for resource in resources.values() {
            if !resource.spec.suspend
                && let Some(status) = &resource.status
                && let Some(ready) = conditions::find_false(&status.conditions, READY)
                && matches!(ready.reason.as_str(), "PullFailed" | "VerificationError")
            {
                let package = &resource.spec.template.oci.repository;
                names.push(format!("{} ({package})", Key::of(&*resource)));
            }
        }
        unavailable.set(problems.name("package-unavailable", names));
    });
}

/// Exports each resource whose newest revision has failed, so that an alert can say where and why.
pub fn export_failed_revisions(metrics: &Metrics, resources: Resources) {
    let failed: Labelled<Gauge, 5> = metrics.add(
        "kuik_remote_sync_failed_revision",
        "1 for each RemoteRootSyncSet whose newest revision has failed",
    );
    metrics.before_scrape(move || {
        let mut series = Vec::new();
        for resource in resources.values() {
            if let Some(revision) = resource
                .status
                .as_ref()
                .and_then(|status| status.revision.as_ref())
                && let Some(failure) = resource.failure_of(revision)
            {
                series.push([
                    ("resource", Key::of(&*resource).to_string()),
                    ("revision", label_value(revision)),
                    ("images", label_value(&failure.images.join(", "))),
                    ("target", label_value(&failure.target.label())),
                    ("cause", label_value(&failure.message)),
                ]);
            }
        }
        series.sort();
        failed.clear();
        for labels in series.iter().take(MAX_FAILED_SERIES) {
            failed.get_or_create(labels).set(1);
        }
    });
}
