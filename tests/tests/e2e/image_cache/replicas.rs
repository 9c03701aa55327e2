//! Several replicas on a real SeaweedFS.

use anyhow::Result;
use kuik_core::Digest;
use kuik_tests::{
    Local,
    bucket::{self, Bucket},
    cache::{Replica, object_name},
    chaos, eventually,
    front::Fault,
    image::{Image, noise},
    sandbox, story,
};
use object_store::ObjectStoreExt;

use super::World;
use crate::assert_mentions;

#[tokio::test]
async fn each_replica_serves_what_another_fills_and_ready_follows_the_bucket() -> Result<()> {
    let mut world = World::prepare().await?;
    let mut bucket = Bucket::start(&world.sandbox).await?;
    let Replica {
        process: mut second,
        pull_host: second_host,
    } = world.cache.replica(&world.local, &bucket).await?;
    world.cache.controller.command.envs(bucket.env());
    world.launch().await?;
    second.command.args([
        "--collect-interval=1s",
        "--scrub-interval=1s",
        "--scrub-rate=64Mi",
    ]);
    second.start().await?;

    let content = Image::with_layers(vec![noise("multipart", 20 << 20), noise("small", 1000)]);
    let image = world.publish("app:1", &content).await?;
    let large = Digest::of(&content.layers[0]);

    let proxy = format!("localhost:{}", world.cache.port);
    let blob = world.cache.url(&image, &format!("blobs/{large}"));
    let manifest = world.cache.url(&image, "manifests/1");
    let from_second = async |url: &str| {
        anyhow::Ok(
            sandbox::http()
                .get(url.replace(&proxy, &second_host))
                .send()
                .await?
                .error_for_status()?,
        )
    };
    let released = world.front.hold(large.as_str());
    world.use_image("web", &image, "Pulling").await?;
    let during = from_second(&blob).await?;
    released.cancel();
    assert!(
        during.bytes().await? == content.layers[0],
        "a blob is served by a replica that never saw its manifest"
    );
    world.api.until_cached(&image).await?;

    world.cache.controller.kill();
    world.front.when(|_| Fault::status(503));
    assert_eq!(
        from_second(&manifest).await?.bytes().await?,
        content.manifest
    );
    let part = sandbox::http()
        .get(blob.replace(&proxy, &second_host))
        .header("range", "bytes=9000000-9000009")
        .send();
    assert_eq!(
        part.await?.bytes().await?,
        content.layers[0][9_000_000..9_000_010]
    );

    bucket.stop();
    assert_mentions(
        world
            .api
            .reason("CachedImage", &object_name(&image), "StoreUnavailable")
            .await?,
        &["S3"],
    );
    bucket.resume().await?;
    world.api.until_cached(&image).await?;

    let small = Bucket::path(&format!(
        "blobs/sha256/{}",
        Digest::of(&content.layers[1]).hex()
    ));
    world.front.when(|_| None);
    bucket.s3.put(&small, noise("damaged", 1000).into()).await?;
    eventually("the repair", async || {
        Ok(bucket.s3.get(&small).await?.bytes().await? == content.layers[1])
    })
    .await?;
    assert!(!second.process()?.log().contains(bucket::SECRET));
    Ok(())
}

#[tokio::test]
async fn a_short_run_of_crashes() -> Result<()> {
    chaos::crashes::run(&mut Local::start().await?, 1, 13, &story::Plain).await
}
