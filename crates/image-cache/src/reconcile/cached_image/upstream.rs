//! What a CachedImage's status says of upstream, and when upstream is next asked.

use std::time::Duration;

use controller_kit::events::Event;
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kuik_core::{
    api::cache::{
        CachedImageStatus, UPSTREAM_KNOWN,
        upstream_state::{LOST, MOVED, SAME},
    },
    conditions::{self, Conditions},
};
use oci_registry::Finding;

use super::observed::Observed;
use crate::reconcile::upstream_check::Observation;

/// A check that an outage has left without an answer is repeated after at most this long.
pub const RETRY: Duration = Duration::from_secs(300);
const LASTING_REASONS: [&str; 2] = ["Unauthorized", "Refused"];

/// Takes upstream's latest answers into a status that already describes the stored copy.
pub fn describe(status: &mut CachedImageStatus, observed: &Observed) {
    let mut is_lost = status.upstream_state.as_deref() == Some(LOST);
    for observation in unrecorded(status, observed) {
        status.last_upstream_check = Some(Time(observation.at));
        match &observation.finding {
            Some(Finding::Present(digest)) => {
                is_lost = false;
                status.available_upstream = true;
                status.upstream_digest = Some(digest.hex().into());
                status.last_seen_upstream = Some(Time(observation.at));
            }
            Some(Finding::Absent(_)) => {
                is_lost = true;
                status.available_upstream = false;
            }
            Some(Finding::Unknown(_)) | None => {}
        }
    }

    let state = match (&status.digest, &status.upstream_digest) {
        (None, _) => None,
        (Some(_), _) if is_lost => Some(LOST),
        (Some(_), None) => None,
        (Some(ours), Some(theirs)) if ours == theirs => Some(SAME),
        (Some(_), Some(_)) => Some(MOVED),
    };
    status.upstream_state = state.map(Into::into);
}

/// The latest observation, after an earlier one that the status does not have yet. To take in that
/// one again would undo what was seen in between.
fn unrecorded(status: &CachedImageStatus, observed: &Observed) -> Vec<Observation> {
    let mut observations = observed.observations();
    let latest = observations.pop();
    // A status keeps its times to the second.
    if let Some(Time(known_until)) = &status.last_upstream_check {
        observations.retain(|earlier| earlier.at.as_second() > known_until.as_second());
    }
    observations.extend(latest);
    observations
}

/// Adds the condition that tells of a check without a clear answer. A fill's failure has its own.
pub fn with_unknown_condition<'a>(
    conditions: Conditions<'a>,
    observed: &Observed,
    old: &CachedImageStatus,
) -> Conditions<'a> {
    if observed.timing.check_interval.is_none() {
        return conditions;
    }
    let observations = observed.observations();
    let Some(latest) = observations.last() else {
        // What the last leader has found stands until this one has asked.
        return match conditions::find_false(&old.conditions, UPSTREAM_KNOWN) {
            Some(unknown) => {
                conditions.with(UPSTREAM_KNOWN, false, &unknown.reason, &unknown.message)
            }
            None => conditions,
        };
    };

    let is_from_check = observed
        .check
        .as_ref()
        .is_some_and(|check| check.at == latest.at);
    match &latest.finding {
        Some(Finding::Unknown(error)) if is_from_check => {
            conditions.with(UPSTREAM_KNOWN, false, error.reason(), &error.to_string())
        }
        _ => conditions,
    }
}

/// When upstream should next be asked by HEAD about an image with this status, if ever.
pub fn next_check(
    status: &CachedImageStatus,
    observed: &Observed,
    now: Timestamp,
) -> Option<Timestamp> {
    let of_hold = observed
        .tag_hold
        .as_ref()
        .map(|hold| hold.policy.check_interval());
    let mut interval = of_hold
        .into_iter()
        .chain(observed.timing.check_interval)
        .min()?;
    if !status.is_cached || observed.stage.is_some() {
        return None;
    }
    if let Some(unknown) = conditions::find_false(&status.conditions, UPSTREAM_KNOWN)
        && !LASTING_REASONS.contains(&unknown.reason.as_str())
    {
        interval = interval.min(RETRY);
    }
    match &status.last_upstream_check {
        Some(last) => last.0.checked_add(interval).ok(),
        None => Some(now),
    }
}

/// The events for what has changed upstream between two statuses of `image`.
pub fn events(image: &str, old: &CachedImageStatus, new: &CachedImageStatus) -> Vec<Event> {
    let mut events = Vec::new();
    if old.upstream_state != new.upstream_state {
        match new.upstream_state.as_deref() {
            Some(LOST) => {
                let message = format!(
                    "its registry no longer has {image}, so the cached copy may be the last"
                );
                events.push(Event::warning("LastCopy", message));
            }
            Some(MOVED) => {
                let message =
                    format!("{image} stands for other content upstream than in the cache");
                events.push(Event::normal("TagMoved", message));
            }
            _ => {}
        }
    }
    events
}
