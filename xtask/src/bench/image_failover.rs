//! The image failover's group. No node runs these pods: the benchmark reports their failures.
//!
//! Each pod that is timed has a tag of its own, so each pays for a probe. The requests of one probe are for
//! an index, the manifest of one platform, and a HEAD for each of its two blobs.

use std::time::Instant;

use anyhow::Result;
use kuik_tests::{
    Local,
    controller::Controller,
    eventually,
    front::Front,
    image::Image,
    objects::{object, pod, with},
};
use serde_json::{Value, json};

use super::{
    api_server::for_each,
    report::Report,
    row::Row,
    timing::{Pair, quantile, seconds},
};

/// How many pods fail one after another.
const SAMPLES: usize = 200;
/// How many pods then fail at once, all with one image.
const HERD: usize = 500;
const ALL_PODS: usize = 10_000;

pub async fn run(local: &Local, report: &mut Report) -> Result<()> {
    let alternate = Front::new(&local.sandbox, &local.mirror)?;
    let mut controller = local.prepare("image-failover").await?;
    controller
        .command
        .arg(format!("{},{}", local.insecure_flag(), alternate.host));
    controller.start().await?;

    let list = |path: &str, other_host: &str| {
        let repositories = [&local.upstream.host, other_host].map(|host| format!("{host}/{path}"));
        json!({"equivalentRepositories": repositories})
    };
    let lists = [
        list("web", &local.mirror.host),
        list("herd", &alternate.host),
    ];
    let spec = json!({"imageSourceReplacements": lists, "checkInterval": "0"});
    let source = object(
        "saffire.fairwinds.com/v1alpha1",
        "AlternateImageSource",
        "bench",
        spec,
    );
    local.api.create(source).await?;
    local
        .api
        .reason("AlternateImageSource", "bench", "Watching")
        .await?;

    report.push(latency(local).await?);
    report.push(herd(local, &controller, &alternate).await?);
    report.push(memory(local, &mut controller).await?);
    Ok(())
}

/// Each pod has a tag of its own, so every sample pays for a probe. The peer is the p99 of as many
/// bare patches.
async fn latency(local: &Local) -> Result<Row> {
    let api = &local.api;
    let content = Image::multi_platform("web");
    let tags: Vec<String> = (0..SAMPLES).map(|n| n.to_string()).collect();
    let tags: Vec<&str> = tags.iter().map(String::as_str).collect();
    local.mirror.push("web:first", &content).await?;
    local.mirror.tag("web", &content, &tags).await?;

    let mut pods = api.watch("Pod").await?;
    let mut switches = Vec::new();
    let mut bare_patches = Vec::new();
    for tag in tags {
        let name = format!("web-{tag}");
        let image = format!("{}/web:{tag}", local.upstream.host);
        api.create(pod(&name, "elsewhere", &[&image])).await?;
        let label = json!({"metadata": {"labels": {"bare": "patch"}}});
        bare_patches.push(seconds(api.patch("Pod", &name, label)).await?);

        api.report_waiting(&name, &image, "ErrImagePull").await?;
        let reported = Instant::now();
        let is_switched = |pod: &Value| {
            pod["metadata"]["name"] == name && pod["spec"]["containers"][0]["image"] != image
        };
        pods.until(is_switched).await?;
        switches.push(reported.elapsed().as_secs_f64());
    }
    let p99 = Pair {
        ours: quantile(&switches, 0.99),
        peer: quantile(&bare_patches, 0.99),
    };
    let name = "failover: p99 from ErrImagePull to the patch, beside a bare patch";
    Ok(Row::at_most(name, p99.in_milliseconds(), "ms", 10.0))
}

async fn herd(local: &Local, controller: &Controller, alternate: &Front) -> Result<Row> {
    let api = &local.api;
    local
        .mirror
        .push("herd:1", &Image::multi_platform("herd"))
        .await?;
    let image = format!("{}/herd:1", local.upstream.host);
    let names: Vec<_> = (0..HERD).map(|n| format!("herd-{n}")).collect();
    for_each(&names, async |name| {
        api.create(pod(name, "elsewhere", &[&image])).await
    })
    .await?;
    for_each(&names, async |name| {
        api.report_waiting(name, &image, "ErrImagePull").await
    })
    .await?;

    let are_all_switched = async || {
        let switches = controller
            .metric("kuik_image_failover_switches_total", "")
            .await?;
        Ok(switches == (SAMPLES + HERD) as f64)
    };
    eventually("the herd", are_all_switched).await?;
    let requests = alternate.seen("/v2/herd/").len();
    let name = "failover: requests to the alternate for 500 failing pods";
    // They are those of one pull: the index, a manifest, its configuration and its layer.
    Ok(Row::limit(name, requests as f64, "requests", 4.0))
}

/// The peak is that of a new process, through its first list of every pod.
async fn memory(local: &Local, controller: &mut Controller) -> Result<Row> {
    controller.kill();
    for_each(SAMPLES + HERD..ALL_PODS, async |n| {
        local.api.create(idle_pod(n)).await
    })
    .await?;
    controller.start().await?;
    let peak = controller.process()?.peak_mib()?;
    Ok(Row::limit(
        "failover: peak memory watching 10,000 pods",
        peak,
        "MiB",
        48.0,
    ))
}

/// A pod with a sidecar, of one of a thousand workloads.
fn idle_pod(number: usize) -> Value {
    let workload = number % 1000;
    let app = format!("registry.example/team/app-{workload}:1.0");
    let images = [&app, "registry.example/mesh/sidecar:2.0"];
    let owner = json!({
        "apiVersion": "example.com/v1",
        "kind": "Widget",
        "name": format!("app-{workload}"),
        "uid": format!("{workload:036}"),
    });
    let pod = pod(&format!("idle-{number}"), "elsewhere", &images);
    with(pod, "/metadata/ownerReferences", [owner])
}
