//! What a wave must show before the next one starts.

use anyhow::Result;
use jiff::Timestamp;
use kuik_tests::{
    api::{condition, text},
    consistently, eventually,
};
use serde_json::{Value, json};

use super::{
    SET, World, is_ready_with, map, maps, set_sick, target, two_waves, widget, widget_health,
    widget_state, widgets,
};
use crate::assert_mentions;

#[tokio::test]
async fn an_empty_wave_holds_the_rollout_unless_it_is_optional() -> Result<()> {
    let world = World::start().await?;
    let clusters = json!([
        {"kind": "Secret", "selector": "env=canary"},
        {"kind": "Secret", "name": "west", "wave": 1},
    ]);
    world.publish("app", &[map("a", "1")]).await?;
    world.sync("app", clusters, json!({})).await?;
    let message = world.api.reason(SET, "app", "EmptyWave").await?;
    assert_mentions(message, &["wave 0 has no target"]);
    assert_eq!(world.api.kuik(&["status"]).await?.code, 1);
    consistently(2, "production waits", async || {
        Ok(maps(&world.west).await?.is_empty())
    })
    .await?;

    let optional = json!({"spec": {"waves": [{"wave": 0, "optional": true}]}});
    world.api.patch(SET, "app", optional).await?;
    world.api.reason(SET, "app", "Ready").await?;
    assert_eq!(maps(&world.west).await?, ["a"]);
    Ok(())
}

#[tokio::test]
async fn a_soak_outlives_a_restart_and_starts_again_after_a_break() -> Result<()> {
    let mut world = World::start().await?;
    let package = |state| [widgets(&["v1"]), widget(state)];
    let settings = json!({"healthCheckExprs": widget_health()});
    world.sync("app", two_waves(), settings).await?;
    world.roll_out("app", &package("old")).await?;
    let set_soak = |soak| json!({"spec": {"waves": [{"wave": 0, "soak": soak}]}});
    let since = |set: &Value| text(&target(set, "east")["attempt"]["healthySince"]).to_owned();

    world.api.patch(SET, "app", set_soak("1h")).await?;
    let digest = world.publish("app", &package("new")).await?;
    world.api.reason(SET, "app", "Soaking").await?;
    let first = since(&world.api.get(SET, "app").await?);
    world.controller.restart().await?;
    // The wave that waits is still kept in step with what it has.
    world.west.api.kubectl(&["delete", "widget/app"]).await?;
    eventually("drift is corrected", async || {
        Ok(widget_state(&world.west)
            .await
            .is_ok_and(|state| state == "old"))
    })
    .await?;
    assert_eq!(since(&world.api.get(SET, "app").await?), first);

    set_sick(&world.east, true).await?;
    world.says("app", &["current is false"]).await?;
    world.api.patch(SET, "app", set_soak("4s")).await?;
    let recovered = Timestamp::now();
    set_sick(&world.east, false).await?;
    let set = world
        .api
        .until(SET, "app", |set| is_ready_with(set, &digest))
        .await?;
    let followed: Timestamp = text(&target(&set, "west")["history"][0]["appliedAt"]).parse()?;
    assert!(followed.as_second() >= recovered.as_second() + 4, "{set}");
    Ok(())
}

#[tokio::test]
async fn an_approval_is_for_one_revision() -> Result<()> {
    let world = World::start().await?;
    let settings = |value| json!({"values": [{"name": "value", "value": value}]});
    let west_value =
        async || anyhow::Ok(world.west.api.get("ConfigMap", "a").await?["data"]["value"].take());
    // The status gives the whole command.
    let waiting_command = async |generation: i64| {
        let is_waiting = |set: &Value| {
            set["status"]["observedGeneration"] == generation
                && condition(set, "Ready")["reason"] == "WaitingForApproval"
        };
        let set = world.api.until(SET, "app", is_waiting).await?;
        let message = text(&condition(&set, "Ready")["message"]);
        let words = message.split(' ').skip_while(|word| *word != "approve");
        anyhow::Ok(words.map(String::from).collect::<Vec<_>>())
    };
    let run = async |words: &[String]| {
        world
            .release(&words.iter().map(String::as_str).collect::<Vec<_>>())
            .await
    };

    world.publish("app", &[map("a", "${value}")]).await?;
    let mut first = settings("1");
    first["waves"] = json!([{"wave": 1, "approval": true}]);
    world.sync("app", two_waves(), first).await?;
    let approve_first = waiting_command(1).await?;
    assert!(maps(&world.west).await?.is_empty());
    assert_eq!(world.api.kuik(&["status"]).await?.code, 1);
    run(&approve_first).await?;
    world.api.reason(SET, "app", "Ready").await?;

    world
        .api
        .patch(SET, "app", json!({"spec": settings("2")}))
        .await?;
    let approve_second = waiting_command(2).await?;
    assert!(run(&approve_first).await.is_err());
    consistently(2, "west waits", async || Ok(west_value().await? == "1")).await?;
    let waiting = world
        .controller
        .metric("kuik_remote_sync_targets", "waiting");
    assert_eq!(waiting.await?, 1.0);
    run(&approve_second).await?;
    eventually("west follows", async || Ok(west_value().await? == "2")).await?;
    Ok(())
}
