//! Amazon ECR and EKS.

use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use aws_config::{BehaviorVersion, ConfigLoader, Region, SdkConfig, sts::AssumeRoleProvider};
use aws_credential_types::{Credentials, provider::ProvideCredentials};
use aws_sigv4::{
    http_request::{
        SignableBody, SignableRequest, SignatureLocation, SigningInstructions, SigningSettings,
        sign,
    },
    sign::v4::SigningParams,
};
use aws_smithy_http_client::tls::{Provider, rustls_provider::CryptoMode};
use base64::{
    Engine,
    prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD},
};
use kuik_core::{Repo, text::shorten};
use serde::Deserialize;
use serde_json::{Value, json};
use url::Url;

use super::{FederatedAccount, exchange};
use crate::Credential;

/// Whom a ServiceAccount's token is made for.
pub const AUDIENCE: &str = "sts.amazonaws.com";
const ROLE_ANNOTATION: &str = "eks.amazonaws.com/role-arn";

/// The domain of each of Amazon's partitions.
const DOMAINS: [&str; 7] = [
    "amazonaws.com",
    "amazonaws.com.cn",
    "amazonaws.eu",
    "c2s.ic.gov",
    "cloud.adc-e.uk",
    "csp.hci.ic.gov",
    "sc2s.sgov.gov",
];

#[derive(Debug, PartialEq)]
pub struct Service<'a> {
    /// The name that requests are signed for.
    name: &'static str,
    region: &'a str,
    /// The domain of the registry's partition.
    domain: &'a str,
    endpoint: String,
}

impl Service<'_> {
    fn is_public(&self) -> bool {
        self.name == "ecr-public"
    }
}

fn service(registry: &str) -> Option<Service<'_>> {
    if registry == "public.ecr.aws" {
        return Some(Service {
            name: "ecr-public",
            region: "us-east-1",
            domain: "amazonaws.com",
            endpoint: "https://api.ecr-public.us-east-1.amazonaws.com".into(),
        });
    }
    let (region, domain, api_host) = match registry.splitn(5, '.').collect::<Vec<_>>()[..] {
        [_, "dkr", "ecr", region, domain] => (region, domain, format!("api.ecr.{region}.{domain}")),
        [_, "dkr", "ecr-fips", region, domain] => {
            (region, domain, format!("ecr-fips.{region}.{domain}"))
        }
        [_, "dkr-ecr", region, "on", "aws"] => {
            (region, "amazonaws.com", format!("ecr.{region}.api.aws"))
        }
        [_, "dkr-ecr-fips", region, "on", "aws"] => (
            region,
            "amazonaws.com",
            format!("ecr-fips.{region}.api.aws"),
        ),
        _ => return None,
    };
    // A region such as `s3` would put the host in a namespace where anyone can register names.
    let is_region = region.split('-').count() >= 3
        && region.ends_with(|c: char| c.is_ascii_digit())
        && !region.starts_with("s3");
    (is_region && DOMAINS.contains(&domain)).then(|| Service {
        name: "ecr",
        region,
        domain,
        endpoint: format!("https://{api_host}"),
    })
}

pub fn required_service(registry: &str) -> Result<Service<'_>> {
    service(registry).context("provider aws is for ECR hosts only")
}

pub async fn login(http: &reqwest::Client, registry: &str) -> Result<Credential> {
    let service = required_service(registry)?;
    let config = loader(service.region).load().await;
    let keys = own_keys(&config).await?;
    authorization(http, &config, service, keys).await
}

pub async fn login_as(
    http: &reqwest::Client,
    registry: &str,
    account: &FederatedAccount,
    token: &str,
) -> Result<Credential> {
    let service = required_service(registry)?;
    let Service { region, domain, .. } = service;
    let config = loader(region).no_credentials().load().await;
    let sts = configured_endpoint(&config, "AWS_ENDPOINT_URL_STS")
        .unwrap_or_else(|| format!("https://sts.{region}.{domain}"));
    let form = [
        ("Action", "AssumeRoleWithWebIdentity"),
        ("Version", "2011-06-15"),
        ("RoleArn", account.required_annotation(ROLE_ANNOTATION)?),
        ("RoleSessionName", "kuik"),
        ("WebIdentityToken", token),
    ];
    let keys = assumed_keys(http.post(sts).form(&form)).await;
    let keys = keys.context("the role cannot be assumed")?;
    authorization(http, &config, service, keys).await
}

async fn assumed_keys(request: reqwest::RequestBuilder) -> Result<Credentials> {
    #[derive(Deserialize)]
    struct Reply {
        #[serde(rename = "AssumeRoleWithWebIdentityResult")]
        result: Assumed,
    }
    #[derive(Deserialize)]
    #[serde(rename_all = "PascalCase")]
    struct Assumed {
        credentials: Keys,
    }
    #[derive(Deserialize)]
    #[serde(rename_all = "PascalCase")]
    struct Keys {
        access_key_id: String,
        secret_access_key: String,
        session_token: String,
    }

    let xml = request.send().await?.error_for_status()?.text().await?;
    // The parser's error could quote a key.
    let reply: Option<Reply> = quick_xml::de::from_str(&xml).ok();
    let keys = reply.context("the reply holds no keys")?.result.credentials;
    Ok(Credentials::new(
        keys.access_key_id,
        keys.secret_access_key,
        Some(keys.session_token),
        None,
        "web identity",
    ))
}

/// The endpoint that the operator has set for one service, or for all.
fn configured_endpoint(config: &SdkConfig, variable: &str) -> Option<String> {
    let for_all = config.endpoint_url().map(Into::into);
    std::env::var(variable).ok().or(for_all)
}

/// A call to the API of ECR.
struct Call {
    action: &'static str,
    body: Value,
}

impl Call {
    fn signed(
        self,
        http: &reqwest::Client,
        config: &SdkConfig,
        service: Service<'_>,
        keys: Credentials,
    ) -> Result<reqwest::RequestBuilder> {
        let api = if service.is_public() {
            "SpencerFrontendService"
        } else {
            "AmazonEC2ContainerRegistry_V20150921"
        };
        let Service { name, region, .. } = service;
        let endpoint =
            configured_endpoint(config, "AWS_ENDPOINT_URL_ECR").unwrap_or(service.endpoint);
        let target = format!("{api}.{}", self.action);
        let headers = [
            ("content-type", "application/x-amz-json-1.1"),
            ("x-amz-target", &target),
        ];
        let body = self.body.to_string();
        let signable = SignableBody::Bytes(body.as_bytes());
        let request = SignableRequest::new("POST", &endpoint, headers.into_iter(), signable)?;
        let signed = signature(request, keys, name, region, SigningSettings::default())?;
        let mut request = http.post(&endpoint).body(body);
        for (name, value) in signed.headers().chain(headers) {
            request = request.header(name, value);
        }
        Ok(request)
    }
}

pub async fn create_repository(http: &reqwest::Client, repo: &Repo) -> Result<()> {
    let service = required_service(repo.registry())?;
    ensure!(!service.is_public(), "a public repository is not created");
    // Without the account, ECR would create it in that of the identity, which may be another.
    let account = repo.registry().split('.').next();
    let call = Call {
        action: "CreateRepository",
        body: json!({"registryId": account, "repositoryName": repo.path()}),
    };
    let config = loader(service.region).load().await;
    let keys = own_keys(&config).await?;
    let reply = call.signed(http, &config, service, keys)?.send().await?;
    let status = reply.status();
    if status.is_success() {
        return Ok(());
    }
    // Only the kind of error is told, since AWS's own message names the identity.
    let error: Value = reply.json().await.unwrap_or_default();
    let kind = error["__type"].as_str().unwrap_or_default();
    ensure!(
        kind.ends_with("RepositoryAlreadyExistsException"),
        "ECR answered {status} {}",
        shorten(kind, 100)
    );
    Ok(())
}

/// Trades the keys of an identity for a login at ECR.
async fn authorization(
    http: &reqwest::Client,
    config: &SdkConfig,
    service: Service<'_>,
    keys: Credentials,
) -> Result<Credential> {
    let pointer = if service.is_public() {
        "/authorizationData/authorizationToken"
    } else {
        "/authorizationData/0/authorizationToken"
    };
    let call = Call {
        action: "GetAuthorizationToken",
        body: json!({}),
    };
    let request = call.signed(http, config, service, keys)?;
    let token = exchange::fetch_token(request, pointer)
        .await
        .context("ECR gave no token")?;
    let login = BASE64_STANDARD
        .decode(token)
        .ok()
        .and_then(|bytes| String::from_utf8(bytes).ok());
    let (username, password) = login
        .as_deref()
        .and_then(|login| login.split_once(':'))
        .context("ECR's token is malformed")?;
    Ok(Credential::basic(username, password))
}

/// EKS takes a signed request to STS as a token, and sends it itself to learn who has signed.
pub async fn cluster_token(
    cluster: &str,
    role: Option<String>,
    profile: Option<String>,
) -> Result<String> {
    let region = std::env::var("AWS_REGION").unwrap_or("us-east-1".into());
    let mut loader = loader(&region);
    if let Some(profile) = profile {
        loader = loader.profile_name(profile);
    }
    let config = loader.load().await;
    let keys = match role {
        Some(role) => {
            let provider = AssumeRoleProvider::builder(role).session_name("kuik");
            let provider = provider.configure(&config).build().await;
            let keys = provider.provide_credentials().await;
            keys.context("the role cannot be assumed")?
        }
        None => own_keys(&config).await?,
    };

    let suffix = if region.starts_with("cn-") { ".cn" } else { "" };
    let mut url: Url = format!(
        "https://sts.{region}.amazonaws.com{suffix}/?Action=GetCallerIdentity&Version=2011-06-15"
    )
    .parse()?;
    let mut settings = SigningSettings::default();
    settings.signature_location = SignatureLocation::QueryParams;
    // EKS asks for this value, and then honours the token for 15 minutes.
    settings.expires_in = Some(Duration::from_secs(60));
    let headers = [("x-k8s-aws-id", cluster)].into_iter();
    let request = SignableRequest::new("GET", url.as_str(), headers, SignableBody::empty())?;
    let signed = signature(request, keys, "sts", &region, settings)?;
    url.query_pairs_mut().extend_pairs(signed.params());
    Ok(format!(
        "k8s-aws-v1.{}",
        BASE64_URL_SAFE_NO_PAD.encode(url.as_str())
    ))
}

fn loader(region: &str) -> ConfigLoader {
    let https = aws_smithy_http_client::Builder::new()
        .tls_provider(Provider::Rustls(CryptoMode::Ring))
        .build_https();
    aws_config::defaults(BehaviorVersion::latest())
        .http_client(https)
        .region(Region::new(region.to_owned()))
}

async fn own_keys(config: &SdkConfig) -> Result<Credentials> {
    let provider = config
        .credentials_provider()
        .context("no AWS credentials")?;
    provider
        .provide_credentials()
        .await
        .context("no AWS credentials")
}

fn signature(
    request: SignableRequest<'_>,
    keys: Credentials,
    service: &str,
    region: &str,
    settings: SigningSettings,
) -> Result<SigningInstructions> {
    let identity = keys.into();
    let params = SigningParams::builder()
        .identity(&identity)
        .region(region)
        .name(service)
        .time(SystemTime::now())
        .settings(settings)
        .build()?;
    let (instructions, _) = sign(request, &params.into())?.into_parts();
    Ok(instructions)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_ecr_hosts_get_a_login() {
        assert_eq!(
            service("1.dkr.ecr.cn-north-1.amazonaws.com.cn")
                .unwrap()
                .endpoint,
            "https://api.ecr.cn-north-1.amazonaws.com.cn"
        );
        assert_eq!(
            service("1.dkr.ecr.eusc-de-east-1.amazonaws.eu")
                .unwrap()
                .endpoint,
            "https://api.ecr.eusc-de-east-1.amazonaws.eu"
        );
        for host in [
            "1.dkr.ecr.eu-west-1.amazonaws.com.example",
            "1.dkr.ecr.s3.amazonaws.com",
            "1.dkr.ecr.s3-us-west-2.amazonaws.com",
        ] {
            assert_eq!(service(host), None, "{host}");
        }
    }
}
