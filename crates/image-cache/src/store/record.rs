//! The stored description of one image. Its JSON is part of the store's format.

use std::{collections::BTreeMap, sync::Arc};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kuik_core::{Digest, ImageRef, Platform};
use serde::{Deserialize, Serialize};

use super::Described;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Record {
    pub image: ImageRef,
    /// What the image's name resolves to.
    pub root: Digest,
    pub manifests: BTreeMap<Digest, ManifestEntry>,
    /// Configurations and layers, with their sizes.
    pub blobs: BTreeMap<Digest, u64>,
    /// Children of an index that were not fetched, with the platform that they were passed over for.
    pub skipped: BTreeMap<Digest, Option<String>>,
    pub stored_at: Time,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ManifestEntry {
    pub media_type: Arc<str>,
    pub size: u64,
}

/// What a digest is to an image.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Role {
    Manifest,
    Blob,
    Skipped,
}

impl Record {
    /// Every file that the image needs, with its size.
    pub fn content(&self) -> impl Iterator<Item = (&Digest, u64)> {
        let manifests = self.manifests.iter().map(|(digest, entry)| (digest, entry.size));
        manifests.chain(self.blobs.iter().map(|(digest, size)| (digest, *size)))
    }

    pub(super) fn entries(&self) -> impl Iterator<Item = (Role, &Digest, Described)> {
        let manifests = self.manifests.iter().map(|(digest, entry)| {
            (Role::Manifest, digest, Described { media_type: Some(entry.media_type.clone()), size: entry.size })
        });
        let blobs = self.blobs.iter().map(|(digest, &size)| (Role::Blob, digest, Described { media_type: None, size }));
        let skipped =
            self.skipped.keys().map(|digest| (Role::Skipped, digest, Described { media_type: None, size: 0 }));
        manifests.chain(blobs).chain(skipped)
    }

    /// Whether everything that upstream offered for `platforms` was fetched.
    pub fn covers(&self, platforms: &[Platform]) -> bool {
        let mut passed_over = self.skipped.values().flatten().filter_map(|platform| platform.parse().ok());
        !passed_over.any(|offered| platforms.iter().any(|wanted| wanted.accepts(&offered)))
    }
}
