//! `kuik.enix.io/v1alpha1`: the image cache's resources.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Definition, conditions_schema, definition_of, is_default};
use crate::conditions::Condition;

/// Holds a CachedImage until its content has left the store.
pub const CACHED_IMAGE_FINALIZER: &str = "cachedimage.kuik.enix.io/finalizer";
/// Holds a Repository until its CachedImages are gone.
pub const REPOSITORY_FINALIZER: &str = "repository.kuik.enix.io/finalizer";
/// The label that ties a CachedImage to its Repository.
pub const REPOSITORY_LABEL: &str = "kuik.enix.io/repository";
/// Set to `"true"` on a CachedImage to check upstream once more.
pub const FORCE_UPDATE_ANNOTATION: &str = "cachedimage.kuik.enix.io/forceUpdate";

/// Both definitions.
pub fn definitions() -> Vec<Definition> {
    vec![definition_of::<CachedImage>(), definition_of::<Repository>()]
}

/// The values of `status.phase`.
pub mod phase {
    /// Waiting for its turn, or asking upstream what the image is.
    pub const SYNCHRONIZING: &str = "Synchronizing";
    /// Layers are being downloaded.
    pub const PULLING: &str = "Pulling";
    /// Served with or without upstream.
    pub const READY: &str = "Ready";
    /// Not cached, and the last attempt failed.
    pub const ERR_IMAGE_PULL: &str = "ErrImagePull";
    /// Being deleted.
    pub const TERMINATING: &str = "Terminating";
}

/// One image that the cache keeps.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "kuik.enix.io",
    version = "v1alpha1",
    kind = "CachedImage",
    doc = "One image that the cache keeps pullable.",
    shortname = "ci",
    status = "CachedImageStatus",
    printcolumn(name = "Status", type_ = "string", json_path = ".status.phase"),
    printcolumn(name = "Cached", type_ = "boolean", json_path = ".status.isCached"),
    printcolumn(name = "Retain", type_ = "boolean", json_path = ".spec.retain"),
    printcolumn(name = "Expires at", type_ = "string", json_path = ".spec.expiresAt"),
    printcolumn(name = "Pods count", type_ = "integer", json_path = ".status.usedBy.count"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
#[serde(rename_all = "camelCase")]
pub struct CachedImageSpec {
    /// The image as a pod would name it, such as `nginx:1.27`.
    pub source_image: String,
    /// When this object is deleted. Set when the last pod stops using the image, and cleared when one uses it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub expires_at: Option<Time>,
    /// Keeps the image while no pod uses it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub retain: bool,
}

/// What the cache holds of an image, and who uses it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct CachedImageStatus {
    /// Synchronizing, Pulling, Ready, ErrImagePull or Terminating.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub phase: Option<String>,
    /// Whether the image can be pulled without its registry.
    #[serde(default)]
    pub is_cached: bool,
    /// The digest that the cache serves, as bare hex.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub digest: Option<String>,
    /// The digest that upstream last answered with, as bare hex.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub upstream_digest: Option<String>,
    /// Whether the last check found the cached copy equal to upstream's.
    #[serde(default)]
    pub up_to_date: bool,
    /// Whether upstream had the image at the last check.
    #[serde(default)]
    pub available_upstream: bool,
    /// When upstream was last checked.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_sync: Option<Time>,
    /// When upstream last had the image.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_seen_upstream: Option<Time>,
    /// When the cached copy was stored.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_successful_pull: Option<Time>,
    /// The pods that use the image, without those that are finished or terminating.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub used_by: Option<UsedBy>,
    /// The generation that this status describes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
    /// Ready, Reconciling and Stalled. UpToDate is false when a cached image could not be refreshed.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(schema_with = "conditions_schema")]
    pub conditions: Vec<Condition>,
}

/// The pods that use an image.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct UsedBy {
    /// How many there are.
    #[serde(default)]
    pub count: i64,
    /// The first 50 by namespace and name.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub pods: Vec<PodReference>,
}

/// A pod that uses an image.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct PodReference {
    /// `namespace/name`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub namespaced_name: String,
}

/// Settings for the cached images of one repository.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "kuik.enix.io",
    version = "v1alpha1",
    kind = "Repository",
    doc = "Owns the cached images of one repository, and says how they are refreshed.",
    shortname = "repo",
    status = "RepositoryStatus",
    printcolumn(name = "Status", type_ = "string", json_path = ".status.phase"),
    printcolumn(name = "Images", type_ = "integer", json_path = ".status.images"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
#[serde(rename_all = "camelCase")]
pub struct RepositorySpec {
    /// The repository, such as `docker.io/library/nginx`.
    pub name: String,
    /// Pull secrets to try after those of the pods, such as for an image that no pod uses.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub pull_secret_names: Vec<String>,
    /// The namespace of `pullSecretNames`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pull_secrets_namespace: Option<String>,
    /// How often tags are checked for new content, such as `1h`. Without it they are not.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub update_interval: Option<String>,
    /// Regular expressions, such as `:latest$`. If any is given, only images that match one are checked.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub update_filters: Vec<String>,
}

/// A summary of a repository's cached images.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct RepositoryStatus {
    /// Ready, or the reason of the Ready condition.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub phase: Option<String>,
    /// How many CachedImages it has.
    #[serde(default)]
    pub images: i64,
    /// When an image was last checked under `updateInterval`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_update: Option<Time>,
    /// The generation that this status describes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
    /// Ready, with the reason UpToDate, Pulling, ErrImagePull, Terminating or InvalidSpec.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(schema_with = "conditions_schema")]
    pub conditions: Vec<Condition>,
}
