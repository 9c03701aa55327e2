//! Blob downloads: one for each digest however many want it, readable while it runs.
//!
//! A download is a task of its own that writes to a file, and each reader follows that file at its own pace. So a
//! slow or vanishing reader neither holds it up nor makes it keep bytes in memory.

use std::{collections::HashMap, fs::File, sync::Arc};

use bytes::Bytes;
use futures::Stream;
use kuik_core::Digest;
use oci_registry::Remote;
use parking_lot::Mutex;
use tokio::sync::{mpsc, watch};
use tracing::Instrument;

use super::FillError;
use crate::store::{Store, blocking, read};

/// How many chunks from the network may wait for the disk.
const QUEUED_CHUNKS: usize = 4;

#[derive(Clone)]
pub struct Downloads {
    store: Arc<Store>,
    running: Arc<Mutex<HashMap<(Digest, u64), Download>>>,
}

/// A view of one download.
#[derive(Clone)]
pub struct Download(watch::Receiver<Progress>);

#[derive(Clone, Default)]
struct Progress {
    file: Option<Arc<File>>,
    written: u64,
    outcome: Option<Result<(), FillError>>,
}

impl Downloads {
    pub fn new(store: Arc<Store>) -> Self {
        Self { store, running: Arc::default() }
    }

    /// Makes sure that a blob is stored.
    pub async fn ensure(&self, remote: &Remote, digest: &Digest, size: u64) -> Result<(), FillError> {
        loop {
            let Some((download, is_ours)) = self.join_or_start(remote, digest, size) else { return Ok(()) };
            match download.finished().await {
                // Another image's download fails for that image's reasons, such as its credentials.
                Err(_) if !is_ours => {}
                outcome => return outcome,
            }
        }
    }

    /// The download of a blob and whether this call began it, or `None` if the blob is stored.
    pub fn join_or_start(&self, remote: &Remote, digest: &Digest, size: u64) -> Option<(Download, bool)> {
        let key = (digest.clone(), size);
        let mut running = self.running.lock();
        if let Some(download) = running.get(&key) {
            return Some((download.clone(), false));
        }
        if self.store.disk.size(digest) == Some(size) {
            return None;
        }
        let (progress, receiver) = watch::channel(Progress::default());
        running.insert(key.clone(), Download(receiver.clone()));
        let (this, remote) = (self.clone(), remote.clone());
        let task = async move {
            let outcome = this.download(&remote, &key.0, size, progress.clone()).await;
            this.running.lock().remove(&key);
            progress.send_modify(|progress| progress.outcome = Some(outcome));
        };
        tokio::spawn(task.in_current_span());
        Some((Download(receiver), true))
    }

    async fn download(
        &self,
        remote: &Remote,
        digest: &Digest,
        size: u64,
        progress: watch::Sender<Progress>,
    ) -> Result<(), FillError> {
        let (store, name) = (self.store.clone(), digest.clone());
        let mut incoming = blocking(move || store.disk.begin(&name, size)).await?;
        let reader = Arc::new(incoming.reader()?);
        progress.send_modify(|progress| progress.file = Some(reader));

        let (sender, mut receiver) = mpsc::channel::<Bytes>(QUEUED_CHUNKS);
        let receive = async move {
            let mut blob = remote.blob(digest, Some(size)).await?;
            while let Some(chunk) = blob.chunk().await? {
                sender.send(chunk).await.map_err(|_| FillError::Cancelled)?;
            }
            Ok::<_, FillError>(())
        };
        let write = async move {
            let mut chunks = Vec::new();
            while receiver.recv_many(&mut chunks, QUEUED_CHUNKS).await > 0 {
                let (batch, mut file) = (std::mem::take(&mut chunks), incoming);
                let length: usize = batch.iter().map(Bytes::len).sum();
                incoming =
                    blocking(move || batch.iter().try_for_each(|chunk| file.write(chunk)).map(|()| file)).await?;
                progress.send_modify(|progress| progress.written += length as u64);
            }
            Ok::<_, FillError>(incoming)
        };
        let (received, written) = tokio::join!(receive, write);
        let incoming = written?;
        received?;
        Ok(blocking(move || incoming.finish()).await?)
    }
}

impl Download {
    async fn wait(&mut self, until: impl Fn(&Progress) -> bool) -> Result<Progress, FillError> {
        let progress = self.0.wait_for(|progress| progress.outcome.is_some() || until(progress)).await;
        let progress = progress.map_err(|_| FillError::Cancelled)?.clone();
        progress.outcome.clone().unwrap_or(Ok(())).map(|()| progress)
    }

    pub async fn finished(mut self) -> Result<(), FillError> {
        self.wait(|_| false).await.map(drop)
    }

    /// The blob's bytes as they arrive. A failure before the first byte is returned here, in time for a status code.
    ///
    /// The registry client holds back the end of a blob until it is verified, so a corrupt one is always cut short.
    pub async fn follow(
        mut self,
        size: u64,
    ) -> Result<impl Stream<Item = Result<Bytes, FillError>> + Send + use<>, FillError> {
        self.wait(|progress| progress.written > 0).await?;
        Ok(futures::stream::try_unfold((self, 0), move |(mut download, offset)| async move {
            if offset >= size {
                return Ok(None);
            }
            let Progress { file, written, .. } = download.wait(|progress| progress.written > offset).await?;
            let file = file.filter(|_| written > offset).ok_or(FillError::Cancelled)?;
            let bytes = read::chunk(&file, offset..written).await?;
            let next = offset + bytes.len() as u64;
            Ok(Some((bytes, (download, next))))
        }))
    }
}
