//! Passes a request on to the cache.

use std::time::Duration;

use axum::{body::Body, response::Response};
use http::{
    header::{CONNECTION, RANGE, TRANSFER_ENCODING},
    request::Parts,
};
use kuik_core::text::root_cause;
use reqwest::Url;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
/// While a reply is awaited, the cache is asked this often whether it is alive, and has this long to say so.
const PULSE: Duration = Duration::from_secs(3);
/// Longer than the cache keeps retrying a stalled upstream.
const READ_TIMEOUT: Duration = Duration::from_secs(600);

pub struct Cache {
    http: reqwest::Client,
    base: String,
}

impl Cache {
    pub fn new(url: &Url) -> anyhow::Result<Self> {
        anyhow::ensure!(url.scheme() == "http", "--cache-url must start with http://");
        let http = reqwest::Client::builder()
            // Proxy variables are there for registries.
            .no_proxy()
            .redirect(reqwest::redirect::Policy::none())
            .tls_certs_only([])
            .connect_timeout(CONNECT_TIMEOUT)
            .read_timeout(READ_TIMEOUT)
            .pool_max_idle_per_host(8)
            .build()?;
        Ok(Self { http, base: url.as_str().trim_end_matches('/').into() })
    }

    /// The cache's reply, whatever its status, or why there is none.
    pub async fn forward(&self, request: &Parts) -> Result<Response, String> {
        let path = request.uri.path_and_query().map_or("/", |path| path.as_str());
        let mut forwarded = self.http.request(request.method.clone(), format!("{}{path}", self.base));
        if let Some(range) = request.headers.get(RANGE) {
            forwarded = forwarded.header(RANGE, range);
        }
        let reply = tokio::select! {
            reply = forwarded.send() => reply.map_err(|error| root_cause(&error))?,
            () = self.hangs() => return Err("it has stopped answering".into()),
        };
        let mut response = http::Response::from(reply).map(Body::new);
        response.headers_mut().remove(CONNECTION);
        response.headers_mut().remove(TRANSFER_ENCODING);
        Ok(response)
    }

    /// Tells a cache that hangs from one that waits for a slow upstream.
    async fn hangs(&self) {
        loop {
            tokio::time::sleep(PULSE).await;
            if self.http.get(format!("{}/v2/", self.base)).timeout(PULSE).send().await.is_err() {
                return;
            }
        }
    }
}
