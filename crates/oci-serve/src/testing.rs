//! An image in memory, a server on the loopback, and the suite that every [`Source`] must pass.

#![expect(clippy::unwrap_used, reason = "only tests call this")]

use std::sync::Arc;

use bytes::Bytes;
use http::{Method, StatusCode};
use kuik_core::{Digest, Reference, rewrite::Proxy};
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use crate::{Answer, Body, Pull, Reply, Server, Source};

/// The media type of the sample's manifest.
pub const MANIFEST_TYPE: &str = "application/vnd.oci.image.manifest.v1+json";

/// A source with one image, which has the tag `1` in every repository.
pub struct Sample {
    /// Its manifest.
    pub manifest: Bytes,
    /// Its one blob, which is large enough to be spliced.
    pub layer: Bytes,
}

impl Default for Sample {
    fn default() -> Self {
        let layer: Bytes = (0..300_000_u32).map(|index| (index % 251) as u8).collect();
        let config = json!({"mediaType": "a/b", "digest": Digest::of(&layer), "size": layer.len()});
        let manifest = json!({"schemaVersion": 2, "mediaType": MANIFEST_TYPE, "config": config});
        Self {
            manifest: manifest.to_string().into(),
            layer,
        }
    }
}

impl Sample {
    /// The digest of its manifest.
    pub fn digest(&self) -> Digest {
        Digest::of(&self.manifest)
    }

    /// The digest of its blob.
    pub fn layer_digest(&self) -> Digest {
        Digest::of(&self.layer)
    }
}

impl Source for Sample {
    async fn manifest(&self, pull: &Pull, reference: &Reference) -> Answer {
        let digest = self.digest();
        if !["1", digest.as_str()].contains(&reference.to_string().as_str()) {
            return Err(pull.unknown().into());
        }
        Ok(Reply::manifest(
            &digest,
            MANIFEST_TYPE,
            self.manifest.clone(),
        ))
    }

    async fn blob(&self, pull: &Pull, digest: &Digest) -> Answer {
        if *digest != self.layer_digest() {
            return Err(pull.unknown().into());
        }
        let size = self.layer.len() as u64;
        let part = pull.part(size)?;
        let range = part.range(size);
        let bytes = self.layer.slice(range.start as usize..range.end as usize);
        Ok(Reply::blob_part(digest, size, &part, Body::Bytes(bytes)))
    }

    async fn referrers(&self, _: &Pull, _: &Digest, artifact_type: Option<&str>) -> Answer {
        Ok(Reply::referrers(&[], artifact_type))
    }
}

/// A source behind a server on the loopback, with a client for one repository.
pub struct Served {
    /// `127.0.0.1:port`.
    pub host: String,
    /// The repository's path on this server.
    pub repository: String,
    client: reqwest::Client,
    _listener: AbortOnDropHandle<()>,
}

impl Served {
    /// Serves `source` until this is dropped. Requests are for the repository `r.example/app`.
    pub async fn start(source: impl Source) -> Self {
        oci_registry::install_crypto_provider();
        let server = Arc::new(Server::new(source, Proxy::new(7439)));
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let host = listener.local_addr().unwrap().to_string();
        let accept = tokio::spawn(async move {
            let stop = CancellationToken::new();
            let _stop_when_dropped = stop.clone().drop_guard();
            while let Ok((stream, _)) = listener.accept().await {
                tokio::spawn(server.clone().serve_connection(stream, stop.clone()));
            }
        });
        Self {
            host,
            repository: "r.example/app".into(),
            client: reqwest::Client::builder().no_proxy().build().unwrap(),
            _listener: AbortOnDropHandle::new(accept),
        }
    }

    /// Gets a path under the repository, such as `manifests/1`.
    pub async fn get(&self, path: &str) -> reqwest::Response {
        self.request(Method::GET, path).send().await.unwrap()
    }

    fn request(&self, method: Method, path: &str) -> reqwest::RequestBuilder {
        let url = format!("http://{}/v2/{}/{path}", self.host, self.repository);
        self.client.request(method, url)
    }

    /// Checks that the repository has the [`Sample`], and serves it as the protocol demands.
    pub async fn check(&self) {
        let sample = Sample::default();
        self.check_content("manifests/1", &sample.manifest).await;
        assert_eq!(
            self.get("manifests/1").await.headers()["content-type"],
            MANIFEST_TYPE
        );
        self.check_by_digest().await;
    }

    /// All of [`Self::check`] but the tag, for a source that tells only some callers what that means.
    pub async fn check_by_digest(&self) {
        let sample = Sample::default();
        let layer_path = format!("blobs/{}", sample.layer_digest());
        self.check_content(&format!("manifests/{}", sample.digest()), &sample.manifest)
            .await;
        self.check_content(&layer_path, &sample.layer).await;

        let ranged = self
            .request(Method::GET, &layer_path)
            .header("range", "bytes=5-9");
        let reply = ranged.send().await.unwrap();
        let expected = match reply.status() {
            StatusCode::PARTIAL_CONTENT => sample.layer.slice(5..10),
            _ => sample.layer.clone(),
        };
        assert!(reply.bytes().await.unwrap() == expected, "a range");

        let referrers = self.get(&format!("referrers/{}", sample.digest())).await;
        assert_eq!(
            referrers.json::<Value>().await.unwrap()["manifests"],
            json!([])
        );

        let other = Digest::of("other");
        for path in [format!("blobs/{other}"), format!("manifests/{other}")] {
            let reply = self.get(&path).await;
            assert_eq!(reply.status(), StatusCode::NOT_FOUND, "{path}");
            let body: Value = reply.json().await.unwrap();
            assert!(body["errors"][0]["code"].is_string(), "{path}");
        }
    }

    async fn check_content(&self, path: &str, content: &Bytes) {
        for method in [Method::HEAD, Method::GET] {
            let reply = self.request(method.clone(), path).send().await.unwrap();
            assert_eq!(reply.status(), StatusCode::OK, "{method} {path}");
            let headers = reply.headers();
            assert_eq!(
                headers["docker-content-digest"],
                Digest::of(content).as_str()
            );
            assert_eq!(headers["content-length"], content.len().to_string());
            let body = reply.bytes().await.unwrap();
            assert!(method == Method::HEAD || body == content, "{path}");
        }
    }
}

/// Checks a source that has the [`Sample`] as `r.example/app:1`.
pub async fn check_source(source: impl Source) {
    Served::start(source).await.check().await;
}

/// The request for an image's manifest that a proxy relays for a rewritten name, with its token.
pub fn proxied_pull(image: &kuik_core::ImageRef, token: Option<&str>) -> Pull {
    let mut pull = Pull::manifest(image.repo(), &image.reference());
    pull.is_mirrored = false;
    pull.request.bearer_token = token.map(Into::into);
    pull
}
