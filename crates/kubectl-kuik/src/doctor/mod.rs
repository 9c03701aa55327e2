//! `kubectl kuik doctor`: what an install needs on this cluster, and whether one works.
//!
//! A [`survey`] of the cluster is judged by [`fit`], whether or not kuik is there. If the image cache
//! is, [`parts`] looks at each part of it, and [`pulls`] has each node pull through its proxy.

mod check;
mod distribution;
mod fit;
mod names;
mod parts;
mod pulls;
mod survey;

use serde::Serialize;

use self::{check::Check, distribution::Distribution, survey::Survey};
use crate::{
    cluster::Cluster,
    controllers::Controller,
    flags::DoctorFlags,
    output::{self, Finding},
    routing::{CacheView, Installation},
};

/// The fields of the JSON form are only ever added to.
#[derive(Serialize)]
struct Report {
    /// The preset that fits the cluster, if it needs one.
    preset: Option<&'static str>,
    checks: Vec<Check>,
}

pub async fn run(cluster: &Cluster, flags: &DoctorFlags) -> anyhow::Result<Finding> {
    let survey = Survey::take(cluster).await?;
    let mut installation = None;
    if survey.is_installed(Controller::ImageCache) {
        installation = Some(CacheView::read(cluster).await?.installation);
    }
    let routing = match &installation {
        Some(Installation::Routing(routing)) => Some(routing),
        _ => None,
    };
    let settings = routing.map(|routing| routing.settings.clone());
    let settings = settings.unwrap_or_default();

    let mut checks = fit::judge(&survey, &settings, flags.image_registry.as_deref());
    checks.extend(parts::controllers(&survey));
    if let Some(installation) = &installation {
        checks.extend(parts::cache(cluster, &survey, installation).await?);
    }
    if routing.is_some_and(|routing| routing.observed.is_cache_ready()) {
        checks.extend(pulls::prove(cluster, flags, &survey, &settings).await?);
    }

    let report = Report {
        preset: Distribution::of(&survey.nodes).map(|found| found.preset),
        checks,
    };
    output::show(cluster.format, &report, |_| {
        check::for_people(&report.checks)
    })?;
    Ok(Finding::fine_if(report.checks.iter().all(Check::passes)))
}
