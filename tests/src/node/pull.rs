//! A node's pull: resolve the name, then fetch and verify everything for the node's platform.

use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use base64::{Engine, prelude::BASE64_STANDARD};
use kuik_core::{ImageRef, is_loopback_host};
use oci_registry::{Credential, Keyring};
use serde_json::Value;
use tokio_util::sync::CancellationToken;

use super::{
    Client, Node, ProxyPorts,
    cri::Puller,
    resolver::{Host, Resolver, Role},
};
use crate::{
    api::{Api, items, text},
    sandbox,
};

/// See [`Node::fail_once_and_slow_down`].
pub(super) struct SlowRecovery {
    pub has_failed: bool,
    pub released: CancellationToken,
}

/// Starts a container from the node's own copy, if it has one under that name and the pull policy
/// allows that.
pub(super) fn start_if_held(node: &Node, pod: &Value, container: &Value) -> Option<String> {
    if container["imagePullPolicy"] == "Always" {
        return None;
    }
    node.runtime.start_container(
        text(&pod["metadata"]["uid"]),
        &text(&container["image"]).parse().ok()?,
    )
}

/// Pulls, starts the container, and gives the image ID as a kubelet reports it:
/// `repository@digest`.
pub(super) async fn pull(api: &Api, node: &Node, pod: &Value, container: &Value) -> Result<String> {
    let written = text(&container["image"]);
    ensure!(
        container["imagePullPolicy"] != "Never",
        "the image is not present, and the pull policy is Never"
    );
    download(api, node, pod, written).await?;
    node.runtime
        .start_container(text(&pod["metadata"]["uid"]), &written.parse()?)
        .context("the image was removed as it was pulled")
}

/// Pulls the image of a volume, unless the node's own copy will do. No container refers to it.
pub(super) async fn pull_volume(api: &Api, node: &Node, pod: &Value, source: &Value) -> Result<()> {
    let written = text(&source["reference"]);
    if source["pullPolicy"] != "Always" && node.runtime.holds(&written.parse()?) {
        return Ok(());
    }
    download(api, node, pod, written).await
}

/// The pull that CRI's `PullImage` asks for.
pub(super) fn without_a_pod(api: &Api, node: &Arc<Node>) -> Puller {
    let api = api.clone();
    let node = Arc::downgrade(node);
    Arc::new(move |image| {
        let api = api.clone();
        let node = node.upgrade();
        Box::pin(async move {
            let node = node.context("the node is gone")?;
            download(&api, &node, &Value::Null, &image).await
        })
    })
}

async fn download(api: &Api, node: &Node, pod: &Value, written: &str) -> Result<()> {
    let image: ImageRef = written.parse()?;
    ensure!(
        is_loopback_host(image.repo().registry()),
        "the nodes of the local cluster reach loopback registries only"
    );
    ensure!(
        !node
            .unreachable
            .lock()
            .iter()
            .any(|prefix| written.starts_with(prefix)),
        "no route to host"
    );
    recover_slowly(node).await?;
    let configs = docker_configs(api, node, pod).await;
    if *node.client.lock() != Client::Crane {
        return download_like_containerd(node, &image, &configs).await;
    }
    let mut failure = None;
    for config in configs {
        match fetch(api, node, &image, &config).await {
            Ok(digest) => {
                node.runtime.state().name(&image, &digest);
                return Ok(());
            }
            Err(error) => failure = failure.or(Some(error.to_string())),
        }
    }
    let failure = failure.unwrap_or_default();
    // containerd resolves a name with HEAD, so its error has the status and nothing of the
    // registry's explanation.
    let failure = failure
        .lines()
        .find(|line| line.contains("HEAD"))
        .or(failure.lines().last())
        .unwrap_or_default();
    match *node.proxy.lock() {
        Some(ProxyPorts { named, actual }) => bail!(
            "{}",
            failure.replace(&format!(":{actual}"), &format!(":{named}"))
        ),
        None => bail!("{failure}"),
    }
}

/// As a kubelet does, this tries each login that matches the image, and no login only if none does.
async fn download_like_containerd(
    node: &Node,
    image: &ImageRef,
    configs: &[Vec<u8>],
) -> Result<()> {
    let mut logins = Vec::new();
    for config in configs {
        let mut keyring = Keyring::default();
        if keyring.add(config).is_ok() {
            logins.extend(keyring.lookup(image.repo()));
        }
    }
    if logins.is_empty() {
        logins.push(Credential::Anonymous);
    }

    let hosts = hosts_of(node, image.repo().registry());
    let mut outcome = Ok(());
    for login in &logins {
        let resolver = Resolver {
            http: &node.http,
            hosts: &hosts,
            image,
            login,
        };
        match resolver.pull(&node.arch).await {
            Ok(digest) => {
                node.runtime.state().name(image, digest.as_str());
                return Ok(());
            }
            Err(error) => outcome = Err(error),
        }
    }
    outcome
}

fn hosts_of(node: &Node, registry: &str) -> Vec<Host> {
    let itself = Host {
        address: registry.into(),
        role: Role::Registry,
    };
    let Some(ProxyPorts { named, actual }) = *node.proxy.lock() else {
        return vec![itself];
    };
    let proxy = |role| Host {
        address: format!("127.0.0.1:{actual}"),
        role,
    };
    if registry == format!("localhost:{named}") {
        vec![proxy(Role::Proxy)]
    } else if *node.client.lock() == Client::ContainerdWithMirror {
        vec![proxy(Role::Mirror), itself]
    } else {
        vec![itself]
    }
}

/// Fails the first pull after [`Node::fail_once_and_slow_down`], and holds the later ones.
async fn recover_slowly(node: &Node) -> Result<()> {
    let released = match node.slow_recovery.lock().as_mut() {
        None => return Ok(()),
        Some(slow_recovery) if slow_recovery.has_failed => slow_recovery.released.clone(),
        Some(slow_recovery) => {
            slow_recovery.has_failed = true;
            bail!("connection reset by peer");
        }
    };
    released.cancelled().await;
    Ok(())
}

/// The content of each pull secret of the pod and then the node's own login, or one empty
/// configuration.
async fn docker_configs(api: &Api, node: &Node, pod: &Value) -> Vec<Vec<u8>> {
    let mut configs = Vec::new();
    for secret in items(&pod["spec"]["imagePullSecrets"]) {
        let name = format!(
            "{}/{}",
            text(&pod["metadata"]["namespace"]),
            text(&secret["name"])
        );
        let secret = api.get("Secret", &name).await.unwrap_or_default();
        let config = BASE64_STANDARD
            .decode(text(&secret["data"][".dockerconfigjson"]))
            .unwrap_or_default();
        if serde_json::from_slice::<Value>(&config).is_ok() {
            configs.push(config);
        }
    }
    configs.extend(node.login.lock().clone());
    if configs.is_empty() {
        vec![b"{}".to_vec()]
    } else {
        configs
    }
}

async fn fetch(api: &Api, node: &Node, image: &ImageRef, config: &[u8]) -> Result<String> {
    let scratch = tempfile::tempdir_in(api.sandbox.directory())?;
    std::fs::write(scratch.path().join("config.json"), config)?;
    let routed = |name: String| match *node.proxy.lock() {
        Some(ProxyPorts { named, actual }) => name.replacen(
            &format!("localhost:{named}/"),
            &format!("localhost:{actual}/"),
            1,
        ),
        None => name,
    };
    let crane = |args: &[&str]| {
        let mut command = api.sandbox.command("crane")?;
        command
            .args(args)
            .arg("--insecure")
            .env("DOCKER_CONFIG", scratch.path())
            .current_dir(scratch.path());
        anyhow::Ok(sandbox::output(command))
    };
    let resolving = crane(&["digest", &routed(image.pulled().to_string())])?;
    let digest = resolving.await?.success()?;
    let platform = format!("linux/{}", node.arch);
    let pinned = routed(format!("{}@{digest}", image.repo()));
    let pulling = crane(&[
        "pull",
        "--format=oci",
        "--platform",
        &platform,
        &pinned,
        "layout",
    ])?;
    pulling.await?.success()?;
    if node.runtime.state().keeps_content {
        let manifest = crane(&["manifest", &pinned])?.await?.stdout;
        let layout = scratch.path().join("layout");
        node.runtime.keep(manifest.as_bytes(), &layout)?;
    }
    Ok(digest)
}
