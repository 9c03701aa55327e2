//! ImageRepositories.

use std::time::Duration;

use anyhow::Result;
use axum::Json;
use base64::{Engine, prelude::BASE64_STANDARD};
use kuik_tests::{
    api::{condition, text},
    consistently,
    front::{Auth, Fault, Front},
    objects::{pull_secret, secret, with},
    pki::Authority,
    tunnel::Tunnel,
};
use serde_json::json;

use super::{POLICY, REPOSITORY, World, policy, repository};
use crate::assert_mentions;

#[tokio::test]
async fn secrets_certificates_and_proxies_are_used_and_recovered_from() -> Result<()> {
    let world = World::start(&["1.0.0"]).await?;
    let authority = Authority::new()?;
    let hub = Front::start(
        &world.sandbox,
        Some(&world.upstream),
        Some(
            authority
                .issue(&["registry-1.docker.io"])?
                .acceptor(Some(&authority))?,
        ),
    )?;
    world
        .upstream
        .push("library/nginx:1", &kuik_tests::image::Image::new("nginx"))
        .await?;
    let tunnel = Tunnel::start(&world.sandbox, &[("registry-1.docker.io:443", &hub)])?;
    let client = authority.issue(&["client"])?;
    world.front.require(Auth::token("right"));
    for object in [
        secret(
            "tls",
            json!({
                "ca.crt": authority.pem(),
                "tls.crt": client.certificate,
                "tls.key": client.key,
            }),
        ),
        secret(
            "proxy",
            json!({"address": tunnel.url, "username": "u", "password": "p"}),
        ),
        with(
            with(
                repository("hub", "nginx"),
                "/spec/certSecretRef/name",
                "tls",
            ),
            "/spec/proxySecretRef/name",
            "proxy",
        ),
        json!({
            "apiVersion": "v1",
            "kind": "ServiceAccount",
            "metadata": {"name": "puller"},
            "imagePullSecrets": [{"name": "login"}],
        }),
        with(
            repository("by-secret", &world.app()),
            "/spec/secretRef/name",
            "login",
        ),
        with(
            repository("by-account", &world.app()),
            "/spec/serviceAccountName",
            "puller",
        ),
        repository("anonymous", &world.app()),
    ] {
        world.api.create(object).await?;
    }
    world.api.reason(REPOSITORY, "hub", "Succeeded").await?;
    assert_eq!(
        world.api.get(REPOSITORY, "hub").await?["status"]["canonicalImageName"],
        "index.docker.io/library/nginx"
    );
    assert_mentions(&tunnel.requests()[0], &[&BASE64_STANDARD.encode("u:p")]);

    assert_mentions(
        world
            .api
            .reason(REPOSITORY, "by-secret", "AuthenticationFailed")
            .await?,
        &["default/login does not exist"],
    );
    world
        .api
        .create(pull_secret("login", &world.front.host, "right"))
        .await?;
    for name in ["by-secret", "by-account"] {
        world.api.reason(REPOSITORY, name, "Succeeded").await?;
    }
    let api = &world.api;
    api.reason(REPOSITORY, "anonymous", "ReadOperationFailed")
        .await?;
    let refused = async || {
        let repository = api.get(REPOSITORY, "anonymous").await?;
        let ready = condition(&repository, "Ready");
        Ok(ready["reason"] == "ReadOperationFailed" && text(&ready["message"]).contains("401"))
    };
    consistently(3, "a scan is not shared across credentials", refused).await
}

#[tokio::test]
async fn endless_slow_empty_and_misnamed_repositories_get_clear_errors() -> Result<()> {
    let world = World::start(&["1.0.0", "1.0.0-debug"]).await?;
    let page = bytes::Bytes::from(json!({"tags": vec!["a"; 500_000]}).to_string());
    let mut number = 0;
    world.front.when(move |seen| {
        number += 1;
        match seen.uri.split('/').nth(2)? {
            "looping" => Fault::reply((
                [("link", "</v2/looping/tags/list?n=1>; rel=\"next\"")],
                r#"{"tags": ["a"]}"#,
            )),
            "endless" => Fault::reply((
                [("link", format!("<?page={number}>; rel=\"next\""))],
                page.clone(),
            )),
            "empty" => Fault::reply(r#"{"name": "empty", "tags": null}"#),
            "slow" => Some(Fault::Delay(Duration::from_secs(600))),
            _ => None,
        }
    });
    let named = |name| repository(name, &format!("{}/{name}", world.front.host));
    for (object, reason, parts) in [
        (
            named("looping"),
            "ReadOperationFailed",
            &["Link header loops"][..],
        ),
        (named("endless"), "ReadOperationFailed", &["2000000 tags"]),
        (
            with(named("slow"), "/spec/timeout", "1500ms"),
            "ReadOperationFailed",
            &["timeout of 1.5s"],
        ),
        (named("empty"), "Succeeded", &["found 0 tags"]),
        (
            repository("scheme", "https://r.example/app"),
            "ImageURLInvalid",
            &["scheme"],
        ),
        (
            repository("tagged", "r.example/app:1"),
            "ImageURLInvalid",
            &["no tag"],
        ),
        (
            with(named("pattern"), "/spec/exclusionList", json!(["("])),
            "InvalidSpec",
            &["spec.exclusionList"],
        ),
        (
            with(named("app"), "/spec/exclusionList", json!(["-debug$"])),
            "Succeeded",
            &["found 1 tags"],
        ),
    ] {
        let created = world.api.create(object).await?;
        let name = kuik_tests::api::text(&created["metadata"]["name"]);
        assert_eq!(created["status"]["observedGeneration"], -1);
        assert_mentions(world.api.reason(REPOSITORY, name, reason).await?, parts);
        if name == "endless" {
            world.api.delete(REPOSITORY, name).await?;
        }
    }
    world.api.create(policy("empty", "empty", "*")).await?;
    assert_mentions(
        world
            .api
            .reason(POLICY, "empty", "DependencyNotReady")
            .await?,
        &["has no tags"],
    );
    assert_eq!(
        world.api.get(REPOSITORY, "app").await?["status"]["observedExclusionList"],
        json!(["-debug$"])
    );
    Ok(())
}

#[tokio::test]
async fn repositories_of_one_image_share_their_scans() -> Result<()> {
    let world = World::start(&["1.0.0"]).await?;
    for name in ["a", "b", "c", "d", "e"] {
        world
            .api
            .create(with(repository(name, &world.app()), "/spec/interval", "1s"))
            .await?;
        world.api.reason(REPOSITORY, name, "Succeeded").await?;
    }
    let counts = async || {
        anyhow::Ok((
            world
                .controller
                .metric("kuik_tag_policy_scans_total", "ok")
                .await?,
            world.front.seen("tags").len() as f64,
        ))
    };
    let before = counts().await?;
    kuik_tests::eventually("four more rounds", async || {
        Ok(counts().await?.0 >= before.0 + 20.0)
    })
    .await?;
    let after = counts().await?;
    assert!(
        (after.1 - before.1) * 3.0 <= after.0 - before.0,
        "{before:?} then {after:?}"
    );
    Ok(())
}

/// Each cloud's library is pointed at a stand-in by its own variables, and each registry is played
/// behind the tunnel.
#[tokio::test]
async fn each_provider_logs_in_to_its_own_registries_only() -> Result<()> {
    const HOSTS: [&str; 3] = [
        "123456789012.dkr.ecr.eu-west-1.amazonaws.com",
        "shop.azurecr.io",
        "europe-docker.pkg.dev",
    ];
    let mut world = World::prepare(&["1.0.0"]).await?;
    let authority = Authority::new()?;
    let tls = authority.issue(&HOSTS)?.acceptor(None)?;
    let registry = Front::start(&world.sandbox, Some(&world.upstream), Some(tls.clone()))?;
    let entra = Front::start(&world.sandbox, None, Some(tls))?;
    let cloud = Front::stand_in(&world.sandbox)?;
    let token = |value| {
        Fault::reply(Json(json!({
            "access_token": value,
            "token_type": "Bearer",
            "expires_in": 3600,
            "ext_expires_in": 3600,
        })))
    };
    entra.when(
        move |seen| match seen.param("client_assertion").as_deref() {
            Some("federated") => token("entra-token"),
            _ => None,
        },
    );
    let is_signed_for_ecr = |authorization: &str| {
        authorization.contains("Credential=AKIDEXAMPLE/")
            && authorization.contains("/eu-west-1/ecr/aws4_request")
    };
    cloud.when(move |seen| match seen.header("authorization") {
        signed if is_signed_for_ecr(signed) => {
            let token = json!({"authorizationToken": BASE64_STANDARD.encode("AWS:ecr-password")});
            Fault::reply(Json(json!({"authorizationData": [token]})))
        }
        _ if seen.uri == "/google" => token("google-token"),
        _ => None,
    });
    registry.when(move |seen| {
        let basic = |login: &str| format!("Basic {}", BASE64_STANDARD.encode(login));
        let (expected, challenge) = match seen.header("host") {
            _ if seen.param("access_token").as_deref() == Some("entra-token") => {
                return Fault::reply(Json(json!({"refresh_token": "acr-refresh"})));
            }
            _ if seen.param("refresh_token").as_deref() == Some("acr-refresh") => {
                return token("acr-access");
            }
            "shop.azurecr.io" => (
                "Bearer acr-access".into(),
                r#"Bearer realm="https://shop.azurecr.io/oauth2/token""#,
            ),
            "europe-docker.pkg.dev" => (
                basic("oauth2accesstoken:google-token"),
                r#"Basic realm="r""#,
            ),
            _ => (basic("AWS:ecr-password"), r#"Basic realm="r""#),
        };
        if seen.header("authorization") == expected {
            return None;
        }
        Fault::reply((
            http::StatusCode::UNAUTHORIZED,
            [("www-authenticate", challenge)],
        ))
    });
    let routes = HOSTS.map(|host| format!("{host}:443"));
    let tunnel = Tunnel::start(
        &world.sandbox,
        &routes.each_ref().map(|route| (route.as_str(), &registry)),
    )?;
    let google = json!({
        "type": "authorized_user",
        "client_id": "c",
        "client_secret": "s",
        "refresh_token": "r",
        "token_uri": format!("{}/google", cloud.url()),
    });
    let files = [
        ("SSL_CERT_FILE", authority.pem()),
        ("AZURE_FEDERATED_TOKEN_FILE", "federated".into()),
        ("GOOGLE_APPLICATION_CREDENTIALS", google.to_string()),
    ];
    for (variable, content) in files {
        let path = world.sandbox.write(variable, content)?;
        world.controller.command.env(variable, path);
    }
    world.controller.command.arg("--log-level=debug").envs([
        ("HTTPS_PROXY", &*tunnel.url),
        ("AWS_ACCESS_KEY_ID", "AKIDEXAMPLE"),
        ("AWS_SECRET_ACCESS_KEY", "aws-secret"),
        ("AWS_EC2_METADATA_DISABLED", "true"),
        ("AWS_ENDPOINT_URL", cloud.url()),
        ("AZURE_AUTHORITY_HOST", entra.url()),
        ("AZURE_TENANT_ID", "tenant"),
        ("AZURE_CLIENT_ID", "client"),
        ("GCE_METADATA_HOST", &cloud.host),
    ]);
    world.controller.start().await?;

    for (provider, host) in ["aws", "azure", "gcp"].into_iter().zip(HOSTS) {
        world
            .api
            .create(with(
                repository(provider, &format!("{host}/app")),
                "/spec/provider",
                provider,
            ))
            .await?;
        world.api.reason(REPOSITORY, provider, "Succeeded").await?;
        let foreign = format!("{provider}-foreign");
        world
            .api
            .create(with(
                repository(&foreign, &world.app()),
                "/spec/provider",
                provider,
            ))
            .await?;
        assert_mentions(
            world
                .api
                .reason(REPOSITORY, &foreign, "AuthenticationFailed")
                .await?,
            &["hosts only"],
        );
    }
    assert!(world.front.seen("").is_empty());
    let log = world.controller.process()?.log();
    assert!(
        ![
            "aws-secret",
            "ecr-password",
            "entra-token",
            "acr-refresh",
            "google-token"
        ]
        .iter()
        .any(|secret| log.contains(secret))
    );
    Ok(())
}
