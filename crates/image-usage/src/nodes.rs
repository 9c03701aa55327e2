//! The platform of each node.

use std::collections::BTreeMap;

use controller_kit::{Process, watch::Cache};
use k8s_openapi::api::core::v1::Node;
use kube::{ResourceExt, core::PartialObjectMeta};
use kuik_core::Platform;

/// Each node's platform, indexed by itself.
pub type Platforms = Cache<Platform, Platform>;

/// Follows the platform labels that every kubelet sets. Only the nodes' metadata is read.
pub fn watch_platforms(process: &Process) -> Platforms {
    let platforms = Cache::indexed(|platform: &Platform| vec![platform.clone()]);
    platforms.watch(process, |node: PartialObjectMeta<Node>| {
        platform_of(node.labels())
    });
    platforms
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
