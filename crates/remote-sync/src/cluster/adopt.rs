//! Takes over the fields of kubectl and of former resources. Nothing here does I/O.
//!
//! Server-side apply removes a field only once no manager has it. kubectl, and a resource that has
//! been deleted or renamed, never come back to give theirs up. Other controllers keep theirs.

use serde_json::{Map, Value, json};

use super::ownership::MANAGER_PREFIX;
use crate::package::marks;

type Fields = Map<String, Value>;

/// No package has a status. The others are what `kubectl rollout` sets, and to undo a restart would
/// restart the pods a second time.
const ALWAYS_SPARED: [&str; 3] = [
    "/status",
    "/spec/template/metadata/annotations/kubectl.kubernetes.io~1restartedAt",
    "/spec/paused",
];

/// The merge patch that hands the fields of those managers to `manager`, if they have any.
///
/// kubectl keeps the marks that protect the object, and the fields at the JSON pointers `ignored`.
pub fn patch(live: &Value, manager: &str, ignored: &[&str]) -> Option<Value> {
    let is_ours = |entry: &Value| entry["manager"] == manager && entry["operation"] == "Apply";
    let entries = live["metadata"]["managedFields"].as_array()?;
    if entries.iter().all(is_ours) {
        return None;
    }

    let spared = spared_paths(live, ignored);
    let takes_from_kubectl = !marks::keeps_fields_of_kubectl(live);
    let mut staying = Vec::new();
    let mut ours = Fields::new();
    let mut takes_any = false;
    for entry in entries {
        let is_of_kubectl = is_of(entry, "kubectl") && takes_from_kubectl;
        if !is_of_kubectl && !is_of(entry, MANAGER_PREFIX) {
            staying.push(entry.clone());
            continue;
        }
        let mut fields = entry["fieldsV1"].as_object().cloned().unwrap_or_default();
        let mut kept = Fields::new();
        if is_of_kubectl {
            for path in &spared {
                move_branch(&mut fields, &mut kept, path);
            }
        }
        if !kept.is_empty() {
            let mut entry = entry.clone();
            entry["fieldsV1"] = kept.into();
            staying.push(entry);
        }
        takes_any |= !fields.is_empty() && !is_ours(entry);
        for (key, children) in &fields {
            // What was applied as a Secret's `stringData` is stored as its `data`.
            let is_string_data = key == "f:stringData" && live["kind"] == "Secret";
            let key = if is_string_data { "f:data" } else { key };
            add(&mut ours, key, children);
        }
    }
    if !takes_any {
        return None;
    }

    staying.push(json!({
        "manager": manager,
        "operation": "Apply",
        "apiVersion": live["apiVersion"],
        "fieldsType": "FieldsV1",
        "fieldsV1": ours,
    }));
    let version = &live["metadata"]["resourceVersion"];
    Some(json!({"metadata": {"resourceVersion": version, "managedFields": staying}}))
}

/// Each of kubectl's commands is a manager of its own, such as `kubectl-patch`.
fn is_of(entry: &Value, prefix: &str) -> bool {
    let manager = entry["manager"].as_str().unwrap_or_default();
    entry["subresource"].is_null() && manager.starts_with(prefix)
}

/// The paths of the fields that kubectl keeps, as a set of fields spells them.
fn spared_paths(live: &Value, ignored: &[&str]) -> Vec<Vec<String>> {
    let mut paths = Vec::new();
    for pointer in ALWAYS_SPARED.iter().chain(ignored) {
        let keys = pointer.split('/').skip(1);
        let unescaped = keys.map(super::desired::unescape);
        paths.push(unescaped.map(|key| format!("f:{key}")).collect());
    }
    for field in ["annotations", "labels"] {
        for (key, _) in live["metadata"][field].as_object().into_iter().flatten() {
            if marks::is_protection(key) {
                let path = ["metadata", field, key];
                paths.push(path.map(|key| format!("f:{key}")).into());
            }
        }
    }
    paths
}

/// Moves the branch at `path` between sets of fields. A set knows the items of a list by key and not
/// by position, so a path into a list moves the whole list.
fn move_branch(from: &mut Fields, to: &mut Fields, path: &[String]) {
    let Some((key, rest)) = path.split_first() else {
        return;
    };
    let Some(Value::Object(children)) = from.get_mut(key) else {
        return;
    };
    let has_named_children = children.keys().any(|child| child.starts_with("f:"));
    if rest.is_empty() || !has_named_children {
        if let Some(branch) = from.remove(key) {
            add(to, key, &branch);
        }
        return;
    }

    let mut moved = Fields::new();
    move_branch(children, &mut moved, rest);
    if children.is_empty() {
        from.remove(key);
    }
    if !moved.is_empty() {
        add(to, key, &moved.into());
    }
}

/// Adds a branch to a set of fields. There, `{}` is a field itself, and so is one with the key `.`.
fn add(fields: &mut Fields, key: &str, added: &Value) {
    let (Some(Value::Object(known)), Some(added)) = (fields.get_mut(key), added.as_object()) else {
        fields.insert(key.into(), added.clone());
        return;
    };
    if known.is_empty() != added.is_empty() {
        known.insert(".".into(), json!({}));
    }
    for (key, children) in added {
        add(known, key, children);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const US: &str = "remoterootsync-fleet-web";

    fn entry(manager: &str, operation: &str, data: Value) -> Value {
        json!({"manager": manager, "operation": operation, "fieldsV1": {"f:data": data}})
    }

    #[test]
    fn kubectl_keeps_a_mark_and_an_ignored_field_and_loses_the_rest_once() {
        let mut edit = entry(
            "kubectl-edit",
            "Update",
            json!({"f:added": {}, "f:tuned": {}}),
        );
        edit["fieldsV1"]["f:metadata"] = json!({"f:labels": {"f:sync.kuik.dev/prune": {}}});
        let labels = json!({"sync.kuik.dev/prune": "disabled"});
        let mut live = json!({"metadata": {"labels": labels, "managedFields": [edit]}});
        let ignored = ["/data/tuned"];

        let entries = patch(&live, US, &ignored).unwrap()["metadata"]["managedFields"].take();
        edit["fieldsV1"]["f:data"] = json!({"f:tuned": {}});
        assert_eq!(entries[0], edit);
        assert_eq!(entries[1]["fieldsV1"], json!({"f:data": {"f:added": {}}}));
        live["metadata"]["managedFields"] = entries;
        assert_eq!(patch(&live, US, &ignored), None);

        assert!(patch(&live, US, &[]).is_some());
        live["metadata"]["labels"]["kustomize.toolkit.fluxcd.io/ssa"] = "merge".into();
        assert_eq!(patch(&live, US, &[]), None);
    }

    #[test]
    fn only_former_appliers_lose_their_fields() {
        let mut scaled = entry("kubectl", "Update", json!({"f:e": {}}));
        scaled["subresource"] = "scale".into();
        let staying = [entry("operator", "Apply", json!({"f:d": {}})), scaled];
        let mut entries = staying.to_vec();
        entries.push(entry(US, "Apply", json!({"f:a": {}})));
        assert_eq!(
            patch(&json!({"metadata": {"managedFields": entries}}), US, &[]),
            None
        );

        entries.push(entry("kubectl-client-side-apply", "Update", json!({})));
        entries.push(entry(
            "remoterootsync-fleet-old",
            "Apply",
            json!({"f:c": {}}),
        ));
        let patch = patch(&json!({"metadata": {"managedFields": entries}}), US, &[]).unwrap();
        let entries = patch["metadata"]["managedFields"].as_array().unwrap();
        assert_eq!(entries[..2], staying);
        assert_eq!(
            entries[2]["fieldsV1"],
            json!({"f:data": {".": {}, "f:a": {}, "f:c": {}}})
        );
    }
}
