//! The dry run, which comes before a new revision changes anything on a target.
//!
//! Some objects cannot be checked until another of the same package exists, such as their
//! Namespace. If nothing else is refused, just those others are applied, and the check goes on.

use std::collections::BTreeSet;

use anyhow::Result;

use super::{
    apply::{Applied, Session},
    refusal::Refusal,
    write::{Answer, Mode},
};
use crate::package::{Id, Object, Release, Stage};

/// What one round of dry runs has shown.
#[derive(Default)]
struct Round<'a> {
    failures: Vec<String>,
    /// The objects that are checked again in the next round.
    waiting: Vec<&'a Object>,
    /// Why those were refused, in case there is no next round.
    unchecked: Vec<String>,
    /// What they wait for.
    needed: BTreeSet<&'a Id>,
}

impl<'a> Session<'a> {
    /// Gives a phrase for each object that would be refused.
    pub(super) async fn check(&mut self) -> Result<Vec<String>> {
        let mut objects: Vec<&Object> = self.release.objects().iter().collect();
        objects.retain(|object| self.release.is_due(object, self.occasion));
        let mut unchecked = objects.clone();
        unchecked.retain(|object| !object.skips_dry_run);
        let mut applied_early = BTreeSet::new();

        while !unchecked.is_empty() {
            let round = self.dry_run(unchecked, &applied_early).await;
            if !round.failures.is_empty() || round.waiting.is_empty() {
                return Ok(round.failures);
            }
            let waiting: BTreeSet<&Id> = round.waiting.iter().map(|object| &object.id).collect();
            let mut ready = objects.clone();
            ready.retain(|object| {
                round.needed.contains(&object.id) && !waiting.contains(&object.id)
            });
            if ready.is_empty() {
                return Ok(round.unchecked);
            }

            applied_early.extend(ready.iter().map(|object| &object.id));
            let mut applied = Applied::default();
            self.apply_stage(ready, &mut applied).await?;
            if !applied.failures.is_empty() {
                return Ok(applied.failures);
            }
            unchecked = round.waiting;
        }
        Ok(Vec::new())
    }

    async fn dry_run(
        &mut self,
        objects: Vec<&'a Object>,
        applied_early: &BTreeSet<&Id>,
    ) -> Round<'a> {
        let release = self.release;
        let located = self.locate(objects).await;
        let answers = self.write_all(&located.placed, Mode::Check, &drop).await;

        let mut round = Round::default();
        let mut results = Vec::new();
        for (object, refusal) in located.refused {
            results.push((object, release.id(object), Some(refusal)));
        }
        for (placed, answer) in located.placed.into_iter().zip(answers) {
            let id = placed.place.id;
            match answer {
                Answer::Accepted(()) => {
                    self.known.checked.insert(id.clone());
                    results.push((placed.object, id, None))
                }
                Answer::WouldBeReplaced | Answer::LeftAlone => {
                    results.push((placed.object, id, None))
                }
                Answer::Refused(refusal) if is_from_own_webhook(release, &refusal) => {}
                Answer::Refused(refusal) => results.push((placed.object, id, Some(refusal))),
                Answer::OwnedByOther { other, uid } => {
                    round
                        .failures
                        .push(self.note_conflict(placed.object, id, &other, uid));
                }
            }
        }

        let mut left_out = BTreeSet::new();
        for object in release.objects() {
            if !release.is_due(object, self.occasion) {
                left_out.insert(&object.id);
            }
        }
        for (object, id, refusal) in results {
            let mut needed = prerequisites(release, object, refusal.as_ref());
            needed.retain(|id| !applied_early.contains(id) && !left_out.contains(id));
            let phrase = refusal.map(|refusal| refusal.phrase(release, object, &id));
            if needed.is_empty() {
                round.failures.extend(phrase);
            } else {
                round.needed.extend(needed);
                round.waiting.push(object);
                round.unchecked.extend(phrase);
            }
        }
        round
    }
}

/// The objects of the package that must be applied before the dry run of `object` counts.
///
/// That is always so for the definition of its kind, whose new schema may take more or less than
/// the old. Any other must fit the refusal.
pub fn prerequisites<'a>(
    release: &'a Release,
    object: &Object,
    refusal: Option<&Refusal>,
) -> Vec<&'a Id> {
    let id = release.id(object);
    let code = refusal.and_then(Refusal::code);
    let is_missing_something = code == Some(404);
    let is_forbidden = code == Some(403);
    let referred = match code {
        Some(403 | 404) => referred_names(release, object),
        _ => Vec::new(),
    };

    let is_prerequisite = |other: &Object| {
        if other.defines(&id) {
            return true;
        }
        if !is_missing_something && !is_forbidden {
            return false;
        }
        let other = release.id(other);
        let namespace = id.namespace_or_default();
        match (other.group.as_str(), other.kind.as_str()) {
            // A Namespace's labels say which pods it admits.
            ("", "Namespace") => {
                other.name == namespace && (is_missing_something || id.is("", "Pod"))
            }
            ("", "ResourceQuota" | "LimitRange") => {
                is_forbidden && other.namespace_or_default() == namespace
            }
            _ => referred.contains(&(other.kind, other.name)),
        }
    };
    let earlier = release
        .objects()
        .iter()
        .take_while(|other| other.id.stage() <= Stage::Settings);
    earlier
        .filter(|other| other.id != object.id && is_prerequisite(other))
        .map(|other| &other.id)
        .collect()
}

/// The kinds and names that admission looks up for an object.
fn referred_names(release: &Release, object: &Object) -> Vec<(String, String)> {
    if !matches!(
        object.id.kind.as_str(),
        "Pod" | "RoleBinding" | "ClusterRoleBinding"
    ) {
        return Vec::new();
    }
    let value = release.value(object);
    let spec = &value["spec"];
    let references = [
        (value["roleRef"]["kind"].as_str(), &value["roleRef"]["name"]),
        (Some("ServiceAccount"), &spec["serviceAccountName"]),
        (Some("PriorityClass"), &spec["priorityClassName"]),
        (Some("RuntimeClass"), &spec["runtimeClassName"]),
    ];
    references
        .into_iter()
        .filter_map(|(kind, name)| Some((kind?.into(), name.as_str()?.into())))
        .collect()
}

/// Whether a webhook that the package ships could not be called. The new revision may be what mends
/// it, so this must not hold that up. Only the message tells which webhook it was.
fn is_from_own_webhook(release: &Release, refusal: &Refusal) -> bool {
    let Refusal::Api(kube::Error::Api(status)) = refusal else {
        return false;
    };
    let mut configurations = release.objects().iter();
    status.code == 500
        && configurations.any(|object| {
            object.id.kind.ends_with("WebhookConfiguration")
                && release.value(object)["webhooks"]
                    .as_array()
                    .into_iter()
                    .flatten()
                    .any(|webhook| {
                        status
                            .message
                            .contains(&format!("calling webhook {}", webhook["name"]))
                    })
        })
}
