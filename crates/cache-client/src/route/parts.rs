//! The image cache's own pods, whose readiness says whether a pull through the proxy can work.

use std::net::IpAddr;

use controller_kit::watch::Cache;
use image_usage::pods::Pod;
use kuik_core::transfer::CACHE_NAME;

/// The label selector of the cache's own pods.
pub const CACHE_PODS_SELECTOR: &str = "app.kubernetes.io/name=kuik-image-cache";

/// The Lease of the one replica that repairs pods.
pub const ROUTER_LEASE: &str = "kuik-image-cache-router";

/// What one of the cache's pods shows.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Part {
    /// A replica that serves the store is ready.
    Controller,
    /// A replica that only admits and repairs pods is ready.
    Router,
    /// The proxy of this node is ready.
    Proxy(String),
    /// The proxy of this node runs, whether or not it is ready.
    RunningProxy(String),
    /// This node's runtime is CRI-O.
    CriO(String),
}

/// What is known of the proxies of the nodes that a pod may get.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Proxies {
    /// Whether they are ready.
    pub are_ready: bool,
    /// Whether they run. One that runs is unready if its runtime does not use it as a mirror.
    pub are_running: bool,
    /// Whether any of them is on a node with CRI-O.
    pub has_cri_o: bool,
}

impl Part {
    /// All that a pod of the cache's namespace shows, which is nothing unless it is one of ours.
    pub fn shown_by(pod: &Pod) -> Vec<Self> {
        if pod.label("app.kubernetes.io/name") != Some(CACHE_NAME) || !pod.is_live() {
            return Vec::new();
        }
        match (
            pod.label("app.kubernetes.io/component"),
            &pod.spec.node_name,
        ) {
            (Some("controller"), _) if pod.is_ready() => vec![Self::Controller],
            (Some("router"), _) if pod.is_ready() => vec![Self::Router],
            (Some("proxy"), Some(node)) => Self::shown_by_proxy(pod, node),
            _ => Vec::new(),
        }
    }

    fn shown_by_proxy(pod: &Pod, node: &str) -> Vec<Self> {
        let container = pod.status_of("proxy");
        let mut parts = Vec::new();
        if pod.is_ready() {
            parts.push(Self::Proxy(node.into()));
        }
        if pod.is_ready() || container.is_some_and(|status| status.is_running()) {
            parts.push(Self::RunningProxy(node.into()));
        }
        if container.is_some_and(|status| status.container_id.starts_with("cri-o://")) {
            parts.push(Self::CriO(node.into()));
        }
        parts
    }
}

/// One of the cache's own pods.
#[derive(PartialEq)]
pub struct OwnPod {
    parts: Vec<Part>,
    /// Its IP address.
    pub address: Option<IpAddr>,
}

impl OwnPod {
    /// Keeps what routing needs of `pod`.
    pub fn of(pod: &Pod) -> Self {
        let address = pod.status.pod_ip.as_deref();
        Self {
            parts: Part::shown_by(pod),
            address: address.and_then(|text| text.parse().ok()),
        }
    }

    /// A cache of them that nothing feeds yet.
    pub fn empty_cache() -> Cache<Self, PartKey> {
        Cache::indexed(Self::keys)
    }

    fn keys(&self) -> Vec<PartKey> {
        let mut keys = Vec::new();
        for part in &self.parts {
            keys.push(PartKey::Exactly(part.clone()));
            match part {
                Part::Proxy(_) => keys.push(PartKey::AnyProxy),
                Part::RunningProxy(_) => keys.push(PartKey::AnyRunningProxy),
                Part::CriO(_) => keys.push(PartKey::AnyCriO),
                Part::Controller | Part::Router => {}
            }
        }
        keys
    }
}

/// A way to look up the cache's own pods.
#[derive(Clone, PartialEq, Eq, Hash)]
pub enum PartKey {
    /// Those that show this part.
    Exactly(Part),
    /// The proxies that are ready.
    AnyProxy,
    /// The proxies that run.
    AnyRunningProxy,
    /// The proxies on nodes with CRI-O.
    AnyCriO,
}
