//! The size limit, self-repair, and images that have no pod yet.

use std::fs;

use anyhow::Result;
use kuik_core::Digest;
use kuik_tests::{
    api::text,
    consistently, eventually,
    image::{Image, noise},
    objects::{object, pod_spec, with, workload},
};
use serde_json::{Value, json};
use tokio::{io::AsyncWriteExt, net::TcpStream};

use super::World;
use crate::assert_mentions;

impl World {
    async fn cached_names(&self) -> Result<Vec<String>> {
        let objects = self.api.list("CachedImage").await?;
        let repository = |object: &Value| {
            text(&object["spec"]["sourceImage"])
                .rsplit('/')
                .next()
                .map(|name| name.replace(":1", ""))
        };
        let mut names: Vec<_> = objects.iter().filter_map(repository).collect();
        names.sort();
        Ok(names)
    }
}

#[tokio::test]
async fn the_least_recently_used_of_the_unused_images_make_room() -> Result<()> {
    let world = World::start(&["--store-limit=4500k"]).await?;
    let layer = |name: &str| noise(name, 1_000_000);
    let publish = async |name: &str| {
        world
            .publish(&format!("{name}:1"), &Image::with_layers(vec![layer(name)]))
            .await
    };
    let used = publish("used").await?;
    world.use_image("used", &used, "Ready").await?;
    world
        .retain("retained", &publish("retained").await?)
        .await?;
    world.api.phase("CachedImage", "retained", "Ready").await?;
    for name in ["pulled", "idle"] {
        let image = publish(name).await?;
        world.use_image(name, &image, "Ready").await?;
        world.api.delete("Pod", name).await?;
        world
            .api
            .until_image(&image, |object| object["status"]["lastUsed"].is_string())
            .await?;
    }
    assert_mentions(
        world
            .api
            .event("kuik-image-cache", "StoreAlmostFull")
            .await?,
        &["3.8 MiB of 4.3 MiB"],
    );
    // An image is safe from eviction for a while after a pod was admitted with it.
    let metric = async |name: &str| {
        world
            .cache
            .controller
            .metric(&format!("kuik_image_cache_{name}"), "")
            .await
    };
    eventually("two images to be evictable", async || {
        Ok(metric("kept_bytes").await? < 2_100_000.0)
    })
    .await?;
    world.pull(&publish("pulled").await?).await?;

    let huge = world
        .publish(
            "huge:1",
            &Image::with_layers(vec![noise("huge", 3_000_000)]),
        )
        .await?;
    world.retain("huge", &huge).await?;
    assert_mentions(
        world.api.reason("CachedImage", "huge", "StoreFull").await?,
        &["--store-limit"],
    );
    world.api.delete("CachedImage", "huge").await?;
    assert_eq!(
        metric("evictions_total").await?,
        0.0,
        "nothing goes for an image that cannot fit"
    );

    for (name, left) in [
        ("third", ["pulled", "retained", "third", "used"]),
        ("fourth", ["fourth", "retained", "third", "used"]),
    ] {
        world
            .use_image(name, &publish(name).await?, "Ready")
            .await?;
        eventually("the eviction", async || {
            Ok(world.cached_names().await? == left)
        })
        .await?;
    }
    assert!(!world.cache.stores(&layer("idle")) && !world.cache.stores(&layer("pulled")));
    assert!((4_000_000.0..4_500_000.0).contains(&metric("stored_bytes").await?));
    assert!((1_000_000.0..1_010_000.0).contains(&metric("saved_bytes_total").await?));
    assert!((6_000_000.0..6_010_000.0).contains(&metric("upstream_bytes_total").await?));
    assert!(metric("hits_total").await? >= 3.0 && metric("misses_total").await? == 0.0);

    let over = publish("over").await?;
    world.use_image("over", &over, "ErrImagePull").await?;
    world.pull(&over).await.map(drop)
}

#[tokio::test]
async fn damaged_missing_and_wiped_content_comes_back_and_is_not_ready_meanwhile() -> Result<()> {
    let world = World::start(&["--collect-interval=1s", "--scrub-interval=1s"]).await?;
    let contents = ["flipped", "missing", "whole"].map(|name| (name, Image::new(name)));
    for (name, content) in &contents {
        world
            .retain(name, &world.publish(&format!("{name}:1"), content).await?)
            .await?;
        world.api.phase("CachedImage", name, "Ready").await?;
    }
    let file = |index: usize| {
        world
            .cache
            .store
            .join("blobs/sha256")
            .join(Digest::of(&contents[index].1.layers[0]).hex())
    };
    let all_are_back = async || {
        for (index, (name, content)) in contents.iter().enumerate() {
            eventually("the layer", async || {
                Ok(fs::read(file(index))? == content.layers[0])
            })
            .await?;
            world.api.phase("CachedImage", name, "Ready").await?;
        }
        anyhow::Ok(())
    };

    world.upstream.stop();
    fs::write(file(0), noise("other", contents[0].1.layers[0].len()))?;
    fs::remove_file(file(1))?;
    for name in ["flipped", "missing"] {
        assert_eq!(
            world.api.phase("CachedImage", name, "ErrImagePull").await?["status"]["isCached"],
            false
        );
    }
    assert_eq!(
        world.api.get("CachedImage", "whole").await?["status"]["phase"],
        "Ready"
    );
    assert_eq!(
        world
            .cache
            .controller
            .metric("kuik_image_cache_damaged_blobs_total", "")
            .await?,
        1.0
    );
    world.upstream.resume().await?;
    all_are_back().await?;

    fs::rename(&world.cache.store, world.sandbox.path("lost"))?;
    all_are_back().await
}

#[tokio::test]
async fn the_scrub_keeps_to_its_rate() -> Result<()> {
    let world = World::start(&["--scrub-interval=1s", "--scrub-rate=100k"]).await?;
    world
        .retain(
            "large",
            &world
                .publish(
                    "large:1",
                    &Image::with_layers(vec![noise("large", 30 << 20)]),
                )
                .await?,
        )
        .await?;
    let read = async || {
        world
            .cache
            .controller
            .metric("kuik_image_cache_scrubbed_bytes_total", "")
            .await
    };
    eventually("the scrub to begin", async || Ok(read().await? > 100_000.0)).await?;
    // The scrub reads a chunk before it rests, so it may be that much ahead.
    let started = std::time::Instant::now();
    let allowance = read().await? + 50_000.0;
    consistently(3, "it is never ahead", async || {
        Ok(read().await? < allowance + started.elapsed().as_secs_f64() * 100_000.0)
    })
    .await
}

#[tokio::test]
async fn workloads_without_pods_and_the_previous_revision_are_cached() -> Result<()> {
    let world = World::start(&["--expiry-delay=1s"]).await?;
    let publish = async |name: &str| world.publish(&format!("{name}:1"), &Image::new(name)).await;
    let spec = with(
        pod_spec(&[&publish("cron").await?]),
        "/restartPolicy",
        "Never",
    );
    let schedule =
        json!({"schedule": "0 0 30 2 *", "jobTemplate": {"spec": {"template": {"spec": spec}}}});
    world
        .api
        .create(object("batch/v1", "CronJob", "report", schedule))
        .await?;
    let at_zero = async |kind, name| {
        anyhow::Ok(with(
            workload(kind, name, pod_spec(&[&publish(name).await?])),
            "/spec/replicas",
            0,
        ))
    };
    world
        .api
        .create(at_zero("StatefulSet", "zero").await?)
        .await?;
    let opted_out = json!({"app": "ignored", kuik_core::rewrite::POLICY_LABEL: "ignore"});
    world
        .api
        .create(with(
            at_zero("Deployment", "ignored").await?,
            "/spec/template/metadata/labels",
            opted_out,
        ))
        .await?;
    world
        .api
        .create(at_zero("Deployment", "first").await?)
        .await?;
    world.api.until_cached(&publish("first").await?).await?;
    for (revision, next) in [("1", "second"), ("2", "third")] {
        let is_seen = |object: &Value| {
            object["metadata"]["annotations"]["deployment.kubernetes.io/revision"] == revision
        };
        world.api.until("Deployment", "first", is_seen).await?;
        world
            .api
            .kubectl(&[
                "set",
                "image",
                "deployment/first",
                &format!("c0={}", publish(next).await?),
            ])
            .await?;
    }

    let is_settled =
        async || Ok(world.cached_names().await? == ["cron", "second", "third", "zero"]);
    eventually("the oldest revision to expire", is_settled).await?;
    consistently(3, "the others stay", is_settled).await?;
    let cron = world.api.until_cached(&publish("cron").await?).await?;
    assert_eq!(
        cron["status"]["usedBy"],
        json!({"count": 0, "workloads": ["CronJob default/report"]})
    );

    let second = publish("second").await?;
    world.api.until_cached(&second).await?;
    world.upstream.stop();
    world
        .api
        .kubectl(&["rollout", "undo", "deployment/first"])
        .await?;
    world
        .api
        .kubectl(&["scale", "deployment/first", "--replicas=1"])
        .await?;
    world
        .api
        .until("Deployment", "first", |object| {
            object["status"]["readyReplicas"] == 1
        })
        .await?;
    world.upstream.resume().await?;
    world.api.delete("CronJob", "report").await?;
    world
        .api
        .gone("CachedImage", text(&cron["metadata"]["name"]))
        .await
}

#[tokio::test]
async fn clients_that_read_nothing_or_vanish_do_not_stall_a_shared_fill() -> Result<()> {
    let world = World::start(&[]).await?;
    let content = Image::with_layers(vec![noise("large", 48 << 20)]);
    let image = world.publish("app:1", &content).await?;
    let layer = Digest::of(&content.layers[0]);
    let released = world.front.hold("/blobs/");
    world.use_image("web", &image, "Pulling").await?;

    let url = world.cache.url(&image, &format!("blobs/{layer}"));
    let mut stalled = Vec::new();
    let request = format!(
        "GET /v2/{} HTTP/1.1\r\nhost: x\r\n\r\n",
        url.split_once("/v2/").unwrap_or_default().1
    );
    for host in [
        world.cache.pull_host.clone(),
        format!("127.0.0.1:{}", world.cache.port),
    ]
    .iter()
    .cycle()
    .take(16)
    {
        let mut socket = TcpStream::connect(host).await?;
        socket.write_all(request.as_bytes()).await?;
        socket.readable().await?;
        stalled.push(socket);
    }
    stalled.truncate(8);
    released.cancel();
    assert_eq!(world.pull(&image).await?, content.digest.as_str());
    world.api.until_cached(&image).await?;
    // A busy machine makes the fill slow enough to ask for ranges too.
    let mut downloads = world.front.seen(layer.as_str());
    downloads.retain(|request| request.header("range").is_empty());
    assert_eq!(downloads.len(), 1);
    Ok(())
}
