//! The images that workloads and custom resources name. One that has no pods now, such as a
//! CronJob, will still need them.

use std::sync::Arc;

use controller_kit::{
    Process,
    watch::{Cache, Key, Watchable},
};
use image_usage::{
    images, resources,
    workloads::{CronJob, DaemonSet, Deployment, StatefulSet, Template, Workload},
};
use kuik_core::ImageRef;
use registry_access::pull_secrets::PullIdentity;

/// What is kept of a workload.
#[derive(PartialEq)]
pub struct TemplateEntry {
    pub identity: Arc<PullIdentity>,
    pub images: Box<[ImageRef]>,
}

impl TemplateEntry {
    fn of(template: &Template) -> Option<Self> {
        if !template.is_pending() {
            return None;
        }
        let namespace = template.metadata.namespace.as_deref()?;
        let images = images::named_by(&template.pod)
            .filter(|named| named.may_be_pulled())
            .filter_map(|named| named.written.parse().ok());
        // Admission gives a pod its ServiceAccount's pull secrets only if it names none itself.
        let mut identity = template.pod.spec.pull_identity(namespace);
        if !identity.secrets.is_empty() {
            identity.service_account = None;
        }
        Some(Self {
            identity: identity.into(),
            images: images.collect(),
        })
    }
}

#[derive(Clone, Default)]
pub struct TemplateImages {
    by_kind: [Cache<TemplateEntry>; 5],
}

impl TemplateImages {
    pub fn watch(&self, process: &Process) {
        let [deployments, stateful_sets, daemon_sets, cron_jobs, custom] = &self.by_kind;
        watch_kind::<Deployment>(process, deployments);
        watch_kind::<StatefulSet>(process, stateful_sets);
        watch_kind::<DaemonSet>(process, daemon_sets);
        watch_kind::<CronJob>(process, cron_jobs);
        let keep = |template| TemplateEntry::of(&template);
        resources::follow(process, custom, async {}, keep);
    }

    pub async fn synced(&self) {
        for cache in &self.by_kind {
            cache.synced().await;
        }
    }

    pub fn entries(&self) -> impl Iterator<Item = Arc<TemplateEntry>> {
        self.by_kind.iter().flat_map(Cache::values)
    }

    /// Calls `notify` for each image that a workload named before a change, or names after it.
    pub fn on_change(&self, notify: impl Fn(&Key, &ImageRef) + Clone + Send + Sync + 'static) {
        for cache in &self.by_kind {
            let notify = notify.clone();
            cache.on_change(move |key, old, new| {
                if old == new {
                    return;
                }
                for image in old.into_iter().chain(new).flat_map(|entry| &entry.images) {
                    notify(key, image);
                }
            });
        }
    }
}

fn watch_kind<K: Watchable>(process: &Process, cache: &Cache<TemplateEntry>) {
    cache.watch(process, |workload: Workload<K>| {
        TemplateEntry::of(&workload.into())
    });
}
