//! Reads a download while it runs.

use std::{io, ops::Range};

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream::BoxStream};
use kuik_core::Digest;
use oci_registry::Remote;
use oci_serve::{Body, Piece};
use tokio::sync::watch;

use super::{DownloadProgress, Origin};
use crate::{fill::FillError, resume};

type Chunks = BoxStream<'static, io::Result<Bytes>>;

/// One caller's view of a download.
pub struct Download {
    pub(super) progress: watch::Receiver<DownloadProgress>,
    pub(super) digest: Digest,
    pub(super) size: u64,
    /// The caller's own way to the blob, should the store not take it.
    pub(super) remote: Remote,
    pub origin: Origin,
}

impl Download {
    pub async fn finished(&mut self) -> Result<(), FillError> {
        self.wait_for_more_than(u64::MAX).await?;
        Ok(())
    }

    /// A body of these bytes, which follows the file as it is written. It is `None` if nothing had
    /// to be downloaded.
    ///
    /// A failure before the blob's first byte is returned here, in time for a status code. The last
    /// byte is held back until the blob is verified, so nobody gets all of a corrupt one. If only
    /// the store fails, the rest comes straight from upstream.
    pub async fn follow(mut self, range: Range<u64>) -> Result<Option<Body>, FillError> {
        let Range { start, end } = range;
        let file = match self.wait_for_more_than(0).await {
            Ok(progress) => progress.file,
            Err(error) if error.is_failed_write() => {
                let chunks = self.past_the_store(&error, start..end).await?;
                return Ok(Some(Body::Stream(chunks)));
            }
            Err(error) => return Err(error),
        };
        let Some(file) = file else {
            return Ok(None);
        };

        let next = move |following: Option<(Self, u64)>| async move {
            let Some((mut download, sent)) = following.filter(|(_, sent)| *sent < end) else {
                return Ok(None);
            };
            match download.wait_for_more_than(sent).await {
                Ok(DownloadProgress { written, .. }) if written > sent => {
                    let ready = written.min(end);
                    let piece = futures::stream::iter([Ok(Piece::Written(sent..ready))]);
                    Ok(Some((piece.boxed(), Some((download, ready)))))
                }
                Ok(_) => Ok(None),
                Err(error) if error.is_failed_write() => {
                    let rest = download.rest_of(start..end, sent, &error).await?;
                    Ok(Some((rest.map_ok(Piece::Unwritten).boxed(), None)))
                }
                Err(error) => Err(error),
            }
        };
        let runs = futures::stream::try_unfold(Some((self, start)), next);
        let pieces = runs.map_err(io::Error::other::<FillError>).try_flatten();
        Ok(Some(Body::Growing(file, pieces.boxed())))
    }

    /// What follows `sent` in `range`, for a reader that has had the bytes before it from the file.
    async fn rest_of(
        &self,
        range: Range<u64>,
        sent: u64,
        cause: &FillError,
    ) -> Result<Chunks, FillError> {
        if range != (0..self.size) {
            return self.past_the_store(cause, sent..range.end).await;
        }
        let whole = self.past_the_store(cause, range).await?;
        let file = self.progress.borrow().file.clone();
        let file = file.ok_or(FillError::Cancelled)?;
        Ok(resume::after_file(whole, file, sent).boxed())
    }

    /// The bytes by a request of this caller's own.
    async fn past_the_store(
        &self,
        cause: &FillError,
        range: Range<u64>,
    ) -> Result<Chunks, FillError> {
        tracing::warn!(digest = %self.digest, "passing a blob on without storing it: {cause}");
        Ok(resume::from_registry(&self.remote, &self.digest, self.size, range).await?)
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
