//! The node eraser's group: one job over a thousand nodes, and one agent with many images.
//!
//! The writes are all that the API server has counted, less the pods' own status, plus each pod's later
//! deletion.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use kuik_tests::{
    Local,
    api::{Api, items, text},
    controller::Controller,
    eraser, eventually, node,
    objects::object,
};
use serde_json::{Value, json};

use super::{
    api_server::{count_writes, for_each},
    report::Report,
    row::Row,
    timing::{Pair, seconds},
};

const NODES: usize = 1000;
const IMAGES: usize = 5000;
const NAMESPACE: &str = "kuik-node-eraser";

pub async fn run(local: &Local, report: &mut Report) -> Result<()> {
    let mut controller = eraser::prepare(local).await?;
    report.push(agent_memory(local).await?);
    report.extend(large_job(local, &mut controller).await?);
    Ok(())
}

/// No kubelet runs the pods of these nodes. The benchmark ends them.
async fn large_job(local: &Local, controller: &mut Controller) -> Result<Vec<Row>> {
    let api = &local.api;
    api.kubectl(&["delete", "nodes", "--all"]).await?;
    for_each(0..NODES, async |n| {
        api.create(node::object(&format!("bench-{n}"), "amd64"))
            .await
    })
    .await?;
    start_without_schedule(local, controller).await?;

    let writes_before = count_writes(api, |_| true).await?;
    let mut jobs = api.watch("ImageJob").await?;
    let started = Instant::now();
    let list = object(
        "eraser.sh/v1",
        "ImageList",
        "bench",
        json!({"images": ["*"]}),
    );
    api.create(list).await?;
    jobs.until(|job| items(&job["status"]["running"]).len() == NODES)
        .await?;
    let launch_seconds = started.elapsed().as_secs_f64();
    drop(jobs);

    let listed = api.get("Pod", &format!("{NAMESPACE}/")).await?;
    let pods = items(&listed["items"]);
    for_each(pods, async |pod| report_success(api, pod).await).await?;
    api.reason("ImageList", "bench", "Completed").await?;
    let writes = count_writes(api, |_| true).await? - writes_before;
    // For each node, the benchmark's own status patch stands for the kubelet's and must not count.
    // The pod's deletion comes later and must. The two cancel out.
    let writes_per_node = writes / NODES as f64;
    let peak = controller.process()?.peak_mib()?;

    let bare_creates = for_each(pods, async |pod| api.create(bare_copy(pod)).await);
    let times = Pair {
        ours: launch_seconds,
        peer: seconds(bare_creates).await?,
    };
    Ok(vec![
        Row::at_most(
            "eraser: pods for 1,000 nodes, beside 1,000 bare creates",
            times,
            "s",
            2.0,
        ),
        Row::limit("eraser: peak memory of that job", peak, "MiB", 48.0),
        Row::limit(
            "eraser: API writes per node",
            writes_per_node,
            "writes",
            5.0,
        ),
    ])
}

async fn start_without_schedule(local: &Local, controller: &mut Controller) -> Result<()> {
    let config = json!({
        "apiVersion": "eraser.sh/v1alpha3",
        "kind": "EraserConfig",
        "manager": {"imageJob": {"cleanup": {"delayOnSuccess": "1h"}}},
        "components": {"collector": {"enabled": false}},
    });
    let path = local.sandbox.write("config.json", config.to_string())?;
    controller.command.args(["--config", &path]);
    controller.start().await?;
    let is_leader = async || Ok(controller.metric("kuik_leader", "").await? == 1.0);
    eventually("the lease", is_leader).await?;
    Ok(())
}

/// Ends a pod as its kubelet would after the agent has removed fifty images.
async fn report_success(api: &Api, pod: &Value) -> Result<Value> {
    let removed: Value = (0..50)
        .map(|n| (format!("registry.example/team/app-{n}:1.0.0"), "Unused"))
        .collect();
    let report = json!({"reason": "Succeeded", "imagesRemoved": 50, "removed": removed});
    let container = json!({
        "name": "agent",
        "image": "",
        "imageID": "",
        "ready": false,
        "restartCount": 0,
        "state": {"terminated": {"exitCode": 0, "message": report.to_string()}},
    });
    let path = format!("{NAMESPACE}/{}/status", text(&pod["metadata"]["name"]));
    let patch = json!({"status": {"phase": "Succeeded", "containerStatuses": [container]}});
    api.patch("Pod", &path, patch).await
}

/// A pod with the same spec, which no job owns.
fn bare_copy(pod: &Value) -> Value {
    let name = format!("bare-{}", text(&pod["spec"]["nodeName"]));
    json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "namespace": NAMESPACE},
        "spec": pod["spec"],
    })
}

async fn agent_memory(local: &Local) -> Result<Row> {
    let node = local.nodes.get("node-a")?;
    for n in 0..IMAGES {
        let tag = format!("registry.example/team/app-{}:1.0.{n}", n % 200);
        node.runtime.state().add(&[&tag]);
    }
    let mut command = local.sandbox.command("kuik-node-eraser")?;
    command
        .args(["agent", "--node-name=node-a", "--report-file=/dev/null"])
        .arg(r#"--task={"images": ["*"]}"#)
        .env("KUIK_RUNTIME_SOCKET", &node.runtime.socket)
        .envs(node.agent_env.lock().clone());
    let process = local.sandbox.spawn("kuik-agent", &mut command)?;

    // A process that has ended shows no peak, so it is read again and again until then.
    let mut peak = None;
    while let Ok(mib) = process.peak_mib() {
        peak = Some(mib);
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
    ensure!(
        node.runtime.state().images.is_empty(),
        "the agent left images: {}",
        process.log()
    );
    let name = "eraser: peak memory of an agent that removes 5,000 images";
    Ok(Row::limit(
        name,
        peak.context("it ended at once")?,
        "MiB",
        24.0,
    ))
}
