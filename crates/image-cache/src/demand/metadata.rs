//! What a pod or a template belongs to, in as little memory as will do.

use cache_client::route::Labels;
use image_usage::{owners::Owner, pods::Pod};
use jiff::Timestamp;
use kube::ResourceExt;

#[derive(PartialEq)]
pub struct PodMetadata {
    /// The UID of its owner, or of the pod itself if that has none.
    pub workload_uid: Box<str>,
    /// A template has no such time.
    pub created: Option<Timestamp>,
    labels: Box<[(Box<str>, Box<str>)]>,
}

impl PodMetadata {
    pub fn of(pod: &Pod) -> Self {
        let workload_uid = match Owner::of(&pod.metadata) {
            Some(owner) => owner.uid,
            None => pod.uid().unwrap_or_default().into(),
        };
        let labels = pod.labels().iter();
        Self {
            workload_uid,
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
