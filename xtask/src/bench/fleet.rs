//! Fifty nodes with peers: real proxies over simulated content stores.

use std::fs;

use anyhow::{Result, ensure};
use futures::future::try_join_all;
use kuik_core::Digest;
use kuik_tests::{
    Local,
    cache::ImageCache,
    image::{Image, host_arch},
    objects::pod,
    sandbox,
};

use super::image_cache::SHIPPED_FLAGS;

const NODES: usize = 50;

/// Adds the nodes, and starts the cache. Its proxies are in the order of the nodes' names.
pub async fn start_fleet(local: &Local, shared_flags: &[&str]) -> Result<ImageCache> {
    for number in local.nodes.names().len()..NODES {
        local
            .nodes
            .add(&format!("node-n{number:02}"), host_arch())
            .await?;
    }
    let mut cache = ImageCache::prepare(local, local.sandbox.port()?, shared_flags).await?;
    cache.controller.command.args(SHIPPED_FLAGS);
    cache.add_peers(local).await?;
    cache.launch(local).await?;
    for node in local.nodes.names() {
        local.api.reason("ImagePeer", &node, "Serving").await?;
    }
    Ok(cache)
}

/// Reads something through a node's proxy, and gives its length.
pub async fn get(
    local: &Local,
    cache: &ImageCache,
    node: &str,
    image: &str,
    path: &str,
) -> Result<usize> {
    let url = cache.url_on(local, node, image, path)?;
    let mut reply = sandbox::http().get(url).send().await?.error_for_status()?;
    let mut length = 0;
    while let Some(chunk) = reply.chunk().await? {
        length += chunk.len();
    }
    Ok(length)
}

/// An image of one layer under the tag `1`, which the cache has not seen.
pub struct Rollout<'a> {
    local: &'a Local,
    image: &'a str,
    layer: Digest,
    size: usize,
    /// The layer as a file, which each node that has pulled it gets a link to.
    layer_file: String,
}

impl<'a> Rollout<'a> {
    pub fn of(local: &'a Local, image: &'a str, content: &Image) -> Result<Self> {
        let layer = &content.layers[0];
        Ok(Self {
            local,
            image,
            layer: Digest::of(layer),
            size: layer.len(),
            layer_file: local.sandbox.write("layer", layer)?,
        })
    }

    /// Names the image in a pod, and has all these nodes pull it at once.
    pub async fn pull_on(&self, cache: &ImageCache, nodes: &[String]) -> Result<()> {
        let Self { local, image, .. } = *self;
        let naming = pod(self.layer.hex(), "elsewhere", &[image]);
        local.api.create(naming).await?;
        let pull = async |node: &String| {
            get(local, cache, node, image, "manifests/1").await?;
            let length = get(local, cache, node, image, &format!("blobs/{}", self.layer)).await?;
            ensure!(length == self.size, "{node} got {length} bytes");
            let kept = local.nodes.get(node)?.runtime.content_file(&self.layer);
            Ok(fs::hard_link(&self.layer_file, kept)?)
        };
        try_join_all(nodes.iter().map(pull)).await.map(drop)
    }
}
