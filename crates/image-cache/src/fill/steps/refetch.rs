//! The step before upstream is asked what the image is: making do with what the store knows of it.

use std::sync::Arc;

use kuik_core::{Reference, record::Record};
use oci_registry::Remote;
use withdrawals::refuse_withdrawn;

use super::Fill;
use crate::{fill::FillError, store::PinnedImage};

impl Fill<'_> {
    /// Stores what can be had even if upstream has lost the image's name.
    ///
    /// A damaged image's content is asked for by digest. An image that is named by its digest is
    /// taken from a stored tag that has it.
    pub(super) async fn refetch(&self, remote: &Remote) -> Result<(), FillError> {
        let salvageable = match self.store.image(&self.order.image) {
            Some(stored) if self.store.is_intact(&stored) => None,
            Some(damaged) => Some(damaged),
            None => self.copy_of_stored_tag(),
        };
        let Some(pinned) = salvageable else {
            return Ok(());
        };
        refuse_withdrawn(self.withdrawals().of_record(&pinned))?;

        let lease = self.store.lease(pinned.clone()).await?;
        for (digest, described) in &pinned.manifests {
            if !self.store.has(digest, described.size).await? {
                let manifest = remote.manifest(&Reference::Digest(digest.clone())).await?;
                self.store.put(digest, manifest.bytes).await?;
            }
        }
        self.download(&pinned, remote).await?;
        self.stop_if_deleted().await?;
        self.store.commit(&lease).await?;
        Ok(())
    }

    fn copy_of_stored_tag(&self) -> Option<Arc<PinnedImage>> {
        let image = &self.order.image;
        let digest = image.digest()?;
        let candidates = self.store.index.with_manifest(image.repo(), digest);
        let tag = candidates
            .iter()
            .filter_map(|candidate| self.store.image(&candidate.image))
            .find(|tag| tag.root == *digest && self.store.is_intact(tag))?;

        let copy = self.store.index.pin(Record {
            image: image.clone(),
            ..tag.record().clone()
        });
        copy.prove_all();
        Some(copy)
    }
}
