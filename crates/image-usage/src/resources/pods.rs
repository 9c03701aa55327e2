//! Turns a resource into the pods that it describes. Nothing here does I/O.

use std::collections::BTreeMap;

use kube::core::ObjectMeta;
use kuik_core::yaml;
use serde_json::{Value, json};

use super::{Rules, rules::Rule};
use crate::{
    images,
    pods::{Pod, PodSpec},
};

impl Rules {
    /// The pods that a resource of any kind describes. Each names at least one image.
    ///
    /// The caller must have bounded the depth of `resource`.
    pub fn pods_in(&self, resource: &Value) -> Vec<Pod> {
        let api_version = resource["apiVersion"].as_str().unwrap_or_default();
        let (group, _version) = api_version.split_once('/').unwrap_or_default();
        let kind = resource["kind"].as_str().unwrap_or_default();
        if kind == "List" {
            let items = resource["items"].as_array().into_iter().flatten();
            return items.flat_map(|item| self.pods_in(item)).collect();
        }

        let mut pods = pods_by_shape(resource, &Value::Null);
        for rule in self.of_kind(group, kind) {
            pods.extend(pod_by_rule(rule, resource));
            for pod in &mut pods {
                pod.spec.drop_images(is_parameter);
                let labels = pod.metadata.labels.get_or_insert_default();
                labels.extend(labels_by_rule(rule, resource));
            }
        }
        pods.retain(names_an_image);

        // What the resource's own annotation lists is pulled with the secrets of its first pod.
        if pods.is_empty() {
            pods.push(Pod::default());
        }
        if (group, kind) != ("", "Pod") {
            images::inherit_listed(&metadata_of(&resource["metadata"]), &mut pods[0]);
        }
        pods.retain(names_an_image);
        pods
    }
}

fn names_an_image(pod: &Pod) -> bool {
    images::slots(pod).next().is_some()
}

/// Tekton fills in `$(…)`, and Argo `{{…}}`, only when they run something.
fn is_parameter(image: &str) -> bool {
    image.contains("$(") || image.contains("{{")
}

/// `metadata` is what stands beside `value`, as a template's does beside its spec.
fn pods_by_shape(value: &Value, metadata: &Value) -> Vec<Pod> {
    match value {
        Value::Object(_) if value["containers"].is_array() => {
            let Ok((spec, _unknown_fields)) = yaml::typed::<PodSpec>(value.clone()) else {
                // It has the name of a pod's field, and is something else.
                return Vec::new();
            };
            vec![Pod {
                metadata: metadata_of(metadata),
                spec,
                ..Pod::default()
            }]
        }
        Value::Object(fields) => {
            // A status may keep earlier templates, of which no pod will come.
            let wanted = fields.iter().filter(|(key, _)| *key != "status");
            wanted
                .flat_map(|(_, field)| pods_by_shape(field, &value["metadata"]))
                .collect()
        }
        Value::Array(items) => items
            .iter()
            .flat_map(|item| pods_by_shape(item, &Value::Null))
            .collect(),
        _ => Vec::new(),
    }
}

/// A pod with a container for each image in the rule's fields, named after its field.
fn pod_by_rule(rule: &Rule, resource: &Value) -> Option<Pod> {
    let mut containers = Vec::new();
    for path in &rule.images {
        for image in path.texts_in(resource) {
            containers.push(json!({"name": path.label(), "image": image}));
        }
    }
    let mut secrets = Vec::new();
    if let Some(path) = &rule.pull_secrets {
        secrets.extend(path.texts_in(resource).map(|name| json!({"name": name})));
    }
    let account = rule.service_account_name.as_ref();
    let spec = json!({
        "containers": containers,
        "imagePullSecrets": secrets,
        "serviceAccountName": account.and_then(|path| path.texts_in(resource).next()),
    });
    pods_by_shape(&spec, &Value::Null).pop()
}

fn labels_by_rule(rule: &Rule, resource: &Value) -> BTreeMap<String, String> {
    let Some(path) = &rule.pod_labels else {
        return BTreeMap::new();
    };
    path.values_in(resource).flat_map(texts_of).collect()
}

fn metadata_of(metadata: &Value) -> ObjectMeta {
    ObjectMeta {
        labels: Some(texts_of(&metadata["labels"])),
        annotations: Some(texts_of(&metadata["annotations"])),
        ..ObjectMeta::default()
    }
}

/// The entries of a map whose values are text.
fn texts_of(map: &Value) -> BTreeMap<String, String> {
    let entries = map.as_object().into_iter().flatten();
    entries
        .filter_map(|(key, value)| Some((key.clone(), value.as_str()?.to_owned())))
        .collect()
}
