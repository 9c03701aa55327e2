//! The cache logs in with its own identity in a cloud. The cloud is a stand-in.

use anyhow::Result;
use axum::Json;
use base64::{Engine, prelude::BASE64_STANDARD};
use kuik_tests::{
    Local,
    cache::ImageCache,
    front::{Auth, Fault, Front},
    image::Image,
    objects::pod,
    pki::Authority,
    tunnel::Tunnel,
};
use serde_json::json;

const ECR: &str = "123456789012.dkr.ecr.eu-west-1.amazonaws.com";

#[tokio::test]
async fn an_image_of_ecr_is_cached_without_a_secret_and_served_when_the_cloud_is_down() -> Result<()>
{
    let local = Local::start().await?;
    let authority = Authority::new()?;
    let tls = authority.issue(&[ECR])?.acceptor(None)?;
    let registry = Front::start(&local.sandbox, Some(&local.upstream), Some(tls))?;
    registry.require(Auth::Basic("from-aws"));
    let aws = Front::stand_in(&local.sandbox)?;
    aws.when(|_| {
        let token = json!({"authorizationToken": BASE64_STANDARD.encode("user:from-aws")});
        Fault::reply(Json(json!({"authorizationData": [token]})))
    });
    let tunnel = Tunnel::start(&local.sandbox, &[(&format!("{ECR}:443"), &registry)])?;

    let mut cache = ImageCache::prepare(&local, local.sandbox.port()?, &[]).await?;
    let authorities = local.sandbox.write("authority.pem", authority.pem())?;
    cache.controller.command.arg("--cloud-logins=aws").envs([
        ("HTTPS_PROXY", &*tunnel.url),
        ("KUIK_ROOT_CERTIFICATE_AUTHORITIES", &authorities),
        ("AWS_ACCESS_KEY_ID", "AKIDEXAMPLE"),
        ("AWS_SECRET_ACCESS_KEY", "aws-secret"),
        ("AWS_EC2_METADATA_DISABLED", "true"),
        ("AWS_ENDPOINT_URL", aws.url()),
    ]);
    cache.launch(&local).await?;

    // Another registry is no reason to ask the cloud.
    let other = local.upstream.push("app:1", &Image::new("app")).await?;
    local.api.create(pod("other", "node-a", &[&other])).await?;
    local.api.until_cached(&other).await?;
    assert!(aws.seen("").is_empty());

    let image = format!("{ECR}/app:1");
    local.api.create(pod("first", "node-a", &[&image])).await?;
    local.api.phase("Pod", "first", "Running").await?;
    let cached = local.api.until_cached(&image).await?;
    assert_eq!(cached["status"]["private"], true);

    local.upstream.stop();
    aws.when(|_| Fault::status(503));
    cache.controller.stop().await?;
    cache.controller.start().await?;
    local.api.create(pod("second", "node-b", &[&image])).await?;
    local.api.phase("Pod", "second", "Running").await.map(drop)
}
