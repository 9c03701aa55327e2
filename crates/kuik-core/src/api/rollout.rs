//! The parts of a RemoteRootSyncSet that gate a revision, judge it, and take it back.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::ResourceExt;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::{
    is_default,
    sync::{AppliedRevision, ClusterRef, RemoteRootSyncSet, TargetStatus},
};

/// Lists, with commas, the revisions that a person has rolled back.
pub const REJECTED_ANNOTATION: &str = "sync.kuik.dev/rejected";
/// Holds the `failedAt` of a failed revision that is to be tried again.
pub const RETRY_ANNOTATION: &str = "sync.kuik.dev/retry";

/// The reason of Ready while applied objects are not all healthy.
pub const WAITING_FOR_READY: &str = "WaitingForReady";
/// The reason of Ready while healthy targets are yet to show that they stay so.
pub const SOAKING: &str = "Soaking";
/// The reason of Ready while the next wave needs a person's approval.
pub const WAITING_FOR_APPROVAL: &str = "WaitingForApproval";
/// The reason of Ready while a wave that is not optional has no target.
pub const EMPTY_WAVE: &str = "EmptyWave";

/// The annotation that holds the revision which a person has approved for a wave.
pub fn approval_annotation(wave: i32) -> String {
    format!("sync.kuik.dev/approved-wave-{wave}")
}

/// What a wave must show before the next one starts.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct WaveSettings {
    /// The wave's number, as in `clusterRefs`.
    pub wave: i32,
    /// Lets the rollout go on while this wave has no target.
    #[serde(default, skip_serializing_if = "is_default")]
    pub optional: bool,
    /// How long each target must stay healthy with a new revision before it counts as Ready.
    pub soak: Option<String>,
    /// Holds each new revision back from this wave until a person has approved it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub approval: bool,
    /// How many of its targets may be on their way to a new revision at once. By default all.
    #[schemars(range(min = 1))]
    pub max_concurrent: Option<i32>,
}

/// When the objects of one kind are healthy, in CEL. The fields are those of Flux's Kustomization.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct HealthCheck {
    /// The objects' group and version. Only the group is compared.
    pub api_version: String,
    /// Their kind. Without one, this is for every kind of the group that has no check of its own.
    pub kind: Option<String>,
    /// True while the object is on its way. This is asked first.
    pub in_progress: Option<String>,
    /// True if the object has failed. This is asked second.
    pub failed: Option<String>,
    /// True once the object is healthy.
    pub current: String,
}

/// A revision that a target has been given, and has not been Ready with yet.
#[skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Attempt {
    /// The revision's name.
    pub revision: String,
    /// The package's digest.
    pub digest: String,
    /// A hash of the target's namespace and values, if it has any.
    pub values: Option<String>,
    /// When it began to change the target. `rollbackAfter` counts from here.
    pub changed_at: Option<Time>,
    /// Since when the target has been healthy without a break. `soak` counts from here.
    pub healthy_since: Option<Time>,
}

/// A revision that was not healthy on a target within `rollbackAfter`.
#[skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct FailedRevision {
    /// The revision's name.
    pub revision: String,
    /// What it had from ImagePolicies.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub images: Vec<String>,
    /// Where it failed.
    pub target: ClusterRef,
    /// A hash of that target's namespace and values, if it had any.
    pub values: Option<String>,
    /// What was wrong there.
    pub message: String,
    /// When it was given up.
    pub failed_at: Time,
}

impl FailedRevision {
    /// The value of [`RETRY_ANNOTATION`] that has it tried again.
    pub fn retry_token(&self) -> String {
        self.failed_at.0.to_string()
    }
}

impl TargetStatus {
    /// The name of the revision that the target was last given.
    pub fn last_given(&self) -> Option<&str> {
        match &self.attempt {
            Some(attempt) => Some(&attempt.revision),
            None => self.history.first()?.revision.as_deref(),
        }
    }

    /// The last revision that the target has been Ready with, and that is not among `rejected`.
    pub fn last_good(&self, rejected: &[&str]) -> Option<&AppliedRevision> {
        self.history.iter().find(|entry| {
            let name = entry.revision.as_deref();
            entry.good && name.is_some_and(|name| !rejected.contains(&name))
        })
    }
}

impl RemoteRootSyncSet {
    /// The revisions that a person has rolled back, the latest first.
    pub fn rejected_revisions(&self) -> Vec<&str> {
        let list = self.annotations().get(REJECTED_ANNOTATION);
        let names = list.into_iter().flat_map(|list| list.split(','));
        names
            .map(str::trim)
            .filter(|name| !name.is_empty())
            .collect()
    }

    /// How a revision has failed, if the status says that it has.
    pub fn failure_of(&self, revision: &str) -> Option<&FailedRevision> {
        let failed = &self.status.as_ref()?.failed;
        failed.iter().find(|failed| failed.revision == revision)
    }

    /// Whether a person has approved a revision for a wave.
    pub fn is_approved(&self, wave: i32, revision: &str) -> bool {
        let approved = self.annotations().get(&approval_annotation(wave));
        approved.is_some_and(|approved| approved.trim() == revision)
    }
}
