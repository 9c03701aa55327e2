//! Lists which workload names which image, from its template, its pods and its custom resource.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use anyhow::Context;
use controller_kit::watch::list_pages;
use image_usage::{
    images::{self, NamedImage, Place, Slot},
    pods::Pod,
    workloads,
};
use kube::{api::ListParams, core::ObjectMeta};
use kuik_core::{Digest, ImageRef};
use registry_access::pull_secrets::PullIdentity;

use super::unseen::{self, Unseen};
use crate::{
    cluster::Cluster,
    owners::{ListedOwners, Workload},
    routing::{Subject, dry_run::Origin},
};

pub type Uses = BTreeMap<Use, Details>;

/// One image of one workload, which is one row of an audit.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Use {
    pub namespace: String,
    pub kind: String,
    pub name: String,
    /// The image as its author wrote it.
    pub written: String,
}

pub struct Details {
    /// The image as a registry sees it, unless its name is invalid.
    pub image: Option<ImageRef>,
    pub containers: BTreeSet<String>,
    pub identity: Arc<PullIdentity>,
    /// The digests that its pods run.
    pub running: BTreeSet<Digest>,
    /// Whether any of its containers has a pull policy other than Never.
    pub is_pulled: bool,
    /// Whether it is that of an image volume.
    pub is_volume: bool,
    /// One of its pods that is failing to get the image now.
    pub failing_pod: Option<String>,
    /// What a new pod would be like.
    pub pod: Arc<Pod>,
    /// The object that `pod` was read from.
    pub origin: Origin,
}

impl Details {
    /// The places in which a new pod would name the image.
    pub fn subjects<'a>(&'a self, used: &'a Use) -> Vec<Subject<'a>> {
        let Some(image) = &self.image else {
            return Vec::new();
        };
        images::named_by(&self.pod)
            .filter(|named| named.may_be_pulled() && named.written == used.written)
            .map(|named| Subject {
                namespace: &used.namespace,
                pod: &self.pod,
                slot: named.slot,
                written: &used.written,
                image,
            })
            .collect()
    }

    /// Takes in one place in which `pod` names the image.
    fn add_place(&mut self, pod: &Pod, origin: &Origin, named: &NamedImage) {
        self.containers.insert(named.slot.name.into());
        self.is_pulled |= named.may_be_pulled();
        self.is_volume |= matches!(named.slot.place, Place::Volume { .. });
        let status = named.slot.status(pod);
        self.running
            .extend(status.and_then(|status| status.digest()));
        if self.failing_pod.is_none() && may_lack_image(pod, named.slot) {
            self.failing_pod = Some(origin.name.clone());
        }
    }
}

/// The kubelet reports a volume's failed pull on a container, so for a volume any such report counts.
fn may_lack_image(pod: &Pod, slot: Slot) -> bool {
    let lacks_image = |slot: Slot| slot.status(pod).is_some_and(|status| status.lacks_image());
    match slot.place {
        Place::Volume { .. } => images::slots(pod).any(lacks_image),
        Place::Container { .. } | Place::Annotation => lacks_image(slot),
    }
}

/// The images of the templates that pods may yet come of, and those of the live pods. Each is
/// filed under its top owner.
pub async fn gather(
    cluster: &Cluster,
    namespace: Option<&str>,
    selected: &ListParams,
) -> anyhow::Result<(Uses, Unseen)> {
    let templates = workloads::list(&cluster.client, namespace, selected)
        .await
        .context("cannot list workloads")?;
    let mut custom = unseen::list_custom_resources(cluster, namespace, selected).await?;
    let owners = ListedOwners::of(templates.iter().chain(&custom.templates));
    let mut uses = Uses::new();
    for template in &templates {
        custom.note_owner_of(&template.metadata);
        if template.is_current() {
            let workload = owners.top(&template.kind, &template.metadata);
            let origin = origin(&template.kind, &template.metadata);
            add_pod(&mut uses, &workload, &origin, template.next_pod());
        }
    }

    let add_if_live = |mut pod: Pod| {
        if pod.is_live() {
            custom.note_owner_of(&pod.metadata);
            let workload = owners.top("Pod", &pod.metadata);
            let origin = origin("Pod", &pod.metadata);
            // Its successor may get another node.
            pod.spec.node_name = None;
            add_pod(&mut uses, &workload, &origin, pod);
        }
    };
    list_pages(&cluster.within(namespace), selected, add_if_live)
        .await
        .context("cannot list pods")?;

    // These come last, since a pod that an operator has made tells more than its resource does.
    for template in custom
        .templates
        .iter()
        .filter(|template| template.is_pending())
    {
        let workload = owners.top(&template.kind, &template.metadata);
        let origin = Origin {
            custom_labels: Some(template.pod.metadata.labels.clone().unwrap_or_default()),
            ..origin(&template.kind, &template.metadata)
        };
        add_pod(&mut uses, &workload, &origin, template.next_pod());
    }
    Ok((uses, custom.unseen))
}

fn origin(kind: &str, metadata: &ObjectMeta) -> Origin {
    Origin {
        namespace: metadata.namespace.clone().unwrap_or_default(),
        kind: kind.into(),
        name: metadata.name.clone().unwrap_or_default(),
        custom_labels: None,
    }
}

/// The first pod to name an image stands for the workload's new pods. Templates come first.
fn add_pod(uses: &mut Uses, workload: &Workload, origin: &Origin, pod: Pod) {
    let pod = Arc::new(pod);
    for named in images::named_by(&pod) {
        let used = Use {
            namespace: origin.namespace.clone(),
            kind: workload.kind.clone(),
            name: workload.name.clone(),
            written: named.written.clone(),
        };
        let details = uses.entry(used).or_insert_with(|| Details {
            image: named.parse().ok(),
            containers: BTreeSet::new(),
            identity: pod.spec.pull_identity(&origin.namespace).into(),
            running: BTreeSet::new(),
            is_pulled: false,
            is_volume: false,
            failing_pod: None,
            pod: pod.clone(),
            origin: origin.clone(),
        });
        details.add_place(&pod, origin, &named);
    }
}
