//! With `--auto-pull-ahead`, nodes get the images that they are about to need.

use anyhow::Result;
use kuik_core::{Digest, ImageRef};
use kuik_tests::{
    api::text,
    consistently,
    front::Auth,
    image::{Image, host_arch},
    objects::{pod, pod_spec, with, workload},
};
use serde_json::{Value, json};

use super::{PASSWORD, World};

/// The disk of the machine that runs the tests may be nearly full.
const FREE_PERCENT: &str = "KUIK_PULL_AHEAD_FREE_PERCENT";

/// The name under which a node is asked for an image.
fn pinned(image: &str, content: &Image) -> String {
    let (repository, ..) = ImageRef::split(image);
    format!("{repository}@{}", content.digest)
}

impl World {
    async fn with_auto_pull_ahead() -> Result<Self> {
        let mut world = Self::prepare().await?;
        world.cache.add_peers(&world.local).await?;
        world.cache.controller.command.arg("--auto-pull-ahead");
        for proxy in &mut world.cache.proxies {
            proxy.command.env(FREE_PERCENT, "0");
        }
        world.launch().await?;
        Ok(world)
    }

    /// Runs a Deployment's pod on a node, and pauses it. Its next rollout then stays at its start.
    async fn run_paused(&self, name: &str, node: &str, image: &str) -> Result<()> {
        let spec = with(pod_spec(&[image]), "/nodeName", node);
        self.api.create(workload("Deployment", name, spec)).await?;
        let is_ready = |deployment: &Value| deployment["status"]["readyReplicas"] == 1;
        self.api.until("Deployment", name, is_ready).await?;
        let paused = json!({"spec": {"paused": true}});
        self.api.patch("Deployment", name, paused).await.map(drop)
    }

    async fn set_template(&self, name: &str, spec: Value) -> Result<()> {
        let patch = json!({"spec": {"template": {"spec": spec}}});
        self.api.patch("Deployment", name, patch).await.map(drop)
    }

    /// Waits until a node has pulled an order, or has put it off with these words.
    async fn until_result(&self, node: &str, name: &str, error: Option<&str>) -> Result<()> {
        let has_it = |peer: &Value| {
            let result = &peer["status"]["pulls"][name];
            match error {
                Some(words) => text(&result["error"]).contains(words),
                None => result.is_object() && result["error"].is_null(),
            }
        };
        self.api.until("ImagePeer", node, has_it).await.map(drop)
    }

    async fn has_order(&self, node: &str, name: &str) -> Result<bool> {
        let peer = self.api.get("ImagePeer", node).await?;
        Ok(peer["spec"]["pulls"][name].is_object())
    }
}

#[tokio::test]
async fn a_new_image_goes_to_the_nodes_of_its_workload_when_they_can_spare_that() -> Result<()> {
    let mut world = World::with_auto_pull_ahead().await?;
    let old = world.upstream.push("web:1", &Image::new("old")).await?;
    world.run_paused("web", "node-b", &old).await?;

    // A pod of that node is pulling.
    let slow = Image::new("slow");
    let slow_image = world.publish("slow:1", &slow).await?;
    let released = world.front.hold(Digest::of(&slow.layers[0]).as_str());
    world
        .api
        .create(pod("slow", "node-b", &[&slow_image]))
        .await?;
    let content = Image::new("new");
    let new = world.upstream.push("web:2", &content).await?;
    let name = pinned(&new, &content);
    world.set_template("web", pod_spec(&[&new])).await?;
    world
        .until_result("node-b", &name, Some("while a pod"))
        .await?;

    let pressure = json!({"key": "node.kubernetes.io/disk-pressure", "effect": "NoSchedule"});
    let set_taints = async |world: &World, taints: Value| {
        let patch = json!({"spec": {"taints": taints}});
        world.api.patch("Node", "node-b", patch).await
    };
    set_taints(&world, json!([pressure])).await?;
    released.cancel();
    world
        .until_result("node-b", &name, Some("disk pressure"))
        .await?;

    for (percent, error) in [("100", Some("less than 100% of the disk")), ("0", None)] {
        let proxy = world.proxy_of("node-b");
        proxy.stop().await?;
        proxy.command.env(FREE_PERCENT, percent);
        set_taints(&world, json!([])).await?;
        world.proxy_of("node-b").start().await?;
        world.until_result("node-b", &name, error).await?;
    }
    assert!(!world.has_order("node-a", &name).await?);
    // Under its tag, a pod would start it without asking what that means by now.
    let tags = world.tags_on("node-b")?;
    assert!(!tags.iter().any(|tag| tag.ends_with("web:2")), "{tags:?}");

    let resumed = json!({"spec": {"paused": false}});
    world.api.patch("Deployment", "web", resumed).await?;
    let has_no_order = |peer: &Value| peer["spec"]["pulls"][&name].is_null();
    world.api.until("ImagePeer", "node-b", has_no_order).await?;
    Ok(())
}

#[tokio::test]
async fn a_private_image_goes_only_to_the_nodes_of_a_workload_that_can_pull_it() -> Result<()> {
    let world = World::with_auto_pull_ahead().await?;
    let old = world.upstream.push("web:1", &Image::new("old")).await?;
    world.run_paused("stranger", "node-a", &old).await?;
    world.run_paused("owner", "node-b", &old).await?;
    let content = Image::new("private");
    let private = world.publish("private:1", &content).await?;
    let name = pinned(&private, &content);
    world.front.require(Auth::token(PASSWORD));
    world.set_password("login", PASSWORD).await?;

    let spec = pod_spec(&[&private]);
    world.set_template("stranger", spec.clone()).await?;
    let with_login = with(spec, "/imagePullSecrets", json!([{"name": "login"}]));
    world.set_template("owner", with_login).await?;
    world.until_result("node-b", &name, None).await?;
    consistently(2, "the stranger's node has no order", async || {
        Ok(!world.has_order("node-a", &name).await?)
    })
    .await
}

#[tokio::test]
async fn a_new_node_gets_the_images_of_the_daemon_sets_that_will_land_there() -> Result<()> {
    let mut world = World::with_auto_pull_ahead().await?;
    let mut names = Vec::new();
    let tolerant = json!([{"key": "pool", "value": "gpu"}]);
    for (name, pool, tolerations) in [
        ("driver", "gpu", &tolerant),
        ("intolerant", "gpu", &json!([])),
        ("other", "web", &tolerant),
    ] {
        let content = Image::new(name);
        let image = world.upstream.push(&format!("{name}:1"), &content).await?;
        let spec = with(pod_spec(&[&image]), "/nodeSelector/pool", pool);
        let spec = with(spec, "/tolerations", tolerations.clone());
        world.api.create(workload("DaemonSet", name, spec)).await?;
        world.api.until_cached(&image).await?;
        names.push(pinned(&image, &content));
    }

    // Its network is not set up yet, so it has no pod of them.
    world.nodes.add("node-c", host_arch()).await?;
    let taints = json!([
        {"key": "pool", "value": "gpu", "effect": "NoSchedule"},
        {"key": "node.cilium.io/agent-not-ready", "effect": "NoSchedule"},
    ]);
    let patch = json!({"metadata": {"labels": {"pool": "gpu"}}, "spec": {"taints": taints}});
    world.api.patch("Node", "node-c", patch).await?;
    let proxy = world.cache.add_peer(&world.local, "node-c").await?;
    proxy.command.env(FREE_PERCENT, "0");
    proxy.start().await?;

    world.until_result("node-c", &names[0], None).await?;
    for name in &names[1..] {
        assert!(!world.has_order("node-c", name).await?, "{name}");
    }
    Ok(())
}
