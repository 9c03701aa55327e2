//! Which RemoteRootSyncSet an object on a target belongs to.
//!
//! Each object carries its owner twice: in an annotation, and as the name of a field manager.

use anyhow::Result;
use controller_kit::watch::Key;
use futures::future::BoxFuture;
use kuik_core::{api::sync::OWNER_ANNOTATION, names};
use serde_json::Value;

use super::api::annotation;
use crate::package::{Id, marks};

pub const MANAGER_PREFIX: &str = "remoterootsync-";
const MAX_MANAGER_LEN: usize = 128;

/// Knows what other resources apply. An annotation alone is no proof, since it outlives its owner.
pub trait OtherOwners: Sync {
    /// Whether `owner` has applied the object that has this short UID, and still wants it.
    fn still_applies<'a>(
        &'a self,
        owner: &'a Key,
        id: &'a Id,
        uid: &'a str,
    ) -> BoxFuture<'a, Result<bool>>;
}

/// Says that an object is not written, because another resource has it.
pub fn conflict_phrase(id: &Id, other: &Key) -> String {
    format!("{id}: conflict: RemoteRootSyncSet {other} applies it too")
}

/// Reads the value of the owner annotation, which is `namespace/name`.
pub fn parse_owner(text: &str) -> Option<Key> {
    let (namespace, name) = text.split_once('/')?;
    let is_valid = names::is_object_name(namespace) && names::is_object_name(name);
    is_valid.then(|| Key::new(namespace, name))
}

/// The owner that an object's annotation names.
pub fn annotated_owner(live: &Value) -> Option<Key> {
    parse_owner(annotation(live, OWNER_ANNOTATION)?)
}

/// Whether `owner` may delete the object.
pub fn is_prunable(live: &Value, owner: &Key) -> bool {
    is_owned_by(live, owner) && !marks::forbids_deletion(live)
}

/// Whether `owner` is named by the annotation, and still manages fields of the object.
fn is_owned_by(live: &Value, owner: &Key) -> bool {
    let manager = field_manager(owner);
    let managed_fields = live["metadata"]["managedFields"].as_array();
    annotated_owner(live).as_ref() == Some(owner)
        && managed_fields
            .is_some_and(|entries| entries.iter().any(|entry| entry["manager"] == manager))
}

pub fn field_manager(owner: &Key) -> String {
    let manager = format!("{MANAGER_PREFIX}{}-{}", owner.namespace(), owner.name());
    if manager.len() <= MAX_MANAGER_LEN {
        manager
    } else {
        names::with_hash(&manager, &owner.to_string(), MAX_MANAGER_LEN)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn long_names_give_distinct_managers_within_the_limit() {
        assert_eq!(
            field_manager(&Key::new("shop", "web")),
            "remoterootsync-shop-web"
        );
        let long = "x".repeat(200);
        let first = field_manager(&Key::new("shop", &format!("{long}a")));
        let second = field_manager(&Key::new("shop", &format!("{long}b")));
        assert_ne!(first, second);
        assert_eq!(first.len(), MAX_MANAGER_LEN);
    }
}
