//! How one target stands with the package that is being rolled out, and the conditions that say so.

use jiff::Timestamp;
use kuik_core::{
    api::{
        rollout::{SOAKING, WAITING_FOR_READY},
        sync::TargetStatus,
    },
    conditions::{self, Condition, Conditions, READY},
};

/// The type of the condition, and its reason when it is true.
pub const APPLIED: &str = "Applied";
/// The reason of either condition while objects are not all applied.
pub const IN_PROGRESS: &str = "UpdateInProgress";

/// How a target stands, with a message that says why. The worst state sorts first.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum TargetState {
    /// It was not reached.
    Error(String),
    /// Some objects failed, or the pre-flight did.
    Partial(String),
    /// It is on its way, or is being removed.
    Pending(String),
    /// It must wait for its turn.
    Held(String),
    /// Every object is applied, and some are not healthy.
    Waiting(String),
    /// Every object is healthy, and is yet to stay so for long enough.
    Soaking(String),
    Ready,
}

impl TargetState {
    /// What an earlier leader reported of a target, if that has the whole package.
    pub fn reported(status: &TargetStatus) -> Option<Self> {
        if !conditions::is_true(&status.conditions, APPLIED) {
            return None;
        }
        let ready = conditions::find(&status.conditions, READY)?;
        if ready.status == "True" {
            Some(Self::Ready)
        } else if ready.reason == SOAKING {
            Some(Self::Soaking(ready.message.clone()))
        } else {
            Some(Self::Waiting(ready.message.clone()))
        }
    }

    pub fn is_applied(&self) -> bool {
        matches!(self, Self::Waiting(_)) || self.is_healthy()
    }

    pub fn is_healthy(&self) -> bool {
        matches!(self, Self::Soaking(_) | Self::Ready)
    }

    pub fn is_held(&self) -> bool {
        matches!(self, Self::Held(_))
    }

    pub fn is_ready(&self) -> bool {
        *self == Self::Ready
    }

    pub fn has_failed(&self) -> bool {
        matches!(self, Self::Error(_) | Self::Partial(_))
    }

    pub fn message(&self) -> &str {
        match self {
            Self::Error(message)
            | Self::Partial(message)
            | Self::Pending(message)
            | Self::Held(message)
            | Self::Waiting(message)
            | Self::Soaking(message) => message,
            Self::Ready => "every object is applied and healthy",
        }
    }

    /// The reason of the condition Applied.
    pub fn applied_reason(&self) -> &'static str {
        match self {
            Self::Error(_) => "Error",
            Self::Partial(_) | Self::Pending(_) | Self::Held(_) => IN_PROGRESS,
            Self::Waiting(_) | Self::Soaking(_) | Self::Ready => APPLIED,
        }
    }

    /// The reason of the condition Ready.
    pub fn ready_reason(&self) -> &'static str {
        match self {
            Self::Error(_) | Self::Partial(_) | Self::Pending(_) | Self::Held(_) => IN_PROGRESS,
            Self::Waiting(_) => WAITING_FOR_READY,
            Self::Soaking(_) => SOAKING,
            Self::Ready => READY,
        }
    }

    /// The conditions Applied and Ready, as they follow `before`.
    pub fn conditions(
        &self,
        before: &[Condition],
        generation: Option<i64>,
        message: &str,
        now: Timestamp,
    ) -> Vec<Condition> {
        let applied_message = if self.is_applied() { "" } else { message };
        Conditions::after(before, generation, now)
            .with(
                APPLIED,
                self.is_applied(),
                self.applied_reason(),
                applied_message,
            )
            .with(READY, self.is_ready(), self.ready_reason(), message)
            .build()
    }
}
