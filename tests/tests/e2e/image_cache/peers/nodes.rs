//! A proxy and its own node: the start-up taint, discarded layers, and what it may write.

use anyhow::Result;
use kuik_core::api::peer::{AUTOSCALER_STARTUP_TAINT, STARTUP_TAINT};
use kuik_tests::{
    api::{Api, items, text},
    cache::object_name,
    consistently, eventually,
    image::{Image, host_arch},
    objects::{object, pod},
    peers::{proxy_kubeconfig, until_offered},
};
use serde_json::json;

use super::World;
use crate::assert_mentions;

const OTHER_TAINT: &str = "example.org/other";

impl World {
    async fn add_tainted_node(&self, name: &str) -> Result<()> {
        self.nodes.add(name, host_arch()).await?;
        let taint = |key| json!({"key": key, "effect": "NoSchedule"});
        let taints = json!({"spec": {"taints": [taint(STARTUP_TAINT), taint(AUTOSCALER_STARTUP_TAINT), taint(OTHER_TAINT)]}});
        self.api.patch("Node", name, taints).await.map(drop)
    }

    async fn taints_of(&self, name: &str) -> Result<Vec<String>> {
        let node = self.api.get("Node", name).await?;
        let taints = items(&node["spec"]["taints"]).iter();
        Ok(taints.map(|taint| text(&taint["key"]).into()).collect())
    }

    async fn until_lifted(&self, name: &str) -> Result<()> {
        let is_lifted = async || Ok(self.taints_of(name).await? == [OTHER_TAINT]);
        eventually("the taint to be lifted", is_lifted)
            .await
            .map(drop)
    }
}

#[tokio::test]
async fn the_taint_is_lifted_once_pulls_work_and_after_a_deadline_anyway() -> Result<()> {
    let mut world = World::with_peers(&[], &[]).await?;
    world.cache.controller.stop().await?;
    world.add_tainted_node("node-c").await?;
    world.add_tainted_node("node-d").await?;
    world
        .cache
        .add_peer(&world.local, "node-c")
        .await?
        .start()
        .await?;
    let impatient = world.cache.add_peer(&world.local, "node-d").await?;
    impatient.command.arg("--startup-taint-deadline=2s");
    impatient.start().await?;
    world.until_lifted("node-d").await?;
    assert_eq!(
        world.taints_of("node-c").await?.len(),
        3,
        "the cache is down"
    );
    world.cache.controller.start().await?;
    world.until_lifted("node-c").await?;

    // This node's proxy never starts.
    world.add_tainted_node("node-e").await?;
    world
        .cache
        .controller
        .command
        .arg("--startup-taint-deadline=2s");
    world.cache.controller.start().await?;
    world.until_lifted("node-e").await?;
    world.api.event("node-e", "ProxyNotReady").await.map(drop)
}

#[tokio::test]
async fn a_node_that_discards_layers_says_so_and_offers_only_what_it_has() -> Result<()> {
    let world = World::with_peers(&[], &[]).await?;
    let api = &world.api;
    let node = world.nodes.get("node-b")?;
    node.runtime.state().discards_layers = true;
    let content = Image::new("loaded");
    let loaded = format!("{}/loaded:1", world.upstream.host);
    node.runtime.load(&loaded, &content)?;
    let pulled = world.publish("pulled:1", &Image::new("pulled")).await?;
    world.run_pod(pod("web", "node-b", &[&pulled])).await?;

    let message = api.reason("ImagePeer", "node-b", "LayersDiscarded").await?;
    assert_mentions(message, &["discard_unpacked_layers = false"]);
    until_offered(api, "node-b", &loaded, true).await?;
    let peer = api.get("ImagePeer", "node-b").await?;
    assert_eq!(peer["status"]["images"], 1);
    assert_eq!(peer["metadata"]["ownerReferences"][0]["kind"], "Node");
    world
        .doctor_finds(&["peers: LayersDiscarded on node-b"])
        .await?;
    let status = api.kuik(&["status"]).await?;
    assert_eq!(status.code, 1);
    assert_mentions(
        status.stdout,
        &["1 of 2 nodes offer", "ImagePeer node-b: LayersDiscarded"],
    );

    let layer = kuik_core::Digest::of(&content.layers[0]);
    std::fs::remove_file(node.runtime.content_file(&layer))?;
    until_offered(api, "node-b", &loaded, false).await?;
    let version = async || {
        let mut peer = api.get("ImagePeer", "node-b").await?;
        assert!(peer["metadata"]["managedFields"].is_null());
        anyhow::Ok(peer["metadata"]["resourceVersion"].take())
    };
    let at_rest = version().await?;
    consistently(3, "no write at rest", async || {
        Ok(version().await? == at_rest)
    })
    .await
}

#[tokio::test]
async fn a_proxy_may_speak_only_for_its_own_node() -> Result<()> {
    let world = World::with_peers(&[], &[]).await?;
    let kubeconfig = proxy_kubeconfig(&world.local, "node-a").await?;
    let proxy = Api::connect(&world.sandbox, kubeconfig).await?;
    let order = json!({"digest": "d", "since": "2026-01-01T00:00:00Z"});
    let certificate = json!({"status": {"certificate": "mine"}});
    let taint = json!({"key": "a", "effect": "NoSchedule"});
    for (kind, name, patch, refusal) in [
        ("ImagePeer", "node-b/status", certificate, "its own node"),
        (
            "ImagePeer",
            "node-a",
            json!({"spec": {"pulls": {"app:1": order}}}),
            "only the cache",
        ),
        (
            "Node",
            "node-b",
            json!({"spec": {"taints": []}}),
            "its own node",
        ),
        (
            "Node",
            "node-a",
            json!({"spec": {"taints": [taint]}}),
            "only lift",
        ),
        (
            "Node",
            "node-a",
            json!({"spec": {"unschedulable": true}}),
            "only lift",
        ),
        (
            "Node",
            "node-a",
            json!({"metadata": {"labels": {"pool": "gpu"}}}),
            "only lift",
        ),
    ] {
        let Err(error) = proxy.patch(kind, name, patch.clone()).await else {
            panic!("{patch} was written to {name}");
        };
        assert_mentions(format!("{error:#}"), &[refusal]);
    }
    let other = object("kuik.enix.io/v1alpha1", "ImagePeer", "node-z", json!({}));
    assert!(proxy.create(other).await.is_err());
    Ok(())
}

#[tokio::test]
async fn without_the_component_a_request_to_pull_ahead_says_what_is_missing() -> Result<()> {
    let world = World::start(&[]).await?;
    let image = world.publish("app:1", &Image::new("app")).await?;
    let warmed = world.api.kuik(&["cache", "warm", "--wait", &image]).await?;
    assert_eq!(warmed.code, 1);
    assert_mentions(warmed.stdout, &["install the component peers"]);
    let status = world.api.kuik(&["status"]).await?.stdout;
    assert_mentions(
        status,
        &[&object_name(&image), "install the component peers"],
    );
    Ok(())
}
