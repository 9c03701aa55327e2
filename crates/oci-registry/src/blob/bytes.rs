//! The bytes of a blob, or of a part of it, over connections that are replaced when they break.
//!
//! A large blob can have no deadline, so it has a least rate instead. A connection that falls below
//! it is replaced if it had been working, and ends the download if it had not.

use std::{
    ops::Range,
    time::{Duration, Instant},
};

use bytes::Bytes;
use futures::Stream;
use kuik_core::Digest;
use reqwest::{
    Method, Response, StatusCode,
    header::{ACCEPT_RANGES, CONTENT_RANGE, HeaderValue, RANGE},
};
use tokio::time::timeout;

use crate::{
    Error, Remote, RequestKind, Retry,
    remote::LEAST_BYTES,
    reply::{authority, header},
    retry::Pauses,
};

/// However much each attempt brings, a download is resumed at most this often.
const MAX_RESUMES: u32 = 100;

/// How one connection is keeping to the least rate.
#[derive(Default)]
struct Pace {
    /// How long it has been waited for since it last brought [`LEAST_BYTES`]. A slow reader does
    /// not count against it.
    waited: Duration,
    /// What it has brought in that time.
    bytes: usize,
    has_worked: bool,
}

/// Bytes that nothing has checked against the blob's digest. Whoever has all of them does that.
pub struct BlobBytes {
    remote: Remote,
    kind: RequestKind,
    digest: Digest,
    blob_size: Option<u64>,
    /// Where in the blob the next chunk lies.
    position: u64,
    /// This is absent if all the rest of the blob is wanted.
    end: Option<u64>,
    reply: Option<Response>,
    /// Bytes to discard, when a server answers a range with the whole blob.
    skip: u64,
    pace: Pace,
    pauses: Pauses,
    resumes: u32,
}

impl Remote {
    /// Starts to download `range` of a blob of `size` bytes. This works without the registry's
    /// support for ranges too.
    pub async fn blob_bytes(
        &self,
        digest: &Digest,
        size: u64,
        range: Range<u64>,
    ) -> Result<BlobBytes, Error> {
        let mut bytes = BlobBytes::of_range(self, digest, size, range);
        bytes.open().await?;
        Ok(bytes)
    }

    /// Like [`Self::blob_bytes`], for a range that another connection could bring too.
    ///
    /// It is given up soon, also if the registry answers with the whole blob. Its failure neither
    /// pauses other requests nor counts against the registry's health.
    pub async fn parallel_range(
        &self,
        digest: &Digest,
        size: u64,
        range: Range<u64>,
    ) -> Result<BlobBytes, Error> {
        let remote = self.clone().with_retry(Retry::ONCE);
        let mut bytes = BlobBytes::of_range(&remote, digest, size, range);
        bytes.kind = RequestKind::ParallelRange;
        bytes.open().await?;
        Ok(bytes)
    }
}

impl BlobBytes {
    fn new(remote: &Remote, digest: &Digest, blob_size: Option<u64>) -> Self {
        Self {
            remote: remote.clone(),
            kind: RequestKind::Blob,
            digest: digest.clone(),
            blob_size,
            position: 0,
            end: None,
            reply: None,
            skip: 0,
            pace: Pace::default(),
            pauses: remote.retry.start(),
            resumes: 0,
        }
    }

    fn of_range(remote: &Remote, digest: &Digest, size: u64, range: Range<u64>) -> Self {
        Self {
            position: range.start,
            end: (range.end < size).then_some(range.end),
            ..Self::new(remote, digest, Some(size))
        }
    }

    pub(super) async fn whole(
        remote: &Remote,
        digest: &Digest,
        size: Option<u64>,
    ) -> Result<Self, Error> {
        let mut bytes = Self::new(remote, digest, size);
        bytes.open().await?;
        let announced = bytes.reply.as_ref().and_then(Response::content_length);
        bytes.blob_size = size.or(announced);
        Ok(bytes)
    }

    pub(super) fn blob_size(&self) -> Option<u64> {
        self.blob_size
    }

    /// Whether more is to come, and the server has said that it can send any part of that.
    pub fn accepts_ranges(&self) -> bool {
        let says_so = |reply: &Response| {
            reply.status() == StatusCode::PARTIAL_CONTENT
                || header(reply, ACCEPT_RANGES) == Some("bytes")
        };
        Some(self.position) != self.blob_size && self.reply.as_ref().is_some_and(says_so)
    }

    /// The next bytes, or `None` after the last.
    pub async fn chunk(&mut self) -> Result<Option<Bytes>, Error> {
        while let Some(reply) = &mut self.reply {
            let started = Instant::now();
            let time_left = self.remote.stall_timeout.saturating_sub(self.pace.waited);
            let next = timeout(time_left, reply.chunk()).await;
            self.pace.waited += started.elapsed();
            let is_too_slow = self.pace.waited >= self.remote.stall_timeout;
            let next = match next {
                Ok(Err(_)) if is_too_slow => None,
                next => next.ok(),
            };
            let Some(next) = next else {
                let stalled = self.remote.stalled(self.kind);
                if !self.pace.has_worked {
                    return Err(stalled);
                }
                self.resume(stalled).await?;
                continue;
            };
            let broken = match next {
                Ok(Some(chunk)) => match self.accept(chunk)? {
                    chunk if chunk.is_empty() => continue,
                    chunk => return Ok(Some(chunk)),
                },
                Ok(None) if self.blob_size.is_some_and(|size| self.position < size) => {
                    Error::Interrupted {
                        host: authority(reply.url()).into(),
                        cause: "the blob ended early".into(),
                    }
                }
                Ok(None) => {
                    self.reply = None;
                    break;
                }
                Err(error) => Error::transport(authority(reply.url()), error),
            };
            self.resume(broken).await?;
        }
        Ok(None)
    }

    /// Takes no bandwidth until `pause` is over.
    ///
    /// A connection that is only left unread would go on filling its buffers, which can hold
    /// megabytes. So it is closed, where the server says that it can resume.
    pub async fn pause_for(&mut self, pause: impl Future<Output = ()>) -> Result<(), Error> {
        if !self.accepts_ranges() {
            pause.await;
            return Ok(());
        }
        self.reply = None;
        pause.await;
        self.open().await
    }

    /// The chunks as a stream.
    pub fn into_stream(self) -> impl Stream<Item = Result<Bytes, Error>> + Send {
        futures::stream::try_unfold(self, |mut bytes| async {
            Ok(bytes.chunk().await?.map(|chunk| (chunk, bytes)))
        })
    }

    /// Takes in a chunk, and gives what is wanted of it.
    fn accept(&mut self, mut chunk: Bytes) -> Result<Bytes, Error> {
        self.pace.bytes += chunk.len();
        if self.pace.bytes >= LEAST_BYTES {
            self.pace = Pace {
                has_worked: true,
                ..Pace::default()
            };
            self.pauses = self.remote.retry.start();
        }
        let skipped = self.skip.min(chunk.len() as u64);
        self.skip -= skipped;
        let mut chunk = chunk.split_off(skipped as usize);
        if let Some(end) = self.end
            && self.position + chunk.len() as u64 >= end
        {
            chunk.truncate((end - self.position) as usize);
            self.reply = None;
        }
        self.position += chunk.len() as u64;
        if let Some(size) = self.blob_size.filter(|size| self.position > *size) {
            return Err(self.corrupt(format!("it is longer than {size} bytes")));
        }
        Ok(chunk)
    }

    async fn resume(&mut self, broken: Error) -> Result<(), Error> {
        self.resumes += 1;
        if self.resumes > MAX_RESUMES {
            return Err(broken);
        }
        self.pauses.after(broken).await?;
        self.open().await
    }

    /// Asks for what has not come yet.
    #[tracing::instrument(
        name = "registry.blob",
        skip_all,
        fields(repository = %self.remote.repo, digest = %self.digest),
    )]
    async fn open(&mut self) -> Result<(), Error> {
        let mut request = self
            .remote
            .request(Method::GET, &format!("blobs/{}", self.digest))?;
        if let Some(Ok(range)) = self.range_header().map(HeaderValue::try_from) {
            request.headers.insert(RANGE, range);
        }
        let reply = self.remote.open(self.kind, &request).await?;
        if self.kind == RequestKind::ParallelRange && reply.status() != StatusCode::PARTIAL_CONTENT
        {
            let host = authority(reply.url());
            return Err(Error::Invalid(format!(
                "{host} answers a range with the whole blob"
            )));
        }
        self.pace = Pace::default();
        let skip = first_offset(&reply).and_then(|start| self.position.checked_sub(start));
        self.skip = skip.ok_or_else(|| self.corrupt("it was resumed at the wrong place".into()))?;
        self.reply = Some(reply);
        Ok(())
    }

    fn range_header(&self) -> Option<String> {
        match self.end {
            Some(end) => Some(format!("bytes={}-{}", self.position, end.saturating_sub(1))),
            None if self.position == 0 => None,
            // A range that starts at the end would be refused, so one byte is asked for again.
            None => Some(format!("bytes={}-", self.position - 1)),
        }
    }

    fn corrupt(&self, cause: String) -> Error {
        Error::Corrupt {
            expected: self.digest.clone(),
            cause,
        }
    }
}

/// Where in the blob the body of a reply starts.
fn first_offset(reply: &Response) -> Option<u64> {
    if reply.status() != StatusCode::PARTIAL_CONTENT {
        return Some(0);
    }
    let range = header(reply, CONTENT_RANGE)?.strip_prefix("bytes ")?;
    let (first, _) = range.split_once('-')?;
    first.parse().ok()
}
