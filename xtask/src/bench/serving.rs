//! The cache under load, through the proxy as a node asks it and also directly. The peers are
//! docker-registry, and nginx serving the same files.
//!
//! nginx sends the files of the cache's own directory with `sendfile`. crane writes its pulls to memory.

use anyhow::{Context, Result};
use kuik_tests::{
    Local,
    cache::ImageCache,
    eventually,
    front::{Auth, Front},
    image::Image,
    objects::{pod, pull_secret, with_secret},
    pki::Authority,
    registry::Registry,
    sandbox::{Process, Sandbox},
};
use serde_json::{Value, json};
use tokio::{io::AsyncWriteExt, net::TcpStream};

use super::{
    api_server::retain,
    load::{Load, served_image},
    meter::Server,
    report::Report,
    row::Row,
    timing::Pair,
};

const STALLED_CLIENTS: usize = 200;
pub const REGISTRY: &str = "docker-registry";

/// The servers that have the image.
struct Servers<'a> {
    sandbox: &'a Sandbox,
    cache: &'a ImageCache,
    content: Image,
    image: String,
    private_image: String,
    registry_host: String,
    nginx_host: String,
    nginx_tls_host: String,
    direct: Server,
    /// The proxy together with the cache behind it.
    proxied: Server,
    registry: Server,
    nginx: Server,
}

/// Starts docker-registry with `content` as `served:1`, and with Debian's cache of blob
/// descriptors.
pub async fn start_peer(local: &Local, mut storage: Value, content: &Image) -> Result<Registry> {
    storage["cache"] = json!({"blobdescriptor": "inmemory"});
    let peer = Registry::with_settings(&local.sandbox, json!({"storage": storage})).await?;
    peer.push("served:1", content).await?;
    // It is restarted, so that its memory is that of serving, and not of the pushes.
    peer.stop();
    peer.resume().await?;
    Ok(peer)
}

pub async fn run(
    local: &Local,
    cache: &mut ImageCache,
    front: &Front,
    report: &mut Report,
) -> Result<()> {
    let content = served_image();
    let image = local.upstream.push("bench/served:1", &content).await?;
    retain(&local.api, "served", &image).await?;
    let peer = start_peer(local, json!({}), &content).await?;
    let nginx_host = local.sandbox.address()?;
    let nginx_tls_host = local.sandbox.address()?;
    let nginx = start_nginx(&local.sandbox, cache, &nginx_host, &nginx_tls_host).await?;

    let controller = cache.controller.process()?.id();
    let proxy = cache.proxies[0].process()?.id();
    let large_blob = Load::LARGE_BLOBS.path(&content);
    let servers = Servers {
        sandbox: &local.sandbox,
        cache,
        private_image: serve_privately(local, front, &content).await?,
        content,
        image: image.clone(),
        registry_host: peer.host.clone(),
        nginx_host,
        nginx_tls_host,
        direct: Server::of(controller),
        proxied: Server::of_both(proxy, controller),
        registry: Server::of(peer.id()?),
        nginx: Server::with_children(nginx.id())?,
    };

    servers.directly(report).await?;
    for connections in [16, 64, 256] {
        report.push(
            servers
                .as_a_node(Load::manifests(connections), 25.0)
                .await?,
        );
    }
    report.push(servers.as_a_node(Load::SMALL_BLOBS, 15.0).await?);
    report.extend(servers.large_blobs_as_a_node().await?);
    let peak = cache.proxies[0].process()?.peak_mib()?;
    report.push(Row::limit(
        "proxy: peak memory with those large blobs",
        peak,
        "MiB",
        16.0,
    ));
    report.push(stalled_clients(cache, &image, &large_blob).await?);
    Ok(())
}

impl Servers<'_> {
    fn registry_url(&self, load: Load) -> String {
        format!(
            "http://{}/v2/served/{}",
            self.registry_host,
            load.path(&self.content)
        )
    }

    fn nginx_url(&self, load: Load) -> String {
        format!(
            "http://{}/{}",
            self.nginx_host,
            load.digest(&self.content).hex()
        )
    }

    async fn as_a_node(&self, load: Load, ratio: f64) -> Result<Row> {
        let our_url = self.cache.url(&self.image, &load.path(&self.content));
        let sides = [
            (&*our_url, &self.proxied),
            (&self.registry_url(load), &self.registry),
        ];
        let [ours, peer] = load.measure(self.sandbox, sides).await?;
        Ok(load.row(("proxy", ours), (REGISTRY, peer), ratio))
    }

    async fn large_blobs_as_a_node(&self) -> Result<[Row; 2]> {
        let load = Load::LARGE_BLOBS;
        let path = load.path(&self.content);
        let digest = load.digest(&self.content);
        let with_tls = format!("https://{}/{}", self.nginx_tls_host, digest.hex());
        let sides = [
            (&*self.cache.url(&self.image, &path), &self.proxied),
            (&self.cache.url(&self.private_image, &path), &self.proxied),
            (&self.nginx_url(load), &self.nginx),
            (&with_tls, &self.nginx),
        ];
        let [public, private, nginx, nginx_tls] = load.measure(self.sandbox, sides).await?;
        Ok([
            load.row(("proxy", public), ("nginx", nginx), 0.75),
            load.row(
                ("proxy, private", private),
                ("nginx with TLS", nginx_tls),
                0.8,
            ),
        ])
    }

    /// No node asks the cache like this. These rows tell its own cost apart from the proxy's.
    async fn directly(&self, report: &mut Report) -> Result<()> {
        let mut peaks = Pair::default();
        for (load, to_registry, to_nginx) in [
            (Load::manifests(64), 20.0, 0.8),
            (Load::SMALL_BLOBS, 15.0, 0.5),
            (Load::LARGE_BLOBS, 1.0, 0.9),
        ] {
            let sides = [
                (
                    &*self
                        .cache
                        .direct_url(&self.image, &load.path(&self.content)),
                    &self.direct,
                ),
                (&self.registry_url(load), &self.registry),
                (&self.nginx_url(load), &self.nginx),
            ];
            let [ours, registry, nginx] = load.measure(self.sandbox, sides).await?;
            peaks.ours = peaks.ours.max(ours.cost.peak_mib);
            peaks.peer = peaks.peer.max(registry.cost.peak_mib);
            report.push(load.row(("cache", ours), (REGISTRY, registry), to_registry));
            report.push(load.row(("cache", ours), ("nginx", nginx), to_nginx));
        }
        let name = "cache: peak memory under those loads, beside docker-registry";
        report.push(Row::at_most(name, peaks, "MiB", 0.25));
        Ok(())
    }
}

/// Has nginx serve the files of the cache's own store.
async fn start_nginx(
    sandbox: &Sandbox,
    cache: &ImageCache,
    host: &str,
    tls_host: &str,
) -> Result<Process> {
    let identity = Authority::new()?.issue(&["127.0.0.1"])?;
    let certificate = sandbox.write("nginx.crt", identity.certificate)?;
    let key = sandbox.write("nginx.key", identity.key)?;
    let scratch = sandbox.directory().display();
    let files = cache.store.join("blobs/sha256");
    let files = files.display();
    let temporary_paths = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
        .map(|kind| format!("{kind}_temp_path {scratch}/{kind};"))
        .concat();
    // The store's files are their owner's alone. For any user but root, nginx ignores `user`.
    let config = format!(
        "daemon off; user root; worker_processes auto; pid {scratch}/nginx.pid; events {{}}
         http {{
           access_log off; sendfile on; tcp_nopush on; keepalive_requests 1000000000;
           {temporary_paths}
           ssl_certificate {certificate}; ssl_certificate_key {key};
           server {{ listen {host}; listen {tls_host} ssl; root {files}; }}
         }}"
    );
    let config = sandbox.write("nginx.conf", config)?;
    let mut command = sandbox.command("nginx")?;
    command.args(["-e", "stderr", "-c", &config]);
    let process = sandbox.spawn("nginx", &mut command)?;
    eventually("nginx", async || Ok(TcpStream::connect(host).await.is_ok())).await?;
    Ok(process)
}

/// Gives a name for the same content that the first node may pull only by its pod's secret.
async fn serve_privately(local: &Local, front: &Front, content: &Image) -> Result<String> {
    let api = &local.api;
    let image = format!("{}/bench/private:1", front.host);
    local.upstream.push("bench/private:1", content).await?;
    front.require(Auth::token("sesame"));
    api.create(pull_secret("login", &front.host, "sesame"))
        .await?;
    let pod = pod("private", "node-a", &[&image]);
    api.create(with_secret(pod, "login")).await?;
    api.phase("Pod", "private", "Running").await?;
    api.until_cached(&image).await?;
    Ok(image)
}

async fn stalled_clients(cache: &mut ImageCache, image: &str, blob: &str) -> Result<Row> {
    let url = cache.direct_url(image, blob);
    let (_, path) = url.split_once("/v2/").context("it is no registry's URL")?;
    let request = format!("GET /v2/{path} HTTP/1.1\r\nhost: x\r\n\r\n");

    let before = cache.controller.process()?.resident_mib()?;
    let mut sockets = Vec::new();
    for _ in 0..STALLED_CLIENTS {
        let mut socket = TcpStream::connect(&cache.pull_host).await?;
        socket.write_all(request.as_bytes()).await?;
        socket.readable().await?;
        sockets.push(socket);
    }
    let added = cache.controller.process()?.resident_mib()? - before;
    Ok(Row::limit(
        "cache: memory added by 200 clients that read nothing",
        added,
        "MiB",
        4.0,
    ))
}
