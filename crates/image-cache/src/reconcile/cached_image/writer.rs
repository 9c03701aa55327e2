//! The writes of one pass over a CachedImage.

use controller_kit::{Process, events::Event, write};
use kube::{Api, Resource};
use kuik_core::api::cache::{CachedImage, CachedImageStatus};
use serde_json::Value;

use crate::demand::{CachedImageEntry, Demand};

/// Makes each write on the object as the one before left it.
pub struct Writer<'a> {
    process: &'a Process,
    demand: &'a Demand,
    api: Api<CachedImage>,
    pub object: CachedImage,
}

impl<'a> Writer<'a> {
    pub fn new(process: &'a Process, demand: &'a Demand, object: CachedImage) -> Self {
        Self {
            process,
            demand,
            api: Api::all(process.client.clone()),
            object,
        }
    }

    pub async fn write_status(&mut self, status: &CachedImageStatus) -> kube::Result<()> {
        let old = self.object.status.as_ref();
        let written = write::status(self.process, &self.api, &self.object, old, status).await?;
        if let Some(written) = written {
            self.remember(written);
        }
        Ok(())
    }

    pub async fn patch(&mut self, patch: Value) -> kube::Result<()> {
        let written = write::merge(self.process, &self.api, &self.object, patch).await?;
        self.remember(written);
        Ok(())
    }

    pub async fn set_finalizers(&mut self, finalizers: Vec<String>) -> kube::Result<()> {
        let written = write::finalizers(self.process, &self.api, &self.object, finalizers).await?;
        self.remember(written);
        Ok(())
    }

    fn remember(&mut self, written: CachedImage) {
        self.demand
            .cached_images
            .wrote(written.clone(), CachedImageEntry::new);
        self.object = written;
    }

    pub async fn publish(&self, event: Event) {
        event
            .publish(self.process, &self.object.object_ref(&()))
            .await;
    }
}
