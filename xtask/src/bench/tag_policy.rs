//! Tag policy's group: a scan of many tags, a choice among a million, and a thousand repositories.
//!
//! The thousand repositories are answered by a stand-in.

use std::{fs, process::Command, time::Duration};

use anyhow::{Result, ensure};
use bytes::Bytes;
use kuik_tests::{
    Local,
    controller::Controller,
    eventually, eventually_within,
    front::{Fault, Front},
    image::Image,
    objects::object,
    sandbox::{self, Sandbox},
};
use serde_json::{Value, json};

use super::{api_server::for_each, report::Report, row::Row, timing::race};

pub async fn run(local: &Local, report: &mut Report) -> Result<()> {
    let mut controller = local.prepare("tag-policy").await?;
    controller.start().await?;
    report.push(scan(local).await?);
    report.extend(eval(&local.sandbox).await?);
    report.push(memory(local, &mut controller).await?);
    Ok(())
}

fn repository(name: &str, image: &str) -> Value {
    let spec = json!({"image": image, "interval": "1h"});
    object("image.toolkit.fluxcd.io/v1", "ImageRepository", name, spec)
}

/// A policy for the repository of the same name.
fn policy(name: &str, range: &str) -> Value {
    let spec = json!({
        "imageRepositoryRef": {"name": name},
        "policy": {"semver": {"range": range}},
    });
    object("image.toolkit.fluxcd.io/v1", "ImagePolicy", name, spec)
}

/// Distinct versions in no order, a tenth of them prereleases.
fn versions(count: u64) -> Vec<String> {
    // Steps of a prime that does not divide `count` visit each number once.
    let shuffled = (0..count).map(|n| n * 7919 % count);
    let version = |n: u64| {
        let prerelease = if n.is_multiple_of(10) { "-rc.1" } else { "" };
        format!("{}.{}.{}{prerelease}", n / 10_000, n / 100 % 100, n % 100)
    };
    shuffled.map(version).collect()
}

/// Ours is timed from the request's annotation to the status that answers it, API calls included.
async fn scan(local: &Local) -> Result<Row> {
    const TAGS: u64 = 20_000;

    let api = &local.api;
    local
        .upstream
        .push("many:0.0.0-rc.1", &Image::new("many"))
        .await?;
    // Pushing each tag would take minutes. The registry lists the directories here as tags.
    let tags = local
        .upstream
        .root
        .join("docker/registry/v2/repositories/many/_manifests/tags");
    for tag in versions(TAGS) {
        fs::create_dir_all(tags.join(tag))?;
    }
    let image = format!("{}/many", local.upstream.host);
    api.create(repository("many", &image)).await?;
    let has_all_tags = async || {
        let repository = api.get("ImageRepository", "many").await?;
        Ok(repository["status"]["lastScanResult"]["tagCount"] == TAGS)
    };
    eventually("the first scan", has_all_tags).await?;

    let mut repositories = api.watch("ImageRepository").await?;
    let mut round = 0;
    let ours = async || {
        round += 1;
        let token = round.to_string();
        let annotations = json!({"reconcile.fluxcd.io/requestedAt": token});
        let patch = json!({"metadata": {"annotations": annotations}});
        api.patch("ImageRepository", "many", patch).await?;
        repositories
            .until(|object| object["status"]["lastHandledReconcileAt"] == token)
            .await
    };
    let crane = async || local.sandbox.run("crane", &["ls", &image]).await;
    let rates = race(ours, crane).await?.rate_of(TAGS as f64);
    Ok(Row::at_least(
        "tags: scan of 20,000 tags, beside crane ls",
        rates,
        "tags/s",
        1.0,
    ))
}

async fn eval(sandbox: &Sandbox) -> Result<[Row; 2]> {
    let policy = sandbox.write("policy.json", policy("any", ">=1.0.0 <90").to_string())?;
    let large = sandbox.write("tags", versions(1_000_000).join("\n"))?;
    let small = sandbox.write("tags", versions(100_000).join("\n"))?;
    let eval = async |tags: &str| {
        let args = ["eval", "--policy", &policy, "--tags", tags];
        let chosen = sandbox.run("kuik-tag-policy", &args).await?;
        ensure!(chosen.ends_with("9.99.99"), "it chose {chosen}");
        Ok(())
    };
    let sort = async || {
        let mut command = Command::new("sort");
        command
            .args(["--parallel=1", "--output=/dev/null", &large])
            .env("LC_ALL", "C");
        sandbox::output(command).await?.success()
    };
    let beside_sort = race(async || eval(&large).await, sort).await?;
    let beside_itself = race(async || eval(&large).await, async || eval(&small).await).await?;
    Ok([
        Row::at_most(
            "tags: eval of 1,000,000 tags, beside sort",
            beside_sort.in_milliseconds(),
            "ms",
            1.0,
        ),
        Row::at_most(
            "tags: eval of 1,000,000 tags, beside itself on 100,000",
            beside_itself.in_milliseconds(),
            "ms",
            12.0,
        ),
    ])
}

/// The peak is that of a new process. A stand-in registry gives every repository the same tags.
async fn memory(local: &Local, controller: &mut Controller) -> Result<Row> {
    const REPOSITORIES: usize = 1000;

    controller.start().await?;
    let registry = Front::stand_in(&local.sandbox)?;
    let page = Bytes::from(json!({"tags": versions(1000)}).to_string());
    registry.when(move |_| Fault::reply(page.clone()));

    let mut objects = Vec::new();
    for n in 0..REPOSITORIES {
        let name = format!("app-{n}");
        objects.push(repository(&name, &format!("{}/{name}", registry.host)));
        objects.push(policy(&name, "*"));
    }
    for_each(objects, async |object| local.api.create(object).await).await?;
    let are_all_ready = async || {
        let labels = r#"kind="ImagePolicy",ready="true""#;
        let ready = controller.metric("kuik_tag_policy_objects", labels).await?;
        Ok(ready == REPOSITORIES as f64)
    };
    eventually_within(Duration::from_secs(300), "every policy", are_all_ready).await?;
    let name = "tags: peak memory, 1,000 repositories of 1,000 tags, 1,000 policies";
    Ok(Row::limit(
        name,
        controller.process()?.peak_mib()?,
        "MiB",
        64.0,
    ))
}
