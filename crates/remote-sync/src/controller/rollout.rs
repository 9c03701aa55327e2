//! Decides which targets get the package now, which must wait, and which are left.
//!
//! Everything here happens in memory. An order takes effect when the pass of its target runs.

use std::sync::Arc;

use controller_kit::{queue::Queue, watch::Key};
use kuik_core::{
    api::sync::{ClusterRef, DeletionPolicy, RemoteRootSyncSet, SyncStatus},
    failure::Failure,
};
use tokio_util::sync::CancellationToken;

use super::{
    assignments::{ApplyOrder, Assignment, Assignments, Order, Progress, Pruning},
    dependencies::{self, Resources},
    desired_state::managed_targets,
    preflight,
    resolution::{Resolution, SpecVersion, Timing},
    status::{Report, TargetReport, target_status},
    target_state::TargetState,
    work::Work,
};
use crate::{
    cluster::{Permissions, WriteOptions, inventory::Inventories},
    inputs::targets::{Waves, label},
    package::Release,
};

/// Each request in flight holds a connection, so a large fleet gets fewer for each target.
const REQUESTS_PER_RESOURCE: usize = 128;

/// One look at the rollout of one resource.
pub struct Rollout<'a> {
    pub key: &'a Key,
    pub resource: &'a RemoteRootSyncSet,
    /// The status as it was last written, perhaps by another leader.
    pub status: &'a SyncStatus,
    pub permissions: &'a Permissions,
    pub resources: &'a Resources,
    pub inventories: &'a Inventories,
    pub assignments: &'a Assignments,
    pub queue: &'a Queue<Work>,
}

/// What holds for every target in one look at a rollout.
struct RolloutContext {
    /// The lowest wave with a target that is not Ready. The waves above it wait.
    open_wave: i32,
    options: Arc<WriteOptions>,
    requests_at_once: usize,
}

impl Rollout<'_> {
    /// Gives the package to each target whose wave is open, and leaves those that are no longer
    /// named.
    pub fn advance(&self, resolution: &Resolution) -> Report {
        let waves = resolution
            .targets
            .clone()
            .unwrap_or_else(|| self.reported_targets());
        let invalid_dependencies =
            dependencies::check(self.resources, self.permissions, self.key, self.resource).err();
        let mut report = Report {
            failure: invalid_dependencies.or_else(|| resolution.failure.clone()),
            ..Report::default()
        };
        let is_halted = report.failure.is_some();
        if !is_halted {
            report.digest = resolution.releases.digest.clone();
        }
        let context = RolloutContext {
            open_wave: self.open_wave(&waves, resolution),
            options: Arc::new(WriteOptions::of(&self.resource.spec)),
            requests_at_once: (REQUESTS_PER_RESOURCE / waves.len().max(1)).clamp(2, 16),
        };

        for (target, wave) in &waves {
            self.assignments.stop_leaving(self.key, target);
            if let Err(why) = self
                .permissions
                .check_reference(target, self.key.namespace())
            {
                let failure = Failure::invalid_spec(format!("{}: {why}", label(target)));
                report.failure.get_or_insert(failure);
                report
                    .targets
                    .insert(target.clone(), TargetState::Error(why).into());
                continue;
            }
            let state = match resolution.release(target) {
                Some(release) if !is_halted => self.offer(target, *wave, release, &context),
                last_good => self.maintain(target, last_good, &context),
            };
            let assignment = self.assignments.get(self.key, target);
            let applied = assignment.and_then(|assignment| assignment.progress.applied);
            report
                .targets
                .insert(target.clone(), TargetReport { state, applied });
        }

        let deletes_nothing = self.resource.spec.deletion_policy == DeletionPolicy::Orphan;
        let may_leave =
            resolution.targets.is_some() && (deletes_nothing || report.failure.is_none());
        for target in managed_targets(self.key, self.inventories, self.assignments) {
            if waves.contains_key(&target) {
                continue;
            }
            if may_leave {
                self.leave(&target);
            } else {
                self.assignments.stop_leaving(self.key, &target);
            }
            let state = self.leaving_standing(&target);
            report.targets.insert(target, state.into());
        }
        report
    }

    /// Gives a target its release, unless it must wait for that.
    fn offer(
        &self,
        target: &ClusterRef,
        wave: i32,
        release: &Arc<Release>,
        context: &RolloutContext,
    ) -> TargetState {
        // A target that has the release keeps it in step, even if a lower wave fails later.
        if !self.is_reported_to_have(target, release) {
            let mut why_wait = None;
            if wave > context.open_wave {
                why_wait = Some(format!(
                    "waiting for wave {} to be ready",
                    context.open_wave
                ));
            }
            let why_wait =
                why_wait.or_else(|| dependencies::why_wait(self.resources, self.resource, target));
            if let Some(why) = why_wait {
                return self
                    .state(target, release)
                    .unwrap_or(TargetState::Pending(why));
            }
        }
        self.assign(
            target,
            self.order(release, context),
            context.requests_at_once,
        );
        let state = self.state(target, release);
        state.unwrap_or_else(|| TargetState::Pending("applying".into()))
    }

    /// While the resource has a failure, a target keeps what it has. An order from before goes on,
    /// and after a restart there is one again for the release that the status reports.
    fn maintain(
        &self,
        target: &ClusterRef,
        last_good: Option<&Arc<Release>>,
        context: &RolloutContext,
    ) -> TargetState {
        let assignment = self.assignments.get(self.key, target);
        if assignment.is_none()
            && let Some(release) = last_good
            && self.is_reported_to_have(target, release)
        {
            self.assign(
                target,
                self.order(release, context),
                context.requests_at_once,
            );
        }
        assignment
            .and_then(|assignment| assignment.progress.state)
            .or_else(|| TargetState::reported(target_status(self.status, target)?))
            .unwrap_or_else(|| TargetState::Pending("there is no package to apply".into()))
    }

    /// Leaves every target. The report lists those for which that has not ended yet.
    pub fn leave_all(&self) -> Report {
        let dependent = dependencies::leaving_first(self.resources, self.key, self.resource);
        if dependent.is_some() {
            self.assignments.withdraw(self.key);
        }
        let mut report = Report::default();
        for target in managed_targets(self.key, self.inventories, self.assignments) {
            let state = match &dependent {
                Some(dependent) => {
                    TargetState::Pending(format!("waiting for {dependent} to be removed first"))
                }
                None => {
                    self.leave(&target);
                    self.leaving_standing(&target)
                }
            };
            report.targets.insert(target, state.into());
        }
        report
    }

    /// The targets that the status lists, all in one wave.
    fn reported_targets(&self) -> Waves {
        self.status
            .targets
            .iter()
            .map(|target| (target.reference.clone(), 0))
            .collect()
    }

    fn order(&self, release: &Arc<Release>, context: &RolloutContext) -> Order {
        Order::Apply(ApplyOrder {
            release: release.clone(),
            options: context.options.clone(),
            pruning: if self.resource.spec.prune {
                Pruning::Delete
            } else {
                Pruning::Forget
            },
        })
    }

    fn open_wave(&self, waves: &Waves, resolution: &Resolution) -> i32 {
        let state = |target| self.state(target, resolution.release(target)?);
        waves
            .iter()
            .filter(|(target, _)| state(target) != Some(TargetState::Ready))
            .map(|(_, wave)| *wave)
            .min()
            .unwrap_or(i32::MAX)
    }

    fn is_reported_to_have(&self, target: &ClusterRef, release: &Release) -> bool {
        target_status(self.status, target)
            .is_some_and(|status| release.revision.is_reported_in(status))
    }

    /// How a target stands with a release, if it has been given that.
    fn state(&self, target: &ClusterRef, release: &Release) -> Option<TargetState> {
        if let Some(assignment) = self.assignments.get(self.key, target)
            && assignment
                .release()
                .is_some_and(|given| given.revision == release.revision)
            && assignment.spec_version == SpecVersion::of(self.resource)
            && let Some(observed) = assignment.progress.state
        {
            return Some(observed);
        }
        let reported = target_status(self.status, target)?;
        if !release.revision.is_reported_in(reported) {
            return None;
        }
        TargetState::reported(reported)
    }

    /// How a target stands that is no longer named: why leaving it has failed, if it has.
    fn leaving_standing(&self, target: &ClusterRef) -> TargetState {
        if let Some(assignment) = self.assignments.get(self.key, target)
            && let Order::Leave(_) = assignment.order
            && let Some(state) = assignment.progress.state
        {
            return state;
        }
        TargetState::Pending("it is being removed".into())
    }

    fn leave(&self, target: &ClusterRef) {
        self.assign(target, Order::Leave(self.resource.spec.deletion_policy), 1);
    }

    /// Gives a target an order and asks for its pass, unless it has this order already.
    fn assign(&self, target: &ClusterRef, order: Order, requests_at_once: usize) {
        let spec_version = SpecVersion::of(self.resource);
        let current = self.assignments.get(self.key, target);
        if current.is_some_and(|current| current.is_for(&order, &spec_version)) {
            return;
        }

        // Only a revision that is new to the target needs a pre-flight.
        let preflight = match &order {
            Order::Apply(order) if !self.is_reported_to_have(target, &order.release) => {
                preflight::checks(self.key, &self.resource.spec)
            }
            _ => None,
        };
        let assignment = Assignment {
            order,
            spec_version,
            timing: Timing::of(&self.resource.spec).unwrap_or_default(),
            requests_at_once,
            cancel: CancellationToken::new(),
            progress: Progress::new(preflight),
        };
        self.assignments.replace(self.key, target, assignment);
        self.queue
            .push(Work::Target(self.key.clone(), target.clone()));
    }
}

#[cfg(test)]
mod tests {
    use kuik_core::api::sync::SyncSpec;

    use super::*;
    use crate::{cluster::inventory::Subject, inputs::values::Releases};

    /// A resource whose deletion policy is Delete, with no cluster behind it.
    struct Fleet {
        key: Key,
        resource: RemoteRootSyncSet,
        assignments: Assignments,
    }

    fn target(name: &str) -> ClusterRef {
        ClusterRef {
            api_version: "v1".into(),
            kind: "Secret".into(),
            namespace: "fleet".into(),
            name: name.into(),
        }
    }

    fn waves(targets: &[(&str, i32)]) -> Option<Waves> {
        Some(
            targets
                .iter()
                .map(|(name, wave)| (target(name), *wave))
                .collect(),
        )
    }

    impl Fleet {
        fn new() -> Self {
            let spec = SyncSpec {
                deletion_policy: DeletionPolicy::Delete,
                ..Default::default()
            };
            Self {
                key: Key::new("fleet", "web"),
                resource: RemoteRootSyncSet::new("web", spec),
                assignments: Assignments::default(),
            }
        }

        fn advance(&self, targets: Option<Waves>) {
            let release = Arc::new(Release::of_yaml(""));
            let mut releases = Releases::default();
            for target in targets.iter().flat_map(Waves::keys) {
                releases.by_target.insert(target.clone(), release.clone());
            }
            let failure = Failure::retrying("SelectorFailed", "timed out");
            let resolution = Resolution {
                spec_version: SpecVersion::of(&self.resource),
                failure: targets.is_none().then_some(failure),
                targets,
                releases: Arc::new(releases),
            };
            let rollout = Rollout {
                key: &self.key,
                resource: &self.resource,
                status: &SyncStatus::default(),
                permissions: &Permissions::default(),
                resources: &dependencies::cache(),
                inventories: &Subject::cache(),
                assignments: &self.assignments,
                queue: &Queue::default(),
            };
            rollout.advance(&resolution);
        }

        fn end_pass(&self, name: &str, state: TargetState) {
            let mut assignment = self.assignments.get(&self.key, &target(name)).unwrap();
            assignment.progress.state = Some(state);
            self.assignments
                .update(&self.key, &target(name), assignment);
        }

        fn applying(&self) -> Vec<String> {
            let mut targets = self.assignments.targets(&self.key);
            targets.retain(|target| {
                self.assignments
                    .get(&self.key, target)
                    .unwrap()
                    .release()
                    .is_some()
            });
            targets.into_iter().map(|target| target.name).collect()
        }
    }

    #[tokio::test]
    async fn a_wave_opens_when_those_below_are_ready() {
        let fleet = Fleet::new();
        let targets = waves(&[("a", -1), ("b", -1), ("c", 2), ("d", 5)]);
        fleet.advance(targets.clone());
        assert_eq!(fleet.applying(), ["a", "b"]);

        fleet.end_pass("a", TargetState::Ready);
        fleet.end_pass("b", TargetState::Waiting("it is not Available".into()));
        fleet.advance(targets.clone());
        assert_eq!(fleet.applying(), ["a", "b"]);

        fleet.end_pass("b", TargetState::Ready);
        fleet.advance(targets);
        assert_eq!(fleet.applying(), ["a", "b", "c"]);
    }

    #[tokio::test]
    async fn a_target_that_is_named_again_is_not_left_while_it_waits_for_its_wave() {
        let fleet = Fleet::new();
        fleet.advance(waves(&[("a", 0), ("b", 0)]));
        fleet.advance(waves(&[("a", 0)]));
        let leaving = fleet.assignments.get(&fleet.key, &target("b")).unwrap();
        fleet.advance(waves(&[("a", 0), ("b", 1)]));
        assert!(leaving.cancel.is_cancelled());
    }

    #[tokio::test]
    async fn a_selector_that_fails_drops_no_target() {
        let mut fleet = Fleet::new();
        fleet.resource.spec.deletion_policy = DeletionPolicy::Orphan;
        fleet.advance(waves(&[("a", 0)]));
        fleet.advance(None);
        assert_eq!(fleet.applying(), ["a"]);
    }
}
