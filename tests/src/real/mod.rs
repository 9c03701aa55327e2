//! A cluster with real nodes: a kubelet, containerd, kube-proxy, a CNI and DNS, running kuik's
//! images and overlays.
//!
//! A provider only starts the machines and reaches into them ([`Machines`]). The registries, the
//! installation and the scenarios are the same for all.

mod crio;
mod eraser;
mod first_run;
pub mod kind;
pub mod lifecycle;
mod mirror;
pub mod overlay;
mod peers;
pub mod recovery;
pub mod scenarios;
pub mod vm;
mod withdrawal;

use std::{
    fs,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use kuik_core::{Digest, transfer::CACHE_NAME};
use serde_json::{Value, json};

use crate::{
    CONTROLLERS, Cluster, Mode, Power,
    api::{Api, condition, items, text},
    differential::registry::ScriptedRegistry,
    eventually,
    image::Image,
    link::Link,
    registry::Registry,
    sandbox::Sandbox,
    situations::{Breakable, Hosts, Outage, PrivateRegistries},
};

/// Emulated nodes are slow, and a machine that runs them may be too.
const DEADLINE: Duration = Duration::from_secs(1200);
/// The bytes a second of one connection of [`Real::link`]. Emulated nodes can keep up with eight.
pub const LINK_RATE: u64 = 300_000;
/// The tag of kuik's images.
pub const TAG: &str = "e2e";

/// Where the build leaves what a real cluster needs: `busybox`, the layouts in `images`, and
/// `shipped`.
pub fn inputs() -> PathBuf {
    crate::target().join("e2e")
}

/// Which kuik is installed.
#[derive(Clone, Copy)]
pub enum Version {
    /// That of the working tree.
    Current,
    /// The first release.
    Released,
}

impl Version {
    /// The tag of its images.
    pub fn tag(self) -> &'static str {
        match self {
            Self::Current => TAG,
            Self::Released => "0.1.0",
        }
    }

    /// The directory with its `kustomize` and its `deploy`.
    pub fn checkout(self) -> PathBuf {
        match self {
            Self::Current => inputs().join("shipped"),
            Self::Released => crate::target().join("released/source"),
        }
    }

    /// The layout of a controller's image, under `images`.
    pub fn layout(self, controller: &str) -> String {
        match self {
            Self::Current => format!("kuik-{controller}"),
            Self::Released => format!("kuik-{controller}-released"),
        }
    }
}

/// What differs between providers of real nodes.
#[expect(async_fn_in_trait, reason = "scenarios are not sent between threads")]
pub trait Machines: Sized {
    /// Starts a cluster with two nodes that run pods. `system` is a registry that never goes down.
    async fn start(sandbox: &Arc<Sandbox>, system: &Registry) -> Result<Self>;

    /// The administrator's access.
    fn api(&self) -> &Api;

    /// The names of the two nodes.
    fn nodes(&self) -> [String; 2];

    /// Lets nodes and pods reach a server on this machine's loopback, and gives the `host:port`
    /// that they know it by.
    fn expose(&self, loopback: &str) -> Result<String>;

    /// Runs a shell script as root on a node, and gives what it printed if it succeeded.
    async fn shell(&self, node: &str, script: &str) -> Result<String>;

    /// Cuts a node's power, or gives it back.
    async fn set_power(&self, node: &str, power: Power) -> Result<()>;

    /// Stops cluster DNS, or starts it again.
    async fn set_dns(&self, power: Power) -> Result<()>;

    /// Writes the nodes' logs to a directory.
    async fn save_logs(&self, directory: &Path) -> Result<()>;
}

/// A cluster of real nodes, and the registries that it pulls from.
pub struct Real<M> {
    /// The nodes and the control plane.
    pub machines: M,
    /// The nodes, of which the last does not run the pod with the store.
    nodes: Vec<String>,
    hosts: Hosts,
    /// How the cluster knows the registry of kuik's own images.
    system_host: String,
    system: Registry,
    upstream: Registry,
    /// A slow way to `upstream`.
    pub link: Link,
    /// How the cluster knows that.
    link_host: String,
    private: PrivateRegistries,
    busybox: Bytes,
}

impl<M: Machines> Real<M> {
    /// Starts everything but kuik.
    pub async fn start(sandbox: &Arc<Sandbox>) -> Result<Self> {
        crate::wait::set_usual_deadline(DEADLINE);
        let (system, upstream) =
            tokio::try_join!(Registry::start(sandbox), Registry::start(sandbox))?;
        let private = PrivateRegistries::start(sandbox, &upstream)?;
        let machines = M::start(sandbox, &system).await?;
        let hosts = Hosts {
            public: machines.expose(&upstream.host)?,
            by_secret: machines.expose(&private.by_secret.host)?,
            by_node_login: machines.expose(&private.by_node_login.host)?,
            scripted: machines.expose(&private.scripted.front.host)?,
        };
        let link = Link::to(sandbox, &upstream.host, LINK_RATE)?;
        let real = Self {
            nodes: machines.nodes().into(),
            system_host: machines.expose(&system.host)?,
            link_host: machines.expose(&link.host)?,
            link,
            busybox: fs::read(inputs().join("busybox"))?.into(),
            machines,
            hosts,
            system,
            upstream,
            private,
        };
        real.set_up_nodes().await?;
        Ok(real)
    }

    /// Destroys the control plane and the nodes, and starts new ones. The registries stay.
    pub async fn with_new_machines(self) -> Result<Self> {
        let sandbox = self.api().sandbox.clone();
        drop(self.machines);
        let machines = M::start(&sandbox, &self.system).await?;
        let real = Self {
            nodes: machines.nodes().into(),
            machines,
            ..self
        };
        real.set_up_nodes().await?;
        Ok(real)
    }

    async fn set_up_nodes(&self) -> Result<()> {
        for node in &self.nodes {
            self.machines.shell(node, &self.node_setup(node)).await?;
        }
        Ok(())
    }

    /// The runtime that each node reports, as a sentence.
    pub async fn runtimes(&self) -> Result<String> {
        let mut clauses = Vec::new();
        for node in &self.nodes {
            let info = self.api().get("Node", node).await?["status"]["nodeInfo"].take();
            clauses.push(format!(
                "{node} has {}",
                text(&info["containerRuntimeVersion"])
            ));
        }
        Ok(clauses.join(", and "))
    }

    fn registry_hosts(&self) -> [&str; 6] {
        [
            &self.system_host,
            &self.hosts.public,
            &self.hosts.by_secret,
            &self.hosts.by_node_login,
            &self.hosts.scripted,
            &self.link_host,
        ]
    }

    /// The script that lets a node pull from the registries over plain HTTP, and gives it its own
    /// login.
    fn node_setup(&self, node: &str) -> String {
        let mut script = String::new();
        for host in self.registry_hosts() {
            script += &plain_http_script(host);
        }
        let login = self.hosts.login_of(node);
        script += &format!("echo '{login}' >/var/lib/kubelet/config.json\n");
        // A kubelet that has pulled already remembers for minutes that it had no login.
        script + "if [ -d /run/systemd/system ]; then systemctl restart kubelet; fi\n"
    }

    /// Pushes an image that runs and has these layers, and gives its name behind [`Self::link`].
    pub async fn push_behind_link(&self, name: &str, layers: Vec<Bytes>) -> Result<String> {
        let content = Image::runnable_with(&self.busybox, layers);
        self.upstream.push(name, &content).await?;
        Ok(format!("{}/{name}", self.link_host))
    }

    /// Pushes the image of one controller to the system registry, and gives the name that pods know
    /// it by.
    pub async fn push_controller(
        &self,
        controller: &str,
        layout: &str,
        tag: &str,
    ) -> Result<String> {
        let layout = inputs().join("images").join(layout).display().to_string();
        let name = format!("kuik-{controller}:{tag}");
        self.api()
            .sandbox
            .run(
                "crane",
                &["push", &layout, &format!("{}/{name}", self.system.host)],
            )
            .await?;
        Ok(format!("{}/{name}", self.system_host))
    }

    async fn push_controllers(&self, version: Version) -> Result<()> {
        for controller in CONTROLLERS {
            self.push_controller(controller, &version.layout(controller), version.tag())
                .await?;
        }
        Ok(())
    }

    /// Applies the overlays, and waits until every pod has rolled.
    async fn roll_out(&self, version: Version, mode: Mode, components: &[&str]) -> Result<()> {
        let api = self.api();
        let hosts = self.registry_hosts();
        let directory = overlay::write(&api.sandbox, version, mode, components, &hosts)?;
        api.kubectl(&[
            "apply",
            "--server-side",
            "--force-conflicts",
            "-k",
            &directory,
        ])
        .await?;
        self.all_rolled_out().await
    }

    /// Installs all five controllers from their images and `prod` overlays.
    pub async fn install(&mut self) -> Result<()> {
        self.push_controllers(Version::Current).await?;
        self.apply(Mode::OnFailure).await?;

        let stores = self.pods_of("controller").await?;
        let store_node = text(&stores.first().context("the cache has no pod")?["spec"]["nodeName"]);
        self.nodes.sort_by_key(|node| node != store_node);
        Ok(())
    }

    /// Applies the overlays with the cache in `mode`, and waits until every pod has rolled and the
    /// webhook answers.
    pub async fn apply(&self, mode: Mode) -> Result<()> {
        self.apply_with(mode, &[]).await
    }

    /// Like [`Self::apply`], with more of the shipped components.
    pub async fn apply_with(&self, mode: Mode, components: &[&str]) -> Result<()> {
        self.roll_out(Version::Current, mode, components).await?;
        self.until_in_mode(mode).await
    }

    /// Waits until every pod has rolled, and the cache acts in `mode`.
    async fn until_in_mode(&self, mode: Mode) -> Result<()> {
        let api = self.api();
        self.all_rolled_out().await?;
        let is_published = async || {
            let settings = crate::cache::published_settings(api).await?;
            Ok(mode.is_that_of(&settings))
        };
        eventually("the cache's settings", is_published).await?;
        if mode != Mode::Mirror {
            eventually("the webhook", async || {
                crate::cache::ImageCache::check_webhook(api).await
            })
            .await?;
        }
        Ok(())
    }

    /// Waits until each of kuik's workloads has only ready pods of its current template.
    pub async fn all_rolled_out(&self) -> Result<()> {
        let check = async || {
            for kind in ["deployments", "daemonsets"] {
                let path =
                    format!("/apis/apps/v1/{kind}?labelSelector=app.kubernetes.io/part-of%3Dkuik");
                let listed = self
                    .api()
                    .request(http::Method::GET, &path, "application/json", &Value::Null)
                    .await?;
                for workload in items(&listed["items"]) {
                    ensure!(
                        is_rolled_out(workload),
                        "{} has {}",
                        workload["metadata"]["name"],
                        workload["status"]
                    );
                }
            }
            Ok(())
        };
        eventually("kuik's pods", check).await
    }

    /// The pods of one component of the cache.
    async fn pods_of(&self, component: &str) -> Result<Vec<Value>> {
        let mut pods =
            items(&self.api().get("Pod", &format!("{CACHE_NAME}/")).await?["items"]).to_vec();
        pods.retain(|pod| pod["metadata"]["labels"]["app.kubernetes.io/component"] == component);
        Ok(pods)
    }

    /// Waits until a component has exactly `count` pods, all of them ready.
    async fn until_pods(&self, component: &str, count: usize) -> Result<()> {
        let check = async || {
            let pods = self.pods_of(component).await?;
            Ok(pods.len() == count
                && pods
                    .iter()
                    .all(|pod| condition(pod, "Ready")["status"] == "True"))
        };
        eventually(&format!("{count} pods of the cache's {component}"), check)
            .await
            .map(drop)
    }

    /// Kubernetes shows nothing of a short power cut, and kind's nodes keep the host's boot ID. So what is
    /// waited for is the status that a kubelet writes when it starts.
    async fn power_on(&self, node: &str) -> Result<()> {
        let heartbeat = async || {
            let node = self.api().get("Node", node).await?;
            anyhow::Ok(condition(&node, "Ready")["lastHeartbeatTime"].clone())
        };
        let before = heartbeat().await?;
        self.machines.set_power(node, Power::On).await?;
        eventually(
            "the node to boot",
            async || Ok(heartbeat().await? != before),
        )
        .await
        .map(drop)
    }

    /// Writes the objects and the logs that tell why a scenario has failed.
    pub async fn save_logs(&self, directory: &Path) -> Result<()> {
        for kind in ["pods", "events", "cachedimages"] {
            let listed = self
                .api()
                .output(
                    "kubectl",
                    &["get", kind, "--all-namespaces", "--output=yaml"],
                )
                .await?;
            fs::write(directory.join(format!("{kind}.yaml")), listed.stdout)?;
        }
        self.machines.save_logs(directory).await
    }
}

/// The script that lets a node pull from a registry over plain HTTP, with containerd or with CRI-O.
fn plain_http_script(host: &str) -> String {
    let directory = format!("/etc/containerd/certs.d/{host}");
    // containerd 1.7 passes over a file that has no host table.
    let hosts = format!("server = \"http://{host}\"\n[host.\"http://{host}\"]");
    let drop_ins = "/etc/containers/registries.conf.d";
    let entry = format!("[[registry]]\nlocation = \"{host}\"\ninsecure = true");
    format!(
        "mkdir -p '{directory}' {drop_ins}\n\
         echo '{hosts}' >'{directory}/hosts.toml'\n\
         echo '{entry}' >'{drop_ins}/{host}.conf'\n"
    )
}

fn is_rolled_out(workload: &Value) -> bool {
    let status = &workload["status"];
    let count = |value: &Value| value.as_u64().unwrap_or(0);
    let (wanted, fields) = if status["desiredNumberScheduled"].is_null() {
        (
            count(&workload["spec"]["replicas"]),
            ["replicas", "updatedReplicas", "readyReplicas"],
        )
    } else {
        (
            count(&status["desiredNumberScheduled"]),
            [
                "currentNumberScheduled",
                "updatedNumberScheduled",
                "numberReady",
            ],
        )
    };
    status["observedGeneration"] == workload["metadata"]["generation"]
        && fields.iter().all(|field| count(&status[field]) == wanted)
}

impl<M: Machines> Cluster for Real<M> {
    fn api(&self) -> &Api {
        self.machines.api()
    }

    fn nodes(&self) -> Vec<String> {
        self.nodes.clone()
    }

    async fn push(&self, name: &str, image: &Image) -> Result<String> {
        self.upstream.push(name, image).await?;
        Ok(format!("{}/{name}", self.hosts.public))
    }

    async fn push_runnable(&self, name: &str) -> Result<(String, Digest)> {
        let image = Image::runnable(&self.busybox, name);
        Ok((self.push(name, &image).await?, image.digest))
    }

    async fn switch_upstream(&self, power: Power) -> Result<()> {
        self.upstream.switch(power).await
    }
}

impl<M: Machines> Breakable for Real<M> {
    fn hosts(&self) -> Hosts {
        self.hosts.clone()
    }

    fn upstream(&self) -> &Registry {
        &self.upstream
    }

    fn scripted(&self) -> &ScriptedRegistry {
        &self.private.scripted
    }

    async fn switch(&self, outage: Outage, power: Power) -> Result<()> {
        let api = self.api();
        let node = self.nodes.last().context("there is no node")?;
        match outage {
            Outage::Nothing | Outage::Registry => Ok(()),
            Outage::Cache => {
                let replicas = power.replicas();
                let patch = json!({"spec": {"replicas": replicas}});
                api.patch("Deployment", &format!("{CACHE_NAME}/{CACHE_NAME}"), patch)
                    .await?;
                self.until_pods("controller", replicas).await
            }
            Outage::Proxy => {
                let before = self.pods_of("proxy").await?.len();
                let (label, after) = match power {
                    Power::On => (Value::Null, before + 1),
                    Power::Off => (json!("true"), before - 1),
                };
                api.patch(
                    "Node",
                    node,
                    json!({"metadata": {"labels": {overlay::NO_PROXY_LABEL: label}}}),
                )
                .await?;
                self.until_pods("proxy", after).await
            }
            Outage::Dns => self.machines.set_dns(power).await,
            Outage::Power if power == Power::Off => {
                // What the node has written must be on its disk, or the scenario would test
                // containerd's recovery.
                self.machines.shell(node, "sync").await?;
                self.machines.set_power(node, Power::Off).await
            }
            Outage::Power => self.power_on(node).await,
        }
    }
}
