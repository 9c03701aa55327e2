//! Filling what already runs uses only the quota and the bandwidth that pods leave.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::SeqCst},
    },
    time::Duration,
};

use anyhow::Result;
use kuik_core::Digest;
use kuik_tests::{
    Mode,
    api::condition,
    cache::object_name,
    consistently, eventually, eventually_within,
    front::Fault,
    image::{Image, noise},
    objects::pod,
};
use serde_json::json;
use tokio_util::sync::CancellationToken;

use super::{World, run};

#[tokio::test]
async fn a_new_install_on_500_running_images_leaves_half_of_a_quota_of_100_to_pods() -> Result<()> {
    const QUOTA: u32 = 100;
    const NEW_PODS: u32 = 20;

    let mut world = World::prepare_in(Mode::OnFailure).await?;
    let base = Image::new("base");
    world.publish("app:base", &base).await?;
    let mut images = Vec::new();
    for number in 0..500 + NEW_PODS {
        let tag = number.to_string();
        let content = base
            .clone()
            .edited(|manifest| manifest["annotations"] = json!({"n": tag}));
        world.upstream.tag("app", &content, &[&tag]).await?;
        images.push(format!("{}/app:{tag}", world.front.host));
    }
    let new_images = images.split_off(500);
    for (number, images) in images.chunks(10).enumerate() {
        let images: Vec<_> = images.iter().map(String::as_str).collect();
        let running = pod(&format!("running-{number}"), "elsewhere", &images);
        world.api.create(running).await?;
    }
    let spent = Arc::new(AtomicU32::new(0));
    let meter = spent.clone();
    world.front.when(move |seen| {
        let is_metered = seen.method == http::Method::GET && seen.uri.contains("/manifests/");
        let spent = meter.fetch_add(is_metered.into(), SeqCst) + u32::from(is_metered);
        match QUOTA.checked_sub(spent) {
            Some(remaining) => Fault::quota(QUOTA, remaining),
            None => Fault::status(429),
        }
    });
    world.launch().await?;

    let is_settled = async || {
        // A list of them all is a load of its own.
        tokio::time::sleep(Duration::from_secs(2)).await;
        let objects = world.api.list("CachedImage").await?;
        let reasons = objects
            .iter()
            .map(|object| &condition(object, "Ready")["reason"]);
        Ok(reasons
            .filter(|reason| *reason == "Cached" || *reason == "QuotaLow")
            .count()
            == 500)
    };
    let deadline = Duration::from_secs(300);
    eventually_within(deadline, "each image to be cached or put off", is_settled).await?;
    assert_eq!(spent.load(SeqCst), QUOTA / 2);

    for (number, image) in new_images.iter().enumerate() {
        run(
            &world.api,
            pod(&format!("new-{number}"), "node-a", &[image]),
        )
        .await?;
    }
    assert_eq!(spent.load(SeqCst), QUOTA / 2 + NEW_PODS);
    Ok(())
}

#[tokio::test]
async fn background_downloads_stop_while_a_pod_pulls_and_go_on_from_there() -> Result<()> {
    let mut world = World::prepare_in(Mode::OnFailure).await?;
    world
        .cache
        .controller
        .command
        .arg("--background-bandwidth=1Mi");
    world.launch().await?;
    let large = Image::with_layers(vec![noise("large", 8 << 20)]);
    let large_layer = Digest::of(&large.layers[0]).to_string();
    let running = world.publish("running:1", &large).await?;
    let small = Image::new("small");
    let small_layer = Digest::of(&small.layers[0]).to_string();
    let new = world.publish("new:1", &small).await?;

    let released = CancellationToken::new();
    let gate = released.clone();
    world
        .front
        .when_asked_for(&small_layer, move || Some(Fault::Hold(gate.clone())));
    world.use_image("running", &running, "Pulling").await?;
    let controller = &world.cache.controller;
    let downloaded = async || {
        controller
            .metric("kuik_image_cache_upstream_bytes_total", "")
            .await
    };
    eventually("the first bytes", async || {
        Ok(downloaded().await? > 100_000.0)
    })
    .await?;

    world.api.create(pod("new", "node-a", &[&new])).await?;
    world
        .api
        .phase("CachedImage", &object_name(&new), "Pulling")
        .await?;
    // A chunk that was paid for under the limit may still come.
    eventually("the downloads to pause", async || {
        let before = downloaded().await?;
        consistently(2, "nothing comes", async || {
            Ok(downloaded().await? == before)
        })
        .await
    })
    .await?;
    assert!(downloaded().await? < f64::from(8 << 20));
    // The fill of the pod's own image may have begun just before its node said that it pulls.
    let unstarted = Image::new("later");
    let unstarted_layer = Digest::of(&unstarted.layers[0]);
    let later = world.publish("later:1", &unstarted).await?;
    world.use_image("later", &later, "Pulling").await?;
    consistently(1, "no download begins", async || {
        Ok(world.front.seen(unstarted_layer.as_str()).is_empty())
    })
    .await?;

    released.cancel();
    for image in [&running, &new, &later] {
        world.api.until_cached(image).await?;
    }
    let requests = world.front.seen(&large_layer);
    let ranges: Vec<_> = requests.iter().map(|seen| seen.header("range")).collect();
    assert!(
        matches!(ranges[..], ["", resumed] if resumed.starts_with("bytes=")),
        "{ranges:?}"
    );
    Ok(())
}

#[tokio::test]
async fn the_other_layers_of_an_image_that_a_node_pulls_do_not_give_way_to_it() -> Result<()> {
    // A fill starts 16 downloads. At this rate, they and the others would outlast the test.
    let world = World::start(&["--background-bandwidth=256Ki"]).await?;
    let mut layers: Vec<_> = (0..24).map(|n| noise(&n.to_string(), 2 << 20)).collect();
    layers.sort_by_cached_key(|layer| Digest::of(&layer[..]));
    let content = Image::with_layers(layers);
    let image = world.publish("app:1", &content).await?;
    let [first, second] = [0, 1].map(|index| Digest::of(&content.layers[index]));
    world.use_image("web", &image, "Pulling").await?;
    eventually("the second layer to be on its way", async || {
        Ok(world.front.seen(second.as_str()))
    })
    .await?;

    let reply = world.get(&image, &format!("blobs/{first}")).await?;
    assert!(reply.bytes().await? == content.layers[0]);
    world.api.until_cached(&image).await?;
    assert_eq!(world.front.seen(second.as_str()).len(), 1);
    Ok(())
}
