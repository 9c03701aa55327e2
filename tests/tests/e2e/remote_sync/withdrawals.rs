//! The pre-flight refuses what is withdrawn. No other controller is installed.

use anyhow::Result;
use kuik_tests::{
    image::Image,
    objects::{pod_spec, workload},
    withdrawal::{KIND, REASON, withdraw},
};
use serde_json::json;

use super::{SET, World, map, maps, secrets};
use crate::assert_mentions;

#[tokio::test]
async fn a_package_that_names_it_is_not_rolled_out_until_it_is_lifted() -> Result<()> {
    let mut world = World::start().await?;
    let content = Image::new("bad");
    let image = world.upstream.push("web:1", &content).await?;
    let name = withdraw(&world.api, content.digest.as_str()).await?;
    // The definition is new, and a controller looks for one every few seconds.
    world.controller.restart().await?;
    let api = &world.api;

    let objects = [
        map("settings", "1"),
        workload("Deployment", "web", pod_spec(&[&image])),
    ];
    world.publish("app", &objects).await?;
    world
        .sync("app", secrets(&["east"]), json!({"preflight": true}))
        .await?;
    assert_mentions(
        api.reason(SET, "app", "Withdrawn").await?,
        &[&image, &name, REASON],
    );
    assert!(maps(&world.east).await?.is_empty());

    api.delete(KIND, &name).await?;
    world
        .east
        .api
        .until("Deployment", "web", |_| true)
        .await
        .map(drop)
}
