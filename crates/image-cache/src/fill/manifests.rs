//! Gets a fill its manifests with as few GETs as it can, since those are what registries meter.

use std::collections::HashMap;

use kuik_core::{Digest, ImageRef, Reference};
use oci_registry::{Error, Manifest, Quota, Remote, attachments::ManifestSource};
use parking_lot::Mutex;

use super::FillError;
use crate::store::{Store, Trust};

/// The manifests of one image's repository: from this fill's memory, the store, or else upstream.
pub struct Manifests<'a> {
    store: &'a Store,
    image: &'a ImageRef,
    pub remote: Remote,
    seen: Mutex<HashMap<Digest, Manifest>>,
}

/// Whether a fill may use the last of a registry's quota.
#[derive(Clone, Copy, PartialEq)]
pub enum QuotaUse {
    All,
    /// It leaves the reserve to pods, at a registry that is known to have a quota.
    LeaveReserve,
}

impl<'a> Manifests<'a> {
    pub fn new(store: &'a Store, image: &'a ImageRef, remote: Remote) -> Self {
        Self {
            store,
            image,
            remote,
            seen: Mutex::default(),
        }
    }

    /// What the image's name stands for now. Upstream is always asked for this.
    pub async fn root(&self, quota_use: QuotaUse) -> Result<Manifest, FillError> {
        let reference = self.image.reference();
        // With nothing stored of the repository a HEAD cannot spare the GET, but it tells the quota.
        if quota_use == QuotaUse::LeaveReserve || self.store.index.has_repo(self.image.repo()) {
            match self.remote.head(&reference).await {
                Ok(Some(head)) => {
                    if let Some(manifest) = self.known(&head.digest).await {
                        return Ok(manifest);
                    }
                }
                Err(error @ Error::NotFound { .. }) => return Err(error.into()),
                Err(error) if error.is_transient() => return Err(error.into()),
                // Only the reply to a GET has a body that says why.
                Ok(None) | Err(_) => {}
            }
        }

        if quota_use == QuotaUse::LeaveReserve
            && let Some(quota) = self.remote.quota().filter(|quota| Quota::is_low(*quota))
        {
            return Err(FillError::QuotaLow(quota));
        }
        Ok(self.remote.manifest(&reference).await?)
    }

    pub async fn get(&self, digest: &Digest) -> Result<Manifest, Error> {
        if let Some(manifest) = self.known(digest).await {
            return Ok(manifest);
        }
        let manifest = self
            .remote
            .manifest(&Reference::Digest(digest.clone()))
            .await?;
        self.seen.lock().insert(digest.clone(), manifest.clone());
        Ok(manifest)
    }

    /// A store that fails here only costs a request to upstream.
    async fn known(&self, digest: &Digest) -> Option<Manifest> {
        if let Some(manifest) = self.seen.lock().get(digest) {
            return Some(manifest.clone());
        }

        let owners = self.store.index.with_manifest(self.image.repo(), digest);
        let owner = owners
            .iter()
            .find(|owner| owner.trusts(self.remote.repo()) == Trust::Yes)?;
        let media_type = &owner.manifests.get(digest)?.media_type;
        let warn = |error: &_| tracing::warn!(%error, "cannot read {digest} from the store");
        let bytes = self.store.manifest(digest).await.inspect_err(warn).ok()??;
        Manifest::parse(digest.clone(), Some(media_type), bytes).ok()
    }
}

impl ManifestSource for Manifests<'_> {
    fn remote(&self) -> &Remote {
        &self.remote
    }

    fn get(&self, digest: &Digest) -> impl Future<Output = Result<Manifest, Error>> + Send {
        Manifests::get(self, digest)
    }
}
