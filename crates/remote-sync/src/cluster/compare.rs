//! Compares an object in a cluster with what was meant. Nothing here does I/O.

use std::{
    collections::BTreeSet,
    hash::{DefaultHasher, Hash, Hasher},
};

use serde_json::Value;

/// Stands for an object as it was at one time, but for its status and the server's bookkeeping.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Fingerprint(u64);

impl Fingerprint {
    pub fn of(live: &Value) -> Self {
        let mut hasher = DefaultHasher::new();
        for holder in [live, &live["metadata"]] {
            for (key, field) in holder.as_object().into_iter().flatten() {
                if !matches!(
                    key.as_str(),
                    "metadata" | "status" | "resourceVersion" | "managedFields"
                ) {
                    (key, field).hash(&mut hasher);
                }
            }
        }
        Self(hasher.finish())
    }
}

/// The JSON pointers of the fields of `meant` that `actual` does not have with that value.
///
/// `actual` may have more, and leaves out what is empty. It may also spell a value in another way,
/// so a difference does not prove that a write has failed.
pub fn differences(meant: &Value, actual: &Value) -> BTreeSet<String> {
    let mut found = BTreeSet::new();
    collect(meant, actual, &mut Vec::new(), &mut found);
    found
}

fn collect(meant: &Value, actual: &Value, path: &mut Vec<String>, found: &mut BTreeSet<String>) {
    match meant {
        Value::Null => {}
        Value::Object(fields) => {
            for (key, field) in fields {
                path.push(key.replace('~', "~0").replace('/', "~1"));
                collect(field, &actual[key], path, found);
                path.pop();
            }
        }
        Value::Array(items) => {
            let others = actual.as_array().map_or(&[][..], Vec::as_slice);
            for (index, item) in items.iter().enumerate() {
                let is_namesake =
                    |other: &&Value| item["name"].is_string() && other["name"] == item["name"];
                let at_index = &actual[index];
                let counterpart = match others.iter().find(|other| *other == item) {
                    Some(same) => same,
                    None if is_namesake(&at_index) => at_index,
                    None => others.iter().find(is_namesake).unwrap_or(at_index),
                };
                path.push(index.to_string());
                collect(item, counterpart, path, found);
                path.pop();
            }
        }
        _ => {
            let is_empty = *meant == false || *meant == 0 || meant == "";
            let is_left_out = is_empty && actual.is_null();
            if meant != actual && !is_left_out {
                found.insert(format!("/{}", path.join("/")));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn additions_order_and_empty_values_are_no_difference() {
        let meant = json!({
            "paused": false,
            "a/b": "new",
            "containers": [{"name": "web", "image": "web:2", "args": ["-v"]}],
        });
        let actual = json!({
            "a/b": "old",
            "added": 1,
            "containers": [{"name": "proxy"}, {"name": "web", "image": "web:1", "args": ["-q", "-v"]}],
        });
        let found = Vec::from_iter(differences(&meant, &actual));
        assert_eq!(found, ["/a~1b", "/containers/0/image"]);
    }

    #[test]
    fn a_new_status_leaves_the_fingerprint() {
        let of = |label: &str, version: &str| {
            let metadata = json!({"labels": {"a": label}, "resourceVersion": version});
            Fingerprint::of(&json!({"metadata": metadata, "status": {"seen": version}}))
        };
        assert!(of("a", "1") == of("a", "2"));
        assert!(of("a", "1") != of("b", "1"));
    }
}
