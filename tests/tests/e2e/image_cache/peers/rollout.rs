//! The cache sends the nodes of a rollout to each other.

use anyhow::Result;
use futures::future::try_join_all;
use kuik_core::Digest;
use kuik_tests::{
    eventually,
    front::Auth,
    image::Image,
    objects::{pod, with_secret},
    peers::until_offered,
    sandbox,
};

use super::{BYTES, FAULTS, PASSWORD, World, large_image};

const MORE_NODES: [&str; 6] = ["node-c", "node-d", "node-e", "node-f", "node-g", "node-h"];

impl World {
    /// The bytes that all nodes together have had from one source.
    async fn bytes_from(&self, source: &str) -> Result<usize> {
        let mut total = 0.0;
        for proxy in &self.cache.proxies {
            total += proxy.metric(BYTES, &format!("\"{source}\"")).await?;
        }
        Ok(total as usize)
    }

    /// Gets an image's layer through a node's proxy, and stores `kept` as if that were the layer.
    async fn pull_layer(
        &self,
        node: &str,
        image: &str,
        content: &Image,
        kept: &[u8],
    ) -> Result<()> {
        let layer = &content.layers[0];
        let digest = Digest::of(layer);
        let url = self
            .cache
            .url_on(&self.local, node, image, &format!("blobs/{digest}"))?;
        let reply = sandbox::http().get(url).send().await?.error_for_status()?;
        assert!(reply.bytes().await? == layer, "{node} got other bytes");
        let runtime = &self.nodes.get(node)?.runtime;
        let partial = self.sandbox.write("layer", kept)?;
        Ok(std::fs::rename(partial, runtime.content_file(&digest))?)
    }
}

#[tokio::test]
async fn the_cache_feeds_three_nodes_and_those_feed_the_rest() -> Result<()> {
    let mut world = World::with_peers(&MORE_NODES, &[]).await?;
    let nodes = world.nodes.names();

    // This image is private, and is not cached when the pods come.
    let content = large_image("private");
    let size = content.layers[0].len();
    let image = world.publish("team/app:1", &content).await?;
    world.front.require(Auth::token(PASSWORD));
    world.set_password("right", PASSWORD).await?;
    let start =
        |node: &String| world.digest_run_by(with_secret(pod(node, node, &[&image]), "right"));
    for digest in try_join_all(nodes[..7].iter().map(start)).await? {
        assert_eq!(digest, content.digest.as_str());
    }
    let layer = Digest::of(&content.layers[0]);
    assert_eq!(
        world.front.seen(layer.hex()).len(),
        1,
        "upstream sends it once"
    );
    assert_eq!(world.bytes_from("cache").await? / size, 3);
    assert_eq!(world.bytes_from("peers").await? / size, 4);
    let path = format!("blobs/{layer}");
    assert_eq!(world.status_on("node-h", &image, &path).await?, 403);

    // The first three nodes keep a public layer whose second piece is damaged.
    let content = large_image("public");
    let image = world.upstream.push("public:1", &content).await?;
    world.use_image("public", &image, "Ready").await?;
    let mut damaged = content.layers[0].to_vec();
    damaged[5 << 20] ^= 1;
    for node in &nodes[..3] {
        world.pull_layer(node, &image, &content, &damaged).await?;
    }
    world
        .pull_layer("node-h", &image, &content, &content.layers[0])
        .await?;
    let proxy = world.proxy_of("node-h");
    assert!(proxy.metric(FAULTS, "wrong").await? >= 1.0);
    let from_cache = proxy.metric(BYTES, "\"cache\"").await?;
    assert_eq!(
        from_cache as usize,
        size - (4 << 20),
        "the good piece is kept"
    );
    Ok(())
}

#[tokio::test]
async fn nodes_that_pull_in_chunks_keep_to_the_fan_out_also_while_the_cache_is_down() -> Result<()>
{
    let mut world = World::with_peers(&MORE_NODES, &[]).await?;
    let nodes = world.nodes.names();
    let content = large_image("chunks");
    let layer = &content.layers[0];
    let digest = Digest::of(layer);
    let image = world.publish("app:1", &content).await?;
    let released = world.front.hold(digest.as_str());
    world.use_image("web", &image, "Pulling").await?;

    // The layer is still arriving when the nodes begin.
    let pull = async |world: &World, node: &str| {
        assert!(world.get_in_chunks(node, &image, layer).await? == *layer);
        let kept = world.sandbox.write("layer", layer)?;
        let runtime = &world.nodes.get(node)?.runtime;
        anyhow::Ok(std::fs::rename(kept, runtime.content_file(&digest))?)
    };
    let release = async {
        let have_begun = async || Ok(world.bytes_from("cache").await? >= 3 * layer.len());
        eventually("three nodes to begin", have_begun).await?;
        released.cancel();
        Ok(())
    };
    let pulls = try_join_all(nodes[..7].iter().map(|node| pull(&world, node)));
    tokio::try_join!(pulls, release)?;
    assert_eq!(world.front.seen(digest.hex()).len(), 1);
    assert_eq!(world.bytes_from("cache").await?, 3 * layer.len());
    assert_eq!(world.bytes_from("peers").await?, 4 * layer.len());

    world.api.until_cached(&image).await?;
    world.nodes.get("node-a")?.runtime.load(&image, &content)?;
    until_offered(&world.api, "node-a", &image, true).await?;
    world.cache.controller.stop().await?;
    pull(&world, "node-h").await?;
    assert_eq!(world.bytes_from("peers").await?, 5 * layer.len());
    Ok(())
}
