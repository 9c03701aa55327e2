//! Which images are in use, by pods and by the templates of workloads.

pub mod pods;
pub mod templates;
pub mod workload_key;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use controller_kit::watch::Key;
use image_usage::nodes::Platforms;
use kuik_core::{Digest, ImageRef, Platform, Reference, Repo};
use withdrawals::Withdrawals;

use self::{
    pods::{Identity, Index, Pods},
    templates::TemplateImages,
};
use crate::source::{Source, Sources};

#[derive(Clone)]
pub struct Uses {
    pub pods: Pods,
    pub templates: TemplateImages,
    pub sources: Sources,
    pub platforms: Platforms,
    /// What these cover is not copied, however much it is used.
    pub withdrawals: Withdrawals,
}

/// One image as some pods of one namespace use it, on one platform.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct Use {
    pub image: ImageRef,
    pub namespace: String,
    pub identity: Identity,
    pub platform: Option<Arc<Platform>>,
}

/// What the cluster needs of some repositories.
#[derive(Default)]
pub struct Needed {
    pub tags: BTreeSet<String>,
    /// Those that images are pinned to, and those that pods run.
    pub digests: BTreeSet<Digest>,
}

impl Uses {
    /// Each use that `source` decides for, with the digests that its pods run.
    pub fn decided_by(&self, source: &Source) -> BTreeMap<Use, BTreeSet<Digest>> {
        let mut uses = BTreeMap::<Use, BTreeSet<Digest>>::new();
        for index in self.pods.index_keys() {
            let Index::Image(image) = &index else {
                continue;
            };
            if source.list(image.repo()).is_none() {
                continue;
            }
            for pod in self.pods.find(&index) {
                let used = Use {
                    image: image.clone(),
                    namespace: pod.key.namespace().into(),
                    identity: pod.identity.clone(),
                    platform: self.platforms.get(&Key::global(&pod.node)),
                };
                let digests = uses.entry(used).or_default();
                // An image that is named by digest is the same wherever it is found.
                if image.digest().is_none() {
                    digests.extend(pod.digests_of(image).cloned());
                }
            }
        }
        for used in self.uses_without_pods(source) {
            uses.entry(used).or_default();
        }
        uses.retain(|used, _| {
            let deciding = self.sources.deciding(&used.namespace, used.image.repo());
            deciding.is_some_and(|deciding| deciding.key == source.key)
        });
        uses
    }

    /// What workloads name, and no pod of their namespace has now.
    fn uses_without_pods(&self, source: &Source) -> Vec<Use> {
        let mut uses = Vec::new();
        for template in self.templates.current() {
            let namespace = &*template.identity.namespace;
            for image in &template.images {
                if source.list(image.repo()).is_none() {
                    continue;
                }
                let pods = self.pods.find(&Index::Image(image.clone()));
                if !pods.iter().any(|pod| pod.key.namespace() == namespace) {
                    uses.push(Use {
                        image: image.clone(),
                        namespace: namespace.into(),
                        identity: Some(template.identity.clone()),
                        platform: None,
                    });
                }
            }
        }
        uses
    }

    /// What anything names in these repositories, whichever source decides for it.
    pub fn needed_in(&self, repos: &BTreeSet<Repo>) -> Needed {
        let mut needed = Needed::default();
        for index in self.pods.index_keys() {
            if let Index::Image(image) = &index
                && repos.contains(image.repo())
            {
                needed.add(image);
                for pod in self.pods.find(&index) {
                    needed.digests.extend(pod.digests_of(image).cloned());
                }
            }
        }
        for template in self.templates.needed() {
            let images = template.images.iter();
            for image in images.filter(|image| repos.contains(image.repo())) {
                needed.add(image);
            }
        }
        needed
    }
}

impl Needed {
    fn add(&mut self, image: &ImageRef) {
        match image.reference() {
            Reference::Tag(tag) => self.tags.insert(tag.to_string()),
            Reference::Digest(digest) => self.digests.insert(digest),
        };
    }
}
