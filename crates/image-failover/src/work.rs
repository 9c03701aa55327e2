//! The keys of the controller's queue.

use std::{fmt, time::Duration};

use controller_kit::watch::Key;

use crate::switch::workload::WorkloadKey;

/// Changes are gathered for this long before a status is written or a check is made.
pub const GATHER: Duration = Duration::from_millis(300);

#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Work {
    Pod(Key),
    Status(Key),
    Check(Key),
    SwitchBack(WorkloadKey),
}

impl fmt::Display for Work {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Pod(key) => write!(f, "Pod {key}"),
            Self::Status(key) | Self::Check(key) => write!(f, "source {key}"),
            Self::SwitchBack(WorkloadKey { kind, key }) => write!(f, "{} {key}", kind.name()),
        }
    }
}
