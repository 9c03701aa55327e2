//! Which nodes get a pod, and where each has its runtime's socket.

use std::collections::BTreeMap;

use controller_kit::watch::Cache;
use k8s_openapi::{api::core::v1 as core, apimachinery::pkg::apis::meta::v1::ObjectMeta};
use kube::Resource;
use kuik_core::{api::eraser::SOCKET_ANNOTATION, names};
use serde::Deserialize;

use super::{
    config::{Config, FilterKind, Runtime},
    room::Amounts,
};

/// Keeps the lists of 5,000 nodes on a job's status under 256 KiB.
const MAX_ID_LEN: usize = 48;

/// The nodes, indexed by [`Node::id`].
pub type Nodes = Cache<Node, String>;

#[derive(Clone, Debug, Default, Deserialize, Resource)]
#[resource(inherit = core::Node)]
#[serde(default)]
pub struct NodeObject {
    metadata: ObjectMeta,
    status: Status,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status {
    allocatable: Amounts,
    conditions: Vec<core::NodeCondition>,
    node_info: Info,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Info {
    container_runtime_version: String,
}

pub struct Node {
    pub name: String,
    pub allocatable: Amounts,
    labels: BTreeMap<String, String>,
    is_ready: bool,
    runtime_version: String,
    own_socket: Option<String>,
}

/// How an agent reaches a node's runtime.
#[derive(Debug, PartialEq)]
pub struct Access {
    pub runtime: Runtime,
    pub socket: String,
}

/// Why no agent can work on a node.
#[derive(Debug)]
pub struct Unreachable {
    pub reason: &'static str,
    pub message: String,
}

impl Node {
    pub fn new(NodeObject { metadata, status }: NodeObject) -> Self {
        Self {
            name: metadata.name.unwrap_or_default(),
            allocatable: status.allocatable,
            labels: metadata.labels.unwrap_or_default(),
            is_ready: status
                .conditions
                .iter()
                .any(|condition| condition.type_ == "Ready" && condition.status == "True"),
            runtime_version: status.node_info.container_runtime_version,
            own_socket: metadata
                .annotations
                .unwrap_or_default()
                .remove(SOCKET_ANNOTATION),
        }
    }

    /// What a job's status calls it.
    pub fn id(&self) -> String {
        if self.name.len() < MAX_ID_LEN {
            self.name.clone()
        } else {
            names::with_hash(&self.name, &self.name, MAX_ID_LEN)
        }
    }

    /// The agent runs on Linux only, so Windows nodes are always left out. So are virtual nodes, which keep
    /// no images.
    pub fn is_selected(&self, config: &Config) -> bool {
        if self
            .labels
            .get("kubernetes.io/os")
            .is_some_and(|os| os == "windows")
            || image_usage::nodes::is_virtual(&self.labels)
        {
            return false;
        }
        let matches = config
            .selectors
            .iter()
            .any(|selector| selector.matches(&self.labels));
        match config.manager.node_filter.kind {
            FilterKind::Include => matches,
            FilterKind::Exclude => !matches,
        }
    }

    pub fn access(&self, config: &Config) -> Result<Access, Unreachable> {
        if !self.is_ready {
            return Err(Unreachable {
                reason: "NotReady",
                message: "the node is not Ready".into(),
            });
        }
        let runtime = match self.runtime_version.split("://").next() {
            Some("containerd") => Runtime::Containerd,
            Some("cri-o") => Runtime::Crio,
            Some("docker") => Runtime::Dockershim,
            _ if self.own_socket.is_some() => config.manager.runtime.name,
            _ => {
                let version = &self.runtime_version;
                return Err(Unreachable {
                    reason: "UnknownRuntime",
                    message: format!(
                        "its runtime is {version:?}; annotate it with {SOCKET_ANNOTATION}"
                    ),
                });
            }
        };
        Ok(Access {
            runtime,
            socket: self.socket(runtime, config).into(),
        })
    }

    /// The node's annotation decides, or else its distribution, the configuration, or the runtime's
    /// usual path.
    fn socket<'a>(&'a self, runtime: Runtime, config: &'a Config) -> &'a str {
        if let Some(own) = &self.own_socket {
            return own.trim_start_matches("unix://");
        }
        if runtime == Runtime::Containerd && self.runtime_version.contains("k3s") {
            return "/run/k3s/containerd/containerd.sock";
        }
        if runtime == Runtime::Containerd && self.labels.contains_key("microk8s.io/cluster") {
            return "/var/snap/microk8s/common/run/containerd.sock";
        }
        // Eraser's files name the socket of dockershim, which Kubernetes no longer has.
        let setting = &config.manager.runtime;
        if setting.name == runtime
            && let Some(path) = setting.address.strip_prefix("unix://")
            && path != "/run/dockershim.sock"
        {
            return path;
        }
        match runtime {
            Runtime::Containerd => "/run/containerd/containerd.sock",
            Runtime::Crio => "/run/crio/crio.sock",
            Runtime::Dockershim => "/run/cri-dockerd.sock",
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn node(version: &str, metadata: Value) -> Node {
        let status = json!({
            "conditions": [{"type": "Ready", "status": "True"}],
            "nodeInfo": {"containerRuntimeVersion": version},
        });
        Node::new(serde_json::from_value(json!({"metadata": metadata, "status": status})).unwrap())
    }

    fn config(manager: &str) -> Config {
        let text =
            format!("{{apiVersion: eraser.sh/v1alpha3, kind: EraserConfig, manager: {manager}}}");
        Config::parse(text.as_bytes()).unwrap()
    }

    #[test]
    fn each_node_of_a_mixed_cluster_gets_its_own_socket() {
        let config = config("{runtime: {address: 'unix:///custom.sock'}}");
        for (version, metadata, socket) in [
            ("containerd://2.1.0", json!({}), "/custom.sock"),
            (
                "containerd://1.7.23-k3s2",
                json!({}),
                "/run/k3s/containerd/containerd.sock",
            ),
            (
                "containerd://1.6.28",
                json!({"labels": {"microk8s.io/cluster": "true"}}),
                "/var/snap/microk8s/common/run/containerd.sock",
            ),
            ("cri-o://1.34.0", json!({}), "/run/crio/crio.sock"),
            ("docker://27.0.0", json!({}), "/run/cri-dockerd.sock"),
            (
                "other://1",
                json!({"annotations": {SOCKET_ANNOTATION: "unix:///own.sock"}}),
                "/own.sock",
            ),
        ] {
            assert_eq!(
                node(version, metadata).access(&config).unwrap().socket,
                socket
            );
        }
    }

    #[test]
    fn the_filter_label_counts_under_either_type() {
        let nodes = [
            json!({}),
            json!({"eraser.sh/cleanup.filter": ""}),
            json!({"pool": "a"}),
        ]
        .map(|labels| node("", json!({"labels": labels})));
        for (kind, selected) in [
            ("exclude", [true, false, false]),
            ("include", [false, true, true]),
        ] {
            let config = config(&format!(
                "{{nodeFilter: {{type: {kind}, selectors: ['pool in (a,b)']}}}}"
            ));
            assert_eq!(
                nodes.each_ref().map(|node| node.is_selected(&config)),
                selected
            );
        }
    }
}
