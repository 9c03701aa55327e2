//! The controllers cover for each other. In each scenario one of two is installed while the other
//! already runs.

use anyhow::Result;
use futures::AsyncBufReadExt;
use kuik_core::ImageRef;
use kuik_tests::{
    CONTROLLERS, Local,
    api::{condition, items, text},
    cache::{ImageCache, REWRITE_ALWAYS, object_name},
    consistently,
    control_plane::ControlPlane,
    eventually,
    front::{Auth, Fault, Front},
    image::{Image, layer},
    objects::{object, pod, pod_spec, pull_secret, secret, source, with, workload},
    sandbox::Signal,
    story, together,
};
use serde_json::{Value, json};

use crate::assert_mentions;

fn at_zero(name: &str, image: &str) -> Value {
    with(
        workload("Deployment", name, pod_spec(&[image])),
        "/spec/replicas",
        0,
    )
}

#[tokio::test]
async fn a_policy_announces_a_tag_once_it_is_cached_and_the_rollout_needs_no_upstream() -> Result<()>
{
    let local = Local::start().await?;
    let api = &local.api;
    let front = Front::new(&local.sandbox, &local.upstream)?;
    let _policy = local.install(&["tag-policy"], 0).await?;
    let app = format!("{}/app", front.host);
    let flux = |kind, spec| object("image.toolkit.fluxcd.io/v1", kind, "app", spec);
    local.upstream.push("app:1.0.0", &Image::new("old")).await?;
    front.require(Auth::token("sesame"));
    api.create(pull_secret("login", &front.host, "sesame"))
        .await?;
    api.create(flux(
        "ImageRepository",
        json!({"image": app, "interval": "1h", "secretRef": {"name": "login"}}),
    ))
    .await?;
    let choice = json!({"semver": {"range": "1.x"}});
    let spec = json!({
        "imageRepositoryRef": {"name": "app"},
        "policy": choice,
        "cache": "BeforeAnnouncing",
        "digestReflectionPolicy": "IfNotPresent",
    });
    api.create(flux("ImagePolicy", spec)).await?;
    assert_mentions(
        api.reason("ImagePolicy", "app", "Succeeded").await?,
        &["1.0.0", "not installed"],
    );

    let _cache = ImageCache::start(
        &local,
        &[&format!("--insecure-registries={}", front.host)],
        &[],
    )
    .await?;
    api.until("ImagePolicy", "app", |policy| {
        text(&condition(policy, "Ready")["message"]).ends_with("it is cached")
    })
    .await?;
    let released = front.hold("/blobs/");
    let new = Image::new("new");
    local.upstream.push("app:1.1.0", &new).await?;
    api.patch(
        "ImageRepository",
        "app",
        json!({"metadata": {"annotations": {"reconcile.fluxcd.io/requestedAt": "now"}}}),
    )
    .await?;
    api.reason("ImagePolicy", "app", "WaitingForCache").await?;
    let announced = async || {
        anyhow::Ok(api.get("ImagePolicy", "app").await?["status"]["latestRef"]["tag"].take())
    };
    consistently(2, "the old tag stays", async || {
        Ok(announced().await? == "1.0.0")
    })
    .await?;
    released.cancel();
    eventually("the new tag", async || Ok(announced().await? == "1.1.0")).await?;

    front.when(|_| Fault::status(503));
    let names = [
        format!("{app}:1.1.0"),
        format!("{app}:1.1.0@{}", new.digest),
    ];
    let rollout = with(
        pod("rollout", "node-a", &[&names[0], &names[1]]),
        "/spec/imagePullSecrets",
        json!([{"name": "login"}]),
    );
    api.create(rollout).await?;
    api.phase("Pod", "rollout", "Running").await?;

    let old = api
        .until_image(&format!("{app}:1.0.0"), |object| {
            object["spec"]["expiresAt"].is_string()
        })
        .await?;
    assert!(
        old["spec"]["requests"]
            .as_object()
            .is_none_or(|requests| requests.is_empty())
    );
    api.delete("ImagePolicy", "app").await?;
    api.until_image(&names[0], |object| {
        object["spec"]["requests"]["ImagePolicy default/app"].is_null()
    })
    .await
    .map(drop)
}

#[tokio::test]
async fn failover_moves_a_rewritten_pod_to_the_known_content_and_the_webhook_keeps_the_move()
-> Result<()> {
    let local = Local::start().await?;
    let api = &local.api;
    let front = Front::new(&local.sandbox, &local.upstream)?;
    let mut failover = local.prepare("image-failover").await?;
    let insecure = format!("--insecure-registries={}", front.host);
    failover
        .command
        .args([&local.insecure_flag(), &insecure, "--probe-interval=1s"]);
    failover.start().await?;
    let mut cache = ImageCache::start(&local, &[&insecure], &[REWRITE_ALWAYS]).await?;

    // The cache learns the digest, and never gets the layers.
    let content = Image::new("right");
    let image = format!("{}/app:1", front.host);
    local.upstream.push("app:1", &content).await?;
    front.when_asked_for("/blobs/", || Fault::status(503));
    api.create(at_zero("app", &image)).await?;
    api.until_image(&image, |object| {
        object["status"]["upstreamDigest"] == content.digest.hex()
    })
    .await?;
    front.when(|_| Fault::status(503));
    let alternate = local.mirror.push("app:1", &Image::new("impostor")).await?;
    api.create(source("AlternateImageSource", "app", [&image, &alternate]))
        .await?;
    api.create(pod("web", "node-a", &[&image])).await?;
    assert_mentions(
        api.event("web", "NoAlternate").await?,
        &[&format!("{image} cannot be moved"), "other content"],
    );

    // A node that cannot reach the original under any name, so that the cache's own fill does not
    // end it first.
    local.nodes.get("node-a")?.block(&cache.proxied(&image));
    local.mirror.push("app:1", &content).await?;
    let moved = api.phase("Pod", "web", "Running").await?;
    assert_eq!(
        moved["spec"]["containers"][0]["image"],
        cache.proxied(&alternate)
    );
    assert_eq!(
        moved["metadata"]["annotations"]["original-image-c0"],
        alternate
    );
    let stays = async || {
        Ok(api.get("Pod", "web").await?["metadata"]["generation"]
            == moved["metadata"]["generation"])
    };
    consistently(3, "neither undoes the other", stays).await?;
    let listed = api
        .until("AlternateImageSource", "app", |source| {
            items(&source["status"]["switches"]).len() == 1
        })
        .await?;
    assert_eq!(
        [
            &listed["status"]["switches"][0]["oldImage"],
            &listed["status"]["switches"][0]["newImage"]
        ],
        [&image, &alternate]
    );
    let story = api.kuik(&["why", "web"]).await?.success()?;
    assert_mentions(
        story,
        &[
            &format!("from {image} to {alternate}"),
            &cache.proxied(&alternate),
            "ImageSwitched",
        ],
    );

    // A dead proxy is the cache's to mend, and no reason to leave a healthy registry.
    let healthy = local.upstream.push("healthy:1", &content).await?;
    api.create(source(
        "AlternateImageSource",
        "healthy",
        [&healthy, &local.mirror.push("healthy:1", &content).await?],
    ))
    .await?;
    cache.proxies[1].stop().await?;
    api.create(pod("restored", "node-b", &[&cache.proxied(&healthy)]))
        .await?;
    assert_eq!(
        api.phase("Pod", "restored", "Running").await?["spec"]["containers"][0]["image"],
        healthy
    );
    Ok(())
}

#[tokio::test]
async fn the_cache_fills_from_the_cluster_s_equivalents_and_no_namespace_changes_what_another_pulls()
-> Result<()> {
    let local = Local::start().await?;
    let api = &local.api;
    let _cache = ImageCache::start(&local, &[], &[]).await?;
    let right = Image::new("right");
    let planted = Image::new("planted");
    let image = local.upstream.push("app:1", &right).await?;
    let pinned = format!("{}/app@{}", local.upstream.host, planted.digest);
    let theirs = local.mirror.push("tenant/app:1", &planted).await?;
    let trusted = local.mirror.push("trusted/app:1", &right).await?;
    local.upstream.stop();
    api.create(pod("victim", "node-a", &[&image])).await?;
    api.phase("CachedImage", &object_name(&image), "ErrImagePull")
        .await?;

    let _failover = local.install(&["image-failover"], 0).await?;
    api.namespace("tenant").await?;
    let in_tenant = |object| with(object, "/metadata/namespace", "tenant");
    api.create(in_tenant(source(
        "AlternateImageSource",
        "mine",
        [&image, &theirs],
    )))
    .await?;
    api.create(in_tenant(at_zero("pinned", &pinned))).await?;
    api.create(in_tenant(pod("own", "node-b", &[&image])))
        .await?;
    let pulled = async |name| {
        let running = api.phase("Pod", name, "Running").await?;
        anyhow::Ok(text(&running["status"]["containerStatuses"][0]["imageID"]).to_owned())
    };
    assert_mentions(pulled("tenant/own").await?, &[planted.digest.as_str()]);
    // A digest is the same from anywhere, which also shows that the cache has read the tenant's
    // list.
    api.until_cached(&pinned).await?;
    api.kuik(&["cache", "refresh", "--wait", &image]).await?;
    assert_eq!(
        api.cached_image(&image).await?["status"]["phase"],
        "ErrImagePull"
    );
    assert_eq!(
        api.get("Pod", "victim").await?["status"]["phase"],
        "Pending"
    );

    api.create(source(
        "ClusterAlternateImageSource",
        "trusted",
        [&image, &trusted],
    ))
    .await?;
    let filled = api.until_cached(&image).await?;
    assert_eq!(
        (
            text(&filled["status"]["filledFrom"]),
            text(&filled["status"]["digest"])
        ),
        (ImageRef::split(&trusted).0, right.digest.hex())
    );
    assert_mentions(pulled("victim").await?, &[right.digest.as_str()]);
    local.upstream.resume().await?;
    api.kuik(&["cache", "refresh", "--wait", &image])
        .await?
        .success()?;
    assert!(api.cached_image(&image).await?["status"]["filledFrom"].is_null());
    Ok(())
}

#[tokio::test]
async fn the_eraser_keeps_only_the_last_copy_of_what_a_workload_names() -> Result<()> {
    let local = Local::start().await?;
    let api = &local.api;
    let node = local.nodes.get("node-a")?;
    let _eraser = local.install(&["node-eraser"], 0).await?;
    let content = Image::new("app");
    let host = &local.upstream.host;
    let cached = local.upstream.push("cached:1", &content).await?;
    let upstream = local.mirror.push("upstream:1", &content).await?;
    let last = format!("{host}/last:1");
    let unnamed = format!("{host}/unnamed:1");
    for (name, image) in [
        ("cached", &cached),
        ("upstream", &upstream),
        ("last", &last),
    ] {
        api.create(at_zero(name, image)).await?;
    }
    let left_by = async |name: &str, spec: Value, on_node: &[&str]| {
        for image in on_node {
            node.runtime.state().add(&[image]);
        }
        api.create(object(
            "eraser.sh/v1",
            "ImageList",
            name,
            with(spec, "/images", json!(["*"])),
        ))
        .await?;
        api.reason("ImageList", name, "Completed").await?;
        let left = node.runtime.state().tags();
        node.runtime.state().images.clear();
        anyhow::Ok(left)
    };
    let guarded = json!({"keepLastCopy": true});
    let all = [&*cached, &upstream, &last, &unnamed];
    assert_eq!(left_by("alone", guarded.clone(), &all).await?, [&*last]);
    local.upstream.stop();
    assert_eq!(
        left_by("outage", guarded.clone(), &all).await?,
        [&*cached, &last]
    );
    assert!(left_by("unguarded", json!({}), &all).await?.is_empty());

    local.upstream.resume().await?;
    let cache = ImageCache::start(&local, &[], &[]).await?;
    api.until_cached(&cached).await?;
    local.upstream.stop();
    let rewritten = cache.proxied(&last);
    assert_eq!(
        left_by(
            "cached",
            guarded,
            &[&cached, &cache.proxied(&cached), &rewritten]
        )
        .await?,
        [&*rewritten]
    );
    assert_eq!(
        api.get("ImageList", "cached").await?["status"]["report"]["imagesKept"]["LastCopy"],
        1
    );
    Ok(())
}

#[tokio::test]
async fn a_pre_flight_halts_on_a_missing_image_and_waits_for_a_target_s_cache() -> Result<()> {
    const SET: &str = "RemoteRootSyncSet";
    let local = Local::start().await?;
    let api = &local.api;
    let front = Front::new(&local.sandbox, &local.upstream)?;
    let plain = ControlPlane::api_only(&local.sandbox).await?;
    let insecure = format!("--insecure-registries={}", front.host);
    for (name, plane) in [("plain", &plain), ("cached", &local.plane)] {
        api.create(secret(
            name,
            json!({"value": plane.kubeconfig(&plane.token, "default").to_string()}),
        ))
        .await?;
    }
    let mut sync = local.prepare("remote-sync").await?;
    sync.command.args([&local.insecure_flag(), &insecure]);
    sync.start().await?;
    let image = format!("{}/app:1", front.host);
    let pod = json!({
        "apiVersion": "v1",
        "kind": "PodTemplate",
        "metadata": {"name": "app"},
        "template": {"spec": pod_spec(&[&image])},
    });
    let package = local
        .upstream
        .push(
            "package:v1",
            &Image::with_layers(vec![layer(&[("app.yaml", pod.to_string().as_bytes())])]),
        )
        .await?;
    let targets = json!([
        {"kind": "Secret", "name": "plain"},
        {"kind": "Secret", "name": "cached", "wave": 1},
    ]);
    let spec = json!({
        "clusterRefs": targets,
        "template": {"oci": {"repository": package}},
        "preflight": true,
        "interval": "1s",
    });
    api.create(object("config.porch.kpt.dev/v1alpha1", SET, "app", spec))
        .await?;
    assert_mentions(
        api.reason(SET, "app", "MissingImage").await?,
        &[&image, "404"],
    );
    let applied = async || {
        anyhow::Ok([
            plain.api.list("PodTemplate").await?.len(),
            api.list("PodTemplate").await?.len(),
        ])
    };
    assert_eq!(applied().await?, [0, 0]);

    let _cache = ImageCache::start(&local, &[&insecure], &[]).await?;
    let released = front.hold("/blobs/");
    local.upstream.push("app:1", &Image::new("app")).await?;
    api.until(SET, "app", |set| {
        text(&condition(set, "Ready")["message"]).contains(&format!("caching {image}"))
    })
    .await?;
    consistently(2, "the second wave waits", async || {
        Ok(applied().await? == [1, 0])
    })
    .await?;
    released.cancel();
    api.reason(SET, "app", "Ready").await?;
    assert_eq!(api.cached_image(&image).await?["status"]["phase"], "Ready");

    front.when(|_| Fault::status(503));
    sync.start().await?;
    api.delete("PodTemplate", "app").await?;
    eventually(
        "drift to be corrected while the images' registry is down",
        async || Ok(applied().await? == [1, 1]),
    )
    .await
    .map(drop)
}

#[tokio::test]
async fn the_demo_s_second_act_holds() -> Result<()> {
    let local = Local::start().await?;
    let _all = local.install(&CONTROLLERS, local.sandbox.port()?).await?;
    story::survive_an_outage(&local, &story::Plain).await?;
    together::cover_for_each_other(&local, &story::Plain).await
}

#[tokio::test]
async fn all_five_converge_after_an_api_server_restart_that_expires_their_watches() -> Result<()> {
    let mut local = Local::start().await?;
    let mut installed = local.install(&CONTROLLERS, local.sandbox.port()?).await?;
    let api = local.api.clone();
    let left = local.upstream.push("left:1", &Image::new("left")).await?;
    api.create(pod("leaving", "elsewhere", &[&left])).await?;
    api.until_cached(&left).await?;
    local.plane.stop();
    local.plane.resume().await?;
    api.create(source(
        "AlternateImageSource",
        "before",
        [&left, "localhost/other"],
    ))
    .await?;
    api.reason("AlternateImageSource", "before", "Watching")
        .await?;

    // What happens while they are frozen is in no watch that they can resume: a new API server
    // starts a new history.
    for controller in installed.processes() {
        controller.process()?.signal(Signal::STOP)?;
    }
    let version = api.get("Pod", "").await?["metadata"]["resourceVersion"].take();
    local.plane.stop();
    local.plane.resume().await?;
    api.delete("Pod", "leaving").await?;
    let flux = json!({"image": ImageRef::split(&left).0, "interval": "1h"});
    api.create(object(
        "image.toolkit.fluxcd.io/v1",
        "ImageRepository",
        "missed",
        flux,
    ))
    .await?;
    api.create(source(
        "AlternateImageSource",
        "missed",
        [&left, "localhost/other"],
    ))
    .await?;
    api.create(object(
        "eraser.sh/v1",
        "ImageList",
        "missed",
        json!({"images": ["absent:1"]}),
    ))
    .await?;
    api.create(object(
        "config.porch.kpt.dev/v1alpha1",
        "RemoteRootSyncSet",
        "missed",
        json!({}),
    ))
    .await?;
    local.plane.stop();
    local.plane.resume().await?;
    let resumed = http::Request::get(format!(
        "/api/v1/pods?watch=true&resourceVersion={}",
        text(&version)
    ))
    .body(Vec::new())?;
    let mut first = String::new();
    Box::pin(api.client.request_stream(resumed).await?)
        .read_line(&mut first)
        .await?;
    assert_mentions(first, &["\"code\":410"]);
    for controller in installed.processes() {
        controller.process()?.signal(Signal::CONT)?;
    }

    api.until_image(&left, |object| object["status"]["usedBy"]["count"] == 0)
        .await?;
    api.reason("ImageRepository", "missed", "Succeeded").await?;
    api.reason("AlternateImageSource", "missed", "Watching")
        .await?;
    api.reason("RemoteRootSyncSet", "missed", "InvalidSpec")
        .await?;
    api.reason("ImageList", "missed", "Completed").await?;
    eventually("the webhook", async || {
        ImageCache::check_webhook(&api).await
    })
    .await?;
    story::all(&local, &story::Plain).await
}
