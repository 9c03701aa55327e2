//! What a target's pods say of an object that is not healthy: why a workload is stuck, and whether a
//! claim only waits for its first pod.

use serde_json::Value;

use super::api::{Cluster, escape};
use crate::package::Id;

const PODS_LOOKED_AT: usize = 50;
/// Every container waits for these on its way.
const USUAL_WAITS: [&str; 2] = ["ContainerCreating", "PodInitializing"];

/// The label selector of a workload's pods.
pub fn selector_of(object: &Value) -> Option<String> {
    object["spec"]["template"].as_object()?;
    let labels = object["spec"]["selector"]["matchLabels"].as_object()?;
    let term = |(key, value): (&String, &Value)| Some(format!("{key}={}", value.as_str()?));
    let terms: Vec<_> = labels.iter().map(term).collect::<Option<_>>()?;
    Some(terms.join(","))
}

/// Why one of these pods does not run, if that can be found out.
pub async fn find_cause(cluster: &Cluster, namespace: &str, selector: &str) -> Option<String> {
    let path = format!(
        "/api/v1/namespaces/{namespace}/pods?labelSelector={}&limit={PODS_LOOKED_AT}",
        escape(selector)
    );
    let listed: Value = cluster.get(&path).await.ok()??;
    let pods = listed["items"].as_array()?.iter();
    // The newest pods are those of the revision that is being tried.
    let causes = pods.filter_map(|pod| {
        Some((
            pod["metadata"]["creationTimestamp"].as_str(),
            cause_of(pod)?,
        ))
    });
    causes.max().map(|(_, cause)| cause)
}

/// This gives reasons only, since a message may quote a Secret's value.
fn cause_of(pod: &Value) -> Option<String> {
    let status = &pod["status"];
    let items = |field: &str| status[field].as_array().into_iter().flatten();
    if items("conditions").any(|condition| condition["reason"] == "Unschedulable") {
        return Some("a pod is Unschedulable".into());
    }
    let mut containers = items("initContainerStatuses").chain(items("containerStatuses"));
    containers.find_map(|container| {
        let name = container["name"].as_str()?;
        let state = &container["state"];
        match state["waiting"]["reason"].as_str() {
            Some(reason) if !USUAL_WAITS.contains(&reason) => {
                Some(format!("the container {name} is in {reason}"))
            }
            None if state["running"].is_object() && container["ready"] == false => {
                Some(format!("the container {name} runs, and is not ready"))
            }
            _ => None,
        }
    })
}

/// Whether an unbound claim is as it should be: its class binds only once a pod needs it, and no pod
/// does. If our credentials may not find that out, it is not.
pub async fn is_claim_idle(cluster: &Cluster, claim: &Id, class: &str) -> kube::Result<bool> {
    let class_path = format!("/apis/storage.k8s.io/v1/storageclasses/{}", escape(class));
    let class = cluster
        .get_if_allowed(&class_path)
        .await?
        .unwrap_or_default();
    if class["volumeBindingMode"] != "WaitForFirstConsumer" {
        return Ok(false);
    }

    let pods_path = format!(
        "/api/v1/namespaces/{}/pods?fieldSelector=status.phase%3DPending",
        claim.namespace
    );
    let listed = cluster
        .get_if_allowed(&pods_path)
        .await?
        .unwrap_or_default();
    let Some(pods) = listed["items"].as_array() else {
        return Ok(false);
    };
    let mut volumes = pods
        .iter()
        .filter_map(|pod| pod["spec"]["volumes"].as_array())
        .flatten();
    Ok(!volumes.any(|volume| volume["persistentVolumeClaim"]["claimName"] == claim.name))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_pod_that_is_only_starting_is_no_cause() {
        let cause = |state: Value| {
            let container = json!({"name": "web", "ready": false, "state": state});
            cause_of(&json!({"status": {"containerStatuses": [container]}}))
        };
        assert_eq!(
            cause(json!({"waiting": {"reason": "ContainerCreating"}})),
            None
        );
        assert_eq!(
            cause(json!({"waiting": {"reason": "CrashLoopBackOff"}})).unwrap(),
            "the container web is in CrashLoopBackOff"
        );
        assert!(
            cause(json!({"running": {}}))
                .unwrap()
                .ends_with("not ready")
        );
    }
}
