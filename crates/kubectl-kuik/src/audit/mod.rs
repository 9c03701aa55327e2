//! `kubectl kuik audit`: if a registry went down now, what would fail to start?

mod probe;
pub mod uses;
mod verdict;

use std::collections::{BTreeMap, BTreeSet, HashMap};

use anyhow::Context;
use controller_kit::cached::{self, Summary};
use kube::api::ListParams;
use kuik_core::{ImageRef, transfer::CACHE_NAME};
use serde::Serialize;
use uses::{Details, Use};
use verdict::{Facts, Offer, Verdict};

use crate::{
    Finding,
    cluster::{Cluster, Leader},
    flags::AuditFlags,
    output::{self, printable},
    sources::Sources,
};

#[derive(Serialize)]
struct Report<'a> {
    covered: bool,
    summary: BTreeMap<Verdict, usize>,
    items: Vec<Item<'a>>,
}

#[derive(Serialize)]
struct Item<'a> {
    namespace: &'a str,
    kind: &'a str,
    name: &'a str,
    image: &'a str,
    containers: &'a BTreeSet<String>,
    verdict: Verdict,
    reason: String,
}

/// What the cluster says, before any registry is asked.
struct Cover<'a> {
    down: &'a [String],
    cached: HashMap<ImageRef, Summary>,
    sources: Sources,
    is_cache_down: bool,
    is_failover_down: bool,
}

impl Cover<'_> {
    fn facts<'a>(
        &'a self,
        used: &Use,
        details: &'a Details,
        answer: impl Fn(&ImageRef) -> verdict::Answer,
    ) -> Facts<'a> {
        let image = details.image.as_ref();
        let is_down = |other: &ImageRef| match self.down {
            [] => image.is_some_and(|own| own.repo().registry() == other.repo().registry()),
            down => down.iter().any(|registry| registry == other.repo().registry()),
        };
        let offer = |image: &ImageRef| {
            let source = self.sources.deciding(&used.namespace, image)?;
            let (lost, left): (Vec<_>, Vec<_>) =
                source.lists.alternates(image).into_iter().partition(|it| is_down(&it.image));
            Some(Offer {
                alternates: left.into_iter().map(|it| (it.image.clone(), answer(&it.image))).collect(),
                allows_other_content: source.spec.allow_different_content,
                // The failover checks the images of pods, not those of templates.
                is_vouched_for: lost.is_empty()
                    && !details.running.is_empty()
                    && source.vouches_for(&used.namespace, image),
                is_partial_copy: details.running.iter().any(|it| source.status.indexes.contains_key(it.as_str())),
            })
        };
        Facts {
            details,
            cached: image.and_then(|image| self.cached.get(image)),
            is_cache_down: self.is_cache_down,
            is_failover_down: self.is_failover_down,
            is_registry_down: image.is_some_and(is_down),
            upstream: image.and_then(&answer),
            offer: image.and_then(offer),
        }
    }

    /// The images whose registries could change the verdict.
    fn questions(&self, used: &Use, details: &Details) -> Vec<probe::Question> {
        let facts = self.facts(used, details, |_| None);
        if !details.is_pulled || verdict::judge(&facts).0 == Verdict::Cached {
            return Vec::new();
        }
        let alternates = facts.offer.into_iter().flat_map(|offer| offer.alternates).map(|(image, _)| image);
        details.image.clone().into_iter().chain(alternates).map(|image| (image, details.identity.clone())).collect()
    }
}

pub async fn run(cluster: &Cluster, flags: &AuditFlags) -> anyhow::Result<Finding> {
    let cached =
        async { cached::list(&cluster.client, &ListParams::default()).await.context("cannot list CachedImages") };
    let leaders = async { Ok(tokio::join!(cluster.leader(CACHE_NAME), cluster.leader("kuik-image-failover"))) };
    let (uses, cached, sources, (cache, failover)) =
        tokio::try_join!(uses::gather(cluster), cached, Sources::list(cluster), leaders)?;
    let mut cached = cached.unwrap_or_default();
    // Of two objects for one image, the better one stays.
    cached.sort_by_key(|summary| summary.is_ready);
    let cover = Cover {
        down: &flags.down,
        cached: cached.into_iter().map(|summary| (summary.image.clone(), summary)).collect(),
        sources,
        is_cache_down: cache == Leader::Gone,
        is_failover_down: failover == Leader::Gone,
    };
    let questions = uses.iter().filter(|_| !flags.no_probe).flat_map(|(used, details)| cover.questions(used, details));
    let answers = probe::ask_all(cluster, flags, questions.collect()).await?;

    let (mut items, mut summary) = (Vec::new(), BTreeMap::new());
    for (used, details) in &uses {
        let answer = |image: &ImageRef| answers.get(&(image.clone(), details.identity.clone())).cloned();
        let (verdict, reason) = verdict::judge(&cover.facts(used, details, answer));
        let Use { namespace, kind, name, written } = used;
        items.push(Item { namespace, kind, name, image: written, containers: &details.containers, verdict, reason });
        *summary.entry(verdict).or_default() += 1;
    }
    let report = Report { covered: summary.keys().all(|verdict| verdict.is_covered()), summary, items };
    for unused in
        flags.down.iter().filter(|down| !uses.values().flat_map(|it| &it.image).any(|it| it.repo().registry() == *down))
    {
        eprintln!("warning: no image here is from {unused}");
    }
    output::show(cluster.format, &report, |wide| for_people(&report, cluster, wide))?;
    Ok(Finding::fine_if(report.covered))
}

fn for_people(report: &Report, cluster: &Cluster, wide: bool) -> String {
    if report.items.is_empty() {
        return format!(
            "No workloads found{}.\n",
            cluster.scope().map(|it| format!(" in the namespace {it}")).unwrap_or_default()
        );
    }
    let row = |item: &Item| {
        [
            item.namespace.into(),
            printable(&format!("{}/{}", item.kind.to_lowercase(), item.name)),
            printable(item.image),
            output::good_or_bad(&item.verdict.word(), item.verdict.is_covered()),
            item.containers.iter().cloned().collect::<Vec<_>>().join(","),
            printable(&item.reason),
        ]
    };
    let columns = [
        ("NAMESPACE", cluster.all_namespaces),
        ("WORKLOAD", true),
        ("IMAGE", true),
        ("VERDICT", true),
        ("CONTAINERS", wide),
        ("REASON", wide),
    ];
    let counts: Vec<_> = report.summary.iter().map(|(verdict, count)| format!("{count} {}", verdict.word())).collect();
    let hint = if report.covered || wide { "" } else { ". -o wide says why" };
    format!("{}\n{}{hint}\n", output::table(columns, report.items.iter().map(row)), counts.join(", "))
}
