//! The connection to the image cache, for exports and imports.
//!
//! It goes where the API server finds the cache's webhook. Each request carries a short-lived token
//! of a ServiceAccount, so whoever may ask for that token may export or import.

use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use futures::FutureExt;
use http::{HeaderValue, Method};
use k8s_openapi::api::{
    admissionregistration::v1::{
        MutatingWebhookConfiguration, ServiceReference, WebhookClientConfig,
    },
    authentication::v1::{TokenRequest, TokenRequestSpec},
    core::v1::ServiceAccount,
};
use kube::{Api, Client, Config, api::PostParams, client::ConfigExt};
use kuik_core::{
    text::{root_cause, shorten},
    transfer::{CACHE_NAME, TOKEN_HEADER},
};
use parking_lot::Mutex;
use reqwest::{Body, Certificate, ClientBuilder, Response};
use tokio::time::Instant;
use tower::{BoxError, ServiceBuilder, ServiceExt};

/// This is the least that the API server issues. A new token is asked for after half of it.
const TOKEN_LIFETIME: Duration = Duration::from_secs(600);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// A way to the cache, as one of the two ServiceAccounts of [`kuik_core::transfer`].
pub struct Link {
    client: Client,
    config: Config,
    endpoint: Endpoint,
    account: &'static str,
    token: Mutex<Option<Token>>,
}

struct Endpoint {
    http: reqwest::Client,
    base_url: String,
    /// The cache's namespace.
    namespace: String,
    /// Whether `base_url` is the API server's proxy, which wants the caller's own credentials too.
    is_proxied: bool,
}

struct Token {
    header: HeaderValue,
    issued_at: Instant,
}

impl Endpoint {
    /// Reaches the cache's Service through the API server's proxy.
    fn of_service(config: &Config, service: &ServiceReference) -> anyhow::Result<Self> {
        let tls = cluster_client::tls_config(config).map_err(|why| anyhow!(why))?;
        let mut builder = client_builder().tls_backend_preconfigured(tls);
        if let Some(url) = &config.proxy_url {
            builder = builder.proxy(reqwest::Proxy::all(url.to_string())?);
        }
        let ServiceReference {
            namespace, name, ..
        } = service;
        let port = service.port.unwrap_or(443);
        let server = config.cluster_url.to_string();
        let server = server.trim_end_matches('/');
        Ok(Self {
            http: builder.build()?,
            base_url: format!(
                "{server}/api/v1/namespaces/{namespace}/services/https:{name}:{port}/proxy"
            ),
            namespace: namespace.clone(),
            is_proxied: true,
        })
    }

    /// Reaches a cache that runs outside the cluster, whose webhook has a URL.
    fn of_url(webhook: WebhookClientConfig) -> anyhow::Result<Self> {
        let bundle = webhook.ca_bundle.unwrap_or_default();
        let authorities = Certificate::from_pem_bundle(&bundle.0)?;
        let url = reqwest::Url::parse(&webhook.url.unwrap_or_default())?;
        Ok(Self {
            http: client_builder().tls_certs_only(authorities).build()?,
            base_url: url.origin().ascii_serialization(),
            namespace: CACHE_NAME.into(),
            is_proxied: false,
        })
    }
}

fn client_builder() -> ClientBuilder {
    reqwest::Client::builder()
        .no_proxy()
        .connect_timeout(CONNECT_TIMEOUT)
}

impl Link {
    /// Fails unless the caller may ask for a token of `account`.
    pub async fn open(
        client: &Client,
        config: &Config,
        account: &'static str,
    ) -> anyhow::Result<Self> {
        let api = Api::<MutatingWebhookConfiguration>::all(client.clone());
        let configuration = api
            .get_opt(CACHE_NAME)
            .await
            .with_context(|| format!("this needs the ClusterRole {account}"))?;
        let webhooks = configuration
            .unwrap_or_default()
            .webhooks
            .unwrap_or_default();
        let Some(webhook) = webhooks.into_iter().next() else {
            bail!("the image cache is not installed in this cluster");
        };
        let endpoint = match &webhook.client_config.service {
            Some(service) => Endpoint::of_service(config, service)?,
            None => Endpoint::of_url(webhook.client_config)?,
        };
        let link = Self {
            client: client.clone(),
            config: config.clone(),
            endpoint,
            account,
            token: Mutex::default(),
        };
        link.token().await?;
        Ok(link)
    }

    /// Sends a GET, and gives its reply if that is successful.
    pub async fn get(&self, path: &str, query: &[(&str, &str)]) -> anyhow::Result<Response> {
        let query = form_urlencoded::Serializer::new(String::new())
            .extend_pairs(query)
            .finish();
        self.send(Method::GET, &format!("{path}?{query}"), Body::from(""))
            .await
    }

    /// Sends a POST, and gives its reply if that is successful.
    pub async fn post(&self, path: &str, body: Body) -> anyhow::Result<Response> {
        self.send(Method::POST, path, body).await
    }

    /// Gives a successful reply, or fails with what the cache said instead.
    async fn send(
        &self,
        method: Method,
        path_and_query: &str,
        body: Body,
    ) -> anyhow::Result<Response> {
        let token = self.token().await?;
        let request = http::Request::builder()
            .method(method)
            .uri(format!("{}{path_and_query}", self.endpoint.base_url))
            .header(TOKEN_HEADER, token)
            .body(body)?;
        let reply = self.execute(request).await?;
        let status = reply.status();
        if !status.is_success() {
            let text = reply.text().await?;
            bail!("the cache answered {status}: {}", shorten(text.trim(), 500));
        }
        Ok(reply)
    }

    /// kube's own client cannot stream a body, so its layers for the caller's credentials are put
    /// around reqwest.
    async fn execute(&self, request: http::Request<Body>) -> anyhow::Result<Response> {
        let mut impersonation = None;
        let mut credentials = None;
        if self.endpoint.is_proxied {
            impersonation = Some(self.config.extra_headers_layer()?);
            credentials = self.config.auth_layer()?;
        }
        let client = self.endpoint.http.clone();
        let transport = tower::service_fn(move |request: http::Request<Body>| {
            let client = client.clone();
            async move {
                let reply = client.execute(request.try_into()?).await?;
                Ok::<_, BoxError>(http::Response::from(reply))
            }
        });
        let service = ServiceBuilder::new()
            .option_layer(impersonation)
            .option_layer(credentials)
            .service(transport);
        // Unless it is boxed, the compiler cannot show that this future may go to another thread.
        match service.oneshot(request).boxed().await {
            Ok(reply) => Ok(reply.into()),
            Err(error) => Err(anyhow!("cannot reach the cache: {}", root_cause(&*error))),
        }
    }

    async fn token(&self) -> anyhow::Result<HeaderValue> {
        if let Some(token) = &*self.token.lock()
            && token.issued_at.elapsed() < TOKEN_LIFETIME / 2
        {
            return Ok(token.header.clone());
        }
        let request = TokenRequest {
            spec: TokenRequestSpec {
                audiences: vec![CACHE_NAME.into()],
                expiration_seconds: Some(TOKEN_LIFETIME.as_secs() as i64),
                bound_object_ref: None,
            },
            ..Default::default()
        };
        let api = Api::<ServiceAccount>::namespaced(self.client.clone(), &self.endpoint.namespace);
        let issued = api
            .create_token_request(self.account, &PostParams::default(), &request)
            .await
            .with_context(|| format!("this needs the ClusterRole {}", self.account))?;
        let status = issued.status.context("the API server gave no token")?;
        let mut header = HeaderValue::try_from(status.token)?;
        header.set_sensitive(true);
        *self.token.lock() = Some(Token {
            header: header.clone(),
            issued_at: Instant::now(),
        });
        Ok(header)
    }
}
