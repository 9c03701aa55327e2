//! The cache fills from a node what upstream cannot supply.

use anyhow::Result;
use kuik_core::{Digest, ImageRef};
use kuik_tests::{
    api::{condition, text},
    cache::object_name,
    consistently, eventually,
    front::{Auth, Fault},
    image::Image,
    objects::{pod, pod_spec, pull_secret, with, with_secret, workload},
    peers::until_offered,
    sandbox,
};
use serde_json::{Value, json};

use super::{PASSWORD, World, pod_in};
use crate::assert_mentions;

impl World {
    async fn until_served_to(&self, image: &str, namespaces: &[&str]) -> Result<Value> {
        let is_served = |object: &Value| {
            object["status"]["phase"] == "Ready"
                && object["status"]["access"]["namespaces"] == json!(namespaces)
        };
        self.api.until_image(image, is_served).await
    }
}

#[tokio::test]
async fn an_image_that_only_one_node_can_pull_starts_on_another_for_the_same_namespace()
-> Result<()> {
    let world = World::with_peers(&["node-c"], &[]).await?;
    let api = &world.api;
    let content = Image::multi_platform("login");
    let image = world.publish("team/app:1", &content).await?;
    world.front.require(Auth::token(PASSWORD));
    let login = json!({"auths": {&world.front.host: {"username": "user", "password": PASSWORD}}});
    world.nodes.get("node-a")?.log_in(&login);
    world
        .digest_run_by(pod("first", "node-a", &[&image]))
        .await?;

    let filled = world.until_served_to(&image, &["default"]).await?;
    let status = &filled["status"];
    assert_eq!(status["filledFromNode"], "node-a");
    assert_eq!(status["digest"], content.digest.hex());
    assert_eq!([&status["private"], &status["unconfirmed"]], [true, true]);
    assert_mentions(
        &condition(&filled, "Ready")["message"],
        &["node-a", "default"],
    );

    // To name the image, or to be edited so that it seems to run it, earns a namespace nothing.
    api.namespace("other").await?;
    let harmless = world
        .upstream
        .push("harmless:1", &Image::new("harmless"))
        .await?;
    world
        .digest_run_by(pod_in("other", "edited", "node-c", &harmless))
        .await?;
    let edit = format!("c0={image}");
    api.kubectl(&["--namespace=other", "set", "image", "pod/edited", &edit])
        .await?;
    let intruder = pod_in("other", "intruder", "node-c", &image);
    world.expect_refusal(intruder, &content.digest).await?;

    // A pod keeps its own name until that has failed, since its node may know better.
    let second = pod("second", "node-b", &[&image]);
    let admitted = api.dry_run(&second).await?;
    assert_eq!(admitted["spec"]["containers"][0]["image"], image);
    assert_eq!(world.digest_run_by(second).await?, content.digest.as_str());
    api.event("second", "MovedToCache").await?;
    world.until_served_to(&image, &["default"]).await?;

    // Once the cache has a login, upstream's copy replaces the node's.
    let moved = Image::new("moved");
    world.upstream.push("team/app:1", &moved).await?;
    api.create(pull_secret("login", &world.front.host, PASSWORD))
        .await?;
    api.create(with_secret(pod("third", "elsewhere", &[&image]), "login"))
        .await?;
    let is_replaced = |object: &Value| object["status"]["digest"] == moved.digest.hex();
    let replaced = api.until_image(&image, is_replaced).await?;
    let status = &replaced["status"];
    assert!(status["filledFromNode"].is_null() && status["unconfirmed"].is_null());
    assert!(status["access"]["namespaces"].is_null());
    Ok(())
}

#[tokio::test]
async fn after_the_volume_is_wiped_in_an_outage_every_image_on_a_node_is_ready_again() -> Result<()>
{
    const COUNT: usize = 50;
    let mut world = World::with_peers(&["node-c"], &["--store-limit=45Gi"]).await?;
    let node = world.nodes.get("node-a")?;
    let mut images = Vec::new();
    for number in 0..COUNT {
        let content = Image::new(&number.to_string());
        let image = world
            .upstream
            .push(&format!("app-{number}:1"), &content)
            .await?;
        node.runtime.load(&image, &content)?;
        images.push((image, content));
    }
    let names: Vec<&str> = images.iter().map(|(image, _)| image.as_str()).collect();
    let idle = workload("Deployment", "idle", pod_spec(&names));
    world.api.create(with(idle, "/spec/replicas", 0)).await?;

    let content = Image::new("private");
    let private = world.publish("team/app:1", &content).await?;
    world.front.require(Auth::token(PASSWORD));
    world.set_password("right", PASSWORD).await?;
    let entitled = |name, node| with_secret(pod(name, node, &[&private]), "right");
    world.run_and_offer(entitled("owner", "node-a")).await?;
    let count_ready = async |world: &World, from: Value| {
        let objects = world.api.list("CachedImage").await?;
        let statuses = objects.iter().map(|object| &object["status"]);
        let ready = statuses
            .filter(|status| status["phase"] == "Ready" && status["filledFromNode"] == from);
        anyhow::Ok(ready.count())
    };
    eventually("all to be cached", async || {
        Ok(count_ready(&world, Value::Null).await? == COUNT + 1)
    })
    .await?;

    // This node has other content under the first tag, and is the only one that holds the second.
    let impostor = world.nodes.get("node-c")?;
    impostor.runtime.load(names[0], &Image::new("planted"))?;
    let unheld = world
        .upstream
        .push("unheld:1", &Image::new("unheld"))
        .await?;
    world.use_image("unheld", &unheld, "Ready").await?;
    impostor.runtime.load(&unheld, &Image::new("planted"))?;
    until_offered(&world.api, "node-c", &unheld, true).await?;

    world.upstream.stop();
    world.cache.controller.stop().await?;
    std::fs::remove_dir_all(&world.cache.store)?;
    world.cache.controller.start().await?;
    let all_back = async || Ok(count_ready(&world, json!("node-a")).await? == COUNT + 1);
    eventually("all to be filled from the node", all_back).await?;
    let lost = world
        .api
        .phase("CachedImage", &object_name(&unheld), "ErrImagePull")
        .await?;
    assert_eq!(
        lost["status"]["lastServed"]["digest"],
        Image::new("unheld").digest.hex()
    );

    // What was public stays public, and what was private stays with its namespace.
    world.api.namespace("other").await?;
    let running = world
        .digest_run_by(pod_in("other", "public", "node-b", names[0]))
        .await?;
    assert_eq!(running, images[0].1.digest.as_str());
    let intruder = pod_in("other", "intruder", "node-b", &private);
    world.expect_refusal(intruder, &content.digest).await?;
    let running = world.digest_run_by(entitled("second", "node-b")).await?;
    assert_eq!(running, content.digest.as_str());
    Ok(())
}

#[tokio::test]
async fn as_a_mirror_the_cache_gives_a_loaded_image_only_after_the_nodes_own_pull_has_failed()
-> Result<()> {
    let mut world = World::prepare().await?;
    world.cache.add_peers(&world.local).await?;
    world.cache.controller.command.arg("--rewrite-images=false");
    world.launch().await?;
    let content = Image::new("loaded");
    let image = format!("{}/loaded:1", world.front.host);
    world.front.when(|_| Fault::status(404));
    world.nodes.get("node-a")?.runtime.load(&image, &content)?;
    world
        .digest_run_by(pod("first", "node-a", &[&image]))
        .await?;
    let filled = world.until_served_to(&image, &["default"]).await?;
    assert_eq!(filled["status"]["upstreamState"], "Lost");

    let node = world.nodes.get("node-b")?;
    let parsed: ImageRef = image.parse()?;
    let url = format!(
        "http://127.0.0.1:{}/v2/loaded/manifests/1?ns={}",
        node.proxy_port().unwrap_or_default(),
        parsed.repo().registry()
    );
    let status = async || anyhow::Ok(sandbox::http().get(&url).send().await?.status());
    node.pause();
    world.api.create(pod("second", "node-b", &[&image])).await?;
    eventually("a 404", async || Ok(status().await? == 404)).await?;
    consistently(1, "upstream first", async || Ok(status().await? == 404)).await?;
    node.resume();
    eventually("the node's copy", async || Ok(status().await? == 200)).await?;

    // The same holds with the cache dead.
    world.cache.controller.stop().await?;
    eventually("the other node's copy", async || {
        let reply = sandbox::http().get(&url).send().await?;
        Ok(reply.bytes().await? == content.manifest)
    })
    .await?;
    world.api.delete("Pod", "second").await?;
    world.api.gone("Pod", "second").await?;
    world.nodes.get("node-b")?.pause();
    let third = world.api.create(pod("third", "node-b", &[&image])).await?;
    assert_eq!(text(&third["spec"]["containers"][0]["image"]), image);
    eventually("a 404 again", async || Ok(status().await? == 404))
        .await
        .map(drop)
}

#[tokio::test]
async fn nothing_else_in_its_repository_gives_access_to_a_nodes_copy() -> Result<()> {
    let world = World::with_peers(&[], &[]).await?;
    let api = &world.api;
    let secret = Image::new("secret");
    let loaded = format!("{}/app:1", world.front.host);
    world.nodes.get("node-a")?.runtime.load(&loaded, &secret)?;
    world
        .digest_run_by(pod("owner", "node-a", &[&loaded]))
        .await?;
    world.until_served_to(&loaded, &["default"]).await?;

    // An order for a public tag is no order for the rest.
    let open = Image::new("open");
    let public = world.publish("app:public", &open).await?;
    api.kuik(&["cache", "warm", "--wait", &public])
        .await?
        .success()?;
    assert_eq!(
        world.status_on("node-b", &loaded, "manifests/1").await?,
        403
    );

    // Whoever can push there names the layer, which the registry then lacks.
    let layer = Digest::of(&secret.layers[0]);
    let thief = Image::with_layers(secret.layers.clone()).built_at("2026-01-01T00:00:00Z");
    let stolen = world.publish("app:stolen", &thief).await?;
    world
        .front
        .when_asked_for(layer.hex(), || Fault::status(404));
    world.use_image("thief", &stolen, "ErrImagePull").await?;

    // The status of the public tag must not pass for that of another, which no node holds.
    let other = format!("{}/app:other", world.front.host);
    let name = object_name(&public);
    api.patch(
        "CachedImage",
        &name,
        json!({"spec": {"sourceImage": other}}),
    )
    .await?;
    let edited = api.phase("CachedImage", &name, "ErrImagePull").await?;
    assert!(edited["status"]["lastServed"].is_null(), "{edited}");
    Ok(())
}
