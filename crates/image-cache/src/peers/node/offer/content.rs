//! Serves the node's images from containerd's own files.

use std::{fs::File, sync::Arc};

use controller_kit::metrics::Counter;
use kuik_core::{Digest, Reference, Repo, bounded::Limit};
use oci_registry::{MAX_MANIFEST_BYTES, Manifest};
use oci_serve::{Answer, Body, Pull, Reply, Source, file::blocking};

use super::Holdings;

const MAX_MANIFEST: Limit = Limit::kibibytes(MAX_MANIFEST_BYTES as u64 >> 10);

/// It serves whoever asks, so it belongs behind the [gate](super::Gate).
pub struct NodeContent {
    pub holdings: Arc<Holdings>,
    pub sent_bytes: Counter,
}

/// Gives `None` for a file that is gone, or is no manifest.
pub(super) async fn read_manifest(holdings: &Holdings, digest: &Digest) -> Option<Manifest> {
    let path = holdings.file(digest);
    let read = move || MAX_MANIFEST.read(File::open(path)?);
    let bytes = blocking(read).await.ok()?;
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

#[cfg(test)]
mod tests {
    use kuik_core::rewrite::Proxy;
    use oci_serve::testing::{Sample, check_source};

    use super::*;
    use crate::peers::node::offer::holdings::{HeldImage, Inventory};

    #[tokio::test]
    async fn a_nodes_content_is_served_as_the_protocol_demands() {
        let directory = tempfile::tempdir().unwrap();
        std::fs::create_dir_all(directory.path().join("blobs/sha256")).unwrap();
        let holdings = Arc::new(Holdings::new(directory.path().into()));
        let sample = Sample::default();
        // The suite asks for "other", which the node has a file of for some other image.
        for bytes in [&sample.manifest[..], &sample.layer[..], b"other"] {
            std::fs::write(holdings.file(&Digest::of(bytes)), bytes).unwrap();
        }
        let held = HeldImage {
            root: sample.digest(),
            content: [sample.digest(), sample.layer_digest()].into(),
        };
        holdings.replace(Inventory::new(
            [(sample.digest(), Arc::new(held))].into(),
            &[("r.example/app:1".into(), sample.digest())],
            &Proxy::new(7439),
        ));
        check_source(NodeContent {
            holdings,
            sent_bytes: Counter::default(),
        })
        .await;
    }
}
