//! The image failover's resources: Saffire's `AlternateImageSource`, and our own kind for the whole
//! cluster.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::{
    Definition, NamedReference, column::Column, conditions_schema, definition_of, is_default,
};
use crate::{
    Digest, ImageRef,
    conditions::{Condition, READY},
};

/// The most that `status.uncovered` lists. A list of this length may have been cut.
pub const MAX_UNCOVERED: usize = 50;
/// The condition that says whether every listed image that pods run has a working alternate.
pub const COVERED: &str = "Covered";
/// The condition that says that a failing pod has no alternate to move to.
pub const BLOCKED: &str = "Blocked";
/// The condition that says whether every image in use has been copied, under `spec.fill`.
pub const FILLED: &str = "Filled";
/// The reason of [`FILLED`] while copies are under way, and none has failed.
pub const COPYING: &str = "Copying";
/// The condition that says that copies which are due cannot be deleted.
pub const CLEAN_UP_FAILED: &str = "CleanUpFailed";

/// On a pod or a workload that was switched: what happened to each container, as JSON.
pub const SWITCHES_ANNOTATION: &str = "failover.kuik.dev/switches";
/// On a workload whose template was switched.
pub const SWITCHED_LABEL: &str = "failover.kuik.dev/switched";

/// Both definitions.
pub fn definitions() -> Vec<Definition> {
    vec![
        definition_of::<AlternateImageSource>(columns()),
        definition_of::<ClusterAlternateImageSource>(columns()),
    ]
}

fn columns() -> Vec<Column> {
    vec![
        Column::new(
            "Repository",
            "string",
            ".spec.imageSourceReplacements[0].equivalentRepositories[0]",
        ),
        Column::condition("Ready", READY, "status"),
        Column::condition("Reason", READY, "reason"),
        Column::condition("Covered", COVERED, "status"),
        Column::condition("Filled", FILLED, "status").wide(),
        Column::age(),
        Column::condition("Coverage", COVERED, "message"),
        Column::condition("Blocked", BLOCKED, "message").wide(),
    ]
}

/// Repositories that hold the same images, and how pods move between them.
#[skip_serializing_none]
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "saffire.fairwinds.com",
    version = "v1alpha1",
    kind = "AlternateImageSource",
    doc = "Moves pods of its namespace that cannot pull to an equivalent repository.",
    namespaced,
    status = "SourceStatus"
)]
#[serde(rename_all = "camelCase")]
pub struct SourceSpec {
    /// The lists of equivalent repositories.
    pub image_source_replacements: Vec<Replacement>,
    /// Pod changes the failing pod alone. Workload changes its owner's template too.
    #[serde(default, skip_serializing_if = "is_default")]
    pub strategy: Strategy,
    /// Accepts an alternate whose content is not what the pod's siblings run.
    #[serde(default, skip_serializing_if = "is_default")]
    pub allow_different_content: bool,
    /// Switches without asking the alternate, for nodes that hold credentials which the controller
    /// does not.
    #[serde(default, skip_serializing_if = "is_default")]
    pub skip_probe: bool,
    /// Under Workload, restores the original image once it has been available for so long, such as
    /// `30m`.
    pub switch_back_after: Option<String>,
    /// How often the images in use are checked for a working alternate. By default `1h`; `0` is
    /// never.
    pub check_interval: Option<String>,
    /// Has the images in use copied to some of the listed repositories.
    pub fill: Option<Fill>,
}

/// Where images are copied to.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Fill {
    /// The entries of the lists that are written to. Nothing else ever is.
    pub repositories: Vec<String>,
    /// A pull secret that may push there. It is in the source's namespace, or for a
    /// ClusterAlternateImageSource in the controller's. Without one, that kind pushes to a cloud's registry with the
    /// identity of `--cloud-logins`.
    pub secret_ref: Option<NamedReference>,
    /// How often each image is asked whether its tag has moved. By default `1h`.
    pub interval: Option<String>,
    /// Deletes a copy that this source has made, once nothing has used it for so long, such as
    /// `720h`. By default none is deleted.
    pub delete_unused_after: Option<String>,
    /// Copies the images that need a login too. Whoever can read the mirror can then read those.
    #[serde(default, skip_serializing_if = "is_default")]
    pub include_private: bool,
    /// Copies only these platforms of an index, such as `linux/amd64`. The copy then has another digest,
    /// and so lacks the index's signature. An image that is pinned by digest is still copied whole.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 64))]
    pub platforms: Vec<String>,
}

/// The same settings, for every namespace.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "failover.kuik.dev",
    version = "v1alpha1",
    kind = "ClusterAlternateImageSource",
    doc = "Moves pods that cannot pull to an equivalent repository, unless a source in their namespace lists it.",
    status = "SourceStatus"
)]
pub struct ClusterSourceSpec {
    /// As for one namespace.
    #[serde(flatten)]
    pub source: SourceSpec,
}

/// One list.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Replacement {
    /// Two or more repositories in order of preference, or as many prefixes such as
    /// `docker.io/library/*`.
    pub equivalent_repositories: Vec<String>,
}

/// What is changed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[expect(
    missing_docs,
    reason = "a variant's documentation would turn the schema's enum into a oneOf"
)]
pub enum Strategy {
    #[default]
    Pod,
    Workload,
}

/// What a source has done, and what it could not do.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct SourceStatus {
    /// The generation that this status describes.
    pub observed_generation: Option<i64>,
    /// The newest 100 switches of the last 30 minutes.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub switches: Vec<Switch>,
    /// Up to 50 images in use that had no working alternate at the last check.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub uncovered: Vec<Uncovered>,
    /// For up to 100 running indexes that an alternate has only a part of: the manifest of each
    /// platform.
    #[serde(default, skip_serializing_if = "is_default")]
    pub indexes: BTreeMap<String, BTreeMap<String, String>>,
    /// For up to 1,000 tags in use: the digest that each was last known to stand for.
    #[serde(default, skip_serializing_if = "is_default")]
    pub originals: BTreeMap<String, String>,
    /// Up to 1,000 tags that this source has written or taken up, by their full names. It changes no
    /// other.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(extend("x-kubernetes-map-type" = "atomic"))]
    pub copies: BTreeMap<String, ImageCopy>,
    /// Up to 50 copies that could not be made.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub unfilled: Vec<Unfilled>,
    /// Up to 50 copies that are not made because the image is private, or that lack a manifest
    /// because the original does.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub left_out: Vec<Unfilled>,
    /// Ready and Stalled tell of the spec, Covered of the last check, Blocked of pods that cannot
    /// be moved, and Filled and CleanUpFailed of the copies.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(schema_with = "conditions_schema")]
    pub conditions: Vec<Condition>,
}

impl SourceStatus {
    /// What a tag in use was last known to stand for.
    pub fn original_of(&self, image: &ImageRef) -> Option<Digest> {
        self.originals.get(&image.to_string())?.parse().ok()
    }
}

/// What a source has written under one name.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ImageCopy {
    /// The repository that it is a copy from.
    pub from: String,
    /// What was written.
    pub digest: Option<String>,
    /// What is being written.
    pub pending: Option<String>,
    /// What pods may still run under the tag, and a new pod would get this copy in place of.
    #[serde(default, skip_serializing_if = "is_default")]
    pub stands_for: BTreeSet<String>,
    /// Whether it has only the platforms that the image cache had.
    #[serde(default, skip_serializing_if = "is_default")]
    pub partial: bool,
    /// The index that it was made from, if it has only some of its platforms.
    pub cut_from: Option<String>,
    /// For a signature or an attestation: the digest of its image.
    pub attached_to: Option<String>,
    /// Since when nothing in the cluster has used it.
    pub unused_since: Option<Time>,
}

impl ImageCopy {
    /// The digests of the image that it is a copy of, or a signature of.
    pub fn content_digests(&self) -> impl Iterator<Item = Digest> {
        let noted = [
            &self.digest,
            &self.pending,
            &self.cut_from,
            &self.attached_to,
        ];
        // Earlier releases noted what a partial copy was made from only in `standsFor`.
        let is_unnoted = self.partial && self.cut_from.is_none();
        let stands_for = self.stands_for.iter().filter(move |_| is_unnoted);
        let digests = noted.into_iter().flatten().chain(stands_for);
        digests.filter_map(|digest| digest.parse().ok())
    }

    /// Whether this copy has `digest`, and may stand in for the other content `running`.
    pub fn can_stand_in(&self, digest: &Digest, running: &Digest) -> bool {
        self.digest.as_deref() == Some(digest.as_str())
            && self.stands_for.contains(running.as_str())
    }
}

/// A copy that is missing or incomplete.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Unfilled {
    /// The name that the copy is to have.
    pub image: String,
    /// Why that is so.
    pub message: String,
}

/// A switch that happened.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Switch {
    /// When.
    pub time: Time,
    /// The image before.
    pub old_image: String,
    /// The image after.
    pub new_image: String,
    /// Whose image it is.
    pub target: Target,
}

/// A container of a pod's top owner.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Target {
    /// The owner's name, or the pod's if it has none.
    pub name: String,
    /// Its namespace.
    #[serde(default, skip_serializing_if = "is_default")]
    pub namespace: String,
    /// The container's name.
    #[serde(default, skip_serializing_if = "is_default")]
    pub container: String,
    /// The owner's UID.
    #[serde(default, skip_serializing_if = "is_default")]
    pub uid: String,
    /// The owner's kind.
    #[serde(rename = "type")]
    pub kind: GroupKind,
}

/// A kind of object.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct GroupKind {
    /// Such as `apps`. Saffire wrote `apps/v1`.
    pub group: String,
    /// Such as `Deployment`.
    pub kind: String,
}

/// An image that could not be moved if its registry went down.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
pub struct Uncovered {
    /// The image.
    pub image: String,
    /// Where it is used.
    pub namespace: String,
    /// What each alternate answered.
    pub message: String,
}
