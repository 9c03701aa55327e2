//! Blob downloads. A blob has one however many want it, and can be read while that runs.
//!
//! A download is a task of its own that writes to a file, and each reader follows that file at its
//! own pace. So a slow or vanishing reader neither holds it up nor makes it keep bytes in memory.
//! It stops when its last reader has left, since nothing keeps room for its blob after that. What
//! it has brought of a large blob is kept for the next one.

mod follow;
mod pacer;
mod parallel;
mod ranges;
mod spare;
mod transfer;

use std::{
    collections::{HashMap, hash_map::Entry},
    fs::File,
    sync::Arc,
};

use controller_kit::{Process, metrics::Counter};
use kuik_core::Digest;
use oci_registry::Remote;
use parking_lot::Mutex;
use tokio::sync::watch;
use tracing::Instrument;

pub use self::{follow::Download, spare::SpareConnections};
use self::{pacer::Pacer, parallel::BlobSource};
use super::{Background, FillError, Priority};
use crate::store::{IndexedImage, Store, Trust};

/// The downloads that are running. Clones share them.
#[derive(Clone)]
pub struct Downloads {
    process: Process,
    store: Arc<Store>,
    background: Arc<Background>,
    pub(super) spare: Arc<SpareConnections>,
    running: Arc<Mutex<HashMap<BlobKey, Running>>>,
    received_bytes: Counter,
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct BlobKey {
    digest: Digest,
    size: u64,
    /// A registry that stalls must not hold up the same blob from another.
    registry: String,
}

#[derive(Clone)]
struct Running {
    /// Each reader has a receiver of this.
    progress: watch::Sender<DownloadProgress>,
    /// The image that the download was started for.
    started_for: Arc<IndexedImage>,
    pacer: Arc<Pacer>,
}

/// How a caller came by a download.
#[derive(Clone, Copy, PartialEq)]
pub enum Origin {
    Started,
    Joined,
}

#[derive(Clone, Default)]
struct DownloadProgress {
    /// There is never a file if the blob turns out to be stored already.
    file: Option<Arc<File>>,
    written: u64,
    outcome: Option<Result<(), FillError>>,
}

impl Downloads {
    pub(super) fn new(
        process: Process,
        store: Arc<Store>,
        background: Arc<Background>,
        received_bytes: Counter,
    ) -> Self {
        Self {
            process,
            store,
            background,
            spare: Arc::default(),
            running: Arc::default(),
            received_bytes,
        }
    }

    /// Makes sure that a blob is stored, and proven for `image`.
    pub(super) async fn ensure(
        &self,
        image: &Arc<IndexedImage>,
        remote: &Remote,
        digest: &Digest,
        priority: Priority,
    ) -> Result<(), FillError> {
        loop {
            let mut download = self.join_or_start(image, remote, digest, priority).await?;
            match download.finished().await {
                Ok(()) => {
                    image.prove(digest);
                    return Ok(());
                }
                Err(error) if download.origin == Origin::Started => return Err(error),
                // Another image's download fails for that image's reasons, such as its credentials.
                Err(_) => {}
            }
        }
    }

    /// The download of one of `image`'s blobs. It ends at once if the blob is stored.
    pub async fn join_or_start(
        &self,
        image: &Arc<IndexedImage>,
        remote: &Remote,
        digest: &Digest,
        priority: Priority,
    ) -> Result<Download, FillError> {
        let size = image.size_of(digest).ok_or(FillError::Cancelled)?;
        let key = BlobKey {
            digest: digest.clone(),
            size,
            registry: remote.repo().registry().into(),
        };
        let (progress, started_for, origin) = {
            let mut all = self.running.lock();
            if priority == Priority::Urgent {
                // A node that asks for one layer of an image is about to ask for the others.
                for other in all.values() {
                    if other.started_for.root == image.root {
                        other.pacer.make_urgent();
                    }
                }
            }
            let (running, origin) = match all.entry(key.clone()) {
                Entry::Occupied(entry) => (entry.into_mut(), Origin::Joined),
                Entry::Vacant(entry) => {
                    let running = self.spawn(key, image.clone(), remote.clone());
                    (entry.insert(running), Origin::Started)
                }
            };
            if priority == Priority::Urgent {
                running.pacer.make_urgent();
            }
            (
                running.progress.subscribe(),
                running.started_for.clone(),
                origin,
            )
        };
        // Bytes that come with another repository's credentials are shared only if ours has them
        // too.
        if origin == Origin::Joined && started_for.trusts(remote.repo()) != Trust::Yes {
            remote.blob_size(digest).await?;
        }
        Ok(Download {
            progress,
            digest: digest.clone(),
            size,
            remote: remote.clone(),
            origin,
        })
    }

    /// How many bytes of an image's blobs have not arrived yet.
    pub fn missing_bytes(&self, image: &IndexedImage) -> u64 {
        let running = self.running.lock();
        let mut missing = 0_u64;
        for (digest, size) in image
            .blobs
            .iter()
            .filter(|(digest, _)| !image.has_proven(digest))
        {
            let key = BlobKey {
                digest: digest.clone(),
                size: *size,
                registry: image.origin().registry().into(),
            };
            let written = running
                .get(&key)
                .map_or(0, |running| running.progress.borrow().written);
            missing = missing.saturating_add(size.saturating_sub(written));
        }
        missing
    }

    fn spawn(&self, key: BlobKey, image: Arc<IndexedImage>, remote: Remote) -> Running {
        let running = Running {
            progress: watch::Sender::new(DownloadProgress::default()),
            started_for: image.clone(),
            pacer: Arc::new(Pacer::new(self.background.clone(), image.image.clone())),
        };
        let own = running.clone();
        let this = self.clone();
        let task = async move {
            let outcome = this.obtain(&key, &remote, &own).await;
            match outcome {
                Ok(()) => image.prove(&key.digest),
                // It has left the table already, and another may have taken its place.
                Err(FillError::Cancelled) => return,
                Err(_) => {}
            }
            this.running.lock().remove(&key);
            own.progress
                .send_modify(|progress| progress.outcome = Some(outcome));
        };
        self.process.spawn("download", task.in_current_span());
        running
    }

    async fn obtain(
        &self,
        key: &BlobKey,
        remote: &Remote,
        running: &Running,
    ) -> Result<(), FillError> {
        let progress = &running.progress;
        let image = &running.started_for;
        let digest = &key.digest;
        let trust = if image.has_proven(digest) {
            Trust::Yes
        } else {
            self.store.index.trust(digest, remote.repo())
        };
        if trust != Trust::No && self.store.has(digest, key.size).await? {
            if trust == Trust::IfListed {
                remote.blob_size(digest).await?;
            }
            return Ok(());
        }

        let beginning = self
            .store
            .begin_download(&image.image, remote.repo(), digest, key.size);
        let mut file = beginning.await?;
        progress.send_modify(|progress| progress.file = Some(file.incoming.file()));
        let source = BlobSource {
            remote: remote.clone(),
            digest: digest.clone(),
            size: key.size,
            pacer: running.pacer.clone(),
            store: self.store.clone(),
            spare: self.spare.clone(),
            received_bytes: self.received_bytes.clone(),
        };
        let publish = |written| progress.send_modify(|progress| progress.written = written);
        let transferred = tokio::select! {
            transferred = transfer::run(source, &mut file.incoming, publish) => transferred,
            () = self.remove_once_abandoned(key, progress) => Err(FillError::Cancelled),
        };
        match &transferred {
            Ok(()) => self.store.keep_download(digest, file).await?,
            Err(error) if error.allows_resuming() => self.store.suspend_download(file),
            Err(_) => self.store.discard_download(file).await,
        }
        transferred
    }

    /// Readers join under the same lock, so none can join a download that has been given up.
    async fn remove_once_abandoned(
        &self,
        key: &BlobKey,
        progress: &watch::Sender<DownloadProgress>,
    ) {
        loop {
            progress.closed().await;
            let mut running = self.running.lock();
            if progress.is_closed() {
                running.remove(key);
                return;
            }
        }
    }
}
