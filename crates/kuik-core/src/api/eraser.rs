//! `eraser.sh`: the node eraser's resources.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::{
    Definition, also_served, column::Column, conditions_schema, definition_of, is_default,
};
use crate::conditions::{Condition, READY};

/// On jobs and their pods: `manual` for an ImageList, `collector` for the schedule.
pub const TYPE_LABEL: &str = "eraser.sh/type";
/// With the value `true`, marks a ConfigMap of exclusions.
pub const EXCLUSION_LABEL: &str = "eraser.sh/exclude.list";
/// On a node: a selector that every node filter includes.
pub const FILTER_LABEL: &str = "eraser.sh/cleanup.filter";
/// On a node: the path of its runtime's socket.
pub const SOCKET_ANNOTATION: &str = "eraser.sh/runtime-socket";

/// The values of an ImageJob's `status.phase`.
pub mod phase {
    /// Some nodes have no result yet.
    pub const RUNNING: &str = "Running";
    /// The success ratio was reached.
    pub const COMPLETED: &str = "Completed";
    /// It was not.
    pub const FAILED: &str = "Failed";
}

/// Both definitions, with v1 stored and v1alpha1 served too.
pub fn definitions() -> Vec<Definition> {
    vec![
        also_served(definition_of::<ImageList>(image_list_columns()), "v1alpha1"),
        also_served(definition_of::<ImageJob>(image_job_columns()), "v1alpha1"),
    ]
}

fn image_list_columns() -> Vec<Column> {
    vec![
        Column::condition("Status", READY, "reason"),
        Column::new("Succeeded", "integer", ".status.success"),
        Column::new("Failed", "integer", ".status.failed"),
        Column::new("Removed", "string", ".status.removed"),
        Column::age(),
        Column::condition("Message", READY, "message"),
        Column::new("Images", "string", ".spec.images").wide(),
    ]
}

fn image_job_columns() -> Vec<Column> {
    vec![
        Column::new("Phase", "string", ".status.phase"),
        Column::new("Desired", "integer", ".status.desired"),
        Column::new("Succeeded", "integer", ".status.succeeded"),
        Column::new("Failed", "integer", ".status.failed"),
        Column::new("Skipped", "integer", ".status.skipped"),
        Column::age(),
        Column::condition("Message", READY, "message"),
    ]
}

/// Images to remove from every node.
#[skip_serializing_none]
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "eraser.sh",
    version = "v1",
    kind = "ImageList",
    doc = "Images to remove from every node. Each change starts a job.",
    status = "ImageListStatus"
)]
#[serde(rename_all = "camelCase")]
pub struct ImageListSpec {
    /// Names, digests or image IDs, or `*` for every unused image.
    pub images: Vec<String>,
    /// Reports what would be removed, and removes nothing.
    #[serde(default, skip_serializing_if = "is_default")]
    pub dry_run: bool,
    /// Keeps so many of each repository's newest images. By default the configuration's value.
    pub keep_newest: Option<u32>,
    /// Keeps an image that a workload names, if neither its registry nor the image cache has it. By
    /// default the configuration's value.
    pub keep_last_copy: Option<bool>,
}

/// How the list's last job went.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct ImageListStatus {
    /// When it ended.
    pub timestamp: Option<Time>,
    /// How many nodes succeeded.
    pub success: i64,
    /// How many failed.
    pub failed: i64,
    /// How many the node filter left out.
    pub skipped: i64,
    /// What they did.
    #[serde(skip_serializing_if = "is_default")]
    pub report: Report,
    /// How many images they removed, or would remove, in words.
    #[serde(skip_serializing_if = "is_default")]
    pub removed: String,
    /// The last generation of the list that has been given a job.
    pub started_generation: Option<i64>,
    /// The generation of the list that the last job ran for.
    pub completed_generation: Option<i64>,
    /// The generation that the conditions describe.
    pub observed_generation: Option<i64>,
    /// Ready, Reconciling and Stalled.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(schema_with = "conditions_schema")]
    pub conditions: Vec<Condition>,
}

/// A job has no settings. Its pods come from the PodTemplate of the same name in the controller's
/// namespace.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "eraser.sh",
    version = "v1",
    kind = "ImageJob",
    doc = "One run on every node, with pods from the PodTemplate of the same name.",
    status = "ImageJobStatus",
    no_spec
)]
pub struct ImageJobSpec {}

/// How a job goes.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct ImageJobStatus {
    /// Running, Completed or Failed.
    pub phase: String,
    /// How many nodes there were at its start.
    pub desired: i64,
    /// How many have succeeded.
    pub succeeded: i64,
    /// How many have failed, or could not be worked on.
    pub failed: i64,
    /// How many the node filter left out.
    pub skipped: i64,
    /// When it started.
    pub start_time: Option<Time>,
    /// When the finished job is deleted.
    pub delete_after: Option<Time>,
    /// The nodes that wait for their turn. A long name ends in a hash.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub waiting: Vec<String>,
    /// The nodes that have a pod and no result yet.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub running: Vec<String>,
    /// What the other nodes did.
    #[serde(skip_serializing_if = "is_default")]
    pub report: Report,
    /// Ready, Reconciling and Stalled.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(schema_with = "conditions_schema")]
    pub conditions: Vec<Condition>,
}

/// What was done to images. In a dry run, "removed" means "would be removed".
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Tally {
    /// Whether nothing was really removed.
    #[serde(skip_serializing_if = "is_default")]
    pub dry_run: bool,
    /// How many images were removed.
    #[serde(skip_serializing_if = "is_default")]
    pub images_removed: i64,
    /// The sum of their sizes as the runtime gives them. Shared layers count once for each image.
    #[serde(skip_serializing_if = "is_default")]
    pub bytes_freed: i64,
    /// How many images the scanner rejected.
    #[serde(skip_serializing_if = "is_default")]
    pub images_vulnerable: i64,
    /// How many of the images asked for were kept, by reason.
    #[serde(skip_serializing_if = "is_default")]
    pub images_kept: BTreeMap<String, i64>,
}

/// The totals of a job, which are exact, and as many of its nodes as fit in 256 KiB.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Report {
    /// The totals.
    #[serde(flatten)]
    pub tally: Tally,
    /// How many nodes ended for each reason.
    #[serde(skip_serializing_if = "is_default")]
    pub reasons: BTreeMap<String, i64>,
    /// Up to 20 entries of the list that match no image on any node that has succeeded.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub unmatched: Vec<String>,
    /// The failed nodes first.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub nodes: Vec<NodeReport>,
    /// How many nodes are not listed.
    #[serde(skip_serializing_if = "is_default")]
    pub nodes_omitted: i64,
}

/// What happened on one node.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct NodeReport {
    /// The node.
    pub name: String,
    /// Succeeded, Filtered, or why it failed.
    pub reason: String,
    /// The cause of a failure.
    #[serde(skip_serializing_if = "is_default")]
    pub message: String,
    /// What its owner should know, although it is no failure.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<String>,
    /// Up to 20 entries of the list that match none of its images, until the job has added them up.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub unmatched: Vec<String>,
    /// Its totals.
    #[serde(flatten)]
    pub tally: Tally,
    /// As many of the removed images as fit, each with why.
    #[serde(skip_serializing_if = "is_default")]
    pub removed: BTreeMap<String, String>,
    /// As many of the kept images as fit, each with why.
    #[serde(skip_serializing_if = "is_default")]
    pub kept: BTreeMap<String, String>,
}
