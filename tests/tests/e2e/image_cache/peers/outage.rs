//! Nodes serve each other while the cache and the registry are both dead.

use anyhow::Result;
use kuik_core::Digest;
use kuik_tests::{
    api::text,
    cache::object_name,
    eventually,
    front::Auth,
    image::Image,
    objects::{pod, with_secret},
    peers::until_offered,
    sandbox::{self, Signal},
};
use serde_json::{Value, json};

use super::{BYTES, FAULTS, PASSWORD, World, large_image};
use crate::assert_mentions;

#[tokio::test]
async fn a_pod_starts_from_another_nodes_copy_and_the_plugin_says_so() -> Result<()> {
    let mut world = World::with_peers(&[], &[]).await?;
    let _router = world.cache.add_router(&world.local).await?;
    let content = Image::multi_platform("web");
    let image = world.publish("web:1", &content).await?;
    let lonely = world.publish("lonely:1", &Image::new("lonely")).await?;
    world
        .run_and_offer(pod("first", "node-a", &[&image]))
        .await?;
    world.use_image("lonely", &lonely, "Ready").await?;
    // The node's own word for the tag must count for nothing.
    let node = world.nodes.get("node-a")?;
    node.runtime.load(&image, &Image::new("planted"))?;
    let planted = format!("{image}@{}", Image::new("planted").digest);
    until_offered(&world.api, "node-a", &planted, true).await?;

    world.upstream.stop();
    world.cache.controller.stop().await?;
    let audit = world
        .api
        .kuik(&["audit", "--no-probe", "-o", "json"])
        .await?;
    let audit: Value = serde_json::from_str(&audit.stdout)?;
    assert_eq!(audit["summary"], json!({"on-nodes": 1, "at-risk": 1}));

    let second = pod("second", "node-b", &[&image]);
    assert_eq!(world.digest_run_by(second).await?, content.digest.as_str());
    let proxy = world.proxy_of("node-b");
    assert!(proxy.metric(BYTES, "\"peers\"").await? > 4096.0);
    assert_eq!(proxy.metric(BYTES, "\"cache\"").await?, 0.0);
    until_offered(&world.api, "node-b", &image, true).await?;
    let status = world.api.kuik(&["status"]).await?.stdout;
    assert_mentions(&status, &["2 of 2 nodes offer", "KiB) and upstream (0 B)"]);

    // Upstream knows better than the cache's last word.
    let moved = Image::new("moved");
    world.upstream.resume().await?;
    world.upstream.push("web:1", &moved).await?;
    assert_eq!(world.pull(&image).await?, moved.digest.as_str());
    Ok(())
}

#[tokio::test]
async fn a_peer_that_hangs_breaks_off_or_lies_costs_no_wrong_byte() -> Result<()> {
    let mut world = World::with_peers(&["node-c"], &[]).await?;
    let content = large_image("large");
    let layer = &content.layers[0];
    let image = world.publish("large:1", &content).await?;
    world.run_and_offer(pod("bad", "node-a", &[&image])).await?;
    world
        .run_and_offer(pod("good", "node-b", &[&image]))
        .await?;
    // The bad node is asked first, since it shares the zone.
    world.put_in_zone("node-a", "near").await?;
    world.put_in_zone("node-c", "near").await?;
    world.upstream.stop();
    world.cache.controller.stop().await?;

    let path = format!("blobs/{}", Digest::of(layer));
    let url = world.cache.url_on(&world.local, "node-c", &image, &path)?;
    let file = world
        .nodes
        .get("node-a")?
        .runtime
        .content_file(&Digest::of(layer));
    let mut flipped = layer.to_vec();
    flipped[10] ^= 1;
    for (fault, stored, counted) in [
        ("hangs", &layer[..], "slow"),
        ("breaks off", &layer[..5 << 20], "slow"),
        ("breaks off after a lie", &flipped[..5 << 20], "slow"),
        ("lies", &flipped[..], "wrong"),
    ] {
        // A new process has not met the bad node.
        world.proxy_of("node-c").start().await?;
        std::fs::write(&file, stored)?;
        if fault == "hangs" {
            world.proxy_of("node-a").process()?.signal(Signal::STOP)?;
        }
        let reply = sandbox::http().get(&url).send().await?;
        assert!(reply.error_for_status()?.bytes().await? == layer, "{fault}");
        world.proxy_of("node-a").process()?.signal(Signal::CONT)?;
        let proxy = world.proxy_of("node-c");
        assert!(proxy.metric(FAULTS, counted).await? >= 1.0, "{fault}");
        if fault == "breaks off" {
            let received = proxy.metric(BYTES, "\"peers\"").await?;
            assert_eq!(
                received,
                layer.len() as f64,
                "it is resumed, not begun anew"
            );
        }
    }

    // With only the liar left, the runtime gets an error and none of its bytes.
    world.proxy_of("node-b").stop().await?;
    world.proxy_of("node-c").start().await?;
    assert_eq!(sandbox::http().get(&url).send().await?.status(), 502);
    Ok(())
}

#[tokio::test]
async fn a_private_image_goes_only_to_a_node_that_proves_itself_and_has_an_entitled_pod()
-> Result<()> {
    let mut world = World::with_peers(&["node-c"], &[]).await?;
    let _router = world.cache.add_router(&world.local).await?;
    let content = Image::new("private");
    let image = world.publish("team/app:1", &content).await?;
    world.front.require(Auth::token(PASSWORD));
    world.set_password("right", PASSWORD).await?;
    world.set_password("wrong", "guess").await?;
    let entitled = |name, node| with_secret(pod(name, node, &[&image]), "right");
    world.run_and_offer(entitled("owner", "node-a")).await?;
    let is_checked = |object: &Value| object["status"]["access"]["accepted"].is_array();
    world.api.until_image(&image, is_checked).await?;
    world.upstream.stop();
    world.cache.controller.stop().await?;

    let intruder = with_secret(pod("intruder", "node-c", &[&image]), "wrong");
    world.expect_refusal(intruder, &content.digest).await?;
    let running = world.digest_run_by(entitled("second", "node-b")).await?;
    assert_eq!(running, content.digest.as_str());

    // Nobody else gets it by claiming to be node-b, with any certificate or none.
    let peer = world.api.get("ImagePeer", "node-a").await?;
    let address = text(&peer["status"]["address"]);
    let forged = rcgen::generate_simple_self_signed(["kuik-peer".into(), "127.0.0.1".into()])?;
    let forged = forged.cert.pem() + &forged.signing_key.serialize_pem();
    let client = || {
        reqwest::Client::builder()
            .no_proxy()
            .tls_danger_accept_invalid_certs(true)
    };
    let forger = client().identity(reqwest::Identity::from_pem(forged.as_bytes())?);
    let layer = format!("blobs/{}", Digest::of(&content.layers[0]));
    let manifest = format!("manifests/{}", content.digest);
    for (scheme, client) in [("http", client()), ("https", client()), ("https", forger)] {
        let client = client.build()?;
        for path in [&layer, &manifest, "manifests/1"] {
            let url = format!(
                "{scheme}://{address}/v2/team/app/{path}?ns={}",
                world.front.host
            );
            let reply = client.get(url).bearer_auth("node-b").send().await?;
            assert_eq!(reply.status(), 403, "{scheme} {path}");
        }
    }

    // Without its CachedImage nobody can tell who may have it.
    let name = object_name(&image);
    let release = json!({"metadata": {"finalizers": null}});
    world.api.patch("CachedImage", &name, release).await?;
    world.api.delete("CachedImage", &name).await?;
    eventually("a refusal of the entitled node too", async || {
        Ok(world.status_on("node-b", &image, &manifest).await? != 200)
    })
    .await
    .map(drop)
}
