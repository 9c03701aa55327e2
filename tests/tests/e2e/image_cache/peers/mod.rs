//! Nodes as a source of images: the component `peers`.

mod auto_pull_ahead;
mod filling;
mod nodes;
mod outage;
mod pull_ahead;
mod rollout;
mod withdrawals;

use anyhow::Result;
use kuik_core::api::peer::ZONE_LABEL;
use kuik_tests::{
    api::text,
    controller::Controller,
    image::{Image, host_arch, noise},
    peers::until_offered,
};
use serde_json::{Value, json};

use super::{World, pod_in};

const PASSWORD: &str = "sesame";
const BYTES: &str = "kuik_image_cache_proxy_bytes_total";
const FAULTS: &str = "kuik_image_cache_peer_faults_total";

/// An image whose one layer has several pieces.
fn large_image(seed: &str) -> Image {
    Image::with_layers(vec![noise(seed, 9 << 20)])
}

impl World {
    /// Starts the cache with peers on `node-a`, `node-b` and these further nodes.
    async fn with_peers(more_nodes: &[&str], flags: &[&str]) -> Result<Self> {
        let mut world = Self::prepare().await?;
        world.cache.add_peers(&world.local).await?;
        world.cache.controller.command.args(flags);
        for node in more_nodes {
            world.nodes.add(node, host_arch()).await?;
            world.cache.add_peer(&world.local, node).await?;
        }
        world.launch().await?;
        for node in world.nodes.names() {
            world.api.reason("ImagePeer", &node, "Serving").await?;
        }
        Ok(world)
    }

    fn proxy_of(&mut self, node: &str) -> &mut Controller {
        let position = self.nodes.names().iter().position(|name| name == node);
        &mut self.cache.proxies[position.expect("there is such a node")]
    }

    fn tags_on(&self, node: &str) -> Result<Vec<String>> {
        let node = self.nodes.get(node)?;
        let images = &node.runtime.state().images;
        Ok(images
            .values()
            .flat_map(|image| image.repo_tags.clone())
            .collect())
    }

    async fn put_in_zone(&self, node: &str, zone: &str) -> Result<()> {
        let labels = json!({"metadata": {"labels": {ZONE_LABEL: zone}}});
        self.api.patch("Node", node, labels).await?;
        let is_there = |peer: &Value| peer["metadata"]["labels"][ZONE_LABEL] == zone;
        self.api.until("ImagePeer", node, is_there).await.map(drop)
    }

    /// Runs a pod on a node, until its image is cached and that node offers it.
    async fn run_and_offer(&self, pod: Value) -> Result<()> {
        let node = text(&pod["spec"]["nodeName"]).to_owned();
        let image = text(&pod["spec"]["containers"][0]["image"]).to_owned();
        self.run_pod(pod).await?;
        until_offered(&self.api, &node, &image, true).await
    }

    /// Waits until a pod has failed to pull, and its node has been refused the image's manifest.
    async fn expect_refusal(&self, pod: Value, digest: &kuik_core::Digest) -> Result<()> {
        let node = text(&pod["spec"]["nodeName"]).to_owned();
        let image = text(&pod["spec"]["containers"][0]["image"]).to_owned();
        let created = self.api.create(pod).await?["metadata"].take();
        let name = format!("{}/{}", text(&created["namespace"]), text(&created["name"]));
        let is_failing = |pod: &Value| {
            pod["status"]["containerStatuses"][0]["state"]["waiting"]["message"].is_string()
        };
        self.api.until("Pod", &name, is_failing).await?;
        for path in ["manifests/1".into(), format!("manifests/{digest}")] {
            let status = self.status_on(&node, &image, &path).await?;
            assert!([403, 502].contains(&status), "{path} gave {status}");
        }
        assert_eq!(
            self.api.get("Pod", &name).await?["status"]["phase"],
            "Pending"
        );
        self.api.delete("Pod", &name).await
    }
}
