//! `image.toolkit.fluxcd.io`: the tag policy's resources.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;
use serde_with::skip_serializing_none;

use super::{
    Definition, NamedReference, also_served, column::Column, conditions_schema, definition_of,
    is_default, root_field, sync::Verify,
};
use crate::conditions::{Condition, READY};

/// The finalizer on both kinds.
pub const FINALIZER: &str = "finalizers.fluxcd.io";
/// A new value asks for a pass, and is echoed in `status.lastHandledReconcileAt`.
pub const RECONCILE_ANNOTATION: &str = "reconcile.fluxcd.io/requestedAt";

const DURATION: &str = r"^([0-9]+(\.[0-9]+)?(ms|s|m|h))+$";

/// Both definitions, with v1 stored and v1beta2 served too.
pub fn definitions() -> Vec<Definition> {
    let finish = |mut definition: Definition| {
        if let Some(status) = root_field(&mut definition, "status") {
            status.default = serde_json::from_value(json!({"observedGeneration": -1})).ok();
        }
        also_served(definition, "v1beta2")
    };
    vec![
        finish(definition_of::<ImageRepository>(image_repository_columns())),
        finish(definition_of::<ImagePolicy>(image_policy_columns())),
    ]
}

fn image_repository_columns() -> Vec<Column> {
    vec![
        Column::new("Image", "string", ".spec.image"),
        Column::new("Tags", "integer", ".status.lastScanResult.tagCount"),
        Column::condition("Ready", READY, "status"),
        Column::condition("Status", READY, "message"),
        Column::new("Last scan", "string", ".status.lastScanResult.scanTime").wide(),
        Column::age(),
    ]
}

fn image_policy_columns() -> Vec<Column> {
    vec![
        Column::new("Image", "string", ".status.latestRef.name"),
        Column::new("Tag", "string", ".status.latestRef.tag"),
        Column::condition("Ready", READY, "status"),
        Column::condition("Status", READY, "message"),
        Column::age(),
    ]
}

/// Which repository is scanned, how often, and with what credentials.
#[skip_serializing_none]
#[derive(CustomResource, Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "image.toolkit.fluxcd.io",
    version = "v1",
    kind = "ImageRepository",
    doc = "A repository whose tags are scanned for ImagePolicies.",
    namespaced,
    shortname = "imgrepo",
    shortname = "imagerepo",
    category = "all",
    category = "fluxcd",
    category = "fluxcd-images",
    status = "ImageRepositoryStatus"
)]
#[serde(rename_all = "camelCase")]
pub struct ImageRepositorySpec {
    /// The repository, with no scheme and no tag, such as `ghcr.io/shop/web`.
    pub image: String,
    /// How often it is scanned, such as `5m`. At least `1s`.
    #[schemars(pattern(DURATION))]
    pub interval: String,
    /// How long a scan may take. At least `1s`, and by default the interval.
    #[schemars(pattern(DURATION))]
    pub timeout: Option<String>,
    /// Stops scanning.
    #[serde(default, skip_serializing_if = "is_default")]
    pub suspend: bool,
    /// Regular expressions for tags to leave out.
    #[serde(default = "default_exclusions")]
    #[schemars(length(max = 25))]
    pub exclusion_list: Vec<String>,
    /// Allows plain HTTP.
    #[serde(default, skip_serializing_if = "is_default")]
    pub insecure: bool,
    /// A pull secret.
    pub secret_ref: Option<NamedReference>,
    /// A ServiceAccount whose pull secrets are used, or under a `provider` its identity in that
    /// cloud.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(length(max = 253))]
    pub service_account_name: String,
    /// A Secret with `ca.crt`, or `tls.crt` and `tls.key`, or all three.
    pub cert_secret_ref: Option<NamedReference>,
    /// A Secret with a proxy's `address`, and optionally `username` and `password`.
    pub proxy_secret_ref: Option<NamedReference>,
    /// The cloud whose identity logs in to the registry, in place of any pull secret.
    #[serde(default)]
    pub provider: Provider,
    /// The other namespaces whose policies may use this repository.
    pub access_from: Option<AccessFrom>,
}

/// Leaves out cosign's signatures.
pub fn default_exclusions() -> Vec<String> {
    vec![r"^.*\.sig$".into()]
}

/// Where credentials come from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[expect(
    missing_docs,
    reason = "a variant's documentation would turn the schema's enum into a oneOf"
)]
pub enum Provider {
    #[default]
    Generic,
    Aws,
    Azure,
    Gcp,
}

/// Which namespaces have access.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct AccessFrom {
    /// A namespace has access if any of these matches it.
    pub namespace_selectors: Vec<NamespaceSelector>,
}

/// Labels that a namespace must have.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct NamespaceSelector {
    /// All must be there. With none, every namespace matches.
    #[serde(default, skip_serializing_if = "is_default")]
    pub match_labels: BTreeMap<String, String>,
}

/// What both kinds report of their last pass.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Pass {
    /// The generation that this status describes, or -1.
    pub observed_generation: Option<i64>,
    /// The last value of the `reconcile.fluxcd.io/requestedAt` annotation that was acted on.
    pub last_handled_reconcile_at: Option<String>,
    /// Ready, Reconciling and Stalled.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(schema_with = "conditions_schema")]
    pub conditions: Vec<Condition>,
}

/// How scanning goes.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ImageRepositoryStatus {
    /// The last pass.
    #[serde(flatten)]
    pub pass: Pass,
    /// The repository in full, such as `index.docker.io/library/nginx`.
    pub canonical_image_name: Option<String>,
    /// The last scan that succeeded.
    pub last_scan_result: Option<ScanResult>,
    /// The exclusions that it used.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub observed_exclusion_list: Vec<String>,
}

/// A summary of a scan.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ScanResult {
    /// How many tags were left after the exclusions.
    pub tag_count: i64,
    /// When it ran.
    pub scan_time: Option<Time>,
    /// The first ten tags in reverse byte order.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub latest_tags: Vec<String>,
    /// Changes when the tags do.
    #[serde(default, skip_serializing_if = "is_default")]
    pub revision: String,
}

/// How one tag of a repository is chosen.
#[skip_serializing_none]
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "image.toolkit.fluxcd.io",
    version = "v1",
    kind = "ImagePolicy",
    doc = "Chooses the newest tag of an ImageRepository by a rule.",
    namespaced,
    shortname = "imgpol",
    shortname = "imagepol",
    category = "all",
    category = "fluxcd",
    category = "fluxcd-images",
    status = "ImagePolicyStatus"
)]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "has(self.interval) == (has(self.digestReflectionPolicy) && self.digestReflectionPolicy == 'Always')",
    "message": "spec.interval is needed when spec.digestReflectionPolicy is Always, and not accepted otherwise",
}]))]
#[serde(rename_all = "camelCase")]
pub struct ImagePolicySpec {
    /// The ImageRepository whose tags are ranked.
    pub image_repository_ref: RepositoryReference,
    /// How they are ranked.
    pub policy: Choice,
    /// Which of them are ranked, and by which part.
    pub filter_tags: Option<TagFilter>,
    /// When the chosen tag's digest is looked up: Never, IfNotPresent (when the tag changes), or
    /// Always.
    #[serde(default)]
    pub digest_reflection_policy: DigestReflection,
    /// How often the digest is looked up under Always, such as `10m`.
    #[schemars(pattern(DURATION))]
    pub interval: Option<String>,
    /// Stops choosing.
    #[serde(default, skip_serializing_if = "is_default")]
    pub suspend: bool,
    /// A tag is eligible only once this policy has seen it for so long, such as `24h`.
    #[schemars(pattern(DURATION))]
    pub minimum_age: Option<String>,
    /// A tag is passed over unless its image has all of these, such as `linux/arm64`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 16))]
    pub require_platforms: Vec<String>,
    /// A tag is passed over unless one of these keys has signed its image.
    pub verify: Option<Verify>,
    /// Has the image cache keep the chosen image: Never, Prefetch, or BeforeAnnouncing, which also
    /// holds a new choice back until it is cached. Without the cache it does nothing.
    #[serde(default, skip_serializing_if = "is_default")]
    pub cache: Caching,
    /// Has the cached choice pulled onto nodes too. BeforeAnnouncing then waits for that. It needs
    /// `cache`.
    pub pull_ahead: Option<super::pull_ahead::PullAhead>,
}

/// Whether the chosen image is cached.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[expect(
    missing_docs,
    reason = "a variant's documentation would turn the schema's enum into a oneOf"
)]
pub enum Caching {
    #[default]
    Never,
    Prefetch,
    BeforeAnnouncing,
}

/// An ImageRepository.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct RepositoryReference {
    /// Its name.
    pub name: String,
    /// Its namespace, by default the policy's.
    #[serde(default, skip_serializing_if = "is_default")]
    pub namespace: String,
}

/// One way of ranking. If several are set, the first of these counts.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Choice {
    /// The highest semantic version in a range.
    pub semver: Option<SemverChoice>,
    /// By byte order.
    pub alphabetical: Option<OrderedChoice>,
    /// By numeric value.
    pub numerical: Option<OrderedChoice>,
    /// The image that was built last, for tags that never move, such as commit hashes.
    #[serde(rename = "buildTime")]
    pub build_time: Option<BuildTimeChoice>,
}

/// The ranking by build time has no settings.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct BuildTimeChoice {}

/// A range of versions.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct SemverChoice {
    /// Such as `>=1.2.0 <2.0.0` or `1.x`.
    pub range: String,
}

/// Which end of an order is chosen.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct OrderedChoice {
    /// `asc` picks the greatest, and `desc` the least.
    #[serde(default)]
    pub order: Order,
}

/// A direction.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[expect(
    missing_docs,
    reason = "a variant's documentation would turn the schema's enum into a oneOf"
)]
pub enum Order {
    #[default]
    Asc,
    Desc,
}

/// When a digest is looked up.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[expect(
    missing_docs,
    reason = "a variant's documentation would turn the schema's enum into a oneOf"
)]
pub enum DigestReflection {
    Always,
    IfNotPresent,
    #[default]
    Never,
}

/// A filter on tags.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct TagFilter {
    /// A regular expression in Go's syntax, not anchored, such as `^main-[a-f0-9]+-(?P<ts>\d+)`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub pattern: String,
    /// The value that is ranked in place of the tag, such as `$ts`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub extract: String,
}

/// The choice.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ImagePolicyStatus {
    /// The last pass.
    #[serde(flatten)]
    pub pass: Pass,
    /// The chosen image. It stays when a later pass fails.
    pub latest_ref: Option<Chosen>,
    /// The one chosen before it.
    pub observed_previous_ref: Option<Chosen>,
    /// `latestRef` as `image:tag`, for v1beta2 clients.
    pub latest_image: Option<String>,
    /// `observedPreviousRef` as `image:tag`, for v1beta2 clients.
    pub observed_previous_image: Option<String>,
    /// Under `minimumAge`, when each of up to 100 of the best tags was first seen with its
    /// present content.
    #[serde(default, skip_serializing_if = "is_default")]
    pub first_seen: BTreeMap<String, Time>,
    /// The digest that each of those tags has stood for since then.
    #[serde(default, skip_serializing_if = "is_default")]
    pub seen_digests: BTreeMap<String, String>,
    /// The tags that are passed over because their images cannot be read, each with the reason.
    #[serde(default, skip_serializing_if = "is_default")]
    pub unreadable: BTreeMap<String, String>,
    /// The best tag that `minimumAge` holds back.
    pub held_back: Option<HeldBack>,
    /// Under `buildTime`, when the image of each of up to 1,000 tags was built. One that does not
    /// tell has the start of 1970.
    #[serde(default, skip_serializing_if = "is_default")]
    pub build_times: BTreeMap<String, Time>,
}

/// A tag that is too young to be chosen.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct HeldBack {
    /// The tag.
    pub tag: String,
    /// When it will be old enough.
    pub until: Time,
}

/// An image that a policy chose.
#[skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Chosen {
    /// The repository's `spec.image`.
    pub name: String,
    /// The tag.
    pub tag: String,
    /// Its digest, under digest reflection.
    pub digest: Option<String>,
}
