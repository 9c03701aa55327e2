//! Whether a new pod of a workload would be routed to a cache that would serve it.
//!
//! The cache's own decision answers most of that. What it cannot know is whether the API server
//! really calls the webhook, so a dry-run pod is admitted to find out.

use std::collections::HashMap;

use cache_client::route::{
    Cover, Decision, Exclusion, Labels, Name, Obstacle, Occasion, Outlook, Placement,
    RewritePolicy, Scope, decide,
};
use futures::{StreamExt, stream};
use image_usage::{
    images::{self, Place},
    pods::Pod,
};
use kuik_core::{rewrite::MANAGED_LABEL, text::some_of};
use registry_access::pull_secrets::PullIdentity;

use super::uses::{Details, Use, Uses};
use crate::{
    cluster::Cluster,
    output,
    routing::{
        CacheView, Installation, Routing,
        dry_run::{self, Admitted, Origin},
    },
};

const DRY_RUNS_AT_ONCE: usize = 16;

/// What the facts say, before the API server has been asked.
enum Assessment {
    Served,
    NotServed(String),
    /// It is served if the webhook is called for its pods.
    NeedsWebhook(DryRunKey),
}

/// Workloads that admission cannot tell apart share a dry run.
#[derive(Clone, PartialEq, Eq, Hash)]
enum DryRunKey {
    Alike {
        identity: PullIdentity,
        labels: Labels,
    },
    Own(Origin),
}

/// The cover of each use, in their order.
pub async fn of_all(cluster: &Cluster, cache: &CacheView, uses: &Uses) -> Vec<Cover> {
    let if_cached = match &cache.installation {
        Installation::Routing(routing) => return with_routing(cluster, routing, uses).await,
        Installation::Hidden => return as_the_webhook_tells(cluster, uses).await,
        Installation::Absent | Installation::NoWebhook => {
            Cover::NotServed(Obstacle::Excluded(Exclusion::NoWebhook).to_string())
        }
        Installation::Unknown(why) => Cover::Unchecked(format!("it is cached, but {why}")),
    };
    let cover = |details: &Details| match &details.image {
        Some(image) if cache.has_ready(image) => if_cached.clone(),
        _ => Cover::NotServed(Obstacle::NotCached.to_string()),
    };
    uses.values().map(cover).collect()
}

/// A caller who may not read the cache's objects asks its webhook about each workload.
async fn as_the_webhook_tells(cluster: &Cluster, uses: &Uses) -> Vec<Cover> {
    let key = |details: &Details| DryRunKey::Own(details.origin.clone());
    let origins = uses.values().map(|details| (key(details), &details.origin));
    let admitted = admit_all(cluster, origins.collect()).await;
    let cover = |(used, details): (&Use, &Details)| {
        dry_run::explained_cover(&used.namespace, &admitted[&key(details)], &used.written)
    };
    uses.iter().map(cover).collect()
}

async fn with_routing(cluster: &Cluster, routing: &Routing, uses: &Uses) -> Vec<Cover> {
    let mut assessments = Vec::new();
    let mut origins = HashMap::new();
    for (used, details) in uses {
        let assessment = assess(routing, used, details);
        if let Assessment::NeedsWebhook(key) = &assessment {
            origins.entry(key.clone()).or_insert(&details.origin);
        }
        assessments.push(assessment);
    }
    let admitted = admit_all(cluster, origins).await;

    let mut covers = Vec::new();
    for (assessment, (used, details)) in assessments.into_iter().zip(uses) {
        let cover = match assessment {
            Assessment::Served => Cover::Served,
            Assessment::NotServed(why) => Cover::NotServed(why),
            Assessment::NeedsWebhook(key) => match &admitted[&key] {
                Ok(pod) => after_dry_run(routing, used, details, &key, pod),
                Err(why) => Cover::Unchecked(format!("it is cached, but {why}")),
            },
        };
        if cover == Cover::Served && routing.settings.peers && is_by_peers(routing, used, details) {
            covers.push(Cover::ServedByPeers);
        } else {
            covers.push(cover);
        }
    }
    covers
}

fn is_by_peers(routing: &Routing, used: &Use, details: &Details) -> bool {
    let nodes = routing.nodes_for(&details.pod);
    let outlook = |subject| routing.with_facts(subject, &nodes, |facts| facts.outlook());
    let mut outlooks = details.subjects(used).into_iter().map(outlook);
    outlooks.any(|outlook| outlook == Outlook::ServedByPeers)
}

async fn admit_all(
    cluster: &Cluster,
    origins: HashMap<DryRunKey, &Origin>,
) -> HashMap<DryRunKey, Admitted> {
    let bar = output::count_progress("admitting dry-run pods", origins.len());
    let admit = async |(key, origin)| {
        let admitted = dry_run::pod_of(cluster, origin).await;
        bar.inc(1);
        (key, admitted)
    };
    stream::iter(origins)
        .map(admit)
        .buffer_unordered(DRY_RUNS_AT_ONCE)
        .collect()
        .await
}

fn assess(routing: &Routing, used: &Use, details: &Details) -> Assessment {
    let subjects = details.subjects(used);
    if subjects.is_empty() {
        return Assessment::NotServed(Obstacle::NotCached.to_string());
    }
    let nodes = routing.nodes_for(&details.pod);
    for subject in &subjects {
        match routing.survives_outage(*subject, &nodes) {
            Ok(()) => {}
            Err(Obstacle::NoProxy) => {
                return Assessment::NotServed(missing_proxies(routing, &nodes));
            }
            Err(obstacle) => return Assessment::NotServed(obstacle.to_string()),
        }
    }

    let proxies = routing.observed.proxies_of(Placement::EachOf(&nodes));
    // A mirror needs neither the webhook nor the repair.
    if routing.settings.relies_on_mirror(proxies) && proxies.are_ready {
        return Assessment::Served;
    }
    let is_routed = routing.pod_scope(&used.namespace, &details.pod) == Scope::Routed;
    let needs_repair = !is_routed
        || routing.settings.rewrite_policy == RewritePolicy::OnFailure
        || subjects
            .iter()
            .any(|subject| routing.is_unconfirmed(subject.image));
    if needs_repair && routing.is_repair_down {
        let why =
            "its pods are moved to the cache after a failed pull, and no replica does that now";
        return Assessment::NotServed(why.into());
    }
    if !is_routed {
        return Assessment::Served;
    }
    Assessment::NeedsWebhook(dry_run_key(routing, details))
}

fn missing_proxies(routing: &Routing, nodes: &[&str]) -> String {
    if !routing.has_any_proxy() {
        return "no kuik proxy is ready".into();
    }
    let names = some_of(routing.without_proxy(nodes), 3);
    format!("its pods may run where no kuik proxy is ready: {names}")
}

/// Selectors see only a pod's namespace and labels. Match conditions can see anything.
fn dry_run_key(routing: &Routing, details: &Details) -> DryRunKey {
    if routing.has_match_conditions() {
        return DryRunKey::Own(details.origin.clone());
    }
    let mut labels = details.pod.metadata.labels.clone().unwrap_or_default();
    labels.remove(MANAGED_LABEL);
    DryRunKey::Alike {
        identity: PullIdentity::clone(&details.identity),
        labels,
    }
}

fn after_dry_run(
    routing: &Routing,
    used: &Use,
    details: &Details,
    key: &DryRunKey,
    admitted: &Pod,
) -> Cover {
    if !dry_run::was_seen_by_webhook(admitted) {
        let why = "a dry-run pod was admitted without the cache's webhook, which cannot be \
                   reached or leaves it out";
        return Cover::NotServed(why.into());
    }
    // A shared dry run was that of another workload, whose images say nothing of these.
    if let DryRunKey::Alike { .. } = key {
        return Cover::Served;
    }
    // Under OnFailure the webhook asks the registry before it rewrites, and may find it well.
    if routing.settings.rewrite_policy == RewritePolicy::OnFailure {
        return Cover::Served;
    }
    let nodes = routing.nodes_for(&details.pod);
    for subject in details.subjects(used) {
        let decision =
            routing.with_facts(subject, &nodes, |facts| decide(facts, Occasion::Admission));
        let is_unchanged = images::slots(admitted)
            .any(|slot| slot.place != Place::Annotation && slot.image == subject.written);
        if decision == Decision::Use(Name::Proxy) && is_unchanged {
            let why = "the cache's webhook left the image of a dry-run pod as it was";
            return Cover::NotServed(why.into());
        }
    }
    Cover::Served
}
