//! `kuik.enix.io/v1alpha1` ImagePeer: one node as a source of images.
//!
//! Each node's proxy keeps an object with the node's name. It has a label for every name under
//! which the node holds a whole image, so the API server can answer "who has this?" with a label
//! selector, and no node needs to watch the others.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::{column::Column, conditions_schema, is_default};
use crate::{
    Digest, ImageRef,
    conditions::{Condition, READY},
};

/// A node may be created with this taint, which is lifted once pulls through its proxy work.
pub const STARTUP_TAINT: &str = "kuik.enix.io/proxy-not-ready";
/// The same under a key by which the cluster autoscaler knows that it will go.
pub const AUTOSCALER_STARTUP_TAINT: &str =
    "startup-taint.cluster-autoscaler.kubernetes.io/kuik-proxy-not-ready";
/// How a node comes to keep its layers. From 2.1 on, the first setting alone has containerd pull by its
/// transfer service. That reads no list as `config_path`, and so no mirror or authority in one.
pub const KEEP_LAYERS: &str = "set containerd's discard_unpacked_layers = false, and with it either one \
                               directory as its config_path or use_local_image_pull = true";
/// The label of a node's zone, which its ImagePeer has too.
pub const ZONE_LABEL: &str = "topology.kubernetes.io/zone";

const NAME_LABEL_PREFIX: &str = "image-";

/// Stands for one name of an image, such as `repository:tag` or `repository@digest`.
///
/// It is only a hint of where to ask. What a node sends is always checked against a digest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct NameHash(u64);

impl NameHash {
    /// The hash of an image's name, as a registry sees it.
    pub fn of(image: &ImageRef) -> Self {
        let digest = Digest::of(image.pulled().to_string());
        Self(u64::from_str_radix(&digest.hex()[..16], 16).unwrap_or_default())
    }

    /// Reads what [`Self::label`] gave. Any other label gives `None`.
    pub fn from_label(key: &str) -> Option<Self> {
        let hex = key.strip_prefix(NAME_LABEL_PREFIX)?;
        if hex.len() != 16 {
            return None;
        }
        u64::from_str_radix(hex, 16).ok().map(Self)
    }

    /// The key of its label. The value is empty.
    pub fn label(self) -> String {
        format!("{NAME_LABEL_PREFIX}{:016x}", self.0)
    }
}

pub(super) fn columns() -> Vec<Column> {
    vec![
        Column::condition("Status", READY, "reason"),
        Column::new("Images", "integer", ".status.images"),
        Column::new("Address", "string", ".status.address").wide(),
        Column::age(),
        Column::condition("Message", READY, "message").wide(),
    ]
}

/// What the cache asks of one node.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "kuik.enix.io",
    version = "v1alpha1",
    kind = "ImagePeer",
    doc = "One node as a source of images. Its proxy and the cache maintain this.",
    status = "ImagePeerStatus"
)]
#[serde(rename_all = "camelCase")]
pub struct ImagePeerSpec {
    /// The images that the node is to pull ahead and keep, by their names.
    #[serde(default, skip_serializing_if = "is_default")]
    pub pulls: BTreeMap<String, PullOrder>,
}

/// One image that a node is to have.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct PullOrder {
    /// The content that the cache serves under that name.
    pub digest: String,
    /// Whether only a node has said what the tag means. The image then gets only the proxy's name.
    #[serde(default, skip_serializing_if = "is_default")]
    pub unconfirmed: bool,
    /// Whether its registry wants a login for it. It then does not get its own name on the node,
    /// under which any pod could run it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub private: bool,
    /// Whether nobody has asked for it. The node then pulls it only while it has room for it, and
    /// no pod of its own is pulling.
    #[serde(default, skip_serializing_if = "is_default")]
    pub automatic: bool,
    /// The bytes that it takes in the cache.
    #[serde(default, skip_serializing_if = "is_default")]
    pub size: i64,
    /// When it became this node's turn.
    pub since: Time,
}

/// What a node's proxy says of it.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ImagePeerStatus {
    /// Where it serves other nodes, as `ip:port`.
    pub address: Option<String>,
    /// The certificate by which it proves its node, as PEM. The key never leaves the process.
    pub certificate: Option<String>,
    /// How many whole images it offers.
    #[serde(default)]
    pub images: i64,
    /// How each entry of `spec.pulls` has ended. One that is still under way is absent.
    #[serde(default, skip_serializing_if = "is_default")]
    pub pulls: BTreeMap<String, PullResult>,
    /// Where this node's layers came from since its proxy started. It lags by up to a minute.
    #[serde(default)]
    pub bytes: BytesBySource,
    /// The generation that the proxy has seen.
    pub observed_generation: Option<i64>,
    /// Ready is false while the node cannot offer what it pulls.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(schema_with = "conditions_schema")]
    pub conditions: Vec<Condition>,
}

/// How one pull ahead has ended.
#[skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct PullResult {
    /// The digest that was asked for.
    pub digest: String,
    /// Why the node does not have it. The proxy keeps trying.
    pub error: Option<String>,
}

/// Bytes of layers, by where they came from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct BytesBySource {
    /// From the cache.
    pub cache: u64,
    /// From other nodes.
    pub peers: u64,
    /// Straight from a registry, while the cache was away.
    pub upstream: u64,
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Proxies of different versions find each other by these labels.
    #[test]
    fn a_names_label_is_the_start_of_its_sha_256() {
        let hash = NameHash::of(&"nginx:1.27".parse().unwrap());
        let digest = Digest::of("docker.io/library/nginx:1.27");
        assert_eq!(hash.label(), format!("image-{}", &digest.hex()[..16]));
        assert_eq!(NameHash::from_label(&hash.label()), Some(hash));
        assert_eq!(NameHash::from_label("image-cafe"), None);
        assert_eq!(NameHash::from_label(ZONE_LABEL), None);
    }
}
