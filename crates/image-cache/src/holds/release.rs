//! Gives up this cluster's hold on an image, and removes the image if that was the last.

use controller_kit::{if_found, write};
use kube::{Api, ResourceExt};
use kuik_core::{ImageRef, api::cache::CachedImage};

use super::Holds;
use crate::{demand::Use, store::Reason};

/// What has come of giving up some CachedImages.
#[derive(Debug, PartialEq)]
pub enum Release {
    /// The image is not in the store any more.
    Removed,
    /// A workload or another CachedImage of this cluster needs it.
    StillNeeded,
    /// These other clusters hold it.
    HeldBy(Vec<String>),
    /// Nothing was given up, since the store knows a later state of one of the objects.
    Outdated,
}

impl Holds {
    /// Whether anything in this cluster needs an image, apart from the CachedImages in `leaving`.
    pub fn is_needed_without(&self, image: &ImageRef, leaving: &[&CachedImage]) -> bool {
        let entries = self.demand.cached_images_of(image);
        let mut staying = entries.iter().filter(|entry| !entry.is_being_deleted());
        self.demand.has_workload_with(&Use::Image(image.clone()))
            || staying.any(|entry| {
                leaving
                    .iter()
                    .all(|object| object.metadata.name != entry.object.metadata.name)
            })
    }

    /// Records that `objects` are deleted on purpose. The caller deletes them afterwards, if they
    /// are not being deleted already.
    pub async fn release(
        &self,
        image: &ImageRef,
        objects: &[&CachedImage],
        reason: Reason,
    ) -> anyhow::Result<Release> {
        let _lock = self.locks.acquire(image.clone()).await;
        self.recorded.lock().remove(image);
        let mut hold = self.read(image).await?;
        if objects.iter().any(|object| hold.is_ahead_of(object)) {
            return Ok(Release::Outdated);
        }
        for object in objects {
            hold.objects.remove(&object.name_any());
        }
        if !hold.objects.is_empty() || self.is_needed_without(image, objects) {
            self.write(&hold).await?;
            return Ok(Release::StillNeeded);
        }

        // Ours goes first, so that of two clusters which let go at once, one finds no other.
        self.store.delete_hold(&self.key_of(image).await?).await?;
        let others = self
            .store
            .other_holders(self.cluster().await?, image)
            .await?;
        if !others.is_empty() {
            return Ok(Release::HeldBy(others));
        }
        // A pod may have come meanwhile.
        if self.is_needed_without(image, objects) {
            return Ok(Release::StillNeeded);
        }
        if self.store.remove(image, reason).await? {
            self.counters.removed_images.inc();
            self.counters.count_deletion(image, reason);
        }
        Ok(Release::Removed)
    }

    /// Lets an image go of the cache's own accord, and then deletes its `objects`.
    ///
    /// The store goes first, so that it has the right reason. A dry run of each deletion shows before
    /// that the API server answers, and that nobody has just retained the image.
    pub async fn let_go(
        &self,
        image: &ImageRef,
        objects: &[&CachedImage],
        reason: Reason,
    ) -> anyhow::Result<Release> {
        let api = Api::all(self.process.client.clone());
        for object in objects {
            let dry_run = write::if_unchanged(*object).dry_run();
            if if_found(api.delete(&object.name_any(), &dry_run).await)?.is_none() {
                return Ok(Release::Outdated);
            }
        }
        let release = self.release(image, objects, reason).await?;
        if release != Release::Outdated {
            for object in objects {
                write::delete(&api, *object).await?;
            }
        }
        Ok(release)
    }
}
