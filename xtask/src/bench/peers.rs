//! The peers' group: real proxies over simulated content stores.
//!
//! Of the 50 nodes, each has its layer stored as soon as it has read it. Of the 1,000, 949 exist only as
//! objects. The node that hangs is stopped by a signal, and is the first that a new proxy asks.

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use kuik_core::{Digest, api::peer::ZONE_LABEL};
use kuik_tests::{
    Local,
    cache::ImageCache,
    image::{Image, host_arch, noise},
    node,
    objects::{object, with},
    peers::until_offered,
    sandbox::Signal,
};
use serde_json::json;

use super::{
    api_server::{for_each, retain},
    fleet::{Rollout, get, start_fleet},
    load::crane_pull,
    report::Report,
    row::Row,
    timing::{Pair, RUNS, median, race, seconds},
};

const IMAGE_BYTES: usize = 200_000_000;
const IMAGES_ON_A_NODE: usize = 1000;
const NODES_IN_THE_CLUSTER: usize = 1000;
const BYTES: &str = "kuik_image_cache_proxy_bytes_total";

/// A cluster whose proxies are in the order of `nodes`.
struct Bench<'a> {
    local: &'a Local,
    cache: ImageCache,
    nodes: Vec<String>,
    image: String,
    content: Image,
}

pub async fn run(local: &Local, report: &mut Report) -> Result<()> {
    let cache = start_fleet(local, &[]).await?;
    let nodes = local.nodes.names();

    let content = Image::with_layers(vec![noise("rollout", IMAGE_BYTES)]);
    let image = local.upstream.push("rollout:1", &content).await?;
    let mut bench = Bench {
        local,
        cache,
        nodes,
        image,
        content,
    };
    report.push(bench.roll_out().await?);
    // The other rows need three nodes, and the rest would only take processor time from those.
    for proxy in &mut bench.cache.proxies[3..] {
        proxy.stop().await?;
    }
    bench.large_blob(report).await?;
    report.push(bench.dead_peer().await?);
    report.extend(bench.memory().await?);
    Ok(())
}

impl Bench<'_> {
    fn layer(&self) -> Digest {
        Digest::of(&self.content.layers[0])
    }

    async fn get(&self, node: &str, image: &str, path: &str) -> Result<usize> {
        get(self.local, &self.cache, node, image, path).await
    }

    /// The image is not cached when the nodes begin.
    async fn roll_out(&self) -> Result<Row> {
        let rollout = Rollout::of(self.local, &self.image, &self.content)?;
        rollout.pull_on(&self.cache, &self.nodes).await?;

        let served = "kuik_image_cache_saved_bytes_total";
        let from_cache = self.cache.controller.metric(served, "").await?;
        let mut received = 0.0;
        for proxy in &self.cache.proxies {
            received += proxy.metric(BYTES, "\"cache\"").await?;
        }
        let sends = from_cache.max(received) / IMAGE_BYTES as f64;
        let name = "peers: 50 nodes pull 200 MB at once: the cache sends it";
        Ok(Row::limit(name, sends, "times", 5.0))
    }

    async fn crane_pull(&self, port: u16) -> Result<()> {
        let proxied = self.cache.proxied(&self.image);
        let name = proxied.replacen(&self.cache.port.to_string(), &port.to_string(), 1);
        crane_pull(&self.local.sandbox, &name).await
    }

    /// The other side is the proxy of a node without peers, which relays from the cache.
    async fn large_blob(&mut self, report: &mut Report) -> Result<()> {
        let local = self.local;
        let plain = local.nodes.add("node-plain", host_arch()).await?;
        let mut plain_proxy = self.cache.prepare_proxy(local, &plain.name).await?;
        plain_proxy.start().await?;
        let plain_port = plain.proxy_port().context("it has no proxy")?;
        let port = local.nodes.get(&self.nodes[2])?.proxy_port();
        let port = port.context("it has no proxy")?;

        let from_peers =
            async |bench: &Self| bench.cache.proxies[2].metric(BYTES, "\"peers\"").await;
        let before = from_peers(self).await?;
        let ours = async || self.crane_pull(port).await;
        let times = race(ours, async || self.crane_pull(plain_port).await).await?;
        let expected = ((RUNS + 1) * IMAGE_BYTES) as f64;
        ensure!(
            from_peers(self).await? - before >= expected,
            "the cache sent some"
        );
        let megabytes = IMAGE_BYTES as f64 / 1e6;
        let name = "peers: crane pull of 200 MB from a node, beside from the cache";
        report.push(Row::at_least(name, times.rate_of(megabytes), "MB/s", 0.8));

        let mut from_cache = Vec::new();
        for _ in 0..RUNS {
            from_cache.push(seconds(self.crane_pull(plain_port)).await?);
        }
        for node in &self.nodes[..2] {
            local
                .nodes
                .get(node)?
                .runtime
                .load(&self.image, &self.content)?;
            until_offered(&local.api, node, &self.image, true).await?;
        }
        self.cache.controller.stop().await?;
        let mut in_outage = Vec::new();
        for _ in 0..RUNS {
            in_outage.push(seconds(self.crane_pull(port)).await?);
        }
        self.cache.controller.start().await?;
        let times = Pair {
            ours: median(&in_outage),
            peer: median(&from_cache),
        };
        let name = "peers: the same with the cache down, which is checked whole first";
        report.push(Row::beside(name, times.rate_of(megabytes), "MB/s"));
        Ok(())
    }

    /// The dead node takes connections and never answers. It shares the zone of the node that
    /// pulls, so it is asked first. That node's proxy is new each time, and so has not met it.
    async fn dead_peer(&mut self) -> Result<Row> {
        let local = self.local;
        let content = Image::with_layers(
            (0..5)
                .map(|seed| noise(&seed.to_string(), 2 << 20))
                .collect(),
        );
        let image = local.upstream.push("small:1", &content).await?;
        retain(&local.api, "small", &image).await?;
        for node in &self.nodes[..2] {
            local.nodes.get(node)?.runtime.load(&image, &content)?;
            until_offered(&local.api, node, &image, true).await?;
        }
        for node in [&self.nodes[0], &self.nodes[2]] {
            let zone = json!({"metadata": {"labels": {ZONE_LABEL: "near"}}});
            local.api.patch("Node", node, zone).await?;
            let has_zone =
                |peer: &serde_json::Value| peer["metadata"]["labels"][ZONE_LABEL] == "near";
            local.api.until("ImagePeer", node, has_zone).await?;
        }
        local.upstream.stop();
        self.cache.controller.stop().await?;

        let mut medians = Vec::new();
        for signal in [Signal::STOP, Signal::CONT] {
            self.cache.proxies[0].process()?.signal(signal)?;
            let mut times = Vec::new();
            for _ in 0..RUNS {
                self.cache.proxies[2].start().await?;
                times.push(seconds(self.pull_whole(&image, &content)).await?);
            }
            medians.push(median(&times));
        }
        let name = "peers: time that a node which hangs adds to a pull";
        Ok(Row::limit(name, medians[0] - medians[1], "s", 1.0))
    }

    async fn pull_whole(&self, image: &str, content: &Image) -> Result<()> {
        self.get(&self.nodes[2], image, "manifests/1").await?;
        for blob in content.blobs() {
            let path = format!("blobs/{}", Digest::of(blob));
            self.get(&self.nodes[2], image, &path).await?;
        }
        Ok(())
    }

    /// Every other node says that it holds 100 images, and among them the one that is pulled.
    async fn memory(&mut self) -> Result<Vec<Row>> {
        let local = self.local;
        let api = &local.api;
        let model = api.get("ImagePeer", &self.nodes[1]).await?;
        let mut labels = model["metadata"]["labels"].clone();
        for number in 0..200 {
            labels[format!("image-{number:016x}")] = json!("");
        }
        let existing = local.nodes.names().len();
        for_each(existing..NODES_IN_THE_CLUSTER, async |number| {
            let name = format!("other-{number}");
            api.create(node::object(&name, host_arch())).await?;
            let peer = object("kuik.enix.io/v1alpha1", "ImagePeer", &name, json!({}));
            api.create(with(peer, "/metadata/labels", labels.clone()))
                .await?;
            let status = json!({"status": model["status"]});
            api.patch("ImagePeer", &format!("{name}/status"), status)
                .await
        })
        .await?;

        let node = self.nodes[2].clone();
        let runtime = &local.nodes.get(&node)?.runtime;
        let mut last = String::new();
        for number in 0..IMAGES_ON_A_NODE {
            let layers = (0..8).map(|layer| noise(&format!("{number} {layer}"), 64));
            last = format!("registry.example/team/app-{number}:1");
            runtime.load(&last, &Image::with_layers(layers.collect()))?;
        }
        self.cache.proxies[2].start().await?;
        until_offered(api, &node, &last, true).await?;

        // The peak includes several scans, and pulls with the cache down.
        let started = Instant::now();
        while started.elapsed().as_secs() < 35 {
            self.get(&node, &self.image, &format!("blobs/{}", self.layer()))
                .await?;
            tokio::time::sleep(std::time::Duration::from_secs(1)).await;
        }
        let proxy_peak = self.cache.proxies[2].process()?.peak_mib()?;

        self.cache.controller.start().await?;
        let cache_peak = self.cache.controller.process()?.peak_mib()?;
        let peer_size = api.get("ImagePeer", &node).await?.to_string().len();
        Ok(vec![
            Row::limit(
                "peers: the proxy's peak memory, with 1,000 images and 1,000 nodes",
                proxy_peak,
                "MiB",
                24.0,
            ),
            Row::limit(
                "peers: the cache's peak memory, with those nodes",
                cache_peak,
                "MiB",
                64.0,
            ),
            Row::limit(
                "peers: the ImagePeer of 1,000 images",
                peer_size as f64 / 1024.0,
                "KiB",
                128.0,
            ),
        ])
    }
}
