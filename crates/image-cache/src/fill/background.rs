//! Keeps the fills that no node waits for to the quota and the bandwidth that pods leave.
//!
//! A pod that is about to pull an image from the cache gains from its fill. So that fill gives way
//! only to the downloads that nodes have asked for already.

use std::{sync::Arc, time::Duration};

use controller_kit::{KeyedSemaphore, Permit};
use kuik_core::ImageRef;
use oci_registry::{RegistryHealth, RequestKind, RequestResult};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until, timeout};

use crate::demand::{Demand, Use};

/// While pods keep pulling, background downloads pause for this long, and then run for the other
/// time. A cluster in which some pod is always starting would otherwise never be cached.
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
const RUN_BETWEEN_PAUSES: Duration = Duration::from_secs(10);
/// A download for a node counts as using the link for this long after each of its chunks.
const URGENT_CHUNK_MEMORY: Duration = Duration::from_millis(500);
/// How long fills wait for the first of them to learn whether a registry has a quota.
const FIRST_ANSWER_DEADLINE: Duration = Duration::from_secs(2);

pub struct Background {
    demand: Arc<Demand>,
    /// 0 stands for no limit.
    bytes_per_second: u64,
    link: Mutex<Link>,
    quota_locks: KeyedSemaphore<String>,
}

#[derive(Default)]
struct Link {
    /// When a chunk last came for a node.
    urgent_chunk_at: Option<Instant>,
    /// Since when pods have been pulling without a break.
    busy_since: Option<Instant>,
    /// When the bytes so far are paid for under the limit.
    paid_until: Option<Instant>,
}

impl Background {
    pub fn new(demand: Arc<Demand>, bytes_per_second: u64) -> Self {
        Self {
            demand,
            bytes_per_second,
            link: Mutex::default(),
            quota_locks: KeyedSemaphore::new(1),
        }
    }

    /// Lets one background fill at a time ask for manifests, unless the registry is known to have
    /// no quota. Each then sees what the one before it has left.
    pub(super) async fn lock_quota(
        &self,
        registry: &str,
        health: &RegistryHealth,
    ) -> Option<Permit> {
        let answered_get = (RequestKind::ManifestGet, RequestResult::Found);
        if health.quota.is_none() && health.requests.contains_key(&answered_get) {
            return None;
        }
        let lock = self.quota_locks.acquire(registry.into());
        match health.quota {
            Some(_) => Some(lock.await),
            None => timeout(FIRST_ANSWER_DEADLINE, lock).await.ok(),
        }
    }

    pub(super) fn note_urgent_chunk(&self) {
        self.link.lock().urgent_chunk_at = Some(Instant::now());
    }

    /// Whether the background downloads of an image are to leave the link to pods now.
    pub(super) fn must_pause(&self, image: &ImageRef) -> bool {
        let now = Instant::now();
        if self.is_expected(image) && !self.link.lock().is_node_served(now) {
            return false;
        }
        let is_pod_pulling = self.has_new_pod(&Use::Pulling);
        self.link.lock().must_pause(is_pod_pulling, now)
    }

    /// Whether they would take nothing from a pod by using more connections, and would gain by it.
    pub(super) fn has_link_to_spare(&self, image: &ImageRef) -> bool {
        let is_link_free = self.bytes_per_second == 0 && !self.has_new_pod(&Use::Pulling);
        (is_link_free || self.is_expected(image))
            && !self.link.lock().is_node_served(Instant::now())
    }

    /// Whether a node is about to ask the cache for the image.
    fn is_expected(&self, image: &ImageRef) -> bool {
        self.has_new_pod(&Use::PullingFromCache(image.clone()))
    }

    fn has_new_pod(&self, key: &Use) -> bool {
        self.demand.pods.find(key).iter().any(|pod| pod.is_new())
    }

    /// Waits for as long as these bytes take under the limit, which all background downloads share.
    pub(super) async fn keep_to_limit(&self, image: &ImageRef, bytes: u64) {
        if self.bytes_per_second == 0 || self.is_expected(image) {
            return;
        }
        let cost = Duration::from_secs_f64(bytes as f64 / self.bytes_per_second as f64);
        let paid_until = self.link.lock().pay(cost, Instant::now());
        sleep_until(paid_until).await;
    }
}

impl Link {
    fn is_node_served(&self, now: Instant) -> bool {
        self.urgent_chunk_at
            .is_some_and(|time| now < time + URGENT_CHUNK_MEMORY)
    }

    fn must_pause(&mut self, is_pod_pulling: bool, now: Instant) -> bool {
        if !is_pod_pulling && !self.is_node_served(now) {
            self.busy_since = None;
            return false;
        }
        let busy_for = now - *self.busy_since.get_or_insert(now);
        let cycle = LONGEST_PAUSE + RUN_BETWEEN_PAUSES;
        busy_for.as_millis() % cycle.as_millis() < LONGEST_PAUSE.as_millis()
    }

    fn pay(&mut self, cost: Duration, now: Instant) -> Instant {
        // A timer fires late, and to lose that time with each chunk would keep far below the limit.
        const CREDIT: Duration = Duration::from_millis(50);

        let start = match self.paid_until {
            Some(paid_until) if now <= paid_until + CREDIT => paid_until,
            _ => now,
        };
        *self.paid_until.insert(start + cost)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn downloads_pause_for_pods_and_still_get_a_share_while_pods_never_stop() {
        let start = Instant::now();
        let at = |second| start + Duration::from_secs(second);
        let mut link = Link::default();
        assert!(!link.must_pause(false, at(0)));
        let running = (0..400).filter(|second| !link.must_pause(true, at(*second)));
        assert_eq!(running.count(), 100);

        // After a break, the next pod gets a whole pause, wherever the cycle had stood.
        assert!(!link.must_pause(false, at(430)));
        assert!(link.must_pause(true, at(431)));
    }

    #[test]
    fn a_download_for_a_node_holds_the_others_up_only_while_its_bytes_come() {
        let now = Instant::now();
        let mut link = Link {
            urgent_chunk_at: Some(now),
            ..Link::default()
        };
        assert!(link.must_pause(false, now));
        assert!(!link.must_pause(false, now + Duration::from_secs(1)));
    }

    #[tokio::test(start_paused = true)]
    async fn all_downloads_share_one_limit() {
        let background = Background::new(crate::demand::testing::demand(Default::default()), 1000);
        let image = "app:1".parse().unwrap();
        let download = async || {
            for _ in 0..10 {
                background.keep_to_limit(&image, 100).await;
            }
        };
        let started = Instant::now();
        tokio::join!(download(), download(), download());
        assert_eq!(started.elapsed().as_secs(), 3);
    }
}
