//! A map whose values live only as long as someone else holds them.

use std::{
    collections::HashMap,
    hash::Hash,
    sync::{Arc, Weak},
};

use parking_lot::Mutex;

/// The values that are in use, by key.
pub struct WeakMap<K, V> {
    entries: Mutex<HashMap<K, Weak<V>>>,
}

impl<K, V> Default for WeakMap<K, V> {
    fn default() -> Self {
        Self {
            entries: Mutex::default(),
        }
    }
}

impl<K: Eq + Hash, V> WeakMap<K, V> {
    /// The value that others hold under `key`.
    pub fn get(&self, key: &K) -> Option<Arc<V>> {
        self.entries.lock().get(key)?.upgrade()
    }

    /// The value that others hold under `key`, or else a new one.
    pub fn get_or_make(&self, key: K, make: impl FnOnce() -> V) -> Arc<V> {
        let mut entries = self.entries.lock();
        if let Some(value) = entries.get(&key).and_then(Weak::upgrade) {
            return value;
        }
        // Dead entries are dropped when the map would otherwise have to grow.
        if entries.len() == entries.capacity() {
            entries.retain(|_, value| value.strong_count() > 0);
        }
        let value = Arc::new(make());
        entries.insert(key, Arc::downgrade(&value));
        value
    }

    #[cfg(test)]
    pub(crate) fn len(&self) -> usize {
        self.entries.lock().len()
    }
}
