//! A pod as the few fields that kuik reads. The rest is skipped while parsing.

use std::sync::Arc;

use k8s_openapi::{
    NamespaceResourceScope, api::core::v1::ObjectReference, apimachinery::pkg::apis::meta::v1::ObjectMeta,
};
use kuik_core::rewrite::{self, ContainerKind};
use serde::Deserialize;

use crate::{secrets::PullIdentity, watch::Key};

/// A pod.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Pod {
    /// Its metadata.
    pub metadata: ObjectMeta,
    /// What it runs, and where.
    pub spec: PodSpec,
    /// What the node reports.
    pub status: PodStatus,
}

/// What a pod runs, and where.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodSpec {
    /// The node that it is bound to.
    pub node_name: Option<String>,
    service_account_name: Option<String>,
    image_pull_secrets: Vec<Named>,
    init_containers: Vec<Container>,
    containers: Vec<Container>,
    ephemeral_containers: Vec<Container>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct Named {
    name: String,
}

/// A container of any kind.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Container {
    /// Its name, unique in the pod.
    pub name: String,
    /// Its image, as written.
    pub image: String,
    /// When the node pulls.
    pub image_pull_policy: PullPolicy,
}

/// When a node pulls an image.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
pub enum PullPolicy {
    /// On every start.
    Always,
    /// It does not.
    Never,
    /// When it lacks the image.
    #[default]
    #[serde(other)]
    IfNotPresent,
}

/// What the node reports of a pod.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodStatus {
    /// Pending, Running, Succeeded, Failed or Unknown.
    pub phase: String,
    init_container_statuses: Vec<ContainerStatus>,
    container_statuses: Vec<ContainerStatus>,
    ephemeral_container_statuses: Vec<ContainerStatus>,
}

/// What the node reports of a container.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct ContainerStatus {
    name: String,
    /// The image that this status is about, which lags behind an edit of the spec.
    pub image: String,
    /// What the runtime resolved the image to.
    #[serde(rename = "imageID")]
    pub image_id: String,
    state: State,
}

#[derive(Clone, Debug, Default, Deserialize)]
struct State {
    waiting: Option<Waiting>,
}

/// Why a container has not started.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Waiting {
    /// Such as `ErrImagePull`.
    pub reason: String,
    /// The runtime's words.
    pub message: String,
}

impl ContainerStatus {
    /// Whether it is neither running nor finished.
    pub fn is_waiting(&self) -> bool {
        self.state.waiting.is_some()
    }

    /// Why it waits, if that is a failed pull.
    pub fn pull_failure(&self) -> Option<&Waiting> {
        let reasons = ["ErrImagePull", "ImagePullBackOff", "RegistryUnavailable"];
        self.state.waiting.as_ref().filter(|waiting| reasons.contains(&waiting.reason.as_str()))
    }
}

impl PodSpec {
    /// Every container, with its list and its position there.
    pub fn containers(&self) -> impl Iterator<Item = (ContainerKind, usize, &Container)> {
        [
            (ContainerKind::Init, &self.init_containers),
            (ContainerKind::Main, &self.containers),
            (ContainerKind::Ephemeral, &self.ephemeral_containers),
        ]
        .into_iter()
        .flat_map(|(kind, list)| list.iter().enumerate().map(move |(index, container)| (kind, index, container)))
    }

    /// Whose credentials its images are pulled with.
    pub fn pull_identity(&self, namespace: &str) -> PullIdentity {
        PullIdentity {
            namespace: namespace.into(),
            service_account: Some(self.service_account_name.as_deref().unwrap_or("default").into()),
            secrets: self.image_pull_secrets.iter().map(|secret| Arc::from(&*secret.name)).collect(),
        }
    }
}

impl Pod {
    /// Whether it may yet need its images: it is neither finished nor terminating.
    pub fn is_live(&self) -> bool {
        self.metadata.deletion_timestamp.is_none() && !matches!(self.status.phase.as_str(), "Succeeded" | "Failed")
    }

    /// What the node reports of one container.
    pub fn status_of(&self, container: &str) -> Option<&ContainerStatus> {
        let PodStatus { init_container_statuses, container_statuses, ephemeral_container_statuses, .. } = &self.status;
        [init_container_statuses, container_statuses, ephemeral_container_statuses]
            .into_iter()
            .flatten()
            .find(|status| status.name == container)
    }

    /// A container's image as its author wrote it, whether or not the cache has rewritten it.
    pub fn original(&self, kind: ContainerKind, container: &Container) -> String {
        rewrite::see_through(&container.image, self.annotation(&kind.original_key(&container.name)))
    }

    /// The value of a label.
    pub fn label(&self, key: &str) -> Option<&str> {
        self.metadata.labels.as_ref()?.get(key).map(String::as_str)
    }

    /// The value of an annotation.
    pub fn annotation(&self, key: &str) -> Option<&str> {
        self.metadata.annotations.as_ref()?.get(key).map(String::as_str)
    }
}

/// What an event about a pod points to.
pub fn reference(key: &Key, uid: &str) -> ObjectReference {
    ObjectReference {
        api_version: Some("v1".into()),
        kind: Some("Pod".into()),
        namespace: Some(key.namespace().into()),
        name: Some(key.name().into()),
        uid: Some(uid.into()),
        ..Default::default()
    }
}

impl k8s_openapi::Resource for Pod {
    const API_VERSION: &str = "v1";
    const GROUP: &str = "";
    const KIND: &str = "Pod";
    const VERSION: &str = "v1";
    const URL_PATH_SEGMENT: &str = "pods";
    type Scope = NamespaceResourceScope;
}

impl k8s_openapi::Metadata for Pod {
    type Ty = ObjectMeta;

    fn metadata(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn metadata_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}
