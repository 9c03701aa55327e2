//! Which nodes a pod may get. Affinity is not read, so a pod is judged on more nodes than it may
//! really get.

use cache_client::route::Labels;
use image_usage::pods::Pod;
use k8s_openapi::api::core::{
    v1 as core,
    v1::{Taint, Toleration},
};
use kuik_core::Platform;

/// A Linux node.
pub struct Node {
    pub name: String,
    pub platform: Platform,
    labels: Labels,
    /// The taints that keep pods away. A node that is cordoned or not ready has one.
    taints: Vec<Taint>,
}

impl Node {
    pub fn of(node: core::Node) -> Option<Self> {
        let labels = node.metadata.labels.unwrap_or_default();
        let platform =
            image_usage::nodes::platform_of(&labels).filter(|platform| platform.os() == "linux")?;
        let mut taints = node.spec.and_then(|spec| spec.taints).unwrap_or_default();
        taints.retain(|taint| taint.effect != "PreferNoSchedule");
        Some(Self {
            name: node.metadata.name?,
            platform,
            labels,
            taints,
        })
    }

    pub fn may_run(&self, pod: &Pod) -> bool {
        if let Some(name) = &pod.spec.node_name {
            return *name == self.name;
        }
        let is_selected = pod
            .spec
            .node_selector
            .iter()
            .all(|(key, value)| self.labels.get(key) == Some(value));
        let is_tolerated = |taint: &Taint| {
            pod.spec
                .tolerations
                .iter()
                .any(|toleration| tolerates(toleration, taint))
        };
        is_selected && self.taints.iter().all(is_tolerated)
    }
}

fn tolerates(toleration: &Toleration, taint: &Taint) -> bool {
    let key = toleration.key.as_deref().unwrap_or_default();
    let effect = toleration.effect.as_deref().unwrap_or_default();
    let value = toleration.value.as_deref().unwrap_or_default();

    // An empty key or effect stands for any.
    let matches_key = key.is_empty() || key == taint.key;
    let matches_effect = effect.is_empty() || effect == taint.effect;
    let matches_value = toleration.operator.as_deref() == Some("Exists")
        || value == taint.value.as_deref().unwrap_or_default();
    matches_key && matches_effect && matches_value
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn a_pod_gets_the_nodes_that_it_selects_and_tolerates() {
        let metadata = json!({"name": "gpu-1", "labels": {"kubernetes.io/arch": "arm64"}});
        let taint = json!({"key": "pool", "value": "gpu", "effect": "NoSchedule"});
        let node =
            serde_json::from_value(json!({"metadata": metadata, "spec": {"taints": [taint]}}))
                .unwrap();
        let node = Node::of(node).unwrap();
        let may_run =
            |spec: Value| node.may_run(&serde_json::from_value(json!({"spec": spec})).unwrap());

        assert!(!may_run(json!({})));
        assert!(may_run(json!({"nodeName": "gpu-1"})));
        assert!(may_run(
            json!({"tolerations": [{"key": "pool", "value": "gpu"}]})
        ));
        assert!(!may_run(
            json!({"tolerations": [{"key": "pool", "value": "cpu"}]})
        ));
        let tolerant = json!([{"operator": "Exists"}]);
        assert!(may_run(json!({"tolerations": tolerant})));
        assert!(!may_run(
            json!({"tolerations": tolerant, "nodeSelector": {"kubernetes.io/arch": "amd64"}})
        ));
    }
}
