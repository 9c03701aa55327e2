//! Manifests and indexes, in OCI and Docker v2 form. Their bytes are kept exactly as they came.

use std::collections::HashMap;

use bytes::Bytes;
use kuik_core::{Digest, Platform, Reference, text::shorten};
use oci_spec::image as oci;
use reqwest::{
    Method, Response,
    header::{ACCEPT, CONTENT_LENGTH, CONTENT_TYPE, HeaderName, HeaderValue},
};
use serde::Deserialize;

use crate::{
    Error, Finding, Remote, RequestKind,
    reply::{header, read_body},
    transport::Request,
};

/// The largest manifest or index that is read.
pub const MAX_MANIFEST_BYTES: usize = 4 << 20;
/// How many indexes may lie above an image's manifest.
pub const MAX_NESTING: usize = 4;

/// The media type of an OCI index.
pub const OCI_INDEX: &str = "application/vnd.oci.image.index.v1+json";
const OCI_MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";
const DOCKER_LIST: &str = "application/vnd.docker.distribution.manifest.list.v2+json";
const DOCKER_MANIFEST: &str = "application/vnd.docker.distribution.manifest.v2+json";
const MEDIA_TYPES: [&str; 4] = [OCI_INDEX, OCI_MANIFEST, DOCKER_LIST, DOCKER_MANIFEST];
const CONTENT_DIGEST: HeaderName = HeaderName::from_static("docker-content-digest");

/// A manifest or an index, checked against its digest.
#[derive(Clone, Debug)]
pub struct Manifest {
    /// Its address.
    pub digest: Digest,
    /// One of the four OCI and Docker media types.
    pub media_type: &'static str,
    /// What the registry sent.
    pub bytes: Bytes,
    /// What it refers to.
    pub content: Content,
}

/// What the reply to a HEAD says of a manifest.
#[derive(Clone, Debug)]
pub struct ManifestHead {
    /// Its address.
    pub digest: Digest,
    /// One of the four OCI and Docker media types, if the registry has named one.
    pub media_type: Option<&'static str>,
    /// Its length, if the registry has told it.
    pub size: Option<u64>,
}

/// What a manifest refers to.
#[derive(Clone, Debug)]
pub enum Content {
    /// Other manifests.
    Index(Vec<Child>),
    /// Blobs.
    Image {
        /// The image's configuration.
        config: Descriptor,
        /// Its layers, the lowest first.
        layers: Vec<Descriptor>,
    },
}

/// A pointer to content.
#[derive(Clone, Debug)]
pub struct Descriptor {
    /// What it is.
    pub media_type: String,
    /// Its address.
    pub digest: Digest,
    /// Its length.
    pub size: u64,
    /// Whether runtimes fetch it from a URL of its own, as for Windows base layers.
    pub is_foreign: bool,
    /// Its annotations.
    pub annotations: HashMap<String, String>,
}

/// An entry of an index.
#[derive(Clone, Debug)]
pub struct Child {
    /// The manifest.
    pub descriptor: Descriptor,
    /// What it runs on. Without one it is offered to every platform.
    pub platform: Option<Platform>,
}

impl Child {
    /// Whether a node of `platform` could choose it.
    pub fn serves(&self, platform: &Platform) -> bool {
        self.platform
            .as_ref()
            .is_none_or(|offered| platform.accepts(offered))
    }

    /// The sibling that this entry attests to, if it is a build attestation.
    pub fn attests(&self) -> Option<Digest> {
        self.descriptor
            .annotations
            .get("vnd.docker.reference.digest")?
            .parse()
            .ok()
    }
}

impl TryFrom<oci::Descriptor> for Descriptor {
    type Error = String;

    fn try_from(raw: oci::Descriptor) -> Result<Self, String> {
        Ok(Self {
            media_type: raw.media_type().to_string(),
            digest: raw
                .digest()
                .as_ref()
                .parse()
                .map_err(|error| format!("{error}"))?,
            size: raw.size(),
            is_foreign: raw.urls().as_ref().is_some_and(|urls| !urls.is_empty()),
            annotations: raw.annotations().clone().unwrap_or_default(),
        })
    }
}

impl Manifest {
    /// Reads `bytes`. The body's own media type wins over `content_type`, and its shape stands in
    /// for both.
    pub fn parse(digest: Digest, content_type: Option<&str>, bytes: Bytes) -> Result<Self, Error> {
        let message =
            |why: &str| format!("the manifest {digest} is unusable: {}", shorten(why, 200));
        match parse_content(content_type, &bytes) {
            Ok((media_type, content)) => Ok(Self {
                digest,
                media_type,
                bytes,
                content,
            }),
            Err(Unusable::Schema1) => Err(Error::Unreadable(message(
                "Docker schema 1 is not supported; push the image again with a current tool",
            ))),
            Err(Unusable::Malformed(why)) => Err(Error::Invalid(message(&why))),
        }
    }

    /// Whether runtimes fetch one of its layers from a URL of that layer's own.
    pub fn has_foreign_layers(&self) -> bool {
        match &self.content {
            Content::Image { layers, .. } => layers.iter().any(|layer| layer.is_foreign),
            Content::Index(_) => false,
        }
    }
}

enum Unusable {
    Schema1,
    Malformed(String),
}

impl From<String> for Unusable {
    fn from(why: String) -> Self {
        Self::Malformed(why)
    }
}

fn parse_content(
    content_type: Option<&str>,
    bytes: &[u8],
) -> Result<(&'static str, Content), Unusable> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Body {
        schema_version: Option<u32>,
        media_type: Option<String>,
        manifests: Option<Vec<oci::Descriptor>>,
        config: Option<oci::Descriptor>,
        layers: Option<Vec<oci::Descriptor>>,
    }

    let body: Body = serde_json::from_slice(bytes).map_err(|error| error.to_string())?;
    if body.schema_version == Some(1) {
        return Err(Unusable::Schema1);
    }
    let content = match (body.manifests, body.config) {
        (Some(children), None) => {
            let children = children.into_iter().map(parse_child);
            Content::Index(children.collect::<Result<_, String>>()?)
        }
        (None, Some(config)) => {
            let layers = body.layers.unwrap_or_default().into_iter();
            Content::Image {
                layers: layers
                    .map(TryInto::try_into)
                    .collect::<Result<_, String>>()?,
                config: config.try_into()?,
            }
        }
        _ => {
            return Err(Unusable::Malformed(
                "it must have either `manifests` or `config`".into(),
            ));
        }
    };
    let in_header = content_type.and_then(|value| value.split(';').next());
    let stated = body.media_type.as_deref().or(in_header).map(str::trim);
    let media_type = match (&content, stated) {
        (Content::Index(_), Some(DOCKER_LIST)) => DOCKER_LIST,
        (Content::Index(_), _) => OCI_INDEX,
        (Content::Image { .. }, Some(DOCKER_MANIFEST)) => DOCKER_MANIFEST,
        (Content::Image { .. }, _) => OCI_MANIFEST,
    };
    Ok((media_type, content))
}

fn parse_child(raw: oci::Descriptor) -> Result<Child, String> {
    let platform = raw.platform().as_ref().map(|platform| {
        let os = platform.os().to_string();
        let architecture = platform.architecture().to_string();
        Platform::new(&os, &architecture, platform.variant().as_deref())
    });
    Ok(Child {
        descriptor: raw.try_into()?,
        platform,
    })
}

impl Remote {
    /// Downloads a manifest or an index.
    #[tracing::instrument(
        name = "registry.manifest",
        skip_all,
        fields(repository = %self.repo, %reference),
    )]
    pub async fn manifest(&self, reference: &Reference) -> Result<Manifest, Error> {
        self.spare_quota()?;
        let request = self.manifest_request(Method::GET, reference)?;
        let kind = RequestKind::ManifestGet;
        let attempt = || async {
            let reply = self.send(kind, &request).await?;
            self.within_deadline(kind, read_manifest(reply, reference))
                .await
        };
        self.retrying(attempt).await
    }

    /// Asks by HEAD alone, which registries do not count as a pull. Gives `None` if the reply names
    /// no digest.
    #[tracing::instrument(
        name = "registry.digest",
        skip_all,
        fields(repository = %self.repo, %reference),
    )]
    pub async fn head(&self, reference: &Reference) -> Result<Option<ManifestHead>, Error> {
        let request = self.manifest_request(Method::HEAD, reference)?;
        let reply = self.open(RequestKind::ManifestHead, &request).await?;
        let Some(digest) = announced_digest(&reply) else {
            return Ok(None);
        };
        if matches!(reference, Reference::Digest(asked_for) if *asked_for != digest) {
            return Ok(None);
        }
        let content_type = header(&reply, CONTENT_TYPE);
        Ok(Some(ManifestHead {
            digest,
            media_type: MEDIA_TYPES
                .into_iter()
                .find(|known| content_type == Some(known)),
            size: header(&reply, CONTENT_LENGTH).and_then(|length| length.parse().ok()),
        }))
    }

    /// Whether the registry has `reference`, and under which digest. Like containerd, this believes
    /// the answer to a HEAD, and sends a GET only where HEAD is of no use.
    pub async fn find(&self, reference: &Reference) -> Finding<Digest> {
        match self.head(reference).await {
            Ok(Some(head)) => Finding::Present(head.digest),
            Err(error @ Error::NotFound { .. }) => Finding::Absent(error),
            Err(error) if error.is_transient() || error.is_refusal() => Finding::Unknown(error),
            Ok(None) | Err(_) => self
                .manifest(reference)
                .await
                .map(|manifest| manifest.digest)
                .into(),
        }
    }

    /// The digest that `reference` has now: by HEAD, or else by GET.
    pub async fn digest(&self, reference: &Reference) -> Result<Digest, Error> {
        match self.head(reference).await {
            Ok(Some(head)) => Ok(head.digest),
            Err(error) if error.is_transient() => Err(error),
            // A refusal of HEAD comes in every status, and only a GET has a body that says why.
            Ok(None) | Err(_) => Ok(self.manifest(reference).await?.digest),
        }
    }

    fn manifest_request(&self, method: Method, reference: &Reference) -> Result<Request, Error> {
        let mut request = self.request(method, &format!("manifests/{reference}"))?;
        if let Ok(accepted) = HeaderValue::try_from(MEDIA_TYPES.join(", ")) {
            request.headers.insert(ACCEPT, accepted);
        }
        Ok(request)
    }
}

async fn read_manifest(reply: Response, reference: &Reference) -> Result<Manifest, Error> {
    let content_type = header(&reply, CONTENT_TYPE).map(str::to_owned);
    let expected = match reference {
        Reference::Digest(digest) => Some(digest.clone()),
        Reference::Tag(_) => announced_digest(&reply),
    };
    let bytes = read_body(reply, MAX_MANIFEST_BYTES, "manifest").await?;
    let actual = match &expected {
        Some(expected) => expected.of_same_algorithm(&bytes),
        None => Digest::of(&bytes),
    };
    // A signed schema 1 manifest never hashes to its digest. Parsing first gives it its own
    // message.
    let manifest = match Manifest::parse(actual.clone(), content_type.as_deref(), bytes) {
        // Without a digest that they match, the bytes could be a proxy's web page.
        Err(Error::Invalid(why)) if expected.as_ref() == Some(&actual) => {
            return Err(Error::Unreadable(why));
        }
        parsed => parsed?,
    };
    match expected.filter(|expected| *expected != actual) {
        Some(expected) => Err(Error::Corrupt {
            expected,
            cause: format!("its digest is {actual}"),
        }),
        None => Ok(manifest),
    }
}

fn announced_digest(reply: &Response) -> Option<Digest> {
    header(reply, CONTENT_DIGEST)?.parse().ok()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn parse(content_type: Option<&str>, body: serde_json::Value) -> Result<Manifest, Error> {
        Manifest::parse(Digest::of(""), content_type, body.to_string().into())
    }

    #[test]
    fn the_media_type_comes_from_the_body_then_the_header_then_the_shape() {
        let media_type = |header, body| parse(header, body).unwrap().media_type;
        assert_eq!(
            media_type(
                Some(OCI_INDEX),
                json!({"mediaType": DOCKER_LIST, "manifests": []})
            ),
            DOCKER_LIST
        );
        let with_charset = format!("{DOCKER_LIST}; charset=utf-8");
        assert_eq!(
            media_type(Some(&with_charset), json!({"manifests": []})),
            DOCKER_LIST
        );
        let config = json!({"mediaType": "a/b", "digest": Digest::of(""), "size": 0});
        assert_eq!(
            media_type(
                Some("text/plain"),
                json!({"config": config, "layers": null})
            ),
            OCI_MANIFEST
        );
    }

    #[test]
    fn unusable_manifests_say_why() {
        let bad_digest = json!({"config": {"mediaType": "a/b", "digest": "md5:00", "size": 0}});
        for (body, why) in [
            (json!({"schemaVersion": 1}), "schema 1"),
            (json!({}), "either"),
            (bad_digest, "digest"),
        ] {
            assert!(
                parse(None, body).unwrap_err().to_string().contains(why),
                "{why}"
            );
        }
    }
}
