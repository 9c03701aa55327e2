//! `config.porch.kpt.dev/v1alpha1`: the remote sync's resource.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::{
    Definition, NamedReference,
    column::Column,
    conditions_schema, definition_of,
    flux::Provider,
    is_default,
    rollout::{Attempt, FailedRevision, HealthCheck, WaveSettings},
    root_field,
};
use crate::conditions::{Condition, READY};

/// Holds a resource until its deletion policy has run on every target.
pub const FINALIZER: &str = "config.porch.kpt.dev/finalizer";
/// What early versions of kpt's controller wrote in its place.
pub const OLD_FINALIZER: &str = "config.cloud.google.com/finalizer";
/// On every applied object: the `namespace/name` of the resource that applied it.
pub const OWNER_ANNOTATION: &str = "sync.kuik.dev/owner";

/// The definition, in which even the spec is optional.
pub fn definition() -> Definition {
    let mut definition = definition_of::<RemoteRootSyncSet>(columns());
    if let Some(spec) = root_field(&mut definition, "spec") {
        spec.default = serde_json::from_str("{}").ok();
    }
    definition
}

fn columns() -> Vec<Column> {
    vec![
        Column::new("AppliedCount", "integer", ".status.aggregated.applied"),
        Column::new("ReadyCount", "integer", ".status.aggregated.ready"),
        Column::new("Total", "integer", ".status.aggregated.total"),
        Column::new(
            "Applied",
            "string",
            ".status.aggregated.conditions[?(@.type==\"Applied\")].reason",
        ),
        Column::condition("Ready", READY, "reason"),
        Column::new("Revision", "string", ".status.revision"),
        Column::age(),
        Column::condition("Status", READY, "message"),
    ]
}

/// A package, and the clusters that get it.
#[skip_serializing_none]
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "config.porch.kpt.dev",
    version = "v1alpha1",
    kind = "RemoteRootSyncSet",
    doc = "Applies one OCI package to many clusters.",
    namespaced,
    status = "SyncStatus"
)]
#[serde(default, rename_all = "camelCase")]
pub struct SyncSpec {
    /// The targets.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub cluster_refs: Vec<Clusters>,
    /// The package.
    #[serde(skip_serializing_if = "is_default")]
    pub template: Template,
    /// How often the tag and the selectors are looked at, and drift is corrected. By default `1m`.
    pub interval: Option<String>,
    /// How long one pass over one target may take. By default `5m`.
    pub timeout: Option<String>,
    /// Deletes the objects that have left the package.
    #[serde(skip_serializing_if = "is_default")]
    pub prune: bool,
    /// Accepts a package with no objects. With `prune`, that deletes everything.
    #[serde(skip_serializing_if = "is_default")]
    pub allow_empty: bool,
    /// What happens to a target's objects when it is dropped, or this resource is deleted: Orphan
    /// or Delete.
    #[serde(skip_serializing_if = "is_default")]
    pub deletion_policy: DeletionPolicy,
    /// Applies a new package only once its images are found, and are cached on each target that
    /// runs the image cache.
    #[serde(skip_serializing_if = "is_default")]
    pub preflight: bool,
    /// Turns the pre-flight on, and has it also wait until these nodes of each target have the
    /// package's images.
    pub pull_ahead: Option<super::pull_ahead::PullAhead>,
    /// Pull secrets in the resource's namespace that the pre-flight asks registries with, beside
    /// the package's own.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub image_pull_secrets: Vec<NamedReference>,
    /// Stops applying.
    #[serde(skip_serializing_if = "is_default")]
    pub suspend: bool,
    /// Deletes an object and makes it anew when a change of it is refused, as that of a Job is.
    /// This never covers a Namespace, a CRD or a volume.
    #[serde(skip_serializing_if = "is_default")]
    pub force: bool,
    /// The namespace that every object goes to, in place of its own.
    pub target_namespace: Option<String>,
    /// What `${name}` stands for in the package's text. These win over `valuesFrom`.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub values: Vec<NamedValue>,
    /// ConfigMaps and Secrets in the resource's namespace, whose keys are values. A later one wins.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub values_from: Vec<ValuesSource>,
    /// Fields that are set when their object is created, and then left to the cluster.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub ignore_drift: Vec<IgnoredFields>,
    /// Resources that must be Ready on a target before that gets a new revision of this one.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub depends_on: Vec<Dependency>,
    /// What each wave of `clusterRefs` must show before the next one starts.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub waves: Vec<WaveSettings>,
    /// A target that is not healthy this long after a new revision began to change it goes back to
    /// its last good revision, and no other target gets the new one.
    pub rollback_after: Option<String>,
    /// When custom resources are healthy.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub health_check_exprs: Vec<HealthCheck>,
}

/// One value. It has exactly one of `value`, `targetLabel` and `imagePolicy`.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct NamedValue {
    /// Letters, digits and underscores.
    pub name: String,
    /// The text itself.
    pub value: Option<String>,
    /// The key of a label on the object that stands for the target.
    pub target_label: Option<String>,
    /// The current choice of an ImagePolicy.
    pub image_policy: Option<PolicyChoice>,
}

/// The current choice of an ImagePolicy in the resource's namespace.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct PolicyChoice {
    /// The policy's name.
    pub name: String,
    /// The whole `image`, which is the default, or its `name`, `tag` or `digest`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub part: ImagePart,
}

/// A part of an image's reference.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[expect(
    missing_docs,
    reason = "a variant's documentation would turn the schema's enum into a oneOf"
)]
pub enum ImagePart {
    #[default]
    Image,
    Name,
    Tag,
    Digest,
}

/// An object whose keys are values.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ValuesSource {
    /// ConfigMap or Secret.
    pub kind: ValuesKind,
    /// Its name.
    pub name: String,
    /// Whether it may be absent.
    #[serde(default, skip_serializing_if = "is_default")]
    pub optional: bool,
}

/// The kinds that hold values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[expect(
    missing_docs,
    reason = "a variant's documentation would turn the schema's enum into a oneOf"
)]
pub enum ValuesKind {
    ConfigMap,
    Secret,
}

/// Fields of the objects that match. What is left out matches every object.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct IgnoredFields {
    /// The objects' kind.
    pub kind: Option<String>,
    /// Their namespace on the target.
    pub namespace: Option<String>,
    /// Their name.
    pub name: Option<String>,
    /// JSON pointers, such as `/spec/replicas`.
    #[schemars(inner(pattern(r"^/.")))]
    pub paths: Vec<String>,
}

/// Another RemoteRootSyncSet.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Dependency {
    /// Its name.
    pub name: String,
    /// By default the resource's.
    pub namespace: Option<String>,
}

/// One cluster by name, or several by label.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Clusters {
    /// The object that holds the credentials.
    #[serde(flatten)]
    pub reference: ClusterRef,
    /// In place of a name: a label selector such as `env=prod`, over objects of the kind in the
    /// namespace.
    pub selector: Option<String>,
    /// A new package reaches a wave only once every lower one is Ready with it.
    #[serde(skip_serializing_if = "is_default")]
    pub wave: i32,
}

/// The object that holds a cluster's credentials.
#[derive(
    Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(default, rename_all = "camelCase")]
pub struct ClusterRef {
    /// It follows from the kind.
    #[serde(skip_serializing_if = "is_default")]
    pub api_version: String,
    /// Secret, Cluster, ContainerCluster or ServiceAccount.
    #[serde(skip_serializing_if = "is_default")]
    pub kind: String,
    /// By default the resource's.
    #[serde(skip_serializing_if = "is_default")]
    pub namespace: String,
    /// Its name.
    #[serde(skip_serializing_if = "is_default")]
    pub name: String,
}

impl ClusterRef {
    /// How messages name a target.
    pub fn label(&self) -> String {
        format!("{} {}", self.kind, self.name)
    }
}

/// Where the package is.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Template {
    /// `oci`, or nothing.
    #[serde(skip_serializing_if = "is_default")]
    pub source_format: String,
    /// The image or artifact.
    #[serde(skip_serializing_if = "is_default")]
    pub oci: Oci,
    /// A package in a Porch server, which is not offered.
    pub package_ref: Option<PackageRef>,
}

/// A package in a registry.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Oci {
    /// With a tag or a digest, such as `registry.example/packages/web:v1`.
    #[serde(skip_serializing_if = "is_default")]
    pub repository: String,
    /// A pull secret in the resource's namespace.
    pub secret_ref: Option<NamedReference>,
    /// `aws`, `azure` or `gcp` pulls with the controller's own identity there, unless there is a
    /// `secretRef`.
    #[serde(skip_serializing_if = "is_default")]
    pub provider: Provider,
    /// Applies only a package that is signed.
    pub verify: Option<Verify>,
}

/// Whose signature a package or an image needs. The fields are those of Flux's OCIRepository.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Verify {
    /// `cosign`, or nothing.
    #[serde(skip_serializing_if = "is_default")]
    pub provider: String,
    /// A Secret in the resource's namespace. Any of its keys that end in `.pub` may have signed.
    pub secret_ref: Option<NamedReference>,
    /// The identities of keyless signing, which is not offered.
    #[serde(rename = "matchOIDCIdentity", skip_serializing_if = "Vec::is_empty")]
    pub match_oidc_identity: Vec<OidcIdentity>,
}

/// An identity of keyless signing.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct OidcIdentity {
    /// A pattern for its issuer.
    pub issuer: String,
    /// A pattern for its subject.
    pub subject: String,
}

/// A package in a Porch server.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct PackageRef {
    /// Its name.
    pub name: Option<String>,
}

/// What happens to objects that are no longer synced.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[expect(
    missing_docs,
    reason = "a variant's documentation would turn the schema's enum into a oneOf"
)]
pub enum DeletionPolicy {
    #[default]
    Orphan,
    Delete,
}

/// How the rollout stands.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct SyncStatus {
    /// The generation that this status describes.
    pub observed_generation: Option<i64>,
    /// The digest that is being rolled out.
    pub digest: Option<String>,
    /// The name of the revision that is being rolled out: the start of that digest, and a hash of
    /// the values if there are any.
    pub revision: Option<String>,
    /// The last revisions that have failed, the latest first. They are not tried again.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub failed: Vec<FailedRevision>,
    /// Each target.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub targets: Vec<TargetStatus>,
    /// All targets together.
    pub aggregated: Option<Aggregated>,
    /// Applied, Ready, Reconciling and Stalled.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(schema_with = "conditions_schema")]
    pub conditions: Vec<Condition>,
}

impl SyncStatus {
    /// What it says of one target.
    pub fn target(&self, target: &ClusterRef) -> Option<&TargetStatus> {
        self.targets
            .iter()
            .find(|status| status.reference == *target)
    }
}

/// How one target stands.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct TargetStatus {
    /// The target.
    #[serde(rename = "ref", skip_serializing_if = "is_default")]
    pub reference: ClusterRef,
    /// The digest that was last applied there in full.
    pub digest: Option<String>,
    /// The last revisions that were applied there in full, the newest first.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub history: Vec<AppliedRevision>,
    /// The revision that is being tried there.
    pub attempt: Option<Attempt>,
    /// Applied and Ready.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(schema_with = "conditions_schema")]
    pub conditions: Vec<Condition>,
}

/// A revision that a target has had.
#[skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct AppliedRevision {
    /// The revision's name.
    pub revision: Option<String>,
    /// Whether the target has been Ready with it. Only such a revision is gone back to.
    #[serde(default, skip_serializing_if = "is_default")]
    pub good: bool,
    /// The package's digest.
    pub digest: String,
    /// A hash of the target's namespace and values, if it has any.
    pub values: Option<String>,
    /// When it was applied.
    pub applied_at: Time,
}

/// How all targets stand.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Aggregated {
    /// How many there are.
    pub total: i32,
    /// How many have all of the package.
    pub applied: i32,
    /// How many of those are healthy.
    pub ready: i32,
    /// Applied and Ready, each true only if it is true of every target.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(schema_with = "conditions_schema")]
    pub conditions: Vec<Condition>,
}
