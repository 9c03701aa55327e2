//! The proxy's side of a rollout: it asks the cache where to get each blob, and says when it can
//! pass that on. [`crate::peers::protocol`] has the protocol.
//!
//! Whatever goes wrong with a turn, the blob is simply relayed from the cache.

use std::{sync::Arc, time::Duration};

use anyhow::{anyhow, ensure};
use kuik_core::{Digest, Reference};
use oci_serve::{Answer, Failure, Pull, Relay, Source};
use parking_lot::Mutex;
use tokio::{
    sync::oneshot,
    time::{Instant, sleep, timeout},
};

use super::{
    Fetcher,
    download::{self, Route, Supplier, Wanted},
};
use crate::{
    headers,
    peers::{
        node::offer::Holdings,
        protocol::{self, Sharing, Ticket, Turn},
    },
    proxy::CacheDial,
};

/// After this long the cache is asked for the blob itself. Some versions of containerd give up a
/// pull that has brought nothing for a minute.
const LONGEST_WAIT: Duration = Duration::from_secs(45);
/// How long the runtime has to store a blob that it has been sent.
const COMMIT_DEADLINE: Duration = Duration::from_secs(10);
const COMMIT_POLL: Duration = Duration::from_millis(20);
/// A cache that cannot be reached is not asked for turns for this long.
const PAUSE: Duration = Duration::from_secs(10);
const MAX_IDLE_LINES: usize = 8;

/// One connection to the cache. A turn is ended on the one that began it, since another may lead to
/// another replica.
type Line = Relay<Arc<CacheDial>>;

/// The cache as a source, with other nodes to take its load.
pub struct InTurns<C> {
    cache: Arc<C>,
    desk: Arc<Desk>,
}

/// Talks to the cache about turns.
struct Desk {
    fetcher: Arc<Fetcher>,
    holdings: Arc<Holdings>,
    dial: Arc<CacheDial>,
    idle_lines: Mutex<Vec<Arc<Line>>>,
    paused_until: Mutex<Instant>,
}

/// One blob's turn. Clones share its connection.
#[derive(Clone)]
struct Session {
    desk: Arc<Desk>,
    line: Arc<Line>,
    pull: Pull,
}

impl<C: Source> InTurns<C> {
    pub fn new(
        fetcher: Arc<Fetcher>,
        holdings: Arc<Holdings>,
        dial: Arc<CacheDial>,
        cache: C,
    ) -> Self {
        let desk = Desk {
            fetcher,
            holdings,
            dial,
            idle_lines: Mutex::default(),
            paused_until: Mutex::new(Instant::now()),
        };
        Self {
            cache: Arc::new(cache),
            desk: Arc::new(desk),
        }
    }

    async fn blob_in_turn(&self, pull: &Pull, digest: &Digest) -> Answer {
        let session = Session::open(&self.desk, pull);
        let ticket = session.request(protocol::ASK).await;
        let Some((sharing, ticket)) =
            ticket.and_then(|ticket| Some((ticket.sharing.clone()?, ticket)))
        else {
            session.close();
            return self.cache.blob(pull, digest).await;
        };

        let Desk {
            fetcher, holdings, ..
        } = &*self.desk;
        holdings.add_fresh(ticket.repo.clone(), digest.clone(), sharing.clone());
        let (until_sent, sent) = oneshot::channel::<()>();
        let ending = session.clone().end_once(sent, digest.clone());
        fetcher.process.spawn("turn", ending);

        if !matches!(ticket.turn, Turn::Cache) {
            let wanted = Wanted {
                repo: ticket.repo.clone(),
                digest: digest.clone(),
                size: ticket.size,
            };
            let cache = Supplier::trusted(self.cache.clone(), pull);
            let route = session.route(ticket.turn, sharing, cache);
            match download::reply(fetcher, pull, wanted, route).await {
                Ok(reply) => {
                    let reply = reply.with_header(headers::REGISTRY, ticket.repo.registry());
                    let reply = reply.with_header(headers::CACHE, headers::HIT);
                    return Ok(reply.holding(until_sent));
                }
                Err(error) => tracing::warn!(%error, "cannot get a blob from other nodes"),
            }
        }
        Ok(self.cache.blob(pull, digest).await?.holding(until_sent))
    }
}

impl Session {
    fn open(desk: &Arc<Desk>, pull: &Pull) -> Self {
        let idle = desk.idle_lines.lock().pop();
        Self {
            desk: desk.clone(),
            line: idle.unwrap_or_else(|| Arc::new(Relay::new(desk.dial.clone()))),
            pull: pull.clone(),
        }
    }

    fn close(self) {
        let mut idle = self.desk.idle_lines.lock();
        if idle.len() < MAX_IDLE_LINES {
            idle.push(self.line);
        }
    }

    /// Gives `None` unless the cache answers with a ticket. The blob then comes from the cache, whose
    /// own answer tells the runtime what is wrong.
    async fn request(&self, step: &str) -> Option<Ticket> {
        let log = |error: &_| tracing::debug!(step, "the cache gave no ticket: {error:#}");
        self.try_request(step).await.inspect_err(log).ok()
    }

    async fn try_request(&self, step: &str) -> anyhow::Result<Ticket> {
        let faulty = self.desk.fetcher.standings.faulty(protocol::MAX_AVOIDED);
        let request = self.pull.clone().with_param(protocol::TURN_PARAM, step);
        let request = request.with_param(protocol::AVOID_PARAM, &faulty.join(","));
        let answer = self.line.ask_securely(&request).await;
        if let Err(Failure::Unreachable(_)) = answer {
            *self.desk.paused_until.lock() = Instant::now() + PAUSE;
        }
        let reply = answer.map_err(|failure| anyhow!("{failure}"))?;
        let is_ticket = reply.header("content-type") == Some(protocol::TICKET_TYPE);
        ensure!(is_ticket, "its reply has another type");
        let body = reply.read(protocol::MAX_TICKET_BYTES).await?;
        Ok(serde_json::from_slice(&body)?)
    }

    /// Asks again for as long as it is told to wait.
    async fn route(self, mut turn: Turn, mut sharing: Sharing, cache: Supplier) -> Route {
        let deadline = Instant::now() + LONGEST_WAIT;
        while matches!(turn, Turn::Wait)
            && Instant::now() < deadline
            && let Some(ticket) = self.request(protocol::ASK).await
        {
            turn = ticket.turn;
            sharing = ticket.sharing.unwrap_or(sharing);
        }

        let (contacts, pieces) = match turn {
            Turn::Peers { contacts, pieces } => (contacts, pieces),
            Turn::Cache | Turn::Wait => (Vec::new(), Vec::new()),
        };
        let pass = match &sharing {
            Sharing::Public => None,
            Sharing::WithPass(pass) => Some(&**pass),
        };
        let peers = self.desk.fetcher.peers(&contacts, pass);
        let mut suppliers: Vec<_> = peers.into_iter().map(Supplier::Node).collect();
        suppliers.push(cache);
        Route { suppliers, pieces }
    }

    /// Ends the turn once the reply is gone, and the runtime has had time to store the blob.
    async fn end_once(self, sent: oneshot::Receiver<()>, digest: Digest) {
        // Nothing is sent on the channel. Its sender is dropped with the reply.
        let _ = sent.await;
        let file = self.desk.holdings.file(&digest);
        let stored = async {
            while !tokio::fs::try_exists(&file).await.unwrap_or(false) {
                sleep(COMMIT_POLL).await;
            }
        };
        let can_keep = self.desk.holdings.keeps_layers();
        let has_kept_it = can_keep && timeout(COMMIT_DEADLINE, stored).await.is_ok();
        let step = if has_kept_it {
            protocol::KEPT
        } else {
            protocol::ENDED
        };
        self.request(step).await;
        self.close();
    }
}

impl<C: Source> Source for InTurns<C> {
    fn manifest(&self, pull: &Pull, reference: &Reference) -> impl Future<Output = Answer> + Send {
        self.cache.manifest(pull, reference)
    }

    async fn blob(&self, pull: &Pull, digest: &Digest) -> Answer {
        // A range is a runtime's way to resume, which must not depend on what has just failed it.
        let is_paused = Instant::now() < *self.desk.paused_until.lock();
        if pull.is_head() || pull.has_range() || is_paused {
            return self.cache.blob(pull, digest).await;
        }
        Box::pin(self.blob_in_turn(pull, digest)).await
    }

    fn referrers(
        &self,
        pull: &Pull,
        subject: &Digest,
        artifact_type: Option<&str>,
    ) -> impl Future<Output = Answer> + Send {
        self.cache.referrers(pull, subject, artifact_type)
    }
}
