//! The harness in the role of the nodes: it registers them, and runs the pods that are bound to
//! them.

mod agent;
mod containerd;
pub mod cri;
mod kubelet;
mod pull;
mod resolver;

use std::{collections::HashMap, sync::Arc};

use anyhow::{Context, Result};
use futures::StreamExt;
use kube::{
    ResourceExt,
    api::{ApiResource, DynamicObject},
    runtime::{WatchStreamExt, watcher},
};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use crate::api::{Api, text};

/// Labels a pod that stands for one of the harness's own processes, and that its node leaves alone.
pub const RUN_AS_PROCESS: &str = "run-as-process";

/// All nodes share one loopback, so each one's proxy needs a port of its own.
#[derive(Clone, Copy)]
struct ProxyPorts {
    /// The port in rewritten names.
    named: u16,
    /// The port on which this node's proxy listens.
    actual: u16,
}

/// What makes a node's pulls.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Client {
    /// crane, which shows that a real client can pull.
    #[default]
    Crane,
    /// A model of containerd, which takes no process for each pull.
    Containerd,
    /// The same, with the node's proxy as its mirror.
    ContainerdWithMirror,
}

/// One node.
pub struct Node {
    /// Its name.
    pub name: String,
    arch: String,
    proxy: Mutex<Option<ProxyPorts>>,
    /// Its images and containers.
    pub runtime: cri::Runtime,
    /// Where the node has its runtime's socket, as a pod's `hostPath` must name it.
    pub socket_path: Mutex<String>,
    /// The variables that the eraser's agent gets beside those of its pod. Without any, its pods
    /// never start.
    pub agent_env: Mutex<Vec<(String, String)>>,
    /// What makes its pulls.
    pub client: Mutex<Client>,
    http: reqwest::Client,
    unreachable: Mutex<Vec<String>>,
    /// The content of the kubelet's own `config.json`.
    login: Mutex<Option<Vec<u8>>>,
    slow_recovery: Mutex<Option<pull::SlowRecovery>>,
    paused: watch::Sender<bool>,
    /// Changes when every container has ended.
    restarts: watch::Sender<()>,
}

impl Node {
    /// Sends pulls for `localhost:<named>` to the port `actual`.
    pub fn route_proxy(&self, named: u16, actual: u16) {
        *self.proxy.lock() = Some(ProxyPorts { named, actual });
    }

    /// The port that its proxy really has.
    pub fn proxy_port(&self) -> Option<u16> {
        self.proxy.lock().map(|ports| ports.actual)
    }

    /// Makes pulls fail of images whose name starts with `prefix`, as a firewall would.
    pub fn block(&self, prefix: &str) {
        self.unreachable.lock().push(prefix.into());
    }

    /// Makes the next pull fail. Those after it are slow: they go on once the token is cancelled.
    pub fn fail_once_and_slow_down(&self) -> CancellationToken {
        let released = CancellationToken::new();
        *self.slow_recovery.lock() = Some(pull::SlowRecovery {
            has_failed: false,
            released: released.clone(),
        });
        released
    }

    /// Gives the kubelet a Docker configuration of its own, which it tries after a pod's pull
    /// secrets.
    pub fn log_in(&self, config: &Value) {
        *self.login.lock() = Some(config.to_string().into_bytes());
    }

    /// Ends every container, as a reboot does. Each keeps its image ID while it waits to start
    /// again.
    pub fn restart_containers(&self) {
        self.restarts.send_replace(());
    }

    /// While paused it neither pulls nor reports, like a kubelet that is slow to notice a change.
    pub fn pause(&self) {
        self.paused.send_replace(true);
    }

    /// Ends a pause.
    pub fn resume(&self) {
        self.paused.send_replace(false);
    }
}

/// The nodes of a cluster.
pub struct Nodes {
    api: Api,
    nodes: Arc<Mutex<HashMap<String, Arc<Node>>>>,
    watch: AbortOnDropHandle<()>,
}

impl Nodes {
    /// Starts with no node.
    pub fn start(api: &Api) -> Self {
        let nodes = Arc::<Mutex<HashMap<_, _>>>::default();
        let watch = AbortOnDropHandle::new(tokio::spawn(dispatch(api.clone(), nodes.clone())));
        Self {
            api: api.clone(),
            nodes,
            watch,
        }
    }

    /// Registers a ready Linux node, and runs its pods.
    pub async fn add(&self, name: &str, arch: &str) -> Result<Arc<Node>> {
        let node = Arc::new(Node {
            name: name.into(),
            arch: arch.into(),
            proxy: Mutex::default(),
            runtime: cri::Runtime::start(&self.api.sandbox)?,
            socket_path: Mutex::new("/run/containerd/containerd.sock".into()),
            agent_env: Mutex::default(),
            client: Mutex::default(),
            http: crate::sandbox::http(),
            unreachable: Mutex::default(),
            login: Mutex::default(),
            slow_recovery: Mutex::default(),
            paused: watch::Sender::new(false),
            restarts: watch::Sender::new(()),
        });
        node.runtime.state().puller = Some(pull::without_a_pod(&self.api, &node));
        self.nodes.lock().insert(name.into(), node.clone());
        self.api.create(object(name, arch)).await?;
        // Admission taints every new node as not ready, and no node controller runs to lift that.
        self.api
            .patch("Node", name, json!({"spec": {"taints": null}}))
            .await?;
        Ok(node)
    }

    /// Stops running pods, and following them.
    pub fn stop(&self) {
        self.watch.abort();
    }

    /// A node that was added.
    pub fn get(&self, name: &str) -> Result<Arc<Node>> {
        self.nodes
            .lock()
            .get(name)
            .cloned()
            .with_context(|| format!("there is no node {name}"))
    }

    /// Every node's name, in order.
    pub fn names(&self) -> Vec<String> {
        let mut names: Vec<_> = self.nodes.lock().keys().cloned().collect();
        names.sort();
        names
    }
}

/// The Node object of a ready Linux node with containerd.
pub fn object(name: &str, arch: &str) -> Value {
    let room = json!({"cpu": "8", "memory": "16Gi", "pods": "250"});
    let hostname = &name[..name.len().min(60)];
    json!({
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {
            "name": name,
            "labels": {
                "kubernetes.io/os": "linux",
                "kubernetes.io/arch": arch,
                "kubernetes.io/hostname": hostname,
            },
        },
        "status": {
            "capacity": room,
            "allocatable": room,
            "conditions": [{"type": "Ready", "status": "True"}],
            "nodeInfo": {
                "containerRuntimeVersion": "containerd://2.1.0",
                "operatingSystem": "linux",
                "architecture": arch,
            },
        },
    })
}

/// Gives each pod of our nodes a task, and keeps that task told of the pod.
async fn dispatch(api: Api, nodes: Arc<Mutex<HashMap<String, Arc<Node>>>>) {
    let resource = ApiResource::erase::<k8s_openapi::api::core::v1::Pod>(&());
    let pods = kube::Api::<DynamicObject>::all_with(api.client.clone(), &resource);
    let mut events = watcher(pods, watcher::Config::default())
        .default_backoff()
        .boxed();
    let mut running = HashMap::new();
    let node_of = |pod: &DynamicObject| {
        let name = text(&pod.data["spec"]["nodeName"]);
        nodes.lock().get(name).cloned()
    };
    while let Some(event) = events.next().await {
        match event {
            Ok(watcher::Event::Apply(pod) | watcher::Event::InitApply(pod)) => {
                if pod.labels().contains_key(RUN_AS_PROCESS) {
                    continue;
                }
                let Some(node) = node_of(&pod) else {
                    continue;
                };
                let worker = running
                    .entry(pod.uid())
                    .or_insert_with(|| PodWorker::start(&api, node, json!(pod)));
                worker.latest.send_replace(json!(pod));
            }
            Ok(watcher::Event::Delete(pod)) => {
                running.remove(&pod.uid());
                if let Some(node) = node_of(&pod) {
                    let containers = &mut node.runtime.state().containers;
                    containers.retain(|container| {
                        Some(&container.pod_sandbox_id) != pod.metadata.uid.as_ref()
                    });
                }
            }
            _ => {}
        }
    }
}

/// The task that runs one pod. It ends when this is dropped.
struct PodWorker {
    latest: watch::Sender<Value>,
    _task: AbortOnDropHandle<()>,
}

impl PodWorker {
    fn start(api: &Api, node: Arc<Node>, pod: Value) -> Self {
        let (latest, updates) = watch::channel(pod);
        let task = tokio::spawn(kubelet::run(api.clone(), node, updates));
        Self {
            latest,
            _task: AbortOnDropHandle::new(task),
        }
    }
}
