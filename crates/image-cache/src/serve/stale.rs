//! Tells a pod by an event that it has got a tag's last known digest, and how old that knowledge is.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use controller_kit::{Process, events::Event};
use image_usage::pods;
use jiff::{SignedDuration, Timestamp};
use kuik_core::{ImageRef, expiring::ExpiringMap};
use oci_serve::Pull;
use parking_lot::Mutex;

use super::{Callers, questions::Questions};
use crate::{
    demand::{Demand, Freshness, NodePods, name_of},
    store::IndexedImage,
};

/// A pod whose container keeps restarting is told at most this often.
const REPEAT_AFTER: Duration = Duration::from_secs(600);

pub struct StaleNotices {
    process: Process,
    demand: Arc<Demand>,
    callers: Arc<Callers>,
    node_pods: Arc<NodePods>,
    questions: Arc<Questions>,
    /// The pods that have been told, by their UID.
    told: Mutex<ExpiringMap<(String, ImageRef), ()>>,
}

impl StaleNotices {
    pub fn new(
        process: Process,
        demand: Arc<Demand>,
        callers: Arc<Callers>,
        node_pods: Arc<NodePods>,
        questions: Arc<Questions>,
    ) -> Arc<Self> {
        Arc::new(Self {
            process,
            demand,
            callers,
            node_pods,
            questions,
            told: Mutex::default(),
        })
    }

    /// The pull does not wait for this, since a public image is served without the API server.
    pub fn tell(self: &Arc<Self>, pull: &Pull, served: &IndexedImage, cause: &str) {
        let confirmed_at = self.confirmed_at(served);
        let age =
            SignedDuration::from_secs(Timestamp::now().duration_since(confirmed_at).as_secs());
        let message = format!(
            "{} is served from the cache as {}, which its registry last confirmed {age:#} ago: {cause}",
            served.image, served.root
        );
        let event = Event::warning("ServedLastKnown", message);
        let telling = self
            .clone()
            .publish(pull.clone(), served.image.clone(), event);
        self.process.spawn("events of old copies", telling);
    }

    fn confirmed_at(&self, served: &IndexedImage) -> Timestamp {
        let mut latest = served.stored_at.0;
        for entry in self.demand.cached_images_of(&served.image) {
            if entry.object.upstream_digest().as_ref() == Some(&served.root)
                && let Some(status) = &entry.object.status
                && let Some(seen) = &status.last_seen_upstream
            {
                latest = latest.max(seen.0);
            }
        }
        let observation = self.questions.last_sighting(&served.image, &served.root);
        latest.max(observation.unwrap_or(latest))
    }

    async fn publish(self: Arc<Self>, pull: Pull, image: ImageRef, event: Event) {
        let Some(token) = pull.token() else {
            return;
        };
        // The pull has been served and counted, so a failure here costs only the event.
        let Ok(Some(caller)) = self.callers.identify(token).await else {
            return;
        };
        let Some(node) = caller.node() else {
            return;
        };
        let pullers = self.node_pods.pullers(node, image.repo(), Freshness::New);
        let warn = |why: &_| tracing::warn!(%image, "its pods get no event: {why}");
        let Ok(pullers) = pullers.await.inspect_err(warn) else {
            return;
        };
        for puller in pullers.behind(name_of(&pull)) {
            if puller.reference == image.reference() && self.is_unreported_for(&puller.uid, &image)
            {
                let pod = pods::reference(&puller.pod, &puller.uid);
                event.publish(&self.process, &pod).await;
            }
        }
    }

    fn is_unreported_for(&self, uid: &str, image: &ImageRef) -> bool {
        let key = (uid.to_owned(), image.clone());
        self.told
            .lock()
            .insert_if_absent(key, (), Instant::now(), REPEAT_AFTER)
    }
}
