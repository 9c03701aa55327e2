//! Brings one cluster to one release, by server-side apply, one step after another.

use std::{
    collections::{BTreeSet, HashSet},
    time::Duration,
};

use anyhow::{Result, anyhow};
use controller_kit::watch::Key;
use futures::{StreamExt, stream};
use serde_json::Value;
use tokio::time::{Instant, sleep};

use super::{
    api::{Cluster, Place},
    compare::Fingerprint,
    expressions::Expressions,
    health::{self, NotHealthy},
    inventory::{Inventory, short_uid},
    locate::{Located, Placed, locate_all},
    ownership::{OtherOwners, conflict_phrase},
    pods,
    prune::spare_holders,
    refusal::{Refusal, describe_failure},
    write::{Answer, Known, Mode, WriteOptions, Writer},
};
use crate::package::{Id, Object, Occasion, Phase, Release, marks::Applying};

/// How long new definitions get to be established.
const ESTABLISH_TIMEOUT: Duration = Duration::from_secs(20);
/// Discovery lags a little behind a definition that has just been established.
const DISCOVERY_TIMEOUT: Duration = Duration::from_secs(5);
const DEFINITION_POLL: Duration = Duration::from_millis(100);

/// One visit to a cluster, on behalf of one RemoteRootSyncSet.
pub struct Session<'a> {
    pub cluster: Cluster,
    pub inventory: Inventory,
    pub owner: &'a Key,
    pub other_owners: &'a dyn OtherOwners,
    pub release: &'a Release,
    pub options: &'a WriteOptions,
    pub expressions: &'a Expressions,
    /// What the release is to the target, in case the inventory does not know it yet.
    pub occasion: Option<Occasion>,
    pub known: Known,
    pub requests_at_once: usize,
    /// Until when a kind that is not served is waited for, after definitions were applied.
    pub discovery_deadline: Option<Instant>,
}

/// The result of applying a release.
#[derive(Default)]
pub struct Applied {
    /// A phrase for each object that was not applied.
    pub failures: Vec<String>,
    /// Whether any of those would fail again, however well the cluster is.
    pub is_refused: bool,
    pub unhealthy: Vec<Unhealthy>,
    /// The first phase that was not applied in full, because it waits for unhealthy objects.
    pub held_phase: Option<Phase>,
    /// The objects that a mark in the cluster has kept from being written.
    pub left_alone: Vec<Id>,
    /// What the release's objects are called in this cluster.
    pub wanted: BTreeSet<Id>,
    pub in_step: HashSet<Fingerprint>,
}

impl Applied {
    fn refuse(&mut self, release: &Release, object: &Object, id: &Id, refusal: &Refusal) {
        self.failures.push(refusal.phrase(release, object, id));
        self.is_refused |= refusal.is_final();
    }
}

/// An object that is applied and not healthy.
#[derive(Clone)]
pub struct Unhealthy {
    pub place: Place,
    why: NotHealthy,
    /// What its pods say, if it has any.
    cause: Option<String>,
    fingerprint: Option<String>,
}

impl Unhealthy {
    /// Names the object, and says what it lacks.
    pub fn phrase(&self) -> String {
        let Self { place, why, .. } = self;
        match &self.cause {
            Some(cause) => format!("{}: {why}, and {cause}", place.id),
            None => format!("{}: {why}", place.id),
        }
    }

    pub fn is_failed_job(&self) -> bool {
        matches!(self.why, NotHealthy::JobFailed(_))
    }
}

/// What is kept of an object that the API server has shown.
struct Observed {
    uid: String,
    health: Result<(), NotHealthy>,
    may_vanish: bool,
    content: Fingerprint,
    pod_selector: Option<String>,
}

impl Observed {
    fn of(live: Value, expressions: &Expressions) -> Self {
        Self {
            uid: short_uid(&live),
            content: Fingerprint::of(&live),
            pod_selector: pods::selector_of(&live),
            health: health::check(&live, expressions),
            may_vanish: health::may_vanish(&live),
        }
    }
}

impl<'a> Session<'a> {
    /// Dry-runs a revision that is new to the target. Gives a phrase for each object that would be
    /// refused.
    pub async fn check_if_new(&mut self) -> Result<Vec<String>> {
        let revision = Some(self.release.revision.to_string());
        if self.inventory.checked_revision == revision {
            return Ok(Vec::new());
        }
        let failures = self.check().await?;
        if failures.is_empty() {
            self.inventory.checked_revision = revision;
            self.inventory.occasion = self.occasion;
        } else if !self.inventory.entries.is_empty() {
            self.inventory.save().await?;
        }
        Ok(failures)
    }

    /// A step of hooks must be done before the next begins, so this may stop short of the end.
    pub async fn apply(&mut self) -> Result<Applied> {
        let mut applied = Applied::default();
        let mut has_open_hooks = false;
        for step in self.release.steps(self.inventory.occasion) {
            let needs_health = step.phase == Phase::HooksOnceHealthy;
            let is_hook = !matches!(step.phase, Phase::Definitions | Phase::Main);
            if has_open_hooks
                || (is_hook && !applied.failures.is_empty())
                || (needs_health && !applied.unhealthy.is_empty())
            {
                applied.held_phase = Some(step.phase);
                break;
            }
            let ids: Vec<_> = step
                .objects
                .iter()
                .map(|object| self.release.id(object))
                .collect();
            self.apply_stage(step.objects, &mut applied).await?;
            let is_of_step = |object: &Unhealthy| {
                ids.iter()
                    .any(|written| object.place.id.is_written_as(written))
            };
            has_open_hooks = is_hook
                && (!applied.failures.is_empty() || applied.unhealthy.iter().any(is_of_step));
        }
        self.keep_unwritten(&mut applied.wanted);
        self.spare_holders_of_ignored().await;
        self.inventory.save().await?;
        Ok(applied)
    }

    /// An object that is never applied is in no inventory, so no pruning will come across its mark.
    async fn spare_holders_of_ignored(&mut self) {
        for object in self.release.objects() {
            if self.release.applying(object) == Applying::Never
                && let Ok(Some(place)) = self
                    .cluster
                    .locate(&self.release.id(object), &object.version)
                    .await
            {
                spare_holders(&place, &mut self.inventory.entries);
            }
        }
    }

    /// An object that is in the package is wanted, also when it is not written this time.
    fn keep_unwritten(&self, wanted: &mut BTreeSet<Id>) {
        let mut others: Vec<&Id> = self.inventory.entries.keys().collect();
        others.retain(|id| !wanted.contains(id));
        for object in self.release.objects() {
            if others.is_empty() {
                break;
            }
            let written = self.release.id(object);
            let same = others.extract_if(.., |id| id.is_written_as(&written));
            wanted.extend(same.cloned());
        }
    }

    pub(super) async fn apply_stage(
        &mut self,
        objects: Vec<&'a Object>,
        applied: &mut Applied,
    ) -> Result<()> {
        let release = self.release;
        let has_definitions = objects
            .iter()
            .any(|object| object.id.defined_group().is_some());
        let located = self.locate(objects).await;
        for (object, refusal) in located.refused {
            applied.refuse(release, object, &release.id(object), &refusal);
        }

        let mut due = Vec::new();
        for placed in located.placed {
            applied.wanted.insert(placed.place.id.clone());
            let entry = self
                .inventory
                .entries
                .entry(placed.place.id.clone())
                .or_default();
            entry.version.clone_from(&placed.object.version);
            if !self.has_run_and_gone(&placed).await? {
                due.push(placed);
            }
        }
        // The inventory comes first, so that a crash cannot leave an object that nobody prunes.
        self.inventory.save().await?;

        let expressions = self.expressions;
        let observe = |live| Observed::of(live, expressions);
        let answers = self.write_all(&due, Mode::Apply, &observe).await;
        for (placed, answer) in due.into_iter().zip(answers) {
            let id = placed.place.id.clone();
            match answer {
                Answer::Accepted(observed) => {
                    let fingerprint = self.release.job_fingerprint(placed.object);
                    applied.in_step.insert(observed.content);
                    let unhealthy = self.note(placed.place, fingerprint, observed).await?;
                    applied.unhealthy.extend(unhealthy);
                }
                Answer::WouldBeReplaced => {}
                Answer::LeftAlone => applied.left_alone.push(id),
                Answer::OwnedByOther { other, uid } => {
                    applied
                        .failures
                        .push(self.note_conflict(placed.object, id, &other, uid));
                }
                Answer::Refused(refusal) => applied.refuse(release, placed.object, &id, &refusal),
            }
        }

        if has_definitions {
            self.await_established(&mut applied.unhealthy).await?;
            self.discovery_deadline = Some(Instant::now() + DISCOVERY_TIMEOUT);
        }
        Ok(())
    }

    pub(super) async fn locate(&mut self, objects: Vec<&'a Object>) -> Located<'a> {
        loop {
            let located = locate_all(&mut self.cluster, self.release, objects.clone()).await;
            let mut refusals = located.refused.iter();
            let lacks_a_kind =
                refusals.any(|(_, refusal)| matches!(refusal, Refusal::NotServed(_)));
            let may_wait = self
                .discovery_deadline
                .is_some_and(|deadline| Instant::now() < deadline);
            if !lacks_a_kind || !may_wait {
                return located;
            }
            sleep(DEFINITION_POLL).await;
            self.cluster.forget_kinds();
        }
    }

    /// The answers are in the order of `objects`.
    pub(super) async fn write_all<T: Send>(
        &self,
        objects: &[Placed<'_>],
        mode: Mode,
        keep: &(dyn Fn(Value) -> T + Sync),
    ) -> Vec<Answer<T>> {
        let writer = &Writer {
            cluster: &self.cluster,
            owner: self.owner,
            other_owners: self.other_owners,
            release: self.release,
            options: self.options,
            mode,
            known: &self.known,
        };
        // The stream goes over positions, because a closure over references would not be `Send`.
        let mut answers: Vec<(usize, Answer<T>)> = stream::iter(0..objects.len())
            .map(|index| async move { (index, writer.write(&objects[index], keep).await) })
            .buffer_unordered(self.requests_at_once)
            .collect()
            .await;
        answers.sort_by_key(|(index, _)| *index);
        answers.into_iter().map(|(_, answer)| answer).collect()
    }

    /// Lists an object that another resource applies. That one then knows, even after a restart,
    /// to hand it over instead of pruning it. Gives the phrase for the conflict.
    pub(super) fn note_conflict(
        &mut self,
        object: &Object,
        id: Id,
        other: &Key,
        uid: String,
    ) -> String {
        let phrase = conflict_phrase(&id, other);
        let entry = self.inventory.entries.entry(id).or_default();
        entry.version.clone_from(&object.version);
        entry.uid = uid;
        phrase
    }

    /// Takes what was seen of an object into the inventory, and gives it back if it is not healthy.
    async fn note(
        &mut self,
        place: Place,
        fingerprint: Option<String>,
        observed: Observed,
    ) -> Result<Option<Unhealthy>> {
        if let Some(entry) = self.inventory.entries.get_mut(&place.id) {
            entry.uid = observed.uid;
            entry.ran_as = if observed.may_vanish {
                fingerprint.clone()
            } else {
                None
            };
        }
        let Err(why) = observed.health else {
            return Ok(None);
        };
        if let NotHealthy::Unbound { class } = &why {
            let is_idle = pods::is_claim_idle(&self.cluster, &place.id, class).await;
            if is_idle.map_err(|error| anyhow!(describe_failure(&place.id, error)))? {
                return Ok(None);
            }
        }
        let mut cause = None;
        if let Some(selector) = &observed.pod_selector {
            cause =
                pods::find_cause(&self.cluster, place.id.namespace_or_default(), selector).await;
        }
        Ok(Some(Unhealthy {
            place,
            why,
            cause,
            fingerprint,
        }))
    }

    fn has_run(&self, id: &Id, fingerprint: Option<&String>) -> bool {
        let entry = self.inventory.entries.get(id);
        fingerprint.is_some() && entry.is_some_and(|entry| entry.ran_as.as_ref() == fingerprint)
    }

    /// Whether this very Job has run, and has been deleted for its TTL.
    async fn has_run_and_gone(&self, placed: &Placed<'_>) -> Result<bool> {
        let fingerprint = self.release.job_fingerprint(placed.object);
        let has_run = self.has_run(&placed.place.id, fingerprint.as_ref());
        Ok(has_run && self.observe(&placed.place).await?.is_none())
    }

    async fn observe(&self, place: &Place) -> Result<Option<Observed>> {
        match self.cluster.get(&place.path).await {
            Ok(live) => Ok(live.map(|live| Observed::of(live, self.expressions))),
            Err(error) => Err(anyhow!(describe_failure(&place.id, error))),
        }
    }

    /// Looks at unhealthy objects again, and gives those that are still not healthy.
    pub async fn recheck(&mut self, unhealthy: &[Unhealthy]) -> Result<Vec<Unhealthy>> {
        let mut still_unhealthy = Vec::new();
        for object in unhealthy.iter().cloned() {
            match self.observe(&object.place).await? {
                Some(observed) => still_unhealthy.extend(
                    self.note(object.place, object.fingerprint, observed)
                        .await?,
                ),
                None if self.has_run(&object.place.id, object.fingerprint.as_ref()) => {}
                None => still_unhealthy.push(Unhealthy {
                    why: NotHealthy::because("it has been deleted"),
                    cause: None,
                    ..object
                }),
            }
        }
        self.inventory.save().await?;
        Ok(still_unhealthy)
    }

    async fn await_established(&mut self, unhealthy: &mut Vec<Unhealthy>) -> Result<()> {
        let deadline = Instant::now() + ESTABLISH_TIMEOUT;
        let is_pending = |object: &Unhealthy| object.why == NotHealthy::NotEstablished;
        while unhealthy.iter().any(is_pending) && Instant::now() < deadline {
            sleep(DEFINITION_POLL).await;
            *unhealthy = self.recheck(unhealthy).await?;
        }
        Ok(())
    }
}
