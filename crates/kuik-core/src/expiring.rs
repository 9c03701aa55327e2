//! A map whose entries expire.
//!
//! The time is an argument, so the map needs no clock and no task. Expired entries are dropped when
//! the map would otherwise have to grow, which keeps its size within a small multiple of the number
//! of live ones. `moka` reads the clock itself, so the rules that use this map could not be pure with it.
//!
//! ```
//! use std::time::{Duration, Instant};
//!
//! use kuik_core::expiring::ExpiringMap;
//!
//! let now = Instant::now();
//! let mut tokens = ExpiringMap::default();
//! tokens.insert("ghcr.io", "a token", now, Duration::from_secs(60));
//!
//! assert_eq!(tokens.get("ghcr.io", now), Some(&"a token"));
//! assert_eq!(tokens.get("ghcr.io", now + Duration::from_secs(60)), None);
//! ```

use std::{
    borrow::Borrow,
    collections::HashMap,
    hash::Hash,
    time::{Duration, Instant},
};

/// A map in which each entry has a lifetime of its own.
pub struct ExpiringMap<K, V> {
    entries: HashMap<K, Expiring<V>>,
}

struct Expiring<V> {
    value: V,
    inserted_at: Instant,
    lifetime: Duration,
}

impl<V> Expiring<V> {
    fn is_live(&self, now: Instant) -> bool {
        now.saturating_duration_since(self.inserted_at) < self.lifetime
    }
}

impl<K, V> Default for ExpiringMap<K, V> {
    fn default() -> Self {
        Self {
            entries: HashMap::new(),
        }
    }
}

impl<K: Eq + Hash, V> ExpiringMap<K, V> {
    /// The value of `key`, unless it has expired.
    pub fn get<Q>(&self, key: &Q, now: Instant) -> Option<&V>
    where
        K: Borrow<Q>,
        Q: Eq + Hash + ?Sized,
    {
        let entry = self.entries.get(key)?;
        entry.is_live(now).then_some(&entry.value)
    }

    /// The values that have not expired, in no order.
    pub fn values(&self, now: Instant) -> impl Iterator<Item = &V> {
        let live = self
            .entries
            .values()
            .filter(move |entry| entry.is_live(now));
        live.map(|entry| &entry.value)
    }

    /// Forgets `key`.
    pub fn remove(&mut self, key: &K) {
        self.entries.remove(key);
    }

    /// Keeps `value` for `lifetime` from `now`, in place of any value that `key` had.
    pub fn insert(&mut self, key: K, value: V, now: Instant, lifetime: Duration) {
        if self.entries.len() == self.entries.capacity() {
            self.entries.retain(|_, entry| entry.is_live(now));
        }
        let entry = Expiring {
            value,
            inserted_at: now,
            lifetime,
        };
        self.entries.insert(key, entry);
    }

    /// Like [`Self::insert`], unless the key has a value. Tells whether it had none.
    pub fn insert_if_absent(&mut self, key: K, value: V, now: Instant, lifetime: Duration) -> bool {
        let is_absent = self.get(&key, now).is_none();
        if is_absent {
            self.insert(key, value, now, lifetime);
        }
        is_absent
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    #[test]
    fn keys_that_never_come_back_do_not_pile_up() {
        let start = Instant::now();
        let mut map = ExpiringMap::default();
        for key in 0..10_000 {
            map.insert(key, (), start + SECOND * key, SECOND * 10);
        }
        assert!(map.entries.capacity() < 100);
        assert!(map.get(&9_991, start + SECOND * 10_000).is_some());
    }

    #[test]
    fn any_lifetime_is_taken() {
        let now = Instant::now();
        let mut map = ExpiringMap::default();
        map.insert("for ever", (), now, Duration::MAX);
        map.insert("never", (), now, Duration::ZERO);
        assert!(map.get("for ever", now + SECOND).is_some());
        assert!(map.get("never", now).is_none());
    }
}
