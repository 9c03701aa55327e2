//! What clients get through the proxy.

use std::time::Duration;

use anyhow::Result;
use bytes::Bytes;
use http::Method;
use kuik_core::Digest;
use kuik_tests::{
    cache::object_name,
    eventually,
    front::{Auth, Fault},
    image::{Image, host_arch, noise},
    objects::pod,
    sandbox::{self, Signal},
    story,
};
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::World;
use crate::assert_mentions;

#[tokio::test]
async fn pods_start_during_an_outage() -> Result<()> {
    let mut world = World::prepare_as_shipped().await?;
    world.launch().await?;
    story::survive_an_outage(&world.local, &story::Plain).await
}

#[tokio::test]
async fn crane_skopeo_and_oras_pull_every_platform_with_upstream_dead() -> Result<()> {
    let world = World::start(&[]).await?;
    let content = Image::multi_platform("app");
    let image = world.publish("team/app:1", &content).await?;
    world.use_image("web", &image, "Ready").await?;
    let (own, other) = if host_arch() == "amd64" {
        (0, 1)
    } else {
        (1, 0)
    };
    let is_stored = |child: usize| world.cache.stores(&content.children[child].layers[0]);
    assert!(
        is_stored(own) && !is_stored(other),
        "only the platform of the nodes is fetched"
    );

    world.nodes.add("node-c", ["amd64", "arm64"][other]).await?;
    eventually("the new platform", async || Ok(is_stored(other))).await?;
    world.force_update(&object_name(&image)).await?;
    world.upstream.stop();

    let policy = world.sandbox.write(
        "policy.json",
        r#"{"default": [{"type": "insecureAcceptAnything"}]}"#,
    )?;
    let by_tag = world.cache.proxied(&image);
    for name in [
        by_tag.clone(),
        by_tag.replace("app:1", &format!("app@{}", content.digest)),
    ] {
        let [crane, skopeo, oras] =
            ["crane", "skopeo", "oras"].map(|tool| world.sandbox.path(tool).display().to_string());
        world
            .sandbox
            .run("crane", &["pull", "--format=oci", &name, &crane])
            .await?;
        let from = format!("docker://{name}");
        let to = format!("oci:{skopeo}");
        world
            .sandbox
            .run(
                "skopeo",
                &[
                    "--policy",
                    &policy,
                    "copy",
                    "--all",
                    "--preserve-digests",
                    "--src-tls-verify=false",
                    &from,
                    &to,
                ],
            )
            .await?;
        world
            .sandbox
            .run(
                "oras",
                &[
                    "cp",
                    "--from-plain-http",
                    "--to-oci-layout",
                    &name,
                    &format!("{oras}:pulled"),
                ],
            )
            .await?;
        for layout in [crane, skopeo, oras] {
            assert_mentions(
                std::fs::read_to_string(format!("{layout}/index.json"))?,
                &[content.digest.as_str()],
            );
            for blob in content.blobs() {
                assert_eq!(
                    std::fs::read(format!("{layout}/blobs/sha256/{}", Digest::of(&blob).hex()))?,
                    blob
                );
            }
        }
    }
    Ok(())
}

#[tokio::test]
async fn twenty_cold_pulls_cost_one_download_of_each_blob_and_stream_meanwhile() -> Result<()> {
    let world = World::start(&[]).await?;
    let content = Image::with_layers(["a", "b", "c"].map(|seed| noise(seed, 2 << 20)).into());
    let image = world.publish("app:1", &content).await?;
    let held = Digest::of(&content.layers[0]);
    let released = world.front.hold(&format!("blobs/{held}"));
    world.api.create(pod("web", "elsewhere", &[&image])).await?;

    let observer = async {
        world.get(&image, "manifests/1").await?.error_for_status()?;
        let mut vanishing = world.get(&image, &format!("blobs/{held}")).await?;
        assert!(
            vanishing.chunk().await?.is_some(),
            "bytes arrive while upstream is still sending"
        );
        world
            .api
            .phase("CachedImage", &object_name(&image), "Pulling")
            .await?;
        tokio::time::sleep(Duration::from_secs(2)).await;
        released.cancel();
        anyhow::Ok(())
    };
    let (digests, ()) = tokio::try_join!(
        futures::future::try_join_all((0..20).map(|_| world.pull(&image))),
        observer
    )?;
    assert_eq!(digests, vec![content.digest.to_string(); 20]);
    for blob in content.blobs() {
        assert_eq!(world.front.seen(Digest::of(blob).as_str()).len(), 1);
    }
    Ok(())
}

#[tokio::test]
async fn the_pull_api_speaks_the_protocol_and_serves_nothing_unnamed() -> Result<()> {
    let world = World::start(&[]).await?;
    let content = Image::new("app");
    let image = world.publish("manifests/blobs/tags:1", &content).await?;
    let unnamed = world.publish("unnamed:1", &content).await?;
    world
        .publish("manifests/blobs/tags:2", &Image::new("unnamed"))
        .await?;
    world.use_image("web", &image, "Ready").await?;
    let http = sandbox::http();
    let layer = &content.layers[0];
    let blob = format!("blobs/{}", Digest::of(layer));

    let head = http
        .head(world.cache.url(&image, "manifests/1"))
        .send()
        .await?;
    let expected = [
        content.digest.as_str(),
        content.media_type,
        &content.manifest.len().to_string(),
    ]
    .map(str::to_owned);
    assert_eq!(
        ["docker-content-digest", "content-type", "content-length"].map(|name| head.headers()
            [name]
            .to_str()
            .unwrap()
            .to_owned()),
        expected
    );
    let ranged = |range| {
        http.get(world.cache.url(&image, &blob))
            .header("range", range)
            .send()
    };
    let part = ranged("bytes=10-19").await?;
    assert_eq!(
        (
            part.status().as_u16(),
            part.headers()["content-range"].to_str()?
        ),
        (206, &*format!("bytes 10-19/{}", layer.len()))
    );
    assert_eq!(part.bytes().await?, layer[10..20]);
    assert_eq!(ranged("bytes=999999-").await?.status(), 416);
    assert_eq!(
        http.request(Method::PUT, world.cache.url(&image, "manifests/1"))
            .send()
            .await?
            .status(),
        405
    );

    let port = world.cache.port;
    for host in ["127.0.0.1", "[::1]"] {
        let mirrored = format!(
            "http://{host}:{port}/v2/manifests/blobs/tags/manifests/1?ns={}",
            world.front.host
        );
        assert_eq!(
            http.get(mirrored).send().await?.bytes().await?,
            content.manifest
        );
    }
    assert!(
        tokio::net::TcpStream::connect(("127.0.0.2", port))
            .await
            .is_err(),
        "it listens on no other address"
    );

    for (name, rest, code) in [
        (&unnamed, "manifests/1", "MANIFEST_UNKNOWN"),
        (&image, "manifests/2", "MANIFEST_UNKNOWN"),
        (&unnamed, &blob, "BLOB_UNKNOWN"),
    ] {
        let reply = world.get(name, rest).await?;
        assert_eq!(
            (
                reply.status().as_u16(),
                reply.json::<Value>().await?["errors"][0]["code"].clone()
            ),
            (404, code.into())
        );
    }
    assert!(world.front.seen("unnamed").is_empty() && world.front.seen("manifests/2").is_empty());

    // HTTP clients tidy such paths away, so these are written by hand.
    for path in [
        "/v2/a/blobs/../../../kuik-store.json",
        "/v2/a/blobs/sha256:..%2F..%2Fkuik-store.json",
        "/../kuik-store.json",
    ] {
        for host in [world.cache.pull_host.clone(), format!("127.0.0.1:{port}")] {
            let mut socket = tokio::net::TcpStream::connect(host).await?;
            let mut reply = String::new();
            socket
                .write_all(
                    format!("GET {path} HTTP/1.1\r\nHost: x\r\nConnection: close\r\n\r\n")
                        .as_bytes(),
                )
                .await?;
            socket.read_to_string(&mut reply).await?;
            assert!(
                reply.starts_with("HTTP/1.1 40") && !reply.contains("\"format\""),
                "{reply}"
            );
        }
    }
    Ok(())
}

#[tokio::test]
async fn the_proxy_falls_back_to_upstream_while_the_cache_hangs_or_is_dead() -> Result<()> {
    let mut world = World::start(&[]).await?;
    let content = Image::multi_platform("app");
    let retained = world.publish("app:1", &content).await?;
    let later = world.publish("later:1", &content).await?;
    let unnamed = world.publish("unnamed:1", &content).await?;
    world.front.require(Auth::Token {
        secret: None,
        field: "token",
        expires_in: None,
    });
    world.retain("kept", &retained).await?;
    world.api.phase("CachedImage", "kept", "Ready").await?;

    world.cache.controller.process()?.signal(Signal::STOP)?;
    assert_eq!(
        world.get(&retained, "manifests/1").await?.bytes().await?,
        content.manifest
    );
    world.cache.controller.kill();
    assert_eq!(world.pull(&retained).await?, content.digest.as_str());
    world
        .api
        .create(pod(
            "rewritten-before",
            "node-b",
            &[&world.cache.proxied(&later)],
        ))
        .await?;
    world
        .api
        .phase("Pod", "rewritten-before", "Running")
        .await?;

    assert_mentions(
        world.get(&unnamed, "manifests/1").await?.text().await?,
        &["cache is unreachable", "only images that"],
    );
    assert!(world.front.seen("unnamed").is_empty());
    let admitted = world
        .api
        .create(pod("webhook-down", "node-a", &[&unnamed]))
        .await?;
    assert_eq!(admitted["spec"]["containers"][0]["image"], unnamed);
    world.api.phase("Pod", "webhook-down", "Running").await?;

    world.cache.controller.start().await?;
    world.api.until_cached(&unnamed).await?;
    let edited = world
        .api
        .patch(
            "Pod",
            "webhook-down",
            json!({"metadata": {"labels": {"edited": "yes"}}}),
        )
        .await?;
    assert_eq!(
        edited["spec"]["containers"][0]["image"], unnamed,
        "a pod older than the cache is cached, and never rewritten"
    );
    Ok(())
}

#[tokio::test]
async fn unusual_images_are_cached_byte_for_byte() -> Result<()> {
    let world = World::start(&["--arch=amd64,arm64"]).await?;
    let twice = noise("twice", 1000);
    let odd_layers = Image::with_layers(vec![
        twice.clone(),
        Bytes::new(),
        twice,
        noise("zstd", 1000),
    ])
    .edited(|manifest| {
        manifest["layers"][3]["mediaType"] = "application/vnd.oci.image.layer.v1.tar+zstd".into();
        manifest.as_object_mut().unwrap().remove("mediaType");
    });
    let mut docker = Image::new("docker");
    docker.media_type = "application/vnd.docker.distribution.manifest.v2+json";
    let docker_type = docker.media_type;
    let mut docker = Image::index(vec![
        docker.edited(|manifest| manifest["mediaType"] = docker_type.into()),
    ]);
    docker.media_type = "application/vnd.docker.distribution.manifest.list.v2+json";
    let docker_type = docker.media_type;
    let docker = docker.edited(|list| list["mediaType"] = docker_type.into());
    let children = ["linux/arm64/v8", "unknown/unknown", "linux/s390x"]
        .map(|platform| Image::for_platform("a", platform));
    let attests = json!({"vnd.docker.reference.digest": children[0].digest});
    let attested = Image::index(children.to_vec())
        .edited(|index| index["manifests"][1]["annotations"] = attests);
    let nested = Image::index(vec![Image::multi_platform("nested")]);

    world.front.when(|seen| {
        if seen.method == Method::HEAD {
            Fault::status(405)
        } else {
            Some(Fault::Without("docker-content-digest"))
        }
    });
    let all = [
        ("layers", &odd_layers),
        ("docker", &docker),
        ("attested", &attested),
        ("nested", &nested),
    ];
    for (name, content) in all {
        world
            .use_image(
                name,
                &world.publish(&format!("app:{name}"), content).await?,
                "Ready",
            )
            .await?;
    }
    let foreign = world
        .publish("app:foreign", &Image::index(vec![children[2].clone()]))
        .await?;
    world.use_image("foreign", &foreign, "ErrImagePull").await?;
    let message = world
        .api
        .reason("CachedImage", &object_name(&foreign), "NoPlatform")
        .await?;
    assert_mentions(message, &["linux/amd64, linux/arm64", "linux/s390x"]);
    assert!(!world.cache.stores(&children[2].layers[0]));
    let on_demand = world
        .get(&foreign, &format!("manifests/{}", children[2].digest))
        .await?;
    assert_eq!(
        on_demand.bytes().await?,
        children[2].manifest,
        "a child that was passed over is fetched when asked for"
    );

    for blob in children[2].blobs() {
        world
            .get(&foreign, &format!("blobs/{}", Digest::of(blob)))
            .await?
            .bytes()
            .await?;
    }

    world.upstream.stop();
    for (name, content) in all {
        let root = world.get(&foreign, &format!("manifests/{name}")).await?;
        assert_eq!(root.headers()["content-type"], content.media_type);
        assert_eq!(root.bytes().await?, content.manifest);
        for child in content.descendants() {
            assert_eq!(
                world
                    .get(&foreign, &format!("manifests/{}", child.digest))
                    .await?
                    .bytes()
                    .await?,
                child.manifest
            );
        }
        for blob in content.blobs() {
            assert_eq!(
                world
                    .get(&foreign, &format!("blobs/{}", Digest::of(&blob)))
                    .await?
                    .bytes()
                    .await?,
                blob
            );
        }
    }

    Ok(())
}
