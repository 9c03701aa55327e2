//! Reads what the doctor needs to know of a cluster. It changes nothing.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Context;
use cache_client::route::{CACHE_PODS_SELECTOR, Labels};
use controller_kit::{
    if_found,
    watch::{Watchable, list_pages},
};
use image_usage::{images, pods::Pod};
use k8s_openapi::api::{
    apps::v1::DaemonSet,
    core::{
        v1 as core,
        v1::{NodeSystemInfo, PersistentVolume, PersistentVolumeClaim, Service},
    },
    storage::v1::StorageClass,
};
use kube::{
    Api, ResourceExt,
    api::{ApiResource, DynamicObject, GroupVersionKind, ListParams},
};

use crate::{
    cluster::Cluster,
    controllers::Controller,
    status::{self, Health},
};

/// The charts and the components mark the proxies' DaemonSet with this.
const PRESET_ANNOTATION: &str = "kuik.enix.io/preset";
const DEFAULT_CLASS_ANNOTATION: &str = "storageclass.kubernetes.io/is-default-class";

#[derive(Default)]
pub struct Survey {
    /// The API server's version, such as `v1.34.3`.
    pub version: String,
    pub nodes: Vec<Node>,
    pub controllers: Vec<ControllerState>,
    pub api_groups: BTreeSet<String>,
    /// The addresses of the API server's own Service.
    pub service_addresses: Vec<String>,
    pub default_storage_class: Option<String>,
    /// Whether a volume without a class waits for a claim.
    pub has_free_volume: bool,
    /// The cache's own claim.
    pub claim: Option<PersistentVolumeClaim>,
    pub installed_preset: Option<String>,
    /// Kyverno's policies that verify images, such as `ClusterPolicy signed`.
    pub signature_policies: Vec<String>,
    pub pods: Pods,
}

#[derive(Default)]
pub struct Node {
    pub name: String,
    pub labels: Labels,
    pub provider_id: String,
    pub info: NodeSystemInfo,
    pub is_ready: bool,
}

pub struct ControllerState {
    pub controller: Controller,
    pub health: Health,
    /// Whether the cluster has its definitions, which may be those of the tool that it replaces.
    pub is_defined: bool,
}

/// What the cluster's pods show.
#[derive(Default)]
pub struct Pods {
    /// How many pods outside kuik and `kube-system` pull from each registry.
    pub registries: BTreeMap<String, usize>,
    /// The registries of the image cache's own pods.
    pub own_registries: BTreeSet<String>,
    /// The custom kinds that own pods directly, such as `Cluster.postgresql.cnpg.io`.
    pub custom_owners: BTreeSet<String>,
    /// Whether Argo CD Image Updater runs.
    pub has_image_updater: bool,
}

impl Survey {
    pub async fn take(cluster: &Cluster) -> anyhow::Result<Self> {
        let client = &cluster.client;
        let all = ListParams::default();
        let ours = ListParams::default().labels(CACHE_PODS_SELECTOR);
        let mut survey = Self {
            version: client.apiserver_version().await?.git_version,
            ..Self::default()
        };

        each(cluster, &all, |node| survey.nodes.push(Node::of(node))).await?;
        each(cluster, &all, |pod| survey.pods.add(&pod)).await?;
        each(cluster, &all, |class: StorageClass| {
            let mark = class.annotations().get(DEFAULT_CLASS_ANNOTATION);
            if mark.is_some_and(|mark| mark == "true") {
                survey.default_storage_class = class.metadata.name;
            }
        })
        .await?;
        each(cluster, &all, |volume| {
            survey.has_free_volume |= is_free(volume);
        })
        .await?;
        each(cluster, &ours, |claim| survey.claim = Some(claim)).await?;
        each(cluster, &ours, |proxies: DaemonSet| {
            survey.installed_preset = proxies.annotations().get(PRESET_ANNOTATION).cloned();
        })
        .await?;

        let services = cluster.within::<Service>(Some("default"));
        let service = services.get_opt("kubernetes").await;
        let service = service.context("cannot read the API server's Service")?;
        let addresses = service.and_then(|service| service.spec?.cluster_ips);
        survey.service_addresses = addresses.unwrap_or_default();

        let groups = client.list_api_groups().await?.groups;
        survey.api_groups = groups.into_iter().map(|group| group.name).collect();
        survey.signature_policies = signature_policies(cluster).await?;
        for controller in Controller::all() {
            survey.controllers.push(ControllerState {
                controller,
                health: status::health_of(cluster, controller).await?,
                is_defined: controller.is_defined(cluster).await?,
            });
        }
        Ok(survey)
    }

    pub fn is_installed(&self, controller: Controller) -> bool {
        let mut states = self.controllers.iter();
        states.any(|state| state.controller == controller && state.health != Health::NotInstalled)
    }

    /// The nodes that can run a proxy.
    pub fn linux_nodes(&self) -> impl Iterator<Item = &Node> {
        self.nodes
            .iter()
            .filter(|node| !node.is_windows() && !node.is_virtual())
    }

    /// GKE names the nodes of Autopilot `gk3-`, and others `gke-`.
    pub fn is_autopilot(&self) -> bool {
        let mut nodes = self.nodes.iter();
        nodes.any(|node| {
            node.name.starts_with("gk3-") && node.info.kubelet_version.contains("-gke.")
        })
    }
}

async fn each<K: Watchable>(
    cluster: &Cluster,
    params: &ListParams,
    take: impl FnMut(K),
) -> anyhow::Result<()> {
    let listed = list_pages(&cluster.everywhere(), params, take).await;
    listed.with_context(|| {
        let plural = K::plural(&());
        format!("cannot list {plural}, which takes the rights of a cluster's administrator")
    })
}

async fn signature_policies(cluster: &Cluster) -> anyhow::Result<Vec<String>> {
    let mut found = Vec::new();
    for kind in ["ClusterPolicy", "Policy"] {
        let resource = ApiResource::from_gvk(&GroupVersionKind::gvk("kyverno.io", "v1", kind));
        let api = Api::<DynamicObject>::all_with(cluster.client.clone(), &resource);
        let listed = if_found(api.list(&ListParams::default()).await);
        let listed = listed.with_context(|| format!("cannot list {}", resource.plural))?;
        for policy in listed.into_iter().flatten() {
            let mut rules = policy.data["spec"]["rules"]
                .as_array()
                .into_iter()
                .flatten();
            if rules.any(|rule| rule["verifyImages"].is_array()) {
                found.push(format!("{kind} {}", policy.name_any()));
            }
        }
    }
    Ok(found)
}

fn is_free(volume: PersistentVolume) -> bool {
    let class = volume.spec.and_then(|spec| spec.storage_class_name);
    let phase = volume.status.and_then(|status| status.phase);
    class.unwrap_or_default().is_empty() && phase.as_deref() == Some("Available")
}

impl Node {
    fn of(node: core::Node) -> Self {
        let status = node.status.unwrap_or_default();
        let mut conditions = status.conditions.iter().flatten();
        let provider_id = node.spec.and_then(|spec| spec.provider_id);
        Self {
            name: node.metadata.name.unwrap_or_default(),
            labels: node.metadata.labels.unwrap_or_default(),
            provider_id: provider_id.unwrap_or_default(),
            is_ready: conditions
                .any(|condition| condition.type_ == "Ready" && condition.status == "True"),
            info: status.node_info.unwrap_or_default(),
        }
    }

    pub fn is_virtual(&self) -> bool {
        image_usage::nodes::is_virtual(&self.labels)
    }

    pub fn is_windows(&self) -> bool {
        self.info.operating_system == "windows"
    }
}

impl Pods {
    fn add(&mut self, pod: &Pod) {
        if !pod.is_live() {
            return;
        }
        self.has_image_updater |=
            pod.label("app.kubernetes.io/name") == Some("argocd-image-updater");
        let registries: BTreeSet<String> = images::named_by(pod)
            .filter_map(|named| Some(named.parse().ok()?.repo().registry().into()))
            .collect();
        if pod.label("app.kubernetes.io/part-of") == Some("kuik") {
            if pod.label("app.kubernetes.io/name") == Some(Controller::ImageCache.binary()) {
                self.own_registries.extend(registries);
            }
            return;
        }
        if pod.namespace().as_deref() == Some("kube-system") {
            return;
        }
        for registry in registries {
            *self.registries.entry(registry).or_default() += 1;
        }
        for owner in pod.owner_references() {
            let (group, _version) = owner.api_version.split_once('/').unwrap_or_default();
            if group.contains('.') && group != "eraser.sh" {
                self.custom_owners.insert(format!("{}.{group}", owner.kind));
            }
        }
    }
}
