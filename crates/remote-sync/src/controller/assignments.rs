//! The order that each target has, and how it has gone so far.
//!
//! The plan pass gives orders. The pass of a target works on a copy of its assignment, and hands
//! that back when it ends. An order that is replaced meanwhile is cancelled, and its copy is
//! dropped.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    sync::Arc,
};

use controller_kit::watch::Key;
use kuik_core::api::sync::{ClusterRef, DeletionPolicy};
use parking_lot::Mutex;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::{
    preflight::Checks,
    resolution::{SpecVersion, Timing},
    target_state::TargetState,
    trial::{Terms, Trial},
};
use crate::{
    cluster::{Expressions, Fingerprint, Unhealthy, WriteOptions},
    package::{Id, Occasion, Release},
};

/// What is to be done with one target.
#[derive(Clone, PartialEq)]
pub enum Order {
    Apply(ApplyOrder),
    /// Stop managing it, under this policy.
    Leave(DeletionPolicy),
}

#[derive(Clone)]
pub struct ApplyOrder {
    pub release: Arc<Release>,
    pub options: Arc<WriteOptions>,
    pub expressions: Arc<Expressions>,
    pub pruning: Pruning,
    pub terms: Terms,
    /// Whether the target was not known to have the release when it got this order.
    pub is_new: bool,
    pub occasion: Option<Occasion>,
}

impl PartialEq for ApplyOrder {
    /// The revision stands for the objects. The terms depend on the target's wave, and the rest
    /// follows from the spec, which has a version.
    fn eq(&self, other: &Self) -> bool {
        self.release.revision == other.release.revision && self.terms == other.terms
    }
}

/// What becomes of objects that have left the package.
#[derive(Clone, Copy, PartialEq)]
pub enum Pruning {
    Delete,
    /// They leave the inventory, and stay in the cluster.
    Forget,
}

/// A target's order, with the options under which it is carried out.
#[derive(Clone)]
pub struct Assignment {
    pub order: Order,
    /// The spec that gave the order.
    pub spec_version: SpecVersion,
    pub timing: Timing,
    pub requests_at_once: usize,
    /// Cancelled when the order is replaced or withdrawn.
    pub cancel: CancellationToken,
    pub progress: Progress,
}

/// What the passes over a target have achieved with one order.
#[derive(Clone)]
pub struct Progress {
    /// The result of the last pass. There is none before the first has ended.
    pub state: Option<TargetState>,
    /// Whether all of the release has been applied, but perhaps for hooks that come after it.
    pub is_applied: bool,
    /// There is none once the target has been Ready with the release.
    pub trial: Option<Trial>,
    /// Whether the last pass has found an object unhealthy, or has had one refused.
    pub has_found_fault: bool,
    /// Whether hooks are yet to be applied, once `unhealthy` is empty.
    pub has_held_hooks: bool,
    /// What the pre-flight checks, until it has been passed.
    pub preflight: Option<Arc<Checks>>,
    /// When the package is applied again. Until then, passes only look at `unhealthy` and
    /// `leftovers`.
    pub next_apply: Instant,
    pub unhealthy: Arc<[Unhealthy]>,
    /// The objects that have left the package, and are yet to be deleted.
    pub leftovers: Arc<BTreeSet<Id>>,
    /// The objects that a mark in the cluster keeps from being written.
    pub left_alone: Arc<[Id]>,
    /// The objects as the last apply has left them. Those that are still so are not written again.
    pub in_step: Arc<HashSet<Fingerprint>>,
    /// How many passes in a row have ended short of Ready.
    pub tries: u32,
}

impl Progress {
    pub fn new(preflight: Option<Arc<Checks>>, trial: Option<Trial>) -> Self {
        Self {
            state: None,
            is_applied: false,
            trial,
            has_found_fault: false,
            has_held_hooks: false,
            left_alone: Arc::default(),
            in_step: Arc::default(),
            preflight,
            next_apply: Instant::now(),
            unhealthy: Arc::default(),
            leftovers: Arc::default(),
            tries: 0,
        }
    }
}

impl Assignment {
    /// The release that it applies, unless it leaves the target.
    pub fn release(&self) -> Option<&Arc<Release>> {
        match &self.order {
            Order::Apply(order) => Some(&order.release),
            Order::Leave(_) => None,
        }
    }

    pub fn is_for(&self, order: &Order, spec_version: &SpecVersion) -> bool {
        self.order == *order && self.spec_version == *spec_version
    }
}

/// The assignments of every resource's targets. Clones share them.
#[derive(Clone, Default)]
pub struct Assignments {
    by_resource: Arc<Mutex<HashMap<Key, BTreeMap<ClusterRef, Assignment>>>>,
}

impl Assignments {
    pub fn get(&self, key: &Key, target: &ClusterRef) -> Option<Assignment> {
        self.by_resource.lock().get(key)?.get(target).cloned()
    }

    /// How many targets of a resource have an order.
    pub fn count(&self, key: &Key) -> usize {
        self.by_resource.lock().get(key).map_or(0, BTreeMap::len)
    }

    /// The targets of a resource that have an order.
    pub fn targets(&self, key: &Key) -> Vec<ClusterRef> {
        let by_resource = self.by_resource.lock();
        let assignments = by_resource.get(key).into_iter();
        assignments.flat_map(BTreeMap::keys).cloned().collect()
    }

    /// Gives a target a new order. A pass over the old one is cut short, as it would be by a crash.
    pub fn replace(&self, key: &Key, target: &ClusterRef, assignment: Assignment) {
        let mut by_resource = self.by_resource.lock();
        let assignments = by_resource.entry(key.clone()).or_default();
        if let Some(replaced) = assignments.insert(target.clone(), assignment) {
            replaced.cancel.cancel();
        }
    }

    /// Takes back the copy that a pass has worked on, unless its order has been cancelled.
    pub fn update(&self, key: &Key, target: &ClusterRef, assignment: Assignment) {
        let mut by_resource = self.by_resource.lock();
        if !assignment.cancel.is_cancelled()
            && let Some(assignments) = by_resource.get_mut(key)
        {
            assignments.insert(target.clone(), assignment);
        }
    }

    /// Forgets a target that has been left, unless that order has been cancelled.
    pub fn finish(&self, key: &Key, target: &ClusterRef, assignment: &Assignment) {
        let mut by_resource = self.by_resource.lock();
        if !assignment.cancel.is_cancelled()
            && let Some(assignments) = by_resource.get_mut(key)
        {
            assignments.remove(target);
        }
    }

    /// Cancels and forgets the order to leave a target, if it has one.
    pub fn stop_leaving(&self, key: &Key, target: &ClusterRef) {
        self.stop_if(key, target, |order| matches!(order, Order::Leave(_)));
    }

    /// Cancels and forgets a target's order.
    pub fn stop(&self, key: &Key, target: &ClusterRef) {
        self.stop_if(key, target, |_| true);
    }

    fn stop_if(&self, key: &Key, target: &ClusterRef, holds: fn(&Order) -> bool) {
        let mut by_resource = self.by_resource.lock();
        if let Some(assignments) = by_resource.get_mut(key)
            && let Some(assignment) = assignments.get(target)
            && holds(&assignment.order)
        {
            assignment.cancel.cancel();
            assignments.remove(target);
        }
    }

    /// Cancels and forgets every order of a resource.
    pub fn withdraw(&self, key: &Key) {
        let mut by_resource = self.by_resource.lock();
        for assignment in by_resource.remove(key).unwrap_or_default().into_values() {
            assignment.cancel.cancel();
        }
    }

    pub fn clear(&self) {
        self.by_resource.lock().clear();
    }
}
