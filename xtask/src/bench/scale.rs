//! All five controllers on one API server, with 1,000 and with 10,000 pods over 1,000 images.
//!
//! The pods are bound to a node that does not exist, and only the cache has objects to work on. The time to
//! converge includes creating the pods.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use kuik_tests::{
    CONTROLLERS, Local, api::Api, cache::object_name, controller::Controller, eventually_within,
    image::Image, objects::pod, sandbox::memory_mib,
};
use serde_json::Value;
use tokio::time::sleep;

use super::{
    admission,
    api_server::{count_writes, for_each, sum_of_series},
    report::Report,
    row::Row,
    timing::{Pair, race},
};
use crate::cargo::Profile;

const IMAGES: usize = 1000;

/// What one size of cluster took.
pub struct Outcome {
    seconds: f64,
    requests: f64,
}

/// How the cost grows with ten times the pods.
pub fn compare(small: &Outcome, large: &Outcome) -> Vec<Row> {
    let seconds = Pair {
        ours: large.seconds,
        peer: small.seconds,
    };
    let requests = Pair {
        ours: large.requests,
        peer: small.requests,
    };
    vec![
        Row::at_most(
            "scale: time to converge at 10,000 pods, beside 1,000",
            seconds,
            "s",
            12.0,
        ),
        Row::at_most(
            "scale: API requests of kuik until then, beside 1,000",
            requests,
            "",
            12.0,
        ),
    ]
}

/// Each pod has one of the thousand images, and a sidecar that all pods share.
pub async fn run(pods: usize, report: &mut Report) -> Result<Outcome> {
    let mut local = Local::start().await?;
    local.sandbox.use_binaries(Profile::Release.directory());
    // Only the metrics of this feature tell kuik's requests from the others.
    let flag = "--enable-priority-and-fairness=true";
    local.plane.restart_with(flag).await?;
    let outcome = measure(&local, pods, report).await?;
    local.sandbox.silence();
    Ok(outcome)
}

async fn measure(local: &Local, pods: usize, report: &mut Report) -> Result<Outcome> {
    let api = &local.api;
    let sidecar = local
        .upstream
        .push("bench/sidecar:1", &Image::new("sidecar"))
        .await?;
    let push = async |n| {
        local
            .upstream
            .push(&app_name(n), &Image::new(&app_name(n)))
            .await
    };
    for_each(0..IMAGES, push).await?;

    let mut installed = local.install(&CONTROLLERS, local.sandbox.port()?).await?;
    let controllers = &mut installed.controllers;
    let has_no_job = |jobs: &Value| jobs["items"].as_array().is_some_and(Vec::is_empty);
    api.until("ImageJob", "", has_no_job).await?;
    sleep(Duration::from_secs(5)).await;
    // The harness's own watch would take a core from what is measured.
    local.nodes.stop();

    if pods == 1000 {
        report.extend(idle_memory(controllers)?);
    }

    let requests_before = kuik_requests(api).await?;
    let started = Instant::now();
    let sidecar_writes = create_pods(local, pods, &sidecar).await?;
    let write_rate = sidecar_writes as f64 / started.elapsed().as_secs_f64();
    let cache = controllers.first().context("the cache is missing")?;
    until_converged(api, cache, pods).await?;
    let seconds = started.elapsed().as_secs_f64();
    let requests = kuik_requests(api).await? - requests_before;

    let name = |what: &str| format!("{pods} pods: {what}");
    let object = api.cached_image(&sidecar).await?;
    let status_kib = object["status"].to_string().len() as f64 / 1024.0;
    report.push(Row::limit(
        &name("status of the image that all of them use"),
        status_kib,
        "KiB",
        8.0,
    ));
    report.push(Row::limit(
        &name("writes of that object, as they are created"),
        write_rate,
        "1/s",
        2.0,
    ));
    let at_rest = writes_at_rest(api).await?;
    report.push(Row::limit(
        &name("writes in a minute at rest, but for leases"),
        at_rest,
        "",
        0.0,
    ));
    for (which, controller) in CONTROLLERS.iter().zip(controllers) {
        let peak = controller.process()?.peak_mib()?;
        report.push(Row::limit(
            &name(&format!("peak memory of {which}")),
            peak,
            "MiB",
            64.0,
        ));
    }
    let audit = time_audit(api).await?.in_milliseconds();
    report.push(Row::at_most(
        &name("audit, beside kubectl get pods -A -o json"),
        audit,
        "ms",
        1.5,
    ));
    let webhook = admission::p99(local, &sidecar).await?;
    report.push(Row::at_most(
        &name("p99 of the webhook, beside a create without it"),
        webhook,
        "ms",
        0.2,
    ));
    Ok(Outcome { seconds, requests })
}

/// The second row tells data from code, which the kernel can drop and read again.
fn idle_memory(controllers: &mut [Controller]) -> Result<[Row; 2]> {
    let mut resident = 0.0;
    let mut anonymous = 0.0;
    for controller in controllers {
        let process = controller.process()?;
        resident += process.resident_mib()?;
        anonymous += memory_mib(process.id(), "RssAnon:")?;
    }
    let parts = Pair {
        ours: anonymous,
        peer: resident - anonymous,
    };
    Ok([
        Row::limit("scale: memory of all five, idle", resident, "MiB", 60.0),
        Row::beside("scale: their data, beside their code", parts, "MiB"),
    ])
}

/// There are a hundred repositories, with ten tags each.
fn app_name(number: usize) -> String {
    format!("bench/app-{}:{}", number % IMAGES / 10, number % 10)
}

/// Only kuik acts as a ServiceAccount here.
async fn kuik_requests(api: &Api) -> Result<f64> {
    let metric = "apiserver_flowcontrol_dispatched_requests_total";
    sum_of_series(api, metric, |labels| {
        labels.contains("\"service-accounts\"")
    })
    .await
}

/// Creates the pods, and gives how often the sidecar's object was written until it counted them
/// all.
async fn create_pods(local: &Local, pods: usize, sidecar: &str) -> Result<usize> {
    let api = &local.api;
    let mut writes = 0;
    let mut changes = api
        .watch_named("CachedImage", &object_name(sidecar))
        .await?;
    let follow = changes.until(|object| {
        writes += 1;
        object["status"]["usedBy"]["count"] == pods && object["status"]["phase"] == "Ready"
    });
    let create = for_each(0..pods, async |n| {
        let app = format!("{}/{}", local.upstream.host, app_name(n));
        api.create(pod(&format!("pod-{n}"), "elsewhere", &[&app, sidecar]))
            .await
    });
    tokio::try_join!(create, follow)?;
    Ok(writes)
}

/// Waits until every image is Ready, with its exact count of pods.
async fn until_converged(api: &Api, cache: &Controller, pods: usize) -> Result<()> {
    let check = async || {
        let metric = "kube_image_keeper_controller_cached_images";
        let ready = cache.metric(metric, "status=\"Ready\"").await?;
        ensure!(ready == (IMAGES + 1) as f64, "{ready} are Ready");

        let output = "--output=jsonpath={.items[*].status.usedBy.count}";
        let counts = api.kubectl(&["get", "cachedimages", output]).await?;
        let uses: usize = counts
            .split(' ')
            .filter_map(|count| count.parse::<usize>().ok())
            .sum();
        Ok(uses == pods * 2)
    };
    eventually_within(Duration::from_secs(900), "every image", check).await?;
    Ok(())
}

async fn writes_at_rest(api: &Api) -> Result<f64> {
    let is_no_lease = |labels: &str| !labels.contains("resource=\"leases\"");
    sleep(Duration::from_secs(3)).await;
    let before = count_writes(api, is_no_lease).await?;
    sleep(Duration::from_secs(60)).await;
    Ok(count_writes(api, is_no_lease).await? - before)
}

async fn time_audit(api: &Api) -> Result<Pair> {
    let audit = async || {
        let output = api
            .kuik(&["audit", "-A", "--no-probe", "-o", "json"])
            .await?;
        // An audit that finds images at risk exits with 1, and has done all its work.
        ensure!(output.code < 2, "{}", output.stderr);
        Ok(())
    };
    let kubectl = async || api.kubectl(&["get", "pods", "-A", "-o", "json"]).await;
    race(audit, kubectl).await
}
