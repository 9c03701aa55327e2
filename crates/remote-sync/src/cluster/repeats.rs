//! Lists in which two items have the same key, such as two variables of one name. Nothing here does
//! I/O.
//!
//! `kubectl apply` sends such a list as it is, and server-side apply refuses it. So a dry run is made
//! without the repeats, they are put back into its result, and that is written as an update.

use std::collections::HashSet;

use serde_json::{Value, json};

use crate::package::Id;

/// The lists of pods and accounts in which the API server accepts a repeat, and their items' keys.
const KEYS: [(&str, &str); 5] = [
    ("env", "name"),
    ("ports", "containerPort"),
    ("hostAliases", "ip"),
    ("imagePullSecrets", "name"),
    ("secrets", "name"),
];

/// Whether server-side apply would refuse the object for a repeat.
pub fn are_in(id: &Id, object: &Value) -> bool {
    matches!(id.group.as_str(), "" | "apps" | "batch") && has_repeat(object)
}

fn has_repeat(value: &Value) -> bool {
    match value {
        Value::Object(fields) => fields
            .iter()
            .any(|(name, field)| without_repeats(name, field).is_some() || has_repeat(field)),
        Value::Array(items) => items.iter().any(has_repeat),
        _ => false,
    }
}

/// The last item of each key, if the field is one of [`KEYS`] and has more than those.
fn without_repeats(name: &str, field: &Value) -> Option<Value> {
    let (_, key) = KEYS.iter().find(|(list, _)| *list == name)?;
    let items = field.as_array()?;
    let mut seen = HashSet::new();
    let is_last = |item: &&Value| {
        // The ports of a Service have another key, and cannot repeat.
        let protocol = item["protocol"].as_str().unwrap_or("TCP");
        let identity = json!([item[key], item["port"], protocol]);
        item.is_object() && seen.insert(identity)
    };
    let mut kept: Vec<_> = items.iter().rev().filter(is_last).cloned().collect();
    kept.reverse();
    (kept.len() < items.len()).then(|| kept.into())
}

pub fn remove(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            for (name, field) in fields {
                match without_repeats(name, field) {
                    Some(kept) => *field = kept,
                    None => remove(field),
                }
            }
        }
        Value::Array(items) => items.iter_mut().for_each(remove),
        _ => {}
    }
}

/// Gives `merged` each list of `written` that has a repeat. Containers are matched by name.
pub fn put_back(merged: &mut Value, written: &Value) {
    match (merged, written) {
        (Value::Object(merged), Value::Object(written)) => {
            for (name, field) in written {
                if without_repeats(name, field).is_some() {
                    merged.insert(name.clone(), field.clone());
                } else if let Some(merged) = merged.get_mut(name) {
                    put_back(merged, field);
                }
            }
        }
        (Value::Array(merged), Value::Array(written)) => {
            for item in written.iter().filter(|item| has_repeat(item)) {
                let is_same = |other: &&mut Value| other["name"] == item["name"];
                if let Some(same) = merged.iter_mut().find(is_same) {
                    put_back(same, item);
                }
            }
        }
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_lists_with_a_repeat_are_put_back() {
        let ports = json!([
            {"name": "http", "containerPort": 80},
            {"name": "metrics", "containerPort": 80, "protocol": "TCP"},
            {"name": "dns", "containerPort": 80, "protocol": "UDP"},
        ]);
        let env = json!([{"name": "A"}]);
        let written = json!({"containers": [{"name": "web", "ports": ports, "env": env}]});
        let mut merged = written.clone();
        remove(&mut merged);
        assert!(has_repeat(&written) && !has_repeat(&merged));
        assert_eq!(
            merged["containers"][0]["ports"],
            json!([ports[1], ports[2]])
        );

        let injected = json!([{"name": "A"}, {"name": "B"}]);
        let mut merged =
            json!({"containers": [{"name": "proxy"}, {"name": "web", "env": injected}]});
        put_back(&mut merged, &written);
        let web = json!({"name": "web", "ports": ports, "env": injected});
        assert_eq!(merged["containers"], json!([{"name": "proxy"}, web]));
        assert!(!has_repeat(
            &json!({"ports": [{"port": 80}, {"port": 443}]})
        ));
    }
}
