//! The request to have an image on nodes before any pod needs it, and how far that has come.

use std::num::NonZeroU16;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::is_default;

/// The condition of a CachedImage that is true once every chosen node has the image.
pub const PULLED_AHEAD: &str = "PulledAhead";
/// The key in `status.pullAhead` for a CachedImage's own `spec.pullAhead`.
pub const OWN_REQUEST: &str = "spec";

const DEFAULT_NODES_AT_ONCE: usize = 3;

/// Which nodes get an image before any pod needs it. This needs the cache's component `peers`.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct PullAhead {
    /// A label selector as kubectl takes it, such as `pool=gpu`. Without one, every Linux node.
    #[serde(default, skip_serializing_if = "is_default")]
    pub node_selector: String,
    /// How many nodes pull at once. The default is 3.
    pub max_concurrent_nodes: Option<NonZeroU16>,
}

impl PullAhead {
    /// How many nodes pull at once.
    pub fn nodes_at_once(&self) -> usize {
        self.max_concurrent_nodes
            .map_or(DEFAULT_NODES_AT_ONCE, |limit| limit.get().into())
    }

    /// The merge patch that replaces any other request with this one.
    pub fn as_patch(&self) -> serde_json::Value {
        serde_json::json!({
            "nodeSelector": self.node_selector,
            "maxConcurrentNodes": self.max_concurrent_nodes,
        })
    }
}

/// How far one request has come.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct PullAheadStatus {
    /// Done, Pulling or Failed.
    pub state: PullAheadState,
    /// How many nodes are chosen.
    pub nodes: u32,
    /// How many of them have the image.
    pub done: u32,
    /// What is under way, or what has failed.
    pub message: String,
}

/// Whether a request is met.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[expect(
    missing_docs,
    reason = "a variant's documentation would turn the schema's enum into a oneOf"
)]
pub enum PullAheadState {
    Done,
    #[default]
    Pulling,
    Failed,
}
