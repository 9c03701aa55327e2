use anyhow::Result;
use kuik_core::ImageRef;
use kuik_tests::{
    Local,
    cache::ImageCache,
    image::{Image, noise},
    objects::object,
};
use serde_json::json;

use super::{Row, race};

pub async fn run(local: &Local) -> Result<Vec<Row>> {
    let mut cache = ImageCache::start(local, &[], &[]).await?;
    let retain = async |name: &str, layers| {
        let image = local.upstream.push(&format!("bench/{name}:1"), &Image::with_layers(layers)).await?;
        local
            .api
            .create(object("kuik.enix.io/v1alpha1", "CachedImage", name, json!({"sourceImage": image, "retain": true})))
            .await?;
        local.api.phase("CachedImage", name, "Ready").await.map(|_| image)
    };

    let image = retain("warm", (0..10).map(|layer| noise(&layer.to_string(), 50_000_000)).collect()).await?;
    let repo = image.parse::<ImageRef>()?.repo().as_str().replace(':', "-");
    let cached = format!("{}/{repo}:1", cache.pull_host);
    // In memory, so that the disk is not what is measured. crane 0.21 hangs on a tarball of more than four layers.
    let pull = async |image: &str| {
        let layout = tempfile::tempdir_in("/dev/shm")?;
        local
            .sandbox
            .run("crane", &["pull", "--insecure", "--format=oci", image, &layout.path().to_string_lossy()])
            .await
    };
    let (ours, peer) = race(async || pull(&cached).await, async || pull(&image).await).await?;
    let warm = Row::at_least(
        "cache: warm crane pull of 500 MB, beside docker-registry",
        (500.0 / ours, 500.0 / peer),
        "MB/s",
        1.0,
    );

    retain("huge", vec![noise("huge", 2 << 30)]).await?;
    let memory = Row::limit(
        "cache: peak memory through the fill of a 2 GiB layer",
        cache.controller.process()?.peak_mib()?,
        "MiB",
        64.0,
    );
    Ok(vec![warm, memory])
}
