//! The objects that make pods, as their templates alone.
//!
//! A workload that has no pods now, such as a CronJob, still needs its images when it next makes
//! one.

use std::{borrow::Cow, cmp::Reverse, collections::HashMap, fmt, marker::PhantomData};

use controller_kit::watch::{Watchable, list_pages};
use futures::{FutureExt, future::try_join_all};
pub use k8s_openapi::api::{
    apps::v1::{DaemonSet, Deployment, ReplicaSet, StatefulSet},
    batch::v1::{CronJob, Job},
};
use k8s_openapi::{NamespaceResourceScope, apimachinery::pkg::apis::meta::v1::ObjectMeta};
use kube::{Api, Client, Resource, api::ListParams};
use serde::Deserialize;

use crate::{images, pods::Pod};

/// A Deployment's current revision, and the one that `kubectl rollout undo` goes back to.
pub const KEPT_REVISIONS: usize = 2;

/// A workload of the kind `K`. It may be scaled to zero, or suspended.
#[derive(Deserialize)]
#[serde(bound = "")]
pub struct Workload<K> {
    metadata: ObjectMeta,
    #[serde(default)]
    spec: Spec,
    #[serde(skip)]
    kind: PhantomData<fn() -> K>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    template: Pod,
    suspend: bool,
    job_template: Option<Box<JobTemplate>>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
struct JobTemplate {
    spec: Spec,
}

/// A workload of any kind.
#[derive(Clone, Debug)]
pub struct Template {
    /// Such as `Deployment`.
    pub kind: Cow<'static, str>,
    /// The workload's own metadata.
    pub metadata: ObjectMeta,
    /// What its pods are made from.
    pub pod: Pod,
    /// Whether `spec.suspend` is set.
    pub is_suspended: bool,
}

impl<K: Resource<DynamicType = ()>> From<Workload<K>> for Template {
    fn from(Workload { metadata, spec, .. }: Workload<K>) -> Self {
        let mut pod = spec
            .job_template
            .map_or(spec.template, |job| job.spec.template);
        images::inherit_listed(&metadata, &mut pod);
        Self {
            kind: K::kind(&()),
            metadata,
            pod,
            is_suspended: spec.suspend,
        }
    }
}

impl Template {
    /// The UID of the Deployment that a ReplicaSet belongs to, and which revision of it this is.
    pub fn revision(&self) -> Option<(&str, u64)> {
        let owner = self
            .metadata
            .owner_references
            .iter()
            .flatten()
            .find(|owner| owner.kind == "Deployment")?;
        let revision = self
            .metadata
            .annotations
            .as_ref()?
            .get("deployment.kubernetes.io/revision")?;
        Some((&owner.uid, revision.parse().ok()?))
    }

    /// Whether pods may yet come of it. A Job that is not suspended already has its own.
    pub fn is_pending(&self) -> bool {
        self.metadata.deletion_timestamp.is_none() && (self.kind != "Job" || self.is_suspended)
    }
}

/// The templates that pods may yet come of, with no more of a Deployment than [`KEPT_REVISIONS`].
pub fn recent(mut templates: Vec<Template>) -> Vec<Template> {
    let mut revisions = HashMap::<String, Vec<u64>>::new();
    for (deployment, revision) in templates.iter().filter_map(Template::revision) {
        revisions
            .entry(deployment.into())
            .or_default()
            .push(revision);
    }
    templates.sort_by_key(|template| Reverse(template.revision().map(|(_, revision)| revision)));
    templates.retain(|template| {
        let is_recent = template.revision().is_none_or(|(deployment, revision)| {
            is_recent_revision(revision, revisions[deployment].iter().copied())
        });
        template.is_pending() && is_recent
    });
    templates
}

/// Whether `revision` is among the last [`KEPT_REVISIONS`] of `all` that its Deployment has.
pub fn is_recent_revision(revision: u64, all: impl IntoIterator<Item = u64>) -> bool {
    let newer = all.into_iter().filter(|other| *other > revision);
    newer.count() < KEPT_REVISIONS
}

/// The workloads of all six kinds, in one namespace or in all.
pub async fn list(
    client: &Client,
    namespace: Option<&str>,
    params: &ListParams,
) -> kube::Result<Vec<Template>> {
    let lists = try_join_all([
        list_kind::<Deployment>(client, namespace, params).boxed(),
        list_kind::<StatefulSet>(client, namespace, params).boxed(),
        list_kind::<DaemonSet>(client, namespace, params).boxed(),
        list_kind::<ReplicaSet>(client, namespace, params).boxed(),
        list_kind::<CronJob>(client, namespace, params).boxed(),
        list_kind::<Job>(client, namespace, params).boxed(),
    ]);
    Ok(lists.await?.into_iter().flatten().collect())
}

async fn list_kind<K: Watchable>(
    client: &Client,
    namespace: Option<&str>,
    params: &ListParams,
) -> kube::Result<Vec<Template>> {
    let api: Api<Workload<K>> = match namespace {
        Some(namespace) => Api::namespaced(client.clone(), namespace),
        None => Api::all(client.clone()),
    };
    let mut templates = Vec::new();
    list_pages(&api, params, |workload| templates.push(workload.into())).await?;
    Ok(templates)
}

impl<K> Clone for Workload<K> {
    fn clone(&self) -> Self {
        Self {
            metadata: self.metadata.clone(),
            spec: self.spec.clone(),
            kind: PhantomData,
        }
    }
}

impl<K> fmt::Debug for Workload<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.metadata.name.fmt(f)
    }
}

impl<K: Resource<DynamicType = ()>> Resource for Workload<K> {
    type DynamicType = ();
    type Scope = NamespaceResourceScope;

    fn kind(unit: &()) -> Cow<'_, str> {
        K::kind(unit)
    }

    fn group(unit: &()) -> Cow<'_, str> {
        K::group(unit)
    }

    fn version(unit: &()) -> Cow<'_, str> {
        K::version(unit)
    }

    fn plural(unit: &()) -> Cow<'_, str> {
        K::plural(unit)
    }

    fn meta(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}
