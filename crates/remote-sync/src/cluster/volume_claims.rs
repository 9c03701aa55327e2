//! Tells a claim that waits for its first pod from one that cannot be bound.

use controller_kit::has_code;
use serde_json::Value;

use super::api::{Cluster, escape};
use crate::package::Id;

/// Whether an unbound claim is as it should be: its class binds only once a pod needs it, and no pod
/// does. If our credentials may not find that out, it is not.
pub async fn is_idle(cluster: &Cluster, claim: &Id, class: &str) -> kube::Result<bool> {
    let class_path = format!("/apis/storage.k8s.io/v1/storageclasses/{}", escape(class));
    let class = read_if_allowed(cluster, &class_path).await?;
    if class["volumeBindingMode"] != "WaitForFirstConsumer" {
        return Ok(false);
    }

    let pods_path = format!(
        "/api/v1/namespaces/{}/pods?fieldSelector=status.phase%3DPending",
        claim.namespace
    );
    let listed = read_if_allowed(cluster, &pods_path).await?;
    let Some(pods) = listed["items"].as_array() else {
        return Ok(false);
    };
    let mut volumes = pods
        .iter()
        .filter_map(|pod| pod["spec"]["volumes"].as_array())
        .flatten();
    Ok(!volumes.any(|volume| volume["persistentVolumeClaim"]["claimName"] == claim.name))
}

/// Gives null for what is absent or forbidden.
async fn read_if_allowed(cluster: &Cluster, path: &str) -> kube::Result<Value> {
    match cluster.get(path).await {
        Ok(found) => Ok(found.unwrap_or_default()),
        Err(error) if has_code(&error, 403) => Ok(Value::Null),
        Err(error) => Err(error),
    }
}
