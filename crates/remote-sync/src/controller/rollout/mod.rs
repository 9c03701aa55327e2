//! Decides which targets get the package now, which must wait, which go back, and which are left.
//!
//! Everything here happens in memory. An order takes effect when the pass of its target runs.

mod orders;
#[cfg(test)]
mod tests;

use std::{collections::BTreeMap, sync::Arc};

use controller_kit::{queue::Queue, watch::Key};
use kuik_core::{
    api::sync::{ClusterRef, DeletionPolicy, RemoteRootSyncSet, SyncStatus},
    failure::Failure,
};

use self::orders::{Context, Direction};
use super::{
    assignments::{Assignments, Order},
    copies::Restored,
    dependencies::{self, Resources},
    desired_state::managed_targets,
    resolution::{Resolution, SpecVersion},
    status::{Report, TargetReport},
    target_state::TargetState,
    verdicts::{self, Verdicts},
    waves::{Gate, WaveProgress},
    work::Work,
};
use crate::{
    cluster::{Permissions, inventory::Inventories},
    inputs::targets::Waves,
    package::{NamedRevision, Release},
};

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
    /// The earlier revisions that the last look has asked for in its report.
    pub restored: &'a Restored,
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
        let releases = &resolution.releases;
        let mut revision = self.status.revision.as_deref().unwrap_or_default();
        if !is_halted {
            revision = releases.name().unwrap_or_default();
            report.digest = releases.digest.clone();
            report.revision = Some(revision.into());
            report.note = releases.package.as_ref().and_then(|package| package.note());
        }
        report.setback = self.setback(revision);

        let context = Context::new(self.resource, resolution, waves.len());
        let mut progress = self.progress(&waves, resolution);
        let is_approved = |wave| self.resource.is_approved(wave, revision);
        let gate = Gate::find(&context.settings.waves, &progress, is_approved);
        let (namespace, name) = (self.key.namespace(), self.key.name());
        let approve = format!("kubectl kuik release approve -n {namespace} {name} {revision}");
        report.hold = gate.and_then(|gate| gate.hold(&approve));

        for (target, &wave) in &waves {
            self.assignments.stop_leaving(self.key, target);
            if let Err(why) = self
                .permissions
                .check_reference(target, self.key.namespace())
            {
                let failure = Failure::invalid_spec(format!("{}: {why}", target.label()));
                report.failure.get_or_insert(failure);
                report
                    .targets
                    .insert(target.clone(), TargetState::Error(why).into());
                continue;
            }

            let verdicts = Verdicts::of(self.resource, target);
            let release = resolution
                .release(target)
                .filter(|release| !is_halted && !verdicts.bars(&release.named_revision()));
            let state = if let Some(release) = release {
                let progress = progress.entry(wave).or_default();
                let limit = context.settings.wave(wave).max_concurrent;
                let why_wait = gate.and_then(|gate| gate.why_wait(wave));
                match self.why_wait(target, release, why_wait, progress, limit) {
                    None => self.offer(target, wave, release, &context),
                    Some(why) => {
                        self.maintain(target, wave, &context, &mut report.to_restore);
                        self.state(target, release)
                            .unwrap_or(TargetState::Held(why))
                    }
                }
            } else {
                self.maintain(target, wave, &context, &mut report.to_restore)
            };
            let assignment = self.assignments.get(self.key, target);
            report
                .targets
                .insert(target.clone(), TargetReport { state, assignment });
        }
        self.leave_dropped(&waves, resolution, &mut report);
        report
    }

    /// Says that the revision has failed or has been rolled back, if it has.
    fn setback(&self, revision: &str) -> Option<Failure> {
        if let Some(failure) = self.resource.failure_of(revision) {
            return Some(Failure::stalled(
                "RevisionFailed",
                verdicts::describe(failure),
            ));
        }
        let is_rejected = self.resource.rejected_revisions().contains(&revision);
        let message = || format!("revision {revision} has been rolled back by hand");
        is_rejected.then(|| Failure::stalled("RolledBack", message()))
    }

    fn progress(&self, waves: &Waves, resolution: &Resolution) -> BTreeMap<i32, WaveProgress> {
        let mut progress: BTreeMap<i32, WaveProgress> = BTreeMap::new();
        for (target, &wave) in waves {
            let progress = progress.entry(wave).or_default();
            progress.targets += 1;
            if let Some(release) = resolution.release(target)
                && self.has_begun(target, release)
            {
                progress.begun += 1;
                if let Some(state) = self.state(target, release) {
                    progress.healthy += usize::from(state.is_healthy());
                    progress.ready += usize::from(state.is_ready());
                }
            }
        }
        progress
    }

    /// Why a target may not have its release yet. If it may, and is new to it, it is counted in
    /// `progress`.
    fn why_wait(
        &self,
        target: &ClusterRef,
        release: &Release,
        for_gate: Option<String>,
        progress: &mut WaveProgress,
        max_concurrent: Option<usize>,
    ) -> Option<String> {
        // A target that has the release keeps it in step, even if a lower wave fails later.
        if self.is_reported_to_have(target, release) {
            return None;
        }
        let for_dependency = || dependencies::why_wait(self.resources, self.resource, target);
        if let Some(why) = for_gate.or_else(for_dependency) {
            return Some(why);
        }
        if self.has_begun(target, release) {
            return None;
        }
        if max_concurrent.is_some_and(|limit| progress.begun - progress.healthy >= limit) {
            return Some("waiting for other targets of its wave to be healthy".into());
        }
        progress.begun += 1;
        None
    }

    fn offer(
        &self,
        target: &ClusterRef,
        wave: i32,
        release: &Arc<Release>,
        context: &Context,
    ) -> TargetState {
        self.give(target, wave, release, Direction::Forward, context);
        let state = self.state(target, release);
        state.unwrap_or_else(|| TargetState::Pending("applying".into()))
    }

    /// A target that gets nothing new is kept in step with what it was last given. If that is barred,
    /// it goes back to its last good revision. One that is not in memory is added to `to_restore`.
    fn maintain(
        &self,
        target: &ClusterRef,
        wave: i32,
        context: &Context,
        to_restore: &mut Vec<NamedRevision>,
    ) -> TargetState {
        let verdicts = Verdicts::of(self.resource, target);
        if let Some(assignment) = self.assignments.get(self.key, target)
            && let Some(release) = assignment.release()
        {
            if !verdicts.bars(&release.named_revision()) {
                return self.maintained_state(target, release);
            }
            self.assignments.stop(self.key, target);
        }

        let newest = context.resolution.release(target);
        let reported = newest.filter(|release| self.is_reported_to_have(target, release));
        let given = verdicts.last_given();
        let (wanted, direction) = match given.or(reported.map(|release| release.named_revision())) {
            None => return self.state_without_order(target),
            Some(given) if !verdicts.bars(&given) => (given, Direction::Forward),
            Some(given) => match verdicts.last_good() {
                Some(good) => (good, Direction::Back),
                None => {
                    let why = format!("it has no good revision from before {}", given.name);
                    return TargetState::Partial(why);
                }
            },
        };
        // A trial on unknown terms could pass a revision that should fail.
        if !context.knows_terms && !verdicts.is_last_good(&wanted.revision) {
            return self.state_without_order(target);
        }

        let newest = newest.filter(|release| release.named_revision() == wanted);
        match newest
            .cloned()
            .map(Ok)
            .or_else(|| self.restored.get(&wanted).cloned())
        {
            Some(Ok(release)) => {
                self.give(target, wave, &release, direction, context);
                self.maintained_state(target, &release)
            }
            Some(Err(why)) if direction == Direction::Back => {
                TargetState::Partial(format!("it cannot go back to {}: {why}", wanted.name))
            }
            Some(Err(_)) => self.state_without_order(target),
            None => {
                to_restore.push(wanted);
                self.state_without_order(target)
            }
        }
    }

    fn maintained_state(&self, target: &ClusterRef, release: &Release) -> TargetState {
        let assignment = self.assignments.get(self.key, target);
        assignment
            .and_then(|assignment| assignment.progress.state)
            .or_else(|| self.state(target, release))
            .unwrap_or_else(|| TargetState::Pending(format!("applying {}", release.name)))
    }

    fn state_without_order(&self, target: &ClusterRef) -> TargetState {
        self.status
            .target(target)
            .and_then(TargetState::reported)
            .unwrap_or_else(|| TargetState::Pending("there is no package to apply".into()))
    }

    fn leave_dropped(&self, waves: &Waves, resolution: &Resolution, report: &mut Report) {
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

    /// Whether the release is the last that the target was given.
    fn has_begun(&self, target: &ClusterRef, release: &Release) -> bool {
        let assignment = self.assignments.get(self.key, target);
        if let Some(given) = assignment.as_ref().and_then(|given| given.release()) {
            return given.revision == release.revision;
        }
        match Verdicts::of(self.resource, target).last_given() {
            Some(given) => given.revision == release.revision,
            None => self.is_reported_to_have(target, release),
        }
    }

    fn is_reported_to_have(&self, target: &ClusterRef, release: &Release) -> bool {
        self.status
            .target(target)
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
        let reported = self.status.target(target)?;
        // The conditions are about the revision that is being tried, if there is one.
        let last_given = Verdicts::of(self.resource, target).last_given();
        let is_about_another = last_given.is_some_and(|given| given.revision != release.revision);
        if is_about_another || !release.revision.is_reported_in(reported) {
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
}
