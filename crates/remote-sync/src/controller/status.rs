//! What a resource's status and events say of its rollout. Nothing here does I/O.

use std::collections::BTreeMap;

use controller_kit::events::Event;
use jiff::Timestamp;
use kuik_core::{
    Digest,
    api::{
        rollout::{EMPTY_WAVE, SOAKING, WAITING_FOR_APPROVAL, WAITING_FOR_READY},
        sync::{Aggregated, ClusterRef, SyncStatus, TargetStatus},
    },
    conditions::{self, Condition, Conditions, READY},
    failure::{Failure, Remedy},
    text::{shorten, some_of},
};

use super::{
    assignments::Assignment,
    history,
    target_state::{APPLIED, IN_PROGRESS, TargetState},
    waves::Hold,
};
use crate::package::NamedRevision;

const SUSPENDED: &str = "Suspended";
const TARGET_FAILED: &str = "TargetFailed";
/// With this limit, the status of 500 targets fits in one object.
pub const MAX_TARGET_MESSAGE_LEN: usize = 700;

/// How a rollout stands.
#[derive(Default)]
pub struct Report {
    /// The digest that is being rolled out, if it is known. Otherwise the status keeps its own.
    pub digest: Option<Digest>,
    /// The name of that revision.
    pub revision: Option<String>,
    pub targets: BTreeMap<ClusterRef, TargetReport>,
    /// What is wrong with the resource as a whole.
    pub failure: Option<Failure>,
    /// Says that the revision has failed, or has been rolled back.
    pub setback: Option<Failure>,
    pub hold: Option<Hold>,
    /// What is worth knowing of the package, and is no failure.
    pub note: Option<String>,
    /// The earlier revisions that targets need, and that are not in memory.
    pub to_restore: Vec<NamedRevision>,
}

pub struct TargetReport {
    pub state: TargetState,
    /// The order that this leader has given it. Otherwise the status keeps what it knows.
    pub assignment: Option<Assignment>,
}

impl From<TargetState> for TargetReport {
    fn from(state: TargetState) -> Self {
        Self {
            state,
            assignment: None,
        }
    }
}

impl TargetReport {
    fn message(&self) -> String {
        let progress = self
            .assignment
            .as_ref()
            .map(|assignment| &assignment.progress);
        match progress.map(|progress| &progress.left_alone[..]) {
            Some(left_alone @ [_, ..]) if self.state.is_ready() => format!(
                "it is ready, but marks in the cluster keep these from being applied: {}",
                some_of(left_alone, 3)
            ),
            _ => self.state.message().into(),
        }
    }
}

/// The whole rollout in a few words.
struct Summary {
    worst: TargetState,
    /// The reason of Ready, unless something has failed.
    reason: &'static str,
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
            let before = old.target(reference).cloned().unwrap_or_default();
            let message = target.message();
            let message = shorten(&message, MAX_TARGET_MESSAGE_LEN);
            let conditions = target
                .state
                .conditions(&before.conditions, generation, &message, now);
            let mut status = TargetStatus {
                reference: reference.clone(),
                conditions,
                ..before
            };
            if let Some(assignment) = &target.assignment {
                history::record(&mut status, assignment, now);
            }
            targets.push(status);
        }

        let digest = self
            .digest
            .clone()
            .or_else(|| old.digest.as_ref()?.parse().ok());
        SyncStatus {
            observed_generation: generation,
            revision: self.revision.clone().or_else(|| old.revision.clone()),
            failed: old.failed.clone(),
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
        let mut behind = Vec::new();
        for (reference, target) in &self.targets {
            if !target.state.is_ready() {
                behind.push((&target.state, reference));
            }
        }
        let mut worst = match behind.iter().min() {
            Some(&(worst, _)) => worst.clone(),
            None => TargetState::Ready,
        };
        // Those that only wait for their turn come last, so that they do not hide the cause.
        behind.sort_by_key(|&(state, target)| (state.is_held(), state, target));
        let cause = behind.first().map(|(state, _)| *state);
        let phrases = behind
            .iter()
            .map(|(state, target)| format!("[{}: {}]", target.label(), state.message()));
        let phrases = some_of(phrases, 3);

        let mut reason = worst.ready_reason();
        let mut sentences = Vec::new();
        if self.failure.is_some() || self.setback.is_some() {
            worst = TargetState::Error(String::new());
            let failures = self.failure.iter().chain(&self.setback);
            sentences.extend(failures.map(|failure| failure.message.clone()));
            if self.setback.is_some() {
                sentences.push(match cause {
                    Some(_) => phrases,
                    None => "every target is ready with its last good revision".into(),
                });
            }
        } else if let Some(hold) = &self.hold {
            worst = worst.min(TargetState::Held(String::new()));
            reason = hold.reason;
            sentences.push(hold.message.clone());
            sentences.extend(cause.filter(|cause| !cause.is_held()).map(|_| phrases));
        } else if self.targets.is_empty() {
            worst = TargetState::Pending(String::new());
            reason = IN_PROGRESS;
            sentences.push("there is no target".into());
        } else if let Some(cause) = cause {
            if cause.is_healthy() {
                reason = SOAKING;
            }
            sentences.push(phrases);
        } else {
            sentences.push(format!("all {} targets are ready", self.targets.len()));
            sentences.extend(self.note.clone());
        }
        Summary {
            worst,
            reason,
            message: sentences.join("; "),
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
        let Summary {
            worst,
            reason,
            message,
        } = summary;
        let conditions = Conditions::after(before, generation, now).with(
            APPLIED,
            worst.is_applied(),
            worst.applied_reason(),
            "",
        );
        let conditions = match self.failure.as_ref().or(self.setback.as_ref()) {
            Some(failure) => match failure.remedy {
                Remedy::Edit => conditions.stalled(failure.reason, message),
                Remedy::Retry | Remedy::Wait => conditions.retrying(failure.reason, message),
            },
            None if worst.is_ready() => conditions.ready(READY, message),
            None if worst.has_failed() => conditions.retrying(TARGET_FAILED, message),
            None if *reason == EMPTY_WAVE => conditions.retrying(reason, message),
            None => conditions.progressing(reason, message),
        };
        conditions.build()
    }
}

/// Whether something is wrong with the resource as a whole. Its targets may then be healthy, but
/// they do not have what it asks for.
pub fn has_failed_as_a_whole(status: &SyncStatus) -> bool {
    conditions::find(&status.conditions, READY).is_some_and(|ready| {
        !matches!(
            ready.reason.as_str(),
            READY
                | IN_PROGRESS
                | WAITING_FOR_READY
                | SOAKING
                | WAITING_FOR_APPROVAL
                | EMPTY_WAVE
                | TARGET_FAILED
        )
    })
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
    // Nothing looks at the targets now, so this time is no part of a soak.
    for target in &mut status.targets {
        if let Some(attempt) = &mut target.attempt {
            attempt.healthy_since = None;
        }
    }
    status
}

/// The event that marks a change of status: a rollout that has ended, or a new failure.
pub fn event(old: &SyncStatus, new: &SyncStatus) -> Option<Event> {
    let ready = conditions::find(&new.conditions, READY)?;
    let has_same_reason = conditions::find(&old.conditions, READY)
        .is_some_and(|before| before.reason == ready.reason);
    if has_same_reason && old.revision == new.revision {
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
        IN_PROGRESS | WAITING_FOR_READY | SOAKING => None,
        WAITING_FOR_APPROVAL => Some(Event::normal(WAITING_FOR_APPROVAL, &ready.message)),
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
    fn targets_that_wait_for_their_turn_do_not_hide_the_cause() {
        let mut states = vec![TargetState::Held("waiting".into()); 10];
        states.push(TargetState::Waiting("it crashes".into()));
        let status = status_of(&states);
        let ready = conditions::find(&status.conditions, READY).unwrap();
        assert!(ready.message.starts_with("[ 10: it crashes]"), "{ready:?}");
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
