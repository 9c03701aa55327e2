//! Asks the API server what admission would make of a new pod. Nothing is created.

use cache_client::route::{Cover, EXPLAIN_ANNOTATION, Explanation, Labels, Scope, Settings};
use controller_kit::describe;
use image_usage::{images, pods::Pod};
use kube::{
    Api,
    api::{ApiResource, DynamicObject, GroupVersionKind, PostParams},
    core::Request,
};
use kuik_core::rewrite::{MANAGED_LABEL, MOVES_ANNOTATION, REWRITE_ANNOTATION};
use serde_json::{Map, Value, json};

use crate::cluster::Cluster;

/// The causes that a caller without the cluster's rights cannot tell apart.
pub const UNANSWERED: &str = "the cache's webhook did not answer a dry-run pod: it is down, or \
                              leaves this namespace out";

/// The object that a new pod would be made from: a workload, or a pod whose template is not at
/// hand.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Origin {
    pub namespace: String,
    pub kind: String,
    pub name: String,
    /// Only its operator knows the whole pod of a custom resource. These are that pod's labels.
    pub custom_labels: Option<Labels>,
}

/// The pod as admitted, or why that could not be found out.
pub type Admitted = Result<Pod, String>;

/// The webhook marks every pod that it may rewrite.
pub fn was_seen_by_webhook(pod: &Pod) -> bool {
    pod.label(MANAGED_LABEL).is_some()
}

/// What the webhook has said of one image of a dry-run pod.
pub fn explained_cover(namespace: &str, admitted: &Admitted, written: &str) -> Cover {
    let pod = match admitted {
        Ok(pod) => pod,
        Err(why) => return Cover::Unchecked(why.clone()),
    };
    if let Some(explanation) = Explanation::on(pod) {
        return explanation.cover(written);
    }
    // The webhook is not called for a pod that opts out.
    let scope = Settings::default().pod_scope(namespace, None, pod);
    match scope {
        Scope::Ignored(why) => Cover::NotServed(why.to_string()),
        _ => Cover::Unchecked(UNANSWERED.into()),
    }
}

/// Admits a pod like those of `origin`.
pub async fn pod_of(cluster: &Cluster, origin: &Origin) -> Admitted {
    if let Some(labels) = &origin.custom_labels {
        return labelled_pod(cluster, &origin.namespace, labels).await;
    }
    let group = match origin.kind.as_str() {
        "Pod" => "",
        "Job" | "CronJob" => "batch",
        _ => "apps",
    };
    let resource = ApiResource::from_gvk(&GroupVersionKind::gvk(group, "v1", &origin.kind));
    let api =
        Api::<DynamicObject>::namespaced_with(cluster.client.clone(), &origin.namespace, &resource);
    let object = api
        .get(&origin.name)
        .await
        .map_err(|error| unchecked(&error))?;
    let pod = new_pod(&origin.kind, json!(object));
    admit(cluster, &origin.namespace, &pod).await
}

/// Admits a pod that even the restricted Pod Security Standard allows.
pub async fn any_pod(cluster: &Cluster, namespace: &str) -> Admitted {
    labelled_pod(cluster, namespace, &Labels::new()).await
}

async fn labelled_pod(cluster: &Cluster, namespace: &str, labels: &Labels) -> Admitted {
    let least = json!({"cpu": "10m", "memory": "16Mi"});
    let container = json!({
        "name": "probe",
        "image": "registry.invalid/probe:1",
        "resources": {"requests": least, "limits": least},
        "securityContext": {
            "allowPrivilegeEscalation": false,
            "runAsNonRoot": true,
            "capabilities": {"drop": ["ALL"]},
            "seccompProfile": {"type": "RuntimeDefault"},
        },
    });
    let pod = json!({"metadata": {"labels": labels}, "spec": {"containers": [container]}});
    admit(cluster, namespace, &new_pod("Pod", pod)).await
}

async fn admit(cluster: &Cluster, namespace: &str, pod: &Value) -> Admitted {
    let params = PostParams {
        dry_run: true,
        ..PostParams::default()
    };
    let request = Request::new(format!("/api/v1/namespaces/{namespace}/pods"))
        .create(&params, pod.to_string().into());
    let request = request.map_err(|error| unchecked(&kube::Error::BuildRequest(error)))?;
    cluster
        .client
        .request(request)
        .await
        .map_err(|error| unchecked(&error))
}

fn unchecked(error: &kube::Error) -> String {
    format!(
        "whether the webhook answers could not be checked with a dry-run pod: {}",
        describe(error)
    )
}

/// The pod that the controller of `object` would create next.
fn new_pod(kind: &str, object: Value) -> Value {
    let mut template = match kind {
        "Pod" => as_first_written(object.clone()),
        "CronJob" => object["spec"]["jobTemplate"]["spec"]["template"].clone(),
        _ => object["spec"]["template"].clone(),
    };
    let mut spec = template["spec"].take();
    add_claim_volumes(&mut spec, &object["spec"]["volumeClaimTemplates"]);

    // The marks of an earlier admission would pass for the webhook's answer to this one.
    let mut labels = fields_of(&template["metadata"]["labels"]);
    labels.remove(MANAGED_LABEL);
    let mut annotations = fields_of(&template["metadata"]["annotations"]);
    annotations.remove(REWRITE_ANNOTATION);
    annotations.remove(MOVES_ANNOTATION);
    annotations.insert(EXPLAIN_ANNOTATION.into(), "".into());

    json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"generateName": "kuik-dry-run-", "labels": labels, "annotations": annotations},
        "spec": spec,
    })
}

fn fields_of(object: &Value) -> Map<String, Value> {
    object.as_object().cloned().unwrap_or_default()
}

/// A StatefulSet's containers mount volumes that only its claim templates declare.
fn add_claim_volumes(spec: &mut Value, claim_templates: &Value) {
    for claim in claim_templates.as_array().into_iter().flatten() {
        let name = &claim["metadata"]["name"];
        let mut volumes = spec["volumes"].as_array().cloned().unwrap_or_default();
        volumes.retain(|volume| volume["name"] != *name);
        volumes.push(json!({"name": name, "persistentVolumeClaim": {"claimName": name}}));
        spec["volumes"] = volumes.into();
    }
}

/// A live pod with its original images, and without what the scheduler and admission have added.
fn as_first_written(mut pod: Value) -> Value {
    let parsed: Pod = serde_json::from_value(pod.clone()).unwrap_or_default();
    for named in images::named_by(&parsed) {
        if let Some(pointer) = named.slot.place.pointer()
            && let Some(image) = pod.pointer_mut(&pointer)
        {
            *image = named.written.into();
        }
    }
    if let Some(spec) = pod["spec"].as_object_mut() {
        for field in [
            "nodeName",
            "ephemeralContainers",
            "priority",
            "preemptionPolicy",
            "overhead",
        ] {
            spec.remove(field);
        }
    }
    pod
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_live_pod_loses_the_marks_that_would_pass_for_the_webhooks_answer() {
        let live = json!({
            "metadata": {"name": "web", "labels": {"app": "web", MANAGED_LABEL: "true"}},
            "spec": {
                "nodeName": "a",
                "containers": [{"name": "c", "image": "localhost:7439/nginx:1"}],
            },
        });
        let new = new_pod("Pod", live);
        assert_eq!(new["metadata"]["labels"], json!({"app": "web"}));
        assert_eq!(
            new["spec"],
            json!({"containers": [{"name": "c", "image": "nginx:1"}]})
        );
    }

    #[test]
    fn a_stateful_set_gets_the_volumes_of_its_claims() {
        let claims = json!([{"metadata": {"name": "data"}}]);
        let new = new_pod(
            "StatefulSet",
            json!({"spec": {"template": {"spec": {}}, "volumeClaimTemplates": claims}}),
        );
        assert_eq!(
            new["spec"]["volumes"],
            json!([{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}])
        );
    }
}
