//! Blob downloads that resume, and that cannot end well with the wrong bytes.
//!
//! A large blob can have no deadline, so it has a least rate instead. A connection that falls below
//! it is replaced if it had been working, and ends the download if it had not.

use std::time::{Duration, Instant};

use bytes::Bytes;
use futures::Stream;
use kuik_core::{Digest, Hasher};
use reqwest::{
    Method, Response, StatusCode,
    header::{ACCEPT_RANGES, CONTENT_LENGTH, CONTENT_RANGE, HeaderValue, RANGE},
};

use tokio::time::timeout;

use crate::{
    Error, Remote, RequestKind,
    reply::{authority, header},
    retry::Pauses,
};

/// However much each attempt brings, a download is resumed at most this often.
const MAX_RESUMES: u32 = 100;

/// A download must get this much further within the remote's stall timeout.
const LEAST_BYTES: u64 = 32 << 10;

/// How one connection is keeping to the least rate.
#[derive(Default)]
struct Pace {
    /// How long it has been waited for since it last brought [`LEAST_BYTES`]. A slow reader does
    /// not count against it.
    waited: Duration,
    /// What it has brought in that time.
    bytes: u64,
    has_worked: bool,
}

/// A blob being downloaded.
///
/// The last chunk is held back until the digest has been checked, so whoever has received every
/// byte has the right ones.
pub struct Blob {
    remote: Remote,
    digest: Digest,
    size: Option<u64>,
    reply: Option<Response>,
    hasher: Hasher,
    received: u64,
    /// Bytes to discard, when a server answers a range with the whole blob.
    skip: u64,
    /// The latest chunk, which is given out once another has come, or the digest has been checked.
    held: Option<Bytes>,
    pace: Pace,
    pauses: Pauses,
    resumes: u32,
}

impl Remote {
    /// Starts a download. With a `size`, any other length is an error.
    #[tracing::instrument(
        name = "registry.blob",
        skip_all,
        fields(repository = %self.repo, %digest),
    )]
    pub async fn blob(&self, digest: &Digest, size: Option<u64>) -> Result<Blob, Error> {
        let request = self.request(Method::GET, &format!("blobs/{digest}"))?;
        let reply = self.open(RequestKind::Blob, &request).await?;
        let mut blob = Blob::new(self, digest, size.or(reply.content_length()));
        blob.reply = Some(reply);
        Ok(blob)
    }

    /// Goes on with a download of which `received` bytes have come, and have been given to `hasher`.
    /// The digest is checked over those and the rest.
    #[tracing::instrument(
        name = "registry.blob",
        skip_all,
        fields(repository = %self.repo, %digest),
    )]
    pub async fn rest_of_blob(
        &self,
        digest: &Digest,
        size: u64,
        received: u64,
        hasher: Hasher,
    ) -> Result<Blob, Error> {
        let mut blob = Blob::new(self, digest, Some(size));
        blob.received = received;
        blob.hasher = hasher;
        blob.reopen().await?;
        Ok(blob)
    }

    /// The length of a blob, if the registry tells it.
    #[tracing::instrument(
        name = "registry.blob_size",
        skip_all,
        fields(repository = %self.repo, %digest),
    )]
    pub async fn blob_size(&self, digest: &Digest) -> Result<Option<u64>, Error> {
        let request = self.request(Method::HEAD, &format!("blobs/{digest}"))?;
        match self.open(RequestKind::Blob, &request).await {
            Ok(reply) => Ok(header(&reply, CONTENT_LENGTH).and_then(|length| length.parse().ok())),
            Err(error) if error.is_transient() => Err(error),
            Err(_) => Ok(self.blob(digest, None).await?.size),
        }
    }
}

impl Blob {
    fn new(remote: &Remote, digest: &Digest, size: Option<u64>) -> Self {
        Self {
            remote: remote.clone(),
            digest: digest.clone(),
            size,
            reply: None,
            hasher: digest.hasher(),
            received: 0,
            skip: 0,
            held: None,
            pace: Pace::default(),
            pauses: remote.retry.start(),
            resumes: 0,
        }
    }

    /// The length, where the caller or the registry gave it.
    pub fn size(&self) -> Option<u64> {
        self.size
    }

    /// The next bytes, or `None` once all have been given and found right.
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
                let stalled = self.remote.stalled(RequestKind::Blob);
                if !self.pace.has_worked {
                    return Err(stalled);
                }
                self.resume(stalled).await?;
                continue;
            };
            let broken = match next {
                Ok(Some(chunk)) => match self.accept(chunk)? {
                    Some(earlier) => return Ok(Some(earlier)),
                    None => continue,
                },
                Ok(None) if self.size.is_some_and(|size| self.received < size) => {
                    Error::Interrupted {
                        host: authority(reply.url()).into(),
                        cause: "the blob ended early".into(),
                    }
                }
                Ok(None) => {
                    let actual = self.hasher.clone().finish();
                    if actual != self.digest {
                        return Err(self.corrupt(format!("its digest is {actual}")));
                    }
                    self.reply = None;
                    break;
                }
                Err(error) => Error::transport(authority(reply.url()), error),
            };
            self.resume(broken).await?;
        }
        Ok(self.held.take())
    }

    /// Takes no bandwidth until `pause` is over.
    ///
    /// A connection that is only left unread would go on filling its buffers, which can hold
    /// megabytes. So it is closed, where the server says that it can resume.
    pub async fn pause_for(&mut self, pause: impl Future<Output = ()>) -> Result<(), Error> {
        let can_resume = |reply: &mut Response| {
            reply.status() == StatusCode::PARTIAL_CONTENT
                || header(reply, ACCEPT_RANGES) == Some("bytes")
        };
        let has_closed = self.reply.take_if(can_resume).is_some();
        pause.await;
        if has_closed {
            self.reopen().await?;
        }
        Ok(())
    }

    /// The chunks as a stream.
    pub fn into_stream(self) -> impl Stream<Item = Result<Bytes, Error>> + Send {
        futures::stream::try_unfold(self, |mut blob| async {
            Ok(blob.chunk().await?.map(|chunk| (chunk, blob)))
        })
    }

    /// Takes in a chunk, and releases the one before it.
    fn accept(&mut self, mut chunk: Bytes) -> Result<Option<Bytes>, Error> {
        self.pace.bytes += chunk.len() as u64;
        if self.pace.bytes >= LEAST_BYTES {
            self.pace = Pace {
                has_worked: true,
                ..Pace::default()
            };
            self.pauses = self.remote.retry.start();
        }
        let skipped = self.skip.min(chunk.len() as u64);
        self.skip -= skipped;
        let chunk = chunk.split_off(skipped as usize);
        if chunk.is_empty() {
            return Ok(None);
        }
        self.received += chunk.len() as u64;
        if let Some(size) = self.size.filter(|size| self.received > *size) {
            return Err(self.corrupt(format!("it is longer than {size} bytes")));
        }
        self.hasher.update(&chunk);
        Ok(self.held.replace(chunk))
    }

    async fn resume(&mut self, broken: Error) -> Result<(), Error> {
        self.resumes += 1;
        if self.resumes > MAX_RESUMES {
            return Err(broken);
        }
        self.pauses.after(broken).await?;
        self.reopen().await
    }

    /// Asks for what has not come yet.
    async fn reopen(&mut self) -> Result<(), Error> {
        let mut request = self
            .remote
            .request(Method::GET, &format!("blobs/{}", self.digest))?;
        // A range that starts at the end would be refused, so at least one byte is asked for again.
        let from = self.received.saturating_sub(1);
        if let Ok(range) = HeaderValue::try_from(format!("bytes={from}-")) {
            request.headers.insert(RANGE, range);
        }
        let reply = self.remote.open(RequestKind::Blob, &request).await?;
        self.pace = Pace::default();
        let skip = first_offset(&reply).and_then(|start| self.received.checked_sub(start));
        self.skip = skip.ok_or_else(|| self.corrupt("it was resumed at the wrong place".into()))?;
        self.reply = Some(reply);
        Ok(())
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
