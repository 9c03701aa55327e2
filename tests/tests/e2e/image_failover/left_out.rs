//! What a source does not copy, and what its copies cost.

use anyhow::Result;
use http::Method;
use kuik_tests::{
    api::{condition, items, text},
    eventually,
    front::{Auth, Fault},
    image::{Image, host_arch},
    objects::{pod, pull_secret, with, with_secret},
    registry::Registry,
};
use serde_json::{Value, json};

use super::{SOURCE, World};
use crate::assert_mentions;

#[tokio::test]
async fn a_private_image_is_copied_only_if_the_source_says_so() -> Result<()> {
    const CLUSTER_SOURCE: &str = "ClusterAlternateImageSource";
    let mut world = World::start(&[]).await?;
    let origin = world.add_origin().await?;
    origin.require(Auth::Hub(&["sesame"]));
    world
        .api
        .create(pull_secret("login", &origin.host, "sesame"))
        .await?;
    let content = Image::new("app");
    for (name, path) in [("public", "public:1"), ("private", "private/app:1")] {
        world.upstream.push(path, &content).await?;
        let user = pod(name, "elsewhere", &[&format!("{}/{path}", origin.host)]);
        world.api.create(with_secret(user, "login")).await?;
    }
    let mut source = world.filling(&origin.host, json!({}));
    source["apiVersion"] = "failover.kuik.dev/v1alpha1".into();
    world
        .api
        .create(with(source, "/kind", CLUSTER_SOURCE))
        .await?;

    let filled = world
        .api
        .until_condition(CLUSTER_SOURCE, "all", "Filled", "Copied")
        .await?;
    assert_eq!(
        world.in_mirror("public:1").await?.as_ref(),
        Some(&content.digest)
    );
    assert_eq!(world.in_mirror("private/app:1").await?, None);
    assert_mentions(
        &filled["status"]["leftOut"],
        &["private/app:1", "includePrivate"],
    );

    let include = json!({"spec": {"fill": {"includePrivate": true}}});
    world.api.patch(CLUSTER_SOURCE, "all", include).await?;
    world
        .until_in_mirror("private/app:1", Some(&content.digest))
        .await?;
    let lists_nothing = |source: &Value| source["status"]["leftOut"].is_null();
    world
        .api
        .until(CLUSTER_SOURCE, "all", lists_nothing)
        .await
        .map(drop)
}

#[tokio::test]
async fn a_manifest_that_upstream_lacks_is_left_out_and_a_retry_fetches_none_again() -> Result<()> {
    let mut world = World::start(&[]).await?;
    let origin = world.add_origin().await?;
    let attestation = Image::for_platform("attestation", "unknown/unknown");
    let missing = attestation.digest.clone();
    let platforms =
        ["amd64", "arm64", "s390x"].map(|arch| Image::for_platform(arch, &format!("linux/{arch}")));
    let content = Image::index(platforms.into_iter().chain([attestation]).collect());
    world.upstream.push("app:1", &content).await?;
    origin.when_asked_for(missing.as_str(), || Fault::status(404));
    world
        .second
        .when(|seen| Fault::status(403).filter(|_| seen.method == Method::POST));
    world
        .api
        .create(pod(
            "web",
            "elsewhere",
            &[&format!("{}/app:1", origin.host)],
        ))
        .await?;
    let source = world.filling(&origin.host, json!({"interval": "1s"}));
    world.api.create(source).await?;

    world.filled("CopyFailed").await?;
    let lookups = || world.second.seen("/blobs/uploads/").len();
    let after_the_first = lookups();
    eventually("more tries", async || Ok(lookups() >= after_the_first * 4)).await?;
    world.second.when(|_| None);
    let filled = world.filled("Copied").await?;
    let gets = || {
        origin
            .seen("/manifests/")
            .iter()
            .filter(|seen| seen.method == Method::GET)
            .count()
    };
    assert_eq!(gets(), 5, "each manifest is asked for once");
    assert_mentions(&filled["status"]["leftOut"], &["app:1", missing.as_str()]);
    world.pull_whole("app:1").await?;
    world
        .api
        .until_condition(SOURCE, "all", "Covered", "AlternatesWork")
        .await?;

    origin.when(|_| None);
    world.until_in_mirror("app:1", Some(&content.digest)).await
}

#[tokio::test]
async fn the_bytes_of_status_that_a_fill_writes_do_not_grow_with_the_square_of_its_copies()
-> Result<()> {
    const IMAGES: usize = 200;
    let world = World::start(&[]).await?;
    let tags: Vec<_> = (0..IMAGES).map(|number| number.to_string()).collect();
    let tags: Vec<_> = tags.iter().map(String::as_str).collect();
    let content = Image::new("app");
    world.upstream.push("app:0", &content).await?;
    world.upstream.tag("app", &content, &tags).await?;
    let images: Vec<_> = tags
        .iter()
        .map(|tag| format!("{}/app:{tag}", world.upstream.host))
        .collect();
    let images: Vec<_> = images.iter().map(String::as_str).collect();
    world.api.create(pod("all", "elsewhere", &images)).await?;

    let mut changes = world.api.watch_named(SOURCE, "all").await?;
    world
        .api
        .create(world.filling(&world.upstream.host, json!({})))
        .await?;
    let mut sizes = Vec::new();
    let is_filled = |source: &Value| {
        sizes.push(source["status"].to_string().len());
        assert!(items(&source["status"]["unfilled"]).is_empty(), "{source}");
        text(&condition(source, "Filled")["message"]).starts_with(&format!("each of {IMAGES}"))
    };
    changes.until(is_filled).await?;

    // One write for each copy would come to a hundred times the last.
    let last = sizes[sizes.len() - 1];
    assert!(sizes.iter().sum::<usize>() <= 40 * last, "{sizes:?}");
    Ok(())
}

/// An index with an image for each of these platforms.
fn index_of(platforms: &[&str]) -> Image {
    let image = |platform: &&str| Image::for_platform(platform, platform);
    Image::index(platforms.iter().map(image).collect())
}

#[tokio::test]
async fn a_manifest_whose_layers_have_urls_is_left_out_where_the_mirror_refuses_it() -> Result<()> {
    let mut world = World::start(&[]).await?;
    let allows_urls = json!({"validation": {"manifests": {"urls": {"allow": ["^https://"]}}}});
    let origin = Registry::with_settings(&world.sandbox, allows_urls).await?;
    world.accept_registry(&origin.host).await?;
    let windows = Image::for_platform("windows", "windows/amd64").edited(|manifest| {
        let layer = &mut manifest["layers"][0];
        layer["mediaType"] = json!("application/vnd.oci.image.layer.nondistributable.v1.tar+gzip");
        layer["urls"] = json!(["https://layers.example/base"]);
    });
    let refused = windows.digest.clone();
    let mut children = index_of(&["linux/amd64", "linux/arm64"]).children;
    children.push(windows);
    let image = origin.push("app:1", &Image::index(children)).await?;
    world.api.create(pod("web", "elsewhere", &[&image])).await?;
    world
        .api
        .create(world.filling(&origin.host, json!({})))
        .await?;

    let filled = world.filled("Copied").await?;
    let told = [refused.as_str(), "validation.manifests.urls.allow"];
    assert_mentions(&filled["status"]["leftOut"], &told);
    world.pull_whole("app:1").await?;
    let api = &world.api;
    api.until_condition(SOURCE, "all", "Covered", "AlternatesWork")
        .await
        .map(drop)
}

#[tokio::test]
async fn only_the_chosen_platforms_are_copied_unless_a_digest_is_pinned() -> Result<()> {
    let world = World::start(&[]).await?;
    let native = format!("linux/{}", host_arch());
    let content = index_of(&[&native, "linux/s390x", "linux/ppc64le"]);
    let by_tag = world.upstream.push("app:1", &content).await?;
    world.upstream.push("pinned:1", &content).await?;
    let pinned = format!("pinned@{}", content.digest);
    let by_digest = format!("{}/{pinned}", world.upstream.host);
    let new_pod = |name, node| pod(name, node, &[&by_tag, &by_digest]);
    world.api.create(new_pod("first", "node-a")).await?;
    world.api.phase("Pod", "first", "Running").await?;

    let source = world.filling(&world.upstream.host, json!({"platforms": [native]}));
    world.api.create(source).await?;
    let filled = world.filled("Copied").await?;
    assert!(filled["status"]["leftOut"].is_null());
    for (child, is_copied) in content.children.iter().zip([true, false, false]) {
        let found = world.in_mirror(&format!("app@{}", child.digest)).await?;
        assert_eq!(found.is_some(), is_copied);
    }
    world.pull_whole(&pinned).await?;

    // A wider choice takes effect although the original has not changed.
    let everything = json!({"spec": {"fill": {"platforms": null}}});
    world.api.patch(SOURCE, "all", everything).await?;
    world
        .until_in_mirror("app:1", Some(&content.digest))
        .await?;
    let none_of_its = json!({"spec": {"fill": {"platforms": ["linux/riscv64"]}}});
    world.api.patch(SOURCE, "all", none_of_its).await?;
    let failed = world.filled("CopyFailed").await?;
    assert_mentions(&failed["status"]["unfilled"], &["spec.fill.platforms"]);
    assert_eq!(
        world.in_mirror("app:1").await?,
        Some(content.digest.clone())
    );

    let narrow = json!({"spec": {"fill": {"platforms": [native]}}});
    world.api.patch(SOURCE, "all", narrow).await?;
    world.filled("Copied").await?;
    assert_ne!(
        world.in_mirror("app:1").await?,
        Some(content.digest.clone())
    );
    world.upstream.stop();
    world.api.create(new_pod("second", "node-b")).await?;
    let copy = format!("{}/app:1", world.second.host);
    world.running("second", 1, &copy).await.map(drop)
}

#[tokio::test]
async fn copying_waits_while_the_quota_of_the_original_is_low() -> Result<()> {
    let mut world = World::start(&[]).await?;
    let origin = world.add_origin().await?;
    origin.when(|_| Fault::quota(100, 20));
    let content = Image::multi_platform("app");
    world.upstream.push("app:1", &content).await?;
    let image = format!("{}/app:1", origin.host);
    world.api.create(pod("web", "elsewhere", &[&image])).await?;
    let source = world.filling(&origin.host, json!({"interval": "1s"}));
    world.api.create(source).await?;

    let waiting = world.filled("CopyFailed").await?;
    assert_mentions(&waiting["status"]["unfilled"], &["20 of 100"]);
    let requests = origin.seen("/manifests/");
    assert!(requests.iter().all(|seen| seen.method == Method::HEAD));

    origin.when(|_| Fault::quota(100, 90));
    world.until_in_mirror("app:1", Some(&content.digest)).await
}
