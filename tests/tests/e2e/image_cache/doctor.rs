//! `kubectl kuik doctor` and `status`, while a test breaks one thing after another. The tests of mirror
//! mode and of peers have their own findings.

use anyhow::Result;
use kuik_tests::{
    api::{items, text},
    cache::{object_name, point_webhook_at},
    controller::kustomize,
    eventually,
    image::Image,
    objects::pod,
};
use serde_json::json;

use super::World;
use crate::assert_mentions;

#[tokio::test]
async fn it_finds_each_broken_part_and_leaves_nothing_behind() -> Result<()> {
    let mut world = World::prepare().await?;
    let api = world.api.clone();
    let on_k3s = json!({"status": {"nodeInfo": {"kubeletVersion": "v1.34.3+k3s1"}}});
    api.patch("Node", "node-a/status", on_k3s).await?;
    world
        .doctor_finds(&["storage: there is no default StorageClass"])
        .await?;
    assert_mentions(api.kuik(&["doctor"]).await?.stdout, &["global.preset=k3s"]);

    // No volume is ever bound here, so the Deployment's pod waits.
    let mut objects = kustomize(&world.sandbox, "kustomize/base/image-cache").await?;
    objects.retain(|object| {
        matches!(
            text(&object["kind"]),
            "Deployment" | "PersistentVolumeClaim"
        )
    });
    api.apply(&objects).await?;
    let unbound = "storage: the claim kuik-image-cache is Pending";
    world
        .doctor_finds(&["image-cache: it is down", unbound])
        .await?;

    api.delete("Deployment", "kuik-image-cache/kuik-image-cache")
        .await?;
    let claim = "kuik-image-cache/kuik-image-cache/status";
    let bound = json!({"status": {"phase": "Bound"}});
    api.patch("PersistentVolumeClaim", claim, bound).await?;
    world.launch().await?;
    world.upstream.stop();
    world.doctor_finds(&[]).await?;
    assert_mentions(
        api.kuik(&["doctor"]).await?.stdout,
        &["has admitted a dry-run pod", "each of 2 nodes has pulled"],
    );

    world.nodes.get("node-a")?.block("localhost:");
    let blocked = "pulls: the runtime cannot pull through the proxy on node-a.";
    world.doctor_finds(&[blocked]).await?;

    world.cache.proxies[1].stop().await?;
    point_webhook_at(&api, &world.sandbox.address()?).await?;
    let expected = [
        "admission: a dry-run pod in default was admitted without the webhook",
        "proxies: no proxy is ready on node-b",
        "pulls: the runtime cannot pull through the proxy on node-a, node-b.",
    ];
    world.doctor_finds(&expected).await?;

    world.nodes.get("node-b")?.pause();
    let silent = [
        "doctor",
        "--timeout=1s",
        "--nodes=kubernetes.io/hostname=node-b",
    ];
    assert_mentions(
        api.kuik(&silent).await?.stdout,
        &["no pull was tried on node-b"],
    );

    let pods = api.get("Pod", "kuik-image-cache/").await?;
    let is_doctors = |pod: &serde_json::Value| text(&pod["metadata"]["name"]).contains("doctor");
    assert!(!items(&pods["items"]).iter().any(is_doctors));
    assert!(api.list("CachedImage").await?.is_empty());
    Ok(())
}

#[tokio::test]
async fn a_mistyped_image_needs_attention_only_while_something_wants_it() -> Result<()> {
    let world = World::start(&[]).await?;
    let api = &world.api;
    let image = world.publish("web:1", &Image::new("web")).await?;
    world.run_pod(pod("web", "node-a", &[&image])).await?;
    let typo = image.replace("web:1", "web:l");
    let until_status = async |code: i32, phase: &str| {
        eventually(&format!("status to exit with {code}"), async || {
            let repositories = api.list("Repository").await?;
            let output = api.kuik(&["status"]).await?;
            Ok(output.code == code && repositories[0]["status"]["phase"] == phase)
        })
        .await
    };

    world.use_image("typo", &typo, "ErrImagePull").await?;
    until_status(1, "ErrImagePull").await?;
    let table = api.kubectl(&["get", "cachedimages"]).await?;
    assert_mentions(table, &[&typo, "NotFound"]);
    api.delete("Pod", "typo").await?;
    until_status(0, "Ready").await?;

    let retain = json!({"spec": {"retain": true}});
    api.patch("CachedImage", &object_name(&typo), retain)
        .await?;
    until_status(1, "ErrImagePull").await.map(drop)
}
