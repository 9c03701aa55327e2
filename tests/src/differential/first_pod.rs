//! The first pod of an outage, under the defaults. The time that it takes is told, and not judged.

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::registry::Behaviour;
use crate::{
    Power,
    api::text,
    cache::object_name,
    objects::{pod, retained},
    situations::Breakable,
    story::Narrator,
};

/// Starts pods while one registry refuses connections, and while another hangs. Neither may have
/// failed in the last five minutes, or the cache would know.
pub async fn play<C: Breakable>(cluster: &C, narrator: &impl Narrator) -> Result<()> {
    let hosts = cluster.hosts();

    narrator.step("Time the first pods of an outage in which the registry refuses connections");
    let images = cached_images(cluster, "refusing", &hosts.public).await?;
    start(cluster, "on-a-good-day", &images[0], narrator).await?;
    cluster.switch_upstream(Power::Off).await?;
    start_two(cluster, "refused", &images, narrator).await?;
    cluster.switch_upstream(Power::On).await?;

    narrator.step("Time the first pods of an outage in which the registry hangs");
    let images = cached_images(cluster, "hanging", &hosts.scripted).await?;
    cluster.scripted().behave(Behaviour::Hanging);
    start_two(cluster, "hung", &images, narrator).await?;
    cluster.scripted().behave(Behaviour::Well);
    Ok(())
}

async fn cached_images<C: Breakable>(cluster: &C, path: &str, host: &str) -> Result<Vec<String>> {
    let api = cluster.api();
    let mut images = Vec::new();
    for number in 0..3 {
        let name = format!("{path}/app-{number}:1");
        cluster.push_runnable(&name).await?;
        let image = format!("{host}/{name}");
        api.create(retained(&object_name(&image), &image)).await?;
        api.until_cached(&image).await?;
        images.push(image);
    }
    Ok(images)
}

async fn start_two<C: Breakable>(
    cluster: &C,
    prefix: &str,
    images: &[String],
    narrator: &impl Narrator,
) -> Result<()> {
    let first = format!("{prefix}-first");
    start(cluster, &first, &images[1], narrator).await?;
    cluster.api().event(&first, "MovedToCache").await?;

    let later = start(cluster, &format!("{prefix}-later"), &images[2], narrator).await?;
    let name = text(&later["spec"]["containers"][0]["image"]);
    ensure!(
        later["metadata"]["generation"] == 1 && name != images[2],
        "a later pod has had to fail first"
    );
    Ok(())
}

async fn start<C: Breakable>(
    cluster: &C,
    name: &str,
    image: &str,
    narrator: &impl Narrator,
) -> Result<Value> {
    let api = cluster.api();
    let node = cluster.nodes().pop().context("there is no node")?;
    let mut changes = api.watch_named("Pod", name).await?;
    let created = Instant::now();
    api.create(pod(name, &node, &[image])).await?;
    changes
        .until(|pod| pod["status"]["phase"] == "Running")
        .await?;
    narrator.show(&format!(
        "{name} runs after {:.1} s",
        created.elapsed().as_secs_f64()
    ));
    api.get("Pod", name).await
}
