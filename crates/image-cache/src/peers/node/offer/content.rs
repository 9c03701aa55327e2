//! Serves the node's images from containerd's own files.

use std::{fs::File, sync::Arc};

use controller_kit::metrics::Counter;
use kuik_core::{Digest, Reference, Repo, bounded::Limit};
use oci_registry::{MAX_MANIFEST_BYTES, Manifest};
use oci_serve::{Answer, Body, Pull, Reply, Source, file::blocking};

use super::Holdings;

const MAX_MANIFEST: Limit = Limit::kibibytes(MAX_MANIFEST_BYTES as u64 >> 10);

/// It serves whoever asks, so it belongs behind [`super::AuthorizedContent`].
pub struct NodeContent {
    pub holdings: Arc<Holdings>,
    pub sent_bytes: Counter,
}

/// Gives `None` for a file that is gone, or is no manifest.
pub(super) async fn read_manifest(holdings: &Holdings, digest: &Digest) -> Option<Manifest> {
    let path = holdings.file(digest);
    let read = move || MAX_MANIFEST.read(File::open(path)?);
    let log = |error: &_| tracing::debug!(%error, "{digest} is not offered");
    let bytes = blocking(read).await.inspect_err(log).ok()?;
    Manifest::parse(digest.clone(), None, bytes.into()).ok()
}

/// Our own requests name their registry, and so can mean only one repository.
pub(super) fn repo_of(pull: &Pull) -> &Repo {
    &pull.candidate_repos[0]
}

impl Source for NodeContent {
    async fn manifest(&self, pull: &Pull, reference: &Reference) -> Answer {
        let repo = repo_of(pull);
        let digest = match reference {
            Reference::Digest(digest) => Some(digest.clone()),
            Reference::Tag(_) => self.holdings.digest_of_tag(&repo.image(reference.clone())),
        };
        if let Some(digest) = digest
            && !self.holdings.roots_with(repo, &digest).is_empty()
            && let Some(manifest) = read_manifest(&self.holdings, &digest).await
        {
            return Ok(Reply::manifest(
                &digest,
                manifest.media_type,
                manifest.bytes,
            ));
        }
        Err(pull.unknown().into())
    }

    async fn blob(&self, pull: &Pull, digest: &Digest) -> Answer {
        let repo = repo_of(pull);
        let is_fresh = self.holdings.sharing_of(repo, digest).is_some();
        if !is_fresh && self.holdings.roots_with(repo, digest).is_empty() {
            return Err(pull.unknown().into());
        }
        let path = self.holdings.file(digest);
        let opening = blocking(move || {
            let file = File::open(path)?;
            Ok((file.metadata()?.len(), file))
        });
        // The runtime may have removed the image since the last scan.
        let (size, file) = opening.await.map_err(|_| pull.unknown())?;
        let part = pull.part(size)?;
        let range = part.range(size);
        if !pull.is_head() {
            self.sent_bytes.inc_by(range.end - range.start);
        }
        let body = Body::File(Arc::new(file), range);
        Ok(Reply::blob_part(digest, size, &part, body))
    }

    /// A runtime keeps no signatures.
    async fn referrers(&self, _: &Pull, _: &Digest, artifact_type: Option<&str>) -> Answer {
        Ok(Reply::referrers(&[], artifact_type))
    }
}
