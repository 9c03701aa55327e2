//! Policies that look into images: at their signatures, and at when they were built.

use std::fs;

use anyhow::Result;
use kuik_tests::{
    api::condition,
    cosign::{self, Format},
    front::Fault,
    image::Image,
    objects::{secret, with},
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
