//! Images are pulled onto chosen nodes before any pod needs them.

use anyhow::Result;
use kuik_tests::{
    api::{condition, text},
    consistently, eventually,
    front::Auth,
    image::{Image, host_arch, layer},
    objects::{object, pod, pod_spec, secret, with},
};
use serde_json::{Value, json};

use super::{PASSWORD, World};
use crate::assert_mentions;

const REQUESTS: &str = "kube_image_keeper_proxy_http_requests_total";

impl World {
    async fn add_to_pool(&self, node: &str) -> Result<()> {
        let labels = json!({"metadata": {"labels": {"pool": "gpu"}}});
        self.api.patch("Node", node, labels).await.map(drop)
    }

    async fn until_pulled_ahead(&self, image: &str, message: &str) -> Result<Value> {
        let says =
            |object: &Value| text(&condition(object, "PulledAhead")["message"]).contains(message);
        self.api.until_image(image, says).await
    }
}

#[tokio::test]
async fn warmed_nodes_start_a_pod_with_no_pull_and_the_eraser_keeps_the_image() -> Result<()> {
    let mut world = World::with_peers(&["node-c"], &[]).await?;
    let content = Image::new("model");
    let image = world.publish("model:1", &content).await?;
    world.add_to_pool("node-a").await?;
    world.add_to_pool("node-b").await?;

    // The first node fails once and then hangs, and only one may pull at a time.
    let released = world.nodes.get("node-a")?.fail_once_and_slow_down();
    let warm = [
        "cache",
        "warm",
        &image,
        "--nodes=pool=gpu",
        "--max-concurrent-nodes=1",
        "--wait",
    ];
    let failed = world.api.kuik(&warm).await?;
    assert_eq!(failed.code, 1);
    assert_mentions(failed.stdout, &["node-a", "connection reset"]);
    world.until_pulled_ahead(&image, "1 of 2 nodes").await?;
    released.cancel();
    let warmed = world.until_pulled_ahead(&image, "2 of 2 nodes").await?;
    assert_eq!(condition(&warmed, "PulledAhead")["status"], "True");
    assert!(warmed["spec"]["expiresAt"].is_null());
    assert_mentions(world.api.kuik(&warm).await?.success()?, &["warmed"]);
    assert!(world.tags_on("node-c")?.is_empty());

    // A pod needs no pull under either of its names.
    let before = world.proxy_of("node-b").metric(REQUESTS, "").await?;
    world.nodes.get("node-b")?.block("");
    let opted_out = json!({"kube-image-keeper.enix.io/image-caching-policy": "ignore"});
    let unrouted = with(
        pod("unrouted", "node-b", &[&image]),
        "/metadata/labels",
        opted_out,
    );
    for pod in [pod("routed", "node-b", &[&image]), unrouted] {
        assert_eq!(world.digest_run_by(pod).await?, content.digest.as_str());
    }
    assert_eq!(world.proxy_of("node-b").metric(REQUESTS, "").await?, before);

    let _eraser = world.install(&["node-eraser"], 0).await?;
    let erase = async |world: &World, name: &str| {
        let list = object("eraser.sh/v1", "ImageList", name, json!({"images": ["*"]}));
        world.api.create(list).await?;
        world.api.reason("ImageList", name, "Completed").await?;
        anyhow::Ok(world.api.get("ImageList", name).await?["status"]["report"].take())
    };
    assert_eq!(
        erase(&world, "first").await?["imagesKept"]["PulledAhead"],
        1
    );
    assert!(world.tags_on("node-a")?.contains(&image));

    world.nodes.add("node-d", host_arch()).await?;
    world.add_to_pool("node-d").await?;
    world
        .until_pulled_ahead(&image, "no proxy with peers is ready on node-d")
        .await?;
    world
        .cache
        .add_peer(&world.local, "node-d")
        .await?
        .start()
        .await?;
    world.until_pulled_ahead(&image, "3 of 3 nodes").await?;

    world
        .api
        .kuik(&["cache", "release", &image])
        .await?
        .success()?;
    let has_no_order = |peer: &Value| peer["spec"]["pulls"][&image].is_null();
    world.api.until("ImagePeer", "node-a", has_no_order).await?;
    let pods_node = world.nodes.get("node-d")?;
    *pods_node.agent_env.lock() = world.nodes.get("node-a")?.agent_env.lock().clone();
    erase(&world, "second").await?;
    assert!(world.tags_on("node-a")?.is_empty());
    Ok(())
}

#[tokio::test]
async fn a_policy_and_a_pre_flight_wait_until_the_nodes_have_the_image() -> Result<()> {
    const SET: &str = "RemoteRootSyncSet";
    let world = World::with_peers(&[], &[]).await?;
    let api = &world.api;
    let mut controllers = Vec::new();
    for name in ["tag-policy", "remote-sync"] {
        let mut controller = world.local.prepare(name).await?;
        let insecure = format!("--insecure-registries={}", world.front.host);
        controller.command.args([world.insecure_flag(), insecure]);
        controller.start().await?;
        controllers.push(controller);
    }
    world.add_to_pool("node-b").await?;
    let released = world.nodes.get("node-b")?.fail_once_and_slow_down();
    let request = json!({"nodeSelector": "pool=gpu"});

    // The policy's image is private, and no pod entitles the node to it.
    let private = world.publish("app:1.0.0", &Image::new("app")).await?;
    world.front.require(Auth::token(PASSWORD));
    world.set_password("login", PASSWORD).await?;
    let flux = |kind, spec| object("image.toolkit.fluxcd.io/v1", kind, "app", spec);
    let repository = format!("{}/app", world.front.host);
    let spec = json!({"image": repository, "interval": "1h", "secretRef": {"name": "login"}});
    api.create(flux("ImageRepository", spec)).await?;
    let spec = json!({
        "imageRepositoryRef": {"name": "app"},
        "policy": {"semver": {"range": "1.x"}},
        "pullAhead": request,
    });
    api.create(flux("ImagePolicy", spec)).await?;
    assert_mentions(
        api.reason("ImagePolicy", "app", "InvalidPolicy").await?,
        &["spec.cache"],
    );
    api.patch(
        "ImagePolicy",
        "app",
        json!({"spec": {"cache": "BeforeAnnouncing"}}),
    )
    .await?;

    let public = world.upstream.push("web:1", &Image::new("web")).await?;
    let template = json!({
        "apiVersion": "v1",
        "kind": "PodTemplate",
        "metadata": {"name": "web"},
        "template": {"spec": pod_spec(&[&public])},
    });
    let package = Image::with_layers(vec![layer(&[(
        "web.yaml",
        template.to_string().as_bytes(),
    )])]);
    let package = world.upstream.push("package:v1", &package).await?;
    let kubeconfig = world
        .plane
        .kubeconfig(&world.plane.token, "default")
        .to_string();
    api.create(secret("target", json!({"value": kubeconfig})))
        .await?;
    let spec = json!({
        "clusterRefs": [{"kind": "Secret", "name": "target"}],
        "template": {"oci": {"repository": package}},
        "pullAhead": request,
        "interval": "1s",
    });
    api.create(object("config.porch.kpt.dev/v1alpha1", SET, "web", spec))
        .await?;

    let outcomes = async || {
        let announced = !api.get("ImagePolicy", "app").await?["status"]["latestRef"].is_null();
        anyhow::Ok([announced, !api.list("PodTemplate").await?.is_empty()])
    };
    for image in [&private, &public] {
        world.api.until_cached(image).await?;
    }
    consistently(3, "both wait", async || {
        Ok(outcomes().await? == [false, false])
    })
    .await?;
    released.cancel();
    eventually("both to go on", async || {
        Ok(outcomes().await? == [true, true])
    })
    .await?;
    let tags = world.tags_on("node-b")?;
    assert!(
        tags.contains(&world.cache.proxied(&private)) && tags.contains(&public),
        "{tags:?}"
    );
    // Under its own name, any pod of the node would start it without a pull.
    assert!(!tags.contains(&private), "{tags:?}");
    assert_eq!(
        world
            .status_on("node-a", &private, "manifests/1.0.0")
            .await?,
        403
    );
    Ok(())
}
