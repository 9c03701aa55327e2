//! Each controller logs in with its own identity in a cloud. The cloud is a stand-in.

use anyhow::Result;
use http::Method;
use kuik_tests::{
    Local,
    api::condition,
    bucket::Bucket,
    cache::ImageCache,
    ecr::{Ecr, HOST},
    eventually,
    front::Fault,
    image::{Image, layer},
    objects::{object, pod, pod_spec, secret, with, workload},
};
use serde_json::{Value, json};

use crate::assert_mentions;

const CLUSTER_SOURCE: &str = "ClusterAlternateImageSource";

fn cluster_source(spec: Value) -> Value {
    object("failover.kuik.dev/v1alpha1", CLUSTER_SOURCE, "all", spec)
}

fn at_zero(name: &str, image: &str) -> Value {
    let deployment = workload("Deployment", name, pod_spec(&[image]));
    with(deployment, "/spec/replicas", 0)
}

/// The spec of a source that copies everything under `from` to `to`, with no Secret.
fn filling(from: &str, to: &str) -> Value {
    let list = [from, to].map(|prefix| format!("{prefix}/*"));
    json!({
        "imageSourceReplacements": [{"equivalentRepositories": list}],
        "fill": {"repositories": [list[1]], "includePrivate": true, "interval": "1s"},
    })
}

#[tokio::test]
async fn an_image_of_ecr_is_cached_without_a_secret_and_served_when_the_cloud_is_down() -> Result<()>
{
    let local = Local::start().await?;
    let ecr = Ecr::start(&local.sandbox, &local.upstream)?;
    let mut cache = ImageCache::prepare(&local, local.sandbox.port()?, &[]).await?;
    ecr.admit(&mut cache.controller);
    cache.launch(&local).await?;

    // Another registry is no reason to ask the cloud.
    let other = local.upstream.push("app:1", &Image::new("app")).await?;
    local.api.create(pod("other", "node-a", &[&other])).await?;
    local.api.until_cached(&other).await?;
    assert!(ecr.api.seen("").is_empty());

    let image = format!("{HOST}/app:1");
    local.api.create(pod("first", "node-a", &[&image])).await?;
    local.api.phase("Pod", "first", "Running").await?;
    let cached = local.api.until_cached(&image).await?;
    assert_eq!(cached["status"]["private"], true);

    local.upstream.stop();
    ecr.api.when(|_| Fault::status(503));
    cache.controller.stop().await?;
    cache.controller.start().await?;
    local.api.create(pod("second", "node-b", &[&image])).await?;
    local.api.phase("Pod", "second", "Running").await.map(drop)
}

#[tokio::test]
async fn the_keys_and_the_endpoint_of_a_bucket_are_not_those_of_the_login() -> Result<()> {
    let local = Local::start().await?;
    let ecr = Ecr::start(&local.sandbox, &local.upstream)?;
    let bucket = Bucket::start(&local.sandbox).await?;
    let mut cache = ImageCache::prepare(&local, local.sandbox.port()?, &[]).await?;
    ecr.admit(&mut cache.controller);
    for (name, value) in bucket.env() {
        let prefix = if name.starts_with("AWS_") {
            "KUIK_S3_"
        } else {
            ""
        };
        cache
            .controller
            .command
            .env(format!("{prefix}{name}"), value);
    }
    cache.launch(&local).await?;

    local.upstream.push("app:1", &Image::new("app")).await?;
    let image = format!("{HOST}/app:1");
    local.api.create(at_zero("app", &image)).await?;
    local.api.until_cached(&image).await?;
    assert!(bucket.content_bytes().await? > 0);
    assert_mentions(
        ecr.api.seen("")[0].header("authorization"),
        &["AKIDEXAMPLE"],
    );
    Ok(())
}

#[tokio::test]
async fn a_mirror_in_ecr_is_created_filled_and_probed_without_a_secret() -> Result<()> {
    let local = Local::start().await?;
    let api = &local.api;
    let ecr = Ecr::start(&local.sandbox, &local.mirror)?;
    let mut failover = local.prepare("image-failover").await?;
    failover
        .command
        .args([&local.insecure_flag(), "--probe-interval=1s"]);
    ecr.admit(&mut failover);
    failover.start().await?;
    let content = Image::multi_platform("app");
    let image = local.upstream.push("app:1", &content).await?;
    api.create(at_zero("app", &image)).await?;
    let spec = filling(&local.upstream.host, &format!("{HOST}/copies"));

    // Whoever can write a source in a namespace must not get to push as the controller.
    ecr.allow_creation();
    let own_kind = "AlternateImageSource";
    api.create(object(
        "saffire.fairwinds.com/v1alpha1",
        own_kind,
        "tenant",
        spec.clone(),
    ))
    .await?;
    let refused = api
        .until_condition(own_kind, "tenant", "Filled", "CopyFailed")
        .await?;
    assert_mentions(&refused["status"]["unfilled"], &["401"]);
    let is_write = |seen: &kuik_tests::front::Seen| seen.method == Method::POST;
    assert!(!ecr.front.seen("").iter().any(is_write));
    api.delete(own_kind, "tenant").await?;

    api.create(cluster_source(spec)).await?;
    api.until_condition(CLUSTER_SOURCE, "all", "Filled", "Copied")
        .await?;
    api.until_condition(CLUSTER_SOURCE, "all", "Covered", "AlternatesWork")
        .await?;
    let copy = format!("{}/copies/app:1", local.mirror.host);
    let digest = local.sandbox.run("crane", &["digest", &copy]).await?;
    assert_eq!(digest.trim(), content.digest.as_str());
    Ok(())
}

#[tokio::test]
async fn an_original_in_ecr_is_read_and_a_repository_that_may_not_be_created_is_named() -> Result<()>
{
    let local = Local::start().await?;
    let api = &local.api;
    let ecr = Ecr::start(&local.sandbox, &local.upstream)?;
    let mut failover = local.prepare("image-failover").await?;
    ecr.admit(&mut failover);
    failover.start().await?;
    local
        .upstream
        .push("team/app:1", &Image::new("app"))
        .await?;
    api.create(at_zero("app", &format!("{HOST}/team/app:1")))
        .await?;
    let spec = filling(&format!("{HOST}/team"), &format!("{HOST}/copies"));
    api.create(cluster_source(spec)).await?;

    let failed = api
        .until_condition(CLUSTER_SOURCE, "all", "Filled", "CopyFailed")
        .await?;
    let told = [
        "copies/app does not exist",
        "AccessDeniedException",
        "ecr:CreateRepository",
    ];
    assert_mentions(&failed["status"]["unfilled"], &told);
    local.upstream.create_repository("copies/app")?;
    api.until_condition(CLUSTER_SOURCE, "all", "Filled", "Copied")
        .await
        .map(drop)
}

#[tokio::test]
async fn the_eraser_removes_an_image_that_its_login_finds_in_ecr() -> Result<()> {
    let local = Local::start().await?;
    let ecr = Ecr::start(&local.sandbox, &local.upstream)?;
    let mut eraser = kuik_tests::eraser::prepare(&local).await?;
    ecr.admit(&mut eraser);
    eraser.start().await?;
    local.upstream.push("app:1", &Image::new("app")).await?;
    let [there, gone] = ["app:1", "app:0"].map(|name| format!("{HOST}/{name}"));
    let node = local.nodes.get("node-a")?;
    for (name, image) in [("there", &there), ("gone", &gone)] {
        local.api.create(at_zero(name, image)).await?;
        node.runtime.state().add(&[image]);
    }
    let spec = json!({"images": ["*"], "keepLastCopy": true});
    local
        .api
        .create(object("eraser.sh/v1", "ImageList", "all", spec))
        .await?;
    local.api.reason("ImageList", "all", "Completed").await?;
    assert_eq!(node.runtime.state().tags(), [gone]);
    Ok(())
}

#[tokio::test]
async fn a_pre_flight_passes_with_a_login_and_says_when_that_has_failed() -> Result<()> {
    const SET: &str = "RemoteRootSyncSet";
    let local = Local::start().await?;
    let api = &local.api;
    let ecr = Ecr::start(&local.sandbox, &local.mirror)?;
    let mut sync = local.prepare("remote-sync").await?;
    sync.command.arg(local.insecure_flag());
    ecr.admit(&mut sync);
    sync.start().await?;
    local.mirror.push("app:1", &Image::new("app")).await?;
    let kubeconfig = local.plane.kubeconfig(&local.plane.token, "default");
    api.create(secret("target", json!({"value": kubeconfig.to_string()})))
        .await?;
    let create_set = async |name: &str| {
        let deployment = at_zero(name, &format!("{HOST}/app:1")).to_string();
        let package = Image::with_layers(vec![layer(&[("app.yaml", deployment.as_bytes())])]);
        let package = local.upstream.push(&format!("{name}:v1"), &package).await?;
        let spec = json!({
            "clusterRefs": [{"kind": "Secret", "name": "target"}],
            "template": {"oci": {"repository": package}},
            "preflight": true,
        });
        api.create(object("config.porch.kpt.dev/v1alpha1", SET, name, spec))
            .await
    };
    create_set("first").await?;
    eventually("the package", async || api.get("Deployment", "first").await).await?;

    ecr.api.when(|_| Fault::status(503));
    sync.restart().await?;
    create_set("second").await?;
    let is_halted = |set: &Value| condition(set, "Ready")["reason"] == "MissingImage";
    let halted = api.until(SET, "second", is_halted).await?;
    assert_mentions(
        condition(&halted, "Ready"),
        &["cannot be checked", "cannot log in", "503"],
    );
    Ok(())
}
