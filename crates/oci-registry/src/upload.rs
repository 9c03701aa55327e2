//! Blob uploads that stream, and that resume where the registry has got to.
//!
//! A blob that the repository has is not sent, nor is one that the registry can mount from another.
//! A large one goes in chunks, because some registries drop an upload whose request breaks off, and
//! keep one that fails between requests. A registry that takes no chunks gets it in one request.

use std::{io, pin::pin, time::Duration};

use bytes::Bytes;
use futures::{StreamExt, future::BoxFuture, stream::BoxStream};
use kuik_core::{Digest, Repo};
use reqwest::{
    Method, Response, StatusCode,
    header::{CONTENT_LENGTH, CONTENT_RANGE, CONTENT_TYPE, HeaderValue, LOCATION, RANGE},
};
use tokio::{sync::mpsc, time::timeout};
use url::Url;

use crate::{
    Error, Finding, Remote, RequestKind,
    access::Access,
    reply::header,
    transport::{Body, Request},
};

/// ECR takes chunks of 5 to 20 MiB.
const CHUNK_BYTES: u64 = 16 << 20;
/// However much each attempt brings, an upload is resumed at most this often.
const MAX_RESUMES: u32 = 100;
/// A registry may hash and move a whole blob before it answers. It gets another second for each so
/// many bytes.
const BYTES_FINISHED_PER_SECOND: u64 = 10 << 20;

/// Bytes of a blob. A stream must end with an error if it stalls.
pub type BlobStream = BoxStream<'static, Result<Bytes, Error>>;

/// The bytes of a blob from some offset to its end.
pub struct BlobRest {
    /// The offset of the first byte. It may lie before the one that was asked for.
    pub start: u64,
    /// The bytes.
    pub chunks: BlobStream,
}

/// Which side of a push has failed.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum PushError {
    /// The content could not be read.
    #[error(transparent)]
    Read(Error),
    /// The registry did not take it.
    #[error(transparent)]
    Write(Error),
    /// The registry has answered the start of an upload with 404, as one does that takes a push only
    /// into a repository that has been created.
    #[error(transparent)]
    NoRepository(Error),
}

/// How a repository has come to have a blob.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pushed {
    /// It had it before.
    AlreadyThere,
    /// The registry had it in another repository.
    Mounted,
    /// It was sent.
    Uploaded,
}

impl Remote {
    /// Gives the repository a blob. `holder` is a repository of the same registry that may have it.
    ///
    /// `open` is given the offset of the next byte to send. It is called only if bytes must be sent, and
    /// again if the upload has to go back. The registry checks the whole against `digest`.
    #[tracing::instrument(
        name = "registry.push_blob",
        skip_all,
        fields(repository = %self.repo, %digest),
    )]
    pub async fn push_blob<'a>(
        &self,
        digest: &Digest,
        size: u64,
        holder: Option<&Repo>,
        open: impl Fn(u64) -> BoxFuture<'a, Result<BlobRest, Error>> + Send + Sync,
    ) -> Result<Pushed, PushError> {
        let pusher = self.with_access(Access::Push);
        if pusher
            .has_blob(digest, size)
            .await
            .map_err(PushError::Write)?
        {
            return Ok(Pushed::AlreadyThere);
        }
        let mut location = None;
        if let Some(holder) = holder {
            match pusher.mount(digest, holder).await {
                Ok(reply) if reply.status() == StatusCode::CREATED => return Ok(Pushed::Mounted),
                // A registry that cannot mount the blob begins an upload instead.
                Ok(reply) => location = pusher.location_in(&reply).ok(),
                Err(error) if error.is_transient() => return Err(PushError::Write(error)),
                // The credential may have no right to read the other repository.
                Err(_) => {}
            }
        }
        let upload = Upload {
            remote: &pusher,
            digest,
            size,
            takes_chunks: size > CHUNK_BYTES,
            location,
            offset: 0,
            reader: Reader::new(&open),
        };
        upload.run().await?;
        Ok(Pushed::Uploaded)
    }

    async fn has_blob(&self, digest: &Digest, size: u64) -> Result<bool, Error> {
        let request = self.request(Method::HEAD, &format!("blobs/{digest}"))?;
        let length = match self.open(RequestKind::Blob, &request).await {
            Ok(reply) => Ok(header(&reply, CONTENT_LENGTH).and_then(|length| length.parse().ok())),
            // ECR Public refuses every HEAD of a blob, so a download is begun.
            Err(Error::Unauthorized { .. }) => {
                self.blob(digest, None).await.map(|blob| blob.size())
            }
            Err(error) => Err(error),
        };
        let found = Finding::from(length).into_answer()?;
        Ok(found.is_some_and(|length| length.is_none_or(|length| length == size)))
    }

    async fn mount(&self, digest: &Digest, holder: &Repo) -> Result<Response, Error> {
        let mut request = self.new_upload()?;
        request
            .url
            .query_pairs_mut()
            .append_pair("mount", digest.as_str())
            .append_pair("from", holder.path());
        let mounter = self.with_access(Access::Mount(holder.clone()));
        mounter.open(RequestKind::Write, &request).await
    }

    fn new_upload(&self) -> Result<Request, Error> {
        let mut request = self.request(Method::POST, "blobs/uploads/")?;
        // Some proxies refuse a POST that states no length.
        request.headers.insert(CONTENT_LENGTH, 0.into());
        Ok(request)
    }

    /// Where an upload goes on, and how many of its bytes the registry has, if it tells. Otherwise
    /// the upload begins anew.
    async fn progress_at(&self, location: Url) -> Option<(Url, u64)> {
        let request = Request::new(Method::GET, location);
        let reply = self.open(RequestKind::Write, &request).await.ok()?;
        let (_first, last) = header(&reply, RANGE)?.split_once('-')?;
        let offset = last.parse::<u64>().ok()?.checked_add(1)?;
        Some((self.location_in(&reply).unwrap_or(request.url), offset))
    }

    /// Where the next request of an upload goes.
    fn location_in(&self, reply: &Response) -> Result<Url, Error> {
        let Some(location) = header(reply, LOCATION) else {
            let registry = self.repo.registry();
            return Err(Error::Invalid(format!(
                "{registry} has named no place for the upload"
            )));
        };
        self.client.transport.follow(reply.url(), location)
    }
}

struct Upload<'a, 'f> {
    remote: &'a Remote,
    digest: &'a Digest,
    size: u64,
    takes_chunks: bool,
    /// Where the next request goes, once the registry has begun the upload.
    location: Option<Url>,
    /// How many bytes the registry has.
    offset: u64,
    reader: Reader<'a, 'f>,
}

impl Upload<'_, '_> {
    async fn run(mut self) -> Result<(), PushError> {
        let mut pauses = self.remote.retry.start();
        let mut furthest = 0;
        let mut resumes = 0;
        loop {
            let error = match self.send_the_rest().await {
                Err(PushError::Write(error)) if resumes < MAX_RESUMES => error,
                outcome => return outcome,
            };
            resumes += 1;
            if self.takes_chunks && self.location.is_some() && may_refuse_chunks(&error) {
                self.takes_chunks = false;
                self.start_over();
                continue;
            }
            if self.offset > furthest {
                furthest = self.offset;
                pauses = self.remote.retry.start();
            }
            pauses.after(error).await.map_err(PushError::Write)?;

            // The request that failed may have been the last, with only its reply lost.
            let has_blob = self.remote.has_blob(self.digest, self.size).await;
            if has_blob.map_err(PushError::Write)? {
                return Ok(());
            }
            self.catch_up().await;
        }
    }

    async fn send_the_rest(&mut self) -> Result<(), PushError> {
        let mut location = match self.location.clone() {
            Some(location) => location,
            None => self.begin().await.map_err(|error| match error {
                Error::NotFound { .. } => PushError::NoRepository(error),
                _ => PushError::Write(error),
            })?,
        };
        while self.takes_chunks && self.offset < self.size {
            let end = self.size.min(self.offset + CHUNK_BYTES);
            let mut request = Request::new(Method::PATCH, location);
            if let Ok(range) = HeaderValue::try_from(format!("{}-{}", self.offset, end - 1)) {
                request.headers.insert(CONTENT_RANGE, range);
            }
            let reply = self.send_up_to(end, request).await?;
            location = self.remote.location_in(&reply).map_err(PushError::Write)?;
            self.location = Some(location.clone());
            self.offset = end;
        }
        location
            .query_pairs_mut()
            .append_pair("digest", self.digest.as_str());
        let last = Request::new(Method::PUT, location);
        self.send_up_to(self.size, last).await.map(drop)
    }

    async fn begin(&mut self) -> Result<Url, Error> {
        let request = self.remote.new_upload()?;
        let reply = self.remote.open(RequestKind::Write, &request).await?;
        let location = self.remote.location_in(&reply)?;
        self.location = Some(location.clone());
        Ok(location)
    }

    fn start_over(&mut self) {
        self.location = None;
        self.offset = 0;
    }

    /// Goes on from what the registry says that it has, or else from the start.
    async fn catch_up(&mut self) {
        let progress = match self.location.take() {
            Some(location) if self.takes_chunks => self.remote.progress_at(location).await,
            _ => None,
        };
        match progress {
            // The range `0-0` stands for no byte as well as for one, so it is of no use.
            Some((location, offset)) if (2..=self.size).contains(&offset) => {
                self.location = Some(location);
                self.offset = offset;
            }
            _ => self.start_over(),
        }
    }

    /// Sends `request` with the bytes from the offset up to `end`, while they are read.
    async fn send_up_to(&mut self, end: u64, mut request: Request) -> Result<Response, PushError> {
        let remote = self.remote;
        let stalled = || PushError::Write(remote.stalled(RequestKind::Write));
        if self.offset < end {
            let seeking = self.reader.seek(self.offset);
            seeking.await.map_err(PushError::Read)?;
        }

        let (sender, mut receiver) = mpsc::channel::<io::Result<Bytes>>(1);
        let body = futures::stream::poll_fn(move |context| receiver.poll_recv(context));
        request.body = Some(Body::streamed(reqwest::Body::wrap_stream(body)));
        let octets = HeaderValue::from_static("application/octet-stream");
        request.headers.insert(CONTENT_TYPE, octets);
        let mut left = end - self.offset;
        request.headers.insert(CONTENT_LENGTH, left.into());

        let reader = &mut self.reader;
        let feeding = async move {
            while left > 0 {
                let piece = reader.next(left).await.map_err(PushError::Read)?;
                left -= piece.len() as u64;
                match timeout(remote.stall_timeout, sender.send(Ok(piece))).await {
                    Ok(Ok(())) => {}
                    // The request has ended early, and its outcome tells why.
                    Ok(Err(_)) => break,
                    Err(_) => return Err(stalled()),
                }
            }
            Ok(())
        };
        let mut sending = pin!(remote.send(RequestKind::Write, &request));
        tokio::select! {
            biased;
            fed = feeding => fed?,
            reply = &mut sending => return reply.map_err(PushError::Write),
        }
        let finishing = Duration::from_secs(self.size / BYTES_FINISHED_PER_SECOND);
        match timeout(remote.stall_timeout.saturating_add(finishing), sending).await {
            Ok(reply) => reply.map_err(PushError::Write),
            Err(_) => Err(stalled()),
        }
    }
}

/// Registries that take no chunks say so with many a status, such as 400, 404, 405 or 416.
fn may_refuse_chunks(error: &Error) -> bool {
    !error.is_transient() && !error.is_refusal()
}

type Opener<'a, 'f> = dyn Fn(u64) -> BoxFuture<'f, Result<BlobRest, Error>> + Send + Sync + 'a;

/// Reads a blob from any offset.
struct Reader<'a, 'f> {
    open: &'a Opener<'a, 'f>,
    stream: Option<BlobStream>,
    /// The offset of the next byte that is given out.
    position: u64,
    /// What has been read from the stream, and not yet given out.
    unread: Bytes,
}

impl<'a, 'f> Reader<'a, 'f> {
    fn new(open: &'a Opener<'a, 'f>) -> Self {
        Self {
            open,
            stream: None,
            position: 0,
            unread: Bytes::new(),
        }
    }

    async fn seek(&mut self, offset: u64) -> Result<(), Error> {
        if self.stream.is_none() || offset < self.position {
            let rest = (self.open)(offset).await?;
            self.stream = Some(rest.chunks);
            self.position = rest.start;
            self.unread.clear();
        }
        while self.position < offset {
            self.next(offset - self.position).await?;
        }
        Ok(())
    }

    /// At least one more byte, and at most `limit`.
    async fn next(&mut self, limit: u64) -> Result<Bytes, Error> {
        let ended_early = || Error::Invalid("a blob is shorter than its manifest says".into());
        while self.unread.is_empty() {
            let stream = self.stream.as_mut().ok_or_else(ended_early)?;
            self.unread = stream.next().await.ok_or_else(ended_early)??;
        }
        let length = limit.min(self.unread.len() as u64);
        self.position += length;
        Ok(self.unread.split_to(length as usize))
    }
}
