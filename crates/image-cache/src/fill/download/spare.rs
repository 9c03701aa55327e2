//! The connections to a registry that fills may use beyond their own, while some are free.

use std::time::{Duration, Instant};

use controller_kit::{KeyedSemaphore, Permit};
use kuik_core::expiring::ExpiringMap;
use parking_lot::Mutex;

/// Each connection takes up to half a megabyte for its buffers.
const PER_REGISTRY: usize = 16;
/// A registry that has failed a range is not asked for one for this long.
const RANGE_FAILURE_MEMORY: Duration = Duration::from_secs(300);

pub struct SpareConnections {
    permits: KeyedSemaphore<(String, Pool)>,
    /// The registries that are not asked for ranges.
    without_ranges: Mutex<ExpiringMap<String, ()>>,
}

/// Background downloads keep their permits while they pause, so nodes have a pool of their own.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Pool {
    Urgent,
    Background,
}

impl Default for SpareConnections {
    fn default() -> Self {
        Self {
            permits: KeyedSemaphore::new(PER_REGISTRY),
            without_ranges: Mutex::default(),
        }
    }
}

impl SpareConnections {
    /// Waits for a connection for one more blob of a background fill.
    pub async fn for_blob(&self, registry: &str) -> Permit {
        let key = (registry.into(), Pool::Background);
        self.permits.acquire(key).await
    }

    /// A connection for a range, if one is free and the registry has not just failed one.
    pub(super) fn for_range(&self, registry: &str, pool: Pool) -> Option<Permit> {
        let now = Instant::now();
        if self.without_ranges.lock().get(registry, now).is_some() {
            return None;
        }
        self.permits.try_acquire((registry.into(), pool))
    }

    /// Keeps the registry's blobs to one connection each for a while.
    pub(super) fn stop_ranges(&self, registry: &str, cause: &dyn std::fmt::Display) {
        let mut without_ranges = self.without_ranges.lock();
        let now = Instant::now();
        if without_ranges.insert_if_absent(registry.into(), (), now, RANGE_FAILURE_MEMORY) {
            tracing::info!(
                registry,
                "its layers come over one connection each for now: {cause}"
            );
        }
    }
}
