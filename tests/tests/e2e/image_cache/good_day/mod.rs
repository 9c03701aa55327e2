//! What the comparison with controls leaves out: the timing, the store, and background work.

mod background;
mod logins;
mod names;
mod tags;

use anyhow::Result;
use kuik_core::Digest;
use kuik_tests::{
    Mode,
    api::{Api, text},
    consistently,
};
use serde_json::Value;

use super::World;

/// The modes in which a pull on a good day goes through the cache.
const THROUGH_THE_CACHE: [Mode; 2] = [Mode::Always, Mode::MirrorAndOnFailure];

impl World {
    async fn prepare_in(mode: Mode) -> Result<Self> {
        let mut world = Self::prepare_as_shipped().await?;
        world.cache.controller.command.args(mode.flags());
        mode.set_up_nodes(&world.local)?;
        Ok(world)
    }
}

fn container_status(pod: &Value) -> &Value {
    &pod["status"]["containerStatuses"][0]
}

/// Creates a pod, and gives the digest that it comes to run.
async fn run(api: &Api, pod: Value) -> Result<Digest> {
    let created = api.create(pod).await?;
    let running = api.phase("Pod", &path_of(&created), "Running").await?;
    let image_id = text(&container_status(&running)["imageID"]);
    Ok(image_id.rsplit('@').next().unwrap_or_default().parse()?)
}

/// Creates a pod, and fails unless it comes to rest on a failed pull of the name that it was given.
async fn stay_refused(api: &Api, pod: Value) -> Result<()> {
    let name = pod["spec"]["containers"][0]["image"].clone();
    let path = path_of(&api.create(pod).await?);
    let is_stuck = |pod: &Value| {
        let reason = text(&container_status(pod)["state"]["waiting"]["reason"]);
        reason.contains("ImagePull") && pod["spec"]["containers"][0]["image"] == name
    };
    api.until("Pod", &path, is_stuck).await?;
    consistently(3, "it does not start", async || {
        Ok(api.get("Pod", &path).await?["status"]["phase"] == "Pending")
    })
    .await
}

fn path_of(object: &Value) -> String {
    let metadata = &object["metadata"];
    format!(
        "{}/{}",
        text(&metadata["namespace"]),
        text(&metadata["name"])
    )
}
