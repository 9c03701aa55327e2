//! Finds the workload that a pod belongs to, such as the Deployment above its ReplicaSet.

use std::collections::HashMap;

use image_usage::{pods::Pod, workloads::Template};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::core::ObjectMeta;

/// An object of a namespace that is known from the context.
#[derive(Clone, Default, PartialEq)]
pub struct Workload {
    pub kind: String,
    pub name: String,
}

/// The owner of each workload that has one.
pub struct Owners {
    by_owned_uid: HashMap<String, OwnerReference>,
}

impl Owners {
    pub fn of(templates: &[Template]) -> Self {
        let mut by_owned_uid = HashMap::new();
        for Template { metadata, .. } in templates {
            if let Some(uid) = &metadata.uid
                && let Some(owner) = controller_of(metadata)
            {
                by_owned_uid.insert(uid.clone(), owner.clone());
            }
        }
        Self { by_owned_uid }
    }

    /// The object itself, then its owner, then that one's owner.
    pub fn chain(&self, kind: &str, metadata: &ObjectMeta) -> Vec<Workload> {
        let mut chain = vec![Workload {
            kind: kind.into(),
            name: metadata.name.clone().unwrap_or_default(),
        }];
        let parent = controller_of(metadata);
        let grandparent = parent.and_then(|parent| self.by_owned_uid.get(&parent.uid));
        for owner in parent.into_iter().chain(grandparent) {
            chain.push(Workload {
                kind: owner.kind.clone(),
                name: owner.name.clone(),
            });
        }
        chain
    }

    /// The last of [`Self::chain`].
    pub fn top(&self, kind: &str, metadata: &ObjectMeta) -> Workload {
        self.chain(kind, metadata).pop().unwrap_or_default()
    }
}

/// A static pod's owner is its node, which makes no pods and so does not count.
fn controller_of(metadata: &ObjectMeta) -> Option<&OwnerReference> {
    let mut owners = metadata.owner_references.iter().flatten();
    owners.find(|owner| owner.controller == Some(true) && owner.kind != "Node")
}

/// A pod as a workload would create it.
pub fn pod_from(template: &Template) -> Pod {
    let owner = OwnerReference {
        kind: template.kind.to_string(),
        name: template.metadata.name.clone().unwrap_or_default(),
        ..OwnerReference::default()
    };
    let mut pod = template.pod.clone();
    pod.metadata.namespace = template.metadata.namespace.clone();
    pod.metadata.owner_references = Some(vec![owner]);
    pod
}
