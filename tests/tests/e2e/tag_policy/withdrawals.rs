//! A policy does not choose what is withdrawn. No other controller is installed.

use anyhow::Result;
use kuik_tests::{
    api::condition,
    image::Image,
    objects::with,
    withdrawal::{KIND, withdraw},
};
use serde_json::Value;

use super::{POLICY, REPOSITORY, World, policy, repository};
use crate::assert_mentions;

#[tokio::test]
async fn a_policy_falls_back_past_every_tag_of_it_and_returns_when_it_is_lifted() -> Result<()> {
    let world = World::start(&["1.0.0", "1.1.0"]).await?;
    let api = &world.api;
    world
        .upstream
        .tag("app", &Image::new("1.1.0"), &["1.2.0"])
        .await?;
    let with_digest = with(
        policy("digest", "app", "*"),
        "/spec/digestReflectionPolicy",
        "IfNotPresent",
    );
    for object in [
        repository("app", &world.app()),
        policy("tag", "app", "*"),
        with_digest,
        policy("only", "app", ">=1.1.0"),
    ] {
        api.create(object).await?;
    }
    for name in ["tag", "digest", "only"] {
        world.chooses(name, "1.2.0").await?;
    }

    let name = withdraw(api, &format!("{}:1.1.0", world.app())).await?;
    for name in ["tag", "digest"] {
        let status = world.chooses(name, "1.0.0").await?;
        assert_mentions(&status["conditions"], &["withdrawn: 1.2.0"]);
    }
    let has_no_choice = |policy: &Value| policy["status"]["latestRef"].is_null();
    let only = api.until(POLICY, "only", has_no_choice).await?;
    assert_eq!(condition(&only, "Ready")["status"], "False");
    assert_mentions(condition(&only, "Ready"), &["withdrawn"]);

    // An outage takes no good choice away.
    world.upstream.stop();
    world.reconcile(REPOSITORY, "app").await?;
    for name in ["tag", "digest"] {
        let after_outage = world.reconcile(POLICY, name).await?;
        assert_eq!(after_outage["status"]["latestRef"]["tag"], "1.0.0");
    }
    world.upstream.resume().await?;
    world.reconcile(REPOSITORY, "app").await?;

    api.delete(KIND, &name).await?;
    for name in ["tag", "digest", "only"] {
        world.chooses(name, "1.2.0").await?;
    }
    Ok(())
}
