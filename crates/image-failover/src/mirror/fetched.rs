//! Reads an image's manifests from its registry, which meters them. A copy that fails keeps those that
//! it has read, so that its retries spend none of that quota.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use bytes::Bytes;
use kuik_core::{Digest, Reference};
use oci_registry::{Error, Manifest, Remote, attachments::ManifestSource};
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// All copies together keep at most this much. Past that, a manifest is read again.
pub const KEPT_BYTES: usize = 16 << 20;

/// What the tries at one copy have read. Clones share it.
#[derive(Clone, Default)]
pub struct Fetched {
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    /// The image that the rest belongs to.
    root: Option<Digest>,
    manifests: HashMap<Digest, (Manifest, OwnedSemaphorePermit)>,
    missing: HashSet<Digest>,
}

/// An image's own repository.
pub struct Upstream {
    pub remote: Remote,
    /// A repository that is asked for manifests first.
    pub earlier_copy: Option<Remote>,
    pub fetched: Fetched,
    /// A permit for each byte that may still be kept.
    pub room: Arc<Semaphore>,
}

impl Fetched {
    /// Forgets what was read for another image than `root`.
    pub fn begin(&self, root: &Digest) {
        let mut state = self.state.lock();
        if state.root.as_ref() != Some(root) {
            *state = State {
                root: Some(root.clone()),
                ..State::default()
            };
        }
    }
}

impl Upstream {
    async fn fetch(&self, digest: &Digest) -> Result<Manifest, Error> {
        let reference = Reference::Digest(digest.clone());
        // The earlier copy only spares the registry a GET.
        if let Some(copy) = &self.earlier_copy
            && let Ok(manifest) = copy.manifest(&reference).await
        {
            return Ok(manifest);
        }
        let was_missing = self.fetched.state.lock().missing.contains(digest);
        if was_missing {
            self.remote.find(&reference).await.into_result()?;
        }
        self.remote.manifest(&reference).await
    }
}

impl ManifestSource for Upstream {
    fn remote(&self) -> &Remote {
        &self.remote
    }

    async fn get(&self, digest: &Digest) -> Result<Manifest, Error> {
        if let Some((manifest, _)) = self.fetched.state.lock().manifests.get(digest) {
            return Ok(manifest.clone());
        }
        let outcome = self.fetch(digest).await;
        let mut state = self.fetched.state.lock();
        match outcome {
            Ok(mut manifest) => {
                let bytes = manifest.bytes.len().try_into().unwrap_or(u32::MAX);
                if let Ok(room) = self.room.clone().try_acquire_many_owned(bytes) {
                    // A slice of a network buffer would keep all of that buffer in memory.
                    manifest.bytes = Bytes::copy_from_slice(&manifest.bytes);
                    state
                        .manifests
                        .insert(digest.clone(), (manifest.clone(), room));
                }
                Ok(manifest)
            }
            Err(error @ Error::NotFound { .. }) => {
                state.missing.insert(digest.clone());
                Err(naming("the manifest", digest, error))
            }
            Err(error) => Err(error),
        }
    }
}

/// Has a 404 say what it is about.
pub fn naming(kind: &str, digest: &Digest, mut error: Error) -> Error {
    if let Error::NotFound { detail, .. } = &mut error {
        *detail = format!(" for {kind} {digest}");
    }
    error
}
