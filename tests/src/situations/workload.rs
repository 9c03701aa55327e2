//! One Deployment of a situation. Each has an image of its own, so that none gains from what
//! another has pulled.

use anyhow::{Context, Result, ensure};
use cache_client::route::Moves;
use image_usage::pods::Pod;
use kuik_core::{ImageRef, rewrite::POLICY_LABEL};
use serde_json::{Value, json};

use super::{Breakable, History, Kind, Outage, PULL_SECRET, Side, last_node};
use crate::{
    api::{Api, items},
    cache::object_name,
    eventually,
    objects::{pod, pod_spec, with, workload},
};

/// A pod may be moved to the original name, to the proxy's and back for a copy on the node, and to
/// the proxy's once it serves.
const MAX_MOVES: u32 = 4;

pub struct Workload {
    pub namespace: String,
    pub name: String,
    pub kind: Kind,
    pub history: History,
    pub side: Side,
    image: String,
}

impl Workload {
    /// Creates it, and waits until the cache has done what it can for it, and a warm one runs.
    pub async fn create<C: Breakable>(
        cluster: &C,
        namespace: &str,
        kind: Kind,
        history: History,
        side: Side,
    ) -> Result<Self> {
        let api = cluster.api();
        let name = format!("{kind:?}-{history:?}-{side:?}").to_lowercase();
        let image = publish(cluster, namespace, &name, kind).await?;
        let this = Self {
            namespace: namespace.into(),
            name,
            kind,
            history,
            side,
            image,
        };
        api.create(this.deployment(&last_node(cluster)?)).await?;

        if side == Side::Ours {
            let phase = if kind.can_be_cached() {
                "Ready"
            } else {
                "ErrImagePull"
            };
            wait_for(
                api,
                "CachedImage",
                &object_name(&this.image),
                "/status/phase",
                json!(phase),
            )
            .await?;
        }
        if history == History::Warm {
            this.scale(api, 1).await?;
            wait_for(
                api,
                "Deployment",
                &this.path(),
                "/status/readyReplicas",
                json!(1),
            )
            .await?;
        }
        Ok(this)
    }

    fn path(&self) -> String {
        format!("{}/{}", self.namespace, self.name)
    }

    /// Its pods find their node through the scheduler, so admission does not know it yet.
    fn deployment(&self, node: &str) -> Value {
        let mut spec = pod_spec(&[&self.image]);
        spec["nodeSelector"] = json!({"kubernetes.io/hostname": node});
        spec["automountServiceAccountToken"] = json!(false);
        spec["terminationGracePeriodSeconds"] = json!(0);
        match self.kind {
            Kind::BySecret => spec["imagePullSecrets"] = json!([{"name": PULL_SECRET}]),
            Kind::Always => spec["containers"][0]["imagePullPolicy"] = json!("Always"),
            Kind::Init => {
                let command = ["/busybox", "true"];
                let init = json!({"name": "init", "image": self.image, "command": command});
                spec["initContainers"] = json!([init]);
            }
            _ => {}
        }
        let mut deployment = workload("Deployment", &self.name, spec);
        deployment["metadata"]["namespace"] = json!(self.namespace);
        deployment["spec"]["replicas"] = json!(0);
        if self.side == Side::Control {
            deployment["spec"]["template"]["metadata"]["labels"][POLICY_LABEL] = json!("ignore");
        }
        deployment
    }

    async fn scale(&self, api: &Api, replicas: usize) -> Result<()> {
        api.patch(
            "Deployment",
            &self.path(),
            json!({"spec": {"replicas": replicas}}),
        )
        .await
        .map(drop)
    }

    fn pods_before(&self) -> usize {
        match self.history {
            History::Cold => 0,
            History::Warm => 1,
        }
    }

    pub async fn add_pod(&self, api: &Api) -> Result<()> {
        self.scale(api, self.pods_before() + 1).await
    }

    /// Fails unless the pod that the outage has struck has started, or else is stuck under its
    /// original name.
    pub fn check(&self, all_pods: &[Value], outage: Outage, should_start: bool) -> Result<()> {
        let name = &self.name;
        let pods = self.own(all_pods);
        // A power cut strikes the pod that is there. Every other outage is met by a new pod.
        let added = if outage == Outage::Power { 0 } else { 1 };
        ensure!(
            pods.len() == self.pods_before() + added,
            "{name} has {} pods",
            pods.len()
        );

        let restarts = expected_restarts(outage);
        let has_started = |pod: &Value| {
            let is_up = |status: &Value| {
                status["state"]["running"].is_object()
                    && status["restartCount"].as_u64() >= Some(restarts)
            };
            items(&pod["status"]["containerStatuses"])
                .first()
                .is_some_and(is_up)
        };
        let waiting = pods.iter().find(|pod| !has_started(pod));
        match waiting {
            None => ensure!(
                should_start,
                "{name} has started, although it should be stuck"
            ),
            Some(pod) => {
                ensure!(
                    !should_start,
                    "{name} has not started: {} {}",
                    pod["metadata"]["annotations"],
                    pod["status"]
                );
                ensure!(
                    self.fails_on_original(pod)?,
                    "{name} is not stuck on its own name yet: {}",
                    pod["status"]
                );
            }
        }
        Ok(())
    }

    /// Fails if a pod has been moved too often, or during a pull that worked, after which the
    /// kubelet restarts it.
    pub fn check_unharmed(&self, all_pods: &[Value], outage: Outage) -> Result<()> {
        let name = &self.name;
        for pod in self.own(all_pods) {
            for status in items(&pod["status"]["containerStatuses"]) {
                let is_spared = status["restartCount"].as_u64() <= Some(expected_restarts(outage));
                ensure!(
                    is_spared,
                    "{name} was restarted: {}",
                    pod["metadata"]["annotations"]
                );
            }
            let moves = Moves::of(&serde_json::from_value(pod.clone())?);
            ensure!(
                moves
                    .containers
                    .values()
                    .all(|last| last.count <= MAX_MOVES),
                "{name} flaps: {moves:?}"
            );
        }
        Ok(())
    }

    fn own<'a>(&self, all_pods: &'a [Value]) -> Vec<&'a Value> {
        all_pods
            .iter()
            .filter(|pod| pod["metadata"]["labels"]["app"] == self.name)
            .collect()
    }

    fn fails_on_original(&self, pod: &Value) -> Result<bool> {
        let pod: Pod = serde_json::from_value(pod.clone())?;
        let (_, _, first) = pod
            .spec
            .containers()
            .next()
            .context("it has no container")?;
        let is_failing = pod
            .status_of(&first.name)
            .is_some_and(|status| status.pull_failure().is_some());
        Ok(is_failing && first.image == self.image)
    }
}

/// How often the outage itself restarts a container.
fn expected_restarts(outage: Outage) -> u64 {
    match outage {
        Outage::Power => 1,
        _ => 0,
    }
}

async fn wait_for(api: &Api, kind: &str, name: &str, pointer: &str, expected: Value) -> Result<()> {
    let check = async || {
        let object = api.get(kind, name).await?;
        ensure!(
            object.pointer(pointer) == Some(&expected),
            "its status is {}",
            object["status"]
        );
        Ok(())
    };
    eventually(
        &format!("{pointer} of {kind} {name} to be {expected}"),
        check,
    )
    .await
}

/// Makes a new image of the given kind, and gives the name that pods use.
async fn publish<C: Breakable>(
    cluster: &C,
    namespace: &str,
    name: &str,
    kind: Kind,
) -> Result<String> {
    let hosts = cluster.hosts();
    let path = format!("{namespace}/{name}");
    let (public, digest) = cluster.push_runnable(&format!("{path}:1")).await?;
    match kind {
        Kind::Public | Kind::Always | Kind::Init => Ok(public),
        Kind::BySecret => Ok(public.replacen(&hosts.public, &hosts.by_secret, 1)),
        Kind::ByNodeLogin => Ok(public.replacen(&hosts.public, &hosts.by_node_login, 1)),
        Kind::Digest => Ok(format!("{}@{digest}", ImageRef::split(&public).0)),
        Kind::OnlyOnNode => {
            let api = cluster.api();
            let metadata =
                json!({"name": name, "namespace": namespace, "labels": {POLICY_LABEL: "ignore"}});
            api.create(with(
                pod(name, &last_node(cluster)?, &[&public]),
                "/metadata",
                metadata,
            ))
            .await?;
            wait_for(api, "Pod", &path, "/status/phase", json!("Running")).await?;
            api.delete("Pod", &path).await?;
            cluster.upstream().delete_digest(&path, &digest).await?;
            Ok(public)
        }
    }
}
