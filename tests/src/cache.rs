//! The image cache on the local cluster: its controller, and a proxy for each node.

use std::path::PathBuf;

use anyhow::{Context, Result};
use cache_client::route::Settings;
use kuik_core::{
    Digest, ImageRef,
    api::cache::FORCE_UPDATE_ANNOTATION,
    names,
    rewrite::Proxy,
    transfer::{CACHE_NAME, LAST_WEBHOOK_NAME},
};
use serde_json::{Value, json};

use crate::{
    Local,
    api::Api,
    balancer::Balancer,
    bucket::Bucket,
    controller::{self, Controller},
    objects::pod,
    stand_in,
};

/// The flag under which every pod pulls through the proxy, also while its registry is well.
pub const REWRITE_ALWAYS: &str = "--rewrite-policy=Always";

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
    /// `127.0.0.1:port` of the controller's webhook.
    webhook_host: String,
    /// The flags of every process.
    common: Vec<String>,
}

/// A router, and the Service that it shares with the controller.
pub struct Router {
    /// Its process.
    pub process: Controller,
    /// `127.0.0.1:port` of its own webhook.
    pub host: String,
    _service: Balancer,
}

/// One more replica of the controller.
pub struct Replica {
    /// Its process, which has not been started.
    pub process: Controller,
    /// `127.0.0.1:port` of its pull API.
    pub pull_host: String,
}

/// The routing settings that the cache's leader has published.
pub async fn published_settings(api: &Api) -> Result<Settings> {
    let configuration =
        serde_json::from_value(api.get("MutatingWebhookConfiguration", CACHE_NAME).await?)?;
    Settings::published_on(&configuration).context("the cache has published no settings")
}

/// Points both of the webhook's configurations at another address of the loopback.
pub async fn point_webhook_at(api: &Api, host: &str) -> Result<()> {
    for (name, path) in [(CACHE_NAME, "mutate"), (LAST_WEBHOOK_NAME, "mutate-last")] {
        let url = format!("https://{host}/{path}");
        let patch =
            json!([{"op": "replace", "path": "/webhooks/0/clientConfig/url", "value": url}]);
        let kind = "MutatingWebhookConfiguration";
        api.kubectl(&["patch", kind, name, "--type=json", "-p", &patch.to_string()])
            .await?;
    }
    Ok(())
}

/// The usual name of an image's CachedImage.
pub fn object_name(image: &str) -> String {
    image
        .parse::<ImageRef>()
        .map(|image| names::candidates(&image.to_string()).remove(0))
        .unwrap_or_default()
}

/// Asks for a refresh, and does not wait for it.
pub async fn request_refresh(api: &Api, name: &str) -> Result<()> {
    let patch = json!({"metadata": {"annotations": {FORCE_UPDATE_ANNOTATION: "true"}}});
    api.patch("CachedImage", name, patch).await.map(drop)
}

/// Asks for a refresh, and gives the CachedImage once that has ended.
pub async fn refresh(api: &Api, name: &str) -> Result<Value> {
    request_refresh(api, name).await?;
    let has_ended =
        |object: &Value| object["metadata"]["annotations"][FORCE_UPDATE_ANNOTATION].is_null();
    api.until("CachedImage", name, has_ended).await
}

/// The token that a kubelet would project into a pod of `account` (`namespace/name`) on `node`, for
/// the cache.
pub async fn node_token(api: &Api, account: &str, node: &str) -> Result<String> {
    let bound = stand_in::create_pod(api, account, node, json!({})).await?;
    let bound = json!({"apiVersion": "v1", "kind": "Pod", "name": bound["metadata"]["name"]});
    api.token(
        account,
        json!({"audiences": [CACHE_NAME], "boundObjectRef": bound}),
    )
    .await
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
        let pull_host = local.sandbox.address()?;
        let webhook = local.sandbox.address()?;
        let store = local.sandbox.path("store");
        controller::install(
            &local.api,
            "image-cache",
            Some(&format!("https://{webhook}")),
        )
        .await?;
        let mut common = vec![format!("--proxy-port={port}"), local.insecure_flag()];
        common.extend(shared.iter().map(ToString::to_string));

        let mut controller = Controller::new(&local.plane, "image-cache").await?;
        controller.command.args(&common).args([
            "--pull-addr",
            &pull_host,
            "--webhook-addr",
            &webhook,
        ]);
        controller.command.env("KUIK_STORE", &store);
        controller
            .stand_in_as(&local.api, "controller", "elsewhere")
            .await?;
        let mut cache = Self {
            controller,
            proxies: Vec::new(),
            port,
            pull_host,
            store,
            webhook_host: webhook,
            common,
        };
        for node in local.nodes.names() {
            let proxy = cache.prepare_proxy(local, &node).await?;
            cache.proxies.push(proxy);
        }
        Ok(cache)
    }

    /// Prepares the proxy of a node. The first gets the port of rewritten names.
    pub async fn prepare_proxy(&self, local: &Local, node: &str) -> Result<Controller> {
        let own_port = if self.proxies.is_empty() {
            self.port
        } else {
            local.sandbox.port()?
        };
        local.nodes.get(node)?.route_proxy(self.port, own_port);
        let mut proxy = Controller::of(&local.plane, CACHE_NAME, "proxy", "-proxy").await?;
        proxy.stand_in_as(&local.api, "proxy", node).await?;
        let token = node_token(&local.api, "kuik-image-cache/kuik-image-cache-proxy", node).await?;
        // As in a pod: the name of the Service, and the kubelet's variable with its address. No DNS
        // knows the name.
        let service =
            self.pull_host
                .replacen("127.0.0.1", &format!("{CACHE_NAME}.{CACHE_NAME}.svc"), 1);
        proxy
            .command
            .args(&self.common)
            .args(["--node-name", node, &format!("--listen-port={own_port}")])
            .env("KUIK_CACHE_URL", format!("http://{service}"))
            .env("KUIK_IMAGE_CACHE_SERVICE_HOST", "127.0.0.1")
            .env("KUIK_DOCKER_CERTS_DIR", local.sandbox.path("docker-certs"))
            .env("KUIK_TOKEN_FILE", local.sandbox.write("token", token)?);
        Ok(proxy)
    }

    /// Prepares one more replica on `bucket`.
    pub async fn replica(&self, local: &Local, bucket: &Bucket) -> Result<Replica> {
        let pull = local.sandbox.address()?;
        let webhook = local.sandbox.address()?;
        let mut replica = Controller::new(&local.plane, "image-cache").await?;
        replica
            .command
            .args(&self.common)
            .args(["--pull-addr", &pull, "--webhook-addr", &webhook])
            .envs(bucket.env());
        replica
            .stand_in_as(&local.api, "controller", "elsewhere")
            .await?;
        Ok(Replica {
            process: replica,
            pull_host: pull,
        })
    }

    /// Starts a router under its own RBAC, and spreads admissions over it and the controller.
    pub async fn add_router(&mut self, local: &Local) -> Result<Router> {
        let mut objects =
            controller::kustomize(&local.sandbox, "kustomize/overlays/image-cache/prod").await?;
        objects.retain(|object| {
            object["metadata"]["name"] == "kuik-image-cache-router"
                && object["kind"] != "Deployment"
        });
        local.api.apply(&objects).await?;

        let host = local.sandbox.address()?;
        let mut process = Controller::of(&local.plane, CACHE_NAME, "router", "-router").await?;
        process
            .command
            .args(["--lease-duration=4s", "--webhook-addr", &host]);
        process
            .stand_in_as(&local.api, "router", "elsewhere")
            .await?;
        process.start().await?;
        let service = Balancer::start(
            &local.sandbox,
            vec![self.webhook_host.clone(), host.clone()],
        )?;
        point_webhook_at(&local.api, &service.host).await?;
        Ok(Router {
            process,
            host,
            _service: service,
        })
    }

    /// Starts every process, and waits until the API server calls the webhook.
    pub async fn launch(&mut self, local: &Local) -> Result<()> {
        self.proxies.iter_mut().try_for_each(Controller::spawn)?;
        self.controller.start().await?;
        for proxy in &self.proxies {
            proxy.ready().await?;
        }
        crate::eventually("its settings", async || {
            published_settings(&local.api).await.map(drop)
        })
        .await?;
        // Where nothing is ever rewritten, the webhook marks no pod.
        if !published_settings(&local.api).await?.rewrite_images {
            return Ok(());
        }
        crate::eventually("the webhook to be called", async || {
            Self::check_webhook(&local.api).await
        })
        .await
    }

    /// Kills every process.
    pub fn kill(&mut self) {
        self.controller.kill();
        self.proxies.iter_mut().for_each(Controller::kill);
    }

    /// Fails unless a pod that is created now is seen by the webhook.
    pub async fn check_webhook(api: &Api) -> Result<()> {
        let admitted = api
            .dry_run(&pod("probe", "elsewhere", &["localhost/probe"]))
            .await?;
        anyhow::ensure!(
            admitted["metadata"]["labels"]["kuik.enix.io/managed"] == "true",
            "the pod was not marked"
        );
        Ok(())
    }

    /// An image's name through the first node's proxy.
    pub fn proxied(&self, image: &str) -> String {
        Proxy::new(self.port).rewrite(image).unwrap_or_default()
    }

    /// The URL of `/v2/<repository>/<rest>` at the first node's proxy.
    pub fn url(&self, image: &str, rest: &str) -> String {
        let proxied = self.proxied(image);
        let (repository, ..) = ImageRef::split(&proxied);
        format!("http://{}/{rest}", repository.replacen('/', "/v2/", 1))
    }

    /// The same at the cache itself.
    pub fn direct_url(&self, image: &str, rest: &str) -> String {
        let proxy_host = format!("localhost:{}", self.port);
        self.url(image, rest).replace(&proxy_host, &self.pull_host)
    }

    /// The same at the proxy of another node.
    pub fn url_on(&self, local: &Local, node: &str, image: &str, rest: &str) -> Result<String> {
        let port = local
            .nodes
            .get(node)?
            .proxy_port()
            .context("it has no proxy")?;
        Ok(self
            .url(image, rest)
            .replacen(&self.port.to_string(), &port.to_string(), 1))
    }

    /// The sum of the sizes of the blobs and manifests in the store's directory.
    pub fn content_bytes(&self) -> Result<u64> {
        let files = std::fs::read_dir(self.store.join("blobs/sha256"))?;
        // A file may be deleted while the directory is read.
        Ok(files
            .filter_map(|file| Some(file.ok()?.metadata().ok()?.len()))
            .sum())
    }

    /// The files in one directory of the store, less those that are deleted meanwhile.
    pub fn read_all(&self, directory: &str) -> Result<Vec<Vec<u8>>> {
        let files = std::fs::read_dir(self.store.join(directory))?;
        Ok(files
            .filter_map(|file| std::fs::read(file.ok()?.path()).ok())
            .collect())
    }

    /// Whether the store has a file for this content.
    pub fn stores(&self, content: &[u8]) -> bool {
        self.store
            .join("blobs/sha256")
            .join(Digest::of(content).hex())
            .exists()
    }
}
