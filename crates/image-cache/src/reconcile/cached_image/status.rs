//! A CachedImage's status, and the events that mark its changes.

use std::collections::BTreeSet;

use controller_kit::events::Event;
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kuik_core::{
    api::{
        cache::{
            Access, CachedImage, CachedImageStatus, PodReference, RECORDED, TAG_HELD, UP_TO_DATE,
            UsedBy, phase, upstream_state,
        },
        pull_ahead::{PULLED_AHEAD, PullAheadState},
    },
    conditions::{self, Condition, Conditions, READY},
    record::{Record, Visibility},
    text::{shorten, some_of},
};
use withdrawals::WITHDRAWN;

use super::{expiry, observed::Observed, tag_hold, upstream};
use crate::fill::{FillError, Outcome, Stage};

const MAX_LISTED_PODS: usize = 50;
const MAX_LISTED_WORKLOADS: usize = 10;
const MAX_LISTED_PLATFORMS: usize = 64;
const MAX_LISTED_NAMESPACES: usize = 256;
const MAX_QUOTED_IMAGE_LEN: usize = 300;
const STORE_UNAVAILABLE: &str = "StoreUnavailable";
const INVALID_IMAGE: &str = "InvalidImage";

/// Why the image is not cached, or not up to date.
struct Failure {
    reason: String,
    message: String,
}

/// The status that the object has, as of its present generation.
fn previous(object: &CachedImage) -> CachedImageStatus {
    CachedImageStatus {
        observed_generation: object.metadata.generation,
        ..object.own_status().cloned().unwrap_or_default()
    }
}

/// The condition that tells why the last fill failed, if it did.
fn failure(status: &CachedImageStatus) -> Option<&Condition> {
    let kind = if status.phase.as_deref() == Some(phase::ERR_IMAGE_PULL) {
        READY
    } else {
        UP_TO_DATE
    };
    conditions::find(&status.conditions, kind).filter(|condition| condition.status == "False")
}

/// Whether the status tells of a failure that is worth another try, which is how a retry outlives a
/// restart.
pub fn awaits_retry(object: &CachedImage) -> bool {
    object
        .status
        .as_ref()
        .and_then(failure)
        .is_some_and(|failure| failure.reason != "NotFound")
}

/// Whether the last fill has failed because upstream lacked the image.
pub fn was_not_found(object: &CachedImage) -> bool {
    let failure = object.status.as_ref().and_then(failure);
    failure.is_some_and(|failure| failure.reason == "NotFound")
}

pub fn current(observed: &Observed, now: Timestamp) -> CachedImageStatus {
    let old = previous(observed.object);
    let mut status = old.clone();
    status.image = Some(observed.image.to_string());
    describe_users(&mut status, observed, now);
    describe_stored_copy(&mut status, observed);
    if let Some(last) = &observed.outcome {
        status.last_sync = Some(Time(last.finished));
    }
    upstream::describe(&mut status, observed);
    tag_hold::describe(&mut status, observed, now);
    let failure = current_failure(observed, &old);
    status.up_to_date = failure.is_none()
        && status.is_cached
        && status.upstream_state.as_deref() == Some(upstream_state::SAME);

    let mut conditions = Conditions::after(&old.conditions, status.observed_generation, now);
    let phase;
    if status.is_cached {
        phase = phase::READY;
        conditions = conditions.ready("Cached", &how_it_is_served(&status));
        if let Some(Failure { reason, message }) = &failure {
            conditions = conditions.with(UP_TO_DATE, false, reason, message);
        }
        conditions = with_unrecorded_condition(conditions, observed);
        conditions = upstream::with_unknown_condition(conditions, observed, &old);
        let expiry = expiry::judge(observed, &status, now);
        conditions = expiry::with_condition(conditions, &expiry, &old);
    } else if let Some(Failure { reason, message }) = &failure {
        phase = phase::ERR_IMAGE_PULL;
        conditions = conditions.retrying(reason, message);
    } else if observed.stage == Some(Stage::Downloading) {
        phase = phase::PULLING;
        conditions = conditions.progressing(phase, "downloading layers");
    } else {
        phase = phase::SYNCHRONIZING;
        conditions = conditions.progressing(phase, "asking upstream for the image");
    }
    status.phase = Some(phase.into());
    conditions = tag_hold::with_condition(conditions, observed, &status);

    status.pull_ahead = observed.pull_ahead.clone();
    if let Some(worst) = status
        .pull_ahead
        .values()
        .max_by_key(|request| request.state)
    {
        let is_done = worst.state == PullAheadState::Done;
        let reason = format!("{:?}", worst.state);
        conditions = conditions.with(PULLED_AHEAD, is_done, &reason, &worst.message);
    }
    status.conditions = conditions.build();
    status.last_copy_kept_until = expiry::notice(observed, &old, &status, now);
    status
}

/// Adds the condition that tells of a Ready object which may not outlive its cluster. The object is
/// Ready all the same, since pods are moved only to such an image, and a store that is full or
/// read-only still serves it.
fn with_unrecorded_condition<'a>(
    conditions: Conditions<'a>,
    observed: &Observed,
) -> Conditions<'a> {
    // A store that is slow to answer has not lost what it had recorded.
    let was_recorded = observed.object.own_status().is_some_and(|old| {
        old.is_cached
            && old.observed_generation == observed.object.metadata.generation
            && conditions::find(&old.conditions, RECORDED).is_none()
    });
    match observed.hold_error {
        Some(why) if !was_recorded => {
            let message = format!(
                "a rebuilt cluster may not get this object back, since the store has not recorded it: {why}"
            );
            conditions.with(RECORDED, false, "StoreFailed", &message)
        }
        _ => conditions,
    }
}

fn how_it_is_served(status: &CachedImageStatus) -> String {
    let Some(node) = &status.filled_from_node else {
        return "the image is served with or without its registry".into();
    };
    match &status.access {
        None => format!("the image came from {node}, and is served without its registry"),
        Some(access) if access.namespaces.is_empty() => {
            format!("the image came from {node}, and is served to no namespace until one runs it")
        }
        Some(access) => format!(
            "the image came from {node}, and is served to the namespaces that have run it: {}",
            some_of(&access.namespaces, MAX_LISTED_WORKLOADS)
        ),
    }
}

fn describe_users(status: &mut CachedImageStatus, observed: &Observed, now: Timestamp) {
    let pods = observed.pods.iter().take(MAX_LISTED_PODS);
    let workloads = observed.workloads.iter().take(MAX_LISTED_WORKLOADS);
    status.used_by = Some(UsedBy {
        count: observed.pods.len() as i64,
        pods: pods
            .map(|pod| PodReference {
                namespaced_name: pod.to_string(),
            })
            .collect(),
        workloads: workloads.cloned().collect(),
    });
    if observed.has_users(now) {
        status.last_used = None;
    } else if status.last_used.is_none() {
        status.last_used = Some(Time(now));
    }
}

fn describe_stored_copy(status: &mut CachedImageStatus, observed: &Observed) {
    let stored = observed.stored;
    status.last_served = match stored {
        Some(_) => None,
        None => status.served(),
    };
    status.is_cached = stored.is_some() && observed.backend_error.is_none();
    status.digest = stored.map(|stored| stored.root.hex().into());
    status.size = stored.and_then(|stored| stored.size().try_into().ok());
    status.last_successful_pull = stored.map(|stored| stored.stored_at.clone());
    status.missing_platforms = stored.map(missing_platforms).unwrap_or_default();
    let left_out = stored.map(|stored| stored.attached.left_out.values().sum::<usize>());
    status.referrers_left_out = left_out
        .filter(|count| *count > 0)
        .map(|count| count as i64);
    let equivalent = stored.and_then(|stored| stored.source.as_ref());
    status.filled_from = equivalent.map(ToString::to_string);

    status.private = stored.is_some_and(|stored| stored.visibility != Visibility::Public);
    if !status.private {
        status.access = None;
    } else if stored.is_some_and(|stored| stored.visibility == Visibility::Unchecked) {
        status.access = Some(Access {
            every_pod: true,
            ..Access::default()
        });
    } else if observed.access.is_some() {
        // Until this process has worked it out, what the last leader found stands.
        status.access = observed.access.clone();
    } else if status.access.as_ref().is_some_and(is_that_of_unchecked) {
        status.access = None;
    }

    let node_copy = stored.and_then(|stored| stored.node_copy.as_deref());
    status.filled_from_node = node_copy.map(|copy| copy.node.clone());
    status.unconfirmed = stored.is_some_and(Record::is_unconfirmed);
    if status.unconfirmed || (status.private && node_copy.is_some() && status.access.is_none()) {
        status.access = Some(Access::default());
    }
    if let Some(access) = &mut status.access {
        let namespaces = node_copy.into_iter().flat_map(|copy| &copy.namespaces);
        access.namespaces = namespaces.take(MAX_LISTED_NAMESPACES).cloned().collect();
    }
}

/// An audience that has been worked out lists whom it has checked.
fn is_that_of_unchecked(access: &Access) -> bool {
    access.every_pod && access.accepted.is_empty() && access.refused.is_empty()
}

/// A wait that upstream has asked for can be long, so its end is told.
fn explain(error: &FillError, last: &Outcome) -> String {
    if error.retry_after().is_zero() {
        return error.to_string();
    }
    format!(
        "{error}; it asks for a pause, so the next attempt is at {:.0}",
        last.retry_at
    )
}

fn current_failure(observed: &Observed, old: &CachedImageStatus) -> Option<Failure> {
    if let Some(why) = &observed.backend_error {
        return Some(Failure {
            reason: STORE_UNAVAILABLE.into(),
            message: format!("the store cannot be read: {why}"),
        });
    }
    // That is the cause also while its registry is down.
    if let Some(withdrawal) = &observed.withdrawal
        && observed.stored.is_none()
    {
        return Some(Failure {
            reason: WITHDRAWN.into(),
            message: withdrawal.to_string(),
        });
    }
    if let Some(last) = &observed.outcome {
        let error = last.error.as_ref()?;
        return Some(Failure {
            reason: error.reason().into(),
            message: explain(error, last),
        });
    }
    // After a restart, the last fill's failure stands until another fill has ended. These two are
    // not a fill's, and are known to be over.
    let condition = failure(old)?;
    if [INVALID_IMAGE, STORE_UNAVAILABLE].contains(&condition.reason.as_str()) {
        return None;
    }
    Some(Failure {
        reason: condition.reason.clone(),
        message: condition.message.clone(),
    })
}

/// Attestations have the platform `unknown/unknown`, and no node needs them.
fn missing_platforms(record: &Record) -> Vec<String> {
    let skipped: BTreeSet<_> = record
        .skipped
        .values()
        .flatten()
        .filter(|platform| !platform.starts_with("unknown/"))
        .collect();
    skipped
        .into_iter()
        .take(MAX_LISTED_PLATFORMS)
        .cloned()
        .collect()
}

pub fn invalid(object: &CachedImage, why: &str, now: Timestamp) -> CachedImageStatus {
    let old = previous(object);
    let message = format!(
        "spec.sourceImage {:?} cannot be cached: {why}",
        shorten(&object.spec.source_image, MAX_QUOTED_IMAGE_LEN)
    );
    CachedImageStatus {
        phase: Some(phase::ERR_IMAGE_PULL.into()),
        observed_generation: old.observed_generation,
        conditions: Conditions::after(&old.conditions, old.observed_generation, now)
            .stalled(INVALID_IMAGE, &message)
            .build(),
        ..CachedImageStatus::default()
    }
}

pub fn terminating(object: &CachedImage, now: Timestamp) -> CachedImageStatus {
    let old = previous(object);
    let conditions = Conditions::after(&old.conditions, old.observed_generation, now);
    let conditions = conditions
        .progressing(phase::TERMINATING, "being removed from the store")
        .build();
    CachedImageStatus {
        phase: Some(phase::TERMINATING.into()),
        conditions,
        ..old
    }
}

/// The events for a change from the object's status to `new`.
pub fn events(object: &CachedImage, new: &CachedImageStatus) -> Vec<Event> {
    let old = previous(object);
    let image = shorten(&object.spec.source_image, MAX_QUOTED_IMAGE_LEN);
    let is_filling = |status: &CachedImageStatus| {
        matches!(
            status.phase.as_deref(),
            Some(phase::SYNCHRONIZING | phase::PULLING)
        )
    };
    let mut events = Vec::new();
    // A node's pull can have filled the image before the first pass.
    if !is_filling(&old) && (is_filling(new) || (old.phase.is_none() && new.is_cached)) {
        events.push(Event::normal("Caching", format!("caching {image}")));
    }
    if let Some(digest) = &new.digest
        && new.digest != old.digest
    {
        let mut message = format!("{image} is cached with the digest {digest}");
        if let Some(node) = &new.filled_from_node {
            message += &format!(", from {node}");
        }
        events.push(Event::normal("Cached", message));
    }
    if let Some(failed) = failure(new)
        && failed.reason != TAG_HELD
        && failure(&old).is_none_or(|earlier| earlier.reason != failed.reason)
    {
        let kept = if new.is_cached {
            "; the cached copy is still served"
        } else {
            ""
        };
        events.push(Event::warning(
            "CacheFailed",
            format!("{image}: {}{kept}", failed.message),
        ));
    }
    events.extend(upstream::events(&image, &old, new));
    events.extend(tag_hold::event(&image, &old, new));
    events.extend(expiry::event(&image, &old, new));
    events
}
