//! The last step of a fill, which stores the image's attachments once the image itself is there.

use std::sync::Arc;

use futures::StreamExt;
use kuik_core::{
    Digest,
    record::{Attached, Record},
};
use oci_registry::{Remote, attachments::Discovery};

use super::{Fetched, Fill, is_same_image};
use crate::{
    fill::{FillError, attached, manifests::Manifests, resolve::Resolved},
    store::{PinnedImage, Trust},
};

impl Fill<'_> {
    /// Stores the image with its attachments. If some cannot be downloaded, it is stored with the
    /// rest.
    pub(super) async fn attach(
        &mut self,
        source: &Manifests<'_>,
        bare: Resolved,
        discovery: Discovery,
        earlier: &Attached,
    ) -> Result<Fetched, FillError> {
        let remote = &source.remote;
        let wanted = &discovery.attached;
        let (whole, failure) =
            attached::include(source, bare.clone(), wanted, earlier, |_| true).await;
        let flaw = discovery.unsettled.or(failure).map(FillError::from);
        let error = match self.store_variant(whole, remote).await {
            Ok(image) => return Ok(Fetched { image, flaw }),
            Err(error) => error,
        };

        let index = &self.store.index;
        let is_stored = |blob: &Digest| index.trust(blob, remote.repo()) == Trust::Yes;
        let (part, _) = attached::include(source, bare, wanted, earlier, is_stored).await;
        let image = self.store_variant(part, remote).await?;
        // A blob that upstream has lost will not come back.
        let flaw = if error.is_not_found() {
            flaw
        } else {
            Some(error)
        };
        Ok(Fetched { image, flaw })
    }

    /// Brings the content of one record into the store, unless that very record is there already.
    async fn store_variant(
        &mut self,
        resolved: Resolved,
        remote: &Remote,
    ) -> Result<Arc<PinnedImage>, FillError> {
        let begun = self.leases.iter().map(|lease| lease.pinned.clone());
        for known in self.complete_copy().into_iter().chain(begun) {
            if known.has_all_blobs() && is_same_record(&known, &resolved.record) {
                return Ok(known);
            }
        }

        // Every download runs to its end, so that one failure costs no other attachment.
        let pinned = self.begin(resolved, Some(remote)).await?;
        let outcomes: Vec<_> = self.downloads(&pinned, remote).collect().await;
        outcomes.into_iter().collect::<Result<(), _>>()?;
        Ok(pinned)
    }
}

/// Whether two records differ in nothing but their time.
fn is_same_record(stored: &Record, new: &Record) -> bool {
    is_same_image(stored, new)
        && stored.manifests == new.manifests
        && stored.attached == new.attached
}
