//! Checks each part of an installation by what the API server knows of it.

use std::collections::BTreeMap;

use anyhow::Context;
use controller_kit::watch::list_if_installed;
use k8s_openapi::api::core::v1::PersistentVolumeClaim;
use kube::{ResourceExt, api::ListParams};
use kuik_core::{
    api::peer::ImagePeer,
    conditions::{self, READY},
    text::some_of,
};

use super::{
    check::{Check, Topic},
    survey::{ControllerState, Survey},
};
use crate::{
    cluster::Cluster,
    routing::{Flaw, Installation, Routing},
    status::Health,
};

const ADMISSION: Topic = Topic("admission");

pub fn controllers(survey: &Survey) -> Vec<Check> {
    survey.controllers.iter().filter_map(controller).collect()
}

fn controller(state: &ControllerState) -> Option<Check> {
    let topic = Topic(state.controller.name());
    let selector = state.controller.selector();
    Some(match state.health {
        Health::NotInstalled if state.is_defined => topic.warning(
            "it is not installed, but its CustomResourceDefinitions are",
            "if they are those of the tool that it replaces, follow docs/moving-over.md, or \
             install without this controller",
        ),
        Health::NotInstalled => return None,
        Health::Healthy => topic.ok("it is running"),
        health => topic.problem(
            format!("it is {}", health.word()),
            format!("run kubectl describe pods -A -l {selector}, and read their logs"),
        ),
    })
}

/// The checks of an image cache that is installed.
pub async fn cache(
    cluster: &Cluster,
    survey: &Survey,
    installation: &Installation,
) -> anyhow::Result<Vec<Check>> {
    let mut checks = Vec::new();
    checks.extend(survey.claim.as_ref().map(volume));
    let flaws = installation.flaws(cluster).await;
    let is_admitted = !flaws
        .iter()
        .any(|flaw| matches!(flaw, Flaw::WebhookUnreachable(_) | Flaw::Unchecked(_)));
    let Installation::Routing(routing) = installation else {
        checks.extend(flaws.iter().filter_map(|found| flaw(found, None)));
        return Ok(checks);
    };

    checks.extend(flaws.iter().filter_map(|found| flaw(found, Some(routing))));
    if is_admitted && routing.settings.rewrite_images {
        checks.push(ADMISSION.ok("the webhook has admitted a dry-run pod"));
    }
    checks.push(proxies(survey, routing));
    if routing.settings.peers {
        checks.extend(peers(cluster).await?);
    }
    Ok(checks)
}

fn volume(claim: &PersistentVolumeClaim) -> Check {
    const TOPIC: Topic = Topic("storage");

    let name = claim.name_any();
    let status = claim.status.as_ref();
    let phase = status.and_then(|status| status.phase.as_deref());
    if phase == Some("Bound") {
        return TOPIC.ok("the cache's claim is bound");
    }
    TOPIC.problem(
        format!(
            "the claim {name} is {}, so the cache cannot start",
            phase.unwrap_or("Pending")
        ),
        format!(
            "run kubectl describe pvc {name} --namespace {}. To choose another class, delete the \
             claim and set imageCache.store.storageClass",
            claim.namespace().unwrap_or_default()
        ),
    )
}

fn flaw(flaw: &Flaw, routing: Option<&Routing>) -> Option<Check> {
    let message = flaw.to_string();
    Some(match flaw {
        Flaw::NoWebhook => ADMISSION.problem(message, "apply the cache's manifests again"),
        Flaw::WebhookUnreachable(_) => {
            let port = routing.map_or(0, |routing| routing.settings.webhook_port);
            ADMISSION.problem(
                message,
                format!(
                    "let the control plane reach port {port} of the cache's pods, through any \
                     firewall and NetworkPolicy, or use the mirror"
                ),
            )
        }
        Flaw::Unchecked(_) => ADMISSION.unknown(
            message,
            "run this again once the cache is up, with the right to create pods",
        ),
        Flaw::CacheDown | Flaw::NoRepair => {
            Topic("image-cache").problem(message, "read the log and the events of the cache's pods")
        }
        // Tainted nodes need a proxy too, so there is a check of its own for this.
        Flaw::NoProxy(_) => return None,
    })
}

fn proxies(survey: &Survey, routing: &Routing) -> Check {
    const TOPIC: Topic = Topic("proxies");

    let nodes = survey.linux_nodes().filter(|node| node.is_ready);
    let mut names: Vec<_> = nodes.map(|node| &node.name).collect();
    let total = names.len();
    names.retain(|name| !routing.observed.has_proxy(name));
    if names.is_empty() {
        return TOPIC.ok(format!("each of {total} nodes has one that is ready"));
    }
    TOPIC.problem(
        format!("no proxy is ready on {}", some_of(names, 5)),
        format!(
            "run kubectl get pods --namespace {} -o wide. Read the log of an unready one, and \
             for a missing one the DaemonSet's events and node selector",
            routing.settings.namespace
        ),
    )
}

/// Nodes with the same trouble share a check.
async fn peers(cluster: &Cluster) -> anyhow::Result<Vec<Check>> {
    const TOPIC: Topic = Topic("peers");

    let listed = list_if_installed(&cluster.everywhere(), &ListParams::default(), Some).await;
    let peers: Vec<ImagePeer> = listed
        .context("cannot list ImagePeers")?
        .unwrap_or_default();
    let mut troubles = BTreeMap::<_, Vec<_>>::new();
    for peer in &peers {
        if let Some(status) = &peer.status
            && let Some(ready) = conditions::find_false(&status.conditions, READY)
        {
            let nodes = troubles.entry((&ready.reason, &ready.message));
            nodes.or_default().push(peer.name_any());
        }
    }
    if peers.is_empty() {
        return Ok(vec![TOPIC.problem(
            "no node has an ImagePeer",
            "give the proxies the component peers too, and read their logs",
        )]);
    }
    if troubles.is_empty() {
        let message = format!("each of {} nodes offers its images", peers.len());
        return Ok(vec![TOPIC.ok(message)]);
    }
    // The proxy's own message says what to set.
    let checks = troubles.into_iter().map(|((reason, message), nodes)| {
        TOPIC.problem(format!("{reason} on {}", some_of(nodes, 5)), message)
    });
    Ok(checks.collect())
}
