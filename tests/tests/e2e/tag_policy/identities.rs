//! A provider that logs in as a resource's ServiceAccount. The clouds are stand-ins, and the tokens
//! are the API server's own.

use anyhow::Result;
use axum::Json;
use base64::{
    Engine,
    prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD},
};
use kuik_tests::{
    controller::apply_roles_with,
    front::{Fault, Front, Seen},
    objects::{secret, with},
    pki::Authority,
    tunnel::Tunnel,
};
use serde_json::{Value, json};

use super::{REPOSITORY, World, repository};
use crate::assert_mentions;

const ECR: &str = "123456789012.dkr.ecr.eu-west-1.amazonaws.com";
const ACR: &str = "shop.azurecr.cn";
const GAR: &str = "europe-docker.pkg.dev";
const CLOUD_APIS: [&str; 5] = [
    "sts.eu-west-1.amazonaws.com",
    "api.ecr.eu-west-1.amazonaws.com",
    "login.chinacloudapi.cn",
    "sts.googleapis.com",
    "iamcredentials.googleapis.com",
];
const ROLE: &str = "arn:aws:iam::123456789012:role/puller";
const ASSUMED: &str = "<AssumeRoleWithWebIdentityResponse><AssumeRoleWithWebIdentityResult>
<Credentials><AccessKeyId>ASSUMED</AccessKeyId><SecretAccessKey>s</SecretAccessKey>
<SessionToken>t</SessionToken><Expiration>2099-01-01T00:00:00Z</Expiration></Credentials>
</AssumeRoleWithWebIdentityResult></AssumeRoleWithWebIdentityResponse>";

/// Whether the form's `field` is a token of the ServiceAccount `puller`, made for `audience`.
fn has_token(seen: &Seen, field: &str, audience: &str) -> bool {
    let claims = || -> Option<Value> {
        let token = seen.param(field)?;
        let json = BASE64_URL_SAFE_NO_PAD
            .decode(token.split('.').nth(1)?)
            .ok()?;
        serde_json::from_slice(&json).ok()
    };
    let claims = claims().unwrap_or_default();
    claims["sub"] == "system:serviceaccount:default:puller" && claims["aud"] == json!([audience])
}

/// Plays the clouds' services. Each gives its token only for the one before it.
fn clouds(seen: &Seen) -> Option<Fault> {
    let authorization = seen.header("authorization");
    let json = |value| Fault::reply(Json(value));
    if has_token(seen, "WebIdentityToken", "sts.amazonaws.com")
        && seen.param("RoleArn").as_deref() == Some(ROLE)
    {
        Fault::reply(ASSUMED)
    } else if authorization.contains("Credential=ASSUMED/") {
        let token = BASE64_STANDARD.encode("AWS:password");
        json(json!({"authorizationData": [{"authorizationToken": token}]}))
    } else if has_token(seen, "client_assertion", "api://AzureADTokenExchange")
        && seen.uri == "/tenant/oauth2/v2.0/token"
    {
        json(json!({"access_token": "entra"}))
    } else if has_token(seen, "subject_token", "shop.svc.id.goog") {
        json(json!({"access_token": "federated"}))
    } else if authorization == "Bearer federated" && seen.uri.contains("puller@shop") {
        json(json!({"accessToken": "password"}))
    } else {
        Fault::status(403)
    }
}

/// Plays the three registries, before a real one.
fn registries(seen: &Seen) -> Option<Fault> {
    if seen.param("access_token").as_deref() == Some("entra") {
        return Fault::reply(Json(json!({"refresh_token": "refresh"})));
    }
    if seen.param("refresh_token").as_deref() == Some("refresh") {
        return Fault::reply(Json(json!({"access_token": "access"})));
    }
    let basic = |login: &str| format!("Basic {}", BASE64_STANDARD.encode(login));
    let (expected, challenge) = match seen.header("host") {
        ACR => (
            "Bearer access".into(),
            r#"Bearer realm="https://shop.azurecr.cn/oauth2/token""#,
        ),
        GAR => (basic("oauth2accesstoken:password"), r#"Basic realm="r""#),
        _ => (basic("AWS:password"), r#"Basic realm="r""#),
    };
    if seen.header("authorization") == expected {
        return None;
    }
    Fault::reply((
        http::StatusCode::UNAUTHORIZED,
        [("www-authenticate", challenge)],
    ))
}

/// Applies the ClusterRole as the shipped component leaves it.
async fn allow_tokens(world: &World) -> Result<()> {
    apply_roles_with(&world.api, "base/tag-policy", "workload-identity").await
}

#[tokio::test]
async fn each_provider_logs_in_as_the_account_through_the_resource_s_proxy() -> Result<()> {
    let mut world = World::prepare(&["1.0.0"]).await?;
    let authority = Authority::new()?;
    let tls = |hosts: &[&str]| authority.issue(hosts)?.acceptor(None);
    let registry = Front::start(
        &world.sandbox,
        Some(&world.upstream),
        Some(tls(&[ECR, ACR, GAR])?),
    )?;
    registry.when(registries);
    let cloud = Front::start(&world.sandbox, None, Some(tls(&CLOUD_APIS)?))?;
    cloud.when(clouds);
    let metadata = Front::stand_in(&world.sandbox)?;
    metadata.when(|_| Fault::reply("shop"));

    let mut routes = Vec::new();
    routes.extend([ECR, ACR, GAR].map(|host| (format!("{host}:443"), &registry)));
    routes.extend(CLOUD_APIS.map(|host| (format!("{host}:443"), &cloud)));
    let routes: Vec<_> = routes
        .iter()
        .map(|(host, front)| (host.as_str(), *front))
        .collect();
    let tunnel = Tunnel::start(&world.sandbox, &routes)?;

    let annotations = json!({
        "eks.amazonaws.com/role-arn": ROLE,
        "azure.workload.identity/tenant-id": "tenant",
        "azure.workload.identity/client-id": "client",
        "iam.gke.io/gcp-service-account": "puller@shop.iam.gserviceaccount.com",
    });
    let account = |name: &str| json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": name}});
    let socks = tunnel.url.replace("http:", "socks5:");
    for object in [
        with(account("puller"), "/metadata/annotations", annotations),
        account("nobody"),
        secret("proxy", json!({"address": socks})),
    ] {
        world.api.create(object).await?;
    }
    let of_cloud = |name: &str, provider: &str, host: &str| {
        let object = with(
            repository(name, &format!("{host}/app")),
            "/spec/provider",
            provider,
        );
        // The provider wins over a pull secret, so this is never read.
        let object = with(object, "/spec/secretRef/name", "absent");
        with(object, "/spec/proxySecretRef/name", "proxy")
    };
    let providers = [("aws", ECR), ("azure", ACR), ("gcp", GAR)];
    for (provider, host) in providers {
        let object = with(
            of_cloud(provider, provider, host),
            "/spec/serviceAccountName",
            "puller",
        );
        world.api.create(object).await?;
    }

    let authorities = world.sandbox.write("authority.pem", authority.pem())?;
    world.controller.command.arg("--log-level=debug").envs([
        ("SSL_CERT_FILE", &*authorities),
        ("AWS_EC2_METADATA_DISABLED", "true"),
        ("GCE_METADATA_HOST", &metadata.host),
    ]);
    world.controller.start().await?;
    world
        .api
        .reason(REPOSITORY, "aws", "FeatureGateDisabled")
        .await?;
    world.controller.process()?.terminate().await?;

    allow_tokens(&world).await?;
    world.controller.command.args([
        "--feature-gates=ObjectLevelWorkloadIdentity=true",
        "--default-service-account=nobody",
    ]);
    world.controller.start().await?;
    for (provider, _) in providers {
        world.api.reason(REPOSITORY, provider, "Succeeded").await?;
    }
    world.api.create(of_cloud("unnamed", "aws", ECR)).await?;
    assert_mentions(
        world
            .api
            .reason(REPOSITORY, "unnamed", "AuthenticationFailed")
            .await?,
        &["default/nobody lacks the annotation eks.amazonaws.com/role-arn"],
    );
    // Every token of the API server's starts with this.
    assert!(!world.controller.process()?.log().contains("eyJhbGci"));
    Ok(())
}
