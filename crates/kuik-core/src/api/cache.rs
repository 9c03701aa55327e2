//! `kuik.enix.io/v1alpha1`: the image cache's resources.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::{
    Definition,
    column::Column,
    conditions_schema, definition_of, is_default,
    peer::ImagePeer,
    pull_ahead::{PullAhead, PullAheadStatus},
    withdrawal::WITHDRAWN,
};
use crate::{
    Digest, ImageRef,
    conditions::{self, Condition, READY},
};

/// Holds a CachedImage until its content has left the store.
pub const CACHED_IMAGE_FINALIZER: &str = "cachedimage.kuik.enix.io/finalizer";
/// Holds a Repository until its CachedImages are gone.
pub const REPOSITORY_FINALIZER: &str = "repository.kuik.enix.io/finalizer";
/// The label that ties a CachedImage to its Repository.
pub const REPOSITORY_LABEL: &str = "kuik.enix.io/repository";
/// Set to `"true"` on a CachedImage to check upstream once more.
pub const FORCE_UPDATE_ANNOTATION: &str = "cachedimage.kuik.enix.io/forceUpdate";
/// The condition that is false while a cached image cannot be refreshed.
pub const UP_TO_DATE: &str = "UpToDate";

/// The condition that is false while upstream's answers about a cached image settle nothing.
pub const UPSTREAM_KNOWN: &str = "UpstreamKnown";
/// The condition that is false while the store has not recorded a Ready CachedImage.
pub const RECORDED: &str = "Recorded";
/// The condition that is true while an image outlives its date, because its registry is not known to
/// have it.
pub const EXPIRY_DEFERRED: &str = "ExpiryDeferred";
/// The condition of a tag that is held when it moves. It is false while a pod could get around that.
pub const TAG_HELD: &str = "TagHeld";
/// The reason of an image that is not cached, because its namespaces are at their limits.
pub const NAMESPACE_LIMIT: &str = "NamespaceLimit";

/// The definitions of its kinds.
pub fn definitions() -> Vec<Definition> {
    vec![
        definition_of::<CachedImage>(cached_image_columns()),
        definition_of::<Repository>(repository_columns()),
        definition_of::<ImagePeer>(super::peer::columns()),
    ]
}

fn cached_image_columns() -> Vec<Column> {
    vec![
        Column::new("Image", "string", ".spec.sourceImage"),
        Column::new("Status", "string", ".status.phase"),
        Column::condition("Reason", READY, "reason"),
        Column::new("Cached", "boolean", ".status.isCached").wide(),
        Column::new("Upstream", "string", ".status.upstreamState").wide(),
        Column::new("Retain", "boolean", ".spec.retain").wide(),
        Column::new("Expires at", "string", ".spec.expiresAt").wide(),
        Column::new("Pods count", "integer", ".status.usedBy.count"),
        Column::age(),
        Column::condition("Message", READY, "message").wide(),
    ]
}

fn repository_columns() -> Vec<Column> {
    vec![
        Column::new("Repository", "string", ".spec.name"),
        Column::new("Status", "string", ".status.phase"),
        Column::new("Images", "integer", ".status.images"),
        Column::age(),
        Column::condition("Message", READY, "message"),
    ]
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

/// The values of `status.upstreamState`.
pub mod upstream_state {
    /// Upstream has the cached content under the image's name.
    pub const SAME: &str = "Same";
    /// Upstream's tag stands for other content now.
    pub const MOVED: &str = "Moved";
    /// Upstream no longer has the image, so the cached copy may be the last.
    pub const LOST: &str = "Lost";
}

/// One image that the cache keeps.
#[skip_serializing_none]
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "kuik.enix.io",
    version = "v1alpha1",
    kind = "CachedImage",
    doc = "One image that the cache keeps pullable.",
    shortname = "ci",
    status = "CachedImageStatus"
)]
#[serde(rename_all = "camelCase")]
pub struct CachedImageSpec {
    /// The image as a pod would name it, such as `nginx:1.27`.
    pub source_image: String,
    /// When this object is deleted. Set when the last pod stops using the image, and cleared when
    /// one uses it.
    pub expires_at: Option<Time>,
    /// Keeps the image while no pod uses it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub retain: bool,
    /// Who else has the image kept, such as `ImagePolicy shop/web`. The controllers that ask
    /// maintain this.
    #[serde(default, skip_serializing_if = "is_default")]
    pub requests: BTreeMap<String, Request>,
    /// Has the image pulled onto nodes, and kept there. It is then retained in the cache too.
    pub pull_ahead: Option<PullAhead>,
    /// A digest that a held tag may move to at once. `kubectl kuik cache accept` sets this.
    pub accepted_digest: Option<String>,
}

impl CachedImageSpec {
    /// Whether its owner wants the image kept while nothing uses it.
    pub fn is_retained(&self) -> bool {
        self.retain || self.pull_ahead.is_some()
    }
}

/// A request for an image that no pod may use yet, with the credentials to pull it.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Request {
    /// The namespace of the pull secrets and the ServiceAccount.
    pub namespace: String,
    /// Pull secrets to try.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub pull_secret_names: Vec<String>,
    /// A ServiceAccount whose pull secrets are tried too.
    pub service_account_name: Option<String>,
    /// When the request is dropped. Without it, it stands until it is withdrawn.
    pub until: Option<Time>,
    /// Has the image pulled onto nodes too, if these credentials may have it.
    pub pull_ahead: Option<PullAhead>,
}

impl CachedImage {
    /// Its image as a registry sees it, unless that is invalid.
    pub fn image(&self) -> Option<ImageRef> {
        let image: ImageRef = self.spec.source_image.parse().ok()?;
        Some(image.pulled())
    }

    /// Whether the image is served with or without its registry.
    pub fn is_ready(&self) -> bool {
        self.metadata.deletion_timestamp.is_none() && self.phase() == Some(phase::READY)
    }

    fn phase(&self) -> Option<&str> {
        self.status.as_ref()?.phase.as_deref()
    }

    /// How the cached copy stands to upstream: one of [`upstream_state`], once that is known.
    pub fn upstream_state(&self) -> Option<&str> {
        self.status.as_ref()?.upstream_state.as_deref()
    }

    /// Why the image is not cached, if a fill has failed.
    pub fn failure(&self) -> Option<&str> {
        Some(&self.failed_condition()?.message)
    }

    /// The same in one word.
    pub fn failure_reason(&self) -> Option<&str> {
        Some(&self.failed_condition()?.reason)
    }

    fn failed_condition(&self) -> Option<&Condition> {
        if self.phase() != Some(phase::ERR_IMAGE_PULL) {
            return None;
        }
        conditions::find(&self.status.as_ref()?.conditions, READY)
    }

    /// Whether it is not cached, and that needs nobody's attention. A mistyped name leaves an image
    /// behind that its registry has never shown, and an old ReplicaSet names one that is withdrawn.
    pub fn is_abandoned(&self) -> bool {
        let Some(status) = self.own_status() else {
            return false;
        };
        if self.failure_reason() == Some(WITHDRAWN) {
            let has_pods = status.used_by.as_ref().is_some_and(|users| users.count > 0);
            return !has_pods && !self.spec.is_retained();
        }
        // Some registries refuse a request for what they do not have.
        let is_absent = conditions::find_false(&status.conditions, conditions::READY)
            .is_some_and(|ready| matches!(ready.reason.as_str(), "NotFound" | "Unauthorized"));
        let has_existed = status.upstream_digest.is_some() || status.served().is_some();
        let is_wanted = status.last_used.is_none() || self.spec.is_retained();
        is_absent && !has_existed && !is_wanted
    }

    /// The digest that is served, or else the one that upstream last gave. A node's word for what a
    /// tag means does not count.
    pub fn known_digest(&self) -> Option<Digest> {
        let status = self.own_status()?;
        match &status.digest {
            Some(hex) if !status.unconfirmed => from_hex(hex),
            _ => self.upstream_digest(),
        }
    }

    /// The digest that upstream last gave.
    pub fn upstream_digest(&self) -> Option<Digest> {
        from_hex(self.own_status()?.upstream_digest.as_ref()?)
    }

    /// What the cache serves under the image's name, or last did.
    pub fn served(&self) -> Option<Served> {
        self.own_status()?.served()
    }

    /// The digest that its tag has moved to, and that is held back.
    pub fn held_back_digest(&self) -> Option<Digest> {
        let hold = self.own_status()?.tag_hold.as_ref()?;
        hold.new_digest.as_ref()?.parse().ok()
    }

    /// The status, unless it is about what `spec.sourceImage` was before an edit.
    pub fn own_status(&self) -> Option<&CachedImageStatus> {
        let status = self.status.as_ref()?;
        match &status.image {
            Some(described) if *described != self.image()?.to_string() => None,
            _ => Some(status),
        }
    }
}

fn from_hex(hex: &str) -> Option<Digest> {
    ["sha256", "sha512"]
        .iter()
        .find_map(|algorithm| format!("{algorithm}:{hex}").parse().ok())
}

impl CachedImageStatus {
    /// What the cache serves under the image's name, or last did.
    pub fn served(&self) -> Option<Served> {
        let Some(digest) = &self.digest else {
            return self.last_served.clone();
        };
        Some(Served {
            digest: digest.clone(),
            access: self
                .private
                .then(|| self.access.clone().unwrap_or_default()),
            unconfirmed: self.unconfirmed,
        })
    }
}

/// What is served under an image's name, and to whom.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Served {
    /// The digest, as bare hex.
    pub digest: String,
    /// Which pods it is served to. This is absent for a public image.
    pub access: Option<Access>,
    /// Whether only a node has said what the tag means.
    #[serde(default, skip_serializing_if = "is_default")]
    pub unconfirmed: bool,
}

impl Served {
    /// The digest of the index or the manifest.
    pub fn root(&self) -> Option<Digest> {
        from_hex(&self.digest)
    }
}

/// What the cache holds of an image, and who uses it.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct CachedImageStatus {
    /// The image that this status describes, as a registry sees it.
    pub image: Option<String>,
    /// Synchronizing, Pulling, Ready, ErrImagePull or Terminating.
    pub phase: Option<String>,
    /// Whether the image can be pulled without its registry.
    #[serde(default)]
    pub is_cached: bool,
    /// The digest that the cache serves, as bare hex.
    pub digest: Option<String>,
    /// The digest that upstream last answered with, as bare hex.
    pub upstream_digest: Option<String>,
    /// Whether the last check found the cached copy equal to upstream's.
    #[serde(default)]
    pub up_to_date: bool,
    /// Whether upstream had the image when it last gave a clear answer.
    #[serde(default)]
    pub available_upstream: bool,
    /// Same, Moved if upstream's tag stands for other content now, or Lost if upstream no longer
    /// has the image. An answer that settles nothing leaves it as it is.
    pub upstream_state: Option<String>,
    /// When upstream was last asked whether it has the image.
    pub last_upstream_check: Option<Time>,
    /// An unused image that may be the last copy is neither evicted nor expired before this time.
    pub last_copy_kept_until: Option<Time>,
    /// When the last fill or refresh ended.
    pub last_sync: Option<Time>,
    /// When upstream last had the image.
    pub last_seen_upstream: Option<Time>,
    /// When the cached copy was stored.
    pub last_successful_pull: Option<Time>,
    /// Since when no pod, workload or request has wanted the image. Those unused the longest are
    /// evicted first.
    pub last_used: Option<Time>,
    /// Whether upstream wants credentials for it, so that only pods that have them are served.
    #[serde(default, skip_serializing_if = "is_default")]
    pub private: bool,
    /// Which pods a private image is served to.
    pub access: Option<Access>,
    /// The platforms that upstream offers and that are not cached, up to 64.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub missing_platforms: Vec<String>,
    /// The pulls of it that the cache has served in its registry's latest outage.
    pub rescues: Option<Rescues>,
    /// How many referrers are not cached, since a manifest has more than 64. Signatures are kept first.
    pub referrers_left_out: Option<i64>,
    /// The bytes that it takes, some of which it may share with other images.
    pub size: Option<i64>,
    /// The equivalent repository that it was filled from, while its own was down.
    pub filled_from: Option<String>,
    /// The node that it was filled from, because upstream could not supply it.
    pub filled_from_node: Option<String>,
    /// Whether only a node has said what the tag means. A pod then gets this copy only after its own
    /// pull has failed.
    #[serde(default, skip_serializing_if = "is_default")]
    pub unconfirmed: bool,
    /// What was served before the store lost the image. A node's copy is checked against this.
    pub last_served: Option<Served>,
    /// This is present for a tag that is held when it moves. New pods are then pinned to `digest`.
    pub tag_hold: Option<TagHoldStatus>,
    /// How far each request to pull ahead has come: `spec` for this object's own, and the others by
    /// their key in `spec.requests`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub pull_ahead: BTreeMap<String, PullAheadStatus>,
    /// The pods that use the image, without those that are finished or terminating.
    pub used_by: Option<UsedBy>,
    /// The generation that this status describes.
    pub observed_generation: Option<i64>,
    /// Ready, Reconciling and Stalled. UpToDate is false when a cached image could not be
    /// refreshed, and UpstreamKnown when upstream could not be asked about it. PulledAhead is true
    /// once every chosen node has it, and ExpiryDeferred while upstream is not known to have an
    /// overdue image. TagHeld says whether every pod gets the known digest of a held tag. Recorded is
    /// false while the store lacks the copy from which this object would be restored.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(schema_with = "conditions_schema")]
    pub conditions: Vec<Condition>,
}

/// Pulls that were served while their registry was failing.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Rescues {
    /// How many.
    pub pulls: i64,
    /// When the last of them were counted.
    pub last: Time,
}

/// The content that a held tag has moved to. While it has not moved, this is empty.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct TagHoldStatus {
    /// What the tag stands for upstream, and pods do not get.
    pub new_digest: Option<String>,
    /// Since when the cache has seen the tag stand for that.
    pub first_seen: Option<Time>,
    /// When it has the minimum age, if there is one.
    pub until: Option<Time>,
}

/// Which pods a private image is served to, by the pull secrets and ServiceAccounts of those that
/// use it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Access {
    /// Whether every pod is served, as with the login of a credential provider.
    #[serde(default, skip_serializing_if = "is_default")]
    pub every_pod: bool,
    /// Those that hold a credential which the registry has accepted, such as `Secret shop/login`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub accepted: Vec<String>,
    /// Those that hold none. One that is in neither list has not been checked.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub refused: Vec<String>,
    /// Those whose login the registry has refused, and that are still served this digest because of
    /// `serveRefusedLogins`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tolerated: Vec<String>,
    /// Whether the registry has accepted a node's own login, which nodes show to their mirror.
    #[serde(default, skip_serializing_if = "is_default")]
    pub node_login: bool,
    /// The namespaces whose pods are served an image that came from a node.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub namespaces: Vec<String>,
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
    /// The first 10 workloads whose templates name the image, such as `CronJob shop/report`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub workloads: Vec<String>,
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
#[skip_serializing_none]
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "kuik.enix.io",
    version = "v1alpha1",
    kind = "Repository",
    doc = "Owns the cached images of one repository, and says how they are refreshed.",
    shortname = "repo",
    status = "RepositoryStatus"
)]
#[serde(rename_all = "camelCase")]
pub struct RepositorySpec {
    /// The repository, such as `docker.io/library/nginx`.
    pub name: String,
    /// Pull secrets to try after those of the pods, such as for an image that no pod uses.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub pull_secret_names: Vec<String>,
    /// The namespace of `pullSecretNames`.
    pub pull_secrets_namespace: Option<String>,
    /// How often tags are checked for new content, such as `1h`. The default is the cache's
    /// `--update-interval`.
    pub update_interval: Option<String>,
    /// Regular expressions, such as `:latest$`. If any is given, only images that match one are
    /// checked.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub update_filters: Vec<String>,
    /// Whether a login that the registry has begun to refuse goes on getting the digests that it
    /// had. It never gets newer ones.
    #[serde(default, skip_serializing_if = "is_default")]
    pub serve_refused_logins: bool,
    /// Keeps pods on the known digest of a tag that moves, until the new one is released. This takes
    /// the place of the cache's `--hold-moved-tags`.
    pub hold_moved_tags: Option<HoldMovedTags>,
}

/// What releases the new digest of a tag, besides a person. Any one of these is enough.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct HoldMovedTags {
    /// How long the tag must have stood for it, such as `72h`, from when the cache first saw that.
    pub minimum_age: Option<String>,
    /// Up to 16 keys as in `cosign.pub`, of which one must have signed it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub public_keys: Vec<String>,
}

/// A summary of a repository's cached images.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct RepositoryStatus {
    /// Ready, or the reason of the Ready condition.
    pub phase: Option<String>,
    /// How many CachedImages it has.
    #[serde(default)]
    pub images: i64,
    /// When an image was last checked under `updateInterval`.
    pub last_update: Option<Time>,
    /// The generation that this status describes.
    pub observed_generation: Option<i64>,
    /// Ready, with the reason UpToDate, Pulling, ErrImagePull, Terminating or InvalidSpec.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(schema_with = "conditions_schema")]
    pub conditions: Vec<Condition>,
}
