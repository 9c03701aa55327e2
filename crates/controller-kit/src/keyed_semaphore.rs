//! A semaphore for each key, so that work which hangs under one key holds up no other.

use std::{hash::Hash, sync::Arc};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::WeakMap;

/// Limits the work under each key. A key takes memory only while a permit of it is held or awaited.
pub struct KeyedSemaphore<K> {
    semaphores: WeakMap<K, Semaphore>,
    permits_per_key: usize,
}

/// The right to work under a key, until this is dropped.
pub struct Permit {
    /// It is absent only if the semaphore is closed, which nothing does.
    _permit: Option<OwnedSemaphorePermit>,
}

impl<K: Eq + Hash> KeyedSemaphore<K> {
    /// Each key has this many permits.
    pub fn new(permits_per_key: usize) -> Self {
        Self {
            semaphores: WeakMap::default(),
            permits_per_key,
        }
    }

    /// Waits for one of the key's permits. They are given out in the order of the calls.
    pub async fn acquire(&self, key: K) -> Permit {
        Permit {
            _permit: self.semaphore(key).acquire_owned().await.ok(),
        }
    }

    /// One of the key's permits, if one is free now.
    pub fn try_acquire(&self, key: K) -> Option<Permit> {
        let permit = self.semaphore(key).try_acquire_owned().ok()?;
        Some(Permit {
            _permit: Some(permit),
        })
    }

    fn semaphore(&self, key: K) -> Arc<Semaphore> {
        let new = || Semaphore::new(self.permits_per_key);
        self.semaphores.get_or_make(key, new)
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[test]
    fn a_busy_key_holds_up_no_other_and_an_idle_one_is_forgotten() {
        let semaphore = KeyedSemaphore::new(1);
        let acquire = |key: u32| semaphore.acquire(key).now_or_never();
        let held = acquire(0);
        for key in 1..1000 {
            assert!(acquire(key).is_some());
        }
        assert!(semaphore.semaphores.len() < 10);
        assert!(acquire(0).is_none());
        drop(held);
        assert!(acquire(0).is_some());
    }
}
