//! How one target stands with the package that is being rolled out, and the conditions that say so.

use jiff::Timestamp;
use kuik_core::{
    api::sync::TargetStatus,
    conditions::{self, Condition, Conditions, READY},
};

/// The type of the condition, and its reason when it is true.
pub const APPLIED: &str = "Applied";
/// The reason of either condition while objects are not all applied.
pub const IN_PROGRESS: &str = "UpdateInProgress";
/// The reason of Ready while applied objects are not all healthy.
pub const WAITING_FOR_READY: &str = "WaitingForReady";

/// How a target stands, with a message that says why. The worst state sorts first.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum TargetState {
    /// It was not reached.
    Error(String),
    /// Some objects failed, or the pre-flight did.
    Partial(String),
    /// It has not been tried yet, or is being removed.
    Pending(String),
    /// Every object is applied, and some are not healthy.
    Waiting(String),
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
        } else {
            Some(Self::Waiting(ready.message.clone()))
        }
    }

    pub fn is_applied(&self) -> bool {
        matches!(self, Self::Waiting(_) | Self::Ready)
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
            | Self::Waiting(message) => message,
            Self::Ready => "every object is applied and healthy",
        }
    }

    /// The reason of the condition Applied.
    pub fn applied_reason(&self) -> &'static str {
        match self {
            Self::Error(_) => "Error",
            Self::Partial(_) | Self::Pending(_) => IN_PROGRESS,
            Self::Waiting(_) | Self::Ready => APPLIED,
        }
    }

    /// The reason of the condition Ready.
    pub fn ready_reason(&self) -> &'static str {
        match self {
            Self::Error(_) | Self::Partial(_) | Self::Pending(_) => IN_PROGRESS,
            Self::Waiting(_) => WAITING_FOR_READY,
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
