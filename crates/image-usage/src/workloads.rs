//! The objects that make pods, as their templates alone.
//!
//! A workload that has no pods now, such as a CronJob, still needs its images when it next makes
//! one.

use std::{borrow::Cow, marker::PhantomData};

use crate::{images, pods::Pod};
use controller_kit::watch::{Watchable, list_pages};
use futures::{FutureExt, future::try_join_all};
pub use k8s_openapi::api::{
    apps::v1::{DaemonSet, Deployment, ReplicaSet, StatefulSet},
    batch::v1::{CronJob, Job},
};
use k8s_openapi::{
    NamespaceResourceScope,
    apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference},
};
use kube::{Api, Client, Resource, api::ListParams};
use serde::Deserialize;

/// A workload of the kind `K`. It may be scaled to zero, or suspended.
#[derive(Deserialize, Clone, Debug)]
#[serde(bound = "")]
pub struct Workload<K> {
    metadata: ObjectMeta,
    #[serde(default)]
    spec: Spec,
    #[serde(skip)]
    kind: PhantomData<fn() -> K>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    template: Pod,
    suspend: bool,
    job_template: Option<Box<JobTemplate>>,
}

#[derive(Clone, Debug, Default, Deserialize)]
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

    /// Whether the workload's next pod would come of it. A Deployment speaks for its ReplicaSets.
    pub fn is_current(&self) -> bool {
        self.is_pending() && self.revision().is_none()
    }

    /// A pod as the workload would create it.
    pub fn next_pod(&self) -> Pod {
        let owner = OwnerReference {
            kind: self.kind.to_string(),
            name: self.metadata.name.clone().unwrap_or_default(),
            ..OwnerReference::default()
        };
        let mut pod = self.pod.clone();
        pod.metadata.namespace = self.metadata.namespace.clone();
        pod.metadata.owner_references = Some(vec![owner]);
        pod
    }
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
