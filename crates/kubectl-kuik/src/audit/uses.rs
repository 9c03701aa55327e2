//! Which workload names which image.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
};

use anyhow::Context;
use controller_kit::{
    pods::{Pod, PullPolicy},
    secrets::PullIdentity,
    watch::list_pages,
    workloads::{self, Template},
};
use kube::core::ObjectMeta;
use kuik_core::{Digest, ImageRef, rewrite::POLICY_LABEL, transfer::CACHE_NAME};

use crate::cluster::Cluster;

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Use {
    pub namespace: String,
    pub kind: String,
    pub name: String,
    /// As its author wrote it.
    pub written: String,
}

pub struct Details {
    pub image: Option<ImageRef>,
    pub containers: BTreeSet<String>,
    pub identity: Arc<PullIdentity>,
    /// What its pods run.
    pub running: BTreeSet<Digest>,
    pub is_pulled: bool,
    /// Whether the image cache leaves its pods alone.
    pub is_opted_out: bool,
}

pub fn is_opted_out(namespace: &str, pod: &Pod) -> bool {
    ["kube-system", CACHE_NAME].contains(&namespace)
        || pod.label(POLICY_LABEL) == Some("ignore")
        || pod.annotation("kubernetes.io/config.mirror").is_some()
}

/// The kind, name and UID of an object's owner. A static pod's is its node, which makes no pods.
fn owner(metadata: &ObjectMeta) -> Option<(&str, &str, &str)> {
    let owner =
        metadata.owner_references.iter().flatten().find(|it| it.controller == Some(true) && it.kind != "Node")?;
    Some((&owner.kind, &owner.name, &owner.uid))
}

/// The images of the live pods under their top owners, and those of the templates that pods may yet come of.
pub async fn gather(cluster: &Cluster) -> anyhow::Result<BTreeMap<Use, Details>> {
    let templates =
        workloads::list(&cluster.client, cluster.scope(), &cluster.selected).await.context("cannot list workloads")?;
    let parent = |it: &Template| {
        Some((it.metadata.uid.clone()?, owner(&it.metadata).map(|(kind, name, _)| (kind.to_owned(), name.to_owned()))?))
    };
    let parents: HashMap<_, _> = templates.iter().filter_map(parent).collect();

    let mut uses = BTreeMap::new();
    let mut note = |own_kind: &str, metadata: &ObjectMeta, pod: &Pod| {
        let namespace = metadata.namespace.as_deref().unwrap_or_default();
        let (kind, name) = match owner(metadata) {
            Some((kind, name, uid)) => parents.get(uid).map_or((kind, name), |(kind, name)| (kind, name)),
            None => (own_kind, metadata.name.as_deref().unwrap_or_default()),
        };
        for (list, _, container) in pod.spec.containers() {
            let key = Use {
                namespace: namespace.into(),
                kind: kind.into(),
                name: name.into(),
                written: pod.original(list, container),
            };
            let details = uses.entry(key).or_insert_with_key(|key| Details {
                image: key.written.parse().ok().map(|image: ImageRef| image.pulled()),
                containers: BTreeSet::new(),
                identity: pod.spec.pull_identity(namespace).into(),
                running: BTreeSet::new(),
                is_pulled: false,
                is_opted_out: is_opted_out(namespace, pod),
            });
            details.containers.insert(container.name.clone());
            details.is_pulled |= container.image_pull_policy != PullPolicy::Never;
            details
                .running
                .extend(pod.status_of(&container.name).and_then(|it| it.image_id.split_once('@')?.1.parse().ok()));
        }
    };
    for template in templates.iter().filter(|template| template.is_pending() && template.revision().is_none()) {
        note(&template.kind, &template.metadata, &template.pod);
    }
    let each = |pod: Pod| {
        if pod.is_live() {
            note("Pod", &pod.metadata, &pod);
        }
    };
    list_pages(&cluster.in_scope(), &cluster.selected, each).await.context("cannot list pods")?;
    Ok(uses)
}
