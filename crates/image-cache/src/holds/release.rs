//! Gives up this cluster's hold on an image, and removes the image if that was the last.

use std::io;

use controller_kit::{if_found, write};
use kube::{Api, ResourceExt};
use kuik_core::{ImageRef, api::cache::CachedImage};

use super::{Holds, hold::Hold};
use crate::store::{HoldKey, Reason};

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
        if !hold.objects.is_empty() || self.demand.needs_image_without(image, objects) {
            self.write(&hold).await?;
            return Ok(Release::StillNeeded);
        }

        // An image without a hold gets a new CachedImage, so the last hold goes after the image.
        let cluster = self.cluster().await?;
        let key = HoldKey::new(cluster, image);
        let mut others = self.store.other_holders(cluster, image).await?;
        if !others.is_empty() {
            // Of two clusters that let go at once, one finds no other now.
            self.store.delete_hold(&key).await?;
            others = self.store.other_holders(cluster, image).await?;
        }
        if !others.is_empty() {
            for other in &others {
                self.note_release(other, image, reason).await?;
            }
            return Ok(Release::HeldBy(others));
        }
        // A pod may have come meanwhile.
        if self.demand.needs_image_without(image, objects) {
            self.write(&hold).await?;
            return Ok(Release::StillNeeded);
        }
        self.remove(image, reason).await?;
        self.store.delete_hold(&key).await?;
        Ok(Release::Removed)
    }

    pub(super) async fn remove(&self, image: &ImageRef, reason: Reason) -> io::Result<()> {
        if self.store.remove(image, reason).await? {
            self.counters.removed_images.inc();
            self.counters.count_deletion(image, reason);
        }
        Ok(())
    }

    /// Notes on the hold of a silent cluster that the image is to leave with that hold.
    async fn note_release(
        &self,
        cluster: &str,
        image: &ImageRef,
        reason: Reason,
    ) -> io::Result<()> {
        let key = HoldKey::new(cluster, image);
        if self.succeeded_at(cluster).await?.is_some()
            && let Some(mut hold) = self.store.read_hold::<Hold>(&key).await?
        {
            hold.released_by_heir = Some(reason);
            self.store.write_hold(&key, &hold).await?;
        }
        Ok(())
    }

    /// Gives up a hold of the dead `cluster`. The image goes with it if it was kept for that alone.
    pub(super) async fn release_for(&self, cluster: &str, key: &HoldKey) -> anyhow::Result<()> {
        if let Some(hold) = self.store.read_hold::<Hold>(key).await?
            && let Some(reason) = hold.released_by_heir
        {
            let image = &hold.image;
            let _lock = self.locks.acquire(image.clone()).await;
            let holders = self.store.holders_of(image).await?;
            if holders == [cluster] && !self.demand.has_image(image) {
                self.remove(image, reason).await?;
            }
        }
        Ok(self.store.delete_hold(key).await?)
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
