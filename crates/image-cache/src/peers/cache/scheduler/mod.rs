//! Sends the nodes of a rollout to each other. [`crate::peers::protocol`] has the protocol.
//!
//! All of this is in the memory of one replica. If that is lost, nodes only come to the cache more
//! often.

mod assign;
mod pieces;

use std::{
    io,
    sync::Arc,
    time::{Duration, Instant},
};

use cache_client::peers::Contact;
use controller_kit::Process;
use futures::{
    FutureExt,
    future::{BoxFuture, Shared},
};
use http::StatusCode;
use kuik_core::{Digest, Repo, expiring::ExpiringMap, record::Visibility};
use oci_serve::{Pull, Refusal, Reply};
use parking_lot::Mutex;
use ring::rand::{SecureRandom, SystemRandom};
use serde_json::json;
use tokio::{sync::Notify, time::timeout};

use self::assign::{Assignment, Distribution, Requester, UPLOADS_AT_ONCE};
use super::Directory;
use crate::{
    peers::protocol::{self, BlobSource, Sharing, Ticket},
    store::{IndexedImage, Store},
};

/// A blob that no node has asked about for this long is forgotten.
const ROLLOUT_MEMORY: Duration = Duration::from_secs(120);
/// How long a request waits for a free source, before the node is told to ask again.
const LONG_POLL: Duration = Duration::from_secs(2);
/// How long it waits for the digests of the pieces. It can do without them.
const PIECES_DEADLINE: Duration = Duration::from_secs(1);
/// A transfer is expected to end within this, and the time that its size takes at the rate below.
const LEAST_TRANSFER_TIMEOUT: Duration = Duration::from_secs(5);
const EXPECTED_BYTES_PER_SECOND: u64 = 20_000_000;

pub struct Scheduler {
    process: Process,
    directory: Directory,
    store: Arc<Store>,
    rollouts: Mutex<ExpiringMap<(Repo, Digest), Arc<Rollout>>>,
}

/// One blob on its way to many nodes.
struct Rollout {
    distribution: Mutex<Distribution>,
    source_freed: Notify,
    pass: Arc<str>,
    /// These are worked out once a node has to wait, or is sent to another.
    pieces: Mutex<Option<Shared<BoxFuture<'static, Vec<Digest>>>>>,
}

/// A request that has been authorized like one for the blob itself.
pub struct ScheduleRequest<'a> {
    pub pull: &'a Pull,
    pub node: Arc<str>,
    pub image: &'a IndexedImage,
    pub digest: &'a Digest,
    pub size: u64,
}

impl Scheduler {
    pub fn new(process: Process, directory: Directory, store: Arc<Store>) -> Self {
        Self {
            process,
            directory,
            store,
            rollouts: Mutex::default(),
        }
    }

    /// `step` is the value of [`protocol::STEP_PARAM`].
    pub async fn answer(&self, step: &str, request: ScheduleRequest<'_>) -> Result<Reply, Refusal> {
        let mut ticket = Ticket {
            repo: request.image.image.repo().clone(),
            size: request.size,
            sharing: None,
            source: BlobSource::Cache,
        };
        if request.size >= protocol::LEAST_SHARED_BYTES {
            let rollout = self.rollout(&request)?;
            let requester = self.requester(&request);
            if step == protocol::ASK {
                ticket.source = self.next_source(&rollout, &requester, &request).await;
                ticket.sharing = Some(match request.image.visibility {
                    Visibility::Public => Sharing::Public,
                    _ => Sharing::WithPass(rollout.pass.clone()),
                });
            } else {
                rollout
                    .distribution
                    .lock()
                    .finish(&requester, step == protocol::KEPT);
                // Its source has a place free, and the node itself has all of its own.
                for _ in 0..=UPLOADS_AT_ONCE {
                    rollout.source_freed.notify_one();
                }
            }
        }
        let body = json!(ticket);
        Ok(Reply::json(StatusCode::OK, protocol::TICKET_TYPE, &body))
    }

    fn rollout(&self, request: &ScheduleRequest) -> Result<Arc<Rollout>, Refusal> {
        let now = Instant::now();
        let key = (request.image.image.repo().clone(), request.digest.clone());
        let mut rollouts = self.rollouts.lock();
        let rollout = match rollouts.get(&key, now) {
            Some(rollout) => rollout.clone(),
            None => Arc::new(Rollout::new()?),
        };
        rollouts.insert(key, rollout.clone(), now, ROLLOUT_MEMORY);
        Ok(rollout)
    }

    fn requester(&self, request: &ScheduleRequest) -> Requester {
        let peer = self.directory.peer(&request.node);
        let holder = peer.as_ref().and_then(|peer| peer.holder.as_ref());
        let avoided = request
            .pull
            .param(protocol::AVOID_PARAM)
            .unwrap_or_default();
        let avoided = avoided.split_terminator(',').take(protocol::MAX_AVOIDED);
        Requester {
            node: request.node.clone(),
            zone: holder.and_then(|holder| holder.zone.clone()),
            keeps_layers: holder.is_some_and(|holder| holder.keeps_layers),
            avoids: avoided.map(Into::into).collect(),
        }
    }

    async fn next_source(
        &self,
        rollout: &Rollout,
        requester: &Requester,
        request: &ScheduleRequest<'_>,
    ) -> BlobSource {
        let deadline = Instant::now() + LONG_POLL;
        let transfer_timeout =
            LEAST_TRANSFER_TIMEOUT + Duration::from_secs(request.size / EXPECTED_BYTES_PER_SECOND);
        loop {
            let now = Instant::now();
            let is_stored = request.image.has_proven(request.digest);
            if !is_stored {
                rollout.distribution.lock().restart_clocks(now);
            }
            let assignment = rollout
                .distribution
                .lock()
                .assign(requester, transfer_timeout, now);
            let pieces = match assignment {
                Assignment::Cache => return BlobSource::Cache,
                _ if is_stored => Some(self.pieces(rollout, request)),
                _ => None,
            };

            if let Assignment::Peers(nodes) = assignment {
                let contacts = self.contacts(rollout, &nodes);
                if contacts.is_empty() {
                    continue;
                }
                let pieces = match pieces {
                    Some(pieces) => timeout(PIECES_DEADLINE, pieces).await.unwrap_or_default(),
                    None => Vec::new(),
                };
                return BlobSource::Peers { contacts, pieces };
            }
            let left = deadline.saturating_duration_since(now);
            if timeout(left, rollout.source_freed.notified())
                .await
                .is_err()
            {
                return BlobSource::Wait;
            }
        }
    }

    /// How these nodes are reached. One that cannot be leaves the distribution.
    fn contacts(&self, rollout: &Rollout, nodes: &[Arc<str>]) -> Vec<Contact> {
        let mut contacts = Vec::new();
        for node in nodes {
            let peer = self.directory.peer(node);
            match peer.as_ref().and_then(|peer| peer.holder.as_ref()) {
                Some(holder) if self.directory.has_ready_proxy(node) => {
                    contacts.push(holder.contact.clone());
                }
                _ => rollout.distribution.lock().forget(node),
            }
        }
        contacts
    }

    /// Starts to hash the pieces, unless that has begun. There are none if the blob is unreadable.
    fn pieces(
        &self,
        rollout: &Rollout,
        request: &ScheduleRequest,
    ) -> Shared<BoxFuture<'static, Vec<Digest>>> {
        let start = || {
            let hashing = hash_pieces(self.store.clone(), request.digest.clone(), request.size);
            let hashing = hashing.map(|outcome| {
                let warn = |error: &_| tracing::warn!(%error, "cannot hash a blob's pieces");
                outcome.inspect_err(warn).unwrap_or_default()
            });
            let hashing = hashing.boxed().shared();
            self.process.spawn("pieces", hashing.clone().map(drop));
            hashing
        };
        rollout.pieces.lock().get_or_insert_with(start).clone()
    }
}

async fn hash_pieces(store: Arc<Store>, digest: Digest, size: u64) -> io::Result<Vec<Digest>> {
    let content = store.open(&digest, size, 0..size).await?;
    let content = content.ok_or(io::ErrorKind::NotFound)?;
    pieces::digests(content.into_stream(), &digest, protocol::piece_bytes(size)).await
}

impl Rollout {
    fn new() -> Result<Self, Refusal> {
        let mut secret = [0; 16];
        if SystemRandom::new().fill(&mut secret).is_err() {
            let status = StatusCode::INTERNAL_SERVER_ERROR;
            return Err(Refusal::failed(status, "the system has no randomness"));
        }
        Ok(Self {
            distribution: Mutex::default(),
            source_freed: Notify::new(),
            pass: hex::encode(secret).into(),
            pieces: Mutex::default(),
        })
    }
}
