//! How soon a pod that fails to pull is moved to the name that is known to be better.
//!
//! The better name is known, and a router does the repair. A time runs from sending the kubelet's report
//! until a watch shows the patch.

use std::time::Instant;

use anyhow::{Result, ensure};
use kuik_tests::{
    Local,
    cache::{ImageCache, object_name},
    image::Image,
    objects::{pod, retained},
};
use serde_json::Value;

use super::{report::Report, row::Row, timing::quantile};

const SAMPLES: usize = 200;
const LIMIT_MS: f64 = 2000.0;

/// No node runs these pods: the benchmark reports their failures, and a router repairs them.
pub async fn run(local: &Local, report: &mut Report) -> Result<()> {
    let api = &local.api;
    local.nodes.stop();
    let mut cache = ImageCache::start(local, &[], &["--rewrite-policy=OnFailure"]).await?;
    let _router = cache.add_router(local).await?;
    // A restart of the controller leaves the routers' Lease with the router.
    cache.controller.restart().await?;

    let cached = local
        .upstream
        .push("bench/cached:1", &Image::new("cached"))
        .await?;
    let absent = format!("{}/bench/absent:1", local.upstream.host);
    for (image, phase) in [(&cached, "Ready"), (&absent, "ErrImagePull")] {
        api.create(retained(&object_name(image), image)).await?;
        api.phase("CachedImage", &object_name(image), phase).await?;
    }
    let proxied = cache.proxied(&absent);
    report.push(latency(local, "to the cache", "rescued", &cached).await?);
    report.push(latency(local, "to the original", "restored", &proxied).await?);
    Ok(())
}

async fn latency(local: &Local, direction: &str, prefix: &str, image: &str) -> Result<Row> {
    // All are admitted first, since after one rescue admission would rewrite the rest.
    let names: Vec<_> = (0..SAMPLES).map(|n| format!("{prefix}-{n}")).collect();
    for name in &names {
        let admitted = local.api.create(pod(name, "node-a", &[image])).await?;
        ensure!(
            admitted["spec"]["containers"][0]["image"] == image,
            "{name} was rewritten at admission"
        );
    }
    let mut pods = local.api.watch("Pod").await?;
    let mut milliseconds = Vec::new();
    for name in &names {
        let reported = Instant::now();
        local
            .api
            .report_waiting(name, image, "ErrImagePull")
            .await?;
        pods.until(|pod: &Value| {
            pod["metadata"]["name"] == *name && pod["spec"]["containers"][0]["image"] != image
        })
        .await?;
        milliseconds.push(reported.elapsed().as_secs_f64() * 1000.0);
    }
    let name = format!("repair: p99 from ErrImagePull to the patch, {direction}");
    Ok(Row::limit(
        &name,
        quantile(&milliseconds, 0.99),
        "ms",
        LIMIT_MS,
    ))
}
