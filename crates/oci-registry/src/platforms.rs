//! Which platforms an image runs on.

use kuik_core::{Platform, Reference, content::ImageContent};
use serde::Deserialize;

use crate::{Content, Descriptor, Error, MAX_MANIFEST_BYTES, MAX_NESTING, Manifest, Remote};

/// How many manifests are fetched to learn the platforms of one image.
const MAX_LOOKUPS: usize = 16;

impl Remote {
    /// Finds the manifest for each platform of an image.
    pub async fn content(&self, root: Manifest) -> Result<ImageContent, Error> {
        let mut found = ImageContent::bare(root.digest.clone());
        let mut pending = vec![(root, 0)];
        let mut lookups = 0;
        while let Some((manifest, depth)) = pending.pop() {
            let children = match manifest.content {
                Content::Index(children) => children,
                Content::Image { config, .. } => {
                    match self.platform_in(&config).await? {
                        Some(platform) => found.platforms.push((platform, manifest.digest)),
                        None => found.without_platform.push(manifest.digest),
                    }
                    continue;
                }
            };
            for child in children {
                if child.attests().is_some() {
                    continue;
                }
                let digest = child.descriptor.digest;
                if let Some(platform) = child.platform {
                    found.platforms.push((platform, digest));
                    continue;
                }
                // The index does not say, so the child itself must.
                lookups += 1;
                if lookups > MAX_LOOKUPS || depth >= MAX_NESTING {
                    let index = manifest.digest;
                    return Err(Error::Unreadable(format!(
                        "{index} has too many entries without a platform, or nests too deep"
                    )));
                }
                let nested = self.manifest(&Reference::Digest(digest)).await?;
                pending.push((nested, depth + 1));
            }
        }
        Ok(found)
    }

    /// The platform in an image's configuration. An artifact has none, nor has an image that `crane
    /// append` began.
    async fn platform_in(&self, config: &Descriptor) -> Result<Option<Platform>, Error> {
        #[derive(Deserialize)]
        struct Config {
            os: String,
            architecture: String,
            variant: Option<String>,
        }

        let config =
            serde_json::from_slice::<Config>(&self.whole_blob(config, MAX_MANIFEST_BYTES).await?);
        let config = config.ok().filter(|config| !config.architecture.is_empty());
        Ok(config.map(|config| {
            Platform::new(&config.os, &config.architecture, config.variant.as_deref())
        }))
    }

    /// Downloads a blob of at most `limit` bytes into memory.
    pub async fn whole_blob(
        &self,
        descriptor: &Descriptor,
        limit: usize,
    ) -> Result<Vec<u8>, Error> {
        let Descriptor { digest, size, .. } = descriptor;
        if *size > limit as u64 {
            return Err(Error::Unreadable(format!(
                "the blob {digest} is larger than the limit of {} MiB",
                limit >> 20
            )));
        }
        let mut blob = self.blob(digest, Some(*size)).await?;
        let mut bytes = Vec::with_capacity(*size as usize);
        while let Some(chunk) = blob.chunk().await? {
            bytes.extend_from_slice(&chunk);
        }
        Ok(bytes)
    }
}
