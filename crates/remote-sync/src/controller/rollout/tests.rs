//! Which targets get an order, with no cluster behind them.

use kuik_core::api::sync::SyncSpec;

use super::*;
use crate::{
    cluster::inventory::Subject,
    controller::settings::{RolloutSettings, Wave},
    inputs::values::Releases,
};

/// A resource whose deletion policy is Delete, with no cluster behind it.
struct Fleet {
    key: Key,
    resource: RemoteRootSyncSet,
    assignments: Assignments,
    /// The settings of every wave.
    wave: Wave,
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
            wave: Wave::default(),
        }
    }

    fn advance(&self, targets: Option<Waves>) {
        let release = Arc::new(Release::of_yaml(""));
        let mut releases = Releases::default();
        for target in targets.iter().flat_map(Waves::keys) {
            releases.by_target.insert(target.clone(), release.clone());
        }
        let failure = Failure::retrying("SelectorFailed", "timed out");
        let numbers = targets.iter().flat_map(Waves::values);
        let settings = RolloutSettings {
            waves: numbers.map(|number| (*number, self.wave)).collect(),
            ..RolloutSettings::default()
        };
        let resolution = Resolution {
            settings: Some(Arc::new(settings)),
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
            restored: &Restored::new(),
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

#[tokio::test]
async fn a_target_keeps_its_place_until_it_is_healthy_and_its_wave_until_it_has_soaked() {
    let mut fleet = Fleet::new();
    fleet.wave.max_concurrent = Some(2);
    let targets = waves(&[("a", 0), ("b", 0), ("c", 0), ("d", 0), ("e", 1)]);
    fleet.advance(targets.clone());
    fleet.end_pass("a", TargetState::Error("no answer".into()));
    fleet.advance(targets.clone());
    assert_eq!(fleet.applying(), ["a", "b"]);

    for (healthy, applying) in [("b", 3), ("a", 4), ("c", 4), ("d", 4)] {
        fleet.end_pass(healthy, TargetState::Soaking(String::new()));
        fleet.advance(targets.clone());
        assert_eq!(fleet.applying().len(), applying, "{healthy}");
    }
}
