//! The image cache with its component `peers`, on the local cluster.

use anyhow::{Context, Result};
use kuik_core::{ImageRef, api::peer::NameHash, transfer::CACHE_NAME};
use serde_json::json;

use crate::{
    Local,
    api::{Api, text},
    cache::ImageCache,
    controller::{self, Controller},
    stand_in,
};

const PROXY_ACCOUNT: &str = "kuik-image-cache/kuik-image-cache-proxy";

/// A kubeconfig with the token that a kubelet would give the proxy's pod on `node`.
pub async fn proxy_kubeconfig(local: &Local, node: &str) -> Result<String> {
    let pod = stand_in::create_pod(&local.api, PROXY_ACCOUNT, node, json!({})).await?;
    let bound = json!({"apiVersion": "v1", "kind": "Pod", "name": pod["metadata"]["name"]});
    let spec = json!({"boundObjectRef": bound});
    let token = local.api.token(PROXY_ACCOUNT, spec).await?;
    let kubeconfig = local.plane.kubeconfig(&token, CACHE_NAME);
    local.sandbox.write("kubeconfig", kubeconfig.to_string())
}

/// Waits until a node offers an image under this name, or no longer does.
pub async fn until_offered(api: &Api, node: &str, image: &str, is_offered: bool) -> Result<()> {
    let label = NameHash::of(&image.parse::<ImageRef>()?).label();
    api.until("ImagePeer", node, |peer| {
        peer["metadata"]["labels"][&label].is_string() == is_offered
    })
    .await?;
    Ok(())
}

impl ImageCache {
    /// Installs the component, and gives every process its flags. None has been started yet.
    pub async fn add_peers(&mut self, local: &Local) -> Result<()> {
        let overlay = "kustomize/overlays/image-cache/peers";
        let mut objects = controller::kustomize(&local.sandbox, overlay).await?;
        objects.retain(|object| {
            text(&object["kind"]).starts_with("ValidatingAdmissionPolicy")
                || text(&object["metadata"]["name"]).starts_with("kuik-image-cache-peers")
        });
        local.api.apply(&objects).await?;

        self.controller.command.arg("--peers");
        for (node, proxy) in local.nodes.names().iter().zip(&mut self.proxies) {
            make_peer(local, node, proxy).await?;
        }
        Ok(())
    }

    /// Prepares the proxy of a node that has joined since, and gives it without starting it.
    pub async fn add_peer(&mut self, local: &Local, node: &str) -> Result<&mut Controller> {
        let mut proxy = self.prepare_proxy(local, node).await?;
        make_peer(local, node, &mut proxy).await?;
        self.proxies.push(proxy);
        self.proxies.last_mut().context("there is no proxy")
    }
}

async fn make_peer(local: &Local, node: &str, proxy: &mut Controller) -> Result<()> {
    let runtime = &local.nodes.get(node)?.runtime;
    runtime.state().keeps_content = true;
    proxy
        .command
        .arg("--node-ip=127.0.0.1")
        .arg(format!("--peer-port={}", local.sandbox.port()?))
        .env("KUIK_CONTAINERD_SOCKET", &runtime.socket)
        .env("KUIK_CONTAINERD_CONTENT_DIR", &runtime.content)
        .env("KUIK_SCRATCH_DIR", local.sandbox.directory())
        .env("KUBECONFIG", proxy_kubeconfig(local, node).await?);
    Ok(())
}
