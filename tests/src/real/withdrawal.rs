//! A withdrawn image leaves the store, the mirror and both nodes, while its registry is down.

use anyhow::{Result, ensure};
use kuik_core::Digest;
use serde_json::json;

use super::{Machines, Real, mirror, recovery::VOLUME};
use crate::{
    Cluster, Power,
    api::items,
    eventually,
    image::Image,
    objects::{pod, pod_spec, with, workload},
    story::Narrator,
    withdrawal::{KIND, until_reported, withdraw},
};

pub async fn remove_everywhere<M: Machines>(
    real: &Real<M>,
    narrator: &impl Narrator,
) -> Result<()> {
    narrator.step("Run an image on both nodes, with a copy in the cache and one in a mirror");
    let api = real.api();
    let nodes = real.nodes();
    let content = Image::runnable(&real.busybox, "withdrawn");
    let image = real.push("withdrawn/app:1", &content).await?;
    let (on_same_base, _) = real.push_runnable("withdrawn/other:1").await?;
    let at_zero = workload(
        "Deployment",
        "withdrawn",
        pod_spec(&[&image, &on_same_base]),
    );
    api.create(with(at_zero, "/spec/replicas", 0)).await?;
    for node in &nodes {
        api.create(pod(node, node, &[&image])).await?;
    }
    for node in &nodes {
        api.phase("Pod", node, "Running").await?;
    }
    api.until_cached(&image).await?;
    api.until_cached(&on_same_base).await?;
    mirror::fill(real, "withdrawn").await?;
    let layers: Vec<_> = content.layers.iter().map(Digest::of).collect();
    let places = async || places_of(real, &content.digest, &layers[1]).await;
    let everywhere = [&["the store".into(), "the mirror".into()], &nodes[..]].concat();
    ensure!(places().await? == everywhere, "it is not in {everywhere:?}");

    narrator.step("Kill the registry, withdraw the image, and delete its pods one by one");
    real.switch_upstream(Power::Off).await?;
    api.delete("Pod", &nodes[1]).await?;
    let name = withdraw(api, &image).await?;
    until_reported(api, &name, "RemovedFromCache", "Removed").await?;
    until_reported(api, &name, "RemovedFromMirrors", "Removed").await?;
    let left = until_reported(api, &name, "RemovedFromNodes", "NodesLeft").await?;
    let pods = items(&left["status"]["pods"]["names"]);
    ensure!(
        pods == [json!(format!("default/{}", nodes[0]))],
        "its status is {}",
        left["status"]
    );
    api.phase("Pod", &nodes[0], "Running").await?;

    api.delete("Pod", &nodes[0]).await?;
    until_reported(api, &name, "RemovedFromNodes", "Removed").await?;
    eventually("it to be nowhere", async || {
        let places = places().await?;
        ensure!(places.is_empty(), "it is in {places:?}");
        Ok(())
    })
    .await?;
    ensure!(
        is_stored(real, &layers[0]).await?,
        "the layer that others share has gone"
    );
    narrator.show("it is in neither the store nor the mirror, and on neither node");

    api.delete("Deployment", "withdrawn").await?;
    api.delete(mirror::SOURCE, "withdrawn").await?;
    api.delete(KIND, &name).await?;
    real.switch_upstream(Power::On).await
}

/// Where an image is, by the files and the runtimes themselves, and not by what kuik reports.
async fn places_of<M: Machines>(
    real: &Real<M>,
    digest: &Digest,
    own_layer: &Digest,
) -> Result<Vec<String>> {
    let mut places = Vec::new();
    if is_stored(real, digest).await? || is_stored(real, own_layer).await? {
        places.push("the store".into());
    }
    let copy = format!("{}/mirror/app@{digest}", real.system.host);
    if real.api().output("crane", &["manifest", &copy]).await?.code == 0 {
        places.push("the mirror".into());
    }
    for node in real.nodes() {
        let script = "ctr -n k8s.io images list; ctr -n k8s.io content list --quiet";
        if real
            .machines
            .shell(&node, script)
            .await?
            .contains(digest.as_str())
        {
            places.push(node);
        }
    }
    Ok(places)
}

async fn is_stored<M: Machines>(real: &Real<M>, digest: &Digest) -> Result<bool> {
    let script = format!("find {VOLUME} -name {}", digest.hex());
    let found = real.machines.shell(&real.nodes[0], &script).await?;
    Ok(found.contains(digest.hex()))
}
