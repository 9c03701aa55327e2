//! Private images stay private, and cloud registries are logged in to.

use std::os::unix::fs::PermissionsExt;

use anyhow::Result;
use base64::{Engine, prelude::BASE64_STANDARD};
use kuik_core::Digest;
use kuik_tests::{
    api::text,
    cache::{node_token, object_name},
    eventually,
    front::{Auth, Fault, Front},
    image::Image,
    objects::{object, pod, pod_spec, pull_secret, with, with_secret},
};
use serde_json::{Value, json};

use super::World;
use crate::assert_mentions;

const PASSWORD: &str = "sesame";

impl World {
    /// Runs a private image on `node-a`, with the secret `right`.
    async fn with_private_image(flags: &[&str]) -> Result<(Self, String, Image)> {
        let mut world = Self::prepare().await?;
        let content = Image::new("private");
        world.cache.controller.command.args(flags);
        world.launch().await?;
        let image = world.publish("team/app:1", &content).await?;
        world.front.require(Auth::token(PASSWORD));
        world
            .api
            .create(pull_secret("right", &world.front.host, PASSWORD))
            .await?;
        world
            .api
            .create(with_secret(pod("owner", "node-a", &[&image]), "right"))
            .await?;
        world.api.phase("Pod", "owner", "Running").await?;
        assert_eq!(
            world.api.until_cached(&image).await?["status"]["private"],
            true
        );
        Ok((world, image, content))
    }

    /// Waits until a pod on `node-b` fails to pull, and checks that it gives its node no right to
    /// the image.
    async fn is_refused(&self, pod: &str) -> Result<()> {
        let is_failing = |pod: &Value| {
            pod["status"]["containerStatuses"][0]["state"]["waiting"]["message"].is_string()
        };
        let failing = self.api.until("Pod", pod, is_failing).await?;
        let failing: image_usage::pods::Pod = serde_json::from_value(failing)?;
        for (kind, _, container) in failing.spec.containers() {
            assert_eq!(
                self.status_on("node-b", &failing.original(kind, container), "manifests/1")
                    .await?,
                403
            );
        }
        self.api.delete("Pod", pod).await
    }
}

#[tokio::test]
async fn only_a_node_with_an_entitled_pod_is_served_and_that_outlives_an_outage() -> Result<()> {
    let (mut world, image, content) = World::with_private_image(&["--log-level=debug"]).await?;
    let paths = [
        "manifests/1".to_owned(),
        format!("manifests/{}", content.digest),
        format!("blobs/{}", Digest::of(&content.layers[0])),
        format!("referrers/{}", content.digest),
    ];
    let on = async |world: &World, node| {
        futures::future::try_join_all(paths.iter().map(|path| world.status_on(node, &image, path)))
            .await
    };
    assert_eq!(
        (on(&world, "node-a").await?, on(&world, "node-b").await?),
        (vec![200; 4], vec![403; 4])
    );

    // At the pull API itself, only the proxy's own token counts, and only over TLS.
    let of_proxy = node_token(
        &world.api,
        "kuik-image-cache/kuik-image-cache-proxy",
        "node-a",
    )
    .await?;
    let of_any_pod = node_token(&world.api, "default/default", "node-a").await?;
    let of_controller =
        node_token(&world.api, "kuik-image-cache/kuik-image-cache", "node-a").await?;
    let for_api_server = world
        .api
        .token("kuik-image-cache/kuik-image-cache-proxy", json!({}))
        .await?;
    let configuration = world
        .api
        .get("MutatingWebhookConfiguration", "kuik-image-cache")
        .await?;
    let authority = BASE64_STANDARD.decode(text(
        &configuration["webhooks"][0]["clientConfig"]["caBundle"],
    ))?;
    let http = reqwest::Client::builder()
        .no_proxy()
        .tls_certs_only(reqwest::Certificate::from_pem_bundle(&authority)?)
        .build()?;
    for (scheme, token, status) in [
        ("https", &*of_proxy, 200),
        ("http", &of_proxy, 403),
        ("https", &of_any_pod, 403),
        ("https", &of_controller, 403),
        ("https", &for_api_server, 403),
        ("https", "nonsense", 403),
    ] {
        let url = world.cache.url(&image, &paths[2]);
        let url = url.replace(
            &format!("http://localhost:{}", world.cache.port),
            &format!("{scheme}://{}", world.cache.pull_host),
        );
        assert_eq!(
            http.get(url).bearer_auth(token).send().await?.status(),
            status,
            "{scheme}"
        );
    }

    world
        .api
        .create(pull_secret("wrong", &world.front.host, "hunter2"))
        .await?;
    world
        .api
        .create(with_secret(pod("guesser", "node-b", &[&image]), "wrong"))
        .await?;
    world.is_refused("guesser").await?;
    let log = world.cache.controller.process()?.log() + &world.cache.proxies[0].process()?.log();
    assert!(
        !log.contains(PASSWORD) && !log.contains("eyJ"),
        "no password and no token is logged"
    );

    world.upstream.stop();
    world.front.when(|_| Fault::status(503));
    world.cache.controller.start().await?;
    world.api.namespace("other").await?;
    world
        .api
        .create(with(
            pull_secret("copy", &world.front.host, PASSWORD),
            "/metadata/namespace",
            "other",
        ))
        .await?;
    world
        .api
        .create(pod("stranger", "node-b", &[&image]))
        .await?;
    world.is_refused("stranger").await?;
    world
        .api
        .create(with(
            with_secret(pod("entitled", "node-b", &[&image]), "copy"),
            "/metadata/namespace",
            "other",
        ))
        .await?;
    world.api.phase("Pod", "other/entitled", "Running").await?;
    world.api.delete("Pod", "other/entitled").await?;
    eventually("the node to lose it with its pod", async || {
        Ok(on(&world, "node-b").await? == [403; 4])
    })
    .await
    .map(drop)
}

#[tokio::test]
async fn a_public_manifest_that_names_a_private_layer_does_not_get_it() -> Result<()> {
    let mut world = World::prepare().await?;
    let other = Front::stand_in(&world.sandbox)?;
    let content = Image::new("private");
    world
        .cache
        .controller
        .command
        .arg(format!("--insecure-registries={}", other.host));
    world.launch().await?;
    let image = world.publish("team/app:1", &content).await?;
    let manifest = content.manifest.clone();
    let basic = format!(
        "Basic {}",
        BASE64_STANDARD.encode(format!("user:{PASSWORD}"))
    );
    // The same registry has an open repository with a copy of the manifest, and none of its blobs.
    world.front.when(move |seen| match &seen.uri {
        uri if uri.ends_with("/open/manifests/1") => Fault::reply(manifest.clone()),
        uri if uri.contains("/team/") && seen.header("authorization") != basic => Fault::reply((
            http::StatusCode::UNAUTHORIZED,
            [("www-authenticate", "Basic realm=\"test\"")],
        )),
        _ => None,
    });
    // Another registry says yes to everything.
    let manifest = content.manifest.clone();
    other.when_asked_for("/manifests/1", move || Fault::reply(manifest.clone()));
    world
        .api
        .create(pull_secret("right", &world.front.host, PASSWORD))
        .await?;
    world
        .api
        .create(with_secret(pod("owner", "elsewhere", &[&image]), "right"))
        .await?;
    world.api.until_cached(&image).await?;

    let layer = format!("blobs/{}", Digest::of(&content.layers[0]));
    for (name, host) in [("same", &world.front.host), ("other", &other.host)] {
        let copy = format!("{host}/open:1");
        world.use_image(name, &copy, "ErrImagePull").await?;
        // A body that is cut short could have leaked all but its end, so each chunk is kept.
        let mut reply = world.get(&copy, &layer).await?;
        let mut body = Vec::new();
        while let Ok(Some(chunk)) = reply.chunk().await {
            body.extend(chunk);
        }
        let has_leaked = body.len() >= 4 && content.layers[0].starts_with(&body);
        assert!(!reply.status().is_success() && !has_leaked, "{name}");
    }
    Ok(())
}

#[tokio::test]
async fn credentials_are_vetted_before_there_is_a_pod_and_withdrawn_when_refused() -> Result<()> {
    let (world, image, _) = World::with_private_image(&["--collect-interval=1s"]).await?;
    world.grants(1).await?;

    world.front.require(Auth::token("rotated"));
    world
        .api
        .create(pull_secret("new", &world.front.host, "rotated"))
        .await?;
    let spec = with(
        with(pod_spec(&[&image]), "/restartPolicy", "Never"),
        "/imagePullSecrets",
        json!([{"name": "new"}]),
    );
    let schedule =
        json!({"schedule": "0 0 30 2 *", "jobTemplate": {"spec": {"template": {"spec": spec}}}});
    world
        .api
        .create(object("batch/v1", "CronJob", "report", schedule))
        .await?;
    let has_only_the_new = |object: &serde_json::Value| {
        let accepted = object["status"]["access"]["accepted"].to_string();
        accepted.contains("new") && !accepted.contains("right")
    };
    world.api.until_image(&image, has_only_the_new).await?;

    world.front.when(|_| Fault::status(503));
    world
        .api
        .create(with_secret(pod("report", "node-b", &[&image]), "new"))
        .await?;
    world.api.phase("Pod", "report", "Running").await?;
    assert_eq!(world.status_on("node-a", &image, "manifests/1").await?, 403);

    world.front.when(|_| None);
    world.front.require(Auth::Open);
    world
        .api
        .until_image(&image, |object| object["status"]["private"].is_null())
        .await?;
    assert_eq!(world.status_on("node-a", &image, "manifests/1").await?, 200);
    Ok(())
}

#[tokio::test]
async fn a_credential_provider_logs_in_without_a_pull_secret() -> Result<()> {
    let mut world = World::prepare().await?;
    let api_version = "credentialprovider.kubelet.k8s.io/v1";
    let programs = world.sandbox.path("plugins");
    let host = world.front.host.clone();
    let auth =
        json!({host.replacen("127", "*", 1): {"username": "user", "password": "'\"$PASSWORD\"'"}});
    let reply = json!({
        "apiVersion": api_version,
        "kind": "CredentialProviderResponse",
        "cacheKeyType": "Registry",
        "auth": auth,
    });
    let script = format!(
        "#!/bin/sh\ncat >> \"$1\"\n[ -e \"$1.down\" ] && echo \"$PASSWORD\" && exit 3\necho '{}'\n",
        reply.to_string().replace("\\\"", "\"")
    );
    std::fs::create_dir(&programs)?;
    std::fs::write(programs.join("cloud"), script)?;
    std::fs::set_permissions(
        programs.join("cloud"),
        std::fs::Permissions::from_mode(0o755),
    )?;
    let calls = world.sandbox.write("calls", "")?;
    let provider = json!({
        "name": "cloud",
        "apiVersion": api_version,
        "matchImages": [format!("{host}/cloud")],
        "defaultCacheDuration": "1h",
        "args": [calls],
        "env": [{"name": "PASSWORD", "value": PASSWORD}],
    });
    let config = json!({
        "apiVersion": "kubelet.config.k8s.io/v1",
        "kind": "CredentialProviderConfig",
        "providers": [provider],
    });
    let config = world
        .sandbox
        .write("providers.yaml", serde_yaml::to_string(&config)?)?;
    world
        .cache
        .controller
        .command
        .args(["--image-credential-provider-config", &config]);
    world
        .cache
        .controller
        .command
        .arg("--image-credential-provider-bin-dir")
        .arg(&programs);
    world.launch().await?;

    let mut images = Vec::new();
    for name in ["cloud/one", "cloud/two", "cloud/late", "unmatched"] {
        images.push(
            world
                .publish(&format!("{name}:1"), &Image::new(name))
                .await?,
        );
    }
    world.front.require(Auth::token(PASSWORD));
    world
        .api
        .create(pod("web", "node-a", &[&images[0], &images[1]]))
        .await?;
    world.api.phase("Pod", "web", "Running").await?;
    world
        .use_image("unmatched", &images[3], "ErrImagePull")
        .await?;
    let request: Value = serde_json::from_str(&std::fs::read_to_string(&calls)?)?;
    assert_eq!(
        (text(&request["kind"]), text(&request["apiVersion"])),
        ("CredentialProviderRequest", api_version)
    );
    assert_mentions(&request["image"], &[&format!("{host}/cloud/")]);
    assert_eq!(
        world.status_on("node-b", &images[0], "manifests/1").await?,
        403
    );

    world.api.until_cached(&images[0]).await?;
    std::fs::write(format!("{calls}.down"), "")?;
    world.cache.controller.start().await?;
    world.use_image("late", &images[2], "ErrImagePull").await?;
    let message = world
        .api
        .reason("CachedImage", &object_name(&images[2]), "Unauthorized")
        .await?;
    assert!(
        message.contains("provider cloud failed: it ended with exit status: 3")
            && !message.contains(PASSWORD),
        "{message}"
    );
    world.upstream.stop();
    world
        .api
        .create(pod("outage", "node-b", &[&images[0]]))
        .await?;
    world.api.phase("Pod", "outage", "Running").await.map(drop)
}
