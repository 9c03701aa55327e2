//! The one answer to "which images does this pod or template name?"
//!
//! They stand in containers, in image volumes, and in the annotation [`IMAGES_ANNOTATION`]. Other
//! resources are first turned into pods, by [`resources`](crate::resources).
//!
//! A pod may have been pointed at the image cache's proxy. Whoever asks wants the image that its
//! author wrote, so that is what they get.
//!
//! ```
//! use image_usage::{images, pods::Pod};
//!
//! let pod: Pod = serde_json::from_value(serde_json::json!({
//!     "metadata": {"annotations": {"kuik.dev/images": "helper:2"}},
//!     "spec": {
//!         "containers": [
//!             {"name": "web", "image": "localhost:7439/nginx:1.27"},
//!             {"name": "istio-proxy", "image": "auto"},
//!         ],
//!         "volumes": [{"name": "site", "image": {"reference": "pages:3"}}],
//!     },
//! }))?;
//! let named: Vec<String> = images::named_by(&pod).map(|image| image.written).collect();
//! assert_eq!(named, ["nginx:1.27", "pages:3", "helper:2"]);
//! # anyhow::Ok(())
//! ```

use std::fmt;

use kube::core::ObjectMeta;
use kuik_core::{
    ImageRef, InvalidReference,
    rewrite::{self, ContainerKind},
};

use crate::pods::{ContainerStatus, Pod, PullPolicy};

/// The annotation with images that only an argument or a configuration names. Commas or white space
/// stand between them.
pub const IMAGES_ANNOTATION: &str = "kuik.dev/images";

/// Where a pod names an image.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    /// In a container.
    Container {
        /// The list that the container is in.
        kind: ContainerKind,
        /// Its position in that list.
        index: usize,
    },
    /// In an image volume.
    Volume {
        /// Its position among all volumes.
        index: usize,
    },
    /// In [`IMAGES_ANNOTATION`]. The pod itself does not pull it.
    Annotation,
}

impl Place {
    /// The list that the container is in, if the image can be changed there while the pod exists.
    pub fn editable_list(self) -> Option<ContainerKind> {
        match self {
            Self::Container { kind, .. } if kind != ContainerKind::Ephemeral => Some(kind),
            _ => None,
        }
    }

    /// The JSON Pointer to the image in a pod that pulls it.
    pub fn pointer(self) -> Option<String> {
        match self {
            Self::Container { kind, index } => {
                Some(format!("/spec/{}/{index}/image", kind.field()))
            }
            Self::Volume { index } => Some(format!("/spec/volumes/{index}/image/reference")),
            Self::Annotation => None,
        }
    }
}

/// One place of a pod, and the image that stands there now.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Slot<'a> {
    /// Where in the pod it is.
    pub place: Place,
    /// The name of the container or the volume, or the annotation's key.
    pub name: &'a str,
    /// The image as the node sees it.
    pub image: &'a str,
    /// When the node pulls.
    pub pull_policy: PullPolicy,
}

impl Slot<'_> {
    /// The annotation that holds the image as its author wrote it, once it has been rewritten.
    pub fn original_key(&self) -> Option<String> {
        match self.place {
            Place::Container { kind, .. } => Some(kind.original_key(self.name)),
            Place::Volume { .. } => Some(rewrite::original_volume_key(self.name)),
            Place::Annotation => None,
        }
    }

    /// Istio's gateways have this in their templates, and its webhook puts the image there in each pod.
    fn is_placeholder(&self) -> bool {
        self.container_name() == Some("istio-proxy") && self.image == "auto"
    }

    /// The name of the container, if it is one. A volume may have the same name as a container.
    pub fn container_name(&self) -> Option<&str> {
        matches!(self.place, Place::Container { .. }).then_some(self.name)
    }

    /// What the node reports of the container, if it is one.
    pub fn status<'p>(&self, pod: &'p Pod) -> Option<&'p ContainerStatus> {
        pod.status_of(self.container_name()?)
    }
}

impl fmt::Display for Slot<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let word = match self.place {
            Place::Container { .. } => "container",
            Place::Volume { .. } => "volume",
            Place::Annotation => "annotation",
        };
        write!(f, "{word} {:?}", self.name)
    }
}

/// One image of a pod.
#[derive(Clone, Debug)]
pub struct NamedImage<'a> {
    /// Where it stands.
    pub slot: Slot<'a>,
    /// The image as the pod's author wrote it.
    pub written: String,
}

impl NamedImage<'_> {
    /// The image as a registry sees it: normalized, and without its tag if it has a digest.
    pub fn parse(&self) -> Result<ImageRef, InvalidReference> {
        Ok(self.written.parse::<ImageRef>()?.pulled())
    }

    /// Whether a node would ever ask a registry for it.
    pub fn may_be_pulled(&self) -> bool {
        self.slot.pull_policy != PullPolicy::Never
    }
}

/// Each place in which a pod or a template names an image.
pub fn slots(pod: &Pod) -> impl Iterator<Item = Slot<'_>> {
    let containers = pod.spec.containers().map(|(kind, index, container)| Slot {
        place: Place::Container { kind, index },
        name: &container.name,
        image: &container.image,
        pull_policy: container.image_pull_policy,
    });
    let volumes = pod.spec.image_volumes().iter().map(|volume| Slot {
        place: Place::Volume {
            index: volume.index,
        },
        name: &volume.name,
        image: &volume.reference,
        pull_policy: volume.pull_policy,
    });
    let list = pod.annotation(IMAGES_ANNOTATION).unwrap_or_default();
    let is_separator = |character: char| character == ',' || character.is_whitespace();
    let listed = list.split(is_separator).map(|image| Slot {
        place: Place::Annotation,
        name: IMAGES_ANNOTATION,
        image,
        pull_policy: PullPolicy::IfNotPresent,
    });
    // A patch, or an operator's resource, may list a container and leave its image out.
    containers
        .chain(volumes)
        .chain(listed)
        .filter(|slot| !slot.image.is_empty() && !slot.is_placeholder())
}

/// Each image of a pod or a template.
pub fn named_by(pod: &Pod) -> impl Iterator<Item = NamedImage<'_>> {
    named_by_with(pod, rewrite::see_through)
}

/// Like [`named_by`], for a caller that knows better how to undo a rewrite. `original` is given an
/// image, and the annotation that claims to be its original.
pub fn named_by_with(
    pod: &Pod,
    original: impl Fn(&str, Option<&str>) -> String,
) -> impl Iterator<Item = NamedImage<'_>> {
    slots(pod).map(move |slot| {
        let annotation = slot.original_key().and_then(|key| pod.annotation(&key));
        NamedImage {
            slot,
            written: original(slot.image, annotation),
        }
    })
}

/// Adds the images in the annotation of a workload to those of its template. So they can be listed
/// without a rollout.
pub(crate) fn inherit_listed(workload: &ObjectMeta, template: &mut Pod) {
    if let Some(annotations) = &workload.annotations
        && let Some(inherited) = annotations.get(IMAGES_ANNOTATION)
    {
        let own = template.metadata.annotations.get_or_insert_default();
        let list = own.entry(IMAGES_ANNOTATION.into()).or_default();
        list.push(',');
        list.push_str(inherited);
    }
}
