//! What is kept of each pod. Every pod of the cluster has an entry, so the fields are boxed and
//! small.

use std::sync::Arc;

use controller_kit::watch::{Cache, Key};
use image_usage::{
    failed_pull::{Before, FailedPull},
    images::{self, NamedImage, Place},
    owners::{Owner, Owners},
    pods::Pod,
};
use jiff::Timestamp;
use kuik_core::{Digest, ImageRef, rewrite::ContainerKind};
use registry_access::pull_secrets::PullIdentity;

use crate::history::Journal;

pub type Pods = Cache<PodEntry, Index>;
/// A pod's pull secrets. It is absent without any, so that all such pods share their probes.
pub type Identity = Option<Arc<PullIdentity>>;

#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Index {
    Image(ImageRef),
    Failing,
}

pub struct PodEntry {
    pub key: Key,
    pub uid: Box<str>,
    pub node: Box<str>,
    pub owner: Option<Box<Owner>>,
    pub identity: Identity,
    pub containers: Box<[Container]>,
    /// The images of its volumes and its annotation. They need alternates too, but cannot be moved.
    pub other_images: Box<[ImageRef]>,
    pub journal: Journal,
    pub has_annotations: bool,
}

#[derive(PartialEq)]
pub struct Container {
    pub kind: ContainerKind,
    pub index: usize,
    pub name: Box<str>,
    /// As its author wrote it, whatever the image cache has made of that.
    pub written: Box<str>,
    /// What the spec says, where the cache has rewritten it.
    pub rewritten: Option<Box<str>>,
    pub image: ImageRef,
    /// What the node resolved the image to, once the container has started.
    pub digest: Option<Digest>,
    failed_pull: Option<Box<FailedPull>>,
}

impl Container {
    /// Gives `None` for an image that is invalid, which no repository has, or that cannot be edited.
    fn of(pod: &Pod, named: NamedImage<'_>, earlier: Option<&PodEntry>) -> Option<Self> {
        let NamedImage { slot, written } = named;
        slot.place.editable_list()?;
        let mut containers = pod.spec.containers();
        let (kind, index, container) =
            containers.find(|(_, _, container)| container.name == slot.name)?;
        let before = match earlier {
            Some(earlier) => earlier.report_on(&container.name),
            None => Before::Unseen,
        };
        Some(Self {
            kind,
            index,
            name: container.name.as_str().into(),
            image: written.parse().ok()?,
            rewritten: (written != container.image).then(|| container.image.as_str().into()),
            written: written.into(),
            digest: running_digest(pod, &container.name),
            failed_pull: FailedPull::follow(before, pod, container, Timestamp::now()).map(Box::new),
        })
    }

    /// Whether the node's signature policy refuses the name that the spec has now.
    pub fn is_refused_by_policy(&self) -> bool {
        let confirmed = self.failed_pull.as_ref().and_then(|pull| pull.confirmed());
        confirmed.is_some_and(|confirmed| confirmed.is_refused_by_policy)
    }

    /// Whether the node has failed to pull the name that the spec has now.
    pub fn is_failing(&self) -> bool {
        self.failed_pull
            .as_ref()
            .is_some_and(|pull| pull.confirmed().is_some())
    }
}

fn running_digest(pod: &Pod, container: &str) -> Option<Digest> {
    let status = pod
        .status_of(container)
        .filter(|status| !status.is_waiting())?;
    status.digest()
}

impl PodEntry {
    /// A pod without an owner is its own top owner.
    pub fn top_owner(&self, owners: &impl Owners) -> Owner {
        match &self.owner {
            Some(first) => owners.top(first),
            None => Owner {
                group: "".into(),
                kind: "Pod".into(),
                name: self.key.name().into(),
                uid: self.uid.clone(),
            },
        }
    }

    /// `earlier` is what was kept under the pod's name before this change.
    pub fn of(pod: &Pod, earlier: Option<&Self>) -> Option<Self> {
        if !pod.is_live() {
            return None;
        }
        let uid = pod.metadata.uid.as_deref()?;
        let earlier = earlier.filter(|earlier| *earlier.uid == *uid);
        let key = Key::of(pod);
        let containers =
            images::named_by(pod).filter_map(|named| Container::of(pod, named, earlier));
        let other_images = images::named_by(pod)
            .filter(|named| !matches!(named.slot.place, Place::Container { .. }))
            .filter(NamedImage::may_be_pulled)
            .filter_map(|named| named.written.parse().ok());
        // The kubelet reads only the secrets that the pod names. Admission has copied the
        // ServiceAccount's there.
        let identity = PullIdentity {
            service_account: None,
            ..pod.spec.pull_identity(key.namespace())
        };
        Some(Self {
            uid: uid.into(),
            node: pod.spec.node_name.as_deref().unwrap_or_default().into(),
            owner: Owner::of(&pod.metadata).map(Box::new),
            identity: (!identity.secrets.is_empty()).then(|| identity.into()),
            containers: containers.collect(),
            other_images: other_images.collect(),
            has_annotations: pod.metadata.annotations.is_some(),
            journal: Journal::of(&pod.metadata),
            key,
        })
    }

    /// Each of its images, with the digest that it runs, where the node tells that.
    pub fn images(&self) -> impl Iterator<Item = (&ImageRef, Option<&Digest>)> {
        let containers = self.containers.iter();
        let others = self.other_images.iter().map(|image| (image, None));
        containers
            .map(|container| (&container.image, container.digest.as_ref()))
            .chain(others)
    }

    /// The digests that its containers run as `image`.
    pub fn digests_of(&self, image: &ImageRef) -> impl Iterator<Item = &Digest> {
        let containers = self
            .containers
            .iter()
            .filter(move |container| container.image == *image);
        containers.filter_map(|container| container.digest.as_ref())
    }

    pub fn is_failing(&self) -> bool {
        self.containers.iter().any(Container::is_failing)
    }

    fn report_on(&self, name: &str) -> Before<'_> {
        let container = self
            .containers
            .iter()
            .find(|container| *container.name == *name);
        container
            .and_then(|container| container.failed_pull.as_deref())
            .map_or(Before::NotFailing, Before::Reported)
    }

    pub fn index_keys(&self) -> Vec<Index> {
        let mut keys = Vec::new();
        for (image, _) in self.images() {
            keys.push(Index::Image(image.clone()));
        }
        if self.is_failing() {
            keys.push(Index::Failing);
        }
        keys
    }
}
