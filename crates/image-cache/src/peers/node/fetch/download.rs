//! Gets one blob from whichever of several sources can send it.
//!
//! The bytes go into a nameless file, and the runtime is sent each part of that once it has been
//! checked. When a source stalls, dies or lies, the next one goes on from the last good byte, and
//! the runtime notices nothing.

use std::{
    collections::VecDeque, fs::File, io, ops::Range, os::unix::fs::FileExt, sync::Arc,
    time::Duration,
};

use futures::{
    FutureExt, StreamExt,
    channel::mpsc,
    future::BoxFuture,
    stream::{self, BoxStream},
};
use http::StatusCode;
use kuik_core::{Digest, Repo};
use oci_serve::{Answer, Body, Piece, Pull, Reply, Source, file::blocking};
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

use super::{
    Fetcher,
    check::{Checker, Mismatch},
    health::Fault,
};
use crate::{
    peers::{Pace, Paced, Peer, first_success},
    resume,
};

/// How long the sources of one round have to begin a reply.
const REPLY_DEADLINE: Duration = Duration::from_secs(30);
/// A download that fails within this long gets a status, so that another way can be tried. Runtimes
/// wait 30 s for a reply's headers.
const HEADERS_DEADLINE: Duration = Duration::from_secs(10);

/// Asks for the blob from a byte on.
type Ask = dyn Fn(u64) -> BoxFuture<'static, Answer> + Send + Sync;

/// One place that may have the blob.
pub enum Supplier {
    Node(Peer),
    /// The cache or upstream, which counts its own bytes.
    Trusted(Box<Ask>),
}

impl Supplier {
    /// The source is asked with the runtime's own request, which has its login.
    pub fn trusted(source: Arc<impl Source>, pull: &Pull) -> Self {
        let pull = pull.clone();
        Self::Trusted(Box::new(move |start| {
            let source = source.clone();
            let pull = pull.clone().starting_at(start);
            async move { oci_serve::ask(&*source, &pull).await }.boxed()
        }))
    }

    fn node(&self) -> Option<&Arc<str>> {
        match self {
            Self::Node(peer) => Some(&peer.node),
            Self::Trusted(_) => None,
        }
    }
}

/// The blob that is wanted. Its size is the cache's word, or that of a checked manifest.
pub struct Wanted {
    pub repo: Repo,
    pub digest: Digest,
    pub size: u64,
}

/// Where to get it.
pub struct Route {
    /// The preferred one is first.
    pub suppliers: Vec<Supplier>,
    pub pieces: Vec<Digest>,
}

/// Answers `pull` once `route` is known, which may take a while. The download ends with the reply.
pub async fn reply(
    fetcher: &Arc<Fetcher>,
    pull: &Pull,
    wanted: Wanted,
    route: impl Future<Output = Route> + Send + 'static,
) -> io::Result<Reply> {
    let part = pull.part(wanted.size);
    let part = part.map_err(|_| io::Error::other("the range starts past the end"))?;
    let scratch = fetcher.scratch.clone();
    let file = Arc::new(blocking(move || tempfile::tempfile_in(scratch)).await?);

    let digest = wanted.digest.clone();
    let size = wanted.size;
    let (ready, mut pieces) = mpsc::unbounded();
    let sink = Sink {
        file: file.clone(),
        unsent: part.range(size),
        ready,
    };
    let fetcher = fetcher.clone();
    let task = AbortOnDropHandle::new(tokio::spawn(async move {
        let route = route.await;
        let mut download = Download {
            checker: Checker::new(&wanted.digest, size, route.pieces),
            fetcher,
            wanted,
            sink,
        };
        if let Err(error) = download.run(&route.suppliers).await {
            // The reply may have been dropped meanwhile.
            let _ = download.sink.ready.unbounded_send(Err(error));
        }
    }));

    let first = timeout(HEADERS_DEADLINE, pieces.next()).await;
    let first = first.unwrap_or_default().transpose()?;
    let pieces = stream::iter(first.map(Ok)).chain(pieces);
    let pieces = pieces.inspect(move |_| {
        let _kept_by_the_body = &task;
    });
    let body = Body::Growing(file, pieces.boxed());
    Ok(Reply::blob_part(&digest, size, &part, body))
}

/// The file, and the reply that follows it.
struct Sink {
    file: Arc<File>,
    unsent: Range<u64>,
    ready: mpsc::UnboundedSender<io::Result<Piece>>,
}

impl Sink {
    fn release_up_to(&mut self, trusted: u64) {
        let end = trusted.min(self.unsent.end);
        if end > self.unsent.start {
            let piece = Piece::Written(self.unsent.start..end);
            // If the reply has been dropped, this task is about to be too.
            let _ = self.ready.unbounded_send(Ok(piece));
            self.unsent.start = end;
        }
    }
}

struct Download {
    fetcher: Arc<Fetcher>,
    wanted: Wanted,
    checker: Checker,
    sink: Sink,
}

/// How one source's reply has ended.
enum Ending {
    Complete,
    BrokeOff(io::Error),
    Mismatch(Mismatch),
}

impl Download {
    /// Every source gets a brisk try, and those that were only slow then get a patient one.
    async fn run(&mut self, suppliers: &[Supplier]) -> io::Result<()> {
        for pace in [Pace::WITH_FALLBACK, Pace::PATIENT] {
            let has_lied =
                |node: &Arc<str>| self.fetcher.peer_health.fault_of(node) == Some(Fault::Wrong);
            let mut left: VecDeque<_> = suppliers.iter().collect();
            left.retain(|supplier| !supplier.node().is_some_and(has_lied));

            while let Some((supplier, body)) = self.open_next(&mut left).await {
                let pace = supplier.node().map_or(Pace::PATIENT, |_| pace);
                match self.receive(supplier, Paced::new(body, pace)).await? {
                    Ending::Complete => return Ok(()),
                    Ending::BrokeOff(error) => {
                        tracing::info!(node = ?supplier.node(), %error, "a source has broken off");
                        self.note_slow(supplier);
                    }
                    Ending::Mismatch(Mismatch::By(node)) => {
                        tracing::warn!(%node, digest = %self.wanted.digest, "a node sent wrong bytes");
                        self.fetcher.peer_health.note(&node, Fault::Wrong);
                    }
                    // It now sends the whole piece alone, which settles whose fault that was.
                    Ending::Mismatch(Mismatch::Shared) => left.push_front(supplier),
                    Ending::Mismatch(Mismatch::Fatal) => {
                        return Err(io::Error::other("the blob does not match its digest"));
                    }
                }
            }
        }
        Err(io::Error::other("no source has sent the blob"))
    }

    /// The first of `left` to answer, which leaves the list with all those before it.
    async fn open_next<'a>(
        &self,
        left: &mut VecDeque<&'a Supplier>,
    ) -> Option<(&'a Supplier, BoxStream<'static, io::Result<bytes::Bytes>>)> {
        let mut attempts = Vec::new();
        for supplier in &*left {
            attempts.push(self.open(supplier));
        }
        let (position, body) = first_success(attempts, REPLY_DEADLINE).await?;
        for overtaken in left.drain(..position) {
            self.note_slow(overtaken);
        }
        Some((left.pop_front()?, body))
    }

    async fn open(
        &self,
        supplier: &Supplier,
    ) -> Option<BoxStream<'static, io::Result<bytes::Bytes>>> {
        let Wanted { repo, digest, .. } = &self.wanted;
        let start = self.checker.received();
        let answer = match supplier {
            Supplier::Node(peer) => peer.blob(repo, digest, start).await,
            Supplier::Trusted(ask) => ask(start).await,
        };
        match answer {
            Ok(reply) if reply.status() == StatusCode::PARTIAL_CONTENT => Some(reply.into_stream()),
            Ok(reply) => Some(resume::skip(reply.into_stream(), start).boxed()),
            Err(failure) => {
                tracing::debug!(node = ?supplier.node(), "a source has no {digest}: {failure}");
                None
            }
        }
    }

    /// Fails only if the file cannot be written.
    async fn receive(&mut self, supplier: &Supplier, mut body: Paced) -> io::Result<Ending> {
        while self.checker.missing() > 0 {
            let mut chunk = match body.chunk().await {
                Ok(chunk) => chunk,
                Err(error) => return Ok(Ending::BrokeOff(error)),
            };
            chunk.truncate(self.checker.missing().min(chunk.len() as u64) as usize);
            if supplier.node().is_some() {
                self.fetcher.origins.peers.inc_by(chunk.len() as u64);
            }

            // The chunk is written on another thread while this one hashes it.
            let offset = self.checker.received();
            let file = self.sink.file.clone();
            let to_write = chunk.clone();
            let writing = blocking(move || file.write_all_at(&to_write, offset));
            let checking = async { self.checker.feed(&chunk, supplier.node()) };
            let (written, checked) = futures::future::join(writing, checking).await;
            written?;
            self.sink.release_up_to(self.checker.trusted());
            if let Err(mismatch) = checked {
                return Ok(Ending::Mismatch(mismatch));
            }
        }
        Ok(Ending::Complete)
    }

    fn note_slow(&self, supplier: &Supplier) {
        if let Some(node) = supplier.node() {
            self.fetcher.peer_health.note(node, Fault::Slow);
        }
    }
}
