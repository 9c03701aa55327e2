//! Gets a fill its manifests with as few GETs as it can, since those are what registries meter.

use std::collections::HashMap;

use kuik_core::{Digest, ImageRef, Reference};
use oci_registry::{Error, Manifest, Remote, attachments::ManifestSource};
use parking_lot::Mutex;

use crate::store::{Store, Trust};

/// The manifests of one image's repository: from this fill's memory, the store, or else upstream.
pub struct Manifests<'a> {
    store: &'a Store,
    image: &'a ImageRef,
    pub remote: Remote,
    seen: Mutex<HashMap<Digest, Manifest>>,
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

    /// What the image's name stands for now, if a HEAD tells.
    pub async fn root_digest(&self) -> Result<Option<Digest>, Error> {
        match self.remote.head(&self.image.reference()).await {
            Ok(head) => Ok(head.map(|head| head.digest)),
            Err(error @ Error::NotFound { .. }) => Err(error),
            Err(error) if error.is_transient() => Err(error),
            // Only the reply to a GET has a body that says why.
            Err(_) => Ok(None),
        }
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
    pub async fn known(&self, digest: &Digest) -> Option<Manifest> {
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
