//! Where an image is read from: its own registry, or the image cache.

use std::{sync::Arc, time::Duration};

use bytes::BytesMut;
use cache_client::{cached_images, route::ImageFacts, transfer::Link};
use controller_kit::{describe, explain};
use futures::{StreamExt, TryStreamExt, stream};
use kuik_core::{
    Digest, Repo,
    record::{Record, Visibility},
    text::root_cause,
    transfer::{CONTENT_PATH, IMAGE_PATH, MAX_HEADER_BYTES, TransferHeader},
};
use oci_registry::{
    BlobRest, BlobStream, Error, MAX_MANIFEST_BYTES, Manifest, attachments::ManifestSource,
};
use registry_access::pull_secrets::PullIdentity;
use tokio::time::timeout;

use super::{
    desired::DesiredCopy,
    fetched::{Upstream, naming},
    shared::Shared,
};

/// How long the cache may be silent.
const TIMEOUT: Duration = Duration::from_secs(30);

pub enum Origin {
    Registry(Box<Upstream>),
    Cache(Box<CachedImage>),
}

impl Origin {
    pub async fn manifest(&self, digest: &Digest) -> Result<Manifest, Error> {
        match self {
            Self::Registry(upstream) => upstream.get(digest).await,
            Self::Cache(cached) => cached.manifest(digest).await,
        }
    }

    /// A blob from `offset` on, or from its start. The mirror checks the whole against its digest.
    pub async fn blob(&self, digest: &Digest, size: u64, offset: u64) -> Result<BlobRest, Error> {
        let named = |error| naming("the blob", digest, error);
        let (start, chunks) = match self {
            // A blob that is read whole is checked here too, so that a corrupt one is blamed on its origin.
            Self::Registry(upstream) if offset == 0 => {
                let blob = upstream.remote.blob(digest, Some(size)).await;
                (0, blob.map_err(named)?.into_stream().boxed())
            }
            Self::Registry(upstream) => {
                let rest = upstream.remote.blob_bytes(digest, size, offset..size).await;
                (offset, rest.map_err(named)?.into_stream().boxed())
            }
            Self::Cache(cached) => (0, cached.content(digest).await?),
        };
        Ok(BlobRest { start, chunks })
    }

    /// The repository that has the blobs, unless they come from the cache.
    pub fn repo(&self) -> Option<&Repo> {
        match self {
            Self::Registry(upstream) => Some(upstream.remote.repo()),
            Self::Cache(_) => None,
        }
    }
}

/// An image that the cache exports.
pub struct CachedImage {
    link: Arc<Link>,
    pub record: Record,
}

impl CachedImage {
    /// An export gives any image, so this first makes sure that the cache would serve it to one of
    /// its users. The error says why there is none.
    pub async fn open(shared: &Shared, desired: &DesiredCopy) -> Result<Self, String> {
        let objects =
            cached_images::of_repository(&shared.process.client, desired.origin.repo()).await;
        let objects = objects.map_err(|error| describe(&error))?;
        let objects = objects.ok_or("it is not installed")?;
        let facts = objects
            .iter()
            .filter_map(ImageFacts::of)
            .find(|facts| facts.image == desired.origin && facts.is_ready)
            .ok_or("it does not have the image")?;

        let link = shared.link_to_cache().await?;
        let image = desired.origin.to_string();
        let reading = async {
            let json = get(&link, IMAGE_PATH, &[("image", &image)]).await?;
            read_whole(json, MAX_HEADER_BYTES).await
        };
        let json = reading.await.map_err(|error| error.to_string())?;
        let TransferHeader { record, .. } = serde_json::from_slice(&json)
            .map_err(|error| format!("its record is invalid: {error}"))?;

        if record.is_unconfirmed() {
            return Err("its copy came from a node, and no registry has confirmed it".into());
        }

        let nobody = PullIdentity {
            namespace: "".into(),
            service_account: None,
            secrets: Vec::new(),
        };
        let mut identities = desired.identities.iter();
        let is_served = identities.any(|identity| {
            facts.is_served_to(identity.as_deref().unwrap_or(&nobody)) == Some(true)
        });
        // The status may lag behind the store, and not yet say that the image is private.
        let is_known = record.visibility == Visibility::Public || facts.access.is_some();
        if !is_served || !is_known {
            return Err("the image is private, and no pull secret of its pods is accepted".into());
        }
        Ok(Self { link, record })
    }

    async fn content(&self, digest: &Digest) -> Result<BlobStream, Error> {
        let image = self.record.image.to_string();
        let query = [("image", image.as_str()), ("digest", digest.as_str())];
        get(&self.link, CONTENT_PATH, &query).await
    }

    async fn manifest(&self, digest: &Digest) -> Result<Manifest, Error> {
        let bytes = read_whole(self.content(digest).await?, MAX_MANIFEST_BYTES).await?;
        if digest.of_same_algorithm(&bytes) != *digest {
            return Err(Error::Corrupt {
                expected: digest.clone(),
                cause: "the image cache has sent other bytes".into(),
            });
        }
        let entry = self.record.manifests.get(digest);
        let media_type = entry.map(|entry| &*entry.media_type);
        Manifest::parse(digest.clone(), media_type, bytes.freeze())
    }
}

fn broken(cause: String) -> Error {
    Error::Interrupted {
        host: "the image cache".into(),
        cause,
    }
}

async fn get(link: &Link, path: &str, query: &[(&str, &str)]) -> Result<BlobStream, Error> {
    let stalled = |_| broken("it stalled".into());
    let reply = timeout(TIMEOUT, link.get(path, query))
        .await
        .map_err(stalled)?;
    let reply = reply.map_err(|error| Error::Invalid(explain(&error)))?;
    let chunks = stream::try_unfold(reply, move |mut reply| async move {
        let chunk = timeout(TIMEOUT, reply.chunk()).await.map_err(stalled)?;
        let chunk = chunk.map_err(|error| broken(root_cause(&error.without_url())))?;
        Ok(chunk.map(|chunk| (chunk, reply)))
    });
    Ok(chunks.boxed())
}

async fn read_whole(mut chunks: BlobStream, limit: usize) -> Result<BytesMut, Error> {
    let mut bytes = BytesMut::new();
    while let Some(chunk) = chunks.try_next().await? {
        if bytes.len() + chunk.len() > limit {
            return Err(broken(format!("it is longer than {} MiB", limit >> 20)));
        }
        bytes.extend_from_slice(&chunk);
    }
    Ok(bytes)
}
