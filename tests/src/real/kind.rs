//! The kind provider: each node is a container. It has never been run.

use std::{
    path::Path,
    process::{Command, Stdio},
    sync::Arc,
};

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;
use serde_json::json;

use super::Machines;
use crate::{
    Power, api::Api, balancer::Balancer, eventually, registry::Registry, sandbox::Sandbox, tools,
};

const NAME: &str = "kuik-e2e";
const WORKERS: [&str; 2] = ["kuik-e2e-worker", "kuik-e2e-worker2"];

/// A running kind cluster, which is deleted when this is dropped.
pub struct Kind {
    api: Api,
    engine: &'static str,
    /// This machine's address on the nodes' network.
    gateway: String,
    forwarders: Mutex<Vec<Balancer>>,
    _cleanup: Cleanup,
}

struct Cleanup;

impl Drop for Cleanup {
    fn drop(&mut self) {
        let _ = run(&["kind", "delete", "cluster", "--name", NAME]);
    }
}

/// Runs a command with the user's own environment.
fn run(words: &[&str]) -> Result<String> {
    let mut command = Command::new(words[0]);
    command.args(&words[1..]).stderr(Stdio::inherit());
    let output = tokio::task::block_in_place(|| command.output())
        .with_context(|| format!("cannot run {}", words[0]))?;
    ensure!(
        output.status.success(),
        "{} ended with {}",
        words.join(" "),
        output.status
    );
    Ok(String::from_utf8_lossy(&output.stdout).trim().into())
}

fn choose_engine(works: impl Fn(&str) -> bool) -> Result<&'static str> {
    let engine = ["docker", "podman"]
        .into_iter()
        .find(|engine| works(engine));
    engine.context(
        "kind needs Docker or Podman, and neither answers; run `cargo xtask e2e --provider vm`",
    )
}

/// The container engine that kind will use. It fails unless kind can run here.
pub fn engine() -> Result<&'static str> {
    let answers = |engine: &str| {
        Command::new(engine)
            .arg("info")
            .output()
            .is_ok_and(|output| output.status.success())
    };
    let engine = choose_engine(answers)?;
    tools::on_path("kind")
        .context("kind is not on PATH: install it, or run `cargo xtask e2e --provider vm`")?;
    Ok(engine)
}

impl Machines for Kind {
    async fn start(sandbox: &Arc<Sandbox>, _system: &Registry) -> Result<Self> {
        let engine = engine()?;
        let exists = run(&["kind", "get", "clusters"])?
            .lines()
            .any(|name| name == NAME);
        ensure!(
            !exists,
            "a kind cluster called {NAME} exists: delete it first"
        );

        let hosts = "[plugins.\"io.containerd.grpc.v1.cri\".registry]\n  config_path = \"/etc/containerd/certs.d\"";
        let config = json!({
            "kind": "Cluster",
            "apiVersion": "kind.x-k8s.io/v1alpha4",
            "nodes": [{"role": "control-plane"}, {"role": "worker"}, {"role": "worker"}],
            "featureGates": {"ImageVolume": true},
            "containerdConfigPatches": [hosts],
        });
        let config = format!(
            "--config={}",
            sandbox.write("kind.json", config.to_string())?
        );
        let kubeconfig = sandbox.path("kubeconfig").display().to_string();
        let cleanup = Cleanup;
        run(&[
            "kind",
            "create",
            "cluster",
            "--name",
            NAME,
            &config,
            "--kubeconfig",
            &kubeconfig,
            "--wait=5m",
        ])?;
        // Every node of kind discards its layers, and the scenarios of peers need one that serves them.
        let keep_layers = "sed -i 's/discard_unpacked_layers = true/discard_unpacked_layers = false/' \
                           /etc/containerd/config.toml; systemctl restart containerd";
        run(&[engine, "exec", WORKERS[0], "sh", "-ec", keep_layers])?;
        let gateway = run(&[
            engine,
            "inspect",
            "--format={{.NetworkSettings.Networks.kind.Gateway}}",
            WORKERS[0],
        ])?;
        let api = Api::connect(sandbox, kubeconfig).await?;
        Ok(Self {
            api,
            engine,
            gateway,
            forwarders: Mutex::default(),
            _cleanup: cleanup,
        })
    }

    fn api(&self) -> &Api {
        &self.api
    }

    fn nodes(&self) -> [String; 2] {
        WORKERS.map(Into::into)
    }

    /// The proxy's DaemonSet runs on the control plane too, so that node must reach the server as
    /// well.
    fn expose(&self, loopback: &str) -> Result<String> {
        let port = loopback.rsplit(':').next().unwrap_or_default();
        let forwarder = Balancer::at(format!("{}:{port}", self.gateway), vec![loopback.into()])?;
        let host = forwarder.host.clone();
        self.forwarders.lock().push(forwarder);
        let script = super::plain_http_script(&host);
        run(&[
            self.engine,
            "exec",
            &format!("{NAME}-control-plane"),
            "sh",
            "-ec",
            &script,
        ])?;
        Ok(host)
    }

    async fn shell(&self, node: &str, script: &str) -> Result<String> {
        run(&[self.engine, "exec", node, "sh", "-ec", script])
    }

    async fn set_power(&self, node: &str, power: Power) -> Result<()> {
        let verb = match power {
            Power::On => "start",
            Power::Off => "kill",
        };
        run(&[self.engine, verb, node]).map(drop)
    }

    async fn set_dns(&self, power: Power) -> Result<()> {
        let replicas = power.replicas() as u64;
        let name = "kube-system/coredns";
        self.api
            .patch("Deployment", name, json!({"spec": {"replicas": replicas}}))
            .await?;
        let has_scaled = async || {
            let status = self.api.get("Deployment", name).await?["status"].take();
            Ok(["replicas", "readyReplicas"]
                .iter()
                .all(|field| status[field].as_u64().unwrap_or(0) == replicas))
        };
        eventually("CoreDNS to scale", has_scaled).await.map(drop)
    }

    async fn save_logs(&self, directory: &Path) -> Result<()> {
        run(&[
            "kind",
            "export",
            "logs",
            "--name",
            NAME,
            &directory.to_string_lossy(),
        ])
        .map(drop)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn without_an_engine_it_points_to_the_vm_provider() {
        assert!(
            choose_engine(|_| false)
                .unwrap_err()
                .to_string()
                .contains("--provider vm")
        );
        assert_eq!(
            choose_engine(|engine| engine == "podman").unwrap(),
            "podman"
        );
    }
}
