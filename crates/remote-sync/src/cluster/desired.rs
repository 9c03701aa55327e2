//! Turns an object of a package into the body of a server-side apply. Nothing here does I/O.
//!
//! Manifests are written for `kubectl apply`, which forgives a few things that server-side apply
//! refuses, or would fight over with Kubernetes' own controllers.

use std::collections::HashSet;

use base64::{Engine, prelude::BASE64_STANDARD};
use controller_kit::watch::Key;
use kuik_core::api::sync::{IgnoredFields, OWNER_ANNOTATION};
use serde_json::{Map, Value};

use crate::package::Id;

/// The object with its owner annotation. Its namespace is left to the request's path.
pub fn body(mut object: Value, id: &Id, owner: &Key) -> Value {
    object["metadata"]["annotations"][OWNER_ANNOTATION] = owner.to_string().into();
    remove(&mut object, "/metadata/namespace");
    if let Some(Value::Array(finalizers)) = object.pointer_mut("/metadata/finalizers") {
        let mut seen = HashSet::new();
        finalizers.retain(|finalizer| seen.insert(finalizer.clone()));
    }

    match (id.group.as_str(), id.kind.as_str()) {
        ("", "Secret") => move_string_data(&mut object),
        ("", "ServiceAccount") => remove_if_blank(&mut object, "/secrets"),
        ("", "Service") => remove_if_blank(&mut object, "/spec/clusterIP"),
        ("", "PersistentVolumeClaim") => remove_if_blank(&mut object, "/spec/volumeName"),
        ("rbac.authorization.k8s.io", "ClusterRole") if object["aggregationRule"].is_object() => {
            remove(&mut object, "/rules")
        }
        ("apiregistration.k8s.io", _) => remove_if_blank(&mut object, "/spec/caBundle"),
        ("apiextensions.k8s.io", _) => remove_if_blank(
            &mut object,
            "/spec/conversion/webhook/clientConfig/caBundle",
        ),
        ("admissionregistration.k8s.io", _) => {
            let webhooks = object.get_mut("webhooks").and_then(Value::as_array_mut);
            for webhook in webhooks.into_iter().flatten() {
                remove_if_blank(webhook, "/clientConfig/caBundle");
            }
        }
        ("" | "apps" | "batch", _) => drop_overridden_variables(&mut object),
        _ => {}
    }
    object
}

/// The API server turns `stringData` into `data` after it has noted who owns what. So a key that
/// was sent that way would belong to nobody, and never be removed.
fn move_string_data(secret: &mut Value) {
    let Some(texts) = secret["stringData"].as_object() else {
        return;
    };
    let encode = |(key, text): (&String, &Value)| {
        Some((key.clone(), BASE64_STANDARD.encode(text.as_str()?).into()))
    };
    // What is not text is left for the API server to refuse.
    let Some(mut encoded) = texts.iter().map(encode).collect::<Option<Map<_, _>>>() else {
        return;
    };
    match &mut secret["data"] {
        Value::Object(data) => data.append(&mut encoded),
        data @ Value::Null => *data = encoded.into(),
        _ => return,
    }
    remove(secret, "/stringData");
}

/// Removes a placeholder for what a controller fills in. `Cg==` is a line break.
fn remove_if_blank(object: &mut Value, pointer: &str) {
    let is_blank = match object.pointer(pointer) {
        Some(Value::String(text)) => text.is_empty() || text == "Cg==",
        Some(Value::Array(items)) => items.is_empty(),
        Some(value) => value.is_null(),
        None => false,
    };
    if is_blank {
        remove(object, pointer);
    }
}

/// Charts often set a variable twice, and server-side apply refuses that. An earlier one is dropped
/// unless it has an effect: something refers to it, or the last may turn out to have no value.
fn drop_overridden_variables(value: &mut Value) {
    if let Some(Value::Array(variables)) = value.get_mut("env") {
        let texts: String = variables
            .iter()
            .filter_map(|variable| variable["value"].as_str())
            .collect();
        let mut overriding = HashSet::new();
        variables.reverse();
        variables.retain(|variable| {
            let name = variable["name"].as_str().unwrap_or_default();
            if overriding.contains(name) {
                return texts.contains(&format!("$({name})"));
            }
            let mut sources = variable["valueFrom"].as_object().into_iter().flatten();
            if !sources.any(|(_, source)| source["optional"] == true) {
                overriding.insert(name.to_owned());
            }
            true
        });
        variables.reverse();
    }
    match value {
        Value::Object(fields) => fields.values_mut().for_each(drop_overridden_variables),
        Value::Array(items) => items.iter_mut().for_each(drop_overridden_variables),
        _ => {}
    }
}

/// The JSON pointers that these rules leave out of an object's drift.
pub fn ignored_pointers<'a>(rules: &'a [IgnoredFields], id: &Id) -> Vec<&'a str> {
    let matches = |wanted: &Option<String>, actual| wanted.as_ref().is_none_or(|w| w == actual);
    rules
        .iter()
        .filter(|rule| {
            matches(&rule.kind, &id.kind)
                && matches(&rule.namespace, &id.namespace)
                && matches(&rule.name, &id.name)
        })
        .flat_map(|rule| &rule.paths)
        .map(String::as_str)
        .collect()
}

/// Gives a field of `body` the value that it has in the cluster. To leave the field out instead
/// would remove it, while nobody else has set it.
pub fn keep_live_value(body: &mut Value, live: &Value, pointer: &str) {
    let owner = body["metadata"]["annotations"][OWNER_ANNOTATION].clone();
    match (body.pointer_mut(pointer), live.pointer(pointer)) {
        (Some(field), Some(value)) => *field = value.clone(),
        (Some(_), None) => remove(body, pointer),
        (None, _) => {}
    }
    body["metadata"]["annotations"][OWNER_ANNOTATION] = owner;
}

/// Removes the field of a map that a JSON pointer names, if it is there.
pub fn remove(object: &mut Value, pointer: &str) {
    if let Some((parent, key)) = pointer.rsplit_once('/')
        && let Some(Value::Object(fields)) = object.pointer_mut(parent)
    {
        fields.remove(&unescape(key));
    }
}

/// The key that one part of a JSON pointer stands for.
pub fn unescape(part: &str) -> String {
    part.replace("~1", "/").replace("~0", "~")
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::package::Release;

    fn body_of(api_version: &str, kind: &str, fields: &str) -> Value {
        let yaml =
            format!("{{apiVersion: {api_version}, kind: {kind}, metadata: {{name: a}}, {fields}}}");
        let release = Release::of_yaml(&yaml);
        let object = &release.objects()[0];
        body(object.to_value(), &object.id, &Key::new("fleet", "web"))
    }

    #[test]
    fn string_data_wins_over_data_as_it_does_in_the_api_server() {
        let secret = body_of(
            "v1",
            "Secret",
            "data: {a: YQ==, b: Yg==}, stringData: {b: c}",
        );
        assert_eq!(secret["data"], json!({"a": "YQ==", "b": "Yw=="}));
        assert_eq!(secret.get("stringData"), None);
    }

    #[test]
    fn an_overridden_variable_is_dropped_only_if_it_has_no_effect() {
        let variables = "[{name: A, value: a}, {name: PATH, value: /bin}, {name: B, value: b}, \
                         {name: A, value: last}, {name: PATH, value: '$(PATH):/opt'}, \
                         {name: B, valueFrom: {secretKeyRef: {optional: true}}}]";
        let pod = body_of("v1", "Pod", &format!("env: {variables}"));
        let kept = pod["env"].as_array().unwrap().iter();
        let names: Vec<_> = kept.map(|variable| &variable["name"]).collect();
        assert_eq!(names, ["PATH", "B", "A", "PATH", "B"]);
    }

    #[test]
    fn only_placeholders_are_left_to_controllers() {
        let webhooks =
            "webhooks: [{clientConfig: {caBundle: Cg==}}, {clientConfig: {caBundle: YQ==}}]";
        let kind = "ValidatingWebhookConfiguration";
        assert_eq!(
            body_of("admissionregistration.k8s.io/v1", kind, webhooks)["webhooks"],
            json!([{"clientConfig": {}}, {"clientConfig": {"caBundle": "YQ=="}}])
        );
        let role = body_of("rbac.authorization.k8s.io/v1", "ClusterRole", "rules: []");
        assert_eq!(role["rules"], json!([]));
    }
}
