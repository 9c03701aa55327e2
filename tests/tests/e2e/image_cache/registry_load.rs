//! What the cache and the proxy ask of a registry and of the API server, and how they answer
//! clients.

use anyhow::Result;
use http::Method;
use kuik_core::Digest;
use kuik_tests::{
    api::condition,
    cache::object_name,
    eventually,
    front::{Auth, Fault},
    image::{Image, noise},
    objects::{pod, pulled_always, with, with_secret},
    sandbox,
};
use serde_json::{Value, json};

use super::World;
use crate::assert_mentions;

#[tokio::test]
async fn a_fill_costs_the_gets_that_a_runtime_makes_and_a_refresh_costs_none() -> Result<()> {
    let world = World::start(&[]).await?;
    world.front.require(Auth::Hub(&["sesame"]));
    world.set_password("stale", "hunter2").await?;
    let content = Image::multi_platform("app");
    let image = world.publish("app:1", &content).await?;
    let signature = format!("app:sha256-{}.sig", content.digest.hex());
    world.publish(&signature, &Image::new("signature")).await?;

    world
        .api
        .create(with_secret(pod("web", "elsewhere", &[&image]), "stale"))
        .await?;
    let name = object_name(&image);
    world.api.phase("CachedImage", &name, "Ready").await?;
    assert_eq!(
        world.front.metered_requests(),
        3,
        "the index, one platform and the signature"
    );
    let tokens = world.front.seen("/token");
    assert_eq!(
        tokens.iter().filter(|seen| seen.is_logged_in()).count(),
        1,
        "failed logins"
    );

    assert_eq!(world.force_update(&name).await?["status"]["upToDate"], true);
    assert_eq!(world.front.metered_requests(), 3);
    let counted = world.cache.controller.metric(
        "kuik_registry_requests_total",
        r#"kind="manifest_get",result="found""#,
    );
    assert_eq!(counted.await?, 3.0);
    Ok(())
}

#[tokio::test]
async fn an_image_that_cannot_be_cached_costs_no_further_get_until_its_tag_moves() -> Result<()> {
    let large = || Image::with_layers(vec![noise("large", 300_000)]);
    let foreign = Image::index(vec![Image::for_platform("foreign", "linux/s390x")]);
    for (flag, content, reason) in [
        ("--namespace-limit=100k", large(), "NamespaceLimit"),
        ("--store-limit=100k", large(), "StoreFull"),
        ("--store-limit=1Gi", foreign, "NoPlatform"),
    ] {
        let world = World::start(&[flag]).await?;
        world.front.require(Auth::Hub(&[]));
        let image = world.publish("app:1", &content).await?;
        let api = &world.api;
        api.create(pod("web", "elsewhere", &[&image])).await?;
        eventually("two failed fills", async || {
            let fills = "kube_image_keeper_controller_image_caching_request";
            let failed = world.cache.controller.metric(fills, "false").await?;
            Ok(failed >= 2.0)
        })
        .await?;
        api.reason("CachedImage", &object_name(&image), reason)
            .await?;
        assert_eq!(world.front.metered_requests(), 1, "{reason}");

        world.publish("app:1", &Image::new("small")).await?;
        api.until_cached(&image).await?;
    }
    Ok(())
}

#[tokio::test]
async fn a_scheduled_refresh_leaves_the_last_of_a_quota_alone_and_a_forced_one_does_not()
-> Result<()> {
    let world = World::start(&["--update-interval=1s"]).await?;
    world.front.when(|_| Fault::quota(100, 5));
    let [old, new] = ["old", "new"].map(Image::new);
    let image = world.publish("app:1", &old).await?;
    world.use_image("web", &image, "Ready").await?;

    world.publish("app:1", &new).await?;
    let name = object_name(&image);
    let is_put_off = |object: &Value| condition(object, "UpToDate")["reason"] == "QuotaLow";
    let put_off = world.api.until("CachedImage", &name, is_put_off).await?;
    assert_eq!(put_off["status"]["digest"], old.digest.hex());
    assert_eq!(
        world
            .cache
            .controller
            .metric("kuik_registry_quota_remaining", "")
            .await?,
        5.0
    );

    assert_eq!(
        world.force_update(&name).await?["status"]["digest"],
        new.digest.hex()
    );
    Ok(())
}

#[tokio::test]
async fn a_long_pause_is_capped_is_shown_and_ends_with_a_new_login() -> Result<()> {
    let world = World::start(&[]).await?;
    world.front.require(Auth::Hub(&["sesame"]));
    world.front.when(|seen| {
        if seen.is_logged_in() {
            None
        } else {
            Fault::rate_limit(21_600)
        }
    });
    let image = world.publish("app:1", &Image::new("app")).await?;
    world
        .api
        .create(with_secret(pod("web", "elsewhere", &[&image]), "later"))
        .await?;

    let name = object_name(&image);
    let message = world
        .api
        .reason("CachedImage", &name, "RateLimited")
        .await?;
    assert_mentions(message, &["429", "the next attempt is at 20"]);
    let pause = world
        .cache
        .controller
        .metric("kuik_registry_paused_seconds", "")
        .await?;
    assert!((500.0..=600.0).contains(&pause), "{pause}");

    world.set_password("later", "sesame").await?;
    world
        .api
        .phase("CachedImage", &name, "Ready")
        .await
        .map(drop)
}

#[tokio::test]
async fn pulls_of_a_tag_that_many_namespaces_use_read_nothing_from_the_api_server() -> Result<()> {
    let world = World::start(&[]).await?;
    let image = world.publish("app:1", &Image::new("app")).await?;
    let create = async |number: usize| {
        let namespace = format!("team-{number}");
        world.api.namespace(&namespace).await?;
        let user = pulled_always(with_secret(pod("web", "elsewhere", &[&image]), "login"));
        world
            .api
            .create(with(user, "/metadata/namespace", namespace))
            .await
    };
    futures::future::try_join_all((0..20).map(create)).await?;
    let is_settled = |object: &Value| {
        object["status"]["usedBy"]["count"] == 20 && object["status"]["phase"] == "Ready"
    };
    world.api.until_image(&image, is_settled).await?;
    world.get(&image, "manifests/1").await?.error_for_status()?;

    let reads = async || {
        let page = world.api.kubectl(&["get", "--raw=/metrics"]).await?;
        let is_read = |line: &&str| {
            line.starts_with("apiserver_request_total{")
                && line.contains(r#"verb="GET""#)
                && (line.contains(r#"resource="secrets""#)
                    || line.contains(r#"resource="serviceaccounts""#))
        };
        anyhow::Ok(
            page.lines()
                .filter(is_read)
                .map(String::from)
                .collect::<Vec<_>>(),
        )
    };
    let reads_before = reads().await?;
    assert!(!reads_before.is_empty());
    let checks_before = world.front.seen("/manifests/1").len();

    // Upstream is slow, so that the pulls overlap.
    world
        .front
        .when(|_| Some(Fault::Delay(std::time::Duration::from_secs(1))));
    let pulls = (0..30).map(|_| world.status_on("node-a", &image, "manifests/1"));
    assert_eq!(futures::future::try_join_all(pulls).await?, [200; 30]);
    assert_eq!(reads().await?, reads_before);
    assert!((1..=4).contains(&(world.front.seen("/manifests/1").len() - checks_before)));
    Ok(())
}

#[tokio::test]
async fn a_cold_range_streams_and_an_unknown_subject_has_no_referrers() -> Result<()> {
    let world = World::start(&[]).await?;
    let layer = noise("layer", 1 << 20);
    let image = world
        .publish("app:1", &Image::with_layers(vec![layer.clone()]))
        .await?;
    let released = world.front.hold("/blobs/");
    world.use_image("web", &image, "Pulling").await?;

    let url = world
        .cache
        .url(&image, &format!("blobs/{}", Digest::of(&layer)));
    let mut replies = Vec::new();
    for start in [0, 1000] {
        let request = sandbox::http()
            .get(&url)
            .header("range", format!("bytes={start}-"));
        replies.push((start, request.send().await?));
    }
    assert!(
        !world.cache.stores(&layer),
        "the replies have waited for the whole"
    );
    released.cancel();
    for (start, reply) in replies {
        assert_eq!(reply.status(), 206);
        assert!(reply.bytes().await? == layer[start..]);
    }

    let outdated = sandbox::http()
        .get(&url)
        .header("range", "bytes=5-")
        .header("if-range", "\"other\"");
    assert_eq!(outdated.send().await?.status(), 200);

    let unknown = world
        .get(&image, &format!("referrers/{}", Digest::of("unknown")))
        .await?;
    assert_eq!(
        unknown.error_for_status()?.json::<Value>().await?["manifests"],
        json!([])
    );
    Ok(())
}

#[tokio::test]
async fn the_proxys_fallback_keeps_a_head_a_head_and_checks_what_it_passes_on() -> Result<()> {
    let mut world = World::start(&[]).await?;
    world.cache.controller.kill();
    let content = Image::new("app");
    let image = world.publish("app:1", &content).await?;
    world.api.create(pod("web", "node-a", &[&image])).await?;
    world.api.phase("Pod", "web", "Running").await?;

    let asked_before = world.front.seen("/manifests/").len();
    let url = world.cache.url(&image, "manifests/1");
    let head = sandbox::http().head(url).send().await?.error_for_status()?;
    assert_eq!(
        head.headers()["docker-content-digest"],
        content.digest.as_str()
    );
    let asked = world.front.seen("/manifests/").split_off(asked_before);
    assert_eq!(
        Vec::from_iter(asked.iter().map(|seen| &seen.method)),
        [Method::HEAD]
    );

    world.front.when_asked_for("/blobs/", || Fault::status(200));
    let blob = format!("blobs/{}", Digest::of(&content.layers[0]));
    assert_eq!(world.get(&image, &blob).await?.status(), 502);

    let proxy = &mut world.cache.proxies[0];
    assert!(
        proxy
            .metric("kuik_image_cache_pull_duration_seconds_count", "blob")
            .await?
            >= 1.0
    );
    eventually("the log", async || {
        let log = proxy.process()?.log();
        Ok(log.contains("falling back to the next source") && log.contains("a pull has failed"))
    })
    .await
    .map(drop)
}
