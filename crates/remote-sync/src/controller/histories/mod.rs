//! A property test: through any history, an object that is wanted never loses its UID.
//!
//! The real rollout and the real passes over targets run against clusters in memory. Two resources
//! share a few objects, and several references lead to one cluster. Packages, references and waves
//! change, pulls and requests fail, and the controller restarts, all in a seeded order.

mod fake;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use controller_kit::{PassLimit, queue::Queue, testing, watch::Key};
use fastrand::Rng;
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::Api;
use kuik_core::{
    api::sync::{ClusterRef, DeletionPolicy, RemoteRootSyncSet, SyncSpec},
    failure::Failure,
};

use self::fake::{Fake, REFERENCES, cluster_behind};
use super::{
    assignments::Assignments,
    copies::Restored,
    dependencies::{self, Resources},
    desired_state::DesiredState,
    metrics::TargetPasses,
    preflight::Preflight,
    resolution::{Resolution, Resolutions, SpecVersion},
    rollout::Rollout,
    settings::{RolloutSettings, Wave},
    sync::Syncer,
};
use crate::{
    cluster::{Permissions, inventory::Inventories, reference},
    inputs::{targets::Waves, values::Releases},
    package::Release,
};

const SEEDS: u64 = 40;
const STEPS: usize = 250;
/// A name with a slash is a ConfigMap, and `shared` is the Namespace that one of those is in.
const OBJECTS: [&str; 5] = ["shared", "shared/a", "default/b", "default/c", "default/d"];

type Objects = BTreeSet<&'static str>;

/// What a resource's spec asks for.
#[derive(Clone, Default)]
struct Spec {
    objects: Objects,
    waves: Waves,
}

struct Owner {
    key: Key,
    resource: RemoteRootSyncSet,
    spec: Spec,
    /// The last spec whose package could be pulled. It outlives a restart, as a stored copy does.
    last_good: Spec,
    has_pull_failed: bool,
}

struct World {
    rng: Rng,
    fake: Fake,
    owners: Vec<Owner>,
    resolutions: Resolutions,
    assignments: Assignments,
    preflight: Arc<Preflight>,
    /// Every release so far. They outlive a restart, as stored copies do.
    stored: Restored,
    deletions: usize,
}

fn target(name: &str) -> ClusterRef {
    let written = ClusterRef {
        kind: "Secret".into(),
        name: name.into(),
        ..ClusterRef::default()
    };
    reference::complete(&written, "fleet")
}

fn releases_of(spec: &Spec) -> Releases {
    let document = |name: &&str| match name.split_once('/') {
        Some((namespace, name)) => {
            format!(
                "---\n{{apiVersion: v1, kind: ConfigMap, metadata: {{namespace: {namespace}, name: {name}}}}}\n"
            )
        }
        None => format!("---\n{{apiVersion: v1, kind: Namespace, metadata: {{name: {name}}}}}\n"),
    };
    let release = Arc::new(Release::of_yaml(
        &spec.objects.iter().map(document).collect::<String>(),
    ));
    Releases {
        digest: Some(release.revision.digest.clone()),
        package: None,
        by_target: spec
            .waves
            .keys()
            .map(|target| (target.clone(), release.clone()))
            .collect(),
    }
}

impl Spec {
    fn has(&self, cluster: usize, object: &str) -> bool {
        let reaches = self
            .waves
            .keys()
            .any(|target| cluster_behind(&target.name) == cluster);
        reaches && self.objects.contains(object)
    }
}

impl Owner {
    fn new(name: &str) -> Self {
        let spec = SyncSpec {
            prune: true,
            deletion_policy: DeletionPolicy::Delete,
            ..SyncSpec::default()
        };
        let mut resource = RemoteRootSyncSet::new(name, spec);
        resource.metadata.namespace = Some("fleet".into());
        Self {
            key: Key::of(&resource),
            resource,
            spec: Spec::default(),
            last_good: Spec::default(),
            has_pull_failed: false,
        }
    }

    fn note_edit(&mut self) {
        *self.resource.metadata.generation.get_or_insert(0) += 1;
        self.has_pull_failed = false;
    }

    fn is_deleting(&self) -> bool {
        self.resource.metadata.deletion_timestamp.is_some()
    }

    /// Nobody can know what is in a package that cannot be pulled.
    fn wants(&self, cluster: usize, object: &str, deleter: &Key) -> bool {
        let is_knowable = if !self.has_pull_failed {
            true
        } else if self.key == *deleter {
            self.last_good.objects.contains(object)
        } else {
            let mut common = self.last_good.clone();
            common
                .waves
                .retain(|target, _| self.spec.waves.contains_key(target));
            common.has(cluster, object)
        };
        !self.is_deleting() && is_knowable && self.spec.has(cluster, object)
    }
}

impl World {
    fn resources(&self) -> Resources {
        let resources = dependencies::cache();
        resources.preload(
            self.owners
                .iter()
                .map(|owner| (owner.key.clone(), owner.resource.clone())),
        );
        resources
    }

    fn inventories(&self) -> Inventories {
        self.fake.inventories()
    }

    fn edit_package(&mut self, index: usize) {
        let mut objects: Objects = OBJECTS
            .into_iter()
            .filter(|_| self.rng.u8(..5) < 2)
            .collect();
        if objects.contains("shared/a") {
            objects.insert("shared");
        }
        self.owners[index].spec.objects = objects;
        self.owners[index].note_edit();
    }

    fn edit_targets(&mut self, index: usize) {
        let mut waves = Waves::new();
        for name in REFERENCES {
            if self.rng.bool() {
                waves.insert(target(name), self.rng.i32(0..2));
            }
        }
        self.owners[index].spec.waves = waves;
        self.owners[index].note_edit();
    }

    fn resolve(&mut self, index: usize, does_pull_fail: bool) {
        let owner = &mut self.owners[index];
        owner.has_pull_failed = does_pull_fail;
        if !does_pull_fail {
            owner.last_good = owner.spec.clone();
        }
        let numbers = owner.spec.waves.values();
        let settings = RolloutSettings {
            waves: numbers.map(|number| (*number, Wave::default())).collect(),
            ..RolloutSettings::default()
        };
        let resolution = Resolution {
            settings: Some(Arc::new(settings)),
            spec_version: SpecVersion::of(&owner.resource),
            targets: Some(owner.spec.waves.clone()),
            releases: Arc::new(releases_of(&owner.last_good)),
            failure: does_pull_fail.then(|| Failure::retrying("PullFailed", "it is down")),
        };
        for release in resolution.releases.by_target.values() {
            self.stored
                .insert(release.named_revision(), Ok(release.clone()));
        }
        self.resolutions.insert(owner.key.clone(), resolution);
    }

    fn plan(&mut self, index: usize) {
        let owner = &self.owners[index];
        let status = owner.resource.status.clone().unwrap_or_default();
        let rollout = Rollout {
            key: &owner.key,
            resource: &owner.resource,
            status: &status,
            permissions: &Permissions::default(),
            resources: &self.resources(),
            inventories: &self.inventories(),
            assignments: &self.assignments,
            queue: &Queue::default(),
            restored: &self.stored,
        };
        let report = match self.resolutions.get(&owner.key) {
            _ if owner.is_deleting() => rollout.leave_all(),
            Some(resolution) if resolution.spec_version == SpecVersion::of(&owner.resource) => {
                rollout.advance(&resolution)
            }
            _ => return,
        };
        let status = report.status(
            &status,
            owner.resource.metadata.generation,
            Timestamp::UNIX_EPOCH,
        );
        self.owners[index].resource.status = Some(status);
    }

    /// Runs the pass over one target, and checks each deletion that it makes.
    async fn pass(&mut self, index: usize, name: &str) -> Result<(), String> {
        let hub = self.fake.hub();
        let syncer = Syncer {
            desired: DesiredState {
                inventory_api: Api::namespaced(hub.client.clone(), testing::NAME),
                connector: Arc::new(self.fake.clone()),
                resources: self.resources(),
                inventories: self.inventories(),
                resolutions: self.resolutions.clone(),
                assignments: self.assignments.clone(),
            },
            preflight: self.preflight.clone(),
            assignments: self.assignments.clone(),
            queue: Queue::default(),
            pass_limit: PassLimit::new(1),
            passes: TargetPasses::register(&hub.metrics),
        };
        let deleter = &self.owners[index].key;
        let _next = syncer.reconcile(deleter, &target(name)).await;

        for (cluster, object) in self.fake.take_deletions() {
            self.deletions += 1;
            if let Some(owner) = self
                .owners
                .iter()
                .find(|owner| owner.wants(cluster, &object, deleter))
            {
                return Err(format!(
                    "{deleter} has deleted {object} through {name}, which {} wants",
                    owner.key
                ));
            }
        }
        Ok(())
    }

    async fn step(&mut self) -> Result<(), String> {
        let index = self.rng.usize(..self.owners.len());
        let name = REFERENCES[self.rng.usize(..REFERENCES.len())];
        match self.rng.u8(..100) {
            0..4 => self.edit_package(index),
            4..8 => self.edit_targets(index),
            8..10 => self.resolve(index, true),
            10..26 => self.resolve(index, false),
            26..44 => self.plan(index),
            44..47 => self.fake.set_reachable(name, self.rng.u8(..3) > 0),
            47..50 => self.fake.fail_after(self.rng.usize(..20)),
            50..51 => {
                self.resolutions.clear();
                self.assignments.clear();
            }
            51..56 => tokio::time::advance(Duration::from_secs(61)).await,
            _ => self.pass(index, name).await?,
        }
        Ok(())
    }

    /// Ends every fault, and runs every pass until nothing is left to do.
    async fn settle(&mut self) -> Result<(), String> {
        self.fake.mend();
        for _ in 0..6 {
            for index in 0..self.owners.len() {
                self.resolve(index, false);
                self.plan(index);
                for name in REFERENCES {
                    self.pass(index, name).await?;
                }
            }
            tokio::time::advance(Duration::from_secs(61)).await;
        }
        Ok(())
    }
}

/// Gives how many objects were deleted on the way.
async fn live_through(seed: u64) -> Result<usize, String> {
    oci_registry::install_crypto_provider();
    let registry = oci_registry::Client::new(oci_registry::Config::default()).unwrap();
    let mut world = World {
        rng: Rng::with_seed(seed),
        fake: Fake::default(),
        owners: vec![Owner::new("first"), Owner::new("second")],
        resolutions: Resolutions::default(),
        assignments: Assignments::default(),
        preflight: Arc::new(Preflight::new(
            testing::offline_process(),
            registry,
            Default::default(),
        )),
        stored: Restored::new(),
        deletions: 0,
    };
    for index in 0..world.owners.len() {
        world.edit_package(index);
        world.edit_targets(index);
    }
    world.settle().await?;
    for _ in 0..STEPS {
        world.step().await?;
    }

    // Once its rival has gone, the first resource gets all that it wants.
    world.owners[1].resource.metadata.deletion_timestamp = Some(Time(Timestamp::UNIX_EPOCH));
    world.settle().await?;
    let spec = &world.owners[0].spec;
    let mut present = BTreeMap::new();
    for target in spec.waves.keys() {
        present.insert(
            &target.name,
            world.fake.objects_in(cluster_behind(&target.name)),
        );
    }
    if present
        .values()
        .any(|there| spec.objects.iter().any(|object| !there.contains(*object)))
    {
        return Err(format!(
            "it ends with {present:?}, and {:?} are wanted",
            spec.objects
        ));
    }
    if !world.inventories().find(&world.owners[1].key).is_empty() {
        return Err("the deleted resource is stuck".into());
    }
    Ok(world.deletions)
}

#[tokio::test(start_paused = true)]
async fn a_wanted_object_never_loses_its_uid() {
    let mut deletions = 0;
    for seed in 0..SEEDS {
        match live_through(seed).await {
            Ok(count) => deletions += count,
            Err(why) => panic!("seed {seed}: {why}"),
        }
    }
    assert!(
        deletions as u64 > SEEDS * 3,
        "only {deletions} deletions were tried"
    );
}
