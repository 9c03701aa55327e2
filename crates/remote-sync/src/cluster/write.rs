//! Writes one object to a cluster, or asks what would come of that.
//!
//! A new revision costs one server-side apply, after its dry run. At rest an object costs one read.
//! Each other request follows from the answer to those.

use std::{
    collections::{BTreeSet, HashSet},
    sync::Arc,
    time::Duration,
};

use controller_kit::{has_code, watch::Key};
use kuik_core::api::sync::{IgnoredFields, SyncSpec};
use serde_json::Value;
use tokio::{sync::Semaphore, time::timeout};

use super::{
    adopt,
    api::{Cluster, Place, Verb, escape},
    compare::Fingerprint,
    desired,
    inventory::short_uid,
    locate::Placed,
    mend,
    ownership::{OtherOwners, annotated_owner, field_manager},
    refusal::{Refusal, causes},
    repeats,
};
use crate::package::{
    Id, Release,
    marks::{self, Applying},
};

/// This is longer than an API server takes to give up on a request.
const WRITE_TIMEOUT: Duration = Duration::from_secs(65);
/// How often a handover of fields is tried, while others keep changing the object.
const ADOPTION_TRIES: usize = 5;

/// How many bytes of larger objects may be on their way to all targets together. With its copies
/// and its reply, each takes about four times its size.
static ROOM: Semaphore = Semaphore::const_new(16 << 20);
/// An object up to this size needs no room, so no other target can hold it up.
const SMALL_OBJECT_BYTES: usize = 16 << 10;

/// What a resource's spec says of how objects are written.
#[derive(Clone, Default)]
pub struct WriteOptions {
    pub force: bool,
    pub ignore_drift: Vec<IgnoredFields>,
}

impl WriteOptions {
    pub fn of(spec: &SyncSpec) -> Self {
        Self {
            force: spec.force,
            ignore_drift: spec.ignore_drift.clone(),
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    /// A dry run that writes nothing at all.
    Preview,
    /// A dry run. Where fields of a former manager are in the way, it takes them over.
    Check,
    Apply,
}

pub enum Answer<T> {
    /// It is applied, or would be. This holds what the caller has kept of the result.
    Accepted(T),
    /// A dry run has shown that it would be deleted and made anew.
    WouldBeReplaced,
    /// The object in the cluster has a mark that forbids writing it.
    LeftAlone,
    OwnedByOther {
        other: Key,
        uid: String,
    },
    Refused(Refusal),
}

pub struct Writer<'a> {
    pub cluster: &'a Cluster,
    pub owner: &'a Key,
    pub other_owners: &'a dyn OtherOwners,
    pub release: &'a Release,
    pub options: &'a WriteOptions,
    pub mode: Mode,
    pub known: &'a Known,
}

/// What is known of a target's objects, which saves requests.
#[derive(Default)]
pub struct Known {
    /// Whether the release has been applied in full before. Until then, each answer is checked for
    /// fields that have kept their old values.
    pub has_been_applied: bool,
    /// The objects whose dry run has passed a moment ago.
    pub checked: BTreeSet<Id>,
    /// The objects as the last pass with this release has left them.
    pub in_step: Arc<HashSet<Fingerprint>>,
}

/// What is sent for one object. It is kept as text, which takes less memory while it waits.
pub(super) struct Attempt<'a> {
    pub place: &'a Place,
    pub body: Vec<u8>,
    has_repeats: bool,
    /// Whether fields are taken from their other managers.
    is_forced: bool,
    /// Whether its dry run was answered by that of a patch, which has only a part of the body.
    is_checked_in_part: bool,
}

impl<'a> Attempt<'a> {
    pub fn new(place: &'a Place, body: Value) -> Self {
        Self {
            place,
            has_repeats: repeats::are_in(&place.id, &body),
            body: body.to_string().into_bytes(),
            is_forced: false,
            is_checked_in_part: false,
        }
    }

    pub fn body(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap_or_default()
    }

    fn edit<T>(&mut self, edit: impl FnOnce(&mut Value) -> T) -> T {
        let mut body = self.body();
        let outcome = edit(&mut body);
        self.body = body.to_string().into_bytes();
        outcome
    }
}

impl Writer<'_> {
    /// `keep` is given the object as the API server has answered with it.
    pub async fn write<T>(&self, placed: &Placed<'_>, keep: impl FnOnce(Value) -> T) -> Answer<T> {
        let mut bytes = placed.object.json.len();
        if placed.object.takes_values {
            bytes += self.release.most_added_bytes;
        }
        let needed_room = if bytes > SMALL_OBJECT_BYTES { bytes } else { 0 };
        let _room = ROOM.acquire_many(needed_room as u32).await;

        match timeout(WRITE_TIMEOUT, self.try_write(placed)).await {
            Ok(Ok(Answer::Accepted(live))) => Answer::Accepted(keep(live)),
            Ok(Ok(Answer::WouldBeReplaced)) => Answer::WouldBeReplaced,
            Ok(Ok(Answer::LeftAlone)) => Answer::LeftAlone,
            Ok(Ok(Answer::OwnedByOther { other, uid })) => Answer::OwnedByOther { other, uid },
            Ok(Ok(Answer::Refused(refusal)) | Err(refusal)) => Answer::Refused(refusal),
            Err(_) => {
                let why = format!("writing it took longer than {WRITE_TIMEOUT:?}");
                Answer::Refused(Refusal::Unsettled(why))
            }
        }
    }

    async fn try_write(&self, placed: &Placed<'_>) -> Result<Answer<Value>, Refusal> {
        let place = &placed.place;
        let is_once = self.release.applying(placed.object) == Applying::Once;
        let ignored = desired::ignored_pointers(&self.options.ignore_drift, &place.id);
        let is_checked = self.known.checked.contains(&place.id);
        let live = if is_once || !ignored.is_empty() {
            self.cluster.get(&place.path).await?
        } else if self.mode == Mode::Apply && !is_checked {
            self.cluster.get_if_allowed(&place.path).await?
        } else {
            // The answer to a dry run shows the object's marks too.
            None
        };

        let mut body = self.body_of(placed);
        if let Some(live) = live {
            if is_left_alone(&live) {
                return Ok(Answer::LeftAlone);
            }
            if is_once || self.is_in_step(&body, &live) {
                return Ok(Answer::Accepted(live));
            }
            for pointer in ignored {
                desired::keep_live_value(&mut body, &live, pointer);
            }
        }
        let mut attempt = Attempt::new(place, body);
        let live = match self.send_until_accepted(placed, &mut attempt).await? {
            Answer::Accepted(live) => live,
            other => return Ok(other),
        };
        if is_left_alone(&live) {
            return Ok(Answer::LeftAlone);
        }

        // The dry run of an object that does not exist yet answers without a version.
        let has_old_values = live["metadata"]["resourceVersion"].is_string();
        if !self.known.has_been_applied
            && !is_checked
            && has_old_values
            && !attempt.is_checked_in_part
            && let Some(refusal) = Box::pin(self.find_kept_fields(&attempt, &live)).await?
        {
            return Box::pin(self.replace(placed, refusal)).await;
        }
        if self.mode == Mode::Apply && Box::pin(self.adopt(place, &live)).await? {
            return Ok(Answer::Accepted(self.send(&attempt).await?));
        }
        Ok(Answer::Accepted(live))
    }

    /// Other replicas are an autoscaler's for now, and are ours again once that has gone.
    fn is_in_step(&self, body: &Value, live: &Value) -> bool {
        let replicas = &body["spec"]["replicas"];
        let has_our_replicas = replicas.is_null() || *replicas == live["spec"]["replicas"];
        has_our_replicas && self.known.in_step.contains(&Fingerprint::of(live))
    }

    /// The first try is not forced. If another resource applies the object too, the API server then
    /// reports a conflict over the owner annotation, at no cost to the usual case.
    async fn send_until_accepted(
        &self,
        placed: &Placed<'_>,
        attempt: &mut Attempt<'_>,
    ) -> Result<Answer<Value>, Refusal> {
        let mut outcome = self.send(attempt).await;

        // The rare steps are boxed, so that the usual case allocates little.
        if let Err(error) = &outcome
            && (has_code(error, 409) || has_code(error, 422))
            && let Some(live) = Box::pin(self.cluster.get_if_allowed(&attempt.place.path)).await?
            && is_left_alone(&live)
        {
            return Ok(Answer::LeftAlone);
        }
        if outcome.as_ref().is_err_and(|error| has_code(error, 409)) {
            if let Some(answer) = Box::pin(self.settle_conflict(attempt)).await? {
                return Ok(answer);
            }
            outcome = self.send(attempt).await;
        }
        outcome = match outcome {
            Err(error) if has_code(&error, 422) => Box::pin(self.mend(attempt, error)).await,
            outcome => outcome,
        };
        match outcome {
            Err(error) if has_code(&error, 422) => {
                Box::pin(self.replace(placed, error.into())).await
            }
            outcome => Ok(Answer::Accepted(outcome?)),
        }
    }

    pub(super) fn body_of(&self, placed: &Placed<'_>) -> Value {
        let object = self.release.value(placed.object);
        desired::body(object, &placed.place.id, self.owner)
    }

    fn query(&self, mode: Mode) -> String {
        let manager = escape(&field_manager(self.owner));
        match mode {
            Mode::Apply => format!("fieldManager={manager}"),
            Mode::Preview | Mode::Check => format!("fieldManager={manager}&dryRun=All"),
        }
    }

    pub(super) async fn send(&self, attempt: &Attempt<'_>) -> kube::Result<Value> {
        if attempt.has_repeats {
            return Box::pin(self.send_with_repeats(attempt)).await;
        }
        self.apply(attempt, attempt.body.clone(), self.mode).await
    }

    /// See [`repeats`] for why this takes several requests.
    async fn send_with_repeats(&self, attempt: &Attempt<'_>) -> kube::Result<Value> {
        let place = attempt.place;
        if self.cluster.get::<Value>(&place.path).await?.is_none() {
            return self.create(place, attempt.body.clone(), self.mode).await;
        }
        let written = attempt.body();
        let mut plain = written.clone();
        repeats::remove(&mut plain);
        let plain = plain.to_string().into_bytes();
        let mut merged = match self.apply(attempt, plain, Mode::Preview).await {
            // The pods of a Job cannot change, not even to lose their repeats for a dry run.
            Err(error) if has_code(&error, 422) => {
                return self.merge(place, written, self.mode).await;
            }
            merged => merged?,
        };
        repeats::put_back(&mut merged, &written);
        let path = format!("{}?{}", place.path, self.query(self.mode));
        let body = merged.to_string().into_bytes();
        self.cluster.request(Verb::Update, &path, body).await
    }

    async fn apply(&self, attempt: &Attempt<'_>, body: Vec<u8>, mode: Mode) -> kube::Result<Value> {
        let query = self.query(mode);
        let path = format!("{}?{query}&force={}", attempt.place.path, attempt.is_forced);
        self.cluster.request(Verb::Apply, &path, body).await
    }

    pub(super) async fn create(
        &self,
        place: &Place,
        body: Vec<u8>,
        mode: Mode,
    ) -> kube::Result<Value> {
        let path = format!("{}?{}", place.collection(), self.query(mode));
        self.cluster.request(Verb::Create, &path, body).await
    }

    async fn merge(&self, place: &Place, patch: Value, mode: Mode) -> kube::Result<Value> {
        let path = format!("{}?{}", place.path, self.query(mode));
        self.cluster
            .request(Verb::Merge, &path, patch.to_string().into_bytes())
            .await
    }

    /// Gives the answer if the object is another resource's. Otherwise the next attempt is forced,
    /// but leaves the replicas to an autoscaler.
    async fn settle_conflict(
        &self,
        attempt: &mut Attempt<'_>,
    ) -> Result<Option<Answer<Value>>, Refusal> {
        attempt.is_forced = true;
        let id = &attempt.place.id;
        let Some(live) = self.cluster.get::<Value>(&attempt.place.path).await? else {
            return Ok(None);
        };
        if let Some(other) = annotated_owner(&live)
            && other != *self.owner
        {
            let uid = short_uid(&live);
            let is_theirs = self.other_owners.still_applies(&other, id, &uid).await;
            if is_theirs
                .map_err(|error| Refusal::Unsettled(format!("cannot tell who owns it: {error}")))?
            {
                return Ok(Some(Answer::OwnedByOther { other, uid }));
            }
        }
        if self.is_autoscaled(id, &live).await? {
            attempt.edit(|body| desired::remove(body, "/spec/replicas"));
        }
        Ok(None)
    }

    async fn is_autoscaled(&self, id: &Id, live: &Value) -> kube::Result<bool> {
        let mut managers = live["metadata"]["managedFields"]
            .as_array()
            .into_iter()
            .flatten();
        let Some(scaler) = managers.find(|entry| entry["subresource"] == "scale") else {
            return Ok(false);
        };
        let path = format!(
            "/apis/autoscaling/v2/namespaces/{}/horizontalpodautoscalers",
            id.namespace
        );
        let listed: Value = match self.cluster.get(&path).await {
            Ok(listed) => listed.unwrap_or_default(),
            // Then only the manager's name can tell a person from a controller.
            Err(error) if has_code(&error, 403) => return Ok(scaler["manager"] != "kubectl"),
            Err(error) => return Err(error),
        };
        let mut autoscalers = listed["items"].as_array().into_iter().flatten();
        Ok(autoscalers.any(|autoscaler| {
            let scaled = &autoscaler["spec"]["scaleTargetRef"];
            scaled["kind"] == id.kind && scaled["name"] == id.name
        }))
    }

    /// Tries each way past a refusal that `kubectl apply` would not have met.
    async fn mend(&self, attempt: &mut Attempt<'_>, mut error: kube::Error) -> kube::Result<Value> {
        if attempt.edit(|body| mend::drop_refused_nulls(body, causes(&error))) {
            match self.send(attempt).await {
                Ok(live) => return Ok(live),
                Err(next) => error = next,
            }
        }
        let Some(live) = self.cluster.get::<Value>(&attempt.place.path).await? else {
            return Err(error);
        };
        if self.mode != Mode::Preview && self.adopt(attempt.place, &live).await? {
            match self.send(attempt).await {
                Ok(live) => return Ok(live),
                Err(next) => error = next,
            }
        }
        let Some(patch) = mend::without_leftovers(&attempt.body(), &live, causes(&error)) else {
            return Err(error);
        };
        let patched = self.merge(attempt.place, patch, self.mode).await?;
        match self.mode {
            Mode::Apply => self.send(attempt).await,
            // The refusal has listed every fault, so the rest of the object is valid.
            Mode::Preview | Mode::Check => {
                attempt.is_checked_in_part = true;
                Ok(patched)
            }
        }
    }

    /// Takes over the fields of the object's former managers. Tells whether there were any.
    async fn adopt(&self, place: &Place, live: &Value) -> kube::Result<bool> {
        let manager = field_manager(self.owner);
        let ignored = desired::ignored_pointers(&self.options.ignore_drift, &place.id);
        let mut next = adopt::patch(live, &manager, &ignored);
        let mut tries = 0;
        while let Some(patch) = next {
            tries += 1;
            match self.merge(place, patch, Mode::Apply).await {
                Err(error) if has_code(&error, 409) && tries < ADOPTION_TRIES => {}
                outcome => return outcome.map(|_| true),
            }
            let live: Option<Value> = self.cluster.get(&place.path).await?;
            next = live.and_then(|live| adopt::patch(&live, &manager, &ignored));
        }
        Ok(false)
    }
}

fn is_left_alone(live: &Value) -> bool {
    marks::applying(live) == Applying::Never
}
