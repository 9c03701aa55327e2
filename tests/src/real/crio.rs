//! The cache on nodes with CRI-O: by rewriting, and as its mirror.

use anyhow::{Result, ensure};
use serde_json::Value;

use super::{Machines, Real, Version};
use crate::{
    Cluster, Mode, Power,
    api::text,
    cache::object_name,
    eventually,
    objects::{pod, retained},
    story::Narrator,
};

const READ_DROP_IN: &str = "cat /etc/containers/registries.conf.d/zz-kuik.conf 2>/dev/null || true";

pub async fn play<M: Machines>(real: &Real<M>, narrator: &impl Narrator) -> Result<()> {
    let api = real.api();
    narrator.step("Without the mirror, start a pod while its registry is down");
    // This goes by another name of the registry, so that the second outage is news to the cache too.
    let moved = start_in_an_outage(real, &real.link_host, "moved", async |_| Ok(())).await?;
    narrator.show(&api.event("moved", "MovedToCache").await?);
    ensure!(moved["metadata"]["generation"] != 1, "it was not moved");

    narrator.step("Add the component crio-mirror, and have the doctor prove it");
    real.roll_out(Version::Current, Mode::OnFailure, &["crio-mirror"])
        .await?;
    real.until_in_mode(Mode::MirrorAndOnFailure).await?;
    let report = api.kuik(&["doctor"]).await?;
    ensure!(report.code == 0, "{report:?}");
    narrator.show(&report.stdout);

    narrator.step("Start the first pod of an outage under its own name");
    let until_mirrored = async |repository: &str| {
        until_drop_ins(real, |file| {
            file.contains(&format!("prefix = {repository:?}"))
        })
        .await
    };
    let first = start_in_an_outage(real, &real.hosts.public, "first", until_mirrored).await?;
    let name = text(&first["spec"]["containers"][0]["image"]);
    ensure!(
        first["metadata"]["generation"] == 1 && name.starts_with(&real.hosts.public),
        "it has had to be renamed to {name}"
    );
    narrator.show(&api.event("first", "ServedLastKnown").await?);

    narrator.step("Remove the component, and find the nodes' files gone");
    real.apply(Mode::OnFailure).await?;
    until_drop_ins(real, str::is_empty).await
}

async fn until_drop_ins<M: Machines>(real: &Real<M>, holds: impl Fn(&str) -> bool) -> Result<()> {
    for node in real.nodes() {
        let check = async || {
            Ok(holds(
                real.machines.shell(&node, READ_DROP_IN).await?.trim(),
            ))
        };
        eventually(&format!("the drop-in of {node}"), check).await?;
    }
    Ok(())
}

/// Caches a new image, awaits `prepare` with its repository, and runs it while its registry is down.
/// Gives the pod, which must run the registry's digest.
async fn start_in_an_outage<M: Machines>(
    real: &Real<M>,
    host: &str,
    name: &str,
    prepare: impl AsyncFn(&str) -> Result<()>,
) -> Result<Value> {
    let api = real.api();
    let (_, digest) = real.push_runnable(&format!("cri-o/{name}:1")).await?;
    let image = format!("{host}/cri-o/{name}:1");
    api.create(retained(&object_name(&image), &image)).await?;
    api.until_cached(&image).await?;
    prepare(image.trim_end_matches(":1")).await?;

    real.switch_upstream(Power::Off).await?;
    api.create(pod(name, &real.nodes()[1], &[&image])).await?;
    let running = api.phase("Pod", name, "Running").await?;
    real.switch_upstream(Power::On).await?;
    let pulled = text(&running["status"]["containerStatuses"][0]["imageID"]);
    ensure!(pulled.ends_with(digest.as_str()), "{name} runs {pulled}");
    Ok(running)
}
