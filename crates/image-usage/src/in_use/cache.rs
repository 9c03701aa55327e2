//! Watch caches of the templates of every kind of workload and custom resource.

use std::{hash::Hash, sync::Arc};

use controller_kit::{
    Process,
    watch::{Cache, Watchable},
};

use super::is_recent_revision;
use crate::{
    owners::{Owner, Owners},
    resources,
    workloads::{CronJob, DaemonSet, Deployment, Job, ReplicaSet, StatefulSet, Template, Workload},
};

/// What a controller keeps of one template.
pub trait Indexed: PartialEq + Send + Sync + 'static {
    /// A way to look it up.
    type Key: Clone + Eq + Hash + Send + Sync + 'static;

    /// Every key that it is found by.
    fn keys(&self) -> Vec<Self::Key>;
}

/// What is kept of each template, as `V`, and who owns each workload. Clones share it.
pub struct TemplateCache<V: Indexed> {
    /// One for each kind that [`Self::watch_after`] names.
    by_kind: [KindCache<V>; 7],
}

type KindCache<V> = Cache<Arc<Entry<V>>, Index<<V as Indexed>::Key>>;

/// One workload or custom resource.
#[derive(PartialEq)]
struct Entry<V> {
    uid: Box<str>,
    owner: Option<Owner>,
    /// Only the ReplicaSet of a Deployment has this.
    revision: Option<Revision>,
    /// A custom resource may describe several pods.
    values: Box<[Arc<V>]>,
}

#[derive(PartialEq)]
struct Revision {
    deployment_uid: Box<str>,
    number: u64,
}

#[derive(Clone, PartialEq, Eq, Hash)]
enum Index<K> {
    Value(K),
    /// The workload with this UID, if it has an owner.
    Owned(Box<str>),
    /// The ReplicaSets of the Deployment with this UID.
    RevisionOf(Box<str>),
}

impl<V: Indexed> Entry<V> {
    /// `templates` are those of one object.
    fn of(templates: &[Template], keep: &impl Fn(&Template) -> Option<V>) -> Option<Arc<Self>> {
        let first = templates.first()?;
        let pending = templates.iter().filter(|template| template.is_pending());
        let revision = first.revision().filter(|_| first.is_pending());
        let entry = Self {
            uid: first.metadata.uid.as_deref().unwrap_or_default().into(),
            owner: Owner::of(&first.metadata),
            revision: revision.map(|(uid, number)| Revision {
                deployment_uid: uid.into(),
                number,
            }),
            values: pending.filter_map(keep).map(Arc::new).collect(),
        };
        // A revision of which nothing is kept still makes the earlier ones older.
        let is_of_use =
            !entry.values.is_empty() || entry.owner.is_some() || entry.revision.is_some();
        is_of_use.then(|| Arc::new(entry))
    }

    fn keys(self: &Arc<Self>) -> Vec<Index<V::Key>> {
        let keys = self.values.iter().flat_map(|value| value.keys());
        let mut keys: Vec<_> = keys.map(Index::Value).collect();
        if self.owner.is_some() {
            keys.push(Index::Owned(self.uid.clone()));
        }
        if let Some(revision) = &self.revision {
            keys.push(Index::RevisionOf(revision.deployment_uid.clone()));
        }
        keys
    }
}

impl<V: Indexed> Default for TemplateCache<V> {
    fn default() -> Self {
        Self {
            by_kind: std::array::from_fn(|_| Cache::indexed(Entry::keys)),
        }
    }
}

impl<V: Indexed> Clone for TemplateCache<V> {
    fn clone(&self) -> Self {
        Self {
            by_kind: self.by_kind.clone(),
        }
    }
}

impl<V: Indexed> TemplateCache<V> {
    /// Watches each kind, once `prerequisite` has ended. `keep` is given only the templates that
    /// pods may yet come of.
    pub fn watch_after<P, F>(&self, process: &Process, prerequisite: P, keep: F)
    where
        P: Future<Output = ()> + Clone + Send + 'static,
        F: Fn(&Template) -> Option<V> + Clone + Send + Sync + 'static,
    {
        let [
            deployments,
            stateful_sets,
            daemon_sets,
            replica_sets,
            cron_jobs,
            jobs,
            custom,
        ] = &self.by_kind;
        let watcher = KindWatcher {
            process,
            prerequisite: prerequisite.clone(),
            keep: keep.clone(),
        };
        watcher.watch::<Deployment, V>(deployments);
        watcher.watch::<StatefulSet, V>(stateful_sets);
        watcher.watch::<DaemonSet, V>(daemon_sets);
        watcher.watch::<ReplicaSet, V>(replica_sets);
        watcher.watch::<CronJob, V>(cron_jobs);
        watcher.watch::<Job, V>(jobs);
        resources::follow(process, custom, prerequisite, move |templates| {
            Entry::of(templates, &keep)
        });
    }

    /// Counts as synced with nothing in it. This is for a test, in which no watch feeds it.
    pub fn mark_synced(&self) {
        self.by_kind.iter().for_each(Cache::mark_synced);
    }

    /// Lists every workload again, for when `keep` would now judge some of them otherwise.
    pub fn relist(&self) {
        self.by_kind.iter().for_each(Cache::relist);
    }

    /// Whether every kind has been listed.
    pub fn is_synced(&self) -> bool {
        self.by_kind.iter().all(Cache::is_synced)
    }

    /// Waits until that is so.
    pub async fn synced(&self) {
        for cache in &self.by_kind {
            cache.synced().await;
        }
    }

    /// Calls `listener` with the old and the new values of a workload that has changed.
    ///
    /// The other revisions of a Deployment are then passed as old values too, since one of them may
    /// have become the previous revision, or stopped being that.
    pub fn on_change(
        &self,
        listener: impl Fn(&[Arc<V>], &[Arc<V>]) + Clone + Send + Sync + 'static,
    ) {
        for cache in &self.by_kind {
            let this = self.clone();
            let listener = listener.clone();
            cache.on_change(move |_, old, new| {
                let Some(entry) = old.or(new).filter(|_| old != new) else {
                    return;
                };
                listener(values_of(old), values_of(new));
                for revision in this.revisions_beside(entry) {
                    listener(&revision.values, &[]);
                }
            });
        }
    }

    /// The templates under a key that are needed.
    pub fn find(&self, key: &V::Key) -> Vec<Arc<V>> {
        let entries = self.entries_under(&Index::Value(key.clone()));
        let mut values = collect_values(entries.iter().filter(|entry| self.is_recent(entry)));
        values.retain(|value| value.keys().contains(key));
        values
    }

    /// Every template that is needed, which includes those for a rollback.
    pub fn needed(&self) -> Vec<Arc<V>> {
        collect_values(self.entries().iter().filter(|entry| self.is_recent(entry)))
    }

    /// What each workload's next pod would come of. A Deployment speaks for its ReplicaSets.
    pub fn current(&self) -> Vec<Arc<V>> {
        let entries = self.entries();
        collect_values(entries.iter().filter(|entry| entry.revision.is_none()))
    }

    fn entries(&self) -> Vec<Arc<Entry<V>>> {
        let entries = self.by_kind.iter().flat_map(Cache::values);
        entries.map(Arc::unwrap_or_clone).collect()
    }

    fn entries_under(&self, index: &Index<V::Key>) -> Vec<Arc<Entry<V>>> {
        let entries = self.by_kind.iter().flat_map(|cache| cache.find(index));
        entries.map(Arc::unwrap_or_clone).collect()
    }

    fn revisions_beside(&self, entry: &Entry<V>) -> Vec<Arc<Entry<V>>> {
        match &entry.revision {
            Some(revision) => {
                self.entries_under(&Index::RevisionOf(revision.deployment_uid.clone()))
            }
            None => Vec::new(),
        }
    }

    fn is_recent(&self, entry: &Entry<V>) -> bool {
        let Some(revision) = &entry.revision else {
            return true;
        };
        let others = self.revisions_beside(entry);
        let others = others.iter().filter_map(|other| other.revision.as_ref());
        is_recent_revision(revision.number, others.map(|other| other.number))
    }
}

impl<V: Indexed> Owners for TemplateCache<V> {
    fn owner_of(&self, uid: &str) -> Option<Owner> {
        let entry = self.entries_under(&Index::Owned(uid.into())).pop()?;
        entry.owner.clone()
    }
}

fn values_of<V>(entry: Option<&Arc<Entry<V>>>) -> &[Arc<V>] {
    entry.map_or(&[], |entry| &entry.values)
}

fn collect_values<'a, V: 'a>(entries: impl Iterator<Item = &'a Arc<Entry<V>>>) -> Vec<Arc<V>> {
    entries.flat_map(|entry| entry.values.to_vec()).collect()
}

/// What the watches of all kinds have in common.
struct KindWatcher<'a, P, F> {
    process: &'a Process,
    prerequisite: P,
    keep: F,
}

impl<P: Future<Output = ()> + Clone + Send + 'static, F> KindWatcher<'_, P, F> {
    fn watch<K: Watchable, V: Indexed>(&self, cache: &KindCache<V>)
    where
        F: Fn(&Template) -> Option<V> + Clone + Send + 'static,
    {
        let keep = self.keep.clone();
        let entry_of = move |workload: Workload<K>| Entry::of(&[workload.into()], &keep);
        cache.watch_after(self.process, self.prerequisite.clone(), entry_of);
    }
}
