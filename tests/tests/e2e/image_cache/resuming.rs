//! A large layer goes on where it has stopped.

use anyhow::Result;
use kuik_core::Digest;
use kuik_tests::{
    bucket::Bucket,
    eventually,
    front::Fault,
    image::{Image, noise},
};

use super::World;

const LAYER_BYTES: usize = 8 << 20;

impl World {
    /// The least offset that any request for a layer has begun at, after the first `skipped`.
    fn least_offset(&self, layer: &Digest, skipped: usize) -> Option<usize> {
        let requests = self.front.seen(layer.as_str());
        let offsets = requests[skipped..].iter().map(|seen| {
            let offset = seen
                .header("range")
                .trim_start_matches("bytes=")
                .trim_end_matches('-');
            offset.parse().unwrap_or(0)
        });
        offsets.min()
    }

    /// Retains an image with two large layers, of which the second breaks off half way and then
    /// answers 503. Gives it once the fill has failed.
    async fn fail_half_way(&self, name: &str) -> Result<(String, Image)> {
        let layers = ["whole", "cut"].map(|layer| noise(&format!("{name} {layer}"), LAYER_BYTES));
        let content = Image::with_layers(layers.into());
        let image = self.publish(&format!("{name}:1"), &content).await?;
        let cut = Digest::of(&content.layers[1]);
        let mut faults = [Fault::Cut].into_iter();
        self.front.when(move |seen| {
            let next = || faults.next().or(Fault::status(503));
            seen.uri.contains(cut.as_str()).then(next)?
        });
        self.retain(name, &image).await?;
        self.api.phase("CachedImage", name, "ErrImagePull").await?;
        Ok((image, content))
    }

    /// Ends the faults, and checks that neither layer is downloaded again.
    async fn finish(&self, name: &str, image: &str, content: &Image) -> Result<()> {
        self.front.when(|_| None);
        self.force_update(name).await?;
        self.api.phase("CachedImage", name, "Ready").await?;
        let [whole, cut] = [0, 1].map(|index| Digest::of(&content.layers[index]));
        assert!(
            self.least_offset(&whole, 1)
                .is_none_or(|offset| offset == LAYER_BYTES - 1)
        );
        assert!(self.least_offset(&cut, 1) > Some(LAYER_BYTES / 4));
        assert_eq!(self.pull(image).await?, content.digest.as_str());
        Ok(())
    }
}

#[tokio::test]
async fn on_a_volume_a_download_outlives_an_outage_and_kill_9_until_nothing_wants_it() -> Result<()>
{
    let mut world = World::start(&["--collect-interval=1s"]).await?;
    let (image, content) = world.fail_half_way("wanted").await?;
    world.cache.controller.kill();
    world.cache.controller.start().await?;
    let stored = world
        .cache
        .controller
        .metric("kuik_image_cache_stored_bytes", "");
    assert!(
        stored.await? > LAYER_BYTES as f64,
        "partial downloads count"
    );
    world.finish("wanted", &image, &content).await?;
    assert!(world.cache.read_all("partial")?.is_empty());

    let (_, content) = world.fail_half_way("unwanted").await?;
    world.api.delete("CachedImage", "unwanted").await?;
    let is_tidy = async || {
        Ok(world.cache.read_all("partial")?.is_empty() && !world.cache.stores(&content.layers[0]))
    };
    eventually("the partial download to go", is_tidy)
        .await
        .map(drop)
}

#[tokio::test]
async fn beside_a_bucket_a_download_outlives_an_outage() -> Result<()> {
    let mut world = World::prepare().await?;
    let bucket = Bucket::start(&world.sandbox).await?;
    world
        .cache
        .controller
        .command
        .envs(bucket.env())
        .arg("--collect-interval=1s");
    world.launch().await?;
    let (image, content) = world.fail_half_way("wanted").await?;
    // The next attempts fail before they get to any layer, and collections run in between.
    world.front.when(|_| Fault::status(503));
    for _ in 0..2 {
        world.force_update("wanted").await?;
    }
    world.finish("wanted", &image, &content).await
}
