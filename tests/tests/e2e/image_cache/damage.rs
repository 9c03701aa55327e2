//! A damaged layer is found without the scrub, and mended.

use anyhow::Result;
use kuik_core::Digest;
use kuik_tests::{
    bucket::Bucket,
    cache::object_name,
    eventually,
    image::{Image, noise},
    objects::pod,
};
use object_store::ObjectStoreExt;

use super::World;

/// The scrub is off on S3.
#[tokio::test]
async fn a_failed_pull_a_refresh_and_a_deletion_each_have_the_image_checked() -> Result<()> {
    let mut world = World::prepare().await?;
    let bucket = Bucket::start(&world.sandbox).await?;
    world.cache.controller.command.envs(bucket.env());
    world.launch().await?;
    let layer = noise("layer", 100_000);
    let image = world
        .publish("app:1", &Image::with_layers(vec![layer.clone()]))
        .await?;
    let name = object_name(&image);
    world.use_image("first", &image, "Ready").await?;

    let key = format!("blobs/sha256/{}", Digest::of(&layer).hex());
    let damage = async || {
        let mut damaged = layer.to_vec();
        damaged[50_000..50_006].copy_from_slice(b"damage");
        bucket.s3.put(&Bucket::path(&key), damaged.into()).await
    };
    let is_mended = async || Ok(bucket.read(&key).await? == layer);

    damage().await?;
    assert_eq!(world.force_update(&name).await?["status"]["phase"], "Ready");
    assert!(
        is_mended().await?,
        "the refresh has ended before the repair"
    );

    damage().await?;
    world.api.delete("CachedImage", &name).await?;
    eventually("the repair after a deletion", is_mended).await?;
    world.api.until_cached(&image).await?;

    damage().await?;
    world.upstream.stop();
    world.api.create(pod("second", "node-a", &[&image])).await?;
    world
        .api
        .phase("CachedImage", &name, "ErrImagePull")
        .await?;
    world.upstream.resume().await?;
    eventually("the repair after a failed pull", is_mended).await?;
    world.api.phase("Pod", "second", "Running").await.map(drop)
}
