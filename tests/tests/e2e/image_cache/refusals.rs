//! A rule of the cluster or of the node stands in the way of a pod's rescue.

use anyhow::Result;
use kuik_tests::{cache::ImageCache, consistently, eventually, image::Image, objects::pod};
use serde_json::json;

use super::World;
use crate::assert_mentions;

/// A cache as shipped, and an image that it has.
async fn with_an_image() -> Result<(World, String)> {
    let mut world = World::prepare_as_shipped().await?;
    world.launch().await?;
    let image = world.publish("app:1", &Image::new("app")).await?;
    world.retain("app", &image).await?;
    world.api.phase("CachedImage", "app", "Ready").await?;
    Ok((world, image))
}

#[tokio::test]
async fn a_move_that_pod_security_refuses_is_told_on_the_pod() -> Result<()> {
    let (world, image) = with_an_image().await?;
    let api = &world.api;
    api.create(pod("old", "node-a", &[&image])).await?;
    api.phase("Pod", "old", "Running").await?;
    world.nodes.get("node-b")?.pause();
    api.create(pod("web", "node-b", &[&image])).await?;
    let level = "pod-security.kubernetes.io/enforce=restricted";
    api.kubectl(&["label", "namespace", "default", level])
        .await?;
    eventually("the level to be in force", async || {
        Ok(api.dry_run(&pod("new", "node-a", &[&image])).await.is_err())
    })
    .await?;

    world.upstream.stop();
    world.nodes.get("node-b")?.resume();
    assert_mentions(api.event("web", "MoveRefused").await?, &["PodSecurity"]);
    let story = api.kuik(&["why", "web"]).await?.stdout;
    assert_mentions(story, &["an admission rule keeps", "PodSecurity"]);
    Ok(())
}

#[tokio::test]
async fn no_pod_is_renamed_past_its_node_s_signature_policy() -> Result<()> {
    let (world, image) = with_an_image().await?;
    let api = &world.api;
    world.nodes.get("node-a")?.pause();
    for (name, reason) in [
        ("unsigned", "SignatureValidationFailed"),
        ("cut-off", "ErrImagePull"),
    ] {
        api.create(pod(name, "node-a", &[&image])).await?;
        api.report_waiting(name, &image, reason).await?;
    }
    api.event("cut-off", "MovedToCache").await?;
    consistently(2, "it keeps its name", async || {
        Ok(api.get("Pod", "unsigned").await?["spec"]["containers"][0]["image"] == image)
    })
    .await?;
    let story = api.kuik(&["why", "unsigned"]).await?;
    assert_mentions(story.stdout, &["signature policy refuses it"]);
    Ok(())
}

#[tokio::test]
async fn the_pause_of_an_uninstall_that_was_killed_ends_by_itself() -> Result<()> {
    let (world, _) = with_an_image().await?;
    let api = &world.api;
    let end = (jiff::Timestamp::now().as_second() + 10).to_string();
    let selector = json!({"matchLabels": {"kuik.enix.io/uninstalling": end}});
    let pause = json!({"webhooks": [{"name": "pods.kuik.enix.io", "objectSelector": selector}]});
    let webhook = "mutatingwebhookconfiguration/kuik-image-cache";
    api.kubectl(&["patch", webhook, "--patch", &pause.to_string()])
        .await?;
    let admits = async || ImageCache::check_webhook(api).await;
    eventually("the pause", async || Ok(admits().await.is_err())).await?;
    eventually("its end", admits).await
}
