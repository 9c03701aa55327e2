//! Turns a decision about one target into its order.

use std::sync::Arc;

use kuik_core::api::sync::{ClusterRef, RemoteRootSyncSet};
use tokio_util::sync::CancellationToken;

use super::Rollout;
use crate::{
    cluster::WriteOptions,
    controller::{
        assignments::{ApplyOrder, Assignment, Order, Progress, Pruning},
        preflight,
        resolution::{Resolution, SpecVersion, Timing},
        settings::RolloutSettings,
        trial::{Terms, Trial},
        verdicts::Verdicts,
        work::Work,
    },
    package::{Occasion, Release},
};

/// Each request in flight holds a connection, so a large fleet gets fewer for each target.
const REQUESTS_PER_RESOURCE: usize = 128;

/// What holds for every target in one look at a rollout.
pub struct Context<'a> {
    pub resolution: &'a Resolution,
    pub settings: Arc<RolloutSettings>,
    /// Whether the settings are valid, and each target's wave is known.
    pub knows_terms: bool,
    options: Arc<WriteOptions>,
    requests_at_once: usize,
}

impl<'a> Context<'a> {
    pub fn new(resource: &RemoteRootSyncSet, resolution: &'a Resolution, targets: usize) -> Self {
        Self {
            resolution,
            settings: resolution.settings.clone().unwrap_or_default(),
            knows_terms: resolution.settings.is_some() && resolution.targets.is_some(),
            options: Arc::new(WriteOptions::of(&resource.spec)),
            requests_at_once: (REQUESTS_PER_RESOURCE / targets.max(1)).clamp(2, 16),
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Direction {
    Forward,
    /// A rollback, which needs no registry and runs no hook.
    Back,
}

impl Rollout<'_> {
    /// Has a target brought to a release, and kept in step with it.
    pub(super) fn give(
        &self,
        target: &ClusterRef,
        wave: i32,
        release: &Arc<Release>,
        direction: Direction,
        context: &Context,
    ) {
        let spec = &self.resource.spec;
        let is_new = !self.is_reported_to_have(target, release);
        let is_rolled_out = is_new && direction == Direction::Forward;
        let occasion = Occasion::of_next_revision(self.status, target);
        let order = Order::Apply(ApplyOrder {
            release: release.clone(),
            options: context.options.clone(),
            expressions: context.settings.expressions.clone(),
            pruning: if spec.prune {
                Pruning::Delete
            } else {
                Pruning::Forget
            },
            terms: Terms {
                soak: context.settings.wave(wave).soak,
                rollback_after: context.settings.rollback_after,
            },
            is_new,
            occasion: is_rolled_out.then_some(occasion),
        });
        let progress = || {
            let preflight = preflight::checks(self.key, spec).filter(|_| is_rolled_out);
            Progress::new(preflight, self.trial(target, release))
        };
        self.assign(target, order, context.requests_at_once, progress);
    }

    /// The trial that a release needs on a target. One that is under way goes on.
    fn trial(&self, target: &ClusterRef, release: &Release) -> Option<Trial> {
        if let Some(assignment) = self.assignments.get(self.key, target)
            && assignment
                .release()
                .is_some_and(|given| given.revision == release.revision)
        {
            let trial = assignment.progress.trial?;
            // The new order may have another deadline.
            return Some(Trial {
                failure: None,
                ..trial
            });
        }
        if Verdicts::of(self.resource, target).is_last_good(&release.revision) {
            return None;
        }
        let attempt = self
            .status
            .target(target)
            .and_then(|status| status.attempt.as_ref());
        let attempt = attempt.filter(|attempt| {
            attempt.digest == release.revision.digest.as_str()
                && attempt.values == release.revision.values
        });
        Some(attempt.map(Trial::resumed).unwrap_or_default())
    }

    pub(super) fn leave(&self, target: &ClusterRef) {
        let order = Order::Leave(self.resource.spec.deletion_policy);
        self.assign(target, order, 1, || Progress::new(None, None));
    }

    /// Gives a target an order and asks for its pass, unless it has this order already.
    fn assign(
        &self,
        target: &ClusterRef,
        order: Order,
        requests_at_once: usize,
        progress: impl FnOnce() -> Progress,
    ) {
        let spec_version = SpecVersion::of(self.resource);
        let current = self.assignments.get(self.key, target);
        if current.is_some_and(|current| current.is_for(&order, &spec_version)) {
            return;
        }
        let assignment = Assignment {
            order,
            spec_version,
            timing: Timing::of(&self.resource.spec).unwrap_or_default(),
            requests_at_once,
            cancel: CancellationToken::new(),
            progress: progress(),
        };
        self.assignments.replace(self.key, target, assignment);
        self.queue
            .push(Work::Target(self.key.clone(), target.clone()));
    }
}
