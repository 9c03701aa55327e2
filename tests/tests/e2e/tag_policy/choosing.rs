//! ImagePolicies.

use anyhow::Result;
use kuik_tests::{
    api::condition,
    consistently, eventually,
    front::{Fault, Front},
    image::Image,
    objects::with,
};
use serde_json::{Value, json};

use super::{POLICY, REPOSITORY, World, policy, repository};
use crate::assert_mentions;

#[tokio::test]
async fn the_flux_command_drives_both_kinds() -> Result<()> {
    let mark = "kuik-copy-393f98fb7fe7bae3c05ad03b6ec8b873";
    let mut world = World::prepare(&["1.0.0", "1.1.0", "2.0.0", "sha256-abc.sig", mark]).await?;
    let receiver = Front::stand_in(&world.sandbox)?;
    world
        .controller
        .command
        .args(["--events-addr", receiver.url()]);
    world.controller.start().await?;
    let flux = async |line: &str| {
        let args: Vec<_> = line
            .split(' ')
            .chain(["--namespace=default", "--timeout=1m"])
            .collect();
        world.api.output("flux", &args).await?.success()
    };
    let app = world.app();

    flux(&format!(
        "create image repository app --image={app} --interval=1h"
    ))
    .await?;
    flux("create image policy app --image-ref=app --select-semver=1.x").await?;
    assert_mentions(
        flux("get image repository app").await?,
        &["True", "found 3 tags"],
    );
    assert_mentions(
        flux("get image policy app").await?,
        &[&app, "1.1.0", "True"],
    );
    let scanned = world.api.get(REPOSITORY, "app").await?;
    assert_eq!(
        scanned["status"]["lastScanResult"]["latestTags"],
        json!(["2.0.0", "1.1.0", "1.0.0"])
    );
    assert_eq!(
        scanned["metadata"]["finalizers"],
        json!(["finalizers.fluxcd.io"])
    );

    world.publish("1.2.0").await?;
    flux("reconcile image repository app").await?;
    assert_eq!(
        world.chooses("app", "1.2.0").await?["observedPreviousRef"],
        json!({"name": app, "tag": "1.1.0"})
    );
    flux("reconcile image policy app").await?;
    let older = "-o=jsonpath={.status.latestImage} {.status.observedPreviousImage}";
    let older = world
        .api
        .kubectl(&[
            "get",
            "imagepolicies.v1beta2.image.toolkit.fluxcd.io",
            "app",
            older,
        ])
        .await?;
    assert_eq!(older, format!("{app}:1.2.0 {app}:1.1.0"));

    for (suspended, tag) in [("repository", "1.3.0"), ("policy", "1.4.0")] {
        flux(&format!("suspend image {suspended} app")).await?;
        world.publish(tag).await?;
        let request =
            json!({"metadata": {"annotations": {"reconcile.fluxcd.io/requestedAt": tag}}});
        world.api.patch(REPOSITORY, "app", request).await?;
        consistently(1, "it is suspended", async || {
            Ok(world.api.get(POLICY, "app").await?["status"]["latestRef"]["tag"] != tag)
        })
        .await?;
        flux(&format!("resume image {suspended} app")).await?;
        world.chooses("app", tag).await?;
    }

    let posted = eventually("the notification", async || {
        let bodies = receiver
            .seen("")
            .into_iter()
            .filter_map(|seen| serde_json::from_slice::<Value>(&seen.body).ok());
        anyhow::Context::context(
            bodies
                .into_iter()
                .find(|event| event["message"].to_string().contains("resolved to 1.4.0")),
            "none",
        )
    });
    let posted = posted.await?;
    assert_eq!(
        [
            &posted["severity"],
            &posted["reason"],
            &posted["involvedObject"]["kind"]
        ],
        ["info", "Succeeded", POLICY]
    );
    assert!(
        posted["timestamp"].is_string()
            && posted["reportingController"].is_string()
            && posted["metadata"].is_object()
    );
    for (word, kind) in [("policy", POLICY), ("repository", REPOSITORY)] {
        flux(&format!("delete image {word} app --silent")).await?;
        world.api.gone(kind, "app").await?;
    }
    Ok(())
}

#[tokio::test]
async fn a_bad_policy_says_why_and_rests_while_others_go_on() -> Result<()> {
    let world = World::start(&["1.28.0.5999-97678ded3", "1.0.0", "latest"]).await?;
    let filtered = |name, filter: Value| with(policy(name, "app", "*"), "/spec/filterTags", filter);
    for object in [
        policy("early", "app", "1.x"),
        policy("range", "app", ">=1.0.0 && <2"),
        filtered("pattern", json!({"pattern": "^(?!dev)"})),
        filtered(
            "group",
            json!({"pattern": r"^(\d+\.\d+\.\d+)", "extract": "$1_x"}),
        ),
        filtered(
            "emptied",
            json!({"pattern": r"^(?P<v>1\.0\.0)", "extract": null}),
        ),
        filtered("empty", json!({})),
        policy("none", "app", ">=1.28"),
    ] {
        world.api.create(object).await?;
    }
    world
        .api
        .reason(POLICY, "early", "DependencyNotReady")
        .await?;
    world.api.create(repository("app", &world.app())).await?;
    for name in ["early", "emptied", "empty"] {
        world.chooses(name, "1.0.0").await?;
    }
    assert_mentions(
        world.api.reason(POLICY, "range", "InvalidPolicy").await?,
        &["spec.policy.semver.range", "&&"],
    );
    assert_mentions(
        world.api.reason(POLICY, "pattern", "InvalidPolicy").await?,
        &["spec.filterTags.pattern", "lookaround"],
    );
    assert_mentions(
        world.api.reason(POLICY, "group", "Failure").await?,
        &["group '1_x'"],
    );
    let none = world.api.reason(POLICY, "none", "Failure").await?;
    assert_mentions(
        none,
        &[
            "2 not semantic versions",
            "1.28.0.5999-97678ded3",
            "1 outside the range (1.0.0)",
        ],
    );
    assert_eq!(
        condition(&world.api.get(POLICY, "range").await?, "Stalled")["status"],
        "True"
    );

    tokio::time::sleep(std::time::Duration::from_secs(1)).await;
    let passes = world.controller.metric("kuik_reconciles_total", "").await?;
    consistently(3, "nothing is retried", async || {
        Ok(world.controller.metric("kuik_reconciles_total", "").await? == passes)
    })
    .await?;
    assert_eq!(
        world
            .controller
            .metric(
                "kuik_tag_policy_objects",
                r#"kind="ImagePolicy",ready="false""#
            )
            .await?,
        4.0
    );
    Ok(())
}

#[tokio::test]
async fn a_choice_stands_through_failed_scans_and_a_restart() -> Result<()> {
    let mut world = World::start(&["1.0.0", "1.5.0"]).await?;
    world.api.create(repository("app", &world.app())).await?;
    world.api.create(policy("app", "app", "1.x")).await?;
    let chosen = world.chooses("app", "1.5.0").await?;
    let scanned = world.api.get(REPOSITORY, "app").await?["status"]["lastScanResult"].take();

    world
        .front
        .when(|seen| match seen.param("page").as_deref() {
            None => Fault::reply((
                [("link", "</v2/app/tags/list?page=2>; rel=\"next\"")],
                r#"{"tags": ["1.0.0"]}"#,
            )),
            Some("2") => Fault::reply((
                [("link", "/v2/app/tags/list?page=3; rel=\"next\"")],
                r#"{"tags": ["1.0.0", "1.1.0"]}"#,
            )),
            Some(_) => Fault::status(500),
        });
    assert_eq!(
        world.reconcile(REPOSITORY, "app").await?["status"]["lastScanResult"],
        scanned
    );
    assert_mentions(
        world
            .api
            .reason(REPOSITORY, "app", "ReadOperationFailed")
            .await?,
        &["500"],
    );
    assert_eq!(
        condition(&world.api.get(REPOSITORY, "app").await?, "Reconciling")["reason"],
        "ProgressingWithRetry"
    );
    world.controller.restart().await?;
    consistently(3, "the status stays", async || {
        Ok(world.api.get(POLICY, "app").await?["status"] == chosen)
    })
    .await?;

    world.publish("1.6.0").await?;
    world.front.when(|_| None);
    world.chooses("app", "1.6.0").await.map(drop)
}

#[tokio::test]
async fn other_namespaces_need_access() -> Result<()> {
    let mut world = World::start(&["1.0.0"]).await?;
    world.api.namespace("shop").await?;
    world.api.create(repository("app", &world.app())).await?;
    let foreign = with(
        policy("app", "app", "*"),
        "/spec/imageRepositoryRef/namespace",
        "default",
    );
    world
        .api
        .create(with(foreign, "/metadata/namespace", "shop"))
        .await?;
    world.api.reason(POLICY, "shop/app", "AccessDenied").await?;

    let selectors = json!([{"matchLabels": {"team": "other"}}, {"matchLabels": {"team": "shop"}}]);
    world
        .api
        .patch(
            REPOSITORY,
            "app",
            json!({"spec": {"accessFrom": {"namespaceSelectors": selectors}}}),
        )
        .await?;
    assert_eq!(
        condition(&world.reconcile(POLICY, "shop/app").await?, "Ready")["reason"],
        "AccessDenied"
    );
    world
        .api
        .patch(
            "Namespace",
            "shop",
            json!({"metadata": {"labels": {"team": "shop"}}}),
        )
        .await?;
    world.chooses("shop/app", "1.0.0").await?;

    world
        .controller
        .command
        .arg("--no-cross-namespace-refs=true");
    world.controller.start().await?;
    assert_mentions(
        world.api.reason(POLICY, "shop/app", "AccessDenied").await?,
        &["--no-cross-namespace-refs"],
    );
    Ok(())
}

#[tokio::test]
async fn digests_are_reflected_as_asked() -> Result<()> {
    let world = World::start(&["1.0.0"]).await?;
    world.api.create(repository("app", &world.app())).await?;
    let reflecting = |name, how| {
        with(
            policy(name, "app", "*"),
            "/spec/digestReflectionPolicy",
            how,
        )
    };
    assert_mentions(
        world
            .api
            .create(reflecting("always", "Always"))
            .await
            .unwrap_err(),
        &["spec.interval"],
    );
    world
        .api
        .create(with(reflecting("always", "Always"), "/spec/interval", "1s"))
        .await?;
    world.api.create(reflecting("once", "IfNotPresent")).await?;
    world.api.create(policy("never", "app", "*")).await?;
    let first = Image::new("1.0.0");
    let second = Image::new("moved");
    for (name, digest) in [
        ("always", json!(first.digest)),
        ("once", json!(first.digest)),
        ("never", Value::Null),
    ] {
        assert_eq!(
            world.chooses(name, "1.0.0").await?["latestRef"]["digest"],
            digest
        );
    }
    world.upstream.push("app:1.0.0", &second).await?;
    world
        .api
        .until(POLICY, "always", |object| {
            object["status"]["latestRef"]["digest"] == second.digest.as_str()
        })
        .await?;
    assert_eq!(
        world.reconcile(POLICY, "once").await?["status"]["latestRef"]["digest"],
        first.digest.as_str()
    );
    Ok(())
}

#[tokio::test]
async fn young_and_half_published_tags_are_passed_over() -> Result<()> {
    let mut world = World::start(&[]).await?;
    world
        .upstream
        .push("app:1.0.0", &Image::multi_platform("1.0.0"))
        .await?;
    world
        .upstream
        .push("app:1.1.0", &Image::for_platform("1.1.0", "linux/amd64"))
        .await?;
    world
        .api
        .create(with(
            repository("app", &world.app()),
            "/spec/interval",
            "1s",
        ))
        .await?;
    world
        .api
        .create(with(
            policy("both", "app", "*"),
            "/spec/requirePlatforms",
            json!(["linux/amd64", "linux/arm64"]),
        ))
        .await?;
    world
        .api
        .create(with(
            policy("neither", "app", "*"),
            "/spec/requirePlatforms",
            json!(["s390x"]),
        ))
        .await?;
    world.chooses("both", "1.0.0").await?;
    assert_mentions(
        world.api.reason(POLICY, "neither", "Failure").await?,
        &["2 without one of requirePlatforms"],
    );
    world
        .upstream
        .push("app:1.1.0", &Image::multi_platform("1.1.0"))
        .await?;
    world.chooses("both", "1.1.0").await?;

    world
        .api
        .create(with(policy("aged", "app", "*"), "/spec/minimumAge", "1h"))
        .await?;
    assert_mentions(
        world.api.reason(POLICY, "aged", "Failure").await?,
        &["2 younger than minimumAge"],
    );
    // An hour passes for the older tag while the controller is down.
    world.controller.process()?.terminate().await?;
    let an_hour_ago =
        jiff::Timestamp::from_second(jiff::Timestamp::now().as_second() - 3597)?.to_string();
    let aged = world
        .api
        .patch(
            POLICY,
            "default/aged/status",
            json!({"status": {"firstSeen": {"1.0.0": an_hour_ago}}}),
        )
        .await?;
    world.controller.start().await?;
    let status = world.chooses("aged", "1.0.0").await?;
    assert_eq!(status["firstSeen"], aged["status"]["firstSeen"]);

    let young = kuik_tests::api::text(&status["heldBack"]["tag"]);
    let seen: jiff::Timestamp = kuik_tests::api::text(&status["firstSeen"][young]).parse()?;
    let until = (seen + jiff::SignedDuration::from_hours(1)).to_string();
    assert_eq!(status["heldBack"]["until"], until);
    assert_mentions(
        world.api.reason(POLICY, "aged", "Succeeded").await?,
        &[&format!("holds {young} back until {until}")],
    );
    Ok(())
}
