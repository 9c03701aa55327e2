//! The platform of each node.

use std::collections::{BTreeMap, BTreeSet};

use controller_kit::{
    Process,
    watch::{Cache, list_pages},
};
use k8s_openapi::api::core::v1::Node;
use kube::{Api, Client, ResourceExt, api::ListParams, core::PartialObjectMeta};
use kuik_core::Platform;

/// Fargate's nodes and virtual kubelets have one of these labels.
pub(crate) const VIRTUAL_NODE_LABELS: [(&str, &str); 2] = [
    ("eks.amazonaws.com/compute-type", "fargate"),
    ("type", "virtual-kubelet"),
];

/// Whether a node with these labels is no machine, and so runs neither a proxy nor an agent.
pub fn is_virtual(labels: &BTreeMap<String, String>) -> bool {
    let mut marks = VIRTUAL_NODE_LABELS.iter();
    marks.any(|(key, value)| labels.get(*key).is_some_and(|found| found == value))
}

/// Each node's platform, indexed by itself.
pub type Platforms = Cache<Platform, Platform>;

/// A cache of platforms that nothing feeds yet.
pub fn empty_platforms() -> Platforms {
    Cache::indexed(|platform: &Platform| vec![platform.clone()])
}

/// The nodes whose platforms are of interest.
#[derive(Clone, Copy, PartialEq)]
pub enum Counted {
    /// Every node that pulls images.
    All,
    /// Those that are not [virtual](is_virtual).
    Machines,
}

/// Follows the platform labels that every kubelet sets. Only the nodes' metadata is read.
pub fn watch_platforms(process: &Process, counted: Counted) -> Platforms {
    let platforms = empty_platforms();
    platforms.watch(process, move |node: PartialObjectMeta<Node>| {
        if counted == Counted::Machines && is_virtual(node.labels()) {
            return None;
        }
        platform_of(node.labels())
    });
    platforms
}

/// The platforms of all nodes, each once.
pub async fn list_platforms(client: &Client) -> kube::Result<Vec<Platform>> {
    let mut platforms = BTreeSet::new();
    let add = |node: PartialObjectMeta<Node>| platforms.extend(platform_of(node.labels()));
    list_pages(&Api::all(client.clone()), &ListParams::default(), add).await?;
    Ok(platforms.into_iter().collect())
}

/// The platform that a node's labels give.
pub fn platform_of(labels: &BTreeMap<String, String>) -> Option<Platform> {
    let os = labels
        .get("kubernetes.io/os")
        .map_or("linux", String::as_str);
    format!("{os}/{}", labels.get("kubernetes.io/arch")?)
        .parse()
        .ok()
}
