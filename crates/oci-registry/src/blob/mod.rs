//! Blob downloads that cannot end well with the wrong bytes.

mod bytes;

use ::bytes::Bytes;
use futures::Stream;
use kuik_core::{Digest, Hasher};
use reqwest::{Method, header::CONTENT_LENGTH};

pub use self::bytes::BlobBytes;
use crate::{Error, Remote, RequestKind, reply::header};

/// A blob being downloaded.
///
/// The last chunk is held back until the digest has been checked, so whoever has received every
/// byte has the right ones.
pub struct Blob {
    bytes: BlobBytes,
    digest: Digest,
    hasher: Hasher,
    /// The latest chunk, which is given out once another has come, or the digest has been checked.
    held: Option<Bytes>,
}

impl Remote {
    /// Starts a download. With a `size`, any other length is an error.
    pub async fn blob(&self, digest: &Digest, size: Option<u64>) -> Result<Blob, Error> {
        Ok(Blob {
            bytes: BlobBytes::whole(self, digest, size).await?,
            digest: digest.clone(),
            hasher: digest.hasher(),
            held: None,
        })
    }

    /// The length of a blob, if the registry tells it.
    #[tracing::instrument(
        name = "registry.blob_size",
        skip_all,
        fields(repository = %self.repo, %digest),
    )]
    pub async fn blob_size(&self, digest: &Digest) -> Result<Option<u64>, Error> {
        let request = self.request(Method::HEAD, &format!("blobs/{digest}"))?;
        match self.open(RequestKind::Blob, &request).await {
            Ok(reply) => Ok(header(&reply, CONTENT_LENGTH).and_then(|length| length.parse().ok())),
            Err(error) if error.is_transient() => Err(error),
            Err(_) => Ok(self.blob(digest, None).await?.size()),
        }
    }
}

impl Blob {
    /// The length, where the caller or the registry gave it.
    pub fn size(&self) -> Option<u64> {
        self.bytes.blob_size()
    }

    /// The next bytes, or `None` once all have been given and found right.
    pub async fn chunk(&mut self) -> Result<Option<Bytes>, Error> {
        while let Some(chunk) = self.bytes.chunk().await? {
            self.hasher.update(&chunk);
            if let Some(earlier) = self.held.replace(chunk) {
                return Ok(Some(earlier));
            }
        }
        ensure_digest(self.hasher.clone(), &self.digest)?;
        Ok(self.held.take())
    }

    /// The chunks as a stream.
    pub fn into_stream(self) -> impl Stream<Item = Result<Bytes, Error>> + Send {
        futures::stream::try_unfold(self, |mut blob| async {
            Ok(blob.chunk().await?.map(|chunk| (chunk, blob)))
        })
    }
}

/// Fails unless `hasher` has been given the content that `expected` names.
pub fn ensure_digest(hasher: Hasher, expected: &Digest) -> Result<(), Error> {
    let actual = hasher.finish();
    if actual == *expected {
        return Ok(());
    }
    Err(Error::Corrupt {
        expected: expected.clone(),
        cause: format!("its digest is {actual}"),
    })
}
