//! Lifts the taint that keeps pods off a new node until its proxy works.

use controller_kit::{Process, write};
use k8s_openapi::api::core::v1::{Node, Taint};
use kube::Api;
use kuik_core::api::peer::{AUTOSCALER_STARTUP_TAINT, STARTUP_TAINT};
use serde_json::json;

fn taints(node: &Node) -> impl Iterator<Item = &Taint> {
    let taints = node.spec.as_ref().and_then(|spec| spec.taints.as_ref());
    taints.into_iter().flatten()
}

pub fn is_on(node: &Node) -> bool {
    taints(node).any(is_ours)
}

fn is_ours(taint: &Taint) -> bool {
    [STARTUP_TAINT, AUTOSCALER_STARTUP_TAINT].contains(&taint.key.as_str())
}

/// Whether a node has a taint with this key.
pub fn has(node: &Node, key: &str) -> bool {
    taints(node).any(|taint| taint.key == key)
}

/// Fails if the node has changed since it was read, so that no other taint is lost.
pub async fn lift(process: &Process, node: &Node) -> kube::Result<()> {
    let others: Vec<_> = taints(node).filter(|taint| !is_ours(taint)).collect();
    let api = Api::all(process.client.clone());
    write::merge(process, &api, node, json!({"spec": {"taints": others}})).await?;
    Ok(())
}
