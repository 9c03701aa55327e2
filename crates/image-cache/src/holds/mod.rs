//! The store is the record of what is cached, and the CachedImages are a view of it.
//!
//! For each image, each cluster keeps a [`Hold`] in the store with a copy of its CachedImages. One
//! that is missing from the cluster is created again from that. A cluster gives up its hold only for
//! a [`Reason`](crate::store::Reason), and the image leaves the store with the last hold.
//!
//! | module | job |
//! |---|---|
//! | this one | keeps a hold and the CachedImages equal |
//! | [`release`] | gives a hold up. Every deletion of an image goes through this |
//! | [`clusters`] | finds the other clusters of the store, and succeeds one that has gone |
//! | [`withdrawer`] | records withdrawals in the store, and removes what they cover |

mod clusters;
mod hold;
mod release;
mod withdrawer;

use std::{
    collections::HashMap,
    hash::{DefaultHasher, Hash, Hasher},
    sync::Arc,
    time::Duration,
};

use anyhow::Context;
use controller_kit::{KeyedSemaphore, Process, events::Event, has_code, watch::Key, write};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Namespace;
use kube::{
    Api, Resource, ResourceExt,
    api::{ListParams, Patch, PostParams},
};
use kuik_core::{ImageRef, api::cache::CachedImage, record::Record};
use parking_lot::Mutex;
use serde_json::json;
use tokio::sync::OnceCell;
use tracing::Instrument;

use self::hold::{Hold, Restoration};
pub use self::{
    clusters::{Clusters, Round},
    release::Release,
    withdrawer::Withdrawer,
};
use crate::{
    demand::{CachedImageEntry, Demand},
    metrics::Counters,
    store::{HoldKey, Store},
};

/// A fill does not wait for its image's hold, which may come this much later.
const HOLD_LAG: Duration = Duration::from_secs(300);

/// This cluster's holds.
pub struct Holds {
    process: Process,
    demand: Arc<Demand>,
    store: Arc<Store>,
    counters: Counters,
    cluster: OnceCell<String>,
    /// Whether the store is known to have this cluster's file, through which others find its holds.
    has_joined: tokio::sync::Mutex<bool>,
    /// A fingerprint of the CachedImages that each hold was last found equal to.
    recorded: Mutex<HashMap<ImageRef, u64>>,
    locks: KeyedSemaphore<ImageRef>,
}

/// How the CachedImages of an image stand to the store.
#[derive(PartialEq)]
pub enum HoldState {
    /// The store has recorded them as they are.
    Recorded,
    /// They were behind the store, and have been written to.
    Restoring,
}

impl Holds {
    pub fn new(
        process: Process,
        demand: Arc<Demand>,
        store: Arc<Store>,
        counters: Counters,
    ) -> Arc<Self> {
        Arc::new(Self {
            process,
            demand,
            store,
            counters,
            cluster: OnceCell::new(),
            has_joined: false.into(),
            recorded: Mutex::default(),
            locks: KeyedSemaphore::new(1),
        })
    }

    /// The UID of `kube-system`, which a cluster has for life.
    async fn cluster(&self) -> anyhow::Result<&str> {
        let read = async || {
            let api = Api::<Namespace>::all(self.process.client.clone());
            let named = ListParams::default().fields("metadata.name=kube-system");
            let listed = api.list_metadata(&named).await?;
            let uid = listed.items.first().and_then(ResourceExt::uid);
            uid.context("the API server does not list kube-system")
        };
        let cluster = self.cluster.get_or_try_init(read).await;
        Ok(cluster.context("cannot tell which cluster this is")?)
    }

    async fn key_of(&self, image: &ImageRef) -> anyhow::Result<HoldKey> {
        Ok(HoldKey::new(self.cluster().await?, image))
    }

    async fn read(&self, image: &ImageRef) -> anyhow::Result<Hold> {
        let stored = self.store.read_hold(&self.key_of(image).await?).await?;
        Ok(stored.unwrap_or_else(|| Hold::new(image.clone())))
    }

    async fn write(&self, hold: &Hold) -> anyhow::Result<()> {
        self.join().await?;
        let key = self.key_of(&hold.image).await?;
        Ok(self.store.write_hold(&key, hold).await?)
    }

    /// Restores what the CachedImages of an image lack, or else records them in the store. While
    /// they have not changed, this costs no request.
    ///
    /// A caller may stop waiting. The work then goes on under the image's lock, since the store could
    /// otherwise carry out an abandoned write after a later deletion.
    pub async fn sync(self: &Arc<Self>, image: &ImageRef) -> anyhow::Result<HoldState> {
        let lock = self.locks.acquire(image.clone()).await;
        let this = self.clone();
        let image = image.clone();
        let syncing = async move {
            let _lock = lock;
            this.sync_locked(&image).await
        };
        tokio::spawn(syncing.in_current_span()).await?
    }

    async fn sync_locked(&self, image: &ImageRef) -> anyhow::Result<HoldState> {
        let entries = self.demand.cached_images_of(image);
        let objects: Vec<_> = entries.iter().map(|entry| &entry.object).collect();
        let fingerprint = fingerprint(&objects);
        if self.recorded.lock().get(image) == Some(&fingerprint) {
            return Ok(HoldState::Recorded);
        }
        self.recorded.lock().remove(image);
        anyhow::ensure!(
            self.store.backend_error().is_none(),
            "the store cannot be read"
        );

        let hold = self.read(image).await?;
        let is_taken = |name: &str| {
            let entry = self.demand.cached_images.get(&Key::global(name));
            // One that has just appeared for this image was not among `objects`.
            entry.is_some_and(|entry| entry.image() != Some(image))
        };
        let restorations = hold.restorations(&objects, is_taken);
        if !restorations.is_empty() {
            for restoration in restorations {
                self.restore(image, restoration).await?;
            }
            return Ok(HoldState::Restoring);
        }

        let next = hold.updated_from(&objects);
        if next.objects != hold.objects || (next != hold && !next.objects.is_empty()) {
            self.write(&next).await?;
        }
        if !objects.is_empty() {
            self.recorded.lock().insert(image.clone(), fingerprint);
        }
        Ok(HoldState::Recorded)
    }

    async fn restore(&self, image: &ImageRef, restoration: Restoration<'_>) -> kube::Result<()> {
        let api = Api::<CachedImage>::all(self.process.client.clone());
        let written = match restoration {
            Restoration::Create(object) => {
                let params = PostParams {
                    field_manager: Some(self.process.name.into()),
                    ..Default::default()
                };
                match api.create(&params, &object).await {
                    Ok(created) => self.announce_restored(image, &created).await,
                    // The watch is about to show it, and that brings another pass.
                    Err(error) if has_code(&error, 409) => {}
                    Err(error) => return Err(error),
                }
                return Ok(());
            }
            Restoration::PatchSpec(object, patch) => {
                let written = write::merge(&self.process, &api, object, patch).await?;
                self.announce_restored(image, &written).await;
                written
            }
            Restoration::SetLastUsed(object, time) => {
                let patch = json!({
                    "metadata": {"resourceVersion": object.metadata.resource_version},
                    "status": {"lastUsed": time, "image": image},
                });
                let params = write::params(&self.process);
                api.patch_status(&object.name_any(), &params, &Patch::Merge(patch))
                    .await?
            }
        };
        self.demand
            .cached_images
            .wrote(written, CachedImageEntry::new);
        Ok(())
    }

    pub async fn announce_restored(&self, image: &ImageRef, object: &CachedImage) {
        let message = format!("the CachedImage of {image} was restored from the store");
        Event::normal("Restored", message)
            .publish(&self.process, &object.object_ref(&()))
            .await;
    }

    /// Whether a stored image is this cluster's to look after. That is so unless only others hold it,
    /// or one of them may be about to.
    pub async fn is_ours(&self, stored: &Record) -> anyhow::Result<bool> {
        let image = &stored.image;
        if self.store.has_hold(&self.key_of(image).await?).await? {
            return Ok(true);
        }
        let own = self.cluster().await?;
        if Timestamp::now() < stored.stored_at.0 + HOLD_LAG {
            let clusters = self.store.clusters().await?;
            if clusters.keys().any(|cluster| cluster != own) {
                return Ok(false);
            }
        }
        Ok(self.store.other_holders(own, image).await?.is_empty())
    }

    /// Drops the hold on an image that has neither content nor a CachedImage.
    pub async fn drop_if_void(&self, image: &ImageRef) -> anyhow::Result<()> {
        let _lock = self.locks.acquire(image.clone()).await;
        if self.demand.cached_images_of(image).is_empty() {
            self.recorded.lock().remove(image);
            self.store.delete_hold(&self.key_of(image).await?).await?;
        }
        Ok(())
    }
}

/// Changes whenever the hold that these objects call for may.
fn fingerprint(objects: &[&CachedImage]) -> u64 {
    let mut hasher = DefaultHasher::new();
    for object in objects {
        let metadata = &object.metadata;
        let last_used = object
            .own_status()
            .map(|status| status.last_used.as_ref().map(|time| time.0));
        (&metadata.uid, metadata.generation, &metadata.finalizers).hash(&mut hasher);
        (&metadata.labels, &metadata.annotations, last_used).hash(&mut hasher);
    }
    hasher.finish()
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;
    use kuik_core::api::cache::CACHED_IMAGE_FINALIZER;

    use super::*;
    use crate::{demand::testing::add_object, fill::testing::Fixture};

    #[tokio::test]
    async fn a_sync_that_its_pass_has_given_up_on_ends_before_a_release_begins() {
        let Fixture {
            demand,
            holds,
            image,
            ..
        } = &Fixture::new().await;
        let spec = serde_json::from_value(json!({"sourceImage": image})).unwrap();
        let mut object = CachedImage::new("app", spec);
        object.metadata.finalizers = Some(vec![CACHED_IMAGE_FINALIZER.into()]);
        add_object(demand, object);

        assert!(holds.sync(image).now_or_never().is_none());
        let _lock = holds.locks.acquire(image.clone()).await;
        assert!(holds.read(image).await.unwrap().objects.contains_key("app"));
    }
}
