//! `kubectl kuik audit`: if a registry went down now, what would fail to start?
//!
//! It goes in four steps:
//!
//! 1. [`uses`] lists which workload names which image, and [`unseen`] what may name more.
//! 2. [`cover`] finds out for each whether the image cache would serve it.
//! 3. For the rest, [`crate::probe`] asks their registries and those of their alternates.
//! 4. [`verdict`] judges each from those [`facts`].

mod cover;
mod facts;
mod report;
mod unseen;
mod uses;
mod verdict;

use std::collections::BTreeSet;

use anyhow::{bail, ensure};
use k8s_openapi::api::core::v1::Namespace;
use kube::api::ListParams;

use self::{
    facts::{Failover, Observed},
    report::Report,
    uses::Uses,
};
use crate::{
    cluster::Cluster,
    flags::AuditFlags,
    output::{self, Finding},
    probe::{self, Answers},
    routing::{self, CacheView, Installation},
};

/// One image of one workload, and what would become of it in an outage of its registry.
pub struct Exposure {
    pub registry: String,
    /// Such as `Deployment shop/web`.
    pub workload: String,
    pub image: String,
    /// Why it would not start. It would if this is absent.
    pub risk: Option<String>,
}

/// An audit of one namespace or of all, which asks no registry.
pub async fn exposures(
    cluster: &Cluster,
    cache: &CacheView,
    namespace: Option<&str>,
) -> anyhow::Result<Vec<Exposure>> {
    let everything = ListParams::default();
    let ((uses, _unseen), failover) = tokio::try_join!(
        uses::gather(cluster, namespace, &everything),
        Failover::read(cluster),
    )?;
    let observed = Observed {
        down: &[],
        cache,
        failover,
    };
    let covers = cover::of_all(cluster, cache, &uses).await;
    let mut exposures = Vec::new();
    for ((used, details), cover) in uses.iter().zip(&covers) {
        if let Some(image) = details.image.as_ref().filter(|_| details.is_pulled) {
            let judgement = verdict::judge(&observed.facts(used, details, cover, &Answers::new()));
            exposures.push(Exposure {
                registry: image.repo().registry().into(),
                workload: format!("{} {}/{}", used.kind, used.namespace, used.name),
                image: used.written.clone(),
                risk: (!judgement.verdict.is_covered()).then_some(judgement.reason),
            });
        }
    }
    Ok(exposures)
}

pub async fn run(cluster: &Cluster, flags: &AuditFlags) -> anyhow::Result<Finding> {
    let ((uses, mut unseen), cache, failover) = tokio::try_join!(
        uses::gather(cluster, cluster.scope(), &cluster.selected),
        CacheView::read(cluster),
        Failover::read(cluster),
    )?;
    if let Installation::Hidden = cache.installation {
        unseen.caveats.insert(routing::HIDDEN.into());
    }
    unseen.caveats.extend(failover.caveats());
    let observed = Observed {
        down: &flags.down,
        cache: &cache,
        failover,
    };
    refuse_mistyped_names(cluster, &observed, &uses).await?;

    let covers = cover::of_all(cluster, &cache, &uses).await;
    let mut questions = BTreeSet::new();
    if !flags.no_probe {
        for ((used, details), cover) in uses.iter().zip(&covers) {
            questions.extend(observed.questions(used, details, cover));
        }
    }
    let answers = probe::ask_all(cluster, &flags.probes, questions).await?;

    let mut report = Report::new(unseen);
    for ((used, details), cover) in uses.iter().zip(&covers) {
        let facts = observed.facts(used, details, cover, &answers);
        report.add(used, &facts, verdict::judge(&facts));
    }
    output::show(cluster.format, &report, |width| {
        report.for_people(cluster.scope(), width)
    })?;
    Ok(Finding::fine_if(report.covered))
}

/// An audit of a namespace or a registry that does not exist finds nothing at risk, which must not
/// pass for good news.
async fn refuse_mistyped_names(
    cluster: &Cluster,
    observed: &Observed<'_>,
    uses: &Uses,
) -> anyhow::Result<()> {
    if let Some(namespace) = cluster.scope()
        && uses.is_empty()
        && let Ok(None) = cluster.everywhere::<Namespace>().get_opt(namespace).await
    {
        bail!("the namespace {namespace} does not exist");
    }

    let unused: Vec<_> = observed
        .down
        .iter()
        .filter(|registry| !observed.depends_on(uses, registry))
        .collect();
    if unused.is_empty() {
        return Ok(());
    }
    // One namespace may well do without a registry that others use. A caller who may not look
    // there cannot show that, and gets the error.
    let (everywhere, _unseen) = uses::gather(cluster, None, &ListParams::default())
        .await
        .unwrap_or_default();
    for registry in unused {
        ensure!(
            observed.depends_on(&everywhere, registry),
            "--down={registry}: no workload that you may see has an image or an alternate there; \
             check its spelling"
        );
        eprintln!("warning: no image here is from {registry}");
    }
    Ok(())
}
