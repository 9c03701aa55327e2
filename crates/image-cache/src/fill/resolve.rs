//! Finds out what an image consists of, for the platforms wanted.

use std::collections::HashSet;

use bytes::Bytes;
use jiff::Timestamp;
use kuik_core::{Digest, record::Record, text::some_of};
use oci_registry::{Child, Manifest};
use parking_lot::Mutex;

use super::{FillError, manifests::Manifests, order::Order};

/// An image's record, and the bytes of its manifests.
#[derive(Clone)]
pub struct Resolved {
    pub record: Record,
    pub manifests: Vec<(Digest, Bytes)>,
    /// The entries of its index that attest to how a cached platform was built. No pod needs them,
    /// so they are fetched with the other attachments.
    pub build_attestations: Vec<Digest>,
}

/// Fetches the manifests below `root`, leaving out those of other platforms. A platform that
/// `stored` has is kept, although its nodes may have left.
pub async fn resolve(
    source: &Manifests<'_>,
    root: Manifest,
    order: &Order,
    stored: Option<&Record>,
) -> Result<Resolved, FillError> {
    let mut record = Record::new(order.image.clone(), root.digest.clone(), Timestamp::now());
    if source.remote.repo() != order.image.repo() {
        record.source = Some(source.remote.repo().clone());
    }

    let is_wanted = |child: &Child| {
        let is_stored =
            stored.is_some_and(|stored| stored.manifests.contains_key(&child.descriptor.digest));
        let has_node = order
            .platforms
            .iter()
            .any(|platform| child.serves(platform));
        let is_shared = order.keeps_platforms
            && stored.is_some_and(|stored| stored.covers(child.platform.as_slice()));
        child.attests().is_none() && (has_node || is_stored || is_shared)
    };
    let build_attestations = Mutex::new(Vec::new());
    let choose = |children: Vec<Child>| {
        let (wanted, passed_over): (Vec<_>, Vec<_>) = children.into_iter().partition(is_wanted);
        build_attestations
            .lock()
            .extend(attestations_of(&wanted, &passed_over));
        (wanted, passed_over)
    };
    let fetch = |child: Child| async move { source.get(&child.descriptor.digest).await.map(Some) };
    let manifests = oci_registry::gather(&mut record, root, choose, fetch).await?;

    // Every image has at least its configuration.
    if record.blobs.is_empty() {
        let mut offered = some_of(record.skipped.values().flatten(), 8);
        if offered.is_empty() {
            offered = "none".into();
        }
        return Err(FillError::NoPlatform {
            wanted: some_of(&order.platforms, 8),
            offered,
        });
    }
    Ok(Resolved {
        record,
        manifests,
        build_attestations: build_attestations.into_inner(),
    })
}

fn attestations_of(subjects: &[Child], siblings: &[Child]) -> Vec<Digest> {
    let subjects: HashSet<_> = subjects
        .iter()
        .map(|child| &child.descriptor.digest)
        .collect();
    siblings
        .iter()
        .filter(|sibling| {
            sibling
                .attests()
                .is_some_and(|subject| subjects.contains(&subject))
        })
        .map(|attestation| attestation.descriptor.digest.clone())
        .collect()
}
