//! The workloads whose templates the Workload strategy changes.
//!
//! Only those that carry our label are watched. Any other is read when one of its pods fails.

use std::sync::Arc;

use controller_kit::{
    Process,
    watch::{Cache, Watchable},
    write,
};
use image_usage::{owners::Owner, pods::PodSpec};
use k8s_openapi::api::{
    apps::v1::{DaemonSet, Deployment, StatefulSet},
    batch::v1::CronJob,
};
use kube::{
    Api, ResourceExt,
    api::{ApiResource, DynamicObject, GroupVersionKind, Patch},
    core::PartialObjectMeta,
    runtime::watcher,
};
use kuik_core::{
    api::failover::{SWITCHED_LABEL, SWITCHES_ANNOTATION, Switch},
    names::is_object_name,
};
use serde_json::{Value, json};

use super::metrics::SwitchCounter;
use crate::{
    history::Journal,
    usage::workload_key::{Kind, WorkloadKey},
};

/// What is kept of a workload that has been switched.
#[derive(PartialEq)]
pub struct Switched {
    pub uid: String,
    pub journal: Journal,
}

#[derive(Clone)]
pub struct SwitchedWorkloads {
    by_kind: [Cache<Switched>; Kind::ALL.len()],
}

impl SwitchedWorkloads {
    pub fn watch(process: &Process) -> Self {
        let by_kind = Kind::ALL.map(|kind| match kind {
            Kind::Deployment => watch_labelled::<Deployment>(process),
            Kind::StatefulSet => watch_labelled::<StatefulSet>(process),
            Kind::DaemonSet => watch_labelled::<DaemonSet>(process),
            Kind::CronJob => watch_labelled::<CronJob>(process),
        });
        Self { by_kind }
    }

    fn cache(&self, kind: Kind) -> &Cache<Switched> {
        &self.by_kind[kind as usize]
    }

    pub async fn synced(&self) {
        for cache in &self.by_kind {
            cache.synced().await;
        }
    }

    pub fn on_change(&self, listener: impl Fn(WorkloadKey) + Clone + Send + Sync + 'static) {
        for kind in Kind::ALL {
            let listener = listener.clone();
            self.cache(kind).on_change(move |key, old, new| {
                if old != new {
                    listener(WorkloadKey {
                        kind,
                        key: key.clone(),
                    });
                }
            });
        }
    }

    pub fn get(&self, workload: &WorkloadKey) -> Option<Arc<Switched>> {
        self.cache(workload.kind).get(&workload.key)
    }

    pub fn keys(&self) -> Vec<WorkloadKey> {
        let mut keys = Vec::new();
        for kind in Kind::ALL {
            for key in self.cache(kind).keys() {
                keys.push(WorkloadKey { kind, key });
            }
        }
        keys
    }
}

fn watch_labelled<K: Watchable>(process: &Process) -> Cache<Switched> {
    let keep = |object: PartialObjectMeta<K>| {
        Some(Switched {
            journal: Journal::of(&object.metadata),
            uid: object.metadata.uid?,
        })
    };
    let labelled = watcher::Config::default().labels(SWITCHED_LABEL);
    let cache = Cache::default();
    cache.watch_only(process, Api::all(process.client.clone()), labelled, keep);
    cache
}

/// A workload as the API server has it now.
pub struct Workload {
    api: Api<DynamicObject>,
    kind: Kind,
    object: DynamicObject,
    pub template: PodSpec,
}

impl Workload {
    pub fn journal(&self) -> Journal {
        Journal::of(&self.object.metadata)
    }

    pub fn image_of(&self, name: &str) -> Option<&str> {
        let mut containers = self.template.containers();
        let (.., container) = containers.find(|(.., container)| container.name == name)?;
        Some(&container.image)
    }

    /// A patch that sets the journal, if the workload has not changed since it was read.
    fn journal_patch(&self, journal: &Journal) -> Value {
        let annotation = journal.annotation();
        json!({"metadata": {
            "resourceVersion": self.object.metadata.resource_version,
            "labels": {SWITCHED_LABEL: annotation.is_some().then_some("true")},
            "annotations": {SWITCHES_ANNOTATION: annotation},
        }})
    }
}

/// Reads and writes the templates of workloads.
#[derive(Clone)]
pub struct Templates {
    pub process: Process,
    pub counter: SwitchCounter,
}

impl Templates {
    /// Gives `None` for an owner that is gone, or has no template that can change.
    pub async fn read(&self, owner: &Owner, namespace: &str) -> anyhow::Result<Option<Workload>> {
        let Some(kind) = Kind::of(owner).filter(|_| is_object_name(&owner.name)) else {
            return Ok(None);
        };
        let resource = ApiResource::from_gvk(&GroupVersionKind::gvk(
            kind.group(),
            "v1",
            &kind.to_string(),
        ));
        let api = Api::<DynamicObject>::namespaced_with(
            self.process.client.clone(),
            namespace,
            &resource,
        );
        let object = match api.get_opt(&owner.name).await? {
            Some(object) if object.metadata.uid.as_deref() == Some(&owner.uid) => object,
            _ => return Ok(None),
        };
        let mut spec = &object.data;
        for field in kind.path_to_pod_spec() {
            spec = &spec[field];
        }
        let template = serde_json::from_value(spec.clone())?;
        Ok(Some(Workload {
            api,
            kind,
            object,
            template,
        }))
    }

    /// Changes a container's image and the journal in one write.
    pub async fn switch(
        &self,
        workload: &Workload,
        switch: &Switch,
        journal: &Journal,
    ) -> kube::Result<()> {
        let mut patch = workload.journal_patch(journal);
        let mut spec = &mut patch;
        for field in workload.kind.path_to_pod_spec() {
            spec = &mut spec[field];
        }
        for (list, _, container) in workload.template.containers() {
            if container.name == switch.target.container {
                spec[list.field()] = json!([{"name": container.name, "image": switch.new_image}]);
            }
        }
        self.patch(workload, patch).await?;
        self.counter.count_template();
        Ok(())
    }

    pub async fn set_journal(&self, workload: &Workload, journal: &Journal) -> kube::Result<()> {
        self.patch(workload, workload.journal_patch(journal)).await
    }

    async fn patch(&self, workload: &Workload, patch: Value) -> kube::Result<()> {
        let name = workload.object.name_any();
        let params = write::params(&self.process);
        workload
            .api
            .patch(&name, &params, &Patch::Strategic(patch))
            .await?;
        Ok(())
    }
}
