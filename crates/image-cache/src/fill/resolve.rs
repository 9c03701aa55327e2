//! Finds out what an image consists of, for the platforms wanted.

use std::collections::{BTreeMap, HashSet};

use bytes::Bytes;
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kuik_core::{Digest, ImageRef, Platform, Reference, text::some_of};
use oci_registry::{Child, Content, MAX_NESTING, Manifest, Remote};

use super::FillError;
use crate::store::{ManifestEntry, Record};

const MAX_MANIFESTS: usize = 256;
const MAX_MANIFEST_BYTES: usize = 16 << 20;
const MAX_BLOBS: usize = 4096;

/// An image's record, and the bytes of its manifests.
pub struct Resolved {
    pub record: Record,
    pub manifests: Vec<(Digest, Bytes)>,
}

pub async fn resolve(remote: &Remote, image: &ImageRef, platforms: &[Platform]) -> Result<Resolved, FillError> {
    let root = remote.manifest(&image.reference()).await?;
    let mut record = Record {
        image: image.clone(),
        root: root.digest.clone(),
        manifests: BTreeMap::new(),
        blobs: BTreeMap::new(),
        skipped: BTreeMap::new(),
        stored_at: Time(Timestamp::now()),
    };
    let (mut manifests, mut runnable) = (Vec::<(Digest, Bytes)>::new(), false);
    let mut pending = Vec::new();
    let mut next = Some((root, 0));
    loop {
        if let Some((Manifest { digest, media_type, bytes, content }, depth)) = next.take() {
            record
                .manifests
                .insert(digest.clone(), ManifestEntry { media_type: media_type.into(), size: bytes.len() as u64 });
            manifests.push((digest, bytes));
            match content {
                Content::Image { config, layers } => {
                    runnable = true;
                    let own = layers.into_iter().chain([config]).filter(|blob| !blob.is_foreign);
                    record.blobs.extend(own.map(|blob| (blob.digest, blob.size)));
                }
                Content::Index(children) => {
                    let (chosen, passed_over) = choose(children, platforms);
                    let label = |child: &Child| {
                        child.platform.as_ref().filter(|_| child.attests().is_none()).map(Platform::to_string)
                    };
                    record
                        .skipped
                        .extend(passed_over.iter().map(|child| (child.descriptor.digest.clone(), label(child))));
                    pending.extend(chosen.into_iter().map(|child| (child, depth + 1)));
                }
            }
        }
        check_limits(&record, &pending)?;
        let Some((child, depth)) = pending.pop() else { break };
        if !record.manifests.contains_key(&child.descriptor.digest) {
            next = match remote.manifest(&Reference::Digest(child.descriptor.digest.clone())).await {
                Ok(manifest) => Some((manifest, depth)),
                // Mirrors often leave attestations behind, and no pod needs them.
                Err(oci_registry::Error::NotFound { .. }) if child.attests().is_some() => None,
                Err(error) => return Err(error.into()),
            };
        }
    }
    record.skipped.retain(|digest, _| !record.manifests.contains_key(digest));
    if !runnable {
        let offered = Some(some_of(record.skipped.values().flatten(), 8)).filter(|offered| !offered.is_empty());
        return Err(FillError::NoPlatform { wanted: some_of(platforms, 8), offered: offered.unwrap_or("none".into()) });
    }
    Ok(Resolved { record, manifests })
}

/// Splits an index into the children for `platforms`, with their attestations, and the rest.
fn choose(children: Vec<Child>, platforms: &[Platform]) -> (Vec<Child>, Vec<Child>) {
    let is_wanted =
        |child: &Child| child.attests().is_none() && platforms.iter().any(|platform| child.serves(platform));
    let wanted: HashSet<_> =
        children.iter().filter(|child| is_wanted(child)).map(|child| child.descriptor.digest.clone()).collect();
    children.into_iter().partition(|child| is_wanted(child) || child.attests().is_some_and(|of| wanted.contains(&of)))
}

fn check_limits(record: &Record, pending: &[(Child, usize)]) -> Result<(), FillError> {
    let limit = if pending.last().is_some_and(|(_, depth)| *depth > MAX_NESTING) {
        format!("{MAX_NESTING} nested indexes")
    } else if record.manifests.len() + record.skipped.len() + pending.len() > MAX_MANIFESTS {
        format!("{MAX_MANIFESTS} manifests")
    } else if record.manifests.values().map(|entry| entry.size).sum::<u64>() > MAX_MANIFEST_BYTES as u64 {
        format!("{} MiB of manifests", MAX_MANIFEST_BYTES >> 20)
    } else if record.blobs.len() > MAX_BLOBS {
        format!("{MAX_BLOBS} blobs")
    } else {
        return Ok(());
    };
    Err(FillError::TooLarge(limit))
}
