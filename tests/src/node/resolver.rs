//! A pull as containerd makes it, which crane cannot: each request goes to the node's mirror first,
//! and then to the registry. A login is shown only after a challenge, and only for `Basic`.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use bytes::Bytes;
use http::{Method, StatusCode};
use kuik_core::{Digest, ImageRef};
use oci_registry::{Credential, OCI_INDEX};
use serde_json::Value;

use crate::{
    api::{items, text},
    image::MANIFEST,
};

/// containerd waits this long for a reply's headers. The proxy is given all of it, since it waits
/// for registries at their real speed.
const PROXY_TIMEOUT: Duration = Duration::from_secs(30);
/// A registry is given less, which is still more than a slow one takes in the scenarios.
const REGISTRY_TIMEOUT: Duration = Duration::from_secs(8);

const NOT_FOUND: &str = "not found";

/// A server that may have the image.
pub(super) struct Host {
    /// `host:port`.
    pub address: String,
    pub role: Role,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Role {
    Mirror,
    /// The image is named after the proxy.
    Proxy,
    Registry,
}

/// One pull with one login.
pub(super) struct Resolver<'a> {
    pub http: &'a reqwest::Client,
    pub hosts: &'a [Host],
    pub image: &'a ImageRef,
    pub login: &'a Credential,
}

impl Resolver<'_> {
    /// Fetches and verifies all of the image for one architecture, and gives its digest.
    pub async fn pull(&self, arch: &str) -> Result<Digest> {
        let name = format!("manifests/{}", self.image.pulled().reference());
        let reply = self.ask(Method::HEAD, &name).await?;
        let root = reply.headers().get("docker-content-digest");
        let root: Digest = root.context("it names no digest")?.to_str()?.parse()?;

        let mut manifest: Value = serde_json::from_slice(&self.fetch("manifests", &root).await?)?;
        let mut children = items(&manifest["manifests"]).iter();
        if let Some(child) = children.find(|child| child["platform"]["architecture"] == arch) {
            let child = self
                .fetch("manifests", &text(&child["digest"]).parse()?)
                .await?;
            manifest = serde_json::from_slice(&child)?;
        }
        for blob in items(&manifest["layers"])
            .iter()
            .chain([&manifest["config"]])
        {
            self.fetch("blobs", &text(&blob["digest"]).parse()?).await?;
        }
        Ok(root)
    }

    async fn fetch(&self, collection: &str, digest: &Digest) -> Result<Bytes> {
        let path = format!("{collection}/{digest}");
        let bytes = self.ask(Method::GET, &path).await?.bytes().await?;
        ensure!(Digest::of(&bytes) == *digest, "{path} has another digest");
        Ok(bytes)
    }

    /// The first reply of any host that is a success. Otherwise a 404 is told in preference to any
    /// other failure, as by containerd 2, and else the first host's error.
    async fn ask(&self, method: Method, path: &str) -> Result<reqwest::Response> {
        let mut first_error = None;
        for host in self.hosts {
            match self.ask_host(host, &method, path).await {
                Ok(reply) => return Ok(reply),
                Err(error) if error.to_string().ends_with(NOT_FOUND) => first_error = Some(error),
                Err(error) => first_error = first_error.or(Some(error)),
            }
        }
        Err(first_error.unwrap_or_else(|| anyhow!("there is no host")))
    }

    async fn ask_host(
        &self,
        host: &Host,
        method: &Method,
        path: &str,
    ) -> Result<reqwest::Response> {
        let repo = self.image.repo();
        let mut url = format!("http://{}/v2/{}/{path}", host.address, repo.path());
        if host.role == Role::Mirror {
            url += &format!("?ns={}", repo.registry());
        }
        let timeout = match host.role {
            Role::Mirror | Role::Proxy => PROXY_TIMEOUT,
            Role::Registry => REGISTRY_TIMEOUT,
        };
        let request = || {
            let request = self.http.request(method.clone(), &url);
            request.header("accept", format!("{OCI_INDEX}, {MANIFEST}"))
        };
        let send = async |request: reqwest::RequestBuilder| {
            let reply = tokio::time::timeout(timeout, request.send()).await;
            anyhow::Ok(reply.context("timeout awaiting response headers")??)
        };

        let mut reply = send(request()).await?;
        if reply.status() == StatusCode::UNAUTHORIZED {
            let login = self.login.encoded().context("no basic auth credentials")?;
            reply = send(request().header("authorization", format!("Basic {login}"))).await?;
        }
        let status = reply.status();
        ensure!(
            status != StatusCode::NOT_FOUND,
            "{}: {NOT_FOUND}",
            self.image
        );
        ensure!(
            status.is_success(),
            "unexpected status from {method} request: {status}"
        );
        Ok(reply)
    }
}
