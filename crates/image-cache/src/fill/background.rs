//! Keeps the fills that no node waits for to the quota and the bandwidth that pods leave.

use std::{sync::Arc, time::Duration};

use controller_kit::{KeyedSemaphore, Permit};
use jiff::Timestamp;
use oci_registry::{RegistryHealth, RequestKind, RequestResult};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until, timeout};

use crate::demand::{Demand, Use};

/// While pods keep pulling, background downloads pause for this long, and then run for the other
/// time. A cluster in which some pod is always starting would otherwise never be cached.
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
const RUN_BETWEEN_PAUSES: Duration = Duration::from_secs(10);
/// A pod that has not started after this long is taken to wait for something else than its image.
const LONGEST_PULL: Duration = Duration::from_secs(600);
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

    /// Whether background downloads are to leave the link to pods now.
    pub(super) fn must_pause(&self) -> bool {
        let is_pod_pulling = self.is_pod_pulling();
        self.link.lock().must_pause(is_pod_pulling, Instant::now())
    }

    fn is_pod_pulling(&self) -> bool {
        let oldest = Timestamp::now() - LONGEST_PULL;
        let pods = self.demand.pods.find(&Use::Pulling);
        pods.iter().any(|pod| pod.metadata.created > Some(oldest))
    }

    /// Waits for as long as these bytes take under the limit, which all background downloads share.
    pub(super) async fn keep_to_limit(&self, bytes: u64) {
        if self.bytes_per_second == 0 {
            return;
        }
        let cost = Duration::from_secs_f64(bytes as f64 / self.bytes_per_second as f64);
        let paid_until = self.link.lock().pay(cost, Instant::now());
        sleep_until(paid_until).await;
    }
}

impl Link {
    fn must_pause(&mut self, is_pod_pulling: bool, now: Instant) -> bool {
        let is_node_served = self
            .urgent_chunk_at
            .is_some_and(|time| now < time + URGENT_CHUNK_MEMORY);
        if !is_pod_pulling && !is_node_served {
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
        let download = async || {
            for _ in 0..10 {
                background.keep_to_limit(100).await;
            }
        };
        let started = Instant::now();
        tokio::join!(download(), download(), download());
        assert_eq!(started.elapsed().as_secs(), 3);
    }
}
