//! When a target counts as healthy, and what is said when it does not.

use anyhow::Result;
use kuik_tests::objects::{object, pod_spec, with};
use serde_json::{Value, json};

use super::{
    SET, World, patch_widget, secrets, set_sick, two_waves, widget, widget_health, widgets,
};
use crate::assert_mentions;

#[tokio::test]
async fn a_condition_of_an_older_generation_holds_the_next_wave_and_status_names_it() -> Result<()>
{
    let world = World::start().await?;
    let report = async |generation: i64| {
        let ready = json!({"type": "Ready", "status": "True", "observedGeneration": generation});
        patch_widget(&world.east, json!({"status": {"conditions": [ready]}})).await
    };
    let definition = widgets(&["v1"]);
    world.sync("app", two_waves(), json!({})).await?;
    world
        .roll_out("app", &[definition.clone(), widget("old")])
        .await?;
    // This Widget has no subresource for its status, so each report makes a generation too.
    report(2).await?;

    world.publish("app", &[definition, widget("new")]).await?;
    world
        .says("app", &["has not seen the change", "waiting for wave 0"])
        .await?;
    let status = world.api.kuik(&["status"]).await?;
    assert_eq!(status.code, 1);
    assert_mentions(
        status.stdout,
        &["default/app", "Secret east", "Widget default/app"],
    );
    report(4).await?;
    world.api.reason(SET, "app", "Ready").await.map(drop)
}

#[tokio::test]
async fn expressions_decide_the_health_of_a_custom_resource() -> Result<()> {
    let world = World::start().await?;
    let settings = json!({"healthCheckExprs": widget_health()});
    world.sync("app", secrets(&["east"]), settings).await?;
    world
        .roll_out("app", &[widgets(&["v1"]), widget("fine")])
        .await?;
    set_sick(&world.east, true).await?;
    world
        .says(
            "app",
            &["Widget default/app: its expression current is false"],
        )
        .await?;

    let mistyped = with(widget_health()[0].take(), "/current", "status.phase ==");
    world
        .api
        .patch(
            SET,
            "app",
            json!({"spec": {"healthCheckExprs": [mistyped]}}),
        )
        .await?;
    let message = world.api.reason(SET, "app", "InvalidSpec").await?;
    assert_mentions(message, &["spec.healthCheckExprs[0].current: at 1:"]);
    Ok(())
}

#[tokio::test]
async fn a_claim_that_waits_for_its_first_pod_is_healthy_until_a_pod_waits_for_it() -> Result<()> {
    let world = World::start().await?;
    let package = |mode: &str| -> Vec<Value> {
        let name = mode.to_lowercase();
        let class = json!({
            "apiVersion": "storage.k8s.io/v1",
            "kind": "StorageClass",
            "metadata": {"name": name},
            "provisioner": "example.com/disks",
            "volumeBindingMode": mode,
        });
        let spec = json!({
            "storageClassName": name,
            "accessModes": ["ReadWriteOnce"],
            "resources": {"requests": {"storage": "1Gi"}},
        });
        let account =
            json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "default"}});
        vec![
            class,
            account,
            object("v1", "PersistentVolumeClaim", &name, spec),
        ]
    };
    world.sync("app", secrets(&["east"]), json!({})).await?;
    world
        .roll_out("app", &package("WaitForFirstConsumer"))
        .await?;

    let claim =
        json!({"name": "data", "persistentVolumeClaim": {"claimName": "waitforfirstconsumer"}});
    let spec = with(
        pod_spec(&["registry.example/report:1"]),
        "/volumes",
        json!([claim]),
    );
    world
        .east
        .api
        .create(object("v1", "Pod", "report", spec))
        .await?;
    world
        .says("app", &["waitforfirstconsumer: it is not Bound"])
        .await?;

    world.publish("app", &package("Immediate")).await?;
    world
        .says("app", &["immediate: it is not Bound"])
        .await
        .map(drop)
}
