//! Asks upstream by HEAD about each cached image, so that a loss is known before an outage shows
//! it.
//!
//! A pass over a CachedImage decides when its check is due. Each registry has a queue of its own,
//! which is worked off slowly. A check changes nothing but the image's status.

mod out_of_turn;

use std::{
    collections::{HashMap, HashSet, VecDeque},
    sync::Arc,
    time::Duration,
};

use controller_kit::Process;
use jiff::Timestamp;
use kuik_core::{Digest, ImageRef, record::Visibility};
use oci_registry::{Finding, Retry};
use parking_lot::Mutex;
use tokio::time::sleep;

use super::{Parts, triggers::Triggers};
use crate::{credentials::Credentials, demand::Use, store::Store};

const STALL_TIMEOUT: Duration = Duration::from_secs(10);
/// The pause between two checks at one registry, and the same while that registry is failing.
const PAUSE: Duration = Duration::from_secs(1);
const PAUSE_WHILE_FAILING: Duration = Duration::from_secs(5);

/// What upstream has said of an image, and when.
#[derive(Clone, Debug)]
pub struct Observation {
    pub at: Timestamp,
    /// This is absent for a private image that has no login at hand, about which nothing was asked.
    pub finding: Option<Finding<Digest>>,
}

pub struct UpstreamChecks {
    process: Process,
    store: Arc<Store>,
    credentials: Arc<Credentials>,
    triggers: Triggers,
    /// A registry is in here while a task works on its queue.
    queues: Mutex<HashMap<String, CheckQueue>>,
    observations: Mutex<HashMap<ImageRef, Observation>>,
    /// The registries that a status counts against, and that may not be down for all that.
    blamed: Mutex<HashSet<String>>,
    /// The registries whose latest check has got no answer.
    unanswered: Mutex<HashSet<String>>,
}

/// The images of one registry that are to be checked. The first stays until its check has ended.
#[derive(Default)]
struct CheckQueue {
    in_order: VecDeque<ImageRef>,
    members: HashSet<ImageRef>,
}

impl UpstreamChecks {
    pub fn new(parts: &Parts, triggers: Triggers) -> Arc<Self> {
        Arc::new(Self {
            process: parts.process.clone(),
            store: parts.store.clone(),
            credentials: parts.credentials.clone(),
            triggers,
            queues: Mutex::default(),
            observations: Mutex::default(),
            blamed: Mutex::default(),
            unanswered: Mutex::default(),
        })
    }

    /// The last check that this process has made of an image.
    pub fn last(&self, image: &ImageRef) -> Option<Observation> {
        self.observations.lock().get(image).cloned()
    }

    pub fn forget_removed(&self) {
        self.observations
            .lock()
            .retain(|image, _| self.store.image(image).is_some());
    }

    /// Has an image checked in its turn, and its CachedImages reviewed after that.
    pub fn request(self: &Arc<Self>, image: &ImageRef) {
        let registry = image.repo().registry();
        let mut queues = self.queues.lock();
        if !queues.contains_key(registry) {
            self.process
                .spawn("upstream checks", self.clone().work_off(registry.into()));
        }
        let queue = queues.entry(registry.into()).or_default();
        if queue.members.insert(image.clone()) {
            queue.in_order.push_back(image.clone());
        }
    }

    /// A node takes half a minute to give up on a registry that hangs. By then this has found the
    /// registry failing, so the pod's move costs no second wait, and later pods need no move.
    pub fn request_if_awaited(self: &Arc<Self>, image: &ImageRef) {
        let pods = self
            .credentials
            .demand
            .pods
            .find(&Use::Image(image.clone()));
        let mut uses = pods.iter().flat_map(|pod| &pod.images);
        let is_awaited =
            uses.any(|used| used.image == *image && used.is_being_pulled_by_own_name());
        if is_awaited && self.store.image(image).is_some() {
            self.request(image);
        }
    }

    async fn work_off(self: Arc<Self>, registry: String) {
        while let Some(image) = self.first_in_line(&registry) {
            let finding = Box::pin(self.ask(&image)).await;
            let was_asked = finding.is_some();
            if matches!(&finding, Some(Finding::Unknown(error)) if !error.is_refusal()) {
                self.unanswered.lock().insert(registry.clone());
            } else {
                self.unanswered.lock().remove(&registry);
            }
            let observation = Observation {
                at: Timestamp::now(),
                finding,
            };
            self.observations.lock().insert(image.clone(), observation);
            if let Some(queue) = self.queues.lock().get_mut(&registry) {
                queue.in_order.pop_front();
                queue.members.remove(&image);
            }
            self.triggers.review_images_with(&Use::Image(image));

            if self.is_failing(&registry) {
                sleep(PAUSE_WHILE_FAILING).await;
            } else if was_asked {
                sleep(PAUSE).await;
            }
        }
    }

    /// An empty queue is removed under the same lock, so that the next request starts a new task.
    fn first_in_line(&self, registry: &str) -> Option<ImageRef> {
        let mut queues = self.queues.lock();
        let first = queues.get(registry)?.in_order.front().cloned();
        if first.is_none() {
            queues.remove(registry);
        }
        first
    }

    async fn ask(&self, image: &ImageRef) -> Option<Finding<Digest>> {
        let visibility = self.store.image(image)?.visibility;
        let mut upstream = self.credentials.of_users(image, image.repo()).await;
        // Without a login, upstream would refuse a private image or claim not to have it. An old tag
        // has no users any more, but a newer one of its repository usually has.
        if visibility == Visibility::Private && !upstream.has_login() {
            upstream = self.credentials.accepted_for(image.repo()).await;
            if !upstream.has_login() {
                return None;
            }
        }
        let remote = upstream
            .remote
            .with_retry(Retry::NEVER)
            .with_stall_timeout(STALL_TIMEOUT);
        Some(remote.find(&image.reference()).await)
    }

    fn is_failing(&self, registry: &str) -> bool {
        self.credentials.registry.health(registry).is_in_trouble()
    }
}
