//! Keeps a fill from following a tag that has moved, until the new digest is released.

use std::sync::Arc;

use jiff::Timestamp;
use kuik_core::{Digest, ImageRef, api::cache::CachedImage};
use oci_registry::{Remote, signatures::Unverified};

use super::FillError;
use crate::{
    demand::{Demand, TagHoldPolicy},
    store::Store,
};

/// What a held tag may come to stand for, as of one moment.
pub struct TagHold {
    known: Digest,
    /// The digests that a person has accepted, or that have come of age.
    pub(super) released: Vec<Digest>,
    policy: Arc<TagHoldPolicy>,
}

impl TagHold {
    /// Gives `None` for an image that is not held, and for a tag that has no good digest to stay on.
    pub fn of(demand: &Demand, store: &Store, image: &ImageRef, now: Timestamp) -> Option<Self> {
        let policy = demand.tag_hold_policy(image)?;
        let entries = demand.cached_images_of(image);
        let objects = entries.iter().map(|entry| &entry.object);
        let known = match store.image(image) {
            Some(stored) => (!stored.is_unconfirmed()).then(|| stored.root.clone())?,
            None => objects.clone().find_map(last_served)?,
        };
        if demand.withdrawals.of_digest(&known).is_some() {
            return None;
        }
        let released = objects.flat_map(|object| released_on(object, &policy, now));
        Some(Self {
            known,
            released: released.collect(),
            policy,
        })
    }

    /// Fails unless the tag may stand for `digest`. A signature that cannot be read releases nothing.
    pub(super) async fn check(&self, digest: &Digest, remote: &Remote) -> Result<(), FillError> {
        if *digest == self.known || self.released.contains(digest) {
            return Ok(());
        }
        let mut signatures: Option<Unverified> = None;
        if !self.policy.keys.is_empty() {
            match Box::pin(remote.verify(digest, &self.policy.keys)).await {
                Ok(()) => return Ok(()),
                Err(why) => signatures = Some(why),
            }
        }
        Err(FillError::TagHeld {
            known: self.known.clone(),
            new: digest.clone(),
            signatures: signatures.map_or_else(String::new, |why| format!(": {why}")),
        })
    }
}

fn last_served(object: &CachedImage) -> Option<Digest> {
    object.served().filter(|served| !served.unconfirmed)?.root()
}

fn released_on(object: &CachedImage, policy: &TagHoldPolicy, now: Timestamp) -> Vec<Digest> {
    let accepted = object.spec.accepted_digest.as_ref();
    let mut released = Vec::from_iter(accepted.and_then(|digest| digest.parse().ok()));
    if let Some(hold) = object
        .own_status()
        .and_then(|status| status.tag_hold.as_ref())
        && let Some(first_seen) = &hold.first_seen
        && policy
            .release_time(first_seen.0)
            .is_some_and(|time| time <= now)
    {
        released.extend(object.held_back_digest());
    }
    released
}
