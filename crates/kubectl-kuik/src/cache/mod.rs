//! `kubectl kuik cache`: lists and edits CachedImages, under the caller's own rights.

mod accept;
mod input;
mod list;
mod namespaces;
mod objects;
mod usage;
mod wait;

use anyhow::bail;
use kube::api::ListParams;
use kuik_core::api::{cache::FORCE_UPDATE_ANNOTATION, pull_ahead::PullAhead};
use serde_json::{Value, json};

pub use self::{
    objects::{CachedImages, Retention},
    usage::used_in_named_namespace,
    wait::{Goal, Outcome, finish},
};
use crate::{
    cluster::Cluster,
    flags::{CacheCommand, Images, WarmFlags, WrittenImage},
    output::Finding,
};

pub async fn run(cluster: &Cluster, command: &CacheCommand) -> anyhow::Result<Finding> {
    match command {
        CacheCommand::List => list::run(cluster).await,
        CacheCommand::Usage => namespaces::run(cluster).await,
        CacheCommand::Accept { image, wait } => {
            let outcomes = accept::run(cluster, image).await?;
            finish(cluster, outcomes, Goal::Refreshed, wait).await
        }
        CacheCommand::Add(flags) => {
            let outcomes = add(cluster, flags, Retention::AsItIs, "added").await?;
            finish(cluster, outcomes, Goal::Cached, &flags.wait).await
        }
        CacheCommand::Retain(flags) => {
            let outcomes = add(cluster, flags, Retention::Retain, "retained").await?;
            finish(cluster, outcomes, Goal::Cached, &flags.wait).await
        }
        CacheCommand::Warm(flags) => {
            let outcomes = warm(cluster, flags).await?;
            finish(cluster, outcomes, Goal::Warmed, &flags.images.wait).await
        }
        CacheCommand::Release(flags) => {
            let patch = json!({"spec": {"retain": null, "pullAhead": null}});
            let outcomes = edit(cluster, flags, &patch, "released").await?;
            finish(cluster, outcomes, Goal::Observed, &flags.wait).await
        }
        CacheCommand::Refresh(flags) => {
            let patch = json!({"metadata": {"annotations": {FORCE_UPDATE_ANNOTATION: "true"}}});
            let outcomes = edit(cluster, flags, &patch, "refreshed").await?;
            finish(cluster, outcomes, Goal::Refreshed, &flags.wait).await
        }
    }
}

async fn add(
    cluster: &Cluster,
    flags: &Images,
    retention: Retention,
    result: &'static str,
) -> anyhow::Result<Vec<Outcome>> {
    let images = &input::images(cluster, flags).await?;
    let objects = CachedImages::list(cluster, &ListParams::default()).await?;
    let mut outcomes = Vec::new();
    for WrittenImage { written, image } in images {
        let name = objects.add(written, image, retention).await?;
        outcomes.push(Outcome::new(name, written, result));
    }
    Ok(outcomes)
}

async fn warm(cluster: &Cluster, flags: &WarmFlags) -> anyhow::Result<Vec<Outcome>> {
    let request = PullAhead {
        node_selector: flags.nodes.clone().unwrap_or_default(),
        max_concurrent_nodes: flags.max_concurrent_nodes,
    };
    let patch = json!({"spec": {"pullAhead": request.as_patch()}});
    let images = &input::images(cluster, &flags.images).await?;
    let objects = CachedImages::list(cluster, &ListParams::default()).await?;
    let mut outcomes = Vec::new();
    for WrittenImage { written, image } in images {
        let name = objects.add(written, image, Retention::AsItIs).await?;
        objects.patch(&name, &patch).await?;
        outcomes.push(Outcome::new(name, written, "warmed"));
    }
    Ok(outcomes)
}

/// Patches every object of each image. If one image has no object, nothing is patched.
async fn edit(
    cluster: &Cluster,
    flags: &Images,
    patch: &Value,
    result: &'static str,
) -> anyhow::Result<Vec<Outcome>> {
    let images = &input::images(cluster, flags).await?;
    let objects = CachedImages::list(cluster, &ListParams::default()).await?;
    for WrittenImage { written, image } in images {
        if objects.names_of(image).is_empty() {
            bail!(
                "{written} has no CachedImage, so nothing was changed; run kubectl kuik cache add"
            );
        }
    }
    let mut outcomes = Vec::new();
    for WrittenImage { written, image } in images {
        for name in objects.names_of(image) {
            objects.patch(&name, patch).await?;
            outcomes.push(Outcome::new(name, written, result));
        }
    }
    Ok(outcomes)
}
