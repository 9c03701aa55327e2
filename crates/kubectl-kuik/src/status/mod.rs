//! `kubectl kuik status`: each registry's state, each controller's health, and what needs attention in any namespace.
//!
//! A caller with the rights of one namespace is told of that namespace, and of what was left out.

mod objects;
mod peers;
mod pods;
mod registries;
mod report;
mod rollouts;
mod withdrawn;

use anyhow::Context;
use controller_kit::has_code;
use futures::future::try_join_all;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Event;
use kube::api::ListParams;
use serde_json::json;

pub use self::report::Health;
use self::{
    pods::PodCount,
    report::{ControllerReport, Problem},
};
use crate::{
    cluster::{Cluster, Leader},
    controllers::Controller,
    output::{self, Finding},
    routing::{CacheView, Flaw},
};

pub async fn run(cluster: &Cluster) -> anyhow::Result<Finding> {
    let cache = CacheView::read(cluster).await?;
    let inspections = Controller::all().map(|controller| inspect(cluster, &cache, controller));
    let (reports, registries) = tokio::join!(
        try_join_all(inspections),
        registries::inspect(cluster, &cache)
    );
    let reports = reports?;
    let withdrawn = withdrawn::problems(&cache.withdrawals);
    let for_people = |width| {
        registries.for_people(Timestamp::now(), width)
            + &report::for_people(&reports, &withdrawn, width)
    };
    let whole =
        json!({"registries": registries.reports, "controllers": reports, "withdrawals": withdrawn});
    output::show(cluster.format, &whole, for_people)?;
    Ok(Finding::fine_if(
        reports.iter().all(ControllerReport::is_fine)
            && withdrawn.is_empty()
            && !registries.is_any_down(),
    ))
}

/// A controller's health by its Lease and its pods alone.
pub async fn health_of(cluster: &Cluster, controller: Controller) -> anyhow::Result<Health> {
    Ok(inspect_pods(cluster, controller).await?.health)
}

async fn inspect_pods(
    cluster: &Cluster,
    controller: Controller,
) -> anyhow::Result<ControllerReport> {
    let (leader, pods) = tokio::join!(
        cluster.leader(controller.binary()),
        pods::count(cluster, controller)
    );
    let mut report = ControllerReport::new(controller.name());
    match pods {
        Ok(pods) => {
            report.health = health(&leader, pods);
            report.pods = pods.map(|pods| format!("{}/{}", pods.ready, pods.wanted));
        }
        Err(error) if has_code(&error, 403) => {
            if controller.is_defined(cluster).await? {
                report.health = Health::Unknown;
                report.is_hidden = true;
                report.unseen.push("kuik's own pods".into());
            }
        }
        Err(error) => return Err(error).context("cannot list kuik's own workloads"),
    }
    if let Leader::Acting(holder) = leader {
        report.leader = Some(holder);
    }
    Ok(report)
}

async fn inspect(
    cluster: &Cluster,
    cache: &CacheView,
    controller: Controller,
) -> anyhow::Result<ControllerReport> {
    let mut report = inspect_pods(cluster, controller).await?;
    if report.health == Health::NotInstalled {
        return Ok(report);
    }
    for kind in controller.kinds() {
        objects::inspect(cluster, &kind, &mut report).await?;
    }
    if controller == Controller::ImageCache {
        inspect_routing(cluster, cache, &mut report).await;
        report.attention.extend(store_warning(cluster).await?);
        peers::inspect(cluster, &mut report).await?;
    }
    Ok(report)
}

async fn inspect_routing(cluster: &Cluster, cache: &CacheView, report: &mut ControllerReport) {
    let flaws = cache.installation.flaws(cluster).await;
    // The flaws tell the cache's health also to a caller who may not see its pods.
    if report.health == Health::Healthy || report.is_hidden {
        report.health = if flaws.is_empty() {
            Health::Healthy
        } else if flaws.iter().all(|flaw| matches!(flaw, Flaw::Unchecked(_))) {
            Health::Unknown
        } else {
            Health::Degraded
        };
    }
    let problems = flaws.iter().map(|flaw| Problem {
        object: "routing".into(),
        reason: flaw.reason().into(),
        message: flaw.to_string(),
    });
    // These come first, since they concern every image.
    report.attention.splice(..0, problems);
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
    let events = match api.list(&warnings).await {
        Err(error) if has_code(&error, 403) => return Ok(None),
        listed => listed.context("cannot list events")?,
    };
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
