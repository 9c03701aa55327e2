//! Blob downloads. A blob has one however many want it, and can be read while that runs.
//!
//! A download is a task of its own that writes to a file, and each reader follows that file at its
//! own pace. So a slow or vanishing reader neither holds it up nor makes it keep bytes in memory.
//! It stops when its last reader has left, since nothing keeps room for its blob after that. What
//! it has brought of a large blob is kept for the next one.

use std::{
    collections::{HashMap, hash_map::Entry},
    fs::File,
    io,
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use bytes::Bytes;
use controller_kit::{Process, metrics::Counter};
use futures::{StreamExt, TryStreamExt, stream::BoxStream};
use kuik_core::{Digest, Hasher};
use oci_registry::Remote;
use oci_serve::{Body, Piece, file};
use parking_lot::Mutex;
use tokio::{sync::watch, time::sleep};
use tracing::Instrument;

use super::{Background, FillError, Priority};
use crate::{
    resume,
    store::{Incoming, IndexedImage, Store, Trust},
};

/// How often a paused download looks whether it may go on.
const PAUSE_POLL: Duration = Duration::from_millis(50);

/// The downloads that are running. Clones share them.
#[derive(Clone)]
pub struct Downloads {
    process: Process,
    store: Arc<Store>,
    background: Arc<Background>,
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
    /// Whether a node waits for it, or for its image. Otherwise it gives way to pods.
    is_urgent: Arc<AtomicBool>,
}

/// One caller's view of a download.
pub struct Download {
    progress: watch::Receiver<DownloadProgress>,
    digest: Digest,
    size: u64,
    /// The caller's own way to the blob, should the store not take it.
    remote: Remote,
    pub origin: Origin,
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
                        other.is_urgent.store(true, Relaxed);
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
                running.is_urgent.store(true, Relaxed);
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
            is_urgent: Arc::default(),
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
        let transferred = tokio::select! {
            transferred = self.transfer(key, remote, running, &mut file.incoming) => transferred,
            () = self.remove_once_abandoned(key, progress) => Err(FillError::Cancelled),
        };
        match &transferred {
            Ok(()) => self.store.keep_download(digest, file).await?,
            Err(error) if error.allows_resuming() => self.store.suspend_download(file),
            Err(_) => self.store.discard_download(file).await,
        }
        transferred
    }

    /// Brings the bytes that `incoming` lacks, and checks the whole against the digest.
    async fn transfer(
        &self,
        key: &BlobKey,
        remote: &Remote,
        running: &Running,
        incoming: &mut Incoming,
    ) -> Result<(), FillError> {
        let BlobKey { digest, size, .. } = key;
        let publish = |written| {
            running
                .progress
                .send_modify(|progress| progress.written = written)
        };
        self.pause(running).await;
        let mut blob = match incoming.length() {
            0 => remote.blob(digest, Some(*size)).await?,
            length => {
                let hasher = hash_start(incoming, digest).await?;
                let blob = remote.rest_of_blob(digest, *size, length, hasher).await?;
                // Readers get the earlier bytes only now that upstream has shown the blob again, and
                // the last byte only once the digest has been checked.
                publish(length.min(size - 1));
                blob
            }
        };
        while let Some(chunk) = blob.chunk().await? {
            let length = chunk.len() as u64;
            incoming.write(chunk).await?;
            self.received_bytes.inc_by(length);
            publish(incoming.length());

            if running.is_urgent.load(Relaxed) {
                self.background.note_urgent_chunk();
            } else if self.background.must_pause() {
                blob.pause_for(self.pause(running)).await?;
            } else {
                self.background.keep_to_limit(length).await;
            }
        }
        publish(*size);
        Ok(())
    }

    /// Waits for as long as the download is to leave the link to pods.
    async fn pause(&self, running: &Running) {
        while !running.is_urgent.load(Relaxed) && self.background.must_pause() {
            sleep(PAUSE_POLL).await;
        }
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

/// Reads what an earlier attempt has written.
async fn hash_start(incoming: &Incoming, digest: &Digest) -> io::Result<Hasher> {
    let mut hasher = digest.hasher();
    let mut chunks = pin!(file::stream(incoming.file(), 0..incoming.length()));
    while let Some(chunk) = chunks.try_next().await? {
        hasher.update(&chunk);
    }
    Ok(hasher)
}

impl Download {
    pub async fn finished(&mut self) -> Result<(), FillError> {
        self.wait_for_more_than(u64::MAX).await?;
        Ok(())
    }

    /// A body from `start` to the blob's end, which follows the file as it is written. It is `None`
    /// if nothing had to be downloaded.
    ///
    /// A failure before the first byte is returned here, in time for a status code. The registry
    /// client holds back the end of a blob until it is verified, so a corrupt one is always cut
    /// short. If only the store fails, the rest comes straight from upstream.
    pub async fn follow(mut self, start: u64) -> Result<Option<Body>, FillError> {
        let file = match self.wait_for_more_than(start).await {
            Ok(progress) => progress.file,
            Err(error) if error.is_failed_write() => {
                let whole = self.past_the_store(&error).await?;
                return Ok(Some(Body::Stream(resume::skip(whole, start).boxed())));
            }
            Err(error) => return Err(error),
        };
        let Some(file) = file else {
            return Ok(None);
        };

        let next = async |following: Option<(Self, u64)>| {
            let Some((mut download, sent)) =
                following.filter(|(download, sent)| *sent < download.size)
            else {
                return Ok(None);
            };
            match download.wait_for_more_than(sent).await {
                Ok(DownloadProgress { written, .. }) if written > sent => {
                    let piece = futures::stream::iter([Ok(Piece::Written(sent..written))]);
                    Ok(Some((piece.boxed(), Some((download, written)))))
                }
                Ok(_) => Ok(None),
                Err(error) if error.is_failed_write() => {
                    let whole = download.past_the_store(&error).await?;
                    let file = download.progress.borrow().file.clone();
                    let file = file.ok_or(FillError::Cancelled)?;
                    let rest = resume::after_file(whole, file, sent);
                    Ok(Some((rest.map_ok(Piece::Unwritten).boxed(), None)))
                }
                Err(error) => Err(error),
            }
        };
        let runs = futures::stream::try_unfold(Some((self, start)), next);
        let pieces = runs.map_err(io::Error::other::<FillError>).try_flatten();
        Ok(Some(Body::Growing(file, pieces.boxed())))
    }

    /// The blob by a request of this caller's own. The whole blob is read, since only that can be
    /// checked against the digest.
    async fn past_the_store(
        &self,
        cause: &FillError,
    ) -> Result<BoxStream<'static, io::Result<Bytes>>, FillError> {
        tracing::warn!(digest = %self.digest, "passing a blob on without storing it: {cause}");
        let blob = self.remote.blob(&self.digest, Some(self.size)).await?;
        Ok(blob.into_stream().map_err(io::Error::other).boxed())
    }

    /// Waits until more than `bytes` are written, or the download has ended.
    async fn wait_for_more_than(&mut self, bytes: u64) -> Result<DownloadProgress, FillError> {
        let has_news =
            |progress: &DownloadProgress| progress.outcome.is_some() || progress.written > bytes;
        let Ok(progress) = self.progress.wait_for(has_news).await else {
            return Err(FillError::Cancelled);
        };
        match &progress.outcome {
            // What was written before the store failed can still be read.
            Some(Err(error)) if error.is_failed_write() && progress.written > bytes => {
                Ok(progress.clone())
            }
            Some(Err(error)) => Err(error.clone()),
            Some(Ok(())) | None => Ok(progress.clone()),
        }
    }
}
