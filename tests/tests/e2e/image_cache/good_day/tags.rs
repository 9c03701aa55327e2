//! The registry decides what a tag means, whatever state the cache is in.

use anyhow::Result;
use kuik_core::Digest;
use kuik_tests::{
    Mode,
    bucket::Bucket,
    front::Fault,
    image::{Image, noise},
    objects::{pod, pulled_always},
};

use super::{THROUGH_THE_CACHE, World, run};
use crate::assert_mentions;

fn of_megabytes(seed: &str, megabytes: usize) -> Image {
    Image::with_layers(vec![noise(seed, megabytes << 20)])
}

impl World {
    /// Publishes `app:1`, and waits until it is cached. Gives the name that pods know it by.
    async fn with_cached(&self, content: &Image) -> Result<String> {
        let image = self.publish("app:1", content).await?;
        self.use_image("first", &image, "Ready").await?;
        Ok(image)
    }
}

#[tokio::test]
async fn a_tag_that_moves_while_it_is_being_cached_gives_the_new_image() -> Result<()> {
    for mode in THROUGH_THE_CACHE {
        let mut world = World::prepare_in(mode).await?;
        world.launch().await?;
        let [old, new] = ["old", "new"].map(Image::new);
        let image = world.publish("app:1", &old).await?;
        let _never_released = world.front.hold(Digest::of(&old.layers[0]).as_str());
        world.use_image("first", &image, "Pulling").await?;

        world.publish("app:1", &new).await?;
        let started = run(&world.api, pod("web", "node-a", &[&image])).await?;
        assert_eq!(started, new.digest, "{mode:?}");
    }
    Ok(())
}

#[tokio::test]
async fn a_new_image_that_the_store_cannot_take_comes_straight_from_the_registry() -> Result<()> {
    for mode in THROUGH_THE_CACHE {
        let mut world = World::prepare_in(mode).await?;
        world.cache.controller.command.arg("--store-limit=7Mi");
        world.limit_file_size()?;
        world.launch().await?;
        let image = world.with_cached(&Image::new("old")).await?;

        for (name, megabytes) in [("over-the-limit", 8), ("failing-writes", 5)] {
            let new = of_megabytes(name, megabytes);
            world.publish("app:1", &new).await?;
            let web = pulled_always(pod(name, "node-a", &[&image]));
            assert_eq!(run(&world.api, web).await?, new.digest, "{mode:?} {name}");
        }
    }
    Ok(())
}

#[tokio::test]
async fn a_bucket_that_hangs_is_passed_over() -> Result<()> {
    for mode in THROUGH_THE_CACHE {
        let mut world = World::prepare_in(mode).await?;
        let bucket = Bucket::start(&world.sandbox).await?;
        world.cache.controller.command.envs(bucket.env());
        world.launch().await?;
        let stored = Image::new("stored");
        let image = world.with_cached(&stored).await?;

        bucket.hang()?;
        let new = Image::new("new");
        let uncached = world.publish("other:1", &new).await?;
        let (of_stored, of_new) = tokio::try_join!(
            run(&world.api, pod("stored", "node-a", &[&image])),
            run(&world.api, pod("new", "node-a", &[&uncached]))
        )?;
        assert_eq!((of_stored, of_new), (stored.digest, new.digest));
        // A node that had waited for the store would have given up on the proxy, and counted nothing.
        let proxy = &world.cache.proxies[0];
        let passed_on = proxy.metric("kuik_image_cache_proxy_bytes_total", "upstream");
        let layer_bytes = stored.layers[0].len() + new.layers[0].len();
        assert!(passed_on.await? >= layer_bytes as f64, "{mode:?}");
    }
    Ok(())
}

#[tokio::test]
async fn the_old_copy_of_a_moved_tag_is_served_only_after_the_new_one_has_failed_the_node()
-> Result<()> {
    for mode in [Mode::OnFailure, Mode::Always, Mode::MirrorAndOnFailure] {
        let mut world = World::prepare_in(mode).await?;
        world.launch().await?;
        let [old, new] = ["old", "new"].map(Image::new);
        let image = world.with_cached(&old).await?;
        world.publish("app:1", &new).await?;

        // A registry that meters pulls goes on answering HEAD when none is left.
        world.front.when(|seen| match seen.method {
            http::Method::GET => Fault::status(429),
            _ => None,
        });
        let started = run(&world.api, pod("web", "node-a", &[&image])).await?;
        assert_eq!(started, old.digest, "{mode:?}");
        assert_mentions(
            world.api.event("web", "ServedLastKnown").await?,
            &[old.digest.as_str(), new.digest.as_str(), "s ago", "429"],
        );
    }
    Ok(())
}

#[tokio::test]
async fn by_default_the_cache_follows_a_tag_that_a_pod_has_pulled_anew() -> Result<()> {
    let mut world = World::prepare_in(Mode::OnFailure).await?;
    world.launch().await?;
    let image = world.with_cached(&Image::new("old")).await?;
    let new = Image::new("new");
    world.publish("app:1", &new).await?;
    assert_eq!(
        run(&world.api, pod("web", "node-a", &[&image])).await?,
        new.digest
    );

    let has_followed = |object: &serde_json::Value| object["status"]["digest"] == new.digest.hex();
    world.api.until_image(&image, has_followed).await?;
    world.upstream.stop();
    assert_eq!(
        run(&world.api, pod("rescued", "node-b", &[&image])).await?,
        new.digest
    );
    Ok(())
}
