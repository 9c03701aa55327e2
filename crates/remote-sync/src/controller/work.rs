//! The keys of the work queue.

use std::time::Duration;

use controller_kit::watch::Key;
use derive_more::Display;
use kuik_core::api::sync::ClusterRef;

/// The results of several targets are gathered for this long, which bounds the rate of status
/// writes.
pub const GATHER_DELAY: Duration = Duration::from_millis(250);

/// One pass for the RemoteRootSyncSet of this key.
#[derive(Clone, PartialEq, Eq, Hash, Display)]
pub enum Work {
    /// Resolve its package and its targets.
    Source(Key),
    /// Give its targets their orders, and write its status.
    Plan(Key),
    /// Carry out the order of one target.
    #[display("{_0} to {}", _1.label())]
    Target(Key, ClusterRef),
}
