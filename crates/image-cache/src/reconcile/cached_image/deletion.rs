//! The end of a CachedImage: its expiry, and its deletion by someone else.
//!
//! Kubernetes deletes objects too, when their definition or their owner has gone. That says nothing
//! about the image, so it stays in the store, and gets its CachedImage back.

use std::time::{Duration, Instant};

use anyhow::Context;
use controller_kit::{events::Event, explain, write};
use jiff::Timestamp;
use k8s_openapi::{
    apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition,
    apimachinery::pkg::apis::meta::v1::OwnerReference,
};
use kube::{Api, CustomResourceExt, Resource, ResourceExt};
use kuik_core::{
    ImageRef,
    api::cache::{CACHED_IMAGE_FINALIZER, CachedImage, Repository, phase},
    text::some_of,
};

use super::{CachedImages, status, writer::Writer};
use crate::{demand::CachedImageEntry, holds::Release, store::Reason};

/// The garbage collector may still delete an object this long after it has seen its old owner.
const COLLECTOR_LAG: Duration = Duration::from_secs(60);

/// The reference to the object's Repository.
fn owner_of(object: &CachedImage) -> Option<&OwnerReference> {
    let mut owners = object.owner_references().iter();
    owners.find(|owner| owner.api_version == Repository::api_version(&()))
}

impl CachedImages {
    pub(super) async fn expire(
        &self,
        writer: &Writer<'_>,
        image: &ImageRef,
    ) -> anyhow::Result<Release> {
        let written = &writer.object.spec.source_image;
        let message = format!("{written} is unused and its expiry date has passed");
        writer.publish(Event::normal("Expiring", message)).await;
        let objects = [&writer.object];
        if !self.demand.needs_image_without(image, &objects) {
            self.filler.jobs.cancel(image).await;
        }
        let outcome = self.holds.let_go(image, &objects, Reason::Expired).await;
        match &outcome {
            Ok(Release::Outdated) => {}
            Ok(_) => {
                writer
                    .publish(Event::normal("Expired", format!("{written} has expired")))
                    .await
            }
            Err(error) => {
                let message = format!("{written} was not deleted: {}", explain(error));
                writer
                    .publish(Event::warning("ExpiringFailed", message))
                    .await;
            }
        }
        outcome
    }

    /// Notes that a pass has replaced the owner that `before` had, which no longer existed.
    pub(super) fn note_new_owner(&self, before: &CachedImage, after: &CachedImage) {
        if owner_of(before).is_some_and(|owner| Some(owner) != owner_of(after)) {
            let mut orphans = self.recent_orphans.lock();
            orphans.insert(before.uid(), (), Instant::now(), COLLECTOR_LAG);
        }
    }

    /// Lets a deleted object go.
    pub(super) async fn finalize(
        &self,
        writer: &mut Writer<'_>,
        entry: &CachedImageEntry,
    ) -> anyhow::Result<()> {
        let Some(finalizers) = write::without_finalizer(&entry.object, CACHED_IMAGE_FINALIZER)
        else {
            return Ok(());
        };
        let is_retry = entry.phase() == phase::TERMINATING;
        writer
            .write_status(&status::terminating(&entry.object, Timestamp::now()))
            .await?;
        if let Some(image) = entry.image()
            && let Err(error) = self.release(writer, image, is_retry).await
        {
            if !is_retry {
                let message = format!("{image} is still stored: {}", explain(&error));
                writer
                    .publish(Event::warning("CleanupFailed", message))
                    .await;
            }
            return Err(error);
        }
        Ok(writer.set_finalizers(finalizers).await?)
    }

    /// Gives up the object's image, if a person has deleted it. The stored copy stays if anything
    /// else needs that, since upstream may be gone.
    async fn release(
        &self,
        writer: &Writer<'_>,
        image: &ImageRef,
        is_retry: bool,
    ) -> anyhow::Result<()> {
        let kept =
            |why: &str| Event::normal("CopyKept", format!("{image} stays in the store, {why}"));
        if let Some(cause) = self.cause_other_than_a_person(&writer.object).await? {
            writer
                .publish(kept(&format!("since its CachedImage was deleted {cause}")))
                .await;
            return Ok(());
        }
        let objects = [&writer.object];
        if !self.demand.needs_image_without(image, &objects) {
            if !is_retry {
                let message = format!("removing {image} from the store");
                writer.publish(Event::normal("CleaningUp", message)).await;
            }
            self.filler.jobs.cancel(image).await;
        }
        let event = match self.holds.release(image, &objects, Reason::Deleted).await? {
            Release::Removed => Event::normal("CleanedUp", format!("{image} has left the store")),
            Release::HeldBy(clusters) => {
                kept(&format!("for the clusters {}", some_of(clusters, 5)))
            }
            Release::Outdated => kept("since the deleted CachedImage came from a backup"),
            Release::StillNeeded => {
                // People delete the object of an image in use because they doubt the copy.
                self.filler
                    .verifier
                    .check_soon(&self.process, image.clone());
                return Ok(());
            }
        };
        writer.publish(event).await;
        Ok(())
    }

    /// The API server is asked itself, since a watch may not show the cause yet.
    async fn cause_other_than_a_person(
        &self,
        object: &CachedImage,
    ) -> anyhow::Result<Option<&'static str>> {
        let client = &self.process.client;
        let definitions = Api::<CustomResourceDefinition>::all(client.clone());
        for name in [CachedImage::crd_name(), Repository::crd_name()] {
            let definition = definitions.get_metadata_opt(name).await;
            let definition =
                definition.with_context(|| format!("cannot read the definition {name}"))?;
            if definition.is_none_or(|definition| definition.metadata.deletion_timestamp.is_some())
            {
                return Ok(Some("with a CustomResourceDefinition"));
            }
        }

        let mut is_orphan = self
            .recent_orphans
            .lock()
            .get(&object.uid(), Instant::now())
            .is_some();
        if let Some(owner) = owner_of(object) {
            let repositories = Api::<Repository>::all(client.clone());
            let repository = repositories.get_metadata_opt(&owner.name).await?;
            is_orphan |=
                repository.is_none_or(|found| found.metadata.uid.as_ref() != Some(&owner.uid));
        }
        Ok(is_orphan.then_some("for the lack of its Repository"))
    }
}
