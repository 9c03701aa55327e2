//! Counts the pulls that are served while their registry fails, on each image's CachedImage. Every
//! replica adds its own.

use std::{collections::HashMap, sync::Arc, time::Duration};

use cache_client::registries::RegistryState;
use controller_kit::{Process, describe, write};
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::{Api, ResourceExt, api::Patch};
use kuik_core::{
    ImageRef,
    api::cache::{CachedImage, Rescues},
};
use parking_lot::Mutex;
use serde_json::json;
use tokio::{sync::Notify, time::sleep};

use crate::demand::Demand;

/// The pulls of this long share one write for each image.
const GATHER: Duration = Duration::from_secs(2);

pub struct RescueCounter {
    process: Process,
    demand: Arc<Demand>,
    unwritten: Mutex<HashMap<ImageRef, i64>>,
    counted: Notify,
}

impl RescueCounter {
    pub fn start(process: &Process, demand: Arc<Demand>) -> Arc<Self> {
        let this = Arc::new(Self {
            process: process.clone(),
            demand,
            unwritten: Mutex::default(),
            counted: Notify::new(),
        });
        process.spawn("counting rescues", this.clone().keep_writing());
        this
    }

    /// The pull does not wait for the write, since a public image is served without the API server.
    pub fn add(&self, image: &ImageRef, pulls: i64) {
        *self.unwritten.lock().entry(image.clone()).or_default() += pulls;
        self.counted.notify_one();
    }

    async fn keep_writing(self: Arc<Self>) {
        loop {
            self.counted.notified().await;
            sleep(GATHER).await;
            let unwritten = std::mem::take(&mut *self.unwritten.lock());
            let entries = self.demand.cached_images.values();
            let states = RegistryState::of_each(entries.iter().map(|entry| &entry.object));
            for (image, pulls) in unwritten {
                if let Some(state) = states.get(image.repo().registry())
                    && let Err(error) = self.write(&image, state, pulls).await
                {
                    tracing::debug!(%image, "its rescues are counted later: {}", describe(&error));
                    self.add(&image, pulls);
                }
            }
        }
    }

    /// This fails if the object has changed, so that no replica's count is lost.
    async fn write(&self, image: &ImageRef, state: &RegistryState, pulls: i64) -> kube::Result<()> {
        let entries = self.demand.cached_images_of(image);
        let Some(object) = entries
            .iter()
            .map(|entry| &entry.object)
            .find(|object| object.is_ready())
        else {
            return Ok(());
        };
        let earlier = object
            .status
            .as_ref()
            .and_then(|status| status.rescues.as_ref());
        let rescues = Rescues {
            pulls: state.pulls_of(earlier).saturating_add(pulls),
            last: Time(Timestamp::now()),
        };
        let patch = json!({
            "metadata": {"resourceVersion": object.resource_version()},
            "status": {"rescues": rescues},
        });
        let api = Api::<CachedImage>::all(self.process.client.clone());
        api.patch_status(
            &object.name_any(),
            &write::params(&self.process),
            &Patch::Merge(patch),
        )
        .await
        .map(drop)
    }
}
