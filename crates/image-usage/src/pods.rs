//! A pod as the few fields that kuik reads.
//!
//! The rest is skipped while parsing, so a list of pods takes less time and memory than with the
//! full type.

use std::{collections::BTreeMap, sync::Arc};

use controller_kit::watch::Key;
use k8s_openapi::{
    api::core::v1::{NodeSelector, NodeSelectorRequirement, ObjectReference, Toleration},
    apimachinery::pkg::apis::meta::v1::ObjectMeta,
};
use kube::Resource;
use kuik_core::{
    Digest,
    rewrite::{self, ContainerKind},
};
use registry_access::pull_secrets::PullIdentity;
use serde::{Deserialize, Deserializer};

use crate::{nodes::VIRTUAL_NODE_LABELS, placement::NodeConstraints};

const OS_LABELS: [&str; 2] = ["kubernetes.io/os", "beta.kubernetes.io/os"];
/// CRI-O's reason for a pull that the node's signature policy refuses.
const SIGNATURE_REFUSED: &str = "SignatureValidationFailed";
const WINDOWS_BUILD_LABEL: &str = "node.kubernetes.io/windows-build";

/// A pod.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Resource)]
#[resource(inherit = k8s_openapi::api::core::v1::Pod)]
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
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodSpec {
    /// The node that it is bound to.
    pub node_name: Option<String>,
    /// The labels that its node must have.
    pub node_selector: BTreeMap<String, String>,
    /// The taints that its node may have.
    pub tolerations: Vec<Toleration>,
    /// Whether it shares its node's network.
    pub host_network: bool,
    /// Such as `system-node-critical`.
    pub priority_class_name: Option<String>,
    /// Always, OnFailure or Never.
    pub restart_policy: Option<String>,
    scheduler_name: Option<String>,
    os: Named,
    affinity: Affinity,
    service_account_name: Option<String>,
    image_pull_secrets: Vec<Named>,
    init_containers: Vec<Container>,
    containers: Vec<Container>,
    ephemeral_containers: Vec<Container>,
    #[serde(rename = "volumes", deserialize_with = "only_image_volumes")]
    image_volumes: Vec<ImageVolume>,
}

/// A volume that has the content of an image.
#[derive(Clone, Debug, PartialEq)]
pub struct ImageVolume {
    /// Its position among all volumes of the pod.
    pub index: usize,
    /// Its name, unique among them.
    pub name: String,
    /// Its image, as written.
    pub reference: String,
    /// When the node pulls.
    pub pull_policy: PullPolicy,
}

fn only_image_volumes<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Vec<ImageVolume>, D::Error> {
    #[derive(Default, Deserialize)]
    #[serde(default)]
    struct Volume {
        name: String,
        image: Option<ImageSource>,
    }
    #[derive(Default, Deserialize)]
    #[serde(default, rename_all = "camelCase")]
    struct ImageSource {
        reference: String,
        pull_policy: PullPolicy,
    }

    let volumes = Option::<Vec<Volume>>::deserialize(deserializer)?;
    let mut image_volumes = Vec::new();
    for (index, volume) in volumes.into_iter().flatten().enumerate() {
        if let Some(image) = volume.image {
            image_volumes.push(ImageVolume {
                index,
                name: volume.name,
                reference: image.reference,
                pull_policy: image.pull_policy,
            });
        }
    }
    Ok(image_volumes)
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
struct Named {
    name: String,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Affinity {
    node_affinity: NodeAffinity,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
struct NodeAffinity {
    #[serde(rename = "requiredDuringSchedulingIgnoredDuringExecution")]
    required: Option<NodeSelector>,
}

/// A container of any kind.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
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
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodStatus {
    /// Pending, Running, Succeeded, Failed or Unknown.
    pub phase: String,
    /// The generation of the spec that the kubelet had when it wrote this.
    pub observed_generation: Option<i64>,
    /// Its first address.
    #[serde(rename = "podIP")]
    pub pod_ip: Option<String>,
    conditions: Vec<PodCondition>,
    init_container_statuses: Vec<ContainerStatus>,
    container_statuses: Vec<ContainerStatus>,
    ephemeral_container_statuses: Vec<ContainerStatus>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
struct PodCondition {
    #[serde(rename = "type")]
    kind: String,
    status: String,
}

/// What the node reports of a container.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct ContainerStatus {
    name: String,
    /// The image that this status is about, which lags behind an edit of the spec.
    pub image: String,
    /// What the runtime resolved the image to.
    #[serde(rename = "imageID")]
    pub image_id: String,
    /// Its ID, after the runtime's name and `://`.
    #[serde(rename = "containerID")]
    pub container_id: String,
    /// How often it has been started again.
    #[serde(rename = "restartCount")]
    pub restart_count: u32,
    state: ContainerState,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
struct ContainerState {
    waiting: Option<Waiting>,
    running: Option<Running>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
struct Running {}

/// Why a container has not started.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Waiting {
    /// Such as `ErrImagePull`.
    pub reason: String,
    /// The runtime's words.
    pub message: String,
}

impl Waiting {
    /// Whether the node's signature policy has refused the image. The report of a back-off repeats
    /// that in its message.
    pub fn is_refused_by_policy(&self) -> bool {
        self.reason == SIGNATURE_REFUSED || self.message.contains(SIGNATURE_REFUSED)
    }
}

impl ContainerStatus {
    /// Whether it is neither running nor finished.
    pub fn is_waiting(&self) -> bool {
        self.state.waiting.is_some()
    }

    /// The digest that its image was pulled by. An ID without a repository is that of the image's
    /// configuration, and tells none.
    pub fn digest(&self) -> Option<Digest> {
        let (_, digest) = self.image_id.split_once('@')?;
        digest.parse().ok()
    }

    /// Whether its process runs.
    pub fn is_running(&self) -> bool {
        self.state.running.is_some()
    }

    /// Why it has not started, if it waits.
    pub fn waiting(&self) -> Option<&Waiting> {
        self.state.waiting.as_ref()
    }

    /// Whether it waits for an image that the node has failed to pull, or may not pull.
    pub fn lacks_image(&self) -> bool {
        let may_not_pull = self
            .state
            .waiting
            .as_ref()
            .is_some_and(|waiting| waiting.reason == "ErrImageNeverPull");
        may_not_pull || self.pull_failure().is_some()
    }

    /// Why it waits, if that is a failed pull.
    pub fn pull_failure(&self) -> Option<&Waiting> {
        let reasons = [
            "ErrImagePull",
            "ImagePullBackOff",
            "RegistryUnavailable",
            SIGNATURE_REFUSED,
        ];
        self.state
            .waiting
            .as_ref()
            .filter(|waiting| reasons.contains(&waiting.reason.as_str()))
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
        .flat_map(|(kind, list)| {
            list.iter()
                .enumerate()
                .map(move |(index, container)| (kind, index, container))
        })
    }

    /// The volumes that have the content of an image.
    pub fn image_volumes(&self) -> &[ImageVolume] {
        &self.image_volumes
    }

    /// Drops the containers and the volumes whose image `is_unwanted`. The positions of the other
    /// containers may change.
    pub(crate) fn drop_images(&mut self, is_unwanted: impl Fn(&str) -> bool) {
        for list in [&mut self.init_containers, &mut self.containers] {
            list.retain(|container| !is_unwanted(&container.image));
        }
        self.image_volumes
            .retain(|volume| !is_unwanted(&volume.reference));
    }

    /// What it asks of its node.
    pub fn node_constraints(&self) -> NodeConstraints {
        NodeConstraints {
            node_name: self.node_name.clone(),
            node_selector: self.node_selector.clone(),
            required_affinity: self.affinity.node_affinity.required.clone(),
            tolerations: self.tolerations.clone(),
        }
    }

    /// Whether it can run only on Windows nodes.
    pub fn is_for_windows(&self) -> bool {
        let selects_windows = |(key, value): (&String, &String)| {
            key == WINDOWS_BUILD_LABEL || (OS_LABELS.contains(&key.as_str()) && value == "windows")
        };
        let rules_out_linux = |requirement: &NodeSelectorRequirement| {
            let names_linux = requirement
                .values
                .iter()
                .flatten()
                .any(|value| value == "linux");
            match requirement.operator.as_str() {
                "In" if OS_LABELS.contains(&requirement.key.as_str()) => !names_linux,
                "NotIn" if OS_LABELS.contains(&requirement.key.as_str()) => names_linux,
                "In" | "Exists" => requirement.key == WINDOWS_BUILD_LABEL,
                _ => false,
            }
        };
        // A node needs to match only one of the terms.
        let requires_windows =
            self.affinity
                .node_affinity
                .required
                .as_ref()
                .is_some_and(|required| {
                    required
                        .node_selector_terms
                        .iter()
                        .all(|term| term.match_expressions.iter().flatten().any(rules_out_linux))
                });
        self.os.name == "windows"
            || self.node_selector.iter().any(selects_windows)
            || requires_windows
    }

    /// Whether it is bound for Fargate or a virtual node, which run no DaemonSet's pod.
    pub fn is_for_virtual_node(&self) -> bool {
        let selects = |(key, value): &(&str, &str)| {
            self.node_selector.get(*key).map(String::as_str) == Some(value)
        };
        self.scheduler_name.as_deref() == Some("fargate-scheduler")
            || VIRTUAL_NODE_LABELS.iter().any(selects)
    }

    /// Whether it asks to be let onto a virtual node, and may get either kind.
    pub fn tolerates_virtual_node(&self) -> bool {
        let mut keys = self.tolerations.iter().map(|toleration| &toleration.key);
        keys.any(|key| key.as_deref() == Some("virtual-kubelet.io/provider"))
    }

    /// Whose credentials its images are pulled with.
    pub fn pull_identity(&self, namespace: &str) -> PullIdentity {
        PullIdentity {
            namespace: namespace.into(),
            service_account: Some(
                self.service_account_name
                    .as_deref()
                    .unwrap_or("default")
                    .into(),
            ),
            secrets: self
                .image_pull_secrets
                .iter()
                .map(|secret| Arc::from(&*secret.name))
                .collect(),
        }
    }
}

impl Pod {
    /// Whether it may yet need its images: it is neither finished nor terminating.
    pub fn is_live(&self) -> bool {
        self.metadata.deletion_timestamp.is_none() && !self.has_finished()
    }

    /// Whether all its containers have ended for good.
    pub fn has_finished(&self) -> bool {
        matches!(self.status.phase.as_str(), "Succeeded" | "Failed")
    }

    /// Whether it passes its readiness probes, and is not terminating.
    pub fn is_ready(&self) -> bool {
        let is_ready =
            |condition: &PodCondition| condition.kind == "Ready" && condition.status == "True";
        self.is_live() && self.status.conditions.iter().any(is_ready)
    }

    /// What the node reports of one container.
    pub fn status_of(&self, container: &str) -> Option<&ContainerStatus> {
        let PodStatus {
            init_container_statuses,
            container_statuses,
            ephemeral_container_statuses,
            ..
        } = &self.status;
        [
            init_container_statuses,
            container_statuses,
            ephemeral_container_statuses,
        ]
        .into_iter()
        .flatten()
        .find(|status| status.name == container)
    }

    /// A container's image as its author wrote it, whether or not the cache has rewritten it.
    pub fn original(&self, kind: ContainerKind, container: &Container) -> String {
        rewrite::see_through(
            &container.image,
            self.annotation(&kind.original_key(&container.name)),
        )
    }

    /// The value of a label.
    pub fn label(&self, key: &str) -> Option<&str> {
        self.metadata.labels.as_ref()?.get(key).map(String::as_str)
    }

    /// The value of an annotation.
    pub fn annotation(&self, key: &str) -> Option<&str> {
        self.metadata
            .annotations
            .as_ref()?
            .get(key)
            .map(String::as_str)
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
