//! A withdrawn image leaves the cache, and does not come back.

use std::time::Duration;

use anyhow::Result;
use kuik_core::Digest;
use kuik_tests::{
    Mode,
    api::{condition, text},
    bucket::Bucket,
    cache::object_name,
    consistently, eventually,
    image::{Image, noise},
    objects::{pod, pod_spec, with, workload},
    withdrawal::{self, KIND, REASON, until_reported, withdraw},
};
use serde_json::{Value, json};
use tokio::time::sleep;

use super::World;
use crate::assert_mentions;

const REMOVED: &str = "RemovedFromCache";

/// An image with a layer of its own, on a base that all have.
fn content(name: &str) -> Image {
    Image::with_layers(vec![noise("base", 1000), noise(name, 1000)])
}

impl World {
    /// Fails unless the proxy refuses a name, and says why.
    async fn expect_withheld(&self, image: &str, reference: &str) -> Result<()> {
        let reply = self.get(image, &format!("manifests/{reference}")).await?;
        assert_eq!(reply.status(), 403, "{image} {reference}");
        assert_mentions(reply.text().await?, &[REASON]);
        Ok(())
    }

    async fn until_withdrawn(&self, image: &str) -> Result<String> {
        let name = object_name(image);
        self.api.reason("CachedImage", &name, "Withdrawn").await
    }
}

#[tokio::test]
async fn it_goes_under_every_name_while_its_pod_and_a_shared_layer_stay() -> Result<()> {
    let world = World::start(&[]).await?;
    let api = &world.api;
    let bad = Image::index(vec![content("bad")]);
    let image = world.publish("app:1", &bad).await?;
    let alias = world.publish("other/name:2", &bad).await?;
    let good = world.publish("app:0", &content("good")).await?;
    world.run_pod(pod("web", "node-a", &[&image])).await?;
    world.use_image("old", &good, "Ready").await?;
    let at_zero = workload("Deployment", "alias", pod_spec(&[&alias]));
    api.create(with(at_zero, "/spec/replicas", 0)).await?;
    api.until_cached(&alias).await?;

    let preview = api.kuik(&["withdraw", &image, "--dry-run"]).await?;
    let parts = [
        "dry run",
        "default/web",
        "node-a",
        &alias,
        "Delete it there",
    ];
    assert_mentions(preview.success()?, &parts);
    assert!(api.list(KIND).await?.is_empty());

    let name = withdraw(api, &image).await?;
    until_reported(api, &name, REMOVED, "Removed").await?;
    let status = &until_reported(api, &name, "InUse", "PodsRunning").await?["status"];
    assert_eq!(status["pods"]["names"], json!(["default/web"]));
    assert_eq!(status["nodes"]["names"], json!(["node-a"]));
    let platform = &bad.children[0];
    for gone in [&bad.manifest, &platform.manifest, &platform.layers[1]] {
        assert!(!world.cache.stores(gone));
    }
    for (image, tag) in [(&image, "1"), (&alias, "2")] {
        assert_mentions(world.until_withdrawn(image).await?, &[&name, REASON]);
        for reference in [tag, bad.digest.as_str()] {
            world.expect_withheld(image, reference).await?;
        }
    }
    // A proxy keeps a platform's manifest for a second, and the pod may have pulled it within that.
    sleep(Duration::from_secs(1)).await;
    for image in [&image, &alias] {
        world
            .expect_withheld(image, platform.digest.as_str())
            .await?;
    }
    let problems = api.kuik(&["status"]).await?;
    assert_mentions(&problems.stdout, &[&name, "default/web"]);
    // What only a workload without pods names would otherwise keep `status` red for good.
    assert!(
        !problems.stdout.contains(&object_name(&alias)),
        "{problems:?}"
    );

    // The registry still has it, and a workload brings its object back.
    let layer = Digest::of(&platform.layers[1]);
    let downloads = world.front.seen(layer.as_str()).len();
    api.delete("CachedImage", &object_name(&alias)).await?;
    world.force_update(&object_name(&image)).await?;
    consistently(2, "it is not fetched again", async || {
        Ok(world.front.seen(layer.as_str()).len() == downloads
            && !world.cache.stores(&bad.manifest))
    })
    .await?;
    world.until_withdrawn(&alias).await?;
    let running = api.get("Pod", "web").await?;
    assert_eq!(running["status"]["containerStatuses"][0]["restartCount"], 0);

    world.upstream.stop();
    world.pull(&good).await?;
    world.upstream.resume().await?;
    api.delete(KIND, &name).await?;
    api.until_cached(&image).await?;
    assert_eq!(world.pull(&image).await?, bad.digest.as_str());
    Ok(())
}

#[tokio::test]
async fn no_pod_is_moved_to_it_and_a_mended_tag_is_cached_again() -> Result<()> {
    let mut world = World::prepare_as_shipped().await?;
    Mode::OnFailure.set_up_nodes(&world)?;
    world.launch().await?;
    let api = &world.api;
    let bad = world.publish("app:1", &content("bad")).await?;
    let good = world.publish("app:0", &content("good")).await?;
    world.use_image("user", &bad, "Ready").await?;
    world.use_image("other", &good, "Ready").await?;

    world.upstream.stop();
    withdraw(api, &bad).await?;
    world.until_withdrawn(&bad).await?;
    api.create(pod("bad", "node-a", &[&bad])).await?;
    world.digest_run_by(pod("good", "node-a", &[&good])).await?;
    consistently(2, "the pod keeps its name", async || {
        let pod = api.get("Pod", "bad").await?;
        Ok(pod["spec"]["containers"][0]["image"] == bad && pod["status"]["phase"] == "Pending")
    })
    .await?;
    assert_mentions(api.kuik(&["why", "bad"]).await?.stdout, &["withdrawn"]);

    world.upstream.resume().await?;
    world.publish("app:1", &content("mended")).await?;
    world.force_update(&object_name(&bad)).await?;
    let cached = api.until_cached(&bad).await?;
    assert_eq!(cached["status"]["digest"], content("mended").digest.hex());
    Ok(())
}

#[tokio::test]
async fn a_tag_that_moves_to_it_keeps_its_last_good_content() -> Result<()> {
    let world = World::start(&[]).await?;
    let image = world.publish("app:1", &content("good")).await?;
    world.use_image("web", &image, "Ready").await?;
    let from_git = withdrawal::manifest("bad", &content("bad").digest);
    world.api.create(from_git).await?;
    until_reported(&world.api, "bad", REMOVED, "Removed").await?;

    world.publish("app:1", &content("bad")).await?;
    assert_eq!(world.pull(&image).await?, content("good").digest.as_str());
    let refreshed = world.force_update(&object_name(&image)).await?;
    assert_eq!(condition(&refreshed, "Ready")["status"], "True");
    assert_eq!(condition(&refreshed, "UpToDate")["reason"], "Withdrawn");
    assert!(!world.cache.stores(&content("bad").manifest));
    Ok(())
}

async fn outlive(world: &mut World, bucket: Option<&Bucket>) -> Result<()> {
    world.launch_on(bucket).await?;
    let bad = world.publish("app:1", &content("bad")).await?;
    let good = world.publish("app:0", &content("good")).await?;
    world.use_image("bad", &bad, "Ready").await?;
    world.use_image("good", &good, "Ready").await?;
    let export = world.sandbox.path("export").display().to_string();
    world.api.kuik(&["export", &export]).await?.success()?;

    // It is withdrawn while the cache is down.
    world.cache.controller.stop().await?;
    let name = withdraw(&world.api, &bad).await?;
    world.cache.controller.start().await?;
    world.expect_withheld(&bad, "1").await?;
    until_reported(&world.api, &name, REMOVED, "Removed").await?;

    world.lose_cluster().await?;
    world.launch_on(bucket).await?;
    let api = &world.api;
    api.create(pod("bad", "elsewhere", &[&bad])).await?;
    assert_mentions(world.until_withdrawn(&bad).await?, &[&name, REASON]);
    world.expect_withheld(&bad, "1").await?;
    let restored = until_reported(api, &name, REMOVED, "Removed").await?;
    assert_eq!(restored["spec"]["reason"], REASON);

    let imported = api.kuik(&["import", &export, "-o=json"]).await?;
    assert_eq!(imported.code, 1, "{imported:?}");
    assert_mentions(imported.stdout, &[REASON, "imported"]);
    world.expect_withheld(&bad, "1").await?;
    api.until_cached(&good).await?;

    // The new cluster can lift what it has inherited.
    api.delete(KIND, &name).await?;
    api.until_cached(&bad).await?;
    assert!(api.list(KIND).await?.is_empty());
    Ok(())
}

#[tokio::test]
async fn it_outlives_a_restart_its_cluster_and_an_older_export_on_a_volume() -> Result<()> {
    let mut world = World::prepare_as_shipped().await?;
    outlive(&mut world, None).await?;
    eventually("its file to go", async || {
        Ok(world.cache.read_all("withdrawals")?.is_empty())
    })
    .await
    .map(drop)
}

#[tokio::test]
async fn it_outlives_a_restart_its_cluster_and_an_older_export_in_a_bucket() -> Result<()> {
    let mut world = World::prepare_as_shipped().await?;
    let bucket = Bucket::start(&world.sandbox).await?;
    outlive(&mut world, Some(&bucket)).await
}

#[tokio::test]
async fn a_reference_that_is_bad_unknown_or_ambiguous_withdraws_nothing() -> Result<()> {
    let world = World::start(&[]).await?;
    let api = &world.api;
    let image = world.publish("app:1", &content("old")).await?;
    world.use_image("web", &image, "Ready").await?;
    world.publish("app:1", &content("new")).await?;

    let [old, new] = ["old", "new"].map(|name| content(name).digest.to_string());
    let absent = image.replace("app:1", "app:typo");
    let cases: [(&str, &[&str]); 5] = [
        ("Not An Image", &["invalid value"]),
        ("sha256:abc", &["invalid value", "digest"]),
        (
            image.trim_end_matches(":1"),
            &["neither a tag nor a digest"],
        ),
        (&absent, &["nothing was withdrawn", "404"]),
        (&image, &["nothing was withdrawn", &old, &new]),
    ];
    for (reference, parts) in cases {
        let refused = api.kuik(&["withdraw", reference, "--reason=x"]).await?;
        assert_eq!(refused.code, 2, "{refused:?}");
        assert_mentions(refused.stderr, parts);
    }
    let by_tag = withdrawal::manifest("by-tag", &content("new").digest);
    let refused = api.create(with(by_tag, "/spec/image", image.clone())).await;
    assert_mentions(refused.unwrap_err(), &["must be a digest"]);
    assert!(api.list(KIND).await?.is_empty());

    // What a dry run prints can go to Git as it is.
    let pinned = format!("{image}@{new}");
    let args = ["withdraw", &pinned, "--reason=x", "--dry-run", "-o=yaml"];
    let printed: Value = serde_yaml::from_str(&api.kuik(&args).await?.success()?)?;
    let created = api.create(printed).await?;
    assert_eq!(
        withdraw(api, &new).await?,
        text(&created["metadata"]["name"])
    );
    assert_eq!(api.list(KIND).await?.len(), 1);
    Ok(())
}
