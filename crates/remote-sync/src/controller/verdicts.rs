//! Which revisions a target may not have, and which it has in their place.
//!
//! A revision that has failed is kept from every target that has not been Ready with it. So one sick
//! cluster never takes back what runs well elsewhere. One that a person has rejected is kept from all.
//! All of this follows from a resource's annotations and status, so it outlives a restart.

use controller_kit::watch::Key;
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::ResourceExt;
use kuik_core::{
    api::{
        rollout::{FailedRevision, RETRY_ANNOTATION},
        sync::{AppliedRevision, ClusterRef, RemoteRootSyncSet, TargetStatus},
    },
    text::shorten,
};

use super::{assignments::Assignments, status::MAX_TARGET_MESSAGE_LEN};
use crate::{
    inputs::values::Releases,
    package::{NamedRevision, Revision},
};

const FAILURES_KEPT: usize = 10;
const IMAGES_KEPT: usize = 5;

/// What a resource knows of the revisions of one target.
pub struct Verdicts<'a> {
    resource: &'a RemoteRootSyncSet,
    reported: Option<&'a TargetStatus>,
}

impl<'a> Verdicts<'a> {
    pub fn of(resource: &'a RemoteRootSyncSet, target: &ClusterRef) -> Self {
        let status = resource.status.as_ref();
        Self {
            resource,
            reported: status.and_then(|status| status.target(target)),
        }
    }

    pub fn bars(&self, named: &NamedRevision) -> bool {
        let has_failed = self.resource.failure_of(&named.name).is_some();
        self.is_rejected(&named.name) || (has_failed && !self.is_last_good(&named.revision))
    }

    /// The last revision that the target has been Ready with, unless a person has rejected that.
    pub fn last_good(&self) -> Option<NamedRevision> {
        let rejected = self.resource.rejected_revisions();
        named(self.reported?.last_good(&rejected)?)
    }

    pub fn is_last_good(&self, revision: &Revision) -> bool {
        self.last_good()
            .is_some_and(|good| good.revision == *revision)
    }

    /// The revision that the target was last given.
    pub fn last_given(&self) -> Option<NamedRevision> {
        let reported = self.reported?;
        let Some(attempt) = &reported.attempt else {
            return named(reported.history.first()?);
        };
        Some(NamedRevision {
            name: attempt.revision.clone(),
            revision: Revision {
                digest: attempt.digest.parse().ok()?,
                values: attempt.values.clone(),
            },
        })
    }

    fn is_rejected(&self, name: &str) -> bool {
        self.resource.rejected_revisions().contains(&name)
    }
}

/// An entry that an earlier release of kuik has written has no name, and no stored values.
fn named(entry: &AppliedRevision) -> Option<NamedRevision> {
    Some(NamedRevision {
        name: entry.revision.clone()?,
        revision: Revision {
            digest: entry.digest.parse().ok()?,
            values: entry.values.clone(),
        },
    })
}

/// Whether some target has a revision that is barred, and one to go back to.
pub fn is_rollback_due(resource: &RemoteRootSyncSet) -> bool {
    let mut targets = resource.status.iter().flat_map(|status| &status.targets);
    targets.any(|target| {
        let verdicts = Verdicts {
            resource,
            reported: Some(target),
        };
        verdicts.last_good().is_some()
            && verdicts
                .last_given()
                .is_some_and(|given| verdicts.bars(&given))
    })
}

/// What `status.failed` is to be: with each revision that has just failed its trial, and without
/// those that are to be tried again.
pub fn failures(
    resource: &RemoteRootSyncSet,
    releases: &Releases,
    assignments: &Assignments,
    now: Timestamp,
) -> Vec<FailedRevision> {
    let key = Key::of(resource);
    let status = resource.status.as_ref();
    let mut failures = status.map_or(Vec::new(), |status| status.failed.clone());
    for target in assignments.targets(&key) {
        // With nothing to go back to, it is better to go on waiting.
        if let Some(assignment) = assignments.get(&key, &target)
            && let Some(release) = assignment.release()
            && let Some(trial) = &assignment.progress.trial
            && let Some(why) = &trial.failure
            && Verdicts::of(resource, &target).last_good().is_some()
            && failures.iter().all(|known| known.revision != release.name)
        {
            let images = release.chosen_images().into_iter().take(IMAGES_KEPT);
            let failure = FailedRevision {
                revision: release.name.clone(),
                images: images.map(|image| shorten(&image, 300).into()).collect(),
                target,
                values: release.revision.values.clone(),
                message: shorten(why, MAX_TARGET_MESSAGE_LEN).into(),
                failed_at: Time(kuik_core::duration::whole_second(now)),
            };
            failures.insert(0, failure);
        }
    }

    let retried = resource.annotations().get(RETRY_ANNOTATION);
    failures.retain(|failure| {
        // A target's labels are part of its revision, but not of that revision's name.
        let has_other_labels = releases.by_target.get(&failure.target).is_some_and(|now| {
            now.name == failure.revision && now.revision.values != failure.values
        });
        !has_other_labels && retried != Some(&failure.retry_token())
    });
    failures.truncate(FAILURES_KEPT);
    failures
}

/// Says which revision has failed, where and why.
pub fn describe(failure: &FailedRevision) -> String {
    let mut revision = format!("revision {}", failure.revision);
    if !failure.images.is_empty() {
        revision += &format!(" with {}", failure.images.join(", "));
    }
    let target = failure.target.label();
    format!("{revision} has failed on {target}: {}", failure.message)
}

#[cfg(test)]
mod tests {
    use kuik_core::{Digest, api::rollout::REJECTED_ANNOTATION};
    use serde_json::json;

    use super::*;

    fn revision(name: &str) -> NamedRevision {
        NamedRevision {
            name: name.into(),
            revision: Revision {
                digest: Digest::of(name),
                values: None,
            },
        }
    }

    #[test]
    fn a_failure_spares_a_target_that_is_well_and_a_rejection_spares_none() {
        let time = "2026-01-01T00:00:00Z";
        let entry = |name: &str, good: bool| json!({"revision": name, "digest": Digest::of(name), "good": good, "appliedAt": time});
        let status = json!({
            "failed": [{"revision": "b", "target": {"name": "sick"}, "message": "", "failedAt": time}],
            "targets": [
                {"ref": {"name": "well"}, "history": [entry("b", true), entry("a", true)]},
                {"ref": {"name": "sick"}, "history": [entry("b", false), entry("a", true)]},
            ],
        });
        let mut resource = RemoteRootSyncSet::new("web", Default::default());
        resource.status = serde_json::from_value(status).unwrap();
        let judge = |resource: &RemoteRootSyncSet, name: &str| {
            let target = ClusterRef {
                name: name.into(),
                ..ClusterRef::default()
            };
            let verdicts = Verdicts::of(resource, &target);
            (verdicts.bars(&revision("b")), verdicts.last_good())
        };

        assert_eq!(judge(&resource, "well"), (false, Some(revision("b"))));
        assert_eq!(judge(&resource, "sick"), (true, Some(revision("a"))));
        assert_eq!(judge(&resource, "new"), (true, None));
        let annotations = resource.annotations_mut();
        annotations.insert(REJECTED_ANNOTATION.into(), "c, b".into());
        assert_eq!(judge(&resource, "well"), (true, Some(revision("a"))));
    }
}
