//! `kuik-remote-sync controller`: wires the parts together, and says which change asks for which
//! pass.
//!
//! A RemoteRootSyncSet gets three kinds of pass, which hand their results on in memory:
//!
//! 1. [`source`] resolves its package and its targets, at each interval.
//! 2. [`plan`] gives each target an order, and writes the status.
//! 3. [`sync`] carries out the order of one target.
//!
//! So a slow registry holds up no target, and a slow target holds up neither the status nor the
//! other targets.

mod assignments;
mod copies;
mod dependencies;
mod desired_state;
#[cfg(test)]
mod histories;
mod history;
mod metrics;
mod plan;
mod preflight;
mod resolution;
mod rollout;
mod settings;
mod source;
mod status;
mod sync;
mod target_state;
mod trial;
mod verdicts;
mod waves;
mod work;

use std::sync::Arc;

use clap::Args;
use controller_kit::{
    Controller, PassLimit, Process,
    flags::ControllerFlags,
    queue::{Action, Passes, Queue},
    watch::is_edited,
};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::{Api, core::PartialObjectMeta, runtime::watcher};
use kuik_core::api::sync::RemoteRootSyncSet;
use registry_access::{
    RegistryFlags,
    clouds::{CloudFlags, Clouds},
};

use self::{
    assignments::Assignments,
    copies::Copies,
    dependencies::Resources,
    desired_state::DesiredState,
    plan::Planner,
    preflight::Preflight,
    resolution::{Resolutions, SpecVersion},
    source::Resolver,
    sync::Syncer,
    work::{GATHER_DELAY, Work},
};
use crate::{
    cluster::{
        Connector, Permissions,
        inventory::{self, Inventories, Subject},
    },
    inputs::Puller,
};

/// The queue's own limit would let a target that hangs hold up all others. So passes are bounded for
/// each target and each registry instead.
const PASSES: Passes = Passes {
    queue: "remote-sync",
    at_once: usize::MAX,
};
const PASSES_PER_TARGET: usize = 8;
const PASSES_PER_REGISTRY: usize = 16;

#[derive(Args)]
pub struct Flags {
    #[command(flatten)]
    permissions: Permissions,
    #[command(flatten)]
    pub clouds: CloudFlags,
    #[command(flatten)]
    pub registries: RegistryFlags,
    #[command(flatten)]
    pub common: ControllerFlags,
}

/// The running controller.
pub struct RemoteSync {
    process: Process,
    resources: Resources,
    inventories: Inventories,
    queue: Queue<Work>,
    resolver: Resolver,
    planner: Planner,
    syncer: Syncer,
}

impl RemoteSync {
    pub fn start(process: Process, flags: &Flags) -> anyhow::Result<Arc<Self>> {
        let registry = flags.registries.client_with_metrics(&process.metrics)?;
        let connector = Arc::new(Connector::new(
            process.client.clone(),
            process.config.clone(),
            flags.permissions.clone(),
        ));
        let clouds = Clouds::new(&flags.clouds);
        let preflight = Arc::new(Preflight::new(process.clone(), registry.clone(), clouds));
        preflight.withdrawals.watch(&process);
        let copies = Copies::new(&process);
        let resources = dependencies::cache();
        let inventories = Subject::cache();
        let resolutions = Resolutions::default();
        let assignments = Assignments::default();
        let queue = Queue::default();

        let resolver = Resolver {
            resources: resources.clone(),
            client: process.client.clone(),
            puller: Puller::new(process.client.clone(), registry),
            preflight: preflight.clone(),
            copies: copies.clone(),
            memories: Default::default(),
            pass_limit: PassLimit::new(PASSES_PER_REGISTRY),
            connector: connector.clone(),
            resolutions: resolutions.clone(),
            queue: queue.clone(),
        };
        let planner = Planner {
            process: process.clone(),
            permissions: flags.permissions.clone(),
            resources: resources.clone(),
            inventories: inventories.clone(),
            resolutions: resolutions.clone(),
            copies,
            assignments: assignments.clone(),
            queue: queue.clone(),
        };
        let desired = DesiredState {
            inventory_api: Api::namespaced(process.client.clone(), &process.namespace),
            connector,
            resources: resources.clone(),
            inventories: inventories.clone(),
            resolutions,
            assignments: assignments.clone(),
        };
        let syncer = Syncer {
            desired,
            preflight,
            assignments,
            queue: queue.clone(),
            pass_limit: PassLimit::new(PASSES_PER_TARGET),
            passes: metrics::TargetPasses::register(&process.metrics),
        };
        metrics::export_targets(&process.metrics, resources.clone());
        metrics::export_failed_revisions(&process.metrics, resources.clone());
        metrics::export_unavailable_packages(&process.metrics, resources.clone());

        let controller = Self {
            process,
            resources,
            inventories,
            queue,
            resolver,
            planner,
            syncer,
        };
        controller.watch_resources();
        controller.watch_inventories();
        Ok(Arc::new(controller))
    }

    fn watch_resources(&self) {
        let queue = self.queue.clone();
        let resources = self.resources.clone();
        self.resources.on_change(move |key, old, new| {
            if needs_resolving(old, new) {
                queue.push(Work::Source(key.clone()));
            }
            if is_edited(old, new) {
                queue.push(Work::Plan(key.clone()));
            }
            // Its dependents may wait for its status, and its dependencies for its end.
            let mut related = resources.find_keys(key);
            if let (Some(gone), None) = (old, new) {
                related.extend(dependencies::named_by(gone));
            }
            queue.push_all(related.into_iter().map(Work::Plan));
        });
        self.resources.watch(&self.process, Some);
    }

    fn watch_inventories(&self) {
        let queue = self.queue.clone();
        self.inventories.on_change(move |_, old, new| {
            if old != new
                && let Some(subject) = old.or(new)
            {
                queue.push_after(Work::Plan(subject.owner.clone()), GATHER_DELAY);
            }
        });
        let api = Api::namespaced(self.process.client.clone(), &self.process.namespace);
        let labelled = watcher::Config::default().labels(inventory::LABEL);
        let keep = |map: PartialObjectMeta<ConfigMap>| Subject::of(&map.metadata);
        self.inventories
            .watch_only(&self.process, api, labelled, keep);
    }

    async fn reconcile(self: Arc<Self>, work: Work) -> anyhow::Result<Action> {
        match work {
            Work::Source(key) => self.resolver.reconcile(&key).await,
            Work::Plan(key) => Box::pin(self.planner.reconcile(&key)).await,
            Work::Target(key, target) => Ok(self.syncer.reconcile(&key, &target).await),
        }
    }
}

impl Controller for RemoteSync {
    async fn synced(&self) {
        let withdrawals = &self.resolver.preflight.withdrawals.declared;
        tokio::join!(
            self.resources.synced(),
            self.inventories.synced(),
            withdrawals.synced()
        );
    }

    async fn lead(self: &Arc<Self>) {
        // Another leader may have moved on since our last term.
        self.planner.resolutions.clear();
        self.planner.assignments.clear();
        self.resolver.memories.lock().clear();

        let everything = || {
            let keys = self.resources.keys().into_iter();
            keys.flat_map(|key| [Work::Source(key.clone()), Work::Plan(key)])
        };
        let pass = |work| self.clone().reconcile(work);
        self.queue
            .work(&self.process, PASSES, everything, pass)
            .await;
    }
}

/// Whether the spec has changed, or an annotation, which is how users ask for a pull at once.
fn needs_resolving(old: Option<&RemoteRootSyncSet>, new: Option<&RemoteRootSyncSet>) -> bool {
    let (Some(old), Some(new)) = (old, new) else {
        return true;
    };
    SpecVersion::of(old) != SpecVersion::of(new)
        || old.metadata.annotations != new.metadata.annotations
}
