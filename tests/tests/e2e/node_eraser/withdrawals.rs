//! The eraser removes what is withdrawn. No other controller is installed.

use anyhow::Result;
use kuik_tests::{
    api::condition,
    image::Image,
    objects::{pod, pod_spec, with, workload},
    withdrawal::{until_reported, withdraw},
};
use serde_json::json;

use super::World;
use crate::assert_mentions;

const REMOVED: &str = "RemovedFromNodes";

#[tokio::test]
async fn it_leaves_each_node_once_no_container_runs_it_last_copy_or_not() -> Result<()> {
    let world = World::start(&[], json!({"keepLastCopy": true})).await?;
    let api = &world.api;
    let bad = world.upstream.push("app:1", &Image::new("bad")).await?;
    let good = world.upstream.push("app:2", &Image::new("good")).await?;
    api.create(pod("runs", "node-a", &[&bad])).await?;
    api.create(pod("ran", "node-b", &[&bad, &good])).await?;
    for name in ["runs", "ran"] {
        api.phase("Pod", name, "Running").await?;
    }
    api.delete("Pod", "ran").await?;
    let at_zero = workload("Deployment", "app", pod_spec(&[&bad]));
    api.create(with(at_zero, "/spec/replicas", 0)).await?;
    let excluded = json!({"excluded": [bad]}).to_string();
    world
        .exclude("excluded", json!({"list.json": excluded}))
        .await?;

    world.upstream.stop();
    let name = withdraw(api, &bad).await?;
    let left = until_reported(api, &name, REMOVED, "NodesLeft").await?;
    assert_mentions(condition(&left, REMOVED), &["node-a (InUse)"]);
    assert_eq!(world.a.runtime.state().tags(), [bad]);
    assert_eq!(world.b.runtime.state().tags(), [good]);
    until_reported(api, &name, "InUse", "PodsRunning").await?;

    api.delete("Pod", "runs").await?;
    let removed = until_reported(api, &name, REMOVED, "Removed").await?;
    assert_eq!(removed["status"]["pods"]["count"], 0);
    assert!(world.a.runtime.state().tags().is_empty());
    Ok(())
}
