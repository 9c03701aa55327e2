//! Notices a runtime that does not use the proxy as its mirror.
//!
//! Nothing fails in that case: the runtime pulls straight from each registry, until one is down. So
//! the proxy looks for a pull on its node that it was not asked about, and is then not ready until
//! it is asked about any.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    time::Duration,
};

use controller_kit::{Process, describe, watch::Key};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Event;
use kube::{Api, api::ListParams};
use kuik_core::Repo;
use parking_lot::Mutex;
use tokio::time::{sleep, timeout};

use super::pods::{NodePod, NodePods};
use crate::proxy::Requests;

const INTERVAL: Duration = Duration::from_secs(2);
const API_DEADLINE: Duration = Duration::from_secs(10);
/// The kubelet's events can arrive after its status does, so a pod is looked at this many times.
const LOOKS_PER_POD: usize = 3;

/// Which repositories have the mirror.
pub struct Reach {
    /// Each with the time since when. All have it if this is absent.
    listed: Option<Mutex<HashMap<Repo, Timestamp>>>,
}

impl Reach {
    pub fn everything() -> Self {
        Self { listed: None }
    }

    pub fn nothing_yet() -> Self {
        Self {
            listed: Some(Mutex::default()),
        }
    }

    pub fn set(&self, repos: BTreeSet<Repo>) {
        let Some(listed) = &self.listed else {
            return;
        };
        let mut listed = listed.lock();
        listed.retain(|repo, _| repos.contains(repo));
        for repo in repos {
            listed
                .entry(repo)
                .or_insert_with(|| Timestamp::now() + INTERVAL);
        }
    }

    /// Whether any pull for the pod must have come to the proxy.
    fn covers(&self, pod: &NodePod) -> bool {
        let Some(listed) = &self.listed else {
            return true;
        };
        let listed = listed.lock();
        let mut since = pod.images.iter().map(|image| listed.get(image.repo()));
        since.all(|since| since.is_some_and(|since| *since < pod.created))
    }
}

/// A pod that has got an image without the proxy being asked.
struct Suspect {
    key: Key,
    uid: String,
    looks_left: usize,
}

/// Watches this node's pods for a pull that went past the proxy.
pub struct Detector<'a> {
    pub process: &'a Process,
    pub pods: &'a NodePods,
    pub reach: &'a Reach,
    /// What to do about one.
    pub advice: String,
}

impl Detector<'_> {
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
                    gate.close(format!(
                        "the runtime pulled an image for the pod {} without asking this proxy; {}",
                        suspect.key, self.advice
                    ));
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
                && self.reach.covers(&pod)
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
}
