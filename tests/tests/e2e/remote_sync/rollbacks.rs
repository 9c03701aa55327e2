//! Going back to the last good revision, by hand and after a deadline.

use std::io::Read;

use anyhow::Result;
use base64::{Engine, prelude::BASE64_STANDARD};
use flate2::read::GzDecoder;
use kuik_tests::{
    api::{items, text},
    consistently, eventually,
    front::{Fault, Front},
    image::noise,
    objects::{secret, with},
};
use serde_json::{Value, json};

use super::{
    SET, World, is_ready_with, map, maps, secrets, set_sick, target, two_waves, widget,
    widget_health, widget_state, widgets,
};
use crate::assert_mentions;

const IS_BACK: &str = "every target is ready with its last good revision";

impl World {
    /// The Secrets in the controller's namespace.
    async fn stored_copies(&self) -> Result<Vec<Value>> {
        let listed = self.api.get("Secret", "kuik-remote-sync/").await?;
        Ok(items(&listed["items"]).to_vec())
    }
}

#[tokio::test]
async fn one_command_restores_the_package_and_its_values_after_a_restart_without_a_registry()
-> Result<()> {
    let mut world = World::start().await?;
    world
        .api
        .create(secret("login", json!({"password": "first-hunter2"})))
        .await?;
    let settings = json!({
        "prune": true,
        "valuesFrom": [{"kind": "Secret", "name": "login"}],
        "values": [{"name": "tier", "value": "gold"}],
    });
    // These take more than one Secret to store.
    let large = |name| map(name, &BASE64_STANDARD.encode(noise(name, 600_000)));
    let first = [
        map("app", "1 ${tier} ${password}"),
        large("large-1"),
        large("large-2"),
    ];
    world.sync("app", two_waves(), settings).await?;
    world.roll_out("app", &first).await?;
    assert!(
        world.release(&["rollback", "app"]).await.is_err(),
        "there is nothing before it"
    );

    let change = json!({"spec": {"suspend": true, "values": [{"name": "tier", "value": "lead"}]}});
    world.api.patch(SET, "app", change).await?;
    let rotated = json!({"stringData": {"password": "second-hunter2"}});
    world.api.patch("Secret", "login", rotated).await?;
    let second = [map("app", "2 ${tier} ${password}"), map("added", "1")];
    let digest = world.publish("app", &second).await?;
    world
        .api
        .patch(SET, "app", json!({"spec": {"suspend": false}}))
        .await?;
    world
        .api
        .until(SET, "app", |set| is_ready_with(set, &digest))
        .await?;
    eventually("the copies of both", async || {
        Ok(world.stored_copies().await?.len() == 6)
    })
    .await?;

    world.upstream.stop();
    world.controller.restart().await?;
    let said = world.release(&["rollback", "app"]).await?;
    assert_mentions(said, &["Secret east goes back", "Secret west goes back"]);
    world.says("app", &["rolled back by hand", IS_BACK]).await?;
    for plane in [&world.east, &world.west] {
        assert_eq!(maps(plane).await?, ["app", "large-1", "large-2"]);
        let value = plane.api.get("ConfigMap", "app").await?["data"]["value"].take();
        assert_eq!(value, "1 gold first-hunter2");
    }

    let mut stored = world.api.get(SET, "app").await?.to_string();
    stored += &world
        .api
        .get("ConfigMap", "kuik-remote-sync/")
        .await?
        .to_string();
    for copy in world.stored_copies().await? {
        for value in copy["data"]
            .as_object()
            .into_iter()
            .flat_map(|data| data.values())
        {
            let mut bytes = BASE64_STANDARD.decode(text(value))?;
            // Not every value is gzipped, or whole.
            let _ = GzDecoder::new(&*bytes.clone()).read_to_end(&mut bytes);
            stored += &String::from_utf8_lossy(&bytes);
        }
    }
    assert!(stored.contains("${password}") && !stored.contains("hunter2"));

    world.upstream.resume().await?;
    world.api.reason(SET, "app", "RolledBack").await?;
    world.release(&["retry", "app"]).await?;
    world
        .api
        .until(SET, "app", |set| is_ready_with(set, &digest))
        .await?;
    world.api.delete(SET, "app").await?;
    world.api.gone(SET, "app").await?;
    assert_eq!(world.stored_copies().await?.len(), 1, "only the key stays");
    Ok(())
}

#[tokio::test]
async fn a_revision_that_fails_is_taken_back_and_not_tried_again_until_it_changes() -> Result<()> {
    let mut world = World::start().await?;
    let settings =
        json!({"prune": true, "rollbackAfter": "2s", "healthCheckExprs": widget_health()});
    world.sync("app", two_waves(), settings).await?;
    world
        .roll_out("app", &[widgets(&["v1"]), widget("old")])
        .await?;

    world
        .publish(
            "app",
            &[widgets(&["v1"]), widget("broken"), map("added", "1")],
        )
        .await?;
    world
        .says(
            "app",
            &["has failed on Secret east", "Widget default/app", IS_BACK],
        )
        .await?;
    world.controller.restart().await?;
    consistently(3, "both clusters have the old revision", async || {
        let states = [
            widget_state(&world.east).await?,
            widget_state(&world.west).await?,
        ];
        Ok(states == ["old"; 2] && maps(&world.east).await?.is_empty())
    })
    .await?;

    // The next revision is sound, and it is the second cluster that is sick.
    set_sick(&world.west, true).await?;
    let digest = world
        .publish("app", &[widgets(&["v1"]), widget("new")])
        .await?;
    world.says("app", &["has failed on Secret west"]).await?;
    eventually("west goes back", async || {
        Ok(widget_state(&world.west).await? == "old")
    })
    .await?;
    assert_eq!(widget_state(&world.east).await?, "new");
    set_sick(&world.west, false).await?;
    world.says("app", &[IS_BACK]).await?;
    world.release(&["retry", "app"]).await?;
    world
        .api
        .until(SET, "app", |set| is_ready_with(set, &digest))
        .await?;

    // A cluster that cannot be reached says nothing of a revision.
    world.east.stop();
    let digest = world
        .publish("app", &[widgets(&["v1"]), widget("newer")])
        .await?;
    world.says("app", &["cannot reach"]).await?;
    consistently(4, "nothing more has failed", async || {
        Ok(items(&world.api.get(SET, "app").await?["status"]["failed"]).len() == 1)
    })
    .await?;
    world.east.resume().await?;
    world
        .api
        .until(SET, "app", |set| is_ready_with(set, &digest))
        .await
        .map(drop)
}

#[tokio::test]
async fn a_label_that_breaks_its_cluster_is_taken_back_and_old_copies_go() -> Result<()> {
    let world = World::start().await?;
    let label = async |state: &str| {
        let patch = with(json!({}), "/metadata/labels/state", state);
        world.api.patch("Secret", "east", patch).await
    };
    let settings = json!({
        "rollbackAfter": "1s",
        "healthCheckExprs": widget_health(),
        "values": [{"name": "state", "targetLabel": "state"}],
    });
    let package = |number: u8| {
        [
            widgets(&["v1"]),
            widget("${state}"),
            map("a", &number.to_string()),
        ]
    };
    label("fine").await?;
    world.sync("app", secrets(&["east"]), settings).await?;
    world.roll_out("app", &package(0)).await?;

    label("broken").await?;
    world
        .says("app", &["has failed on Secret east", IS_BACK])
        .await?;
    assert_eq!(widget_state(&world.east).await?, "fine");
    label("better").await?;
    world.api.reason(SET, "app", "Ready").await?;
    assert_eq!(widget_state(&world.east).await?, "better");

    for number in 1..=6 {
        world.roll_out("app", &package(number)).await?;
    }
    let set = world.api.get(SET, "app").await?;
    assert_eq!(items(&target(&set, "east")["history"]).len(), 3);
    eventually(
        "the package and the values of four revisions, and the key",
        async || Ok(world.stored_copies().await?.len() <= 9),
    )
    .await
    .map(drop)
}

#[tokio::test]
async fn the_copy_that_an_earlier_release_has_stored_still_corrects_drift() -> Result<()> {
    let mut world = World::start().await?;
    world.sync("app", secrets(&["east"]), json!({})).await?;
    world.roll_out("app", &[map("a", "1")]).await?;
    eventually("its copy", async || {
        Ok(world.stored_copies().await?.len() == 1)
    })
    .await?;
    world.controller.stop().await?;

    // This is the copy's name and the target's status as 598f0fc wrote them.
    let copy = world.stored_copies().await?.remove(0);
    world
        .api
        .delete(
            "Secret",
            &format!("kuik-remote-sync/{}", text(&copy["metadata"]["name"])),
        )
        .await?;
    let name = kuik_core::names::with_hash("package-app", "default/app", 63);
    let metadata = json!({"name": name, "namespace": "kuik-remote-sync"});
    let copy =
        json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "data": copy["data"]});
    world.api.create(copy).await?;
    let mut east = target(&world.api.get(SET, "app").await?, "east").clone();
    east["history"] = json!([{"digest": east["digest"], "appliedAt": "2026-01-01T00:00:00Z"}]);
    world
        .api
        .patch(
            SET,
            "default/app/status",
            json!({"status": {"targets": [east]}}),
        )
        .await?;

    world.upstream.stop();
    world.east.api.delete("ConfigMap", "a").await?;
    world.controller.start().await?;
    eventually("drift is corrected", async || {
        Ok(maps(&world.east).await? == ["a"])
    })
    .await?;
    world
        .api
        .until(SET, "app", |set| {
            target(set, "east")["history"][0]["good"] == true
        })
        .await?;
    Ok(())
}

#[tokio::test]
async fn a_rollback_does_not_wait_for_a_registry_that_hangs() -> Result<()> {
    let mut world = World::prepare().await?;
    let front = Front::new(&world.sandbox, &world.upstream)?;
    let insecure = format!("--insecure-registries={}", front.host);
    world.controller.command.arg(insecure);
    world.controller.start().await?;
    let settings = json!({"template": {"oci": {"repository": format!("{}/app:v1", front.host)}}});
    world.sync("app", secrets(&["east"]), settings).await?;
    for value in ["1", "2"] {
        world.roll_out("app", &[map("a", value)]).await?;
    }

    front.when(|_| Fault::hang());
    world.controller.restart().await?;
    world.release(&["rollback", "app"]).await?;
    world
        .says("app", &["has not been pulled yet", "rolled back by hand"])
        .await?;
    let is_back = |map: &Value| map["data"]["value"] == "1";
    world
        .east
        .api
        .until("ConfigMap", "a", is_back)
        .await
        .map(drop)
}
