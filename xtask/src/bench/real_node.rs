//! Pulls and starts on emulated nodes.
//!
//! The proxy and the cache are emulated too, while the registry runs natively. So each ratio is
//! worse than a cluster's would be.
//!
//! The pull that is timed alone unpacks nothing.

use std::{fs, path::PathBuf};

use anyhow::{Context, Result};
use bytes::Bytes;
use kuik_core::{
    rewrite::{DEFAULT_PROXY_PORT, Proxy},
    transfer::CACHE_NAME,
};
use kuik_tests::{
    Cluster, Mode,
    image::{Image, archive, noise},
    objects::{opted_out, pod, pod_spec, with, workload},
    real::{Machines, Real, vm::Vm},
    sandbox::Sandbox,
};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{
    api_server::{retain, sum_in_page, time_to_run},
    row::Row,
    start::TYPICAL_LAYERS,
    timing::{Pair, race},
};
use crate::{cargo, e2e, guest, isolation};

const MODEL_BYTES: usize = 48_000_000;

/// What the isolated task measures.
#[derive(Serialize, Deserialize)]
struct Figures {
    cached_pull: Pair,
    typical: Starts,
    model: Starts,
    /// The bytes of blobs that a node pulls for a pod whose image was pulled ahead.
    after_pulling_ahead: f64,
}

/// From a pod's creation until it runs, on a node that lacks its image.
#[derive(Default, Serialize, Deserialize)]
struct Starts {
    direct: f64,
    first: f64,
    next: f64,
}

impl Starts {
    fn rows(&self, what: &str, first_ratio: f64) -> [Row; 2] {
        let row = |which: &str, ours, ratio| {
            let name = format!("node: start of the {which} pod of {what}, beside without kuik");
            let peer = self.direct;
            Row::at_most(&name, Pair { ours, peer }, "s", ratio)
        };
        [
            row("first", self.first, first_ratio),
            row("next", self.next, 0.15),
        ]
    }
}

/// The isolated task leaves its figures in this file, in a directory that it may write to.
fn result_file() -> PathBuf {
    e2e::logs().join("pull-times.json")
}

pub fn run() -> Result<Vec<Row>> {
    guest::ensure()?;
    e2e::build_inputs()?;
    cargo::run(isolation::xtask()?.arg("bench-on-vm"))?;

    let figures: Figures = serde_json::from_slice(&fs::read(result_file())?)?;
    let name = "node: containerd's pull of 20 MB through the proxy, beside a direct pull";
    let mut rows = vec![Row::beside(name, figures.cached_pull, "s")];
    rows.extend(figures.typical.rows("100 MB in 8 layers", 0.6));
    rows.extend(figures.model.rows("one layer of 48 MB", 0.25));
    let name = "node: bytes pulled for a release that was pulled ahead, once its pod exists";
    rows.push(Row::limit(name, figures.after_pulling_ahead, "bytes", 0.0));
    Ok(rows)
}

pub async fn measure_inside() -> Result<()> {
    let sandbox = Sandbox::new()?;
    let mut real = Real::<Vm>::start(&sandbox).await?;
    real.install().await?;
    let cached_pull = cached_pull(&real).await?;

    // Each pod that pulls directly has an image of its own, so that no layer is left on a node.
    let typical_sizes = TYPICAL_LAYERS.map(|megabytes| megabytes * 500_000);
    let mut typical = Starts::default();
    let mut model = Starts::default();
    typical.direct = start_directly(&real, "typical", &typical_sizes).await?;
    model.direct = start_directly(&real, "model", &[MODEL_BYTES]).await?;
    real.apply(Mode::Mirror).await?;
    [typical.first, typical.next] = start_on_both(&real, "typical", &typical_sizes).await?;
    [model.first, model.next] = start_on_both(&real, "model", &[MODEL_BYTES]).await?;

    let figures = Figures {
        cached_pull,
        typical,
        model,
        after_pulling_ahead: release_pulled_ahead(&real).await?,
    };
    fs::write(result_file(), serde_json::to_vec(&figures)?)?;
    sandbox.silence();
    Ok(())
}

fn layers(seed: &str, sizes: &[usize]) -> Vec<Bytes> {
    let layer = |(number, size): (usize, &usize)| {
        let name = format!("{seed}-{number}");
        archive(&[(&name, &noise(&name, *size))], 0o644)
    };
    sizes.iter().enumerate().map(layer).collect()
}

async fn start_directly(real: &Real<Vm>, name: &str, sizes: &[usize]) -> Result<f64> {
    let name = format!("direct-{name}");
    let layers = layers(&name, sizes);
    let image = real.push_behind_link(&format!("{name}:1"), layers).await?;
    let node = real.nodes().pop().context("there is no node")?;
    time_to_run(real.api(), opted_out(pod(&name, &node, &[&image]))).await
}

/// The first pod is on the node that does not have the store.
async fn start_on_both(real: &Real<Vm>, name: &str, sizes: &[usize]) -> Result<[f64; 2]> {
    let layers = layers(name, sizes);
    let image = real.push_behind_link(&format!("{name}:1"), layers).await?;
    let nodes = real.nodes();
    let api = real.api();
    let first = time_to_run(api, pod(&format!("first-{name}"), &nodes[1], &[&image])).await?;
    api.until_cached(&image).await?;
    let next = time_to_run(api, pod(&format!("next-{name}"), &nodes[0], &[&image])).await?;
    Ok([first, next])
}

/// The Deployment is paused while its node pulls ahead, as if other replicas were rolling.
async fn release_pulled_ahead(real: &Real<Vm>) -> Result<f64> {
    let api = real.api();
    real.apply_with(Mode::Mirror, &["peers"]).await?;
    let cache = format!("deployment/{CACHE_NAME}");
    let setting = "KUIK_AUTO_PULL_AHEAD=true";
    api.kubectl(&["set", "env", "--namespace", CACHE_NAME, &cache, setting])
        .await?;
    real.all_rolled_out().await?;

    let node = real.nodes().pop().context("there is no node")?;
    let old = real.push_behind_link("release:1", layers("old", &[1000]));
    let spec = with(pod_spec(&[&old.await?]), "/nodeName", node.as_str());
    api.create(workload("Deployment", "release", spec)).await?;
    let rollout = ["rollout", "status", "deployment/release"];
    api.kubectl(&rollout).await?;
    let new = real.push_behind_link("release:2", layers("new", &[2_000_000]));
    let change = json!({"paused": true, "template": {"spec": pod_spec(&[&new.await?])}});
    api.patch("Deployment", "release", json!({"spec": change}))
        .await?;
    let has_pulled = |peer: &Value| {
        let results = peer["status"]["pulls"].as_object();
        results.is_some_and(|results| results.values().any(|result| result["error"].is_null()))
    };
    api.until("ImagePeer", &node, has_pulled).await?;

    let before = bytes_pulled_by(real, &node).await?;
    api.kubectl(&["rollout", "resume", "deployment/release"])
        .await?;
    api.kubectl(&rollout).await?;
    Ok(bytes_pulled_by(real, &node).await? - before)
}

/// The bytes of blobs that a node's proxy has got from any source.
async fn bytes_pulled_by(real: &Real<Vm>, node: &str) -> Result<f64> {
    let script = "busybox wget -qO- http://127.0.0.1:7440/metrics";
    let page = real.machines.shell(node, script).await?;
    sum_in_page(&page, "kuik_image_cache_proxy_bytes_total{", |_| true)
}

/// containerd's own time for a pull: through the proxy, and from a registry without a slow link.
async fn cached_pull(real: &Real<Vm>) -> Result<Pair> {
    let content = Image::with_layers(layers("pulled", &[5_000_000; 4]));
    let image = real.push("bench/pulled:1", &content).await?;
    retain(real.api(), "pulled", &image).await?;
    let proxied = Proxy::new(DEFAULT_PROXY_PORT)
        .rewrite(&image)
        .context("it cannot be rewritten")?;

    // This node does not have the store. Unpacking is left out, since it is the same on both sides.
    let node = real.nodes().pop().context("there is no node")?;
    let pull = async |image: &str| {
        let script = format!(
            "ctr --namespace bench content fetch --plain-http {image} >/dev/null\n\
             ctr --namespace bench images remove --sync {image}"
        );
        real.machines.shell(&node, &script).await
    };
    race(async || pull(&proxied).await, async || pull(&image).await).await
}
