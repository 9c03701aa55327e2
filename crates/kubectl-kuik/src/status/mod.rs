//! `kubectl kuik status`: each controller's health, and what needs attention in any namespace.

mod objects;
mod peers;
mod pods;
mod report;
mod routing;

use anyhow::Context;
use futures::future::try_join_all;
use k8s_openapi::api::core::v1::Event;
use kube::api::{ApiResource, ListParams};
use kuik_core::api::{cache, eraser, failover, flux, sync};
use serde_json::json;

use self::{
    pods::PodCount,
    report::{ControllerReport, Health, Problem},
};
use crate::{
    cluster::{Cluster, Leader},
    output::{self, Finding},
};

const IMAGE_CACHE: &str = "image-cache";

/// One of the five controllers, with the kinds that it reconciles.
struct Controller {
    name: &'static str,
    kinds: Vec<ApiResource>,
}

fn controllers() -> [Controller; 5] {
    [
        Controller {
            name: IMAGE_CACHE,
            kinds: vec![
                ApiResource::erase::<cache::CachedImage>(&()),
                ApiResource::erase::<cache::Repository>(&()),
            ],
        },
        Controller {
            name: "tag-policy",
            kinds: vec![
                ApiResource::erase::<flux::ImageRepository>(&()),
                ApiResource::erase::<flux::ImagePolicy>(&()),
            ],
        },
        Controller {
            name: "image-failover",
            kinds: vec![
                ApiResource::erase::<failover::AlternateImageSource>(&()),
                ApiResource::erase::<failover::ClusterAlternateImageSource>(&()),
            ],
        },
        Controller {
            name: "node-eraser",
            kinds: vec![
                ApiResource::erase::<eraser::ImageList>(&()),
                ApiResource::erase::<eraser::ImageJob>(&()),
            ],
        },
        Controller {
            name: "remote-sync",
            kinds: vec![ApiResource::erase::<sync::RemoteRootSyncSet>(&())],
        },
    ]
}

pub async fn run(cluster: &Cluster) -> anyhow::Result<Finding> {
    let inspections = controllers().map(|controller| inspect(cluster, controller));
    let reports = try_join_all(inspections).await?;
    let for_people = |width| report::for_people(&reports, width);
    output::show(cluster.format, &json!({"controllers": reports}), for_people)?;
    Ok(Finding::fine_if(
        reports.iter().all(ControllerReport::is_fine),
    ))
}

async fn inspect(cluster: &Cluster, controller: Controller) -> anyhow::Result<ControllerReport> {
    let binary = format!("kuik-{}", controller.name);
    let (leader, pods) = tokio::join!(cluster.leader(&binary), pods::count(cluster, &binary));
    let pods = pods.context("cannot list kuik's own workloads")?;
    let mut report = ControllerReport {
        name: controller.name,
        health: health(&leader, pods),
        leader: match leader {
            Leader::Acting(holder) => Some(holder),
            Leader::Gone | Leader::Unknown => None,
        },
        pods: pods.map(|pods| format!("{}/{}", pods.ready, pods.wanted)),
        objects: 0,
        attention: Vec::new(),
        notes: Vec::new(),
        peers: None,
    };
    if report.health == Health::NotInstalled {
        return Ok(report);
    }

    for kind in &controller.kinds {
        objects::inspect(cluster, kind, &mut report).await?;
    }
    if controller.name == IMAGE_CACHE {
        let flaws = routing::flaws(cluster).await?;
        if report.health == Health::Healthy && !flaws.is_empty() {
            let is_only_unchecked = flaws.iter().all(|flaw| flaw.reason == routing::UNCHECKED);
            report.health = if is_only_unchecked {
                Health::Unknown
            } else {
                Health::Degraded
            };
        }
        // These come first, since they concern every image.
        report.attention.splice(..0, flaws);
        report.attention.extend(store_warning(cluster).await?);
        peers::inspect(cluster, &mut report).await?;
    }
    Ok(report)
}

fn health(leader: &Leader, pods: Option<PodCount>) -> Health {
    match (leader, pods) {
        // The definitions alone tell nothing: they may be those of the tool that it replaces.
        (Leader::Unknown, None) => Health::NotInstalled,
        (Leader::Unknown, Some(pods)) if pods.ready == 0 => Health::Down,
        (Leader::Gone, _) => Health::Down,
        (_, Some(pods)) if pods.ready < pods.wanted => Health::Degraded,
        _ => Health::Healthy,
    }
}

/// The newest warning that the cache's store is filling up. Events of cluster-scoped objects are
/// in the namespace `default`.
async fn store_warning(cluster: &Cluster) -> anyhow::Result<Option<Problem>> {
    let warnings = ListParams::default().fields("reason=StoreAlmostFull");
    let api = cluster.within::<Event>(Some("default"));
    let events = api.list(&warnings).await.context("cannot list events")?;
    let newest = events
        .into_iter()
        .max_by_key(|event| event.last_timestamp.clone());
    let Some(Event {
        reason: Some(reason),
        message: Some(message),
        ..
    }) = newest
    else {
        return Ok(None);
    };
    Ok(Some(Problem {
        object: "store".into(),
        reason,
        message,
    }))
}
