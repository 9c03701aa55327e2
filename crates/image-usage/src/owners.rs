//! Which workload an object belongs to, such as the Deployment above a pod's ReplicaSet.

use kube::core::ObjectMeta;

/// Owner references may form a circle, so only this many are followed.
const MAX_DEPTH: usize = 5;

/// An object that makes pods, in the namespace of those.
#[derive(Clone, Debug, PartialEq)]
pub struct Owner {
    /// Its API group.
    pub group: Box<str>,
    /// Such as `ReplicaSet`.
    pub kind: Box<str>,
    /// Its name.
    pub name: Box<str>,
    /// Its UID.
    pub uid: Box<str>,
}

impl Owner {
    /// The owner that controls an object.
    ///
    /// An owner that is no controller only has the object deleted along with itself. A static pod's
    /// controller is its node, which makes no pods. Neither counts.
    pub fn of(metadata: &ObjectMeta) -> Option<Self> {
        let mut owners = metadata.owner_references.iter().flatten();
        let owner = owners.find(|owner| owner.controller == Some(true) && owner.kind != "Node")?;
        let (group, _version) = owner.api_version.split_once('/').unwrap_or_default();
        Some(Self {
            group: group.into(),
            kind: owner.kind.as_str().into(),
            name: owner.name.as_str().into(),
            uid: owner.uid.as_str().into(),
        })
    }
}

/// Knows the owner of each workload that has one.
pub trait Owners {
    /// The owner of the workload with this UID.
    fn owner_of(&self, uid: &str) -> Option<Owner>;

    /// That workload's owner, then that one's owner, and so on to the top. An owner that has been
    /// deleted, or whose kind is not read, is the top one.
    fn above(&self, uid: &str) -> impl Iterator<Item = Owner> {
        let next = |owner: &Owner| self.owner_of(&owner.uid);
        std::iter::successors(self.owner_of(uid), next).take(MAX_DEPTH)
    }

    /// The top owner of an object whose own owner is `first`.
    fn top(&self, first: &Owner) -> Owner {
        self.above(&first.uid)
            .last()
            .unwrap_or_else(|| first.clone())
    }
}

impl Owners for std::collections::HashMap<String, Owner> {
    fn owner_of(&self, uid: &str) -> Option<Owner> {
        self.get(uid).cloned()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use serde_json::json;

    use super::*;

    fn owner(kind: &str, is_controller: bool) -> Option<Owner> {
        let reference = json!({
            "apiVersion": "example.com/v1",
            "kind": kind,
            "name": "web",
            "uid": kind,
            "controller": is_controller,
        });
        Owner::of(&serde_json::from_value(json!({"ownerReferences": [reference]})).unwrap())
    }

    #[test]
    fn only_a_controller_that_makes_pods_is_an_owner() {
        assert!(owner("ReplicaSet", true).is_some());
        assert_eq!(owner("ConfigMap", false), None);
        assert_eq!(owner("Node", true), None);
    }

    #[test]
    fn the_top_owner_is_found_at_any_usual_depth_and_a_circle_ends() {
        let of_kind = |kind| owner(kind, true).unwrap();
        let mut owners = HashMap::from([
            ("ReplicaSet".to_owned(), of_kind("Deployment")),
            ("Deployment".to_owned(), of_kind("Revision")),
        ]);
        assert_eq!(owners.top(&of_kind("ReplicaSet")), of_kind("Revision"));
        assert_eq!(owners.top(&of_kind("Job")), of_kind("Job"));

        owners.insert("Revision".to_owned(), of_kind("ReplicaSet"));
        assert_eq!(owners.above("ReplicaSet").count(), MAX_DEPTH);
    }
}
