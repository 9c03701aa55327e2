//! Serves all chunks of a layer from one download of it.
//!
//! containerd 2.1 and later can ask for a layer in many ranges at once. To the cache and to other
//! nodes, that is to be one transfer, so that the fan-out of a rollout holds. The first large range
//! therefore asks for the whole blob, which goes into a nameless file that every range follows.

use std::{
    fs::File, io, ops::Range, os::unix::fs::FileExt, path::PathBuf, sync::Arc, time::Duration,
};

use controller_kit::{Process, WeakMap};
use futures::{StreamExt, TryStreamExt, stream::BoxStream};
use kuik_core::{Digest, Reference, Repo};
use oci_registry::Credential;
use oci_serve::{Answer, Body, Failure, Piece, Pull, Reply, Source, file::blocking};
use tokio::{
    sync::{OnceCell, watch},
    time::timeout,
};

use crate::{headers, peers::protocol::LEAST_SHARED_BYTES};

/// A spool that no reply has used for this long is dropped.
const IDLE_LIFETIME: Duration = Duration::from_secs(30);

type Pieces = BoxStream<'static, io::Result<Piece>>;
/// This holds `None` for a blob that cannot be spooled.
type SpoolCell = OnceCell<Option<Spool>>;

pub struct Spooled<S> {
    source: S,
    process: Process,
    scratch: PathBuf,
    spools: WeakMap<SpoolKey, SpoolCell>,
}

/// All that a request is authorized by, so that a spool is shared only with its like.
#[derive(PartialEq, Eq, Hash)]
struct SpoolKey {
    candidate_repos: Vec<Repo>,
    digest: Digest,
    is_mirrored: bool,
    login: Option<Credential>,
}

/// One blob in its file.
#[derive(Clone)]
struct Spool {
    file: Arc<File>,
    size: u64,
    /// What the source has said of the blob for the metrics.
    headers: Arc<[(&'static str, String)]>,
    state: watch::Sender<State>,
}

#[derive(Default)]
struct State {
    written: u64,
    has_failed: bool,
    /// How many replies are being sent.
    replies: usize,
    /// How many there have been.
    replies_begun: usize,
    has_sent_last_byte: bool,
}

/// Counts one reply for as long as it lives.
struct Reader(watch::Sender<State>);

impl<S: Source> Spooled<S> {
    pub fn new(source: S, process: Process, scratch: PathBuf) -> Self {
        Self {
            source,
            process,
            scratch,
            spools: WeakMap::default(),
        }
    }

    async fn range_of(&self, pull: &Pull, digest: &Digest) -> Answer {
        let key = SpoolKey {
            candidate_repos: pull.candidate_repos.clone(),
            digest: digest.clone(),
            is_mirrored: pull.is_mirrored,
            login: pull.login().cloned(),
        };
        let cell = self.spools.get_or_make(key, OnceCell::new);
        // A snapshotter that pulls lazily reads a few bytes here and there.
        if is_large(pull) {
            let begin = || self.begin(cell.clone(), pull, digest);
            cell.get_or_try_init(begin).await?;
        }
        match cell.get() {
            Some(Some(spool)) if !spool.state.borrow().has_failed => spool.reply(pull, digest),
            _ => self.source.blob(pull, digest).await,
        }
    }

    /// Asks for the whole blob, and starts the task that keeps `cell` alive.
    async fn begin(
        &self,
        cell: Arc<SpoolCell>,
        pull: &Pull,
        digest: &Digest,
    ) -> Result<Option<Spool>, Failure> {
        let scratch = self.scratch.clone();
        let warn = |error: &_| tracing::warn!(%error, "cannot spool a blob");
        let creating = blocking(move || tempfile::tempfile_in(scratch));
        let Ok(new_file) = creating.await.inspect_err(warn) else {
            return Ok(None);
        };
        let whole = pull.clone().starting_at(0);
        let mut reply = self.source.blob(&whole, digest).await?;
        let Some(size) = reply.length() else {
            return Ok(None);
        };
        let (file, pieces) = match reply.take_body() {
            // What comes from other nodes is in a file already.
            Body::Growing(file, pieces) => (file, pieces),
            body => {
                let pieces = body.into_stream().map_ok(Piece::Unwritten);
                (Arc::new(new_file), pieces.boxed())
            }
        };
        let with_value = |name| Some((name, reply.header(name)?.to_owned()));
        let names = [headers::REGISTRY, headers::CACHE];
        let spool = Spool {
            file,
            size,
            headers: names.into_iter().filter_map(with_value).collect(),
            state: watch::Sender::default(),
        };

        let own = spool.clone();
        self.process.spawn("spool", async move {
            let _cell = cell;
            let download = async {
                own.fill(pieces).await;
                // The cache hears of the transfer's end when the source's reply is dropped, and
                // soon after that the runtime must have stored the blob.
                own.until(|state| state.has_sent_last_byte || state.has_failed)
                    .await;
                drop(reply);
                std::future::pending().await
            };
            tokio::select! {
                () = download => {}
                () = own.until_idle() => {}
            }
        });
        Ok(Some(spool))
    }
}

fn is_large(pull: &Pull) -> bool {
    pull.part(u64::MAX).is_ok_and(|part| {
        let range = part.range(u64::MAX);
        range.end - range.start >= LEAST_SHARED_BYTES
    })
}

impl Spool {
    async fn fill(&self, pieces: Pieces) {
        if let Err(error) = self.write_all(pieces).await {
            tracing::warn!(%error, "a spooled blob has broken off");
            self.state.send_modify(|state| state.has_failed = true);
        }
    }

    async fn write_all(&self, mut pieces: Pieces) -> io::Result<()> {
        let mut written = 0;
        while written < self.size {
            written = match pieces.try_next().await? {
                Some(Piece::Written(range)) => range.end,
                Some(Piece::Unwritten(bytes)) => {
                    let end = written + bytes.len() as u64;
                    let file = self.file.clone();
                    blocking(move || file.write_all_at(&bytes, written)).await?;
                    end
                }
                None => return Err(io::ErrorKind::UnexpectedEof.into()),
            };
            self.state.send_modify(|state| state.written = written);
        }
        Ok(())
    }

    async fn until(&self, condition: impl FnMut(&State) -> bool) {
        // This cannot fail, since the sender is our own.
        let _ = self.state.subscribe().wait_for(condition).await;
    }

    async fn until_idle(&self) {
        loop {
            self.until(|state| state.replies == 0).await;
            let begun = self.state.borrow().replies_begun;
            let has_reader = self.until(|state| state.replies > 0 || state.replies_begun > begun);
            if timeout(IDLE_LIFETIME, has_reader).await.is_err() {
                return;
            }
        }
    }

    fn reply(&self, pull: &Pull, digest: &Digest) -> Answer {
        let part = pull.part(self.size)?;
        let body = Body::Growing(self.file.clone(), self.follow(part.range(self.size)));
        let mut reply = Reply::blob_part(digest, self.size, &part, body);
        for (name, value) in self.headers.iter() {
            reply = reply.with_header(name, value);
        }
        Ok(reply.holding(Reader::of(&self.state)))
    }

    fn follow(&self, range: Range<u64>) -> Pieces {
        let Range { start, end } = range;
        let next = move |(spool, sent): (Self, u64)| async move {
            if sent == end {
                let is_last = end == spool.size;
                let state = &spool.state;
                state.send_modify(|state| state.has_sent_last_byte |= is_last);
                return Ok(None);
            }
            spool
                .until(|state| state.written > sent || state.has_failed)
                .await;
            let ready = spool.state.borrow().written.min(end);
            if ready <= sent {
                return Err(io::Error::other("the blob has broken off"));
            }
            Ok(Some((Piece::Written(sent..ready), (spool, ready))))
        };
        futures::stream::try_unfold((self.clone(), start), next).boxed()
    }
}

impl Reader {
    fn of(state: &watch::Sender<State>) -> Self {
        state.send_modify(|state| {
            state.replies += 1;
            state.replies_begun += 1;
        });
        Self(state.clone())
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        self.0.send_modify(|state| state.replies -= 1);
    }
}

impl<S: Source> Source for Spooled<S> {
    fn manifest(&self, pull: &Pull, reference: &Reference) -> impl Future<Output = Answer> + Send {
        self.source.manifest(pull, reference)
    }

    async fn blob(&self, pull: &Pull, digest: &Digest) -> Answer {
        if pull.is_head() || !pull.has_range() {
            return self.source.blob(pull, digest).await;
        }
        Box::pin(self.range_of(pull, digest)).await
    }

    fn referrers(
        &self,
        pull: &Pull,
        subject: &Digest,
        artifact_type: Option<&str>,
    ) -> impl Future<Output = Answer> + Send {
        self.source.referrers(pull, subject, artifact_type)
    }
}

#[cfg(test)]
mod tests {
    use controller_kit::testing::offline_process;
    use oci_serve::testing::{Sample, check_source};

    use super::*;

    #[tokio::test]
    async fn it_is_a_source() {
        let scratch = std::env::temp_dir();
        check_source(Spooled::new(Sample::default(), offline_process(), scratch)).await;
    }
}
