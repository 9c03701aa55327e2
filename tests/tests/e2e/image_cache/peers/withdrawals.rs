//! Nodes pass on nothing that is withdrawn.

use anyhow::Result;
use kuik_core::Digest;
use kuik_tests::{
    api::text,
    cache::object_name,
    eventually,
    image::Image,
    objects::pod,
    sandbox,
    withdrawal::{KIND, until_reported, withdraw},
};
use serde_json::Value;

use super::World;

#[tokio::test]
async fn a_node_serves_it_neither_to_the_cache_nor_to_a_node_while_the_cache_is_down() -> Result<()>
{
    let mut world = World::with_peers(&[], &[]).await?;
    let [bad, good] = ["bad", "good"].map(Image::new);
    let image = world.publish("app:1", &bad).await?;
    let other = world.publish("app:2", &good).await?;
    world.run_and_offer(pod("bad", "node-a", &[&image])).await?;
    world
        .run_and_offer(pod("good", "node-a", &[&other]))
        .await?;
    let peer = world.api.get("ImagePeer", "node-a").await?;
    let address = text(&peer["status"]["address"]);
    let layer = Digest::of(&bad.layers[0]);
    let url = world.cache.url(&image, &format!("blobs/{layer}"));
    let url = url.replace(&format!("localhost:{}", world.cache.port), address);
    let is_offered = async || Ok(sandbox::http().get(&url).send().await?.status() == 200);
    eventually("the node to serve its layer", is_offered).await?;

    world.upstream.stop();
    let name = withdraw(&world.api, &image).await?;
    until_reported(&world.api, &name, "RemovedFromCache", "Removed").await?;
    assert!(!is_offered().await?);
    world.force_update(&object_name(&image)).await?;
    assert!(!world.cache.stores(&bad.manifest));

    world.cache.controller.stop().await?;
    let through_proxy =
        |name: &str, image: &str| pod(name, "node-b", &[&world.cache.proxied(image)]);
    let digest = world.digest_run_by(through_proxy("spared", &other)).await?;
    assert_eq!(digest, good.digest.as_str());
    world.api.create(through_proxy("refused", &image)).await?;
    let is_failing = |pod: &Value| pod["status"].to_string().contains("ErrImagePull");
    world.api.until("Pod", "refused", is_failing).await?;
    let by_digest = format!("manifests/{}", bad.digest);
    assert_eq!(world.status_on("node-b", &image, "manifests/1").await?, 502);
    assert_eq!(world.status_on("node-b", &image, &by_digest).await?, 403);

    world.api.delete(KIND, &name).await?;
    world.cache.controller.start().await?;
    world.api.until_cached(&image).await.map(drop)
}
