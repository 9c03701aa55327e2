//! Finds out from nodes what an image consists of.

use std::{collections::BTreeMap, time::Duration};

use bytes::Bytes;
use jiff::Timestamp;
use kuik_core::{Digest, ImageRef, Platform, Reference, Repo, record::Record};
use oci_registry::{Child, GatherError, Manifest};
use parking_lot::Mutex;

use super::{Peer, first_success};

const MANIFEST_DEADLINE: Duration = Duration::from_secs(10);

/// An image's record, and the bytes of its manifests.
pub struct Described {
    pub record: Record,
    pub manifests: Vec<(Digest, Bytes)>,
}

/// A manifest, with the position of the first of `peers` to send it.
pub async fn manifest_from_any(
    peers: &[Peer],
    repo: &Repo,
    digest: &Digest,
) -> Option<(usize, Manifest)> {
    let reference = &Reference::Digest(digest.clone());
    let mut attempts = Vec::new();
    for peer in peers {
        attempts.push(async move {
            let log = |error: &_| tracing::debug!(node = %peer.node, %error, "no {digest} there");
            peer.manifest(repo, reference).await.inspect_err(log).ok()
        });
    }
    first_success(attempts, MANIFEST_DEADLINE).await
}

/// Lists what lies below `root` for `platforms`. A node holds only its own platform, so a manifest
/// that `fetch` cannot get is recorded as skipped.
pub async fn describe<F: Future<Output = Option<Manifest>>>(
    image: &ImageRef,
    root: Manifest,
    platforms: &[Platform],
    fetch: impl Fn(Digest) -> F,
) -> Result<Described, GatherError> {
    let mut record = Record::new(image.clone(), root.digest.clone(), Timestamp::now());
    let is_wanted = |child: &Child| {
        child.attests().is_none() && platforms.iter().any(|platform| child.serves(platform))
    };
    let choose = |children: Vec<Child>| children.into_iter().partition(is_wanted);

    let lacking = Mutex::new(BTreeMap::new());
    let fetch_child = |child: Child| {
        let fetching = fetch(child.descriptor.digest.clone());
        let lacking = &lacking;
        async move {
            let manifest = fetching.await;
            if manifest.is_none() {
                let platform = child.platform.map(|platform| platform.to_string());
                lacking.lock().insert(child.descriptor.digest, platform);
            }
            Ok(manifest)
        }
    };
    let manifests = oci_registry::gather(&mut record, root, choose, fetch_child).await?;
    record.skipped.extend(lacking.into_inner());
    Ok(Described { record, manifests })
}
