//! The cache's view of every node: what it holds, what it was asked to pull, and whether its proxy
//! is ready.

use std::sync::Arc;

use cache_client::{
    peers::PeerEntry,
    route::{Labels, OwnPod, Part, PartKey},
};
use controller_kit::{
    Process,
    watch::{Cache, Key},
};
use image_usage::nodes::platform_of;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{NodeSpec, Taint};
use kube::{Resource, core::ObjectMeta};
use kuik_core::{Digest, ImageRef, Repo, api::peer::NameHash};
use serde::Deserialize;

/// Clones share the caches, which stay empty unless [`Self::watch`] is called.
#[derive(Clone)]
pub struct Directory {
    pub peers: Cache<PeerEntry>,
    /// The Linux nodes.
    pub nodes: Cache<NodeEntry>,
    /// The cache's own pods. Routing needs them too, and feeds this.
    pub own_pods: Cache<OwnPod, PartKey>,
}

/// What is kept of a Node.
#[derive(PartialEq)]
pub struct NodeEntry {
    pub labels: Labels,
    pub taints: Vec<Taint>,
    pub created: Timestamp,
}

/// A Node without its status, which is most of it.
#[derive(Clone, Debug, Deserialize, Resource)]
#[resource(inherit = k8s_openapi::api::core::v1::Node)]
struct Node {
    metadata: ObjectMeta,
    #[serde(default)]
    spec: NodeSpec,
}

impl NodeEntry {
    fn of(node: Node) -> Option<Self> {
        let labels = node.metadata.labels?;
        if platform_of(&labels)?.os() != "linux" {
            return None;
        }
        Some(Self {
            labels,
            taints: node.spec.taints.unwrap_or_default(),
            created: node.metadata.creation_timestamp?.0,
        })
    }
}

impl Default for Directory {
    fn default() -> Self {
        Self {
            peers: Cache::default(),
            nodes: Cache::default(),
            own_pods: OwnPod::empty_cache(),
        }
    }
}

impl Directory {
    pub fn watch(&self, process: &Process) {
        self.peers.watch(process, |peer| Some(PeerEntry::of(peer)));
        self.nodes.watch(process, NodeEntry::of);
    }

    pub async fn synced(&self) {
        tokio::join!(
            self.peers.synced(),
            self.nodes.synced(),
            self.own_pods.synced()
        );
    }

    pub fn peer(&self, node: &str) -> Option<Arc<PeerEntry>> {
        self.peers.get(&Key::global(node))
    }

    pub fn has_ready_proxy(&self, node: &str) -> bool {
        let proxy = Part::Proxy(node.into());
        self.own_pods.contains(&PartKey::Exactly(proxy))
    }

    /// The nodes with a ready proxy that hold any of these names, in the order of their own.
    pub fn holders_of(&self, names: &[ImageRef]) -> Vec<Arc<PeerEntry>> {
        let hashes: Vec<_> = names.iter().map(NameHash::of).collect();
        let mut peers = self.peers.values();
        peers.retain(|peer| {
            peer.holder.as_ref().is_some_and(|holder| {
                hashes.iter().any(|hash| holder.holds(*hash))
                    && self.has_ready_proxy(&holder.contact.node)
            })
        });
        peers
    }

    /// The digests of the images of `repo` that the cache has asked a node to pull.
    pub fn ordered_digests(&self, node: &str, repo: &Repo) -> Vec<Digest> {
        let mut digests = Vec::new();
        for (name, order) in self.peer(node).iter().flat_map(|peer| &peer.orders) {
            if name
                .parse()
                .is_ok_and(|image: ImageRef| image.repo() == repo)
            {
                digests.extend(order.digest.parse::<Digest>());
            }
        }
        digests
    }
}
