//! The images that workloads and custom resources name. One that has no pods now, such as a
//! CronJob, will still need them.

use std::sync::Arc;

use image_usage::{
    images,
    in_use::{Indexed, TemplateCache},
    workloads::Template,
};
use kuik_core::ImageRef;
use registry_access::pull_secrets::PullIdentity;

pub type TemplateImages = TemplateCache<TemplateEntry>;

/// What is kept of a template.
#[derive(PartialEq)]
pub struct TemplateEntry {
    pub identity: Arc<PullIdentity>,
    pub images: Box<[ImageRef]>,
}

impl TemplateEntry {
    pub fn of(template: &Template) -> Option<Self> {
        let namespace = template.metadata.namespace.as_deref()?;
        let images = images::named_by(&template.pod)
            .filter(|named| named.may_be_pulled())
            .filter_map(|named| named.written.parse().ok());
        let identity = template.pod.spec.pull_identity(namespace);
        Some(Self {
            identity: identity.after_admission().into(),
            images: images.collect(),
        })
    }
}

/// Templates are only ever gone through whole.
impl Indexed for TemplateEntry {
    type Key = ();

    fn keys(&self) -> Vec<()> {
        Vec::new()
    }
}
