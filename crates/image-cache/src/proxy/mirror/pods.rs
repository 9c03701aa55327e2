//! What the mirror keeps of the pods of its node.

use controller_kit::{
    Process,
    watch::{self, Cache},
};
use image_usage::{images, pods::Pod};
use jiff::Timestamp;
use kube::{Api, ResourceExt};
use kuik_core::{ImageRef, rewrite::Proxy};

pub type NodePods = Cache<NodePod>;

pub struct NodePod {
    pub uid: String,
    pub created: Timestamp,
    pub images: Vec<ImageRef>,
    /// Whether a container has got its image, so that the proxy would have been asked by now if
    /// that took a pull.
    pub has_pulled: bool,
    /// The images that its runtime says it has not found.
    pub not_found: Vec<ImageRef>,
}

pub fn watch(process: &Process, node: &str) -> NodePods {
    let pods = Cache::default();
    let api = Api::all(process.client.clone());
    pods.watch_only(process, api, watch::on_node(node), NodePod::of);
    pods
}

impl NodePod {
    fn of(pod: Pod) -> Option<Self> {
        // A pull under the proxy's own name says nothing of the mirror.
        if images::slots(&pod).any(|slot| Proxy::named_in(slot.image).is_some()) {
            return None;
        }
        let mut kept = Self {
            uid: pod.uid()?,
            created: pod.creation_timestamp()?.0,
            images: Vec::new(),
            has_pulled: false,
            not_found: Vec::new(),
        };
        for named in images::named_by(&pod) {
            let Ok(image) = named.parse() else {
                continue;
            };
            if let Some(status) = named.slot.status(&pod) {
                kept.has_pulled |= !status.image_id.is_empty();
                if status
                    .pull_failure()
                    .is_some_and(|failure| failure.message.ends_with("not found"))
                {
                    kept.not_found.push(image.clone());
                }
            }
            kept.images.push(image);
        }
        Some(kept)
    }
}
