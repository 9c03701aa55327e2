//! Notices a runtime that does not read the files that make the proxy its mirror.
//!
//! Nothing fails in that case: containerd pulls straight from each registry, until one is down. So
//! the proxy looks for a pull on its node that it was not asked about, and is then not ready until
//! it is asked about any.

use std::{
    collections::HashSet,
    path::{Path, PathBuf},
    time::Duration,
};

use controller_kit::{
    Process, describe,
    watch::{self, Cache, Key},
};
use image_usage::{images, pods::Pod};
use k8s_openapi::api::core::v1::Event;
use kube::{Api, ResourceExt, api::ListParams};
use kuik_core::rewrite::Proxy;
use tokio::time::{sleep, timeout};

use crate::proxy::Requests;

const INTERVAL: Duration = Duration::from_secs(2);
const API_DEADLINE: Duration = Duration::from_secs(10);
/// The kubelet's events can arrive after its status does, so a pod is looked at this many times.
const LOOKS_PER_POD: usize = 3;

struct NodePod {
    uid: String,
    /// Whether a container has got its image, so that the proxy would have been asked by now if
    /// that took a pull.
    has_pulled: bool,
}

/// A pod that has got an image without the proxy being asked.
struct Suspect {
    key: Key,
    uid: String,
    looks_left: usize,
}

impl NodePod {
    fn of(pod: Pod) -> Option<Self> {
        // A pull under the proxy's own name says nothing of the mirror.
        if images::slots(&pod).any(|slot| Proxy::named_in(slot.image).is_some()) {
            return None;
        }
        let containers = pod.spec.containers();
        let mut statuses =
            containers.filter_map(|(_, _, container)| pod.status_of(&container.name));
        Some(Self {
            uid: pod.uid()?,
            has_pulled: statuses.any(|status| !status.image_id.is_empty()),
        })
    }
}

/// Watches this node's pods for a pull that went past the proxy.
pub struct Detector {
    process: Process,
    hosts_dir: PathBuf,
    pods: Cache<NodePod>,
}

impl Detector {
    pub fn watch(process: &Process, node: &str, hosts_dir: &Path) -> Self {
        let pods = Cache::default();
        let api = Api::all(process.client.clone());
        pods.watch_only(process, api, watch::on_node(node), NodePod::of);
        Self {
            process: process.clone(),
            hosts_dir: hosts_dir.into(),
            pods,
        }
    }

    /// Runs from when the files are in place, until the runtime has used the mirror.
    pub async fn run(&self, requests: &Requests) {
        let gate = self.process.health.gate("mirror");
        self.pods.synced().await;
        // The pods that are there already may have pulled before the files were.
        let mut handled = self.uids();
        let mut suspects = Vec::new();
        gate.open();

        while !requests.was_asked_as_mirror() {
            suspects.extend(self.new_suspects(&mut handled));
            for suspect in &mut suspects {
                suspect.looks_left -= 1;
                if self.kubelet_pulled_for(&suspect.key, &suspect.uid).await
                    && !requests.was_asked_as_mirror()
                {
                    gate.close(self.advice(&suspect.key));
                    suspect.looks_left = 0;
                }
            }
            suspects.retain(|suspect| suspect.looks_left > 0);
            sleep(INTERVAL).await;
        }
        gate.open();
    }

    fn uids(&self) -> HashSet<String> {
        self.pods
            .values()
            .iter()
            .map(|pod| pod.uid.clone())
            .collect()
    }

    /// The pods that have got an image and whose UIDs are not in `handled`, which is brought up to
    /// date.
    fn new_suspects(&self, handled: &mut HashSet<String>) -> Vec<Suspect> {
        let mut suspects = Vec::new();
        for key in self.pods.keys() {
            if let Some(pod) = self.pods.get(&key)
                && pod.has_pulled
                && handled.insert(pod.uid.clone())
            {
                suspects.push(Suspect {
                    key,
                    uid: pod.uid.clone(),
                    looks_left: LOOKS_PER_POD,
                });
            }
        }
        let present = self.uids();
        handled.retain(|uid| present.contains(uid));
        suspects
    }

    /// The kubelet records `Pulling` only when it asks the runtime to pull, and not for an image
    /// that the node holds.
    async fn kubelet_pulled_for(&self, key: &Key, uid: &str) -> bool {
        let api = Api::<Event>::namespaced(self.process.client.clone(), key.namespace());
        let pulls =
            ListParams::default().fields(&format!("involvedObject.uid={uid},reason=Pulling"));
        match timeout(API_DEADLINE, api.list_metadata(&pulls)).await {
            Ok(Ok(events)) => !events.items.is_empty(),
            Ok(Err(error)) => {
                tracing::warn!(
                    "cannot tell whether the runtime uses the mirror: {}",
                    describe(&error)
                );
                false
            }
            Err(_) => {
                tracing::warn!(
                    "cannot tell whether the runtime uses the mirror: no answer in time"
                );
                false
            }
        }
    }

    fn advice(&self, pod: &Key) -> String {
        format!(
            "the runtime pulled an image for the pod {pod} without asking this proxy; set containerd's \
             registry.config_path to {:?} alone, not to a list with colons, and restart containerd",
            self.hosts_dir
        )
    }
}
