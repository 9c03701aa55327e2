//! What a pod or a template belongs to, in as little memory as will do.

use std::hash::{DefaultHasher, Hash, Hasher};

use cache_client::route::Labels;
use image_usage::pods::Pod;
use jiff::Timestamp;
use kube::ResourceExt;

/// Tells workloads apart for counting them. A Deployment and its pods have the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct WorkloadId(u64);

#[derive(PartialEq)]
pub struct Provenance {
    pub workload: WorkloadId,
    /// A template has no such time.
    pub created: Option<Timestamp>,
    labels: Box<[(Box<str>, Box<str>)]>,
}

impl WorkloadId {
    pub fn new(namespace: &str, kind: &str, name: &str) -> Self {
        let mut hasher = DefaultHasher::new();
        (namespace, kind, name).hash(&mut hasher);
        Self(hasher.finish())
    }

    fn of(namespace: &str, pod: &Pod) -> Self {
        let mut owners = pod.owner_references().iter();
        let Some(owner) = owners.find(|owner| owner.controller == Some(true)) else {
            return Self::new(namespace, "Pod", &pod.name_any());
        };
        // A Deployment names each ReplicaSet after itself and the hash in this label.
        if owner.kind == "ReplicaSet"
            && let Some(hash) = pod.label("pod-template-hash")
            && let Some(deployment) = owner.name.strip_suffix(&format!("-{hash}"))
        {
            return Self::new(namespace, "Deployment", deployment);
        }
        Self::new(namespace, &owner.kind, &owner.name)
    }
}

impl Provenance {
    pub fn of(namespace: &str, pod: &Pod) -> Self {
        let labels = pod.labels().iter();
        Self {
            workload: WorkloadId::of(namespace, pod),
            created: pod.creation_timestamp().map(|time| time.0),
            labels: labels
                .map(|(key, value)| (key.as_str().into(), value.as_str().into()))
                .collect(),
        }
    }

    pub fn labels(&self) -> Labels {
        let labels = self.labels.iter();
        labels
            .map(|(key, value)| (key.to_string(), value.to_string()))
            .collect()
    }
}
