//! Gives a pod its original images back when its node has no working proxy.

use controller_kit::{
    events::Event,
    pods::{self, Pod},
    queue::Next,
    watch::Key,
    write,
};
use kube::{Api, ResourceExt, api::Patch};
use kuik_core::rewrite::{ContainerKind, Proxy, REWRITE_ANNOTATION};
use serde_json::{Value, json};

use super::State;
use crate::selection::Selected;

/// Runs some time after the node reported a refused connection, on the pod as it is then.
pub async fn reconcile(state: &State, key: &Key) -> Next {
    let api = Api::<Pod>::namespaced(state.process.client.clone(), key.namespace());
    let Some(pod) = api.get_opt(key.name()).await? else { return Ok(None) };
    let selected = state.rules.select(key.namespace(), &pod, |image| state.is_known(image));
    let Some(patch) = patch(&state.rules.proxy, &pod, &selected) else { return Ok(None) };
    api.patch(key.name(), &write::params(&state.process), &Patch::Strategic(patch)).await?;
    let node = pod.spec.node_name.as_deref().unwrap_or_default();
    let message = format!("the kuik proxy on node {node} does not answer, so the pod pulls its original images");
    let about = pods::reference(key, &pod.uid().unwrap_or_default());
    Event::warning("OriginalImageRestored", message).publish(&state.process, &about).await;
    Ok(None)
}

fn patch(proxy: &Proxy, pod: &Pod, selected: &[Selected]) -> Option<Value> {
    // A new image would restart a container that has started, and an ephemeral container cannot be edited.
    let waiting: Vec<_> = selected
        .iter()
        .filter(|selected| selected.proxied && selected.kind != ContainerKind::Ephemeral)
        .map(|selected| (selected, pod.status_of(&selected.container.name)))
        .filter(|(_, status)| status.is_none_or(|status| status.is_waiting() && status.image_id.is_empty()))
        .collect();
    // Before Kubernetes 1.32, the message of a back-off leaves out the cause.
    let is_refusal = |message: &str| {
        proxy.is_unreachable(message) || (message.starts_with("Back-off") && !message.contains("ErrImagePull"))
    };
    let mut failures = waiting.iter().filter_map(|(_, status)| (*status)?.pull_failure());
    if !pod.is_live() || !failures.any(|failure| is_refusal(&failure.message)) {
        return None;
    }
    let metadata = json!({"resourceVersion": pod.resource_version(), "annotations": {REWRITE_ANNOTATION: "false"}});
    let mut patch = json!({"metadata": metadata});
    for kind in [ContainerKind::Init, ContainerKind::Main] {
        let of_kind = waiting.iter().filter(|(selected, _)| selected.kind == kind);
        let images: Vec<_> = of_kind.map(|(it, _)| json!({"name": it.container.name, "image": it.written})).collect();
        if !images.is_empty() {
            patch["spec"][kind.field()] = images.into();
        }
    }
    Some(patch)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::selection::Rules;

    fn restored(message: &str) -> Option<Value> {
        let pod = json!({
            "spec": {"containers": [{"name": "up", "image": "localhost:7439/a"}, {"name": "stuck", "image": "localhost:7439/b"}]},
            "status": {"containerStatuses": [
                {"name": "up", "state": {"running": {}}},
                {"name": "stuck", "state": {"waiting": {"reason": "ErrImagePull", "message": message}}},
            ]},
        });
        let (pod, rules) = (serde_json::from_value(pod).unwrap(), Rules::new(7439, "kuik", &[]));
        patch(&rules.proxy, &pod, &rules.select("shop", &pod, |_| false)).map(|patch| patch["spec"].clone())
    }

    #[test]
    fn only_a_refused_connection_restores_and_only_what_has_not_started() {
        let stuck = json!({"containers": [{"name": "stuck", "image": "b"}]});
        assert_eq!(restored("dial tcp [::1]:7439: connect: connection refused"), Some(stuck));
        assert_eq!(restored("localhost:7439/b: 502: r.example is unreachable: Connection refused"), None);
    }
}
