//! What a resource's status and events say of its rollout. Nothing here does I/O.

use std::collections::BTreeMap;

use controller_kit::events::Event;
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kuik_core::{
    Digest,
    api::sync::{Aggregated, AppliedRevision, ClusterRef, SyncStatus, TargetStatus},
    conditions::{self, Condition, Conditions, READY},
    failure::{Failure, Remedy},
    text::{shorten, some_of},
};

use super::target_state::{APPLIED, IN_PROGRESS, TargetState, WAITING_FOR_READY};
use crate::{inputs::targets::label, package::Revision};

const SUSPENDED: &str = "Suspended";
const TARGET_FAILED: &str = "TargetFailed";
/// With these limits, the status of 500 targets fits in one object.
pub const MAX_TARGET_MESSAGE_LEN: usize = 700;
const REVISIONS_KEPT: usize = 3;

/// How a rollout stands.
#[derive(Default)]
pub struct Report {
    /// The digest that is being rolled out, if it is known. Otherwise the status keeps its own.
    pub digest: Option<Digest>,
    pub targets: BTreeMap<ClusterRef, TargetReport>,
    /// What is wrong with the resource as a whole.
    pub failure: Option<Failure>,
}

pub struct TargetReport {
    pub state: TargetState,
    /// The revision that this leader has applied in full. Otherwise the status keeps its own.
    pub applied: Option<Revision>,
}

impl From<TargetState> for TargetReport {
    fn from(state: TargetState) -> Self {
        Self {
            state,
            applied: None,
        }
    }
}

/// The whole rollout in a few words.
struct Summary {
    worst: TargetState,
    message: String,
}

impl Report {
    /// The status that follows `old`.
    pub fn status(&self, old: &SyncStatus, generation: Option<i64>, now: Timestamp) -> SyncStatus {
        let summary = self.summary();
        let old_aggregate: &[Condition] = match &old.aggregated {
            Some(aggregated) => &aggregated.conditions,
            None => &[],
        };
        let aggregated = Aggregated {
            total: self.targets.len() as i32,
            applied: self.count(TargetState::is_applied),
            ready: self.count(TargetState::is_ready),
            conditions: summary
                .worst
                .conditions(old_aggregate, generation, &summary.message, now),
        };

        let mut targets = Vec::new();
        for (reference, target) in &self.targets {
            let before = target_status(old, reference).cloned().unwrap_or_default();
            let message = shorten(target.state.message(), MAX_TARGET_MESSAGE_LEN);
            let conditions = target
                .state
                .conditions(&before.conditions, generation, &message, now);
            let mut status = TargetStatus {
                reference: reference.clone(),
                conditions,
                ..before
            };
            if let Some(revision) = &target.applied {
                record_revision(&mut status, revision, now);
            }
            targets.push(status);
        }

        let digest = self
            .digest
            .clone()
            .or_else(|| old.digest.as_ref()?.parse().ok());
        SyncStatus {
            observed_generation: generation,
            revision: digest.as_ref().map(|digest| digest.short_hex().into()),
            digest: digest.as_ref().map(ToString::to_string),
            targets,
            aggregated: Some(aggregated),
            conditions: self.conditions(&summary, &old.conditions, generation, now),
        }
    }

    fn count(&self, counts: fn(&TargetState) -> bool) -> i32 {
        self.targets
            .values()
            .filter(|target| counts(&target.state))
            .count() as i32
    }

    fn summary(&self) -> Summary {
        if let Some(failure) = &self.failure {
            return Summary {
                worst: TargetState::Error(String::new()),
                message: failure.message.clone(),
            };
        }
        if self.targets.is_empty() {
            return Summary {
                worst: TargetState::Pending(String::new()),
                message: "there is no target".into(),
            };
        }

        let mut behind = Vec::new();
        for (reference, target) in &self.targets {
            if !target.state.is_ready() {
                behind.push((&target.state, reference));
            }
        }
        behind.sort();
        let Some(&(worst, _)) = behind.first() else {
            return Summary {
                worst: TargetState::Ready,
                message: format!("all {} targets are ready", self.targets.len()),
            };
        };
        let phrases = behind
            .iter()
            .map(|(state, target)| format!("[{}: {}]", label(target), state.message()));
        Summary {
            worst: worst.clone(),
            message: some_of(phrases, 3),
        }
    }

    /// The resource's own conditions: Applied, and those that kstatus reads.
    fn conditions(
        &self,
        summary: &Summary,
        before: &[Condition],
        generation: Option<i64>,
        now: Timestamp,
    ) -> Vec<Condition> {
        let Summary { worst, message } = summary;
        let conditions = Conditions::after(before, generation, now).with(
            APPLIED,
            worst.is_applied(),
            worst.applied_reason(),
            "",
        );
        let conditions = match &self.failure {
            Some(failure) => match failure.remedy {
                Remedy::Edit => conditions.stalled(failure.reason, message),
                Remedy::Retry | Remedy::Wait => conditions.retrying(failure.reason, message),
            },
            None if worst.is_ready() => conditions.ready(READY, message),
            None if worst.has_failed() => conditions.retrying(TARGET_FAILED, message),
            None => conditions.progressing(worst.ready_reason(), message),
        };
        conditions.build()
    }
}

fn record_revision(status: &mut TargetStatus, revision: &Revision, now: Timestamp) {
    // A status of 0.1.0 has a digest, and no history.
    if revision.is_reported_in(status) && !status.history.is_empty() {
        return;
    }
    let applied = AppliedRevision {
        digest: revision.digest.to_string(),
        values: revision.values.clone(),
        // The API server keeps whole seconds.
        applied_at: Time(Timestamp::from_second(now.as_second()).unwrap_or(now)),
    };
    status.digest = Some(applied.digest.clone());
    status.history.insert(0, applied);
    status.history.truncate(REVISIONS_KEPT);
}

/// Whether something is wrong with the resource as a whole. Its targets may then be healthy, but
/// they do not have what it asks for.
pub fn has_failed_as_a_whole(status: &SyncStatus) -> bool {
    conditions::find(&status.conditions, READY).is_some_and(|ready| {
        !matches!(
            ready.reason.as_str(),
            READY | IN_PROGRESS | WAITING_FOR_READY | TARGET_FAILED
        )
    })
}

/// What a status says of one target.
pub fn target_status<'a>(status: &'a SyncStatus, target: &ClusterRef) -> Option<&'a TargetStatus> {
    status
        .targets
        .iter()
        .find(|status| status.reference == *target)
}

/// The status of a suspended resource, which keeps what was last known.
pub fn suspended(old: &SyncStatus, generation: Option<i64>, now: Timestamp) -> SyncStatus {
    let suspended = Conditions::after(&old.conditions, generation, now)
        .with(SUSPENDED, true, SUSPENDED, "nothing is applied")
        .build();
    let mut status = old.clone();
    status.observed_generation = generation;
    status
        .conditions
        .retain(|condition| condition.type_ != SUSPENDED);
    status.conditions.extend(suspended);
    status
}

/// The event that marks a change of status: a rollout that has ended, or a new failure.
pub fn event(old: &SyncStatus, new: &SyncStatus) -> Option<Event> {
    let ready = conditions::find(&new.conditions, READY)?;
    let has_same_reason = conditions::find(&old.conditions, READY)
        .is_some_and(|before| before.reason == ready.reason);
    if has_same_reason && old.digest == new.digest {
        return None;
    }
    match ready.reason.as_str() {
        READY => {
            let digest = new.digest.as_deref()?;
            Some(Event::normal(
                "Synced",
                format!("{} with {digest}", ready.message),
            ))
        }
        IN_PROGRESS | WAITING_FOR_READY => None,
        _ => Some(Event::warning("SyncFailed", &ready.message)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn status_of(states: &[TargetState]) -> SyncStatus {
        let mut report = Report {
            digest: Some(Digest::of("package")),
            ..Report::default()
        };
        for (number, state) in states.iter().enumerate() {
            let target = ClusterRef {
                name: number.to_string(),
                ..Default::default()
            };
            report.targets.insert(target, state.clone().into());
        }
        report.status(&SyncStatus::default(), Some(1), Timestamp::UNIX_EPOCH)
    }

    fn reasons(states: &[TargetState]) -> Vec<String> {
        let conditions = status_of(states).aggregated.unwrap().conditions;
        conditions
            .iter()
            .map(|condition| format!("{} {}", condition.status, condition.reason))
            .collect()
    }

    #[test]
    fn the_aggregate_is_that_of_the_worst_target() {
        let why = String::new;
        assert_eq!(
            reasons(&[TargetState::Ready]),
            ["True Applied", "True Ready"]
        );
        assert_eq!(
            reasons(&[TargetState::Ready, TargetState::Waiting(why())]),
            ["True Applied", "False WaitingForReady"]
        );
        assert_eq!(
            reasons(&[TargetState::Partial(why()), TargetState::Waiting(why())]),
            ["False UpdateInProgress"; 2]
        );
        assert_eq!(
            reasons(&[TargetState::Ready, TargetState::Error(why())]),
            ["False Error", "False UpdateInProgress"]
        );
        assert_eq!(reasons(&[]), ["False UpdateInProgress"; 2]);
    }

    #[test]
    fn the_history_has_the_last_changes_of_package_or_values() {
        let mut status = TargetStatus::default();
        for (package, values) in [("a", ""), ("b", ""), ("b", "1"), ("b", "1"), ("a", "1")] {
            let revision = Revision {
                digest: Digest::of(package),
                values: Some(values.into()),
            };
            record_revision(&mut status, &revision, Timestamp::UNIX_EPOCH);
        }
        let values = status.history.iter().map(|past| past.values.as_deref());
        assert_eq!(values.collect::<Vec<_>>(), [Some("1"), Some("1"), Some("")]);
        assert_eq!(status.digest, Some(Digest::of("a").to_string()));
    }

    #[test]
    fn an_event_marks_the_end_of_a_rollout_or_a_failure_and_only_once() {
        let waiting = status_of(&[TargetState::Waiting(String::new())]);
        let ready = status_of(&[TargetState::Ready]);
        let failed = status_of(&[TargetState::Error(String::new())]);
        let reason = |old, new| event(old, new).map(|event| event.reason);
        assert_eq!(reason(&waiting, &ready), Some("Synced"));
        assert_eq!(reason(&ready, &failed), Some("SyncFailed"));
        assert_eq!(reason(&ready, &waiting), None);
        assert_eq!(reason(&failed, &failed), None);
    }
}
