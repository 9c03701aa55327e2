//! What every controller does, seen through the image cache.

use anyhow::{Result, ensure};
use kuik_tests::{
    Local,
    api::text,
    cache::{ImageCache, REWRITE_ALWAYS, object_name},
    consistently,
    controller::{self, Controller, Page},
    eventually,
    front::Front,
    image::Image,
    objects::{object, pod},
};
use serde_json::{Value, json};

use crate::assert_mentions;

const LEASE: &str = "kuik-image-cache/kuik-image-cache";

/// The values of the metric `kuik_leader`.
const LEADER: f64 = 1.0;
const FOLLOWER: f64 = 0.0;

async fn becomes(controller: &Controller, role: f64) -> Result<()> {
    let check = async || {
        ensure!(
            controller.metric("kuik_leader", "").await? == role,
            "it is the other way"
        );
        Ok(())
    };
    eventually(&format!("kuik_leader to be {role}"), check).await
}

#[tokio::test]
async fn leadership_passes_on_after_a_kill_a_drain_and_an_api_outage() -> Result<()> {
    let mut local = Local::start().await?;
    let mut first = ImageCache::start(&local, &[], &[]).await?.controller;
    becomes(&first, LEADER).await?;
    let mut second = ImageCache::prepare(&local, local.sandbox.port()?, &[])
        .await?
        .controller;
    second.start().await?;
    consistently(5, "a live leader keeps its lease", async || {
        Ok(second.metric("kuik_leader", "").await? == 0.0)
    })
    .await?;

    first.kill();
    let image = local.upstream.push("app:1", &Image::new("app")).await?;
    local.api.create(pod("web", "elsewhere", &[&image])).await?;
    local.api.until_cached(&image).await?;

    second.process()?.terminate().await?;
    assert_eq!(
        local.api.get("Lease", LEASE).await?["spec"]["holderIdentity"],
        Value::Null,
        "SIGTERM releases the lease"
    );

    first.start().await?;
    becomes(&first, LEADER).await?;
    local.plane.stop();
    becomes(&first, FOLLOWER).await?;
    assert_eq!(
        first.admin("/readyz").await?.status,
        200,
        "it goes on serving"
    );
    local.plane.resume().await?;
    let image = local.upstream.push("app:2", &Image::new("two")).await?;
    local
        .api
        .create(pod("after", "elsewhere", &[&image]))
        .await?;
    local.api.until_cached(&image).await?;
    Ok(())
}

#[tokio::test]
async fn a_missing_definition_or_permission_is_named_once_and_recovered_from() -> Result<()> {
    let local = Local::start().await?;
    let mut cache = ImageCache::prepare(&local, local.sandbox.port()?, &[]).await?;
    let webhook = local
        .api
        .get("MutatingWebhookConfiguration", "kuik-image-cache")
        .await?;
    let reinstall = async || {
        controller::install(
            &local.api,
            "image-cache",
            text(&webhook["webhooks"][0]["clientConfig"]["url"]).strip_suffix("/mutate"),
        )
        .await
    };
    let unready = async |controller: &Controller, why: &str| {
        let check = async || {
            let Page { status, body } = controller.admin("/readyz").await?;
            ensure!(
                status == 503
                    && body.contains(why)
                    && controller.admin("/healthz").await?.status == 200,
                "{status} {body}"
            );
            Ok(())
        };
        eventually(why, check).await?;
        consistently(1, why, check).await
    };

    local
        .api
        .delete("CustomResourceDefinition", "repositories.kuik.enix.io")
        .await?;
    local
        .api
        .gone("CustomResourceDefinition", "repositories.kuik.enix.io")
        .await?;
    cache.controller.spawn()?;
    let missing = "repositories.kuik.enix.io: its CustomResourceDefinition is not installed";
    unready(&cache.controller, missing).await?;
    assert_eq!(
        cache.controller.process()?.log().matches(missing).count(),
        1
    );
    reinstall().await?;
    cache.controller.ready().await?;

    local
        .api
        .delete("ClusterRoleBinding", "kuik-image-cache")
        .await?;
    cache.controller.spawn()?;
    unready(&cache.controller, "cannot list resource \"nodes\"").await?;
    reinstall().await?;
    cache.controller.ready().await
}

#[tokio::test]
async fn it_exports_traces_json_logs_and_metrics_and_then_rests() -> Result<()> {
    let local = Local::start().await?;
    let collector = Front::stand_in(&local.sandbox)?;
    let mut cache = ImageCache::prepare(&local, local.sandbox.port()?, &[]).await?;
    let variables = [
        ("OTEL_EXPORTER_OTLP_ENDPOINT", collector.url()),
        ("OTEL_BSP_SCHEDULE_DELAY", "100"),
        ("KUIK_LOG_FORMAT", "json"),
    ];
    cache.controller.command.envs(variables).arg(REWRITE_ALWAYS);
    cache.launch(&local).await?;

    // The schema takes this date, and our type does not.
    let unreadable = json!({"sourceImage": "x", "expiresAt": "9999-12-31T23:59:59-23:00"});
    local
        .api
        .create(object(
            "kuik.enix.io/v1alpha1",
            "CachedImage",
            "unreadable",
            unreadable,
        ))
        .await?;
    let image = local.upstream.push("app:1", &Image::new("app")).await?;
    local.api.create(pod("web", "node-a", &[&image])).await?;
    local.api.phase("Pod", "web", "Running").await?;
    local.api.until_cached(&image).await?;
    local
        .api
        .phase(
            "Repository",
            object_name(&image).trim_end_matches("-1"),
            "Ready",
        )
        .await?;

    eventually("the spans", async || {
        let bodies: Vec<_> = collector
            .seen("/v1/traces")
            .iter()
            .flat_map(|seen| seen.body.to_vec())
            .collect();
        let exported = String::from_utf8_lossy(&bodies);
        ensure!(
            [
                "kuik-image-cache",
                "reconcile",
                "registry.manifest",
                "registry.blob"
            ]
            .iter()
            .all(|name| exported.contains(name))
        );
        Ok(())
    })
    .await?;
    let log = cache.controller.process()?.log();
    assert!(
        log.lines()
            .all(|line| serde_json::from_str::<Value>(line).is_ok())
    );
    assert_mentions(log, &["skipping CachedImage unreadable"]);
    for (name, labels) in [
        ("build_info", "version="),
        (
            "cached_images",
            r#"status="Ready",cached="true",expiring="false""#,
        ),
        ("containers_with_cached_image", r#"cached="true""#),
        ("image_put_in_cache_total", ""),
        ("is_leader", ""),
        ("repositories", r#"status="Ready""#),
        ("up", ""),
    ] {
        assert_eq!(
            cache
                .controller
                .metric(&format!("kube_image_keeper_controller_{name}"), labels)
                .await?,
            1.0,
            "{name}"
        );
    }
    assert!(
        cache
            .controller
            .metric(
                "kube_image_keeper_controller_image_caching_request",
                r#"successful="true""#
            )
            .await?
            >= 1.0
    );
    assert_eq!(
        cache
            .controller
            .metric(
                "kube_image_keeper_controller_image_removed_from_cache_total",
                ""
            )
            .await?,
        0.0
    );
    assert_eq!(
        cache.proxies[0]
            .metric("kube_image_keeper_proxy_build_info", "")
            .await?,
        1.0
    );
    let labels = format!(
        r#"registry="{}",statusCode="200",cacheHit="#,
        local.upstream.host
    );
    assert!(
        cache.proxies[0]
            .metric("kube_image_keeper_proxy_http_requests_total", &labels)
            .await?
            >= 3.0
    );

    let stored = async || {
        let mut all = Vec::new();
        for kind in ["CachedImage", "Repository", "MutatingWebhookConfiguration"] {
            all.extend(local.api.list(kind).await?);
        }
        all.extend(
            local
                .api
                .list("Event")
                .await?
                .into_iter()
                .filter(|event| event["source"]["component"] == "kuik-image-cache"),
        );
        anyhow::Ok(all)
    };
    tokio::time::sleep(std::time::Duration::from_secs(2)).await;
    let before = stored().await?;
    cache.controller.start().await?;
    becomes(&cache.controller, LEADER).await?;
    consistently(3, "a restart writes nothing", async || {
        Ok(stored().await? == before)
    })
    .await
}
