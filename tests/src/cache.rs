//! The image cache on the local cluster: its controller, and a proxy for each node.

use std::path::PathBuf;

use anyhow::Result;
use kuik_core::{Digest, ImageRef, names, rewrite::Proxy, transfer::CACHE_NAME};
use serde_json::json;

use crate::{
    Local,
    api::Api,
    bucket::Bucket,
    controller::{self, Controller},
    node::RUN_AS_PROCESS,
    objects::{pod, with},
};

/// The cache's processes.
pub struct ImageCache {
    /// The controller.
    pub controller: Controller,
    /// The proxies, in the order of the nodes' names.
    pub proxies: Vec<Controller>,
    /// The port in rewritten names, which is also the first node's.
    pub port: u16,
    /// `127.0.0.1:port` of the pull API.
    pub pull_host: String,
    /// The store's directory.
    pub store: PathBuf,
    /// The flags of every process.
    common: Vec<String>,
}

/// The usual name of an image's CachedImage.
pub fn object_name(image: &str) -> String {
    image.parse::<ImageRef>().map(|image| names::candidates(&image.to_string()).remove(0)).unwrap_or_default()
}

/// The token that a kubelet would project into a pod of `account` (`namespace/name`) on `node`, for the cache.
pub async fn node_token(api: &Api, account: &str, node: &str) -> Result<String> {
    let (namespace, name) = account.split_once('/').unwrap_or(("default", account));
    let labels = json!({RUN_AS_PROCESS: "true", kuik_core::rewrite::POLICY_LABEL: "ignore"});
    let metadata = json!({"generateName": format!("{name}-"), "namespace": namespace, "labels": labels});
    let bound =
        with(with(pod("", node, &["localhost/process"]), "/metadata", metadata), "/spec/serviceAccountName", name);
    let bound = json!({"apiVersion": "v1", "kind": "Pod", "name": api.create(bound).await?["metadata"]["name"]});
    api.token(account, json!({"audiences": [CACHE_NAME], "boundObjectRef": bound})).await
}

impl ImageCache {
    /// Installs and starts the cache. `shared` flags go to the proxies too.
    pub async fn start(local: &Local, shared: &[&str], flags: &[&str]) -> Result<Self> {
        let mut cache = Self::prepare(local, local.sandbox.port()?, shared).await?;
        cache.controller.command.args(flags);
        cache.launch(local).await?;
        Ok(cache)
    }

    /// Installs the cache, and prepares its processes without starting them.
    pub async fn prepare(local: &Local, port: u16, shared: &[&str]) -> Result<Self> {
        let address = || anyhow::Ok(format!("127.0.0.1:{}", local.sandbox.port()?));
        let (pull_host, webhook, store) = (address()?, address()?, local.sandbox.path("store"));
        controller::install(&local.api, "image-cache", Some(&format!("https://{webhook}"))).await?;
        let mut common = vec![format!("--proxy-port={port}"), local.insecure_flag()];
        common.extend(shared.iter().map(ToString::to_string));

        let mut controller = Controller::new(&local.plane, "image-cache").await?;
        controller.command.args(&common).args(["--pull-addr", &pull_host, "--webhook-addr", &webhook]);
        controller.command.env("KUIK_STORE", &store);
        let mut proxies = Vec::new();
        for node in local.nodes.names() {
            let own_port = if proxies.is_empty() { port } else { local.sandbox.port()? };
            local.nodes.get(&node)?.route_proxy(port, own_port);
            let mut proxy = Controller::of(&local.plane, CACHE_NAME, "proxy", "-proxy").await?;
            proxy.command.args(&common).args(["--node-name", &node, &format!("--listen-port={own_port}")]);
            proxy.command.env("KUIK_CACHE_URL", format!("http://{pull_host}"));
            let token = node_token(&local.api, "kuik-image-cache/kuik-image-cache-proxy", &node).await?;
            proxy.command.env("KUIK_TOKEN_FILE", local.sandbox.write("token", token)?);
            proxies.push(proxy);
        }
        Ok(Self { controller, proxies, port, pull_host, store, common })
    }

    /// Prepares one more replica on `bucket`, and gives it with the address of its pull API.
    pub async fn replica(&self, local: &Local, bucket: &Bucket) -> Result<(Controller, String)> {
        let [pull, webhook] = [local.sandbox.port()?, local.sandbox.port()?].map(|port| format!("127.0.0.1:{port}"));
        let mut replica = Controller::new(&local.plane, "image-cache").await?;
        replica.command.args(&self.common).args(["--pull-addr", &pull, "--webhook-addr", &webhook]).envs(bucket.env());
        Ok((replica, pull))
    }

    /// Starts every process, and waits until the API server calls the webhook.
    pub async fn launch(&mut self, local: &Local) -> Result<()> {
        self.proxies.iter_mut().try_for_each(Controller::spawn)?;
        self.controller.start().await?;
        for proxy in &self.proxies {
            proxy.ready().await?;
        }
        crate::eventually("the webhook to be called", async || Self::check_webhook(&local.api).await).await
    }

    /// Fails unless a pod that is created now is seen by the webhook.
    pub async fn check_webhook(api: &Api) -> Result<()> {
        let path = format!("{}?dryRun=All", crate::api::path("Pod", "")?);
        let probe = pod("probe", "elsewhere", &["localhost/probe"]);
        let admitted = api.request(http::Method::POST, &path, "application/json", &probe).await?;
        anyhow::ensure!(admitted["metadata"]["labels"]["kuik.enix.io/managed"] == "true", "the pod was not marked");
        Ok(())
    }

    /// An image's name through the first node's proxy.
    pub fn proxied(&self, image: &str) -> String {
        Proxy::new(self.port).rewrite(image).unwrap_or_default()
    }

    /// The URL of `/v2/<repository>/<rest>` at the first node's proxy.
    pub fn url(&self, image: &str, rest: &str) -> String {
        format!("http://{}/{rest}", ImageRef::split(&self.proxied(image)).0.replacen('/', "/v2/", 1))
    }

    /// Whether the store has a file for this content.
    pub fn stores(&self, content: &[u8]) -> bool {
        self.store.join("blobs/sha256").join(Digest::of(content).hex()).exists()
    }
}
