//! Whether a node could pull all of an image, told without downloading its layers.
//!
//! A tag that answers proves little. A copy may have been cut short, and a registry may show
//! manifests while its storage is down.

use std::collections::BTreeMap;

use futures::{StreamExt, TryStreamExt, stream};
use kuik_core::{Digest, Platform, Reference, content::ImageContent};

use crate::{Content, Error, Manifest, Remote};

const BLOBS_AT_ONCE: usize = 8;

impl Manifest {
    /// The size of each blob that a node downloads from the registry. An index has none.
    pub fn blob_sizes(&self) -> BTreeMap<Digest, u64> {
        let Content::Image { config, layers } = &self.content else {
            return BTreeMap::new();
        };
        layers
            .iter()
            .chain([config])
            .filter(|blob| !blob.is_foreign)
            .map(|blob| (blob.digest.clone(), blob.size))
            .collect()
    }
}

impl Remote {
    /// Succeeds if the registry serves each of these blobs.
    pub async fn check_blobs(&self, sizes: &BTreeMap<Digest, u64>) -> Result<(), Error> {
        let checks: Vec<_> = sizes
            .iter()
            .map(|(digest, size)| self.check_blob(digest, *size))
            .collect();
        let answers = stream::iter(checks).buffered(BLOBS_AT_ONCE);
        answers.try_collect().await
    }

    /// Gives what the image consists of, if it has something for one of `platforms` and the registry
    /// serves all that it has for them.
    pub async fn check_image(
        &self,
        reference: &Reference,
        platforms: &[Platform],
    ) -> Result<ImageContent, Error> {
        let root = self.summary(reference).await?;
        let content = &root.content;
        let manifests = content.manifests_for(platforms).map_err(|mismatch| {
            Error::Invalid(format!("{reference} of {}: {mismatch}", self.repo))
        })?;
        for digest in manifests {
            let image = if *digest == content.digest {
                root.clone()
            } else {
                self.summary(&Reference::Digest(digest.clone())).await?
            };
            self.check_blobs(&image.blob_sizes).await?;
        }
        Ok(content.clone())
    }

    async fn check_blob(&self, digest: &Digest, size: u64) -> Result<(), Error> {
        if self.blob_size(digest).await? == Some(size) {
            return Ok(());
        }
        // Not every server tells the length in its reply to a HEAD, so a download is begun.
        match self.blob(digest, None).await?.size() {
            Some(length) if length != size => Err(Error::Corrupt {
                expected: digest.clone(),
                cause: format!("it has {length} bytes, and not {size}"),
            }),
            _ => Ok(()),
        }
    }
}
