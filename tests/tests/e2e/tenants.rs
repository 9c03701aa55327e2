//! The plugin in the hands of someone who has the rights of one namespace.

use anyhow::{Result, ensure};
use kuik_core::rewrite::POLICY_LABEL;
use kuik_tests::{
    CONTROLLERS, Local,
    api::Api,
    eventually,
    image::Image,
    objects::{object, pod, pod_spec, with, workload},
};
use serde_json::json;

use crate::assert_mentions;

/// Logs in with one of the built-in roles, in the namespace `default` alone.
async fn tenant(local: &Local, role: &str) -> Result<Api> {
    let api = &local.api;
    api.kubectl(&["create", "serviceaccount", role]).await?;
    let account = format!("--serviceaccount=default:{role}");
    api.kubectl(&[
        "create",
        "rolebinding",
        role,
        "--clusterrole",
        role,
        &account,
    ])
    .await?;
    let kubeconfig = local.plane.kubeconfig_of("default", role).await?;
    Api::connect(&local.sandbox, kubeconfig).await
}

/// Waits until a command exits with `code`, and prints all of `parts`.
async fn expect(api: &Api, args: &[&str], code: i32, parts: &[&str]) -> Result<()> {
    eventually(&format!("{args:?} to say {parts:?}"), async || {
        let output = api.kuik(args).await?;
        let is_said = parts.iter().all(|part| output.stdout.contains(part));
        ensure!(output.code == code && is_said, "{output:?}");
        Ok(())
    })
    .await
}

#[tokio::test]
async fn audit_why_and_status_work_for_one_namespace_and_say_what_is_hidden() -> Result<()> {
    let local = Local::start().await?;
    let api = &local.api;
    let admin = tenant(&local, "admin").await?;
    let viewer = tenant(&local, "view").await?;
    let image = local.upstream.push("web:1", &Image::new("web")).await?;
    let web = workload("Deployment", "web", pod_spec(&[&image]));
    api.create(with(web, "/spec/replicas", 0)).await?;
    let audit = ["audit", "--no-probe", "-o=wide"];
    expect(&admin, &audit, 1, &["at-risk", "not cached"]).await?;

    let port = local.sandbox.port()?;
    let mut installed = local.install(&CONTROLLERS[..3], port).await?;
    api.until_cached(&image).await?;
    let hidden = "you may not list CachedImages";
    let parts = ["1 cached", hidden, "ClusterAlternateImageSources"];
    expect(&admin, &audit, 0, &parts).await?;
    expect(&viewer, &audit, 1, &["1 unknown", "dry-run pod"]).await?;
    let parts = ["served by the cache", "nothing: ", hidden];
    expect(&admin, &["why", "deploy/web"], 0, &parts).await?;
    let parts = ["healthy", "anything outside default, cachedimages"];
    expect(&admin, &["status"], 0, &parts).await?;

    // The aggregated role reads, and does not write.
    let scanned = json!({"image": format!("{}/none", local.upstream.host), "interval": "1h"});
    let repository = object(
        "image.toolkit.fluxcd.io/v1",
        "ImageRepository",
        "mine",
        scanned,
    );
    assert!(admin.create(repository.clone()).await.is_err());
    api.create(repository.clone()).await?;
    api.namespace("other").await?;
    api.create(with(repository, "/metadata/namespace", "other"))
        .await?;
    expect(&viewer, &["status"], 1, &["ImageRepository default/mine"]).await?;
    assert!(!admin.kuik(&["status"]).await?.stdout.contains("other/mine"));

    let opted_out = pod("opted-out", "elsewhere", &[&image]);
    api.create(with(
        opted_out,
        "/metadata/labels",
        json!({POLICY_LABEL: "ignore"}),
    ))
    .await?;
    let absent = image.replace("web:1", "web:typo");
    api.create(pod("typo", "elsewhere", &[&absent])).await?;
    let parts = ["1 cached, 2 at-risk", "opts out", "could not be cached"];
    expect(&admin, &audit, 1, &parts).await?;
    let stored = api.get("Pod", "typo").await?["metadata"].to_string();
    assert!(!stored.contains("kuik.enix.io/explain"));

    installed.proxies[1].stop().await?;
    expect(&admin, &audit, 1, &["1 unknown", "no ready proxy"]).await?;
    expect(&admin, &["status"], 1, &["degraded", "NoProxy"]).await?;
    installed.controllers[0].stop().await?;
    expect(&admin, &audit, 1, &["did not answer"]).await?;
    assert_mentions(admin.kuik(&["doctor"]).await?.stderr, &["administrator"]);
    Ok(())
}
