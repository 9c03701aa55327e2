//! What a source's conditions say must be true of what a node would find.

use anyhow::Result;
use kuik_tests::{
    api::{condition, items, text},
    eventually,
    front::Fault,
    image::Image,
    objects::{object, pod, pod_spec, with, workload},
    sandbox,
};
use serde_json::{Value, json};

use super::{SOURCE, World, source};
use crate::assert_mentions;

/// Waits until exactly these images are uncovered, and gives the list.
async fn uncovered(world: &World, images: &[&str]) -> Result<Value> {
    let lists_them = |source: &Value| {
        let listed = items(&source["status"]["uncovered"]).iter();
        !condition(source, "Covered").is_null()
            && listed
                .map(|entry| text(&entry["image"]))
                .eq(images.iter().copied())
    };
    let mut source = world.api.until(SOURCE, "all", lists_them).await?;
    Ok(source["status"]["uncovered"].take())
}

#[tokio::test]
async fn an_alternate_that_lacks_a_part_of_the_image_does_not_count() -> Result<()> {
    let world = World::start(&[]).await?;
    let web = world.publish("web").await?;
    for registry in [&world.upstream, &world.mirror] {
        registry
            .push("web:1", &Image::multi_platform("web"))
            .await?;
    }
    let [primary, _, third] = web.each_ref().map(|repo| format!("{repo}:1"));
    world
        .second
        .when_asked_for("/manifests/sha256:", || Fault::status(404));
    world.third.when_asked_for("/blobs/", Fault::web_page);
    world.deploy("web", &primary).await?;
    let often = json!({"checkInterval": "1s"});
    world.api.create(source("all", &[&web], often)).await?;
    assert_mentions(
        uncovered(&world, &[&primary]).await?,
        &["does not serve all of it", "404", "corrupt"],
    );

    world.third.when(|_| None);
    uncovered(&world, &[]).await?;
    world.upstream.stop();
    world.scale("web", 2).await?;
    world.running("web", 1, &third).await?;
    assert_eq!(world.switches("all", 1).await?[0]["newImage"], third);
    Ok(())
}

#[tokio::test]
async fn workloads_without_pods_count_and_a_missing_copy_is_called_that() -> Result<()> {
    let world = World::start(&[]).await?;
    let web = world.publish("web").await?;
    let [cron, idle, running] = ["cron", "idle", "running"].map(|tag| format!("{}:{tag}", web[0]));
    world
        .upstream
        .push("web:running", &Image::new("web"))
        .await?;
    world
        .api
        .create(source("all", &[&web[..2]], json!({})))
        .await?;
    uncovered(&world, &[]).await?;

    let job = json!({"template": {"spec": with(pod_spec(&[&cron]), "/restartPolicy", "Never")}});
    let never = json!({"schedule": "0 0 30 2 *", "jobTemplate": {"spec": job}});
    world
        .api
        .create(object("batch/v1", "CronJob", "cron", never))
        .await?;
    let held = format!("{}:suspended", web[0]);
    let spec = with(pod_spec(&[&held]), "/restartPolicy", "Never");
    let suspended = json!({"suspend": true, "template": {"spec": spec}});
    world
        .api
        .create(object("batch/v1", "Job", "suspended", suspended))
        .await?;
    let at_zero = with(
        workload("Deployment", "idle", pod_spec(&[&idle])),
        "/spec/replicas",
        0,
    );
    world.api.create(at_zero).await?;
    uncovered(&world, &[&cron, &idle, &held]).await?;

    world.api.delete("Job", "suspended").await?;
    world.api.delete("CronJob", "cron").await?;
    world.api.delete("Deployment", "idle").await?;
    world.deploy("running", &running).await?;
    let entries = uncovered(&world, &[&running]).await?;
    assert_mentions(&entries[0]["message"], &["has not been copied"]);
    Ok(())
}

#[tokio::test]
async fn a_pod_that_goes_while_another_replica_leads_blocks_nothing() -> Result<()> {
    let mut world = World::start(&[]).await?;
    // These are Saffire's arguments.
    let metrics = world.sandbox.address()?;
    let insecure = format!("{},{}", world.insecure_flag(), world.second.host);
    let args = ["--metrics-addr", &metrics, "--enable-leader-election"];
    world.controller.process()?.terminate().await?;
    world.controller.replace_args(&args)?;
    world
        .controller
        .command
        .args([&insecure, "--lease-duration=4s"]);
    world.controller.start().await?;
    let scrape = sandbox::http().get(format!("http://{metrics}/metrics"));
    assert_mentions(scrape.send().await?.text().await?, &["kuik_leader"]);

    let web = world.publish("web").await?;
    world
        .api
        .create(source("all", &[&web[..2]], json!({})))
        .await?;
    let typo = format!("{}:typo", web[0]);
    world.api.create(pod("typo", "node-a", &[&typo])).await?;
    world.blocked("all", &["mistyped"]).await?;

    let lease = "kuik-image-failover/kuik-image-failover";
    let hand_over = async |seconds: u32| {
        let spec = json!({"holderIdentity": "another", "leaseDurationSeconds": seconds});
        world.api.patch("Lease", lease, json!({"spec": spec})).await
    };
    hand_over(3600).await?;
    let has_stepped_down = async || Ok(world.controller.metric("kuik_leader", "").await? == 0.0);
    eventually("it to step down", has_stepped_down).await?;
    world.api.delete("Pod", "typo").await?;
    world.api.gone("Pod", "typo").await?;
    hand_over(1).await?;

    let is_clear = |source: &Value| condition(source, "Blocked").is_null();
    world.api.until(SOURCE, "all", is_clear).await.map(drop)
}
