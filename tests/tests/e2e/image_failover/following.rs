//! A copy follows its tag whoever has made it, and no pod gets other content in silence.

use anyhow::Result;
use kuik_tests::{
    api::{condition, items, text},
    image::Image,
    objects::{object, pod_spec, with},
};
use serde_json::{Value, json};

use super::{SOURCE, World, source};
use crate::assert_mentions;

impl World {
    async fn apply_again(
        &self,
        source: &Value,
        meanwhile: impl AsyncFnOnce() -> Result<()>,
    ) -> Result<()> {
        self.api.delete(SOURCE, "all").await?;
        self.api.gone(SOURCE, "all").await?;
        meanwhile().await?;
        self.api.create(source.clone()).await.map(drop)
    }
}

#[tokio::test]
async fn a_new_source_takes_up_the_copies_of_an_old_one_and_no_tag_of_anyone_else() -> Result<()> {
    let world = World::start(&[]).await?;
    let [first, second, third, theirs] = ["first", "second", "third", "theirs"].map(Image::new);
    let names = ["ours:1", "replaced:1", "rolled-back:1", "by-hand:1"];
    world.mirror.push("by-hand:1", &first).await?;
    for name in names {
        world.name_in_template(name, &first).await?;
    }
    let source = world.filling(&world.upstream.host, json!({"interval": "1s"}));
    world.api.create(source.clone()).await?;
    world.filled("Copied").await?;
    world.upstream.push("rolled-back:1", &second).await?;
    let name = format!("{}/rolled-back:1", world.second.host);
    let has_followed =
        |source: &Value| source["status"]["copies"][&name]["digest"] == second.digest.as_str();
    world.api.until(SOURCE, "all", has_followed).await?;

    let meanwhile = async || {
        world.mirror.push("replaced:1", &theirs).await?;
        world.mirror.push("rolled-back:1", &first).await?;
        for name in names {
            world.upstream.push(name, &third).await?;
        }
        Ok(())
    };
    world.apply_again(&source, meanwhile).await?;
    world.until_in_mirror("ours:1", Some(&third.digest)).await?;
    let has_three = |source: &Value| items(&source["status"]["unfilled"]).len() == 3;
    world.api.until(SOURCE, "all", has_three).await?;
    for (name, content) in names[1..].iter().zip([&theirs, &first, &first]) {
        assert_eq!(
            world.in_mirror(name).await?.as_ref(),
            Some(&content.digest),
            "{name}"
        );
    }
    let failing = world
        .controller
        .metric("kuik_image_failover_failing_sources", "Filled");
    assert_eq!(failing.await?, 1.0);
    Ok(())
}

#[tokio::test]
async fn a_copy_follows_its_tag_after_its_workload_was_switched_to_it() -> Result<()> {
    let world = World::start(&[]).await?;
    let [first, second, third] = ["first", "second", "third"].map(Image::new);
    world
        .deploy("web", &world.upstream.push("web:1", &first).await?)
        .await?;
    let source = world.filling(&world.upstream.host, json!({"interval": "1s"}));
    let source = with(source, "/spec/strategy", "Workload");
    world.api.create(source.clone()).await?;
    world.filled("Copied").await?;

    world.upstream.stop();
    world.scale("web", 2).await?;
    world
        .running("web", 2, &format!("{}/web:1", world.second.host))
        .await?;
    let is_done = |deployment: &Value| deployment["status"]["replicas"] == 2;
    world.api.until("Deployment", "web", is_done).await?;
    // The earlier revision would keep the original in use.
    world
        .api
        .patch(
            "Deployment",
            "web",
            json!({"spec": {"revisionHistoryLimit": 0}}),
        )
        .await?;
    world.upstream.resume().await?;
    world.upstream.push("web:1", &second).await?;
    world.until_in_mirror("web:1", Some(&second.digest)).await?;

    world
        .apply_again(&source, async || {
            world.upstream.push("web:1", &third).await.map(drop)
        })
        .await?;
    world.until_in_mirror("web:1", Some(&third.digest)).await?;
    let counts_it =
        |source: &Value| condition(source, "Filled")["message"] == "each of 1 copies is in place";
    world.api.until(SOURCE, "all", counts_it).await.map(drop)
}

#[tokio::test]
async fn an_alternate_with_stale_content_is_not_used_unless_allowed_and_then_with_a_warning()
-> Result<()> {
    let mut world = World::start(&[]).await?;
    let current = Image::new("current");
    let web = world.publish("web").await?;
    let cron = world.publish("cron").await?;
    let image = world.upstream.push("web:1", &current).await?;
    let nightly = world.upstream.push("cron:1", &current).await?;
    world.deploy("web", &image).await?;
    let job = json!({"template": {"spec": with(pod_spec(&[&nightly]), "/restartPolicy", "Never")}});
    let never = json!({"schedule": "0 0 30 2 *", "jobTemplate": {"spec": job}});
    world
        .api
        .create(object("batch/v1", "CronJob", "cron", never))
        .await?;
    world
        .api
        .create(source("all", &[&web[..2], &cron[..2]], json!({})))
        .await?;
    let has_both = |source: &Value| items(&source["status"]["uncovered"]).len() == 2;
    world.api.until(SOURCE, "all", has_both).await?;

    // The only pod is replaced in an outage, in which the controller has started anew.
    world.upstream.stop();
    world.controller.kill();
    let old = world.running("web", 1, &image).await?;
    world
        .api
        .kubectl(&["delete", "pod", text(&old[0]["metadata"]["name"])])
        .await?;
    world.controller.start().await?;
    world.blocked("all", &["other content"]).await?;

    let allow = json!({"spec": {"allowDifferentContent": true}});
    world.api.patch(SOURCE, "all", allow).await?;
    let moved = world.running("web", 1, &format!("{}:1", web[1])).await?;
    let warning = world
        .api
        .event(text(&moved[0]["metadata"]["name"]), "OtherContent")
        .await?;
    assert_mentions(
        warning,
        &[current.digest.as_str(), Image::new("web").digest.as_str()],
    );
    Ok(())
}
