//! Images that a workload will need although no pod may use them now.

use std::sync::Arc;

use controller_kit::{
    Process,
    watch::{Cache, Watchable},
};
use image_usage::{
    resources,
    workloads::{self, CronJob, DaemonSet, Deployment, Job, ReplicaSet, StatefulSet, Workload},
};
use kuik_core::ImageRef;

use super::{Rules, Usage, Use, WorkloadId};

type TemplateCache = Cache<Template, Use>;

/// What is kept of a workload.
#[derive(PartialEq)]
pub struct Template {
    /// Such as `CronJob shop/report`.
    pub name: Box<str>,
    pub usage: Option<Arc<Usage>>,
    /// Only the ReplicaSet of a Deployment has this.
    revision: Option<Revision>,
}

#[derive(PartialEq)]
struct Revision {
    deployment_uid: Arc<str>,
    number: u64,
}

/// The templates of every kind of workload.
pub struct Templates {
    deployments: TemplateCache,
    stateful_sets: TemplateCache,
    daemon_sets: TemplateCache,
    cron_jobs: TemplateCache,
    jobs: TemplateCache,
    replica_sets: TemplateCache,
    custom_resources: TemplateCache,
}

impl Template {
    fn of(rules: &Rules, template: &workloads::Template) -> Option<Self> {
        let namespace = template.metadata.namespace.as_deref()?;
        let name = template.metadata.name.as_deref()?;
        if !template.is_pending() {
            return None;
        }
        let usage = Usage::of(rules, namespace, &template.pod, |_| false).map(|mut usage| {
            usage.provenance.workload = WorkloadId::new(namespace, &template.kind, name);
            Arc::new(usage)
        });
        let revision = template.revision().map(|(owner, number)| Revision {
            deployment_uid: owner.into(),
            number,
        });
        // A revision without cached images still makes the earlier ones older.
        if usage.is_none() && revision.is_none() {
            return None;
        }
        Some(Self {
            name: format!("{} {namespace}/{name}", template.kind).into(),
            usage,
            revision,
        })
    }

    fn keys(&self) -> Vec<Use> {
        let mut keys = self.usage.as_deref().map(Usage::keys).unwrap_or_default();
        keys.retain(|key| matches!(key, Use::Image(_) | Use::Repo(_)));
        if let Some(revision) = &self.revision {
            keys.push(Use::Revisions(revision.deployment_uid.clone()));
        }
        keys
    }

    fn revision_number(&self) -> Option<u64> {
        Some(self.revision.as_ref()?.number)
    }
}

impl Default for Templates {
    fn default() -> Self {
        let cache = || Cache::indexed(Template::keys);
        Self {
            deployments: cache(),
            stateful_sets: cache(),
            daemon_sets: cache(),
            cron_jobs: cache(),
            jobs: cache(),
            replica_sets: cache(),
            custom_resources: cache(),
        }
    }
}

impl Templates {
    fn caches(&self) -> [&TemplateCache; 7] {
        [
            &self.deployments,
            &self.stateful_sets,
            &self.daemon_sets,
            &self.cron_jobs,
            &self.jobs,
            &self.replica_sets,
            &self.custom_resources,
        ]
    }

    /// Watches each kind, once `prerequisite` has ended.
    pub(super) fn watch_after<P>(&self, process: &Process, rules: &Arc<Rules>, prerequisite: &P)
    where
        P: Future<Output = ()> + Clone + Send + 'static,
    {
        let watcher = KindWatcher {
            process,
            rules,
            prerequisite,
        };
        watcher.watch::<Deployment>(&self.deployments);
        watcher.watch::<StatefulSet>(&self.stateful_sets);
        watcher.watch::<DaemonSet>(&self.daemon_sets);
        watcher.watch::<CronJob>(&self.cron_jobs);
        watcher.watch::<Job>(&self.jobs);
        watcher.watch::<ReplicaSet>(&self.replica_sets);

        let rules = rules.clone();
        let keep = move |template| Template::of(&rules, &template);
        resources::follow(process, &self.custom_resources, prerequisite.clone(), keep);
    }

    #[cfg(test)]
    pub(super) fn preload_nothing(&self) {
        for cache in self.caches() {
            cache.preload([]);
        }
    }

    pub(super) fn relist(&self) {
        for cache in self.caches() {
            cache.relist();
        }
    }

    pub(super) fn is_synced(&self) -> bool {
        self.caches().into_iter().all(Cache::is_synced)
    }

    pub(super) async fn synced(&self) {
        for cache in self.caches() {
            cache.synced().await;
        }
    }

    /// Calls `listener` with the old and the new template after each change.
    pub fn on_change(
        &self,
        listener: impl Fn(Option<&Template>, Option<&Template>) + Clone + Send + Sync + 'static,
    ) {
        for cache in self.caches() {
            let listener = listener.clone();
            cache.on_change(move |_, old, new| listener(old, new));
        }
    }

    /// The templates that have this use, less the revisions that are too old to be rolled back to.
    pub fn find(&self, key: &Use) -> Vec<Arc<Template>> {
        if !matches!(key, Use::Image(_) | Use::Repo(_)) {
            return Vec::new();
        }
        let found = self.caches().into_iter().flat_map(|cache| cache.find(key));
        found.filter(|template| self.is_recent(template)).collect()
    }

    fn is_recent(&self, template: &Template) -> bool {
        let Some(number) = template.revision_number() else {
            return true;
        };
        let revisions = self.revisions_beside(template);
        let numbers = revisions.iter().filter_map(|other| other.revision_number());
        workloads::is_recent_revision(number, numbers)
    }

    /// Every revision of the Deployment that `template` is a revision of.
    pub fn revisions_beside(&self, template: &Template) -> Vec<Arc<Template>> {
        let Some(revision) = &template.revision else {
            return Vec::new();
        };
        self.replica_sets
            .find(&Use::Revisions(revision.deployment_uid.clone()))
    }

    /// What each workload's next pod would need. A Deployment speaks for its ReplicaSets.
    pub fn next_pods(&self) -> Vec<Arc<Usage>> {
        let templates = self.caches().into_iter().flat_map(Cache::values);
        templates
            .filter(|template| template.revision.is_none())
            .filter_map(|template| template.usage.clone())
            .collect()
    }

    /// The images of every template, recent or not.
    pub fn images(&self) -> Vec<ImageRef> {
        let mut images = Vec::new();
        for key in self.caches().into_iter().flat_map(Cache::index_keys) {
            if let Use::Image(image) = key {
                images.push(image);
            }
        }
        images
    }
}

/// What the watches of all kinds have in common.
struct KindWatcher<'a, P> {
    process: &'a Process,
    rules: &'a Arc<Rules>,
    prerequisite: &'a P,
}

impl<P: Future<Output = ()> + Clone + Send + 'static> KindWatcher<'_, P> {
    fn watch<K: Watchable>(&self, cache: &TemplateCache) {
        let rules = self.rules.clone();
        let keep = move |workload: Workload<K>| Template::of(&rules, &workload.into());
        cache.watch_after(self.process, self.prerequisite.clone(), keep);
    }
}
