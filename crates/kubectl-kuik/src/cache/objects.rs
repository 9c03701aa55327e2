//! Finds the CachedImages of an image, whatever they are called, and creates or patches them.

use anyhow::Context;
use cache_client::cached_images::{self, Summary};
use kube::{
    ResourceExt,
    api::{ListParams, Patch, PatchParams},
};
use kuik_core::{
    ImageRef,
    api::cache::{CachedImage, CachedImageSpec},
};
use serde_json::{Value, json};

use crate::cluster::Cluster;

/// The CachedImages that there were when the command began.
pub struct CachedImages<'a> {
    cluster: &'a Cluster,
    listed: Vec<Summary>,
}

/// What becomes of an object's `spec.retain`.
#[derive(Clone, Copy, PartialEq)]
pub enum Retention {
    Retain,
    /// A new object is not retained, and one that is retained stays so.
    AsItIs,
}

impl<'a> CachedImages<'a> {
    pub async fn list(cluster: &'a Cluster, params: &ListParams) -> anyhow::Result<Self> {
        let listed = cached_images::list(&cluster.client, params)
            .await
            .context("cannot list CachedImages")?
            .context("the image cache is not installed in this cluster")?;
        Ok(Self { cluster, listed })
    }

    pub fn ready_images(&self) -> impl Iterator<Item = &ImageRef> {
        self.listed
            .iter()
            .filter(|summary| summary.is_ready)
            .map(|summary| &summary.image)
    }

    pub fn names_of(&self, image: &ImageRef) -> Vec<String> {
        self.listed
            .iter()
            .filter(|summary| summary.image == *image)
            .map(|summary| summary.name.clone())
            .collect()
    }

    /// Makes sure that an image has an object, and gives its name.
    pub async fn add(
        &self,
        written: &str,
        image: &ImageRef,
        retention: Retention,
    ) -> anyhow::Result<String> {
        let retain = retention == Retention::Retain;
        let name = match self.names_of(image).into_iter().next() {
            Some(name) => name,
            None => {
                let spec = CachedImageSpec {
                    source_image: written.into(),
                    retain,
                    ..Default::default()
                };
                // Someone else may have created it since the list, with another spec.
                let object =
                    cached_images::create(&self.cluster.client, crate::NAME, &spec).await?;
                if object.spec.retain == retain {
                    return Ok(object.name_any());
                }
                object.name_any()
            }
        };
        if retain {
            self.patch(&name, &json!({"spec": {"retain": true}}))
                .await?;
        }
        Ok(name)
    }

    pub async fn patch(&self, name: &str, patch: &Value) -> kube::Result<()> {
        let params = PatchParams {
            field_manager: Some(crate::NAME.into()),
            ..Default::default()
        };
        let api = self.cluster.everywhere::<CachedImage>();
        api.patch(name, &params, &Patch::Merge(patch)).await?;
        Ok(())
    }
}
