//! What a CachedImage's status says of a tag that is held when it moves.

use std::sync::Arc;

use cache_client::route::Scope;
use controller_kit::events::Event;
use image_usage::{images::Place, pods::PullPolicy};
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kuik_core::{
    Digest, ImageRef,
    api::cache::{CachedImageStatus, TAG_HELD, TagHoldStatus, upstream_state::LOST},
    conditions::Conditions,
    record::Record,
    text::some_of,
};
use oci_registry::Finding;

use super::observed::Observed;
use crate::{
    demand::{Demand, TagHoldPolicy, Use, UsedImage},
    fill::FillError,
};

/// What a pass knows of the hold on a tag.
pub struct ObservedHold {
    pub policy: Arc<TagHoldPolicy>,
    /// The pods and workloads that name the tag itself, and so could get whatever it stands for.
    pub unpinned: Vec<String>,
}

impl ObservedHold {
    pub fn of(demand: &Demand, image: &ImageRef, stored: Option<&Record>) -> Option<Self> {
        let policy = demand.tag_hold_policy(image)?;
        let key = Use::Image(image.clone());
        let pulls_tag = |used: &&UsedImage| used.image == *image && used.place != Place::Annotation;
        let is_other =
            |running: &Digest| stored.is_some_and(|stored| !stored.manifests.contains_key(running));
        // A container that has started pulls again only if its policy says so.
        let is_exposed = |used: &UsedImage| {
            !used.has_started
                || used.pull_policy == PullPolicy::Always
                || used.running_digest.as_ref().is_some_and(is_other)
        };

        let mut unpinned = Vec::new();
        for template in demand.templates.find(&key) {
            let mut uses = template.usage.images.iter().filter(pulls_tag);
            if uses.any(|used| used.scope() != Scope::Routed) {
                unpinned.push(template.name.to_string());
            }
        }
        for pod in demand.pods.find_keys(&key) {
            if let Some(usage) = demand.pods.get(&pod)
                && usage.images.iter().filter(pulls_tag).any(is_exposed)
            {
                unpinned.push(format!("Pod {pod}"));
            }
        }
        Some(Self { policy, unpinned })
    }
}

/// `status` has upstream's latest answers. A digest counts from when a fill has refused it, so that
/// one with a good signature never shows as held.
pub fn describe(status: &mut CachedImageStatus, observed: &Observed, now: Timestamp) {
    let old = status.tag_hold.take().unwrap_or_default();
    let Some(hold) = &observed.tag_hold else {
        return;
    };
    let refused = match observed
        .outcome
        .as_ref()
        .and_then(|last| last.error.as_ref())
    {
        Some(FillError::TagHeld { new, .. }) => Some(new.clone()),
        _ => observed.object.held_back_digest(),
    };
    let served = status.served().map(|served| served.digest);
    let new_digest = refused.filter(|digest| {
        status.upstream_digest.as_deref() == Some(digest.hex())
            && served.as_deref() != Some(digest.hex())
            && status.upstream_state.as_deref() != Some(LOST)
            && observed.withdrawal.is_none()
    });
    let new_digest = new_digest.map(|digest| digest.to_string());
    let first_seen = match &new_digest {
        None => None,
        Some(_) if new_digest == old.new_digest => old.first_seen.or(Some(Time(now))),
        Some(_) => Some(Time(now)),
    };
    let until = first_seen
        .as_ref()
        .and_then(|time| hold.policy.release_time(time.0));
    status.tag_hold = Some(TagHoldStatus {
        new_digest,
        first_seen,
        until: until.map(Time),
    });
}

/// Whether a check has shown the tag to move, or to move back, since the last fill.
pub fn needs_fill(observed: &Observed) -> bool {
    let (Some(_), Some(check), Some(stored)) =
        (&observed.tag_hold, &observed.check, observed.stored)
    else {
        return false;
    };
    let Some(Finding::Present(digest)) = &check.finding else {
        return false;
    };
    match &observed.outcome {
        Some(last) if last.finished >= check.at => false,
        Some(last) if last.error.is_some() => last.finding != check.finding,
        _ => *digest != stored.root,
    }
}

/// Both digests of a tag that has moved, and what would release the new one.
fn move_in_words(status: &CachedImageStatus) -> Option<String> {
    let hold = status.tag_hold.as_ref()?;
    let new = hold.new_digest.as_ref()?;
    let known = status.served()?.root()?;
    let until = match &hold.until {
        Some(Time(until)) => format!("until {until:.0}, or "),
        None => String::new(),
    };
    Some(format!(
        "the tag has moved to {new}, and pods get {known} {until}until it is released, as by kubectl kuik \
         cache accept"
    ))
}

pub fn with_condition<'a>(
    conditions: Conditions<'a>,
    observed: &Observed,
    status: &CachedImageStatus,
) -> Conditions<'a> {
    let Some(hold) = observed
        .tag_hold
        .as_ref()
        .filter(|_| status.served().is_some())
    else {
        return conditions;
    };
    let moved = move_in_words(status);
    if !hold.unpinned.is_empty() {
        let mut message = format!(
            "the tag is not held for {}, which may pull it from its registry: a pod is pinned only when \
             it is created, and only if kuik may change its images",
            some_of(&hold.unpinned, 5)
        );
        message.extend(moved.map(|moved| format!("; for the others, {moved}")));
        return conditions.with(TAG_HELD, false, "NotPinned", &message);
    }
    let (reason, state) = match &moved {
        Some(moved) => ("Moved", moved.as_str()),
        None => (
            "Pinned",
            "new pods are pinned to the cached digest, and stay on it if the tag moves",
        ),
    };
    // Nothing is kept of those, so they cannot be named.
    let message =
        format!("{state}; it is not held for pods that opt out of the cache, or that it ignores");
    conditions.with(TAG_HELD, true, reason, &message)
}

/// The event for a hold that begins or ends between two statuses of `image`.
pub fn event(image: &str, old: &CachedImageStatus, new: &CachedImageStatus) -> Option<Event> {
    let held_back = |status: &CachedImageStatus| status.tag_hold.as_ref()?.new_digest.clone();
    match (held_back(old), held_back(new)) {
        (old, new) if old == new => None,
        (Some(digest), None) => {
            let served = new.served().and_then(|served| served.root());
            Some(if served.is_some_and(|served| served.as_str() == digest) {
                Event::normal("TagReleased", format!("{image} now stands for {digest}"))
            } else {
                let message =
                    format!("{image} has not followed to {digest}, and waits for it no longer");
                Event::normal("TagHoldEnded", message)
            })
        }
        _ => Some(Event::warning(
            TAG_HELD,
            format!("{image}: {}", move_in_words(new)?),
        )),
    }
}
