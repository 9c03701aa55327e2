//! Objects that cannot be changed in place: finding out that a change was not taken, and making the
//! object anew.

use std::time::Duration;

use controller_kit::has_code;
use kuik_core::text::some_of;
use serde_json::Value;
use tokio::time::sleep;

use super::{
    compare::differences,
    desired,
    inventory::short_uid,
    locate::Placed,
    refusal::Refusal,
    write::{Answer, Attempt, Mode, Writer},
};
use crate::package::{Stage, marks};

const DELETION_POLL: Duration = Duration::from_millis(200);

impl Writer<'_> {
    /// Refuses a write that the API server has accepted, if that has kept a field's old value.
    ///
    /// A value can also come back changed because it was normalized, or set by a webhook. The same
    /// would then happen to a new object, so a dry run of one tells the cases apart.
    pub(super) async fn find_kept_fields(
        &self,
        attempt: &Attempt<'_>,
        answer: &Value,
    ) -> kube::Result<Option<Refusal>> {
        let mut meant = attempt.body();
        desired::remove(&mut meant, "/metadata/name");
        let differing = differences(&meant, answer);
        if differing.is_empty() {
            return Ok(None);
        }

        let mut renamed = meant.clone();
        renamed["metadata"]["generateName"] = format!("{}-", attempt.place.id.name).into();
        let body = renamed.to_string().into_bytes();
        let fresh = match self.create(attempt.place, body, Mode::Preview).await {
            Ok(fresh) => fresh,
            // There can be no second one, as for a quota or a port. So nothing can be told.
            Err(kube::Error::Api(status)) if matches!(status.code, 400..=422) => return Ok(None),
            Err(error) => return Err(error),
        };
        let differing_anyway = differences(&meant, &fresh);
        let kept: Vec<_> = differing.difference(&differing_anyway).collect();
        if kept.is_empty() {
            return Ok(None);
        }
        Ok(Some(Refusal::Other(format!(
            "the API server keeps the old value of {}; set force, or ignoreDrift",
            some_of(kept, 3)
        ))))
    }

    /// Deletes the object and makes it anew, if that is asked for and is known to help. Otherwise
    /// `refusal` stands.
    pub(super) async fn replace(
        &self,
        placed: &Placed<'_>,
        refusal: Refusal,
    ) -> Result<Answer<Value>, Refusal> {
        let Placed { object, place } = placed;
        if !object.asks_for_force && !self.options.force {
            return Err(refusal);
        }
        let body = self.body_of(placed);
        let old = self.cluster.get::<Value>(&place.path).await?;
        let Some(old) = old.filter(|old| may_replace(placed, &body, old)) else {
            return Err(refusal);
        };
        let attempt = Attempt::new(place, body);
        // The API server looks for an object of the same name only after every other check.
        let created = self.create(place, attempt.body.clone(), Mode::Preview);
        if !created.await.is_err_and(|error| has_code(&error, 409)) {
            return Err(refusal);
        }
        if self.mode != Mode::Apply {
            return Ok(Answer::WouldBeReplaced);
        }

        self.cluster.delete(place, &old).await?;
        let is_old = |live: Value| short_uid(&live) == short_uid(&old);
        while self.cluster.get(&place.path).await?.is_some_and(is_old) {
            sleep(DELETION_POLL).await;
        }
        Ok(Answer::Accepted(self.send(&attempt).await?))
    }
}

/// To delete a Namespace or a definition would delete much else. A volume, and an object that is
/// marked to stay, goes only if that very object asks for it.
fn may_replace(placed: &Placed<'_>, new: &Value, old: &Value) -> bool {
    let id = &placed.place.id;
    let is_volume = id.is("", "PersistentVolumeClaim") || id.is("", "PersistentVolume");
    let is_protected = is_volume || marks::forbids_deletion(new) || marks::forbids_deletion(old);
    id.stage() != Stage::Definitions && (placed.object.asks_for_force || !is_protected)
}
