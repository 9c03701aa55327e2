//! The vm provider: each node is a QEMU guest under software emulation. It needs no container
//! engine and no KVM.
//!
//! The control plane and the registries run natively beside QEMU. All of them run as an
//! unprivileged user in a network namespace that has only loopback, so nothing leaves it, and no
//! kubelet touches this machine's kernel.
//!
//! ```text
//! guest ── eth0, QEMU's user network ──▶ 10.0.2.2, which is the namespace's loopback: API server, registries
//!       ── eth1, UDP on loopback ──────▶ the other guest: node, pod and Service addresses
//! API server ── egress socket ──▶ an HTTP CONNECT proxy in a guest ──▶ webhooks, Services, kubelets
//! ```

mod guest;
mod settings;

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
    sync::Arc,
};

use anyhow::{Context, Result, ensure};
use guest::Guest;
use serde_json::json;
use tokio_util::task::AbortOnDropHandle;

use super::Machines;
use crate::{
    Power,
    api::{Api, condition},
    control_plane::{ControlPlane, RealNodes},
    eventually,
    image::Image,
    objects::object,
    registry::Registry,
    sandbox::Sandbox,
};

/// How a guest knows the loopback that it was started on.
const HOST_ADDRESS: &str = "10.0.2.2";
const NODES: [&str; 2] = ["node-1", "node-2"];

/// Where the build leaves the guests' `disk` and `kernel`, and the tree `host` with QEMU.
pub fn inputs() -> PathBuf {
    crate::target().join("tools/vm")
}

/// Where the build leaves the programs that the guests run in the place of Debian's containerd. It is
/// empty unless some were asked for.
pub fn runtime_directory() -> PathBuf {
    super::inputs().join("runtime")
}

/// A program of the tree `host`. That is a Debian of its own, so it runs with its own loader and
/// libraries.
pub fn host_program(path: &str) -> Command {
    let tree = inputs().join("host");
    let libraries = tree.join("usr/lib/x86_64-linux-gnu");
    let mut command = Command::new(libraries.join("ld-linux-x86-64.so.2"));
    command
        .arg("--library-path")
        .arg(libraries)
        .arg(tree.join(path));
    command
}

/// Two running guests and their control plane.
pub struct Vm {
    guests: [Guest; 2],
    plane: ControlPlane,
    _egress: AbortOnDropHandle<()>,
}

/// Fails unless this process is unprivileged, and has no network but loopback.
fn ensure_isolated() -> Result<()> {
    ensure!(
        !rustix::process::geteuid().is_root(),
        "guests are never started as root"
    );
    let devices = fs::read_to_string("/proc/self/net/dev")?;
    let interfaces: Vec<_> = devices
        .lines()
        .filter_map(|line| Some(line.split_once(':')?.0.trim()))
        .collect();
    // Where their modules are loaded, every namespace has these tunnel devices. They are down, and
    // lead nowhere.
    let inert = [
        "lo", "sit0", "tunl0", "ip6tnl0", "gre0", "gretap0", "erspan0", "ip_vti0", "ip6_vti0",
        "ip6gre0",
    ];
    ensure!(
        interfaces.iter().all(|name| inert.contains(name)),
        "guests are started only in a network namespace with nothing but loopback, \
         and this one has {interfaces:?}"
    );
    Ok(())
}

impl Vm {
    fn guest(&self, node: &str) -> Result<&Guest> {
        self.guests
            .iter()
            .find(|guest| guest.name == node)
            .with_context(|| format!("there is no node {node}"))
    }

    /// The cache's claim binds to a directory of the first node.
    async fn add_volume(&self) -> Result<()> {
        let on_first =
            json!({"key": "kubernetes.io/hostname", "operator": "In", "values": [NODES[0]]});
        let spec = json!({
            "capacity": {"storage": "50Gi"},
            "accessModes": ["ReadWriteOnce"],
            "hostPath": {"path": "/data/store"},
            "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [on_first]}]}},
        });
        self.api()
            .apply(&[object("v1", "PersistentVolume", "store", spec)])
            .await
    }
}

impl Machines for Vm {
    async fn start(sandbox: &Arc<Sandbox>, system: &Registry) -> Result<Self> {
        ensure_isolated()?;
        let egress_socket = sandbox.path("egress.sock");
        let real_nodes = RealNodes {
            names: &NODES,
            advertised_address: HOST_ADDRESS,
            egress_socket: &egress_socket,
        };
        let plane = ControlPlane::for_real_nodes(sandbox, &real_nodes).await?;

        let busybox = fs::read(super::inputs().join("busybox"))?;
        let sandbox_image = as_guests_know(
            &system
                .push("pause:1", &Image::runnable(&busybox, "pause"))
                .await?,
        );
        let link = [sandbox.port()?, sandbox.port()?];
        let guest = |index: usize| {
            let settings = settings::archive(&plane, NODES[index], &sandbox_image)?;
            Guest::create(
                sandbox,
                NODES[index],
                index + 1,
                &settings,
                [link[index], link[1 - index]],
            )
        };
        let guests = [guest(0)?, guest(1)?];
        let egress = guests[0].serve_egress(&egress_socket)?;
        let vm = Self {
            guests,
            plane,
            _egress: egress,
        };

        for guest in &vm.guests {
            guest.power_on()?;
        }
        for node in NODES {
            let is_ready = async || {
                Ok(condition(&vm.api().get("Node", node).await?, "Ready")["status"] == "True")
            };
            let waiting = eventually("the node to be ready", is_ready);
            waiting
                .await
                .with_context(|| vm.guest(node).map(Guest::console).unwrap_or_default())?;
            let in_effect = vm.shell(node, "containerd config dump").await?;
            let setting = format!(
                "discard_unpacked_layers = {}",
                settings::discards_layers(node)
            );
            ensure!(in_effect.contains(&setting), "{node} lacks {setting}");
        }
        vm.add_volume().await?;
        Ok(vm)
    }

    fn api(&self) -> &Api {
        &self.plane.api
    }

    fn nodes(&self) -> [String; 2] {
        NODES.map(Into::into)
    }

    fn expose(&self, loopback: &str) -> Result<String> {
        Ok(as_guests_know(loopback))
    }

    async fn shell(&self, node: &str, script: &str) -> Result<String> {
        self.guest(node)?.shell(script).await
    }

    async fn set_power(&self, node: &str, power: Power) -> Result<()> {
        let guest = self.guest(node)?;
        match power {
            Power::On => guest.power_on()?,
            Power::Off => guest.power_off(),
        }
        Ok(())
    }

    /// CoreDNS is a process of the first node. A lookup shows that the change has taken effect.
    async fn set_dns(&self, power: Power) -> Result<()> {
        let change = match power {
            Power::On => "rm /run/stopped/coredns",
            Power::Off => "touch /run/stopped/coredns; kill $(pidof coredns)",
        };
        self.shell(NODES[0], change).await?;
        let lookup = "if busybox timeout 10 busybox nslookup -type=a \
                      kubernetes.default.svc.cluster.local 192.168.77.1 \
                      | grep 10.96.0.1; then echo resolved; fi";
        let has_changed = async || {
            let resolves = self.shell(NODES[1], lookup).await?.contains("resolved");
            Ok(resolves == (power == Power::On))
        };
        eventually("cluster DNS to change", has_changed)
            .await
            .map(drop)
    }

    async fn save_logs(&self, directory: &Path) -> Result<()> {
        for guest in &self.guests {
            let logs = guest
                .shell("tail -n 2000 /var/log/*.log /var/log/pods/kuik-*/*/*.log || true")
                .await;
            let logs = logs.unwrap_or_else(|error| format!("{error:#}"));
            fs::write(
                directory.join(format!("{}.log", guest.name)),
                guest.console() + &logs,
            )?;
        }
        Ok(())
    }
}

fn as_guests_know(loopback: &str) -> String {
    loopback.replacen("127.0.0.1", HOST_ADDRESS, 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The tests run on the machine's own network, where a guest must never start.
    #[test]
    fn it_refuses_to_start_outside_its_isolation() {
        assert!(
            ensure_isolated()
                .unwrap_err()
                .to_string()
                .starts_with("guests are")
        );
    }
}
