//! The image cache's group: serving, filling, a whole pull as a node makes it, and a huge layer.

use anyhow::Result;
use bytes::Bytes;
use kuik_tests::{
    Local,
    cache::{ImageCache, REWRITE_ALWAYS},
    front::Front,
    image::{Image, noise},
};

use super::{
    api_server::retain, filling, load::crane_pull, registry_load, report::Report, row::Row,
    serving, timing::race,
};

/// The flags of the kustomize base, and the one that sends every pull to the cache.
pub const SHIPPED_FLAGS: [&str; 2] = ["--store-limit=45Gi", REWRITE_ALWAYS];

pub async fn run(local: &Local, report: &mut Report) -> Result<()> {
    let front = Front::new(&local.sandbox, &local.upstream)?;
    let insecure = format!("--insecure-registries={}", front.host);
    let mut cache = ImageCache::start(local, &[&insecure], &SHIPPED_FLAGS).await?;

    // The peers of the fills start empty, so these come while the cache is empty too.
    filling::run(local, &mut cache, &front, report).await?;
    cache.controller.start().await?;
    serving::run(local, &mut cache, &front, report).await?;
    report.push(warm_pull(local, &cache).await?);

    cache_new_image(local, "huge", vec![noise("huge", 2 << 30)]).await?;
    let peak = cache.controller.process()?.peak_mib()?;
    report.push(Row::limit(
        "cache: peak memory through the fill of a 2 GiB layer",
        peak,
        "MiB",
        64.0,
    ));
    registry_load::run(local, &cache, &front, report).await
}

/// Pushes an image and has it cached. Gives its name upstream.
async fn cache_new_image(local: &Local, name: &str, layers: Vec<Bytes>) -> Result<String> {
    let content = Image::with_layers(layers);
    let image = local
        .upstream
        .push(&format!("bench/{name}:1"), &content)
        .await?;
    retain(&local.api, name, &image).await?;
    Ok(image)
}

async fn warm_pull(local: &Local, cache: &ImageCache) -> Result<Row> {
    let layers = (0..10).map(|layer| noise(&layer.to_string(), 50_000_000));
    let image = cache_new_image(local, "warm", layers.collect()).await?;
    // It goes through the proxy, as a node's pull does. With the cache itself crane would speak
    // TLS, which it cannot with the peer.
    let proxied = cache.proxied(&image);
    let pull = async |image: &str| crane_pull(&local.sandbox, image).await;
    let times = race(async || pull(&proxied).await, async || pull(&image).await).await?;
    let name = "proxy: warm crane pull of 500 MB, beside docker-registry";
    Ok(Row::at_least(name, times.rate_of(500.0), "MB/s", 1.0))
}
