//! Writes one object to a cluster, or asks what would come of that.
//!
//! The usual case is one server-side apply. Each other request follows from the answer to that.

use std::{collections::BTreeSet, time::Duration};

use controller_kit::{has_code, watch::Key};
use kuik_core::api::sync::{IgnoredFields, SyncSpec};
use serde::de::IgnoredAny;
use serde_json::Value;
use tokio::{
    sync::Semaphore,
    time::{sleep, timeout},
};

use super::{
    adopt,
    api::{Cluster, Place, Verb, escape},
    desired,
    inventory::short_uid,
    mend,
    ownership::{OtherOwners, annotated_owner, field_manager},
    refusal::{Refusal, causes},
};
use crate::package::{Id, Object, Release, Stage};

/// This is longer than an API server takes to give up on a request.
const WRITE_TIMEOUT: Duration = Duration::from_secs(65);
const DELETION_POLL: Duration = Duration::from_millis(200);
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

/// An object of the package, with its place in this cluster.
pub struct Placed<'a> {
    pub object: &'a Object,
    pub place: Place,
}

pub enum Answer<T> {
    /// It is applied, or would be. This holds what the caller has kept of the result.
    Accepted(T),
    /// A dry run has shown that it would be deleted and made anew.
    WouldBeReplaced,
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
}

/// What is sent for one object. It is kept as text, which takes less memory while it waits.
struct Attempt<'a> {
    place: &'a Place,
    body: Vec<u8>,
    /// Whether fields are taken from their other managers.
    is_forced: bool,
}

impl Attempt<'_> {
    fn body(&self) -> Value {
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
            Ok(Ok(Answer::OwnedByOther { other, uid })) => Answer::OwnedByOther { other, uid },
            Ok(Ok(Answer::Refused(refusal)) | Err(refusal)) => Answer::Refused(refusal),
            Err(_) => {
                let why = format!("writing it took longer than {WRITE_TIMEOUT:?}");
                Answer::Refused(Refusal::Other(why))
            }
        }
    }

    /// The first try is not forced. If another resource applies the object too, the API server then
    /// reports a conflict over the owner annotation, at no cost to the usual case.
    async fn try_write(&self, placed: &Placed<'_>) -> Result<Answer<Value>, Refusal> {
        let mut attempt = self.first_attempt(placed).await?;
        let mut outcome = self.send(&attempt).await;

        // The rare steps are boxed, so that the usual case allocates little.
        if outcome.as_ref().is_err_and(|error| has_code(error, 409)) {
            if let Some(answer) = Box::pin(self.settle_conflict(&mut attempt)).await? {
                return Ok(answer);
            }
            outcome = self.send(&attempt).await;
        }
        let live = match outcome {
            Ok(live) => live,
            Err(error) if has_code(&error, 422) => {
                match Box::pin(self.mend(&mut attempt, error)).await {
                    Ok(live) => live,
                    Err(error) => return Box::pin(self.replace(placed, error)).await,
                }
            }
            Err(error) => return Err(error.into()),
        };
        if self.mode == Mode::Apply && Box::pin(self.adopt(attempt.place, &live)).await? {
            return Ok(Answer::Accepted(self.send(&attempt).await?));
        }
        Ok(Answer::Accepted(live))
    }

    fn body_of(&self, placed: &Placed<'_>) -> Value {
        let object = self.release.value(placed.object);
        desired::body(object, &placed.place.id, self.owner)
    }

    async fn first_attempt<'p>(&self, placed: &'p Placed<'_>) -> kube::Result<Attempt<'p>> {
        let place = &placed.place;
        let ignored = desired::ignored_pointers(&self.options.ignore_drift, &place.id);
        let live: Option<Value> = if ignored.is_empty() {
            None
        } else {
            self.cluster.get(&place.path).await?
        };
        let mut body = self.body_of(placed);
        if let Some(live) = live {
            for pointer in ignored {
                desired::keep_live_value(&mut body, &live, pointer);
            }
        }
        Ok(Attempt {
            place,
            body: body.to_string().into_bytes(),
            is_forced: false,
        })
    }

    fn query(&self, mode: Mode) -> String {
        let manager = escape(&field_manager(self.owner));
        match mode {
            Mode::Apply => format!("fieldManager={manager}"),
            Mode::Preview | Mode::Check => format!("fieldManager={manager}&dryRun=All"),
        }
    }

    async fn send(&self, attempt: &Attempt<'_>) -> kube::Result<Value> {
        let query = self.query(self.mode);
        let path = format!("{}?{query}&force={}", attempt.place.path, attempt.is_forced);
        self.cluster
            .request(Verb::Apply, &path, attempt.body.clone())
            .await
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
                .map_err(|error| Refusal::Other(format!("cannot tell who owns it: {error}")))?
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
            Mode::Preview | Mode::Check => Ok(patched),
        }
    }

    /// Takes over the fields of the object's former managers. Tells whether there were any.
    async fn adopt(&self, place: &Place, live: &Value) -> kube::Result<bool> {
        let manager = field_manager(self.owner);
        let mut next = adopt::patch(live, &manager);
        let mut tries = 0;
        while let Some(patch) = next {
            tries += 1;
            match self.merge(place, patch, Mode::Apply).await {
                Err(error) if has_code(&error, 409) && tries < ADOPTION_TRIES => {}
                outcome => return outcome.map(|_| true),
            }
            let live: Option<Value> = self.cluster.get(&place.path).await?;
            next = live.and_then(|live| adopt::patch(&live, &manager));
        }
        Ok(false)
    }

    /// Deletes the object and makes it anew, if that is asked for and is known to help.
    async fn replace(
        &self,
        placed: &Placed<'_>,
        error: kube::Error,
    ) -> Result<Answer<Value>, Refusal> {
        if !has_code(&error, 422) || !may_replace(placed.object, self.options) {
            return Err(error.into());
        }
        let attempt = Attempt {
            place: &placed.place,
            body: self.body_of(placed).to_string().into_bytes(),
            is_forced: false,
        };
        if !self.is_valid_as_new(&attempt).await {
            return Err(error.into());
        }
        if self.mode != Mode::Apply {
            return Ok(Answer::WouldBeReplaced);
        }

        let path = &placed.place.path;
        if let Some(old) = self.cluster.get::<Value>(path).await? {
            self.cluster.delete(&placed.place, &old).await?;
            let is_old = |live: Value| short_uid(&live) == short_uid(&old);
            while self.cluster.get(path).await?.is_some_and(is_old) {
                sleep(DELETION_POLL).await;
            }
        }
        Ok(Answer::Accepted(self.send(&attempt).await?))
    }

    /// The API server looks for an object of the same name only after every other check.
    async fn is_valid_as_new(&self, attempt: &Attempt<'_>) -> bool {
        let (collection, _) = attempt.place.path.rsplit_once('/').unwrap_or_default();
        let path = format!("{collection}?{}", self.query(Mode::Check));
        let created = self
            .cluster
            .request::<IgnoredAny>(Verb::Create, &path, attempt.body.clone());
        created.await.is_err_and(|error| has_code(&error, 409))
    }
}

/// To delete a Namespace or a definition would delete much else. A volume's data goes only if that
/// very object asks for it.
fn may_replace(object: &Object, options: &WriteOptions) -> bool {
    let id = &object.id;
    let is_volume = id.is("", "PersistentVolumeClaim") || id.is("", "PersistentVolume");
    id.stage() != Stage::Definitions && (object.asks_for_force || (options.force && !is_volume))
}

/// The objects that have a place in a cluster, and why the others have none.
#[derive(Default)]
pub struct Located<'a> {
    pub placed: Vec<Placed<'a>>,
    pub refused: Vec<(&'a Object, Refusal)>,
}

pub async fn locate_all<'a>(
    cluster: &mut Cluster,
    release: &Release,
    objects: Vec<&'a Object>,
) -> Located<'a> {
    let mut located = Located::default();
    let mut ids = BTreeSet::new();
    for object in objects {
        let refusal = match cluster.locate(&release.id(object), &object.version).await {
            Ok(Some(place)) if ids.insert(place.id.clone()) => {
                located.placed.push(Placed { object, place });
                continue;
            }
            Ok(Some(_)) => Refusal::Other("it is in the package twice".into()),
            Ok(None) => Refusal::NotServed(object.version.clone()),
            Err(error) => error.into(),
        };
        located.refused.push((object, refusal));
    }
    located
}
