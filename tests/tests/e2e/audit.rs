//! `kubectl kuik audit`, `status` and `why` say that an image is covered only where it is.

use anyhow::{Context, Result, ensure};
use kuik_core::Digest;
use kuik_tests::{
    Local,
    api::{Api, items, text},
    cache::{ImageCache, point_webhook_at},
    controller, eventually,
    front::{Auth, Fault, Front},
    image::Image,
    objects::{pod, pod_spec, pull_secret, source, with, workload},
};
use serde_json::{Value, json};

use crate::assert_mentions;

const CONFIGURATION: &str = "MutatingWebhookConfiguration";

fn at_zero(name: &str, pod_spec: Value) -> Value {
    with(workload("Deployment", name, pod_spec), "/spec/replicas", 0)
}

/// Waits until the audit gives a workload this verdict, for a reason that contains `reason`.
pub async fn expect(api: &Api, workload: &str, verdict: &str, reason: &str) -> Result<()> {
    let is_wanted = |item: &Value| item["name"] == workload;
    until_verdict(api, &["-A", "--no-probe"], is_wanted, verdict, reason)
        .await
        .map(drop)
}

/// Waits until the audit gives an image this verdict, and gives its reason.
pub async fn verdict(api: &Api, image: &str, verdict: &str) -> Result<String> {
    until_verdict(api, &[], |item| item["image"] == image, verdict, "").await
}

async fn until_verdict(
    api: &Api,
    flags: &[&str],
    is_wanted: impl Fn(&Value) -> bool,
    verdict: &str,
    reason: &str,
) -> Result<String> {
    let check = async || {
        let output = api.kuik(&[&["audit", "-o=json"], flags].concat()).await?;
        let report: Value = serde_json::from_str(&output.stdout).context(output.stderr)?;
        let item = items(&report["items"]).iter().find(|item| is_wanted(item));
        let item = item.context("it is not listed")?;
        let given = text(&item["reason"]);
        ensure!(
            item["verdict"] == verdict && given.contains(reason),
            "it says {item}"
        );
        Ok(given.to_owned())
    };
    eventually(&format!("the verdict {verdict}"), check).await
}

/// Waits until `status` exits with 1, and says all of `parts`.
async fn expect_status(api: &Api, parts: &[&str]) -> Result<()> {
    let check = async || {
        let output = api.kuik(&["status"]).await?;
        ensure!(
            output.code == 1 && parts.iter().all(|part| output.stdout.contains(part)),
            "{output:?}"
        );
        Ok(())
    };
    eventually("the status", check).await
}

#[tokio::test]
async fn a_cached_image_does_not_cover_a_workload_that_would_not_get_it() -> Result<()> {
    let local = Local::start().await?;
    let api = &local.api;
    let front = Front::new(&local.sandbox, &local.upstream)?;
    front.require(Auth::token("sesame"));
    let insecure = format!("--insecure-registries={}", front.host);
    let own_arch = format!("--arch={}", kuik_tests::image::host_arch());
    let _cache = ImageCache::start(
        &local,
        &[&insecure],
        &["--ignore-pull-policy-always", &own_arch],
    )
    .await?;
    let image = local
        .upstream
        .push("app:1", &Image::multi_platform("app"))
        .await?;
    let spec = pod_spec(&[&image]);
    api.create(at_zero("covered", spec.clone())).await?;
    let mut stateful = workload("StatefulSet", "stateful", spec.clone());
    let claim =
        json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}});
    stateful["spec"]["volumeClaimTemplates"] =
        json!([{"metadata": {"name": "data"}, "spec": claim}]);
    stateful["spec"]["template"]["spec"]["containers"][0]["volumeMounts"] =
        json!([{"name": "data", "mountPath": "/data"}]);
    api.create(with(stateful, "/spec/replicas", 0)).await?;
    expect(api, "covered", "cached", "").await?;
    expect(api, "stateful", "cached", "").await?;

    api.create(at_zero(
        "always",
        with(spec.clone(), "/containers/0/imagePullPolicy", "Always"),
    ))
    .await?;
    expect(api, "always", "at-risk", "--ignore-pull-policy-always").await?;

    api.namespace("left-out").await?;
    api.create(with(
        at_zero("unselected", spec.clone()),
        "/metadata/namespace",
        "left-out",
    ))
    .await?;
    api.create(with(
        at_zero("unmatched", spec.clone()),
        "/spec/template/spec/hostname",
        "unmatched",
    ))
    .await?;
    let narrow = json!([
        {
            "op": "add",
            "path": "/webhooks/0/namespaceSelector/matchExpressions/0/values/-",
            "value": "left-out",
        },
        {
            "op": "add",
            "path": "/webhooks/0/matchConditions",
            "value": [{"name": "x", "expression": "!has(object.spec.hostname)"}],
        },
    ]);
    api.kubectl(&[
        "patch",
        CONFIGURATION,
        "kuik-image-cache",
        "--type=json",
        "-p",
        &narrow.to_string(),
    ])
    .await?;
    expect(api, "unselected", "at-risk", "selectors").await?;
    expect(
        api,
        "unmatched",
        "at-risk",
        "dry-run pod was admitted without",
    )
    .await?;

    let private = image.replace(&local.upstream.host, &front.host);
    for (name, password) in [("entitled", "sesame"), ("guessing", "hunter2")] {
        api.create(pull_secret(name, &front.host, password)).await?;
        api.create(at_zero(
            name,
            with(
                pod_spec(&[&private]),
                "/imagePullSecrets",
                json!([{"name": name}]),
            ),
        ))
        .await?;
    }
    api.create(at_zero("anonymous", pod_spec(&[&private])))
        .await?;
    expect(api, "entitled", "cached", "").await?;
    expect(api, "guessing", "at-risk", "has accepted no pull secret").await?;
    expect(api, "anonymous", "at-risk", "has accepted no pull secret").await?;

    // No node of the harness runs this pod, so nothing ends its failure.
    api.create(pod("failing", "elsewhere", &[&image])).await?;
    expect(api, "failing", "cached", "").await?;
    let waiting = json!({"waiting": {"reason": "ImagePullBackOff"}});
    let status = json!([{
        "name": "c0",
        "image": image,
        "imageID": "",
        "ready": false,
        "restartCount": 0,
        "state": waiting,
    }]);
    api.patch(
        "Pod",
        "default/failing/status",
        json!({"status": {"containerStatuses": status}}),
    )
    .await?;
    expect(api, "failing", "at-risk", "is failing to get it now").await?;

    let other_arch = if kuik_tests::image::host_arch() == "amd64" {
        "arm64"
    } else {
        "amd64"
    };
    api.patch(
        "Node",
        "node-b",
        json!({"metadata": {"labels": {"kubernetes.io/arch": other_arch}}}),
    )
    .await?;
    api.create(at_zero(
        "pinned",
        with(
            spec,
            "/nodeSelector",
            json!({"kubernetes.io/hostname": "node-a"}),
        ),
    ))
    .await?;
    expect(
        api,
        "covered",
        "at-risk",
        &format!("not cached for linux/{other_arch}"),
    )
    .await?;
    expect(api, "pinned", "cached", "").await
}

#[tokio::test]
async fn nothing_is_covered_or_healthy_while_a_part_of_the_path_is_broken() -> Result<()> {
    let local = Local::start().await?;
    let api = &local.api;
    let mut cache = ImageCache::start(&local, &[], &[]).await?;
    let image = local.upstream.push("app:1", &Image::new("app")).await?;
    api.create(workload("Deployment", "web", pod_spec(&[&image])))
        .await?;
    api.until("Deployment", "web", |web| {
        web["status"]["readyReplicas"] == 1
    })
    .await?;
    expect(api, "web", "cached", "").await?;
    let why = async || api.kuik(&["why", "deployment/web"]).await?.success();
    assert_mentions(
        why().await?,
        &["Pod default/web-", "served with or without its registry"],
    );
    api.kuik(&["status"]).await?.success()?;

    cache.proxies[1].stop().await?;
    expect(api, "web", "at-risk", "no kuik proxy is ready: node-b").await?;
    expect_status(api, &["degraded", "NoProxy", "node-b"]).await?;
    cache.proxies[0].stop().await?;
    expect(api, "web", "at-risk", "no kuik proxy is ready").await?;
    for proxy in &mut cache.proxies {
        proxy.start().await?;
    }

    cache.controller.stop().await?;
    expect(api, "web", "at-risk", "the image cache is not running").await?;
    let story = why().await?;
    assert!(
        story.contains("is not running") && !story.contains("with or without"),
        "{story}"
    );
    cache.controller.start().await?;
    expect(api, "web", "cached", "").await?;

    point_webhook_at(api, &local.sandbox.address()?).await?;
    expect(api, "web", "at-risk", "cannot be reached").await?;
    expect_status(api, &["degraded", "WebhookUnreachable"]).await?;
    api.delete(CONFIGURATION, "kuik-image-cache").await?;
    expect(api, "web", "at-risk", "configuration does not exist").await?;
    expect_status(api, &["degraded", "NoWebhook"]).await
}

#[tokio::test]
async fn what_the_caller_may_not_check_is_said_and_a_mistyped_name_is_an_error() -> Result<()> {
    let local = Local::start().await?;
    let api = &local.api;
    let _running = local
        .install(&["image-cache", "image-failover"], local.sandbox.port()?)
        .await?;
    let image = local.upstream.push("app:1", &Image::new("app")).await?;
    api.create(at_zero("web", pod_spec(&[&image]))).await?;
    api.until_cached(&image).await?;
    assert_mentions(
        api.kuik(&["why", "deploy/web"]).await?.success()?,
        &["the next of deploy/web", "nothing: "],
    );

    api.kubectl(&["create", "serviceaccount", "reader"]).await?;
    api.kubectl(&[
        "create",
        "clusterrole",
        "reader",
        "--verb=get,list",
        "--resource=*.*",
    ])
    .await?;
    api.kubectl(&[
        "create",
        "clusterrolebinding",
        "reader",
        "--clusterrole=reader",
        "--serviceaccount=default:reader",
    ])
    .await?;
    let reader = Api::connect(
        &local.sandbox,
        local.plane.kubeconfig_of("default", "reader").await?,
    )
    .await?;
    expect(
        &reader,
        "web",
        "unknown",
        "could not be checked with a dry-run pod",
    )
    .await?;
    assert_eq!(reader.kuik(&["audit"]).await?.code, 1);
    expect_status(&reader, &["unknown", "Unchecked"]).await?;
    assert!(
        api.list("Pod").await?.is_empty(),
        "a dry run creates nothing"
    );

    api.namespace("empty").await?;
    let down = format!("--down={}", local.upstream.host);
    api.kuik(&["audit", "-n", "empty", &down])
        .await?
        .success()?;
    for (args, complaint) in [
        (["-n", "emtpy"], "does not exist"),
        (["--down", "dokcer.io"], "check its spelling"),
    ] {
        let output = api.kuik(&[&["audit"], &args[..]].concat()).await?;
        assert_eq!(output.code, 2, "{output:?}");
        assert_mentions(output.stderr, &[args[1], complaint]);
    }

    let legacy = local
        .upstream
        .push("legacy:1", &Image::new("legacy"))
        .await?;
    let opted_out = json!({kuik_core::rewrite::POLICY_LABEL: "ignore"});
    api.create(with(
        pod("legacy", "node-a", &[&legacy]),
        "/metadata/labels",
        opted_out,
    ))
    .await?;
    api.create(source(
        "AlternateImageSource",
        "legacy",
        [&legacy, &format!("{}/legacy:1", local.mirror.host)],
    ))
    .await?;
    expect(
        api,
        "legacy",
        "at-risk",
        "the failover's last check found no working alternate",
    )
    .await
}

#[tokio::test]
async fn an_alternate_that_shows_the_tag_and_lacks_a_layer_covers_nothing() -> Result<()> {
    let local = Local::start().await?;
    let api = &local.api;
    controller::install(api, "image-failover", None).await?;
    let content = Image::new("app");
    let image = local.upstream.push("app:1", &content).await?;
    local.mirror.push("app:1", &content).await?;
    let mirror = Front::new(&local.sandbox, &local.mirror)?;
    let alternate = format!("{}/app:1", mirror.host);
    api.create(source("AlternateImageSource", "app", [&image, &alternate]))
        .await?;
    api.create(at_zero("web", pod_spec(&[&image]))).await?;

    verdict(api, &image, "alternate").await?;
    let layer = Digest::of(&content.layers[0]);
    mirror.when_asked_for(layer.as_str(), || Fault::status(404));
    assert_mentions(verdict(api, &image, "at-risk").await?, &[&alternate, "404"]);
    Ok(())
}
