//! Namespaces share the store, and none can take it from the others.

use anyhow::{Context, Result};
use cache_client::route::EXPLAIN_ANNOTATION;
use kuik_tests::{
    api::{items, text},
    cache::object_name,
    eventually,
    front::Auth,
    image::{Image, noise},
    objects::{pod_spec, with, with_secret, workload},
};
use serde_json::{Value, json};

use super::{World, pod_in};
use crate::assert_mentions;

const LIMIT: &str = "kuik.enix.io/cache-limit";

impl World {
    /// Publishes an image with layers of these names and sizes, and names it in a pod.
    async fn use_in(
        &self,
        namespace: &str,
        name: &str,
        layers: &[(&str, usize)],
    ) -> Result<String> {
        let layers = layers.iter().map(|(seed, size)| noise(seed, *size));
        let image = self
            .publish(&format!("{name}:1"), &Image::with_layers(layers.collect()))
            .await?;
        self.api
            .create(pod_in(namespace, name, "elsewhere", &image))
            .await?;
        Ok(image)
    }

    async fn until_over_limit(&self, image: &str) -> Result<String> {
        self.api
            .reason("CachedImage", &object_name(image), "NamespaceLimit")
            .await
    }

    async fn set_limit(&self, namespace: &str, limit: &str) -> Result<Value> {
        let patch = json!({"metadata": {"annotations": {LIMIT: limit}}});
        self.api.patch("Namespace", namespace, patch).await
    }

    /// What `cache usage` says of a namespace.
    async fn usage_of(&self, namespace: &str) -> Result<Value> {
        let output = self.api.kuik(&["cache", "usage", "-o=json"]).await?;
        let report: Value = serde_json::from_str(&output.stdout).context(output.stderr)?;
        let found = items(&report["namespaces"])
            .iter()
            .find(|usage| usage["name"] == namespace);
        found.cloned().with_context(|| format!("{report}"))
    }

    /// What the webhook tells whoever may create this pod, with its image's name left out.
    async fn explanation(&self, pod: Value) -> Result<String> {
        let image = text(&pod["spec"]["containers"][0]["image"]).to_owned();
        let asking = with(
            pod,
            "/metadata/annotations",
            json!({EXPLAIN_ANNOTATION: ""}),
        );
        let admitted = self.api.dry_run(&asking).await?;
        Ok(text(&admitted["metadata"]["annotations"][EXPLAIN_ANNOTATION]).replace(&image, "IMAGE"))
    }
}

#[tokio::test]
async fn past_its_limit_a_namespace_is_told_and_its_pods_start_from_their_registry() -> Result<()> {
    let world = World::start(&["--namespace-limit=500k"]).await?;
    let api = &world.api;
    api.namespace("blog").await?;
    let base = ("base", 400_000);
    let web = world
        .use_in("default", "web", &[base, ("web", 50_000)])
        .await?;
    let blog = world
        .use_in("blog", "blog", &[base, ("blog", 10_000)])
        .await?;
    for (namespace, image, kilobytes) in [("default", &web, 250.0), ("blog", &blog, 210.0)] {
        api.until_cached(&blog).await?;
        api.until_cached(image).await?;
        let bytes = world.usage_of(namespace).await?["bytes"]
            .as_f64()
            .unwrap_or_default();
        // The rest is a manifest and a configuration.
        assert!(
            (0.0..2.0).contains(&(bytes / 1000.0 - kilobytes)),
            "{namespace} has {bytes}"
        );
        let metric = world
            .cache
            .controller
            .metric("kuik_image_cache_namespace_bytes", namespace);
        assert_eq!(metric.await?, bytes);
    }

    let content = Image::with_layers(vec![noise("large", 300_000)]);
    let large = world.publish("large:1", &content).await?;
    let deployment = workload("Deployment", "large", pod_spec(&[&large]));
    api.create(with(deployment, "/spec/replicas", 0)).await?;
    let digest = world
        .digest_run_by(pod_in("default", "starting", "node-a", &large))
        .await?;
    assert_eq!(digest, content.digest.as_str());
    world.until_over_limit(&large).await?;
    for name in ["large", "starting"] {
        assert_mentions(
            api.event(name, "NamespaceLimit").await?,
            &[&large, "may have"],
        );
    }
    let asking = pod_in("default", "asking", "elsewhere", &large);
    assert_mentions(world.explanation(asking).await?, &["at its limit"]);
    assert_eq!(world.usage_of("default").await?["refusedImages"], 1);
    assert_eq!(api.kuik(&["cache", "usage"]).await?.code, 1);

    world.set_limit("default", "plenty").await?;
    assert_mentions(
        api.event("default", "InvalidCacheLimit").await?,
        &["plenty"],
    );
    assert_eq!(world.usage_of("default").await?["limit"], 500_000);
    world.set_limit("default", "1Mi").await?;
    api.until_cached(&large).await?;
    assert_mentions(
        api.kuik(&["cache", "usage"]).await?.success()?,
        &["blog", "1.0 MiB"],
    );
    Ok(())
}

#[tokio::test]
async fn with_no_limit_set_one_namespace_leaves_room_and_a_slot_for_another() -> Result<()> {
    let flags = [
        "--store-limit=1M",
        "--max-concurrent-cached-image-reconciles=2",
    ];
    let world = World::start(&flags).await?;
    let api = &world.api;
    api.namespace("modest").await?;
    let released = world.front.hold("/greedy-");
    for number in 0..20 {
        let name = format!("greedy-{number}");
        world.use_in("default", &name, &[(&name, 49_000)]).await?;
    }
    eventually("its slots to be taken", async || {
        Ok(world.front.seen("/greedy-").len() >= 2)
    })
    .await?;
    let first = world.use_in("modest", "first", &[("first", 1000)]).await?;
    api.until_cached(&first).await?;

    released.cancel();
    eventually("the greedy namespace to reach its share", async || {
        let objects = api.list("CachedImage").await?;
        let ready = objects
            .iter()
            .filter(|object| object["status"]["phase"] == "Ready")
            .count();
        Ok(ready == 19 && world.usage_of("default").await?["refusedImages"] == 2)
    })
    .await?;
    let second = world
        .use_in("modest", "second", &[("second", 80_000)])
        .await?;
    api.until_cached(&second).await.map(drop)
}

#[tokio::test]
async fn a_tenant_cannot_tell_another_s_image_from_one_that_nobody_has() -> Result<()> {
    let mut world = World::prepare_as_shipped().await?;
    world.launch().await?;
    let api = &world.api;
    api.namespace("curious").await?;
    world.front.require(Auth::Basic("sesame"));
    world.set_password("their-secret", "sesame").await?;
    let theirs = world.publish("theirs:1", &Image::new("theirs")).await?;
    let unused = world.publish("unused:1", &Image::new("unused")).await?;
    let owner = with_secret(
        pod_in("default", "owner", "node-a", &theirs),
        "their-secret",
    );
    world.run_pod(owner).await?;

    let ask = async |image: &str| {
        world
            .explanation(pod_in("curious", "asking", "elsewhere", image))
            .await
    };
    assert_eq!(ask(&theirs).await?, ask(&unused).await?);
    for (name, image) in [("theirs", &theirs), ("unused", &unused)] {
        api.create(pod_in("curious", name, "elsewhere", image))
            .await?;
    }
    let answer = eventually("the same answer about both", async || {
        let answer = ask(&unused).await?;
        anyhow::ensure!(
            answer.contains("pull secrets") && ask(&theirs).await? == answer,
            "{answer}"
        );
        Ok(answer)
    })
    .await?;
    assert!(!answer.contains("their-secret"));
    Ok(())
}
