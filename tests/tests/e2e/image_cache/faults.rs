//! Bad credentials, bad upstreams, a bad disk and crashes.

use anyhow::Result;
use base64::{Engine, prelude::BASE64_STANDARD};
use kuik_core::Digest;
use kuik_tests::{
    cache::object_name,
    consistently, eventually,
    front::{Auth, Fault, Front},
    image::{Image, noise},
    objects::{object, pod, pull_secret, secret, with},
};
use serde_json::json;
use tokio_util::sync::CancellationToken;

use super::World;
use crate::assert_mentions;

impl World {
    /// Checks that a CachedImage's status and event both name a cause.
    async fn assert_fails(&self, name: &str, reason: &str, parts: &[&str]) -> Result<()> {
        assert_mentions(self.api.reason("CachedImage", name, reason).await?, parts);
        assert_mentions(self.api.event(name, "CacheFailed").await?, parts);
        Ok(())
    }

    async fn use_with_secrets(&self, name: &str, image: &str, secrets: &[&str]) -> Result<()> {
        let secrets: Vec<_> = secrets.iter().map(|name| json!({"name": name})).collect();
        self.api
            .create(with(
                pod(name, "elsewhere", &[image]),
                "/spec/imagePullSecrets",
                secrets,
            ))
            .await
            .map(drop)
    }
}

#[tokio::test]
async fn pull_secrets_of_pods_accounts_and_repositories_are_all_tried() -> Result<()> {
    const PASSWORD: &str = "open:sesame";
    let mut world = World::start(&["--log-level=debug"]).await?;
    let host = world.front.host.clone();
    world.front.require(Auth::token(PASSWORD));
    let legacy = json!({
        format!("https://{host}/v1/"): {"auth": BASE64_STANDARD.encode(format!("user:{PASSWORD}"))},
    });
    for object in [
        pull_secret("wrong", &host, "hunter2"),
        pull_secret(
            "right",
            &format!("{}/team", host.replacen("127", "*", 1)),
            PASSWORD,
        ),
        with(
            secret("legacy", json!({".dockercfg": legacy.to_string()})),
            "/type",
            "kubernetes.io/dockercfg",
        ),
        secret(
            "broken",
            json!({".dockerconfigjson": "{\"auths\": hunter2"}),
        ),
        json!({
            "apiVersion": "v1",
            "kind": "ServiceAccount",
            "metadata": {"name": "puller"},
            "imagePullSecrets": [{"name": "legacy"}],
        }),
    ] {
        world.api.create(object).await?;
    }
    let publish = async |name: &str| {
        world
            .publish(&format!("team/{name}:1"), &Image::new(name))
            .await
    };

    let second_valid = publish("second").await?;
    world
        .use_with_secrets("second", &second_valid, &["absent", "wrong", "right"])
        .await?;
    let by_account = publish("account").await?;
    let own_secret = with(
        pod("account", "node-a", &[&by_account]),
        "/spec/imagePullSecrets",
        json!([{"name": "wrong"}]),
    );
    world
        .api
        .create(with(own_secret, "/spec/serviceAccountName", "puller"))
        .await?;
    let unused = publish("unused").await?;
    let spec = json!({
        "name": unused.trim_end_matches(":1"),
        "pullSecretNames": ["right"],
        "pullSecretsNamespace": "default",
    });
    world
        .api
        .create(object(
            "kuik.enix.io/v1alpha1",
            "Repository",
            "by-hand",
            spec,
        ))
        .await?;
    world.retain("unused", &unused).await?;
    for name in [
        object_name(&second_valid),
        object_name(&by_account),
        "unused".into(),
    ] {
        world.api.phase("CachedImage", &name, "Ready").await?;
    }

    let refused = publish("refused").await?;
    let unreadable = publish("unreadable").await?;
    world
        .use_with_secrets("refused", &refused, &["wrong"])
        .await?;
    world
        .use_with_secrets("unreadable", &unreadable, &["absent", "broken"])
        .await?;
    world
        .assert_fails(
            &object_name(&refused),
            "Unauthorized",
            &["401", "pull secret"],
        )
        .await?;
    let causes = [
        "default/absent does not exist",
        "default/broken is malformed",
    ];
    world
        .assert_fails(&object_name(&unreadable), "Unauthorized", &causes)
        .await?;
    let said = json!([
        world.api.list("CachedImage").await?,
        world.api.list("Event").await?
    ])
    .to_string();

    world
        .use_with_secrets("another-pod", &refused, &["right"])
        .await?;
    world.api.until_cached(&refused).await?;
    let public = world.mirror.push("public:1", &Image::new("public")).await?;
    world
        .use_with_secrets("public", &public, &["absent"])
        .await?;
    world.api.until_cached(&public).await?;

    let said = said + &world.cache.controller.process()?.log();
    for password in ["hunter2", PASSWORD] {
        assert!(
            !said.contains(password)
                && !said.contains(&BASE64_STANDARD.encode(format!("user:{password}")))
        );
    }
    assert!(!said.contains("issued-token"));
    Ok(())
}

#[tokio::test]
async fn each_failure_is_named_while_other_images_go_on() -> Result<()> {
    let mut world = World::prepare().await?;
    // A 429 pauses a whole registry, so it comes from one of its own.
    let limited = Front::stand_in(&world.sandbox)?;
    limited.when(|_| Fault::rate_limit(3600));
    let insecure = format!("--insecure-registries={}", limited.host);
    world.cache.controller.command.arg(insecure);
    world.limit_file_size()?;
    world.launch().await?;

    world.front.when(|seen| match &seen.uri {
        uri if uri.contains("/hanging/") => Some(Fault::Hold(CancellationToken::new())),
        uri if uri.contains("/enormous/manifests/") => {
            let enormous = Image::new("x")
                .edited(|manifest| manifest["layers"][0]["size"] = json!(1u64 << 60));
            Fault::reply(enormous.manifest)
        }
        _ => None,
    });
    let host = &world.front.host;
    let large = world
        .publish(
            "large:1",
            &Image::with_layers(vec![noise("large", 8 << 20)]),
        )
        .await?;
    world.publish("enormous:1", &Image::new("x")).await?;
    world
        .retain(
            "hanging",
            &world.publish("hanging:1", &Image::new("x")).await?,
        )
        .await?;
    for (name, image, reason, parts) in [
        (
            "invalid",
            "Not/An Image".to_owned(),
            "InvalidImage",
            &["spec.sourceImage", "lowercase"][..],
        ),
        (
            "loopback",
            "localhost:5001/app:1".into(),
            "InvalidImage",
            &["--insecure-registries"],
        ),
        (
            "absent",
            format!("{host}/absent:1"),
            "NotFound",
            &["404", host],
        ),
        (
            "limited",
            format!("{}/limited:1", limited.host),
            "RateLimited",
            &["429"],
        ),
        ("large", large, "DiskFull", &["disk is full"]),
        (
            "enormous",
            format!("{host}/enormous:1"),
            "DiskFull",
            &["no room"],
        ),
    ] {
        world.retain(name, &image).await?;
        world.assert_fails(name, reason, parts).await?;
    }
    world
        .use_image(
            "good",
            &world.publish("good:1", &Image::new("good")).await?,
            "Ready",
        )
        .await?;
    assert_eq!(
        world
            .get(&format!("{}/limited:1", limited.host), "manifests/1")
            .await?
            .status(),
        429
    );
    assert_eq!(
        limited.seen("/limited/").len(),
        1,
        "Retry-After holds for pulls too"
    );

    world.publish("absent:1", &Image::new("late")).await?;
    world
        .api
        .phase("CachedImage", "absent", "Ready")
        .await
        .map(drop)
}

#[tokio::test]
async fn a_corrupt_or_cut_body_is_never_stored_or_served() -> Result<()> {
    let world = World::start(&[]).await?;
    for (name, reason) in [("corrupt", "Corrupt"), ("cut", "RegistryError")] {
        let layer = noise(name, 1 << 20);
        let content = Image::with_layers(vec![layer.clone()]);
        let blob = format!("blobs/{}", Digest::of(&layer));
        let image = world.publish(&format!("{name}:1"), &content).await?;
        let damaged = blob.clone();
        world
            .front
            .when(move |seen| match (name, seen.header("range")) {
                _ if !seen.uri.ends_with(&damaged) => None,
                ("corrupt", _) => Some(Fault::Corrupt),
                (_, "") => Some(Fault::Cut),
                _ => Fault::status(503),
            });
        world.use_image(name, &image, "ErrImagePull").await?;
        world
            .api
            .reason("CachedImage", &object_name(&image), reason)
            .await?;
        let fetch = async || {
            anyhow::Ok(
                world
                    .get(&image, &blob)
                    .await?
                    .error_for_status()?
                    .bytes()
                    .await?,
            )
        };
        consistently(1, "no download ends well", async || {
            Ok(fetch().await.is_err() && !world.cache.stores(&layer))
        })
        .await?;

        world.front.when(|_| None);
        assert_eq!(world.pull(&image).await?, content.digest.as_str());
        world.api.until_cached(&image).await?;
    }
    Ok(())
}

#[tokio::test]
async fn a_fill_survives_an_expired_token_and_kill_9() -> Result<()> {
    let mut world = World::start(&[]).await?;
    let tokens = Auth::Token {
        secret: None,
        field: "access_token",
        expires_in: None,
    };
    world.front.require(tokens.clone());
    let ready = Image::new("ready");
    let ready_name = world.publish("ready:1", &ready).await?;
    world.use_image("ready", &ready_name, "Ready").await?;

    // More layers than are fetched at once, so some requests come after the token has been
    // withdrawn.
    let long = Image::with_layers((0..8).map(|n| noise(&n.to_string(), 300_000)).collect());
    let long_name = world.publish("long:1", &long).await?;
    let released = world.front.hold("/blobs/");
    world.use_image("long", &long_name, "Pulling").await?;
    world.front.require(tokens);
    released.cancel();
    let filled = world.api.until_cached(&long_name).await?;
    assert!(
        world
            .api
            .list("Event")
            .await?
            .iter()
            .all(|event| event["reason"] != "CacheFailed"),
        "{filled}"
    );

    let cut_off = Image::with_layers(vec![noise("cut off", 4 << 20)]);
    let cut_off_name = world.publish("cut-off:1", &cut_off).await?;
    let incoming = world.cache.store.join("partial");
    let _never_released = world.front.hold("/blobs/");
    world.use_image("cut-off", &cut_off_name, "Pulling").await?;
    let partial = || {
        anyhow::Ok(
            std::fs::read_dir(&incoming)?
                .flatten()
                .filter_map(|file| file.metadata().ok())
                .map(|file| file.len())
                .sum::<u64>(),
        )
    };
    eventually("a partial file", async || Ok(partial()? > 1 << 20)).await?;
    world.cache.controller.kill();
    world.front.when(|_| None);
    world.cache.controller.start().await?;
    world.api.until_cached(&cut_off_name).await?;
    assert_eq!(partial()?, 0);
    world.upstream.stop();
    for (name, content) in [
        (ready_name, ready),
        (long_name, long),
        (cut_off_name, cut_off),
    ] {
        assert_eq!(world.pull(&name).await?, content.digest.as_str());
    }
    Ok(())
}

#[tokio::test]
async fn a_proxy_that_starts_without_the_api_server_or_the_cache_pulls_from_the_registry()
-> Result<()> {
    let mut world = World::start(&[]).await?;
    let content = Image::new("app");
    let image = world.publish("app:1", &content).await?;
    world.run_pod(pod("web", "node-a", &[&image])).await?;

    world.plane.hang()?;
    world.cache.kill();
    world.cache.proxies[0].spawn()?;
    let pulled = eventually("the pull", async || world.pull(&image).await).await?;
    assert_eq!(pulled, content.digest.as_str());
    Ok(())
}
