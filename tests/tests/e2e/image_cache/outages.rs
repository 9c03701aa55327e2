//! Partial outages of a registry or of the store, in which what is cached must stay served.

use std::time::Duration;

use anyhow::Result;
use kuik_core::Digest;
use kuik_tests::{
    Local,
    api::condition,
    chaos::outages::{self, Backend},
    eventually, eventually_within,
    front::{Auth, Fault},
    image::{Image, noise},
    objects::{pod, source, with_secret},
    story,
};

use super::World;
use crate::assert_mentions;

#[tokio::test]
async fn a_short_run_of_partial_outages() -> Result<()> {
    outages::run(&Local::start().await?, Backend::Disk, 1, 16, &story::Plain).await
}

#[tokio::test]
async fn throttled_anonymous_requests_lock_no_node_out() -> Result<()> {
    let world = World::start(&[]).await?;
    world.front.require(Auth::Hub(&["sesame"]));
    world.set_password("login", "sesame").await?;
    let public = world.publish("open:1", &Image::new("open")).await?;
    let name = world
        .run_pod(with_secret(pod("open", "node-a", &[&public]), "login"))
        .await?;

    world.front.when(|seen| {
        if seen.is_logged_in() {
            None
        } else {
            Fault::rate_limit(600)
        }
    });
    let refreshed = world.force_update(&name).await?;
    assert!(refreshed["status"]["private"].is_null());
    assert_eq!(
        world.status_on("node-b", &public, "manifests/1").await?,
        200
    );

    let private = world
        .publish("private/app:1", &Image::new("private"))
        .await?;
    world
        .run_pod(with_secret(pod("private", "node-a", &[&private]), "login"))
        .await?;
    world.front.when(|_| Fault::status(503));
    assert_eq!(
        world.status_on("node-a", &private, "manifests/1").await?,
        200
    );
    assert_eq!(
        world.status_on("node-b", &private, "manifests/1").await?,
        403
    );
    Ok(())
}

#[tokio::test]
async fn a_rotated_secret_is_checked_at_once_and_so_works_in_an_outage() -> Result<()> {
    let world = World::start(&[]).await?;
    world.front.require(Auth::Hub(&["old", "new"]));
    world.set_password("own", "old").await?;
    let image = world.publish("private/app:1", &Image::new("app")).await?;
    world
        .run_pod(with_secret(pod("owner", "node-a", &[&image]), "own"))
        .await?;
    world.grants(1).await?;

    world.set_password("own", "new").await?;
    world.grants(2).await?;

    world.front.when_asked_for_token(|_| Fault::status(503));
    world.front.when(|_| Fault::status(503));
    assert_eq!(world.status_on("node-a", &image, "manifests/1").await?, 200);
    Ok(())
}

#[tokio::test]
async fn a_read_only_store_serves_what_it_has_and_says_why_it_takes_no_more() -> Result<()> {
    let mut world = World::start(&[]).await?;
    let content = Image::new("cached");
    let image = world.publish("cached:1", &content).await?;
    world.use_image("cached", &image, "Ready").await?;

    // In a user namespace of its own, not even root gets past a file's permissions.
    world.cache.controller.kill();
    let store = world.cache.store.clone();
    let chmod = |mode| {
        std::process::Command::new("chmod")
            .args(["-R", mode])
            .arg(&store)
            .status()
    };
    assert!(chmod("a-w")?.success());
    world.cache.controller.run_under("unshare", &["--user"])?;
    world.cache.controller.start().await?;

    world
        .retain("new", &world.publish("new:1", &Image::new("new")).await?)
        .await?;
    let message = world
        .api
        .reason("CachedImage", "new", "StoreReadOnly")
        .await?;
    assert_mentions(message, &["the store is read-only"]);
    world.upstream.stop();
    assert_eq!(world.pull(&image).await?, content.digest.as_str());
    assert!(chmod("u+w")?.success());
    Ok(())
}

#[tokio::test]
async fn a_write_that_fails_in_the_middle_of_a_blob_does_not_fail_the_pull() -> Result<()> {
    let mut world = World::prepare().await?;
    world.limit_file_size()?;
    world.launch().await?;
    let layer = noise("large", 8 << 20);
    let image = world
        .publish("large:1", &Image::with_layers(vec![layer.clone()]))
        .await?;
    world.use_image("large", &image, "ErrImagePull").await?;

    let reply = world
        .get(&image, &format!("blobs/{}", Digest::of(&layer)))
        .await?;
    assert_eq!(reply.headers()["kuik-cache"], "miss");
    assert!(reply.bytes().await? == layer);
    Ok(())
}

#[tokio::test]
async fn an_equivalent_stands_in_for_a_registry_that_hangs_but_not_for_one_that_refuses()
-> Result<()> {
    let mut world = World::prepare().await?;
    kuik_tests::controller::install(&world.api, "image-failover", None).await?;
    let mut images = Vec::new();
    for name in ["hanging", "blocked"] {
        let image = format!("{}/{name}:1", world.front.host);
        let equivalent = world
            .mirror
            .push(&format!("{name}:1"), &Image::new(name))
            .await?;
        let list = source("ClusterAlternateImageSource", name, [&image, &equivalent]);
        world.api.create(list).await?;
        images.push(image);
    }
    world.launch().await?;
    world.front.when(|seen| {
        if seen.uri.contains("/blocked/") {
            Fault::status(412)
        } else {
            Fault::hang()
        }
    });

    world.retain("blocked", &images[1]).await?;
    world
        .api
        .reason("CachedImage", "blocked", "Refused")
        .await?;

    // This is less than the silence that a registry without an equivalent is allowed.
    world.retain("hanging", &images[0]).await?;
    let is_filled = async || {
        Ok(world.api.get("CachedImage", "hanging").await?["status"]["filledFrom"].is_string())
    };
    eventually_within(Duration::from_secs(25), "the equivalent", is_filled).await?;
    eventually("the registry to count as failing", async || {
        Ok(world
            .cache
            .controller
            .metric("kuik_registry_failing", &world.front.host)
            .await?
            == 1.0)
    })
    .await?;
    let object = world.api.get("CachedImage", "hanging").await?;
    assert_eq!(condition(&object, "UpToDate")["reason"], "Unreachable");
    Ok(())
}
