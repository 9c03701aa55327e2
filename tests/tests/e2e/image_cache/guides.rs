//! Follows the manual's guides for the image cache, with the flags that we ship.

use std::fs;

use anyhow::Result;
use kuik_tests::{
    Mode,
    api::Api,
    cache::object_name,
    image::{Image, noise},
    manual::Guide,
    objects::{pod, pod_spec, pulled_always, with, workload},
};
use serde_json::Value;

use super::World;

fn deployment(name: &str, image: &str) -> Value {
    workload("Deployment", name, pod_spec(&[image]))
}

impl World {
    async fn for_a_guide(flags: &[&str]) -> Result<Self> {
        let mut world = Self::prepare_as_shipped().await?;
        world.cache.controller.command.args(flags);
        Mode::OnFailure.set_up_nodes(&world)?;
        world.launch().await?;
        Ok(world)
    }

    fn guide(&self, page: &str, more: &[(&str, &str)]) -> Result<Guide> {
        let host = &self.front.host;
        let in_object_names = format!("{}-", host.replace(':', "-"));
        let mut replacements = more.to_vec();
        let text = fs::read_to_string(kuik_tests::workspace().join("docs").join(page))?;
        for (example, actual) in [
            ("registry.example-", &in_object_names),
            ("registry.example", host),
        ] {
            if text.contains(example) {
                replacements.push((example, actual));
            }
        }
        Guide::read(&self.api, page, &replacements)
    }

    /// Runs the Deployment `web`, and gives its image once that is cached.
    async fn run_web(&self, tag: &str, content: &Image) -> Result<String> {
        let image = self.publish(&format!("shop/web:{tag}"), content).await?;
        self.api.create(deployment("web", &image)).await?;
        self.api.until_cached(&image).await?;
        let rollout = ["rollout", "status", "deployment/web"];
        self.api.kubectl(&rollout).await?;
        Ok(image)
    }
}

#[tokio::test]
async fn a_registry_is_down() -> Result<()> {
    let world = World::for_a_guide(&[]).await?;
    let api = &world.api;
    let guide = world.guide("outage.md", &[])?;
    let web = world.run_web("1", &Image::new("web")).await?;
    let billing = world
        .publish("shop/billing:3", &Image::new("billing"))
        .await?;
    let saved = guide.directory.join("billing.tar").display().to_string();
    world
        .sandbox
        .run("crane", &["pull", &billing, &saved])
        .await?;

    world.upstream.stop();
    api.create(deployment("billing", &billing)).await?;
    api.create(pulled_always(pod("rescued", "node-a", &[&web])))
        .await?;
    api.phase("Pod", "rescued", "Running").await?;
    api.delete("Pod", "rescued").await?;
    for step in 1..=3 {
        guide.follow(api, step).await?;
    }
    world.upstream.resume().await?;
    guide.follow(api, 4).await
}

#[tokio::test]
async fn an_image_was_deleted_upstream() -> Result<()> {
    let world = World::for_a_guide(&["--upstream-check-interval=2s"]).await?;
    let over_http = "skopeo copy --insecure-policy --dest-tls-verify=false";
    let own_names = [
        ("mirror.example", &*world.mirror.host),
        ("skopeo copy", over_http),
    ];
    let guide = world.guide("deleted-image.md", &own_names)?;
    let content = Image::new("web");
    world.run_web("1", &content).await?;
    world.upstream.delete("shop/web", &content).await?;
    for step in 1..=4 {
        guide.follow(&world.api, step).await?;
    }
    let copy = format!("{}/shop/web:1", world.mirror.host);
    let copied = world.sandbox.run("crane", &["digest", &copy]).await?;
    assert_eq!(copied, content.digest.as_str());
    Ok(())
}

#[tokio::test]
async fn an_image_is_withdrawn() -> Result<()> {
    let world = World::for_a_guide(&[]).await?;
    let bad = Image::new("miner");
    let guide = world.guide(
        "withdrawing.md",
        &[("3b1f0c9a7d42", &bad.digest.hex()[..12])],
    )?;
    world.run_web("1.4", &bad).await?;
    world.publish("shop/web:1.3", &Image::new("good")).await?;
    for step in 1..=3 {
        guide.follow(&world.api, step).await?;
    }
    assert!(!world.cache.stores(&bad.layers[0]));
    Ok(())
}

#[tokio::test]
async fn a_cluster_is_rebuilt() -> Result<()> {
    let mut world = World::for_a_guide(&[]).await?;
    let guide = world.guide("recovery.md", &[])?;
    let image = world.run_web("1", &Image::new("web")).await?;
    let manifest = deployment("web", &image).to_string();
    fs::write(guide.directory.join("workloads.yaml"), manifest)?;

    world.upstream.stop();
    world.lose_cluster().await?;
    world.launch().await?;
    for step in 3..=4 {
        guide.follow(&world.api, step).await?;
    }
    Ok(())
}

#[tokio::test]
async fn it_is_run_for_several_tenants() -> Result<()> {
    let world = World::for_a_guide(&["--namespace-limit=500k"]).await?;
    let api = &world.api;
    let guide = world.guide("tenants.md", &[("30Gi", "2M")])?;
    for (namespace, name, size) in [("shop", "web", 1000), ("ml", "model", 600_000)] {
        let content = Image::with_layers(vec![noise(name, size)]);
        let image = world
            .publish(&format!("{namespace}/{name}:1"), &content)
            .await?;
        api.namespace(namespace).await?;
        api.create(with(
            deployment(name, &image),
            "/metadata/namespace",
            namespace,
        ))
        .await?;
    }
    let model = format!("{}/ml/model:1", world.front.host);
    api.reason("CachedImage", &object_name(&model), "NamespaceLimit")
        .await?;
    for step in 2..=4 {
        guide.follow(api, step).await?;
    }
    let kubeconfig = world.plane.kubeconfig_of("ml", "default").await?;
    let tenant = Api::connect(&world.sandbox, kubeconfig).await?;
    guide.follow(&tenant, 5).await
}
