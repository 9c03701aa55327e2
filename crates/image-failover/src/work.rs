//! The keys of the controller's queue.

use std::time::Duration;

use controller_kit::watch::Key;
use derive_more::Display;

use crate::usage::workload_key::WorkloadKey;

/// Changes are gathered for this long before a status is written or a check is made.
pub const GATHER: Duration = Duration::from_millis(300);

#[derive(Clone, PartialEq, Eq, Hash, Display)]
pub enum Work {
    #[display("Pod {_0}")]
    Pod(Key),
    #[display("source {_0}")]
    Status(Key),
    #[display("source {_0}")]
    Check(Key),
    SwitchBack(WorkloadKey),
}
