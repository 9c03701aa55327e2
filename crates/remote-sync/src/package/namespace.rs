//! Moves an object to the target namespace, with its references to the package's other objects.

use kuik_core::names::{MAX_LABEL_LEN, is_object_name};
use serde_json::Value;

use super::object::{Id, Stage};

pub fn is_namespace_name(name: &str) -> bool {
    is_object_name(name) && name.len() <= MAX_LABEL_LEN && !name.contains('.')
}

/// `is_in_package` is given a kind of the core group, and the namespace and name in a reference.
pub fn move_object(
    object: &mut Value,
    id: &Id,
    namespace: &str,
    is_in_package: impl Fn(&str, &str, &str) -> bool,
) {
    if id.is_namespace() {
        object["metadata"]["name"] = namespace.into();
    } else if !is_known_to_be_global(id) {
        object["metadata"]["namespace"] = namespace.into();
    }

    let follow = |reference: Option<&mut Value>, kind: &str| {
        if let Some(reference) = reference
            && let Some(name) = reference["name"].as_str()
            && let Some(written) = reference["namespace"].as_str()
            && is_in_package(kind, written, name)
        {
            reference["namespace"] = namespace.into();
        }
    };
    match id.group.as_str() {
        "rbac.authorization.k8s.io" => {
            for subject in items_of(object, "subjects") {
                if subject["kind"] == "ServiceAccount" {
                    follow(Some(subject), "ServiceAccount");
                }
            }
        }
        "admissionregistration.k8s.io" => {
            for webhook in items_of(object, "webhooks") {
                follow(webhook.pointer_mut("/clientConfig/service"), "Service");
            }
        }
        "apiregistration.k8s.io" => follow(object.pointer_mut("/spec/service"), "Service"),
        "apiextensions.k8s.io" => {
            let service = object.pointer_mut("/spec/conversion/webhook/clientConfig/service");
            follow(service, "Service");
        }
        _ => {}
    }
}

/// Only the target knows every kind's scope, and it ignores a namespace where there is none. This
/// keeps the output of `render` tidy.
fn is_known_to_be_global(id: &Id) -> bool {
    matches!(id.stage(), Stage::Definitions | Stage::Webhooks)
        || (id.group.ends_with(".k8s.io")
            && (id.kind.starts_with("ClusterRole") || id.kind.ends_with("Class")))
}

fn items_of<'a>(object: &'a mut Value, field: &str) -> impl Iterator<Item = &'a mut Value> {
    object
        .get_mut(field)
        .and_then(Value::as_array_mut)
        .into_iter()
        .flatten()
}
