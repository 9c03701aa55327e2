//! How far a revision may go through the waves. Nothing here does I/O.

use std::collections::BTreeMap;

use kuik_core::api::rollout::{EMPTY_WAVE, WAITING_FOR_APPROVAL};

use super::settings::Wave;

/// How the targets of one wave stand with the revision.
#[derive(Clone, Copy, Default)]
pub struct WaveProgress {
    pub targets: usize,
    /// How many have been given it.
    pub begun: usize,
    /// How many of those are healthy with it. Some may still soak.
    pub healthy: usize,
    pub ready: usize,
}

/// What keeps a revision from going further.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Gate {
    /// This wave has a target that is not Ready. The waves above it wait.
    NotReady(i32),
    /// This wave has no target, so it has proved nothing. The waves above it wait.
    Empty(i32),
    /// This wave waits too.
    NotApproved(i32),
}

impl Gate {
    /// The lowest gate that is closed.
    pub fn find(
        waves: &BTreeMap<i32, Wave>,
        progress: &BTreeMap<i32, WaveProgress>,
        is_approved: impl Fn(i32) -> bool,
    ) -> Option<Self> {
        waves.iter().find_map(|(&number, wave)| {
            let progress = progress.get(&number).copied().unwrap_or_default();
            if progress.targets == 0 && !wave.is_optional {
                Some(Self::Empty(number))
            } else if wave.needs_approval
                && progress.begun < progress.targets
                && !is_approved(number)
            {
                Some(Self::NotApproved(number))
            } else if progress.ready < progress.targets {
                Some(Self::NotReady(number))
            } else {
                None
            }
        })
    }

    /// Why the targets of a wave wait, if they do.
    pub fn why_wait(self, wave: i32) -> Option<String> {
        match self {
            Self::NotReady(number) if wave > number => {
                Some(format!("waiting for wave {number} to be ready"))
            }
            Self::Empty(number) if wave > number => {
                Some(format!("waiting for wave {number} to have a target"))
            }
            Self::NotApproved(number) if wave >= number => {
                Some(format!("waiting for the approval of wave {number}"))
            }
            _ => None,
        }
    }

    /// What a person must do to open it, if it does not open by itself.
    pub fn hold(self, approve_command: &str) -> Option<Hold> {
        match self {
            Self::NotReady(_) => None,
            Self::Empty(number) => Some(Hold {
                reason: EMPTY_WAVE,
                message: format!(
                    "wave {number} has no target; mend its selector or its clusters' labels, or \
                     mark it as optional in spec.waves"
                ),
            }),
            Self::NotApproved(number) => Some(Hold {
                reason: WAITING_FOR_APPROVAL,
                message: format!("wave {number} waits for: {approve_command} --wave={number}"),
            }),
        }
    }
}

/// A rollout that stands still until a person acts, although nothing has failed.
pub struct Hold {
    pub reason: &'static str,
    pub message: String,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lowest_wave_that_has_not_proved_the_revision_holds_it() {
        let optional = Wave {
            is_optional: true,
            ..Wave::default()
        };
        let approved = Wave {
            needs_approval: true,
            ..Wave::default()
        };
        let waves = [(-1, optional), (0, Wave::default()), (1, approved)].into();
        let progress = |targets, begun, ready| WaveProgress {
            targets,
            begun,
            healthy: begun,
            ready,
        };
        let gate = |canary, fleet, is_approved| {
            Gate::find(&waves, &[(0, canary), (1, fleet)].into(), |_| is_approved)
        };
        let (done, waiting) = (progress(2, 2, 2), progress(2, 0, 0));

        assert_eq!(gate(progress(0, 0, 0), waiting, true), Some(Gate::Empty(0)));
        assert_eq!(
            gate(progress(2, 2, 1), waiting, true),
            Some(Gate::NotReady(0))
        );
        assert_eq!(gate(done, waiting, false), Some(Gate::NotApproved(1)));
        assert_eq!(gate(done, waiting, true), Some(Gate::NotReady(1)));
        assert_eq!(gate(done, done, false), None);
        assert!(Gate::NotApproved(1).why_wait(1).is_some());
        assert!(Gate::NotReady(1).why_wait(1).is_none());
    }
}
