//! The trial of a new revision on one target: it passes once the target has stayed healthy for its
//! wave's soak, and fails if the target is seen to be unhealthy after the deadline.
//!
//! Either verdict comes from a pass that has looked at the target, and never from the clock alone.

use std::time::Duration;

use jiff::Timestamp;
use kuik_core::{api::rollout::Attempt, duration::next_second};

use super::target_state::TargetState;

/// A soak has at least this many looks at the target, as far as these bounds on their spacing allow.
const LOOKS_PER_SOAK: u32 = 10;
const SHORTEST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Default, PartialEq)]
pub struct Terms {
    pub soak: Duration,
    pub rollback_after: Option<Duration>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Trial {
    /// When the revision had passed its dry run, and began to change the target.
    pub changed_at: Option<Timestamp>,
    pub healthy_since: Option<Timestamp>,
    /// What was wrong at the last look, if that came after the deadline.
    pub failure: Option<String>,
}

/// What one pass has seen.
pub struct Look {
    pub state: TargetState,
    /// Whether an object was unhealthy or refused. A target that cannot be reached shows neither.
    pub has_found_fault: bool,
    /// When the pass began.
    pub at: Timestamp,
}

impl Trial {
    /// Goes on from what a status has recorded.
    pub fn resumed(attempt: &Attempt) -> Self {
        Self {
            changed_at: attempt.changed_at.as_ref().map(|time| time.0),
            healthy_since: attempt.healthy_since.as_ref().map(|time| time.0),
            failure: None,
        }
    }

    pub fn note_change(&mut self, now: Timestamp) {
        self.changed_at.get_or_insert(next_second(now));
    }

    /// How the target stands after this look. It is Ready only if the trial has been passed.
    pub fn judge(&mut self, look: Look, terms: Terms, now: Timestamp) -> TargetState {
        let is_overdue = self.deadline(terms).is_some_and(|end| look.at >= end);
        let has_failed = look.has_found_fault && is_overdue;
        self.failure = has_failed.then(|| look.state.message().into());

        if !look.state.is_ready() {
            self.healthy_since = None;
            return look.state;
        }
        let since = *self.healthy_since.get_or_insert(next_second(now));
        let end = after(since, terms.soak);
        if terms.soak.is_zero() || look.at >= end {
            return TargetState::Ready;
        }
        TargetState::Soaking(format!("it is healthy, and must stay so until {end}"))
    }

    /// How soon the trial needs another look at all of the target's objects.
    pub fn next_look(&self, terms: Terms, now: Timestamp) -> Option<Duration> {
        let until = |time: Timestamp| Duration::try_from(now.duration_until(time)).ok();
        let Some(since) = self.healthy_since else {
            return until(self.deadline(terms)?);
        };
        let pause = (terms.soak / LOOKS_PER_SOAK).clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
        let remaining = until(after(since, terms.soak)).unwrap_or_default();
        Some(pause.min(remaining))
    }

    fn deadline(&self, terms: Terms) -> Option<Timestamp> {
        Some(after(self.changed_at?, terms.rollback_after?))
    }
}

fn after(time: Timestamp, duration: Duration) -> Timestamp {
    time.checked_add(duration).unwrap_or(Timestamp::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    const TERMS: Terms = Terms {
        soak: Duration::from_secs(60),
        rollback_after: Some(Duration::from_secs(100)),
    };

    fn at(second: i64) -> Timestamp {
        Timestamp::from_second(second).unwrap()
    }

    fn look(trial: &mut Trial, second: i64, state: TargetState) -> TargetState {
        let look = Look {
            has_found_fault: matches!(state, TargetState::Waiting(_)),
            state,
            at: at(second),
        };
        trial.judge(look, TERMS, at(second))
    }

    #[test]
    fn a_soak_starts_again_after_each_break() {
        for break_ in [TargetState::Waiting, TargetState::Error] {
            let mut trial = Trial::default();
            look(&mut trial, 0, TargetState::Ready);
            look(&mut trial, 30, break_(String::new()));
            look(&mut trial, 40, TargetState::Ready);
            assert!(!look(&mut trial, 100, TargetState::Ready).is_ready());
            assert_eq!(
                trial.next_look(TERMS, at(100)),
                Some(Duration::from_secs(1))
            );
            assert!(look(&mut trial, 101, TargetState::Ready).is_ready());
        }
    }

    #[test]
    fn only_a_fault_that_is_seen_after_the_deadline_fails_it() {
        let crashing = || TargetState::Waiting("it crashes".into());
        let mut trial = Trial::default();
        look(&mut trial, 1000, crashing());
        assert_eq!(trial.failure, None, "nothing has been changed yet");

        trial.note_change(at(0));
        look(&mut trial, 100, crashing());
        assert_eq!(trial.failure, None);
        look(&mut trial, 101, TargetState::Error("no answer".into()));
        assert_eq!(trial.failure, None);
        look(&mut trial, 102, crashing());
        assert_eq!(trial.failure.unwrap(), "it crashes");
    }
}
