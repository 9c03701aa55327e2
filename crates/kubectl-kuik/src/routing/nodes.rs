//! A node, as far as it decides which pods it may get.

use cache_client::route::Labels;
use image_usage::placement::NodeConstraints;
use k8s_openapi::api::core::{v1 as core, v1::Taint};
use kuik_core::Platform;

/// A Linux node that can run a proxy.
pub struct Node {
    pub name: String,
    pub platform: Platform,
    labels: Labels,
    /// A node that is cordoned or not ready has one.
    taints: Vec<Taint>,
}

impl Node {
    pub fn of(node: core::Node) -> Option<Self> {
        let labels = node.metadata.labels.unwrap_or_default();
        if image_usage::nodes::is_virtual(&labels) {
            return None;
        }
        let platform =
            image_usage::nodes::platform_of(&labels).filter(|platform| platform.os() == "linux")?;
        let taints = node.spec.and_then(|spec| spec.taints).unwrap_or_default();
        Some(Self {
            name: node.metadata.name?,
            platform,
            labels,
            taints,
        })
    }

    pub fn meets(&self, constraints: &NodeConstraints) -> bool {
        constraints.allow(&self.name, &self.labels, &self.taints)
    }
}
