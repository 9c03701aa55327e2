//! `minimumAge` is the age of a tag's content.

use anyhow::Result;
use jiff::{SignedDuration, Timestamp};
use kuik_tests::{api::text, image::Image, objects::with};
use serde_json::{Value, json};

use super::{POLICY, REPOSITORY, World, policy, repository};

impl World {
    /// Lets two hours pass for a tag, while the controller is down.
    async fn let_age(&mut self, tag: &str) -> Result<()> {
        let is_seen = |policy: &Value| policy["status"]["firstSeen"][tag].is_string();
        self.api.until(POLICY, "app", is_seen).await?;
        self.controller.stop().await?;
        let long_ago = Timestamp::now() - SignedDuration::from_hours(2);
        let patch = json!({"status": {"firstSeen": {tag: long_ago.to_string()}}});
        self.api
            .patch(POLICY, "default/app/status", patch)
            .await
            .map(drop)
    }

    async fn status_after_restart(&mut self) -> Result<Value> {
        self.controller.start().await?;
        Ok(self.reconcile(POLICY, "app").await?["status"].take())
    }
}

#[tokio::test]
async fn a_tag_that_is_pushed_again_waits_again() -> Result<()> {
    let mut world = World::start(&["1.0.0"]).await?;
    let aged = with(policy("app", "app", "*"), "/spec/minimumAge", "1h");
    let aged = with(aged, "/spec/digestReflectionPolicy", "Always");
    world.api.create(repository("app", &world.app())).await?;
    world.api.create(with(aged, "/spec/interval", "1h")).await?;
    world.let_age("1.0.0").await?;
    let announced = world.status_after_restart().await?["latestRef"].take();
    assert_eq!(announced["digest"], Image::new("1.0.0").digest.as_str());

    let rebuilt = Image::new("rebuilt");
    world.upstream.push("app:1.0.0", &rebuilt).await?;
    let waiting = world.reconcile(POLICY, "app").await?["status"].take();
    assert_eq!(waiting["latestRef"], announced);
    assert_eq!(waiting["heldBack"]["tag"], "1.0.0");
    assert_eq!(
        world.status_after_restart().await?["heldBack"],
        waiting["heldBack"]
    );
    world.let_age("1.0.0").await?;
    let announced = world.status_after_restart().await?["latestRef"].take();
    assert_eq!(announced["digest"], rebuilt.digest.as_str());

    // This tag is replaced just before it comes of age, while nothing is watching.
    world.publish("1.1.0").await?;
    world.reconcile(REPOSITORY, "app").await?;
    world.let_age("1.1.0").await?;
    world
        .upstream
        .push("app:1.1.0", &Image::new("swapped"))
        .await?;
    let status = world.status_after_restart().await?;
    assert_eq!(status["latestRef"], announced);
    let until: Timestamp = text(&status["heldBack"]["until"]).parse()?;
    assert!(until > Timestamp::now() + SignedDuration::from_mins(50));
    Ok(())
}
