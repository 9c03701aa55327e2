//! The image failover fills a mirror, beside `crane copy`.
//!
//! There are 20 images with a shared base, each in a repository of its own, and both ends are
//! docker-registry. The failover mounts the shared layers, and each `crane copy` sends them again.

use std::cell::Cell;

use anyhow::Result;
use futures::{StreamExt, TryStreamExt, stream};
use kuik_tests::{
    Local,
    api::{condition, text},
    eventually,
    front::Front,
    image::{Image, noise},
    objects::{object, pod, with},
};
use serde_json::{Value, json};

use super::{report::Report, row::Row, timing::race};

const SOURCE: &str = "AlternateImageSource";
const IMAGES: usize = 20;
/// The failover copies as many at once.
const COPIES_AT_ONCE: usize = 4;
const SHARED_LAYER_BYTES: usize = 20_000_000;
const OWN_LAYER_BYTES: usize = 5_000_000;

pub async fn run(local: &Local, report: &mut Report) -> Result<()> {
    let origin = Front::new(&local.sandbox, &local.upstream)?;
    let target = Front::new(&local.sandbox, &local.mirror)?;
    let mut controller = local.prepare("image-failover").await?;
    let insecure = format!("{},{},{}", local.insecure_flag(), origin.host, target.host);
    controller.command.arg(insecure);
    controller.start().await?;

    let base = ["first", "second", "third"].map(|seed| noise(seed, SHARED_LAYER_BYTES));
    for number in 0..IMAGES {
        let mut layers = base.to_vec();
        layers.push(noise(&number.to_string(), OWN_LAYER_BYTES));
        let name = format!("app-{number}:1");
        local
            .upstream
            .push(&name, &Image::with_layers(layers))
            .await?;
    }
    use_all(local, "direct", &local.upstream.host).await?;

    // Each run has repositories of its own, so it finds no blob there.
    let runs = Cell::new(0);
    let next_prefix = || format!("{}/run-{}", local.mirror.host, runs.replace(runs.get() + 1));
    let ours = async || {
        let prefix = next_prefix();
        let name = format!("run-{}", runs.get());
        fill(local, filling(&name, &local.upstream.host, &prefix)).await?;
        local.api.delete(SOURCE, &name).await
    };
    let times = race(ours, async || copy_with_crane(local, &next_prefix()).await).await?;
    let peak = controller.process()?.peak_mib()?;

    let name = "failover: copying 20 images that share base layers, beside crane copy";
    report.push(Row::at_least(
        name,
        times.rate_of(IMAGES as f64),
        "images/s",
        1.5,
    ));
    report.push(Row::limit(
        "failover: peak memory of those copies",
        peak,
        "MiB",
        48.0,
    ));
    report.push(at_rest(local, &origin, &target).await?);
    Ok(())
}

async fn use_all(local: &Local, name: &str, host: &str) -> Result<()> {
    let images: Vec<_> = (0..IMAGES)
        .map(|number| format!("{host}/app-{number}:1"))
        .collect();
    let images: Vec<_> = images.iter().map(String::as_str).collect();
    local
        .api
        .create(pod(name, "elsewhere", &images))
        .await
        .map(drop)
}

fn filling(name: &str, origin: &str, prefix: &str) -> Value {
    let list = [origin, prefix].map(|entry| format!("{entry}/*"));
    let spec = json!({
        "imageSourceReplacements": [{"equivalentRepositories": list}],
        "fill": {"repositories": [list[1]]},
    });
    object("saffire.fairwinds.com/v1alpha1", SOURCE, name, spec)
}

async fn fill(local: &Local, source: Value) -> Result<()> {
    let name = text(&source["metadata"]["name"]);
    let mut changes = local.api.watch_named(SOURCE, name).await?;
    local.api.create(source).await?;
    let done = format!("each of {IMAGES} copies is in place");
    changes
        .until(|source| condition(source, "Filled")["message"] == done)
        .await
}

async fn copy_with_crane(local: &Local, prefix: &str) -> Result<()> {
    let copy = async |number| {
        let from = format!("{}/app-{number}:1", local.upstream.host);
        let to = format!("{prefix}/app-{number}:1");
        local
            .sandbox
            .run("crane", &["copy", &from, &to])
            .await
            .map(drop)
    };
    let copies = stream::iter(0..IMAGES).map(copy);
    copies.buffer_unordered(COPIES_AT_ONCE).try_collect().await
}

/// Counts what is not a HEAD in three passes. The check of the alternates is on, as by default.
async fn at_rest(local: &Local, origin: &Front, target: &Front) -> Result<Row> {
    use_all(local, "watched", &origin.host).await?;
    let source = filling("at-rest", &origin.host, &format!("{}/at-rest", target.host));
    fill(local, with(source, "/spec/fill/interval", "1s")).await?;
    local
        .api
        .until_condition(SOURCE, "at-rest", "Covered", "AlternatesWork")
        .await?;

    let before = [origin, target].map(|front| front.seen("").len());
    let has_passed = async || Ok(target.seen("").len() >= before[1] + 3 * IMAGES);
    eventually("three passes", has_passed).await?;
    let mut requests = origin.seen("").split_off(before[0]);
    requests.extend(target.seen("").split_off(before[1]));
    let others = requests.iter().filter(|seen| seen.method != "HEAD").count();
    let name = "failover: requests other than HEAD, in three passes with nothing to copy";
    Ok(Row::limit(name, others as f64, "requests", 0.0))
}
