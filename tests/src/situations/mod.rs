//! Do no harm: each kind of image under each failure, beside a control that opts out of the cache.
//!
//! Wherever the control starts, so must our pod. Where the image is cached, ours must start
//! although the control does not. And `kubectl kuik audit` must have said beforehand which of the
//! two it would be. The same code runs on the simulated nodes and on real ones, and states what the
//! control will do, so it also holds the model to the real thing.

pub mod simulated;
mod workload;

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures::future::try_join_all;
use serde_json::{Value, json};
use workload::Workload;

use crate::{
    Cluster, Power,
    api::{items, text},
    cache::object_name,
    differential::registry::{BY_NODE, ScriptedRegistry, VALID},
    eventually, eventually_within,
    front::{Auth, Front},
    objects::{pod, pull_secret, with},
    registry::Registry,
    sandbox::Sandbox,
    story::Narrator,
};

/// A pod may wait out the restore delay more than once, and a kubelet's back-off after that.
pub(crate) const SETTLE: Duration = Duration::from_secs(420);
pub(crate) const SECRET_PASSWORD: &str = "known-to-pods";
const NODE_PASSWORD: &str = "known-to-nodes";
/// The name of the pull secret in each situation's namespace.
const PULL_SECRET: &str = "login";

/// Whether the cache is to help a pod.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Side {
    /// It is.
    Ours,
    /// The pod opts out of the cache.
    Control,
}

/// How a pod gets its image.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    /// Anyone may pull it.
    Public,
    /// The pod has a pull secret.
    BySecret,
    /// Only the node has a login.
    ByNodeLogin,
    /// Its registry has lost it, and the node holds it.
    OnlyOnNode,
    /// It is public, with `imagePullPolicy: Always`.
    Always,
    /// It is public, and pinned by digest.
    Digest,
    /// It is public, and is that of an init container too.
    Init,
}

/// What is down.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Outage {
    /// Nothing is.
    Nothing,
    /// The registry.
    Registry,
    /// The registry, and for a while the pod with the store.
    Cache,
    /// The registry, and for a while the node's proxy.
    Proxy,
    /// The registry and cluster DNS.
    Dns,
    /// The registry, while the node loses power and comes back.
    Power,
}

/// Whether the node has run the workload before.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum History {
    /// It has never had the image.
    Cold,
    /// One pod of the workload runs there.
    Warm,
}

impl Kind {
    /// Every kind.
    pub const ALL: [Self; 7] = [
        Self::Public,
        Self::BySecret,
        Self::ByNodeLogin,
        Self::OnlyOnNode,
        Self::Always,
        Self::Digest,
        Self::Init,
    ];

    fn can_be_cached(self) -> bool {
        !matches!(self, Self::ByNodeLogin | Self::OnlyOnNode)
    }
}

impl Outage {
    /// Every outage.
    pub const ALL: [Self; 6] = [
        Self::Nothing,
        Self::Registry,
        Self::Cache,
        Self::Proxy,
        Self::Dns,
        Self::Power,
    ];

    /// Every case that can arise in it. A node that loses power matters only to the pods that it
    /// runs.
    pub fn every_case(self) -> Vec<(Kind, History)> {
        let mut cases: Vec<_> = Kind::ALL.map(|kind| (kind, History::Warm)).into();
        if self != Self::Power {
            cases.extend(
                Kind::ALL
                    .iter()
                    .filter(|kind| **kind != Kind::OnlyOnNode)
                    .map(|kind| (*kind, History::Cold)),
            );
        }
        cases
    }

    fn keeps_the_cache_from_serving(self) -> bool {
        matches!(self, Self::Cache | Self::Proxy)
    }
}

/// Fronts before the upstream registry that each want a password.
pub struct PrivateRegistries {
    /// Pods have its password in a pull secret.
    pub by_secret: Front,
    /// Only nodes have its password.
    pub by_node_login: Front,
    /// It has repositories of each kind.
    pub scripted: ScriptedRegistry,
}

impl PrivateRegistries {
    /// Opens all before `upstream`.
    pub fn start(sandbox: &Sandbox, upstream: &Registry) -> Result<Self> {
        let registries = Self {
            by_secret: Front::new(sandbox, upstream)?,
            by_node_login: Front::new(sandbox, upstream)?,
            scripted: ScriptedRegistry::start(sandbox, upstream)?,
        };
        registries.by_secret.require(Auth::Basic(SECRET_PASSWORD));
        registries.by_node_login.require(Auth::Basic(NODE_PASSWORD));
        Ok(registries)
    }
}

/// The `host:port` by which pods know each registry.
#[derive(Clone)]
pub struct Hosts {
    /// The upstream registry.
    pub public: String,
    /// See [`PrivateRegistries::by_secret`].
    pub by_secret: String,
    /// See [`PrivateRegistries::by_node_login`].
    pub by_node_login: String,
    /// See [`PrivateRegistries::scripted`].
    pub scripted: String,
}

impl Hosts {
    /// The kubelet's own `config.json`. Each node has another password for the scripted registry, as
    /// nodes do that have logged in to a cloud at different times.
    pub fn login_of(&self, node: &str) -> Value {
        json!({"auths": {
            &self.by_node_login: {"username": "user", "password": NODE_PASSWORD},
            format!("{}/{BY_NODE}", self.scripted): {
                "username": "node",
                "password": format!("{VALID}{node}"),
            },
        }})
    }
}

/// A cluster with the image cache, whose parts can be taken down. Faults of a node strike the last
/// one.
#[expect(async_fn_in_trait, reason = "scenarios are not sent between threads")]
pub trait Breakable: Cluster {
    /// How pods know the registries.
    fn hosts(&self) -> Hosts;

    /// The registry behind all of those.
    fn upstream(&self) -> &Registry;

    /// The one of those whose answers can be scripted.
    fn scripted(&self) -> &ScriptedRegistry;

    /// Takes down or brings back what `outage` has beside the registry, and waits until Kubernetes
    /// shows that.
    async fn switch(&self, outage: Outage, power: Power) -> Result<()>;
}

fn last_node(cluster: &impl Cluster) -> Result<String> {
    cluster.nodes().pop().context("there is no node")
}

/// Plays one outage for several workloads at once, in a namespace of their own.
pub async fn play<C: Breakable>(
    cluster: &C,
    outage: Outage,
    cases: &[(Kind, History)],
    narrator: &impl Narrator,
) -> Result<()> {
    narrator.step(&format!("Outage::{outage:?}, with {cases:?}"));
    let api = cluster.api();
    let namespace = format!("{outage:?}-{:04x}", fastrand::u16(..)).to_lowercase();
    api.namespace(&namespace).await?;
    let secret = pull_secret(PULL_SECRET, &cluster.hosts().by_secret, SECRET_PASSWORD);
    api.create(with(secret, "/metadata/namespace", namespace.as_str()))
        .await?;
    let mut creations = Vec::new();
    for (kind, history) in cases {
        for side in [Side::Ours, Side::Control] {
            creations.push(Workload::create(cluster, &namespace, *kind, *history, side));
        }
    }
    let workloads = try_join_all(creations).await?;

    let is_cached = |workload: &Workload| {
        workload.side == Side::Ours
            && workload.kind.can_be_cached()
            && !outage.keeps_the_cache_from_serving()
    };
    if outage != Outage::Power {
        cluster.switch(outage, Power::Off).await?;
    }
    expect_verdicts(cluster, &namespace, &workloads, is_cached).await?;

    if outage != Outage::Nothing {
        cluster.switch_upstream(Power::Off).await?;
    }
    if outage == Outage::Power {
        cluster.switch(outage, Power::Off).await?;
        cluster.switch(outage, Power::On).await?;
    } else {
        try_join_all(workloads.iter().map(|workload| workload.add_pod(api))).await?;
    }
    let control_starts = |workload: &Workload| match workload.history {
        _ if outage == Outage::Nothing => true,
        History::Warm => workload.kind != Kind::Always,
        History::Cold => false,
    };
    let starts = |workload: &Workload| control_starts(workload) || is_cached(workload);
    expect_pods(cluster, outage, &workloads, starts).await?;
    let count = |side| {
        workloads
            .iter()
            .filter(|workload| workload.side == side && starts(workload))
            .count()
    };
    narrator.show(&format!(
        "of {} each, {} of ours start and {} controls, as the audit said",
        cases.len(),
        count(Side::Ours),
        count(Side::Control)
    ));

    if outage != Outage::Power {
        cluster.switch(outage, Power::On).await?;
    }
    if outage.keeps_the_cache_from_serving() {
        let starts = |workload: &Workload| {
            control_starts(workload)
                || (workload.side == Side::Ours && workload.kind.can_be_cached())
        };
        expect_pods(cluster, outage, &workloads, starts).await?;
        narrator.show("once it is back, every cached image starts, with the registry still down");
    }
    api.delete("Namespace", &namespace).await?;
    cluster.switch_upstream(Power::On).await
}

/// Waits until the audit calls exactly the expected workloads `cached`.
async fn expect_verdicts<C: Breakable>(
    cluster: &C,
    namespace: &str,
    workloads: &[Workload],
    is_cached: impl Fn(&Workload) -> bool,
) -> Result<()> {
    let check = async || {
        let output = cluster
            .api()
            .kuik(&["audit", "--no-probe", "-o=json", "-n", namespace])
            .await?;
        let report: Value = serde_json::from_str(&output.stdout).with_context(|| output.stderr)?;
        for workload in workloads {
            let item = items(&report["items"])
                .iter()
                .find(|item| item["name"] == workload.name);
            let item = item.with_context(|| format!("the audit leaves out {}", workload.name))?;
            let expected = if is_cached(workload) {
                "cached"
            } else {
                "at-risk"
            };
            ensure!(
                item["verdict"] == expected,
                "it should be {expected}: {item}"
            );
        }
        Ok(())
    };
    eventually("the audit's verdicts", check).await
}

/// Waits until the pods that should start have, and all others fail to pull under their original
/// names.
async fn expect_pods<C: Breakable>(
    cluster: &C,
    outage: Outage,
    workloads: &[Workload],
    starts: impl Fn(&Workload) -> bool,
) -> Result<()> {
    let namespace = &workloads.first().context("there is no workload")?.namespace;
    let check = async || {
        let pods = cluster.api().get("Pod", &format!("{namespace}/")).await?;
        for workload in workloads {
            workload.check(items(&pods["items"]), outage, starts(workload))?;
        }
        Ok(pods)
    };
    let pods = eventually_within(SETTLE, "the pods to start or to be stuck", check).await?;
    workloads
        .iter()
        .try_for_each(|workload| workload.check_unharmed(items(&pods["items"]), outage))
}

/// The first pod from a registry whose login only nodes have starts, and is told why it was moved.
/// A pod with another tag then loses no time. It must run before anything else has used that
/// registry.
pub async fn first_pod_of_a_node_login<C: Breakable>(
    cluster: &C,
    narrator: &impl Narrator,
) -> Result<()> {
    narrator.step("Start pods from a registry whose login only the nodes have");
    let api = cluster.api();
    let hosts = cluster.hosts();
    let node = last_node(cluster)?;
    let start = async |name: &str| {
        let (public, _) = cluster
            .push_runnable(&format!("node-login/app:{name}"))
            .await?;
        let image = public.replacen(&hosts.public, &hosts.by_node_login, 1);
        let admitted = api.create(pod(name, &node, &[&image])).await?;
        let is_running = async || Ok(api.get("Pod", name).await?["status"]["phase"] == "Running");
        eventually(&format!("the pod {name} to run"), is_running).await?;
        api.phase("CachedImage", &object_name(&image), "ErrImagePull")
            .await?;
        anyhow::Ok(text(&admitted["spec"]["containers"][0]["image"]) != image)
    };

    ensure!(
        start("first").await?,
        "the first pod was not rewritten, so it shows nothing"
    );
    let event = api.event("first", "OriginalImageRestored").await?;
    ensure!(
        event.contains("refused access (401)"),
        "the event lacks the cause: {event}"
    );
    narrator.show(&event);
    ensure!(
        !start("second").await?,
        "a later pod was rewritten, although that is known to fail"
    );
    narrator.show("a pod with another tag keeps its name from the start");
    api.delete("Pod", "first").await?;
    api.delete("Pod", "second").await
}
