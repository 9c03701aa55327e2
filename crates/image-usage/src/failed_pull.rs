//! Tells whether a container has failed to pull the image that its spec names now.
//!
//! A kubelet keeps reporting the last failure after the image has been edited, until the pull of
//! the new image has ended. Whoever edits the image again in that time interrupts a pull that may
//! be working. The report does not say which image it is about, except in words that differ between
//! runtimes. So the first report that the kubelet makes under a new spec counts as the old failure,
//! and only a later, different report counts as a new one.

use std::hash::{DefaultHasher, Hash, Hasher};

use jiff::Timestamp;
use kuik_core::{api::failover::SWITCHES_ANNOTATION, rewrite::MOVES_ANNOTATION};

use crate::pods::{Container, ContainerStatus, Pod};

/// After an edit, one pass of the kubelet may still be under way with the old spec, and the next
/// reports its outcome.
const MAX_LATE_REPORTS: u8 = 2;

/// What is remembered of a container while its node reports a failed pull.
#[derive(Clone, Debug, PartialEq)]
pub struct FailedPull {
    /// The image in the spec.
    image: Box<str>,
    /// A hash of the report, which is only ever compared with the next one.
    report: u64,
    progress: Progress,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Progress {
    /// The image was edited, and the kubelet may not have seen that.
    Edited { late_reports: u8 },
    /// The kubelet has the new image, and still repeats the old failure.
    Trying,
    /// The image in the spec has failed.
    Failed(Confirmed),
}

/// A failure of the image that the spec names now.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Confirmed {
    /// When it was first seen.
    pub since: Timestamp,
    /// Whether the latest report is of a retry that has failed too. The kubelet is then backing
    /// off. Under any other report it may be in the middle of a retry that is working, since it
    /// reports nothing until that ends.
    pub has_retry_failed: bool,
    /// Whether the node's signature policy refuses the image. Such a policy goes by names, so to give
    /// the container another name than its own would get round it.
    pub is_refused_by_policy: bool,
}

/// What was known of a container before the pod's latest change.
#[derive(Clone, Copy, Debug)]
pub enum Before<'a> {
    /// This process sees the pod for the first time.
    Unseen,
    /// No failure was reported.
    NotFailing,
    /// A failure was reported.
    Reported(&'a FailedPull),
}

impl FailedPull {
    /// Follows a container through one change of its pod. Gives `None` while no failed pull is
    /// reported.
    pub fn follow(
        before: Before,
        pod: &Pod,
        container: &Container,
        now: Timestamp,
    ) -> Option<Self> {
        let status = pod.status_of(&container.name)?;
        let failure = status.pull_failure()?;
        let mut hasher = DefaultHasher::new();
        (&failure.reason, &failure.message).hash(&mut hasher);
        let report = hasher.finish();

        let after_edit = |late_reports: u8| {
            if late_reports >= MAX_LATE_REPORTS || is_about_current_spec(pod, container, status) {
                Progress::Trying
            } else {
                Progress::Edited { late_reports }
            }
        };
        let first_failure = Progress::Failed(Confirmed {
            since: now,
            has_retry_failed: false,
            is_refused_by_policy: failure.is_refused_by_policy(),
        });
        let progress = match before {
            Before::Unseen if was_edited_by_kuik(pod) => after_edit(0),
            Before::Unseen | Before::NotFailing => first_failure,
            Before::Reported(last) if *last.image != container.image => after_edit(0),
            Before::Reported(last) => match last.progress {
                Progress::Edited { late_reports } => {
                    after_edit(late_reports + u8::from(last.report != report))
                }
                Progress::Trying if last.report != report => first_failure,
                Progress::Failed(confirmed) if last.report != report => {
                    let is_backing_off = failure.reason == "ImagePullBackOff";
                    Progress::Failed(Confirmed {
                        has_retry_failed: !is_backing_off,
                        is_refused_by_policy: failure.is_refused_by_policy()
                            || (is_backing_off && confirmed.is_refused_by_policy),
                        ..confirmed
                    })
                }
                unchanged => unchanged,
            },
        };
        Some(Self {
            image: container.image.as_str().into(),
            report,
            progress,
        })
    }

    /// The failure of the image in the spec. It is `None` while the report may be about an earlier
    /// image.
    pub fn confirmed(&self) -> Option<Confirmed> {
        match self.progress {
            Progress::Failed(confirmed) => Some(confirmed),
            Progress::Edited { .. } | Progress::Trying => None,
        }
    }
}

fn was_edited_by_kuik(pod: &Pod) -> bool {
    pod.annotation(MOVES_ANNOTATION).is_some() || pod.annotation(SWITCHES_ANNOTATION).is_some()
}

/// Whether the kubelet had seen the current spec when it wrote this status.
fn is_about_current_spec(pod: &Pod, container: &Container, status: &ContainerStatus) -> bool {
    // Kubelets report the generation from Kubernetes 1.34 on.
    if let (Some(observed), Some(generation)) =
        (pod.status.observed_generation, pod.metadata.generation)
    {
        return observed >= generation;
    }
    // The status of a container that has run before keeps naming the image that it ran.
    status.image_id.is_empty() && status.image == container.image
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    /// A pod whose spec names `image`, while its status names `reported` and gives `message`.
    fn pod(image: &str, reported: &str, message: &str) -> Value {
        let waiting = json!({"reason": "ErrImagePull", "message": message});
        json!({
            "spec": {"containers": [{"name": "web", "image": image}]},
            "status": {
                "containerStatuses": [{
                    "name": "web",
                    "image": reported,
                    "state": {"waiting": waiting},
                }],
            },
        })
    }

    fn has_run(mut pod: Value) -> Value {
        pod["status"]["containerStatuses"][0]["imageID"] = json!("a@sha256:1");
        pod
    }

    /// Whether the failure is confirmed after each version of the pod.
    fn confirmations(versions: impl IntoIterator<Item = Value>) -> Vec<bool> {
        let mut last = None;
        let mut confirmed = Vec::new();
        for version in versions {
            let pod: Pod = serde_json::from_value(version).unwrap();
            let (_, _, container) = pod.spec.containers().next().unwrap();
            let before = last.as_ref().map_or(Before::Unseen, Before::Reported);
            let next = FailedPull::follow(before, &pod, container, Timestamp::UNIX_EPOCH).unwrap();
            confirmed.push(next.confirmed().is_some());
            last = Some(next);
        }
        confirmed
    }

    #[test]
    fn a_first_failure_counts_whatever_it_says() {
        assert_eq!(confirmations([pod("a", "a", "")]), [true]);
        assert_eq!(confirmations([has_run(pod("a", "a", "not found"))]), [true]);
    }

    #[test]
    fn the_first_report_under_a_new_image_is_the_old_failure() {
        let versions = [
            pod("a", "a", "a failed"),
            pod("b", "a", "a failed"),
            pod("b", "b", "backing off from a"),
            pod("b", "b", "backing off from a"),
            pod("b", "b", "b failed"),
        ];
        assert_eq!(confirmations(versions), [true, false, false, false, true]);
    }

    #[test]
    fn a_container_that_has_run_is_followed_by_the_generation() {
        let version = |image, generation: i64, observed: i64, message| {
            let mut pod = has_run(pod(image, "a", message));
            pod["metadata"]["generation"] = json!(generation);
            pod["status"]["observedGeneration"] = json!(observed);
            pod
        };
        let versions = [
            version("a", 1, 1, "1"),
            version("b", 2, 1, "1"),
            version("b", 2, 2, "1"),
            version("b", 2, 2, "2"),
        ];
        assert_eq!(confirmations(versions), [true, false, false, true]);
    }

    #[test]
    fn without_a_generation_two_more_reports_may_be_old() {
        let versions = [("a", "1"), ("b", "1"), ("b", "2"), ("b", "3"), ("b", "4")];
        let versions = versions.map(|(image, message)| has_run(pod(image, "a", message)));
        assert_eq!(confirmations(versions), [true, false, false, false, true]);
    }

    #[test]
    fn after_a_restart_the_report_on_a_moved_pod_is_not_believed_at_once() {
        let moved = |message| {
            let mut pod = pod("b", "b", message);
            pod["metadata"]["annotations"][MOVES_ANNOTATION] = json!("{}");
            pod
        };
        assert_eq!(confirmations([moved("old"), moved("new")]), [false, true]);
    }
}
