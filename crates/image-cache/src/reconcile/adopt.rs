//! Creates the CachedImage of an image that is in use or stored, and the Repository of a CachedImage.

use std::sync::Arc;

use anyhow::{Context, ensure};
use cache_client::cached_images;
use controller_kit::{Process, queue::Action};
use kube::Api;
use kuik_core::{
    ImageRef, Repo,
    api::cache::{CachedImage, CachedImageSpec, Repository, RepositorySpec},
};
use tokio::time::timeout;

use super::STORE_DEADLINE;
use crate::{
    demand::{Demand, Use},
    holds::{HoldState, Holds},
    store::Store,
};

pub struct Adoptions {
    pub process: Process,
    pub demand: Arc<Demand>,
    pub store: Arc<Store>,
    pub holds: Arc<Holds>,
}

impl Adoptions {
    pub async fn reconcile(&self, image: &ImageRef) -> anyhow::Result<Action> {
        // An image in use does not wait for the store. Its object's first pass restores the rest.
        match missing_cached_image(&self.demand, image) {
            Some(spec) => drop(self.create(&spec).await?),
            None => timeout(STORE_DEADLINE, Box::pin(self.restore(image)))
                .await
                .context("the store does not answer")??,
        }
        Ok(Action::await_change())
    }

    async fn restore(&self, image: &ImageRef) -> anyhow::Result<()> {
        ensure!(
            self.store.backend_error().is_none(),
            "the store cannot be read"
        );
        self.store.catch_up_on(image).await?;
        let Some(stored) = self.store.unpinned_image(image) else {
            return self.holds.drop_if_void(image).await;
        };
        if self.holds.sync(image).await? == HoldState::Restoring
            || !self.demand.cached_images_of(image).is_empty()
            || !self.holds.is_ours(&stored).await?
        {
            return Ok(());
        }
        // Another cluster may have removed it, and its hold after it.
        self.store.catch_up_on(image).await?;
        if self.store.image(image).is_none() {
            return Ok(());
        }
        // No hold says what its object was like. An earlier release wrote none.
        let spec = CachedImageSpec {
            source_image: image.to_string(),
            ..Default::default()
        };
        let object = self.create(&spec).await?;
        self.holds.announce_restored(image, &object).await;
        Ok(())
    }

    async fn create(&self, spec: &CachedImageSpec) -> anyhow::Result<CachedImage> {
        cached_images::create(&self.process.client, self.process.name, spec).await
    }
}

/// The spec of the CachedImage to create, if the image is in use and has none.
fn missing_cached_image(demand: &Demand, image: &ImageRef) -> Option<CachedImageSpec> {
    let key = Use::Image(image.clone());
    if demand.cached_images.contains(&key) {
        return None;
    }
    // Pods may spell one image in several ways. Taking the least gives the same result every time.
    let usages = demand.usages(&key);
    let spelling = usages
        .iter()
        .flat_map(|usage| &usage.images)
        .filter(|used| used.image == *image)
        .map(|used| &*used.written)
        .min()?;
    Some(CachedImageSpec {
        source_image: spelling.into(),
        ..Default::default()
    })
}

pub async fn create_repository(process: &Process, repo: &Repo) -> anyhow::Result<Repository> {
    let spec = RepositorySpec {
        name: repo.to_string(),
        ..Default::default()
    };
    let make = |name: &str| Repository::new(name, spec.clone());
    let is_for_repo = |existing: &Repository| existing.spec.name.parse().as_ref() == Ok(repo);
    let api = Api::all(process.client.clone());
    cached_images::create_named(&api, process.name, repo.as_str(), make, is_for_repo).await
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::demand::testing::{add_cached_image, add_pod, demand};

    #[test]
    fn an_image_in_use_gets_one_object_however_it_is_spelled() {
        let demand = demand(Default::default());
        let image = "nginx:1".parse().unwrap();
        assert!(missing_cached_image(&demand, &image).is_none());

        for (name, spelling) in [("a", "nginx:1"), ("b", "library/nginx:1")] {
            add_pod(
                &demand,
                name,
                json!({"containers": [{"name": "c", "image": spelling}]}),
            );
        }
        let spec = missing_cached_image(&demand, &image).unwrap();
        assert_eq!(spec.source_image, "library/nginx:1");

        add_cached_image(&demand, json!({"sourceImage": "docker.io/library/nginx:1"}));
        assert!(missing_cached_image(&demand, &image).is_none());
    }
}
