//! Policies that look into images: at their signatures, and at when they were built.

use std::fs;

use anyhow::Result;
use kuik_tests::{
    api::condition,
    cosign::{self, Format},
    front::{Auth, Fault, profile},
    image::Image,
    objects::{secret, with},
    sandbox,
};
use serde_json::json;

use super::{POLICY, REPOSITORY, World, flux, policy, repository};
use crate::assert_mentions;

/// How cosign is told to write a signature.
const COSIGN_2: Format = Format::Tag;
const COSIGN_3: Format = Format::Bundle;

async fn sign(world: &World, tag: &str, key: &str, format: Format) -> Result<()> {
    let image = format!("{}/app@{}", world.upstream.host, Image::new(tag).digest);
    cosign::attach(&world.sandbox, &["sign", &image, "--key", key], format).await
}

#[tokio::test]
async fn only_a_signed_tag_is_chosen_and_an_outage_chooses_no_older_one() -> Result<()> {
    let world = World::start(&["1.0.0", "1.1.0", "1.2.0"]).await?;
    world.cosign(&["generate-key-pair"]).await?;
    world
        .cosign(&["generate-key-pair", "--output-key-prefix=other"])
        .await?;
    let public_key = fs::read_to_string(world.sandbox.directory().join("cosign.pub"))?;
    let verified = with(
        policy("app", "app", "*"),
        "/spec/verify/secretRef/name",
        "keys",
    );
    for object in [
        secret("keys", json!({"cosign.pub": public_key})),
        with(
            with(repository("app", &world.app()), "/spec/interval", "2s"),
            "/spec/timeout",
            "1m",
        ),
        with(verified, "/spec/digestReflectionPolicy", "IfNotPresent"),
        with(
            policy("keyless", "app", "*"),
            "/spec/verify/provider",
            "cosign",
        ),
    ] {
        world.api.create(object).await?;
    }
    assert_mentions(
        world.api.reason(POLICY, "app", "Failure").await?,
        &["3 not signed"],
    );
    assert_mentions(
        world.api.reason(POLICY, "keyless", "InvalidSpec").await?,
        &["spec.verify: keyless"],
    );

    sign(&world, "1.2.0", "other.key", COSIGN_2).await?;
    sign(&world, "1.0.0", "cosign.key", COSIGN_2).await?;
    world.chooses("app", "1.0.0").await?;
    sign(&world, "1.1.0", "cosign.key", COSIGN_3).await?;
    let status = world.chooses("app", "1.1.0").await?;
    let signed = Image::new("1.1.0").digest;
    assert_eq!(status["latestRef"]["digest"], signed.as_str());

    world
        .front
        .when_asked_for(signed.hex(), || Fault::status(503));
    let in_outage = world.reconcile(POLICY, "app").await?;
    assert_mentions(
        &condition(&in_outage, "Ready")["message"],
        &["1.1.0", "503"],
    );
    assert_eq!(in_outage["status"]["latestRef"], status["latestRef"]);

    // The bundle is now where a registry with the referrers API has it, and that API is broken.
    for code in [500, 403, 401, 400] {
        let list_tag = format!("/manifests/sha256-{}", signed.hex());
        let referrers = format!("/referrers/{signed}");
        world.front.when(move |seen| {
            if seen.uri.ends_with(&list_tag) {
                return Fault::status(404);
            }
            seen.uri
                .ends_with(&referrers)
                .then(|| Fault::status(code))?
        });
        let in_outage = world.reconcile(POLICY, "app").await?;
        assert_eq!(
            in_outage["status"]["latestRef"], status["latestRef"],
            "{code}"
        );
        assert_eq!(condition(&in_outage, "Ready")["status"], "False", "{code}");
    }
    Ok(())
}

#[tokio::test]
async fn the_last_build_is_chosen_and_each_tag_is_read_once() -> Result<()> {
    let mut world = World::start(&["undated"]).await?;
    let old = Image::new("old").built_at("2020-01-01T00:00:00Z");
    world.upstream.push("app:0", &old).await?;
    let many: Vec<_> = (0..120).map(|n| format!("a{n}")).collect();
    let many: Vec<_> = many.iter().map(String::as_str).collect();
    world.upstream.tag("app", &old, &many).await?;
    // By its name, this is read in the second pass.
    let newest = Image::new("new").built_at("2024-05-05T12:00:00.5+02:00");
    world
        .upstream
        .push("app:f00", &Image::index(vec![newest]))
        .await?;

    world.api.create(repository("app", &world.app())).await?;
    let spec = json!({"imageRepositoryRef": {"name": "app"}, "policy": {"buildTime": {}}});
    world.api.create(flux(POLICY, "app", spec)).await?;
    let status = world.chooses("app", "f00").await?;
    assert!(
        status["observedPreviousRef"].is_null(),
        "nothing was chosen from a part of the tags"
    );
    assert_eq!(status["buildTimes"]["f00"], "2024-05-05T10:00:00Z");

    world.controller.restart().await?;
    let before = world.front.seen("/manifests/").len();
    world.reconcile(POLICY, "app").await?;
    assert_eq!(world.front.seen("/manifests/").len(), before);

    world
        .front
        .when_asked_for("/manifests/", || Fault::status(503));
    let next = Image::new("next").built_at("2025-01-01T00:00:00Z");
    world.upstream.push("app:1", &next).await?;
    world.reconcile(REPOSITORY, "app").await?;
    assert_mentions(world.api.reason(POLICY, "app", "Failure").await?, &["503"]);
    world.chooses("app", "f00").await?;
    world.front.when(|_| None);
    world.chooses("app", "1").await.map(drop)
}

#[tokio::test]
async fn a_tag_is_passed_over_only_for_an_answer_that_is_final() -> Result<()> {
    let world = World::start(&[]).await?;
    for (tag, year) in [("1.0.0", 2021), ("1.1.0", 2022), ("1.2.0", 2023)] {
        let image =
            Image::for_platform(tag, "linux/amd64").built_at(&format!("{year}-01-01T00:00:00Z"));
        world.upstream.push(&format!("app:{tag}"), &image).await?;
    }
    world
        .front
        .when_asked_for("/manifests/1.2.0", Fault::web_page);
    let by_time = json!({"imageRepositoryRef": {"name": "app"}, "policy": {"buildTime": {}}});
    let by_platform = with(
        policy("platform", "app", "*"),
        "/spec/requirePlatforms",
        json!(["linux/amd64"]),
    );
    for object in [
        repository("app", &world.app()),
        flux(POLICY, "time", by_time),
        by_platform,
    ] {
        world.api.create(object).await?;
    }
    for name in ["time", "platform"] {
        assert_mentions(
            world.api.reason(POLICY, name, "Failure").await?,
            &["cannot look up the tag 1.2.0"],
        );
    }

    let schema_1 = || Fault::reply(json!({"schemaVersion": 1, "fsLayers": []}).to_string());
    world.front.when_asked_for("/manifests/1.2.0", schema_1);
    for name in ["time", "platform"] {
        world.chooses(name, "1.1.0").await?;
        let again = world.reconcile(POLICY, name).await?;
        assert_mentions(
            &condition(&again, "Ready")["message"],
            &["passed over: (1.2.0", "schema 1"],
        );
    }
    Ok(())
}

#[tokio::test]
async fn a_fixed_date_is_no_build_time() -> Result<()> {
    let world = World::start(&[]).await?;
    for (name, time) in [
        ("buildpacks", "1980-01-01T00:00:01Z"),
        ("pinned", "2020-02-02T00:00:00Z"),
    ] {
        for tag in ["a", "b"] {
            let image = Image::new(tag).built_at(time);
            world
                .upstream
                .push(&format!("{name}:{tag}"), &image)
                .await?;
        }
        world
            .api
            .create(repository(name, &format!("{}/{name}", world.front.host)))
            .await?;
        let spec = json!({"imageRepositoryRef": {"name": name}, "policy": {"buildTime": {}}});
        world.api.create(flux(POLICY, name, spec)).await?;
        assert_mentions(
            world.api.reason(POLICY, name, "Failure").await?,
            &["no real build time"],
        );
    }
    Ok(())
}

#[tokio::test]
async fn a_list_that_is_cut_without_a_link_is_read_to_its_end() -> Result<()> {
    let world = World::start(&[]).await?;
    world.front.when(|seen| {
        let after = seen.param("last").unwrap_or_default();
        let tags = (1000..3000).map(|number| format!("1.0.{number}"));
        let page: Vec<_> = tags.filter(|tag| *tag > after).take(1000).collect();
        Fault::reply(json!({"tags": page}).to_string())
    });
    world.api.create(repository("app", &world.app())).await?;
    world.api.create(policy("app", "app", "*")).await?;
    world.api.reason(POLICY, "app", "Succeeded").await?;
    assert_eq!(
        world.api.get(POLICY, "app").await?["status"]["latestRef"]["tag"],
        "1.0.2999"
    );
    Ok(())
}

#[tokio::test]
async fn the_platforms_of_an_unchanged_repository_cost_no_get() -> Result<()> {
    let world = World::start(&[]).await?;
    let complete = Image::multi_platform("complete");
    world.upstream.push("app:1.0.0", &complete).await?;
    for minor in 1..10 {
        let tag = format!("app:1.{minor}.0");
        world
            .upstream
            .push(&tag, &Image::for_platform(&tag, "linux/amd64"))
            .await?;
    }
    world.api.create(repository("app", &world.app())).await?;
    let needs_arm = with(
        policy("app", "app", "*"),
        "/spec/requirePlatforms",
        json!(["linux/arm64"]),
    );
    world.api.create(needs_arm).await?;
    world.chooses("app", "1.0.0").await?;
    let gets = || {
        let requests = world.front.seen("/manifests/");
        requests
            .iter()
            .filter(|seen| seen.method == http::Method::GET)
            .count()
    };
    world.reconcile(POLICY, "app").await?;
    assert_eq!(gets(), 10);

    world
        .upstream
        .push("app:1.5.0", &Image::multi_platform("mended"))
        .await?;
    world.reconcile(POLICY, "app").await?;
    world.chooses("app", "1.5.0").await?;
    assert_eq!(gets(), 11);
    Ok(())
}

#[tokio::test]
async fn a_signature_of_the_older_kind_counts_as_a_referrer_too() -> Result<()> {
    let world = World::start(&["1.0.0", "1.1.0"]).await?;
    world.front.imitate(&profile::HARBOR, &world.upstream);
    world.front.require(Auth::Open);
    world.cosign(&["generate-key-pair"]).await?;
    let mut cosign = world.sandbox.command("cosign")?;
    cosign
        .args([
            "sign",
            "--yes",
            "--key=cosign.key",
            "--registry-referrers-mode=oci-1-1",
        ])
        .args([
            "--use-signing-config=false",
            "--tlog-upload=false",
            "--new-bundle-format=false",
        ])
        .arg(format!("{}@{}", world.app(), Image::new("1.0.0").digest))
        .envs([("COSIGN_PASSWORD", ""), ("COSIGN_EXPERIMENTAL", "1")])
        .current_dir(world.sandbox.directory());
    sandbox::output(cosign).await?.success()?;
    let requests = world.front.seen(".sig");
    assert!(requests.iter().all(|seen| seen.method != http::Method::PUT));

    let public_key = fs::read_to_string(world.sandbox.directory().join("cosign.pub"))?;
    world
        .api
        .create(secret("keys", json!({"cosign.pub": public_key})))
        .await?;
    world.api.create(repository("app", &world.app())).await?;
    let verified = with(
        policy("app", "app", "*"),
        "/spec/verify/secretRef/name",
        "keys",
    );
    world.api.create(verified).await?;
    world.chooses("app", "1.0.0").await.map(drop)
}
