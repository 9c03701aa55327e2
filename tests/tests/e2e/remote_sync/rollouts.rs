//! Outages, waves, pruning, drift and deletion.

use std::time::Duration;

use anyhow::Result;
use kuik_tests::{
    api::items,
    consistently, eventually,
    front::Fault,
    objects::{object, with},
    webhook,
};
use serde_json::{Value, json};

use super::{SET, World, map, maps, secrets, summary, target, widgets};

#[tokio::test]
async fn a_dead_target_delays_nobody_catches_up_and_can_be_given_up_on() -> Result<()> {
    let mut world = World::start().await?;
    world.west.stop();
    let digest = world.publish("app", &[map("a", "1")]).await?;
    world
        .sync(
            "app",
            secrets(&["west", "east"]),
            json!({"deletionPolicy": "Delete"}),
        )
        .await?;
    world
        .api
        .until(SET, "app", |set| {
            summary(target(set, "east")) == "True Applied, True Ready"
        })
        .await?;
    let set = world.says("app", &["Secret west", "cannot reach"]).await?;
    let aggregated = &set["status"]["aggregated"];
    assert_eq!(
        [
            &aggregated["total"],
            &aggregated["applied"],
            &aggregated["ready"]
        ],
        [2, 1, 1]
    );
    assert_eq!(
        [summary(aggregated), summary(target(&set, "west"))],
        ["False Error, False UpdateInProgress"; 2]
    );
    assert_eq!(
        (
            &target(&set, "east")["digest"],
            &target(&set, "west")["digest"]
        ),
        (&json!(digest), &Value::Null)
    );
    world.west.resume().await?;
    world.api.reason(SET, "app", "Ready").await?;

    // The same cluster under another name keeps its objects.
    let uid = world.east.api.get("ConfigMap", "a").await?["metadata"]["uid"].take();
    world
        .api
        .create(with(
            world.api.get("Secret", "east").await?,
            "/metadata",
            json!({"name": "renamed"}),
        ))
        .await?;
    world
        .api
        .patch(
            SET,
            "app",
            json!({"spec": {"clusterRefs": secrets(&["renamed"])}}),
        )
        .await?;
    world
        .api
        .until(SET, "app", |set| {
            items(&set["status"]["targets"]).len() == 1
        })
        .await?;
    assert_eq!(
        (
            world.east.api.get("ConfigMap", "a").await?["metadata"]["uid"].take(),
            maps(&world.west).await?
        ),
        (uid, vec![])
    );

    world
        .api
        .patch(
            SET,
            "app",
            json!({"spec": {"clusterRefs": secrets(&["renamed", "west"])}}),
        )
        .await?;
    world.api.reason(SET, "app", "Ready").await?;
    world.west.stop();
    let finalizers = [
        "config.porch.kpt.dev/finalizer",
        "config.cloud.google.com/finalizer",
    ];
    world
        .api
        .patch(SET, "app", json!({"metadata": {"finalizers": finalizers}}))
        .await?;
    world.api.delete(SET, "app").await?;
    world
        .says("app", &["Secret west", "deletionPolicy to Orphan"])
        .await?;
    world.east.api.gone("ConfigMap", "a").await?;
    world
        .api
        .patch(SET, "app", json!({"spec": {"deletionPolicy": "Orphan"}}))
        .await?;
    world.api.gone(SET, "app").await?;
    assert_eq!(
        world.api.get("ConfigMap", "kuik-remote-sync/").await?["items"],
        json!([])
    );
    Ok(())
}

#[tokio::test]
async fn only_its_own_objects_are_pruned_and_drift_is_corrected() -> Result<()> {
    let world = World::start().await?;
    let east = &world.east.api;
    let widget = |version| {
        object(
            &format!("example.com/{version}"),
            "Widget",
            "moved",
            json!({}),
        )
    };
    let kept = with(
        map("kept", "1"),
        "/metadata/annotations",
        json!({"cli-utils.sigs.k8s.io/on-remove": "keep"}),
    );
    let mut exported = world.api.create(map("exported", "1")).await?;
    exported["status"] = json!({"made": "up"});
    east.create(map("foreign", "1")).await?;
    world
        .sync("app", secrets(&["east", "west"]), json!({"prune": true}))
        .await?;
    world
        .roll_out(
            "app",
            &[
                widgets(&["v1", "v2"]),
                widget("v1"),
                kept,
                exported.clone(),
                map("removed", "1"),
                map("replaced", "1"),
            ],
        )
        .await?;
    let moved = async || {
        east.kubectl(&["get", "widget/moved", "-o=jsonpath={.metadata.uid}"])
            .await
    };
    let uid = moved().await?;

    world
        .api
        .patch(SET, "app", json!({"spec": {"suspend": true}}))
        .await?;
    world
        .api
        .until(SET, "app", |set| {
            summary(&set["status"]).ends_with("True Suspended")
        })
        .await?;
    east.delete("ConfigMap", "replaced").await?;
    east.create(map("replaced", "theirs")).await?;
    east.patch(
        "ConfigMap",
        "exported",
        json!({"data": {"value": "drifted"}}),
    )
    .await?;
    let next = [widgets(&["v1", "v2"]), widget("v2"), exported];
    world.publish("app", &next).await?;
    consistently(2, "it is suspended", async || {
        Ok(east.get("ConfigMap", "exported").await?["data"]["value"] == "drifted")
    })
    .await?;
    world
        .api
        .patch(SET, "app", json!({"spec": {"suspend": false}}))
        .await?;
    world.roll_out("app", &next).await?;
    assert_eq!(
        (maps(&world.east).await?, moved().await?),
        (
            ["exported", "foreign", "kept", "replaced"]
                .map(String::from)
                .into(),
            uid
        )
    );
    east.patch(
        "ConfigMap",
        "exported",
        json!({"data": {"value": "drifted"}}),
    )
    .await?;
    east.until("ConfigMap", "exported", |map| map["data"]["value"] == "1")
        .await?;

    world
        .publish("rival", &[map("exported", "rival"), map("own", "1")])
        .await?;
    world.sync("rival", secrets(&["east"]), json!({})).await?;
    world
        .says(
            "rival",
            &["ConfigMap default/exported", "conflict", "default/app"],
        )
        .await?;
    let before = east.get("ConfigMap", "exported").await?;
    consistently(2, "they do not fight", async || {
        Ok(east.get("ConfigMap", "exported").await? == before)
    })
    .await?;
    world.api.delete(SET, "app").await?;
    world.api.reason(SET, "rival", "Ready").await?;
    assert_eq!(
        maps(&world.west).await?,
        ["exported", "kept"],
        "by default, objects outlive their resource"
    );
    Ok(())
}

#[tokio::test]
async fn kill_9_between_apply_and_inventory_orphans_nothing() -> Result<()> {
    let mut world = World::start().await?;
    // A webhook holds up the apply of one object, so the kill comes after its sibling's and before
    // the pass ends.
    let slow = webhook::register(
        &world.east.api,
        "slow",
        "configmaps",
        Duration::from_secs(30),
    )
    .await?;
    slow.when(|seen| {
        let review: Value = serde_json::from_slice(&seen.body).ok()?;
        if review["request"]["dryRun"] != true {
            return Fault::hang();
        }
        webhook::admit(review)
    });
    world
        .sync("app", secrets(&["east", "west"]), json!({"prune": true}))
        .await?;
    world.roll_out("app", &[map("base", "1")]).await?;

    world
        .publish(
            "app",
            &[
                map("base", "1"),
                map("fleeting", "1"),
                with(map("held", "1"), "/metadata/labels/slow", "yes"),
            ],
        )
        .await?;
    eventually("the held apply", async || {
        Ok(!slow.seen("").is_empty() && maps(&world.east).await? == ["base", "fleeting"])
    })
    .await?;
    world.controller.kill();
    world.publish("app", &[map("base", "2")]).await?;
    world.controller.start().await?;
    world.roll_out("app", &[map("base", "2")]).await?;
    assert_eq!(
        [maps(&world.east).await?, maps(&world.west).await?],
        [["base"]; 2]
    );
    Ok(())
}

#[tokio::test]
async fn a_failing_canary_keeps_the_next_wave_on_the_old_digest() -> Result<()> {
    let mut world = World::start().await?;
    let widget = |ready: &str| {
        with(
            object("example.com/v1", "Widget", "app", json!({})),
            "/metadata/labels/ready",
            ready,
        )
    };
    world
        .sync(
            "app",
            json!([
                {"kind": "Secret", "name": "west", "wave": 1},
                {"kind": "Secret", "name": "east"},
            ]),
            json!({}),
        )
        .await?;
    world
        .roll_out("app", &[widgets(&["v1"]), widget("old")])
        .await?;
    let old = world.api.get(SET, "app").await?["status"]["digest"].take();

    let east = world.east.api.clone();
    let report = async |status: &str| {
        let patch = json!({
            "status": {
                "conditions": [{"type": "Ready", "status": status, "message": "it crashes"}],
            },
        });
        east.kubectl(&[
            "patch",
            "widget/app",
            "--type=merge",
            "-p",
            &patch.to_string(),
        ])
        .await
    };
    report("False").await?;
    let new = world
        .publish("app", &[widgets(&["v1"]), widget("new"), map("added", "1")])
        .await?;
    let set = world
        .says(
            "app",
            &["Widget default/app", "it crashes", "waiting for wave 0"],
        )
        .await?;
    assert_eq!(
        summary(target(&set, "east")),
        "True Applied, False WaitingForReady"
    );
    world.controller.restart().await?;
    let is_held = async || {
        Ok(
            target(&world.api.get(SET, "app").await?, "west")["digest"] == old
                && maps(&world.west).await?.is_empty(),
        )
    };
    consistently(3, "the second wave waits, also after a restart", is_held).await?;
    report("True").await?;
    world
        .api
        .until(SET, "app", |set| target(set, "west")["digest"] == new)
        .await
        .map(drop)
}
