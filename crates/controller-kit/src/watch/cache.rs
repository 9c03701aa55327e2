//! The cache itself: its values, their index, and who is told of a change.

use std::{
    collections::{BTreeMap, HashMap},
    hash::Hash,
    sync::Arc,
};

use kube::Resource;
use parking_lot::RwLock;
use tokio::sync::{Notify, watch};

use super::key::Key;

/// What is kept of each object, as `V`, found by its key or by the index keys `I`. Clones share it.
pub struct Cache<V, I = ()> {
    shared: Arc<Shared<V, I>>,
}

type Listener<V> = Box<dyn Fn(&Key, Option<&V>, Option<&V>) + Send + Sync>;

struct Shared<V, I> {
    table: RwLock<Table<V, I>>,
    index_keys: fn(&V) -> Vec<I>,
    listeners: RwLock<Vec<Listener<V>>>,
    is_synced: watch::Sender<bool>,
    is_installed: watch::Sender<bool>,
    relist_requested: Notify,
}

struct Table<V, I> {
    rows: BTreeMap<Key, Row<V>>,
    /// Each list is sorted. Most have one key, for which a tree would take ten times the memory.
    index: HashMap<I, Vec<Key>>,
}

struct Row<V> {
    /// The resource version that the value was made from.
    version: u64,
    value: Arc<V>,
}

/// When a change replaces what the cache holds.
#[derive(Clone, Copy)]
pub(super) enum Condition {
    Always,
    /// Unless the cache holds the same version or a newer one.
    UnlessOutdated,
    /// Only if the cache holds an older version.
    IfHeldAndOlder,
}

impl Condition {
    fn allows(self, held: Option<u64>, new: u64) -> bool {
        match self {
            Self::Always => true,
            Self::UnlessOutdated => new == 0 || held.is_none_or(|held| held < new),
            Self::IfHeldAndOlder => held.is_some_and(|held| held < new),
        }
    }
}

/// The resource versions of one kind are increasing numbers. Anything else reads as 0.
pub(super) fn version_of(object: &impl Resource) -> u64 {
    let version = object.meta().resource_version.as_deref();
    version.and_then(|text| text.parse().ok()).unwrap_or(0)
}

impl<V, I> Clone for Cache<V, I> {
    fn clone(&self) -> Self {
        Self {
            shared: self.shared.clone(),
        }
    }
}

impl<V: Send + Sync + 'static> Default for Cache<V> {
    fn default() -> Self {
        Self::indexed(|_| Vec::new())
    }
}

impl<V: Send + Sync + 'static, I: Eq + Hash + Send + Sync + 'static> Cache<V, I> {
    /// An empty cache whose values are also found by what `index_keys` gives for them.
    pub fn indexed(index_keys: fn(&V) -> Vec<I>) -> Self {
        let table = Table {
            rows: BTreeMap::new(),
            index: HashMap::new(),
        };
        let shared = Shared {
            table: RwLock::new(table),
            index_keys,
            listeners: RwLock::default(),
            is_synced: watch::Sender::new(false),
            is_installed: watch::Sender::new(false),
            relist_requested: Notify::new(),
        };
        Self {
            shared: Arc::new(shared),
        }
    }

    /// Calls `listener` with the old and the new value after each change. It may read any cache.
    pub fn on_change(
        &self,
        listener: impl Fn(&Key, Option<&V>, Option<&V>) + Send + Sync + 'static,
    ) {
        self.shared.listeners.write().push(Box::new(listener));
    }

    /// The value of one object.
    pub fn get(&self, key: &Key) -> Option<Arc<V>> {
        let table = self.shared.table.read();
        Some(table.rows.get(key)?.value.clone())
    }

    /// How many objects there are.
    #[expect(clippy::len_without_is_empty, reason = "nothing asks that")]
    pub fn len(&self) -> usize {
        self.shared.table.read().rows.len()
    }

    /// Every key, in order.
    pub fn keys(&self) -> Vec<Key> {
        self.shared.table.read().rows.keys().cloned().collect()
    }

    /// Every value, in the order of the keys.
    pub fn values(&self) -> Vec<Arc<V>> {
        let table = self.shared.table.read();
        table.rows.values().map(|row| row.value.clone()).collect()
    }

    /// The values under an index key, in the order of their keys.
    pub fn find(&self, index: &I) -> Vec<Arc<V>> {
        let table = self.shared.table.read();
        let keys = table.index.get(index).into_iter().flatten();
        let rows = keys.filter_map(|key| table.rows.get(key));
        rows.map(|row| row.value.clone()).collect()
    }

    /// The keys under an index key, in order.
    pub fn find_keys(&self, index: &I) -> Vec<Key> {
        let table = self.shared.table.read();
        table.index.get(index).cloned().unwrap_or_default()
    }

    /// How many values are under an index key.
    pub fn count(&self, index: &I) -> usize {
        let table = self.shared.table.read();
        table.index.get(index).map_or(0, Vec::len)
    }

    /// Whether any value is under an index key.
    pub fn contains(&self, index: &I) -> bool {
        self.shared.table.read().index.contains_key(index)
    }

    /// Every index key in use.
    pub fn index_keys(&self) -> Vec<I>
    where
        I: Clone,
    {
        self.shared.table.read().index.keys().cloned().collect()
    }

    /// Whether the first list is complete.
    pub fn is_synced(&self) -> bool {
        *self.shared.is_synced.borrow()
    }

    /// Waits until the first list is complete.
    pub async fn synced(&self) {
        let mut receiver = self.shared.is_synced.subscribe();
        // The sender lives in `self`, so the wait cannot fail.
        let _ = receiver.wait_for(|is_synced| *is_synced).await;
    }

    /// Whether the API server serves the kind.
    pub fn is_installed(&self) -> bool {
        *self.shared.is_installed.borrow()
    }

    /// Waits until the kind is installed, or removed.
    pub async fn installation_changed(&self) {
        // The sender lives in `self`, so the wait cannot fail.
        let _ = self.shared.is_installed.subscribe().changed().await;
    }

    /// Lists every object again, for when `keep` would now judge some of them otherwise.
    pub fn relist(&self) {
        self.shared.relist_requested.notify_one();
    }

    /// Takes in the reply to our own write, so that the next pass does not act on what was before.
    pub fn wrote<K: Resource>(&self, mut object: K, keep: impl FnOnce(K) -> V) {
        object.meta_mut().managed_fields = None;
        let key = Key::of(&object);
        let version = version_of(&object);
        // Only a watch may add a key, because the object may have been deleted since.
        self.set(&key, version, Some(keep(object)), Condition::IfHeldAndOlder);
    }

    /// Adds values, and then counts as synced. This is for a cache that is fed from one list.
    pub fn preload(&self, values: impl IntoIterator<Item = (Key, V)>) {
        for (key, value) in values {
            self.set(&key, 0, Some(value), Condition::Always);
        }
        self.mark_synced();
        self.set_installed(true);
    }

    /// Replaces a value, or with `None` removes it, and then tells the listeners.
    pub(super) fn set(&self, key: &Key, version: u64, value: Option<V>, condition: Condition) {
        let new = value.map(Arc::new);
        let mut table = self.shared.table.write();
        // The index shares the allocation of the key that the table already has.
        let (key, held) = match table.rows.get_key_value(key) {
            Some((key, row)) => (key.clone(), Some(row.version)),
            None => (key.clone(), None),
        };
        if !condition.allows(held, version) {
            return;
        }
        let old = table.remove(&key, self.shared.index_keys);
        if let Some(value) = new.clone() {
            table.insert(&key, Row { version, value }, self.shared.index_keys);
        }
        // Listeners may read this cache, so the lock goes first.
        drop(table);

        if old.is_some() || new.is_some() {
            for listener in self.shared.listeners.read().iter() {
                listener(&key, old.as_deref(), new.as_deref());
            }
        }
    }

    /// Sets a value, in a cache that the caller feeds itself.
    pub fn insert(&self, key: &Key, value: V) {
        self.set(key, 0, Some(value), Condition::Always);
    }

    /// Removes a value.
    pub fn remove(&self, key: &Key) {
        self.set(key, 0, None, Condition::Always);
    }

    /// Says that the first list is complete.
    pub fn mark_synced(&self) {
        self.shared.is_synced.send_replace(true);
    }

    pub(super) fn set_installed(&self, is_installed: bool) {
        if self.is_installed() != is_installed {
            self.shared.is_installed.send_replace(is_installed);
        }
    }

    /// Waits for a call of [`Self::relist`], which whoever feeds the cache must answer.
    pub async fn relist_requested(&self) {
        self.shared.relist_requested.notified().await;
    }
}

impl<V, I: Eq + Hash> Table<V, I> {
    fn insert(&mut self, key: &Key, row: Row<V>, index_keys: fn(&V) -> Vec<I>) {
        for index_key in index_keys(&row.value) {
            let keys = self
                .index
                .entry(index_key)
                .or_insert_with(|| Vec::with_capacity(1));
            if let Err(position) = keys.binary_search(key) {
                keys.insert(position, key.clone());
            }
        }
        self.rows.insert(key.clone(), row);
    }

    fn remove(&mut self, key: &Key, index_keys: fn(&V) -> Vec<I>) -> Option<Arc<V>> {
        let row = self.rows.remove(key)?;
        for index_key in index_keys(&row.value) {
            if let Some(keys) = self.index.get_mut(&index_key)
                && let Ok(position) = keys.binary_search(key)
            {
                keys.remove(position);
                if keys.is_empty() {
                    self.index.remove(&index_key);
                }
            }
        }
        Some(row.value)
    }
}
