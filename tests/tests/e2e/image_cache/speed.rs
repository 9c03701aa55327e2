//! What makes a first pull quick: several connections, an early start, and ranges for nodes.

use anyhow::Result;
use axum::response::Redirect;
use bytes::Bytes;
use kuik_core::Digest;
use kuik_tests::{
    Mode, eventually,
    front::{Auth, Fault, Front, Seen},
    image::{Image, noise},
    objects::{pod, pod_spec, with, workload},
    sandbox,
};
use tokio_util::sync::CancellationToken;

use super::World;

/// At this rate, the cache finds one connection too slow for [`LAYER_BYTES`].
const SLOW: Fault = Fault::Slow(8 << 20);
const LAYER_BYTES: usize = 24 << 20;

type RangeFault = Box<dyn Fn() -> Option<Fault> + Send>;

/// An image of one large layer.
struct Large {
    image: String,
    layer: Bytes,
    path: String,
}

fn is_range(seen: &Seen) -> bool {
    !seen.header("range").is_empty()
}

impl World {
    /// The layer comes slowly, and each range of it meets `fault`.
    async fn publish_large(
        &self,
        name: &str,
        fault: impl Fn() -> Option<Fault> + Send + 'static,
    ) -> Result<Large> {
        let layer = noise(name, LAYER_BYTES);
        let content = Image::with_layers(vec![layer.clone()]);
        let image = self.publish(&format!("{name}:1"), &content).await?;
        let path = format!("blobs/{}", Digest::of(&layer));
        let own_path = path.clone();
        self.front.when(move |seen| {
            if !seen.uri.ends_with(&own_path) {
                None
            } else if is_range(seen) {
                fault()
            } else {
                Some(SLOW)
            }
        });
        self.api.create(pod(name, "elsewhere", &[&image])).await?;
        self.get(&image, "manifests/1").await?.error_for_status()?;
        Ok(Large { image, layer, path })
    }

    fn ranges_of(&self, large: &Large) -> usize {
        let requests = self.front.seen(&large.path);
        requests.iter().filter(|seen| is_range(seen)).count()
    }
}

#[tokio::test]
async fn a_slow_layer_comes_in_ranges_and_is_passed_on_as_it_grows() -> Result<()> {
    let world = World::start(&[]).await?;
    world.front.require(Auth::Hub(&[]));
    let released = CancellationToken::new();
    let gate = released.clone();
    let hold = move || Some(Fault::Hold(gate.clone()));
    let large = world.publish_large("model", hold).await?;

    // The first 4 MiB are the main connection's, and half of the next range has come too.
    let mut reply = world.get(&large.image, &large.path).await?;
    let mut received = Vec::new();
    while received.len() < 6 << 20 {
        received.extend(reply.chunk().await?.unwrap());
    }
    eventually("the ranges", async || Ok(world.ranges_of(&large) >= 3)).await?;

    // A node gets a part that has arrived, and the headers of one that has not.
    let url = world.cache.url(&large.image, &large.path);
    let part = |range: &str| sandbox::http().get(&url).header("range", range).send();
    assert!(part("bytes=1000-1999").await?.bytes().await? == large.layer[1000..2000]);
    let late = part("bytes=20000000-20999999").await?;
    assert_eq!(late.status(), 206);

    released.cancel();
    assert!(late.bytes().await? == large.layer[20_000_000..21_000_000]);
    received.extend(reply.bytes().await?);
    assert!(received == large.layer);
    world.api.until_cached(&large.image).await?;
    assert!(world.cache.stores(&large.layer));
    assert_eq!(world.front.metered_requests(), 1);
    let requests = world.front.seen(&large.path);
    assert_eq!(requests.len(), world.ranges_of(&large) + 1);
    Ok(())
}

#[tokio::test]
async fn a_registry_that_fails_ranges_fails_no_pull_and_is_not_asked_for_more() -> Result<()> {
    let mut world = World::start(&[]).await?;
    let storage = Front::stand_in(&world.sandbox)?;
    storage.when(|_| Fault::status(403));
    let expired = format!("{}/signed", storage.url());
    let faults: [(&str, RangeFault); 5] = [
        ("whole", Box::new(|| Some(Fault::Without("range")))),
        ("limited", Box::new(|| Fault::rate_limit(600))),
        ("busy", Box::new(|| Fault::status(503))),
        ("silent", Box::new(Fault::hang)),
        (
            "expired",
            Box::new(move || Fault::reply(Redirect::temporary(&expired))),
        ),
    ];
    for (name, fault) in faults {
        world.cache.controller.restart().await?;
        let large = world.publish_large(name, fault).await?;
        let reply = world.get(&large.image, &large.path).await?;
        assert!(reply.bytes().await? == large.layer, "{name}");
        let ranges = world.ranges_of(&large);
        assert!(ranges > 0, "{name}");
        let requests = world.front.seen(&large.path);
        assert_eq!(requests.len(), ranges + 1, "{name}");

        // The registry's other blobs are not paused.
        let small = Image::new(name);
        let image = world.publish(&format!("{name}:small"), &small).await?;
        world
            .use_image(&format!("{name}-small"), &image, "Ready")
            .await?;
    }

    let next = world.publish_large("next", || None).await?;
    world.api.until_cached(&next.image).await?;
    assert_eq!(world.ranges_of(&next), 0);
    Ok(())
}

#[tokio::test]
async fn a_layer_whose_ranges_are_wrong_is_cut_short_and_then_comes_without_them() -> Result<()> {
    let world = World::start(&[]).await?;
    let large = world
        .publish_large("model", || Some(Fault::Corrupt))
        .await?;
    let reply = world.get(&large.image, &large.path).await?;
    assert!(reply.bytes().await.is_err());
    world.api.until_cached(&large.image).await?;
    let reply = world.get(&large.image, &large.path).await?;
    assert!(reply.bytes().await? == large.layer);
    Ok(())
}

#[tokio::test]
async fn every_layer_that_a_template_names_is_asked_for_at_once() -> Result<()> {
    let mut world = World::prepare_as_shipped().await?;
    world.launch().await?;
    let layers = (0..12).map(|number| noise(&number.to_string(), 4096));
    let content = Image::with_layers(layers.collect());
    let image = world.publish("app:1", &content).await?;
    let released = world.front.hold("/blobs/");
    let deployment = workload("Deployment", "web", pod_spec(&[&image]));
    world
        .api
        .create(with(deployment, "/spec/replicas", 0))
        .await?;

    // A blob that is held for 30 s is asked for again, so the names are counted.
    let blobs = content.blobs();
    let is_asked_for = |blob: &Bytes| !world.front.seen(Digest::of(blob).as_str()).is_empty();
    eventually("every blob", async || Ok(blobs.iter().all(is_asked_for))).await?;
    assert_eq!(world.front.seen("/blobs/").len(), blobs.len());
    released.cancel();
    world.api.until_cached(&image).await.map(drop)
}

#[tokio::test]
async fn a_fill_does_not_give_way_to_the_pod_that_will_pull_it_through_the_mirror() -> Result<()> {
    let mut world = World::prepare_as_shipped().await?;
    let command = &mut world.cache.controller.command;
    command.args(Mode::Mirror.flags());
    command.arg("--background-bandwidth=1Mi");
    world.launch().await?;
    let content = Image::with_layers(vec![noise("large", 200 << 20)]);
    let image = world.upstream.push("app:1", &content).await?;
    world.use_image("web", &image, "Pulling").await?;

    // Its node is still setting up its volumes, and has asked for nothing.
    world
        .api
        .report_waiting("web", &image, "ContainerCreating")
        .await?;
    world.api.until_cached(&image).await.map(drop)
}

#[tokio::test]
async fn a_node_pulls_in_chunks_from_the_cache_and_from_the_registry_in_its_place() -> Result<()> {
    let mut world = World::start(&[]).await?;
    let large = world.publish_large("model", || None).await?;
    let pull = async |world: &World| {
        let chunks = world.get_in_chunks("node-a", &large.image, &large.layer);
        anyhow::Ok(chunks.await? == large.layer)
    };
    assert!(pull(&world).await?);
    world.api.until_cached(&large.image).await?;

    world.cache.controller.stop().await?;
    assert!(pull(&world).await?);
    Ok(())
}
