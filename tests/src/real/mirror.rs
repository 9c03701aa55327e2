//! The failover fills a mirror, and a real node starts a pod from it.

use anyhow::{Result, ensure};
use serde_json::json;

use super::{Machines, Real};
use crate::{
    Cluster, Power,
    api::text,
    cosign::{self, Format},
    objects::{object, pod},
    situations::{Breakable, Outage},
    story::Narrator,
};

pub const SOURCE: &str = "AlternateImageSource";

/// Copies the images in use below `name` to the mirror, by a source of that name.
pub async fn fill<M: Machines>(real: &Real<M>, name: &str) -> Result<()> {
    let api = real.api();
    let mirror = format!("{}/mirror/*", real.system_host);
    let list = [format!("{}/{name}/*", real.hosts.public), mirror.clone()];
    let spec = json!({
        "imageSourceReplacements": [{"equivalentRepositories": list}],
        "fill": {"repositories": [mirror]},
    });
    api.create(object("saffire.fairwinds.com/v1alpha1", SOURCE, name, spec))
        .await?;
    api.until_condition(SOURCE, name, "Filled", "Copied")
        .await
        .map(drop)
}

pub async fn start_from_a_filled_mirror<M: Machines>(
    real: &Real<M>,
    narrator: &impl Narrator,
) -> Result<()> {
    narrator.step("Run two signed images, and have the registry lose one of them");
    let api = real.api();
    let nodes = real.nodes();
    let mut images = Vec::new();
    for name in ["kept", "lost"] {
        let (image, digest) = real.push_runnable(&format!("filled/{name}:1")).await?;
        let pinned = format!("{}/filled/{name}@{digest}", real.upstream.host);
        cosign::sign(&api.sandbox, &pinned, Format::Bundle).await?;
        images.push((image, digest));
    }
    let (lost, lost_digest) = &images[1];
    api.create(pod("filled", &nodes[0], &[&images[0].0, lost]))
        .await?;
    api.phase("Pod", "filled", "Running").await?;
    api.until_cached(lost).await?;
    real.upstream
        .delete_digest("filled/lost", lost_digest)
        .await?;

    narrator.step("Apply a source that fills a mirror");
    fill(real, "filled").await?;
    api.until_condition(SOURCE, "filled", "Covered", "AlternatesWork")
        .await?;

    narrator.step("Kill the registry and the cache, and start a pod on the other node");
    real.switch_upstream(Power::Off).await?;
    real.switch(Outage::Cache, Power::Off).await?;
    api.create(pod("from-mirror", &nodes[1], &[lost])).await?;
    let started = api.phase("Pod", "from-mirror", "Running").await?;
    let pulled = text(&started["status"]["containerStatuses"][0]["imageID"]);
    ensure!(
        pulled.ends_with(&format!("/mirror/lost@{lost_digest}")),
        "the node pulled {pulled}"
    );
    for name in ["kept", "lost"] {
        cosign::verify(
            &api.sandbox,
            &format!("{}/mirror/{name}:1", real.system.host),
        )
        .await?;
    }
    narrator.show(&format!(
        "it runs {pulled}, and cosign verifies both copies"
    ));

    api.delete(SOURCE, "filled").await?;
    api.delete("Pod", "filled").await?;
    api.delete("Pod", "from-mirror").await?;
    real.switch_upstream(Power::On).await?;
    real.switch(Outage::Cache, Power::On).await
}
