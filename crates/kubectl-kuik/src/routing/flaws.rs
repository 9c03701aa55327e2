//! What keeps the image cache from protecting pods, beyond the state of its own objects.

use cache_client::route::{Exclusion, Explanation, Scope};
use controller_kit::watch::Key;
use derive_more::Display;
use image_usage::pods::Pod;
use kuik_core::text::some_of;

use super::{Installation, Routing, dry_run};
use crate::cluster::Cluster;

#[derive(Display)]
pub enum Flaw {
    #[display("{}", Exclusion::NoWebhook)]
    NoWebhook,
    #[display("no replica with the store is ready")]
    CacheDown,
    /// The text says on which nodes.
    #[display("no proxy is ready on {_0}; its log or /readyz says why")]
    NoProxy(String),
    #[display("no replica moves pods that fail to pull")]
    NoRepair,
    /// A dry-run pod in this namespace got past the webhook.
    #[display(
        "a dry-run pod in {_0} was admitted without the webhook; the API server cannot reach it"
    )]
    WebhookUnreachable(String),
    /// The text says what could not be checked.
    Unchecked(String),
}

impl Flaw {
    pub fn reason(&self) -> &'static str {
        match self {
            Self::NoWebhook => "NoWebhook",
            Self::CacheDown => "CacheDown",
            Self::NoProxy(_) => "NoProxy",
            Self::NoRepair => "NoRepair",
            Self::WebhookUnreachable(_) => "WebhookUnreachable",
            Self::Unchecked(_) => "Unchecked",
        }
    }
}

impl Installation {
    pub async fn flaws(&self, cluster: &Cluster) -> Vec<Flaw> {
        let routing = match self {
            Self::Absent => return Vec::new(),
            Self::NoWebhook => return vec![Flaw::NoWebhook],
            Self::Hidden => return ask_webhook(cluster).await,
            Self::Unknown(why) => return vec![Flaw::Unchecked(why.clone())],
            Self::Routing(routing) => routing,
        };

        let mut flaws = Vec::new();
        if !routing.observed.is_cache_ready() {
            flaws.push(Flaw::CacheDown);
        }
        flaws.extend(check_proxies(routing));
        if routing.settings.rewrite_images {
            if routing.is_repair_down {
                flaws.push(Flaw::NoRepair);
            }
            flaws.extend(check_webhook(cluster, routing).await);
        }
        flaws
    }
}

/// The flaws as the webhook tells them to the caller's namespace.
async fn ask_webhook(cluster: &Cluster) -> Vec<Flaw> {
    let pod = match dry_run::any_pod(cluster, &cluster.namespace).await {
        Ok(pod) => pod,
        Err(why) => return vec![Flaw::Unchecked(why)],
    };
    let Some(explanation) = Explanation::on(&pod) else {
        return vec![Flaw::Unchecked(dry_run::UNANSWERED.into())];
    };
    let mut flaws = Vec::new();
    if !explanation.is_cache_ready {
        flaws.push(Flaw::CacheDown);
    }
    if explanation.nodes_without_proxy > 0 {
        let nodes = format!("{} of the nodes", explanation.nodes_without_proxy);
        flaws.push(Flaw::NoProxy(nodes));
    }
    flaws
}

fn check_proxies(routing: &Routing) -> Option<Flaw> {
    if !routing.has_any_proxy() {
        return Some(Flaw::NoProxy("any node".into()));
    }
    let without_proxy = routing.without_proxy(&routing.nodes_for(&Pod::default()));
    if without_proxy.is_empty() {
        return None;
    }
    Some(Flaw::NoProxy(some_of(without_proxy, 5)))
}

/// Admits a dry-run pod in a namespace that is routed. The caller's own is tried first.
async fn check_webhook(cluster: &Cluster, routing: &Routing) -> Option<Flaw> {
    let all = routing.observed.namespaces.keys();
    let own = cluster.namespace.as_str();
    let mut namespaces = [own].into_iter().chain(all.iter().map(Key::name));
    let is_routed =
        |namespace: &&str| routing.pod_scope(namespace, &Pod::default()) == Scope::Routed;
    let Some(namespace) = namespaces.find(is_routed) else {
        let why = "the webhook selects no plain pod to try it with; kubectl kuik audit tries your \
                   workloads";
        return Some(Flaw::Unchecked(why.into()));
    };

    match dry_run::any_pod(cluster, namespace).await {
        Ok(pod) if dry_run::was_seen_by_webhook(&pod) => None,
        Ok(_) => Some(Flaw::WebhookUnreachable(namespace.into())),
        Err(why) => Some(Flaw::Unchecked(why)),
    }
}
