//! What a failing container would have run, had its pull worked.
//!
//! A tag can mean other content in another repository. So an alternate is compared with what the
//! pod's siblings run, or else with what the original was last known to be.

use std::collections::HashSet;

use controller_kit::{Process, watch::Cache};
use image_usage::owners::{Owner, Owners};
use kuik_core::{
    ImageRef,
    api::{cache::CachedImage, failover::Switch},
};

use crate::{
    probe::{RunningImage, originals::Originals},
    source::Source,
    usage::{
        pods::{Index, PodEntry, Pods},
        templates::TemplateImages,
    },
};

pub struct Running {
    pods: Pods,
    owners: TemplateImages,
    originals: Originals,
    /// The digest that the image cache knows for each image, where that is installed.
    cached: Cache<RunningImage, ImageRef>,
}

impl Running {
    pub fn watch(
        process: &Process,
        pods: Pods,
        owners: TemplateImages,
        originals: Originals,
    ) -> Self {
        let cached = Cache::indexed(|cached: &RunningImage| vec![cached.image.clone()]);
        cached.watch_if_installed(process, |object: CachedImage| {
            Some(RunningImage {
                image: object.image()?,
                digest: object.known_digest()?,
            })
        });
        Self {
            pods,
            owners,
            originals,
            cached,
        }
    }

    pub async fn synced(&self) {
        self.cached.synced().await;
    }

    /// What is known to run as `image`, which `pod` fails to pull. `top` is the pod's top owner,
    /// and `history` has its switches.
    pub fn find(
        &self,
        source: &Source,
        pod: &PodEntry,
        image: &ImageRef,
        top: &Owner,
        history: &[Switch],
    ) -> Vec<RunningImage> {
        let running = self.in_siblings(pod, tags_of(image, history), top);
        if running.is_empty() {
            return self.last_known(source, image, history);
        }
        running
    }

    /// What the checks, or else the image cache, last knew a tag to stand for. For a pod that has been
    /// switched before, that is the tag which it had at first.
    pub fn last_known(
        &self,
        source: &Source,
        image: &ImageRef,
        history: &[Switch],
    ) -> Vec<RunningImage> {
        let first = history
            .first()
            .and_then(|switch| switch.old_image.parse::<ImageRef>().ok());
        let names = first.into_iter().chain([image.clone()]);
        let mut tags = names.filter(|name| name.tag() == image.tag() && name.digest().is_none());
        let digest_of = |name: ImageRef| {
            let cached = || Some(self.cached.find(&name).first()?.digest.clone());
            let digest = self.originals.get(source, &name).or_else(cached)?;
            Some(RunningImage {
                image: name,
                digest,
            })
        };
        Vec::from_iter(tags.find_map(digest_of))
    }

    /// What other pods of the same top owner run under any of `names`.
    fn in_siblings(
        &self,
        pod: &PodEntry,
        names: HashSet<ImageRef>,
        top: &Owner,
    ) -> Vec<RunningImage> {
        let mut running = Vec::new();
        let mut seen = HashSet::new();
        for image in names {
            for other in self.pods.find(&Index::Image(image.clone())) {
                let (Some(owner), Some(digest)) = (&other.owner, other.digests_of(&image).next())
                else {
                    continue;
                };
                if other.key.namespace() != pod.key.namespace() {
                    continue;
                }
                let is_new = seen.insert((owner.uid.clone(), digest.clone()));
                if is_new && self.owners.top(owner) == *top {
                    running.push(RunningImage {
                        image: image.clone(),
                        digest: digest.clone(),
                    });
                }
            }
        }
        running
    }
}

/// The image, and the names with the same tag that it was switched from. A name with a digest is
/// left out, because it is the same wherever it is found.
fn tags_of(image: &ImageRef, history: &[Switch]) -> HashSet<ImageRef> {
    let earlier = history
        .iter()
        .filter_map(|switch| switch.old_image.parse::<ImageRef>().ok());
    earlier
        .chain([image.clone()])
        .filter(|name| name.tag() == image.tag() && name.digest().is_none())
        .collect()
}
