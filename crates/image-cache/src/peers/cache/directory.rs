//! The cache's view of every node: what it holds, what it was asked to pull, and whether its proxy
//! is ready.

use std::sync::Arc;

use cache_client::{
    peers::PeerEntry,
    route::{CACHE_PODS_SELECTOR, Labels, Part},
};
use controller_kit::{
    Process,
    watch::{Cache, Key},
};
use image_usage::{nodes::platform_of, pods::Pod};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Node;
use kube::{Api, core::PartialObjectMeta, runtime::watcher};
use kuik_core::{Digest, ImageRef, Repo, api::peer::NameHash};

/// Clones share the caches, which stay empty unless [`Self::watch`] is called.
#[derive(Clone)]
pub struct Directory {
    pub peers: Cache<PeerEntry>,
    /// The Linux nodes.
    pub nodes: Cache<NodeEntry>,
    /// The node of each proxy that is ready.
    pub ready_proxies: Cache<String, String>,
}

/// What is kept of a Node.
#[derive(PartialEq)]
pub struct NodeEntry {
    pub labels: Labels,
    pub created: Timestamp,
}

impl NodeEntry {
    fn of(node: PartialObjectMeta<Node>) -> Option<Self> {
        let labels = node.metadata.labels?;
        if platform_of(&labels)?.os() != "linux" {
            return None;
        }
        Some(Self {
            labels,
            created: node.metadata.creation_timestamp?.0,
        })
    }
}

impl Default for Directory {
    fn default() -> Self {
        Self {
            peers: Cache::default(),
            nodes: Cache::default(),
            ready_proxies: Cache::indexed(|node: &String| vec![node.clone()]),
        }
    }
}

impl Directory {
    pub fn watch(&self, process: &Process) {
        self.peers.watch(process, |peer| Some(PeerEntry::of(peer)));
        self.nodes.watch(process, NodeEntry::of);
        let own_namespace = Api::namespaced(process.client.clone(), &process.namespace);
        let ours = watcher::Config::default().labels(CACHE_PODS_SELECTOR);
        let node_of = |pod: Pod| {
            Part::shown_by(&pod)
                .into_iter()
                .find_map(|part| match part {
                    Part::Proxy(node) => Some(node),
                    _ => None,
                })
        };
        self.ready_proxies
            .watch_only(process, own_namespace, ours, node_of);
    }

    pub async fn synced(&self) {
        tokio::join!(
            self.peers.synced(),
            self.nodes.synced(),
            self.ready_proxies.synced()
        );
    }

    pub fn peer(&self, node: &str) -> Option<Arc<PeerEntry>> {
        self.peers.get(&Key::global(node))
    }

    pub fn has_ready_proxy(&self, node: &str) -> bool {
        self.ready_proxies.contains(&node.into())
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
