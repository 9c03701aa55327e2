//! The rules of a CachedImage's life: ownership, and when upstream is asked.

use std::time::Duration;

use controller_kit::{events::Event, write};
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{OwnerReference, Time};
use kube::{Resource, ResourceExt};
use kuik_core::{
    api::cache::{
        CACHED_IMAGE_FINALIZER, CachedImage, CachedImageStatus, FORCE_UPDATE_ANNOTATION,
        REPOSITORY_LABEL, Repository,
    },
    names,
    record::Visibility,
};
use oci_registry::Finding;
use serde_json::{Value, json};

use super::{
    expiry::{self, Expiry},
    observed::{Observed, has_lapsed},
    status, tag_hold, upstream,
};

/// How soon an overdue image is looked at again, as while a pod for it is being admitted.
const OVERDUE_PAUSE: Duration = Duration::from_secs(2);

/// What a pass does.
#[derive(Debug, Default)]
pub struct Plan {
    /// Whether to delete the object, and do nothing else.
    pub expire: bool,
    /// Whether to start a fill.
    pub fill: bool,
    /// Whether to ask upstream by HEAD about the image.
    pub check: bool,
    pub status: CachedImageStatus,
    /// A merge patch of the metadata and the spec.
    pub patch: Option<Value>,
    pub events: Vec<Event>,
    pub wake_after: Option<Duration>,
}

pub fn is_forced(object: &CachedImage) -> bool {
    object
        .annotations()
        .get(FORCE_UPDATE_ANNOTATION)
        .is_some_and(|value| value == "true")
}

/// The plan for an object whose image cannot be cached as it is written.
pub fn invalid(object: &CachedImage, why: &str, now: Timestamp) -> Plan {
    let status = status::invalid(object, why, now);
    Plan {
        events: status::events(object, &status),
        status,
        ..Plan::default()
    }
}

pub fn decide(observed: &Observed, now: Timestamp) -> Plan {
    let status = status::current(observed, now);
    let expires_at = expiry::date(observed, now);
    let kept_until = status.last_copy_kept_until.as_ref().map(|time| time.0);
    let expiry = expiry::judge(observed, &status, now);
    if expiry == Expiry::Due && !observed.just_admitted {
        return Plan {
            expire: true,
            ..Plan::default()
        };
    }

    let can_fill = observed.stage.is_none() && observed.backend_error.is_none();
    let fill_at = if can_fill {
        next_fill(observed, now)
    } else {
        None
    };

    let last_check_at = match expiry {
        _ if observed.stage.is_some() => None,
        Expiry::NeedsCheck => Some(now),
        Expiry::Deferred { retry_at, .. } => Some(retry_at),
        Expiry::NotDue | Expiry::Due => None,
    };
    let routine_check_at = upstream::next_check(&status, observed, now);
    let check_at = last_check_at.into_iter().chain(routine_check_at).min();
    let requests = observed.object.spec.requests.values();
    let lapses = requests.filter_map(|request| Some(request.until.as_ref()?.0));
    let tag_hold = status.tag_hold.as_ref();
    let held_until = tag_hold.and_then(|hold| Some(hold.until.as_ref()?.0));
    let mut waits: Vec<Duration> = lapses
        .chain(fill_at)
        .chain(check_at)
        .chain(expires_at)
        .chain(kept_until)
        .chain(held_until)
        .filter(|time| *time > now)
        .map(|time| now.duration_until(time).unsigned_abs())
        .collect();
    // A date or a notice that is over already takes effect once it is on the object.
    let is_over = expires_at.max(kept_until).is_some_and(|time| time <= now);
    if is_over && matches!(expiry, Expiry::Due | Expiry::NotDue) && observed.backend_error.is_none()
    {
        waits.push(OVERDUE_PAUSE);
    }

    let fill = fill_at.is_some_and(|time| time <= now);
    Plan {
        expire: false,
        fill,
        check: !fill && check_at.is_some_and(|time| time <= now),
        events: status::events(observed.object, &status),
        status,
        patch: patch(observed, expires_at, now),
        wake_after: waits.into_iter().min(),
    }
}

/// When upstream should next be asked, if ever.
fn next_fill(observed: &Observed, now: Timestamp) -> Option<Timestamp> {
    if observed.forced_since.is_some() && !is_force_answered(observed) {
        return Some(now);
    }
    if is_back_upstream(observed)
        || runs_unknown_content(observed)
        || tag_hold::needs_fill(observed)
    {
        return Some(now);
    }

    // Who may have a node's copy, and what it is, follows the pods that run the image.
    let is_node_copy = observed
        .stored
        .is_some_and(|stored| stored.node_copy.is_some());
    if is_node_copy && (observed.outcome.is_none() || observed.inputs_changed) {
        return Some(now);
    }

    let is_complete = observed.stored.is_some_and(|stored| {
        stored.covers(&observed.platforms) && stored.visibility != Visibility::Unchecked
    });
    if let Some(last) = &observed.outcome
        && let Some(error) = &last.error
        // A tag that was deleted upstream is not expected back, so its copy keeps to the schedule.
        && !(is_complete && error.is_not_found())
    {
        // A pause that upstream has asked for binds only the credentials that it was asked of.
        return Some(if observed.inputs_changed {
            now
        } else {
            last.retry_at
        });
    }
    let Some(last_sync) = last_sync(observed, now) else {
        return Some(now);
    };
    if !is_complete {
        return Some(now);
    }
    // A digest cannot move.
    if observed.image.digest().is_some() {
        return None;
    }
    last_sync.checked_add(observed.update_interval?).ok()
}

/// Whether a pod has got other content from the registry than the store has, and no fill has looked
/// into that. Nodes pull for themselves, so this is how the cache learns that a tag has moved.
fn runs_unknown_content(observed: &Observed) -> bool {
    let Some(stored) = observed.stored else {
        return false;
    };
    let last = observed.outcome.as_ref();
    observed.running_digests.iter().any(|running| {
        *running != stored.root
            && !stored.content().any(|(digest, _)| digest == running)
            && last.is_none_or(|last| !last.running_digests.contains(running))
    })
}

/// Whether a check has found the image since a fill has failed for the lack of it.
fn is_back_upstream(observed: &Observed) -> bool {
    let Some(check) = &observed.check else {
        return false;
    };
    status::was_not_found(observed.object)
        && matches!(check.finding, Some(Finding::Present(_)))
        && observed
            .outcome
            .as_ref()
            .is_none_or(|last| last.finished < check.at)
}

/// When upstream was last asked for this object, unless that failed and is still to be retried.
fn last_sync(observed: &Observed, now: Timestamp) -> Option<Timestamp> {
    let object = observed.object;
    let created = object.metadata.creation_timestamp.as_ref();
    if let Some(last) = &observed.outcome
        && created.is_none_or(|created| last.finished >= created.0)
    {
        return Some(last.finished);
    }
    if status::awaits_retry(object) {
        return None;
    }
    let recorded = object
        .status
        .as_ref()
        .and_then(|status| status.last_sync.as_ref());
    // An image that has only got its object back is not fetched again until something uses it.
    let stored = observed.stored.filter(|_| !observed.has_users(now));
    Some(recorded.or(stored.map(|stored| &stored.stored_at))?.0)
}

/// Only a fill that began after `forceUpdate` was seen answers it.
fn is_force_answered(observed: &Observed) -> bool {
    match (observed.forced_since, &observed.outcome) {
        (Some(since), Some(last)) => last.started >= since,
        _ => false,
    }
}

fn patch(observed: &Observed, expires_at: Option<Timestamp>, now: Timestamp) -> Option<Value> {
    let object = observed.object;
    let mut patch = Value::Null;
    if let Some(finalizers) = write::with_finalizer(object, CACHED_IMAGE_FINALIZER) {
        patch["metadata"]["finalizers"] = json!(finalizers);
    }
    if let Some(owner) = observed.owner {
        let label = names::label_value(&owner.name_any());
        if object.labels().get(REPOSITORY_LABEL) != Some(&label) {
            patch["metadata"]["labels"][REPOSITORY_LABEL] = json!(label);
        }
        if let Some(references) = with_owner(object, owner) {
            patch["metadata"]["ownerReferences"] = json!(references);
        }
    }
    if is_force_answered(observed) {
        patch["metadata"]["annotations"][FORCE_UPDATE_ANNOTATION] = Value::Null;
    }
    if object.spec.expires_at.is_some() != expires_at.is_some() {
        patch["spec"]["expiresAt"] = json!(expires_at.map(Time));
    }
    for (requester, request) in &object.spec.requests {
        if has_lapsed(request, now) {
            patch["spec"]["requests"][requester] = Value::Null;
        }
    }
    (!patch.is_null()).then_some(patch)
}

/// The object's owners with `owner` as its only Repository, or `None` if it is an owner already.
fn with_owner(object: &CachedImage, owner: &Repository) -> Option<Vec<OwnerReference>> {
    let mut references = object.owner_references().to_vec();
    if references
        .iter()
        .any(|reference| Some(&reference.uid) == owner.metadata.uid.as_ref())
    {
        return None;
    }
    references.retain(|reference| reference.api_version != Repository::api_version(&()));
    references.extend(owner.owner_ref(&()));
    Some(references)
}
