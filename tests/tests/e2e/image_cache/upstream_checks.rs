//! What the cache learns of upstream before there is an outage.

use anyhow::Result;
use kuik_tests::{
    api::condition,
    cache::object_name,
    consistently, eventually,
    front::{Auth, Fault},
    image::{Image, noise},
    objects::{pod, unused},
};
use serde_json::Value;

use super::World;
use crate::assert_mentions;

impl World {
    async fn upstream_state(&self, name: &str, state: &str) -> Result<Value> {
        let has_state = |object: &Value| object["status"]["upstreamState"] == state;
        self.api.until("CachedImage", name, has_state).await
    }
}

#[tokio::test]
async fn a_moved_tag_and_a_last_copy_are_shown_and_an_outage_changes_neither() -> Result<()> {
    let world = World::start(&["--upstream-check-interval=1s"]).await?;
    world.front.require(Auth::Hub(&[]));
    let [first, lost_content] = ["first", "lost"].map(Image::new);
    let moved = world.publish("moved:1", &first).await?;
    let lost = world.publish("lost:1", &lost_content).await?;
    for (name, image) in [("moved", &moved), ("lost", &lost)] {
        let object = world.use_image(name, image, "Ready").await?;
        assert_eq!(object["status"]["upstreamState"], "Same");
    }

    world.publish("moved:1", &Image::new("second")).await?;
    world.upstream.delete("lost", &lost_content).await?;
    let object = world.upstream_state(&object_name(&moved), "Moved").await?;
    assert_eq!(object["status"]["digest"], first.digest.hex());
    world.upstream_state(&object_name(&lost), "Lost").await?;
    world.api.event(&object_name(&lost), "LastCopy").await?;
    assert_eq!(world.front.metered_requests(), 2);

    for state in ["Moved", "Lost"] {
        assert_eq!(
            world
                .cache
                .controller
                .metric("kuik_image_cache_upstream_images", state)
                .await?,
            1.0
        );
    }
    let status = world.api.kuik(&["status"]).await?;
    assert_mentions(&status.stdout, &["LastCopy", "TagMoved"]);
    assert_eq!(status.code, 1);
    let audit = world.api.kuik(&["audit"]).await?;
    assert_mentions(&audit.stdout, &["(last copy)", "(tag moved)"]);

    world.front.when(|_| Fault::status(503));
    for (image, state) in [(&moved, "Moved"), (&lost, "Lost")] {
        let is_unknown =
            |object: &Value| condition(object, "UpstreamKnown")["reason"] == "RegistryError";
        let object = world.api.until_image(image, is_unknown).await?;
        assert_eq!(object["status"]["upstreamState"], state);
    }

    world.front.when(|_| None);
    world.publish("lost:1", &lost_content).await?;
    world
        .upstream_state(&object_name(&lost), "Same")
        .await
        .map(drop)
}

#[tokio::test]
async fn the_failure_of_one_image_does_not_leave_its_registry_shown_as_down() -> Result<()> {
    let world = World::start(&[]).await?;
    let [deleted, kept] = ["deleted", "kept"].map(Image::new);
    for (name, content) in [("deleted", &deleted), ("kept", &kept)] {
        let image = world.publish(&format!("{name}:1"), content).await?;
        world.use_image(name, &image, "Ready").await?;
    }
    // This one is asked about first, and its answer has no date that could end an outage.
    world.upstream.delete("deleted", &deleted).await?;

    let broken = world.publish("broken:1", &Image::new("broken")).await?;
    world.front.when(|seen| {
        let is_broken = seen.uri.contains("/broken/");
        is_broken.then(|| Fault::status(500)).flatten()
    });
    world.retain("broken", &broken).await?;
    world
        .api
        .reason("CachedImage", "broken", "RegistryError")
        .await?;

    eventually("the registry to be shown as up", async || {
        let status = world.api.kuik(&["status"]).await?.stdout;
        anyhow::ensure!(
            status.contains(" up ") && !status.contains("down since"),
            "{status}"
        );
        Ok(())
    })
    .await
}

#[tokio::test]
async fn a_last_copy_is_not_evicted_before_its_notice_is_over() -> Result<()> {
    let world = World::start(&["--upstream-check-interval=1s", "--store-limit=150k"]).await?;
    let [lost, new] = ["lost", "new"].map(|name| Image::with_layers(vec![noise(name, 100_000)]));
    world
        .api
        .create(unused("lost", &world.publish("lost:1", &lost).await?))
        .await?;
    world.api.phase("CachedImage", "lost", "Ready").await?;
    world.upstream.delete("lost", &lost).await?;
    assert_mentions(
        world.api.event("lost", "LastCopyUnused").await?,
        &["may be evicted"],
    );

    world
        .retain("new", &world.publish("new:1", &new).await?)
        .await?;
    world.api.reason("CachedImage", "new", "StoreFull").await?;
    consistently(2, "the last copy stays", async || {
        Ok(world.cache.stores(&lost.layers[0]))
    })
    .await
}

#[tokio::test]
async fn on_failure_a_registry_that_fails_other_work_has_its_cached_images_rewritten() -> Result<()>
{
    let world = World::start(&["--rewrite-policy=OnFailure"]).await?;
    let image = world.publish("app:1", &Image::new("app")).await?;
    world.use_image("web", &image, "Ready").await?;
    let is_rewritten = async || {
        let admitted = world.api.dry_run(&pod("next", "node-a", &[&image])).await?;
        Ok(admitted["spec"]["containers"][0]["image"] != image)
    };
    assert!(!is_rewritten().await?);

    // Requests for a signature make the cache ask upstream, and leave no failure on any status.
    world.front.when(|_| Fault::status(503));
    let signature = format!("manifests/sha256-{}.sig", Image::new("app").digest.hex());
    eventually("the registry to count as failing", async || {
        world.get(&image, &signature).await?;
        is_rewritten().await
    })
    .await?;

    world.front.when(|_| None);
    eventually("the registry to count as well", async || {
        world.get(&image, &signature).await?;
        Ok(!is_rewritten().await?)
    })
    .await
    .map(drop)
}
