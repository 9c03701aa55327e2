//! When an unused image may go.
//!
//! Its date must have passed, and the answer of its registry must be clear: either that has the
//! image, or the copy has been known to be the last for a whole notice.

use std::time::Duration;

use controller_kit::events::Event;
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kuik_core::{
    api::cache::{CachedImageStatus, EXPIRY_DEFERRED, upstream_state::LOST},
    conditions::{self, Conditions},
};
use oci_registry::Finding;

use super::{observed::Observed, upstream::RETRY};

/// People get this long to save an unused last copy, unless `--expiry-delay` is shorter.
const LAST_COPY_NOTICE: Duration = Duration::from_secs(24 * 3600);
/// A refusal is asked about again after this long, unless `--upstream-check-interval` is shorter.
const RETRY_AFTER_REFUSAL: Duration = Duration::from_secs(6 * 3600);

/// How far an image has come towards its expiry.
#[derive(Debug, PartialEq)]
pub enum Expiry {
    /// Its date or the end of its notice is still to come, or the store cannot tell what it has.
    NotDue,
    /// Its registry must be asked.
    NeedsCheck,
    /// Its registry has given no clear answer.
    Deferred {
        reason: &'static str,
        cause: String,
        retry_at: Timestamp,
    },
    Due,
}

/// When the image expires, unless it is in use or retained.
pub fn date(observed: &Observed, now: Timestamp) -> Option<Timestamp> {
    if observed.is_wanted(now) {
        return None;
    }
    match &observed.object.spec.expires_at {
        Some(date) => Some(date.0),
        None => Some(now + observed.timing.expiry_delay),
    }
}

/// `status` has upstream's latest answers. A date or a notice counts only once it is on the object,
/// so that people can see it coming.
pub fn judge(observed: &Observed, status: &CachedImageStatus, now: Timestamp) -> Expiry {
    let Some(overdue_since) = observed.overdue_since else {
        return Expiry::NotDue;
    };
    if observed.is_wanted(now) || observed.backend_error.is_some() {
        return Expiry::NotDue;
    }
    if observed.stored.is_none() {
        return Expiry::Due;
    }
    if is_lost(status) {
        let old = observed.object.own_status().filter(|old| is_lost(old));
        return match old.and_then(|old| old.last_copy_kept_until.as_ref()) {
            Some(Time(end)) if *end <= now => Expiry::Due,
            _ => Expiry::NotDue,
        };
    }

    let mut observations = observed.observations();
    let Some(latest) = observations
        .pop()
        .filter(|latest| latest.at >= overdue_since)
    else {
        return Expiry::NeedsCheck;
    };
    let deferred = |reason, cause, pause: Duration| Expiry::Deferred {
        reason,
        cause,
        retry_at: latest.at + pause,
    };
    match &latest.finding {
        Some(Finding::Present(_)) if now < latest.at + RETRY => Expiry::Due,
        Some(Finding::Present(_)) => Expiry::NeedsCheck,
        Some(Finding::Absent(error) | Finding::Unknown(error)) => {
            let pause = if error.is_refusal() {
                RETRY_AFTER_REFUSAL
            } else {
                RETRY
            };
            deferred(error.reason(), error.to_string(), pause)
        }
        None => {
            let cause = "it is private, and nothing has a login for it".into();
            deferred("NoLogin", cause, RETRY_AFTER_REFUSAL)
        }
    }
}

fn is_lost(status: &CachedImageStatus) -> bool {
    status.upstream_state.as_deref() == Some(LOST)
}

/// Adds the condition that tells why an image has outlived its date.
pub fn with_condition<'a>(
    conditions: Conditions<'a>,
    expiry: &Expiry,
    old: &CachedImageStatus,
) -> Conditions<'a> {
    match (expiry, conditions::find(&old.conditions, EXPIRY_DEFERRED)) {
        (Expiry::Deferred { reason, cause, .. }, _) => {
            let message = format!(
                "it is kept past its date, since its registry is not known to have it: {cause}; delete \
                 this CachedImage to remove it all the same"
            );
            conditions.with(EXPIRY_DEFERRED, true, reason, &message)
        }
        // What the last leader has found stands until this one has asked.
        (Expiry::NeedsCheck, Some(last)) => {
            conditions.with(EXPIRY_DEFERRED, true, &last.reason, &last.message)
        }
        _ => conditions,
    }
}

/// The end of the notice of an unused image that is, or may be, the last copy. A copy that is found
/// to be the last gets a whole notice from then on.
pub fn notice(
    observed: &Observed,
    old: &CachedImageStatus,
    new: &CachedImageStatus,
    now: Timestamp,
) -> Option<Time> {
    let may_be_last = is_lost(new) || conditions::is_true(&new.conditions, EXPIRY_DEFERRED);
    if !may_be_last || observed.is_wanted(now) {
        return None;
    }
    let running = old
        .last_copy_kept_until
        .clone()
        .filter(|_| is_lost(old) == is_lost(new));
    let length = LAST_COPY_NOTICE.min(observed.timing.expiry_delay);
    Some(running.unwrap_or(Time(now + length)))
}

/// The warning for a notice that begins between two statuses of `image`.
pub fn event(image: &str, old: &CachedImageStatus, new: &CachedImageStatus) -> Option<Event> {
    let Time(until) = new.last_copy_kept_until.as_ref()?;
    if old.last_copy_kept_until.is_some() && is_lost(old) == is_lost(new) {
        return None;
    }
    Some(match conditions::find(&new.conditions, EXPIRY_DEFERRED) {
        Some(deferred) => {
            let message = format!(
                "{image} may be evicted from {until:.0} on, and {}",
                deferred.message
            );
            Event::warning(EXPIRY_DEFERRED, message)
        }
        None => {
            let message = format!(
                "nothing uses the last copy of {image}, so it may be evicted or expire from {until:.0} on; \
                 retain or export it to keep it"
            );
            Event::warning("LastCopyUnused", message)
        }
    })
}
