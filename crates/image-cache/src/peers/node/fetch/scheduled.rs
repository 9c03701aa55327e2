//! The proxy's side of a rollout: it asks the cache where to get each blob, and says when it can
//! pass that on. [`crate::peers::protocol`] has the protocol.
//!
//! Whatever goes wrong with the scheduling, the blob is simply relayed from the cache.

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
        protocol::{self, BlobSource, Sharing, Ticket},
    },
    proxy::CacheDial,
};

/// After this long the cache is asked for the blob itself. Some versions of containerd give up a
/// pull that has brought nothing for a minute.
const LONGEST_WAIT: Duration = Duration::from_secs(45);
/// How long the runtime has to store a blob that it has been sent.
const COMMIT_DEADLINE: Duration = Duration::from_secs(10);
const COMMIT_POLL: Duration = Duration::from_millis(20);
/// A cache that cannot be reached is not asked for tickets for this long.
const PAUSE: Duration = Duration::from_secs(10);
const MAX_IDLE_CONNECTIONS: usize = 8;

/// One connection to the cache. A transfer is reported on the one that began it, since another may
/// lead to another replica.
type CacheConnection = Relay<Arc<CacheDial>>;

/// The cache as a source, with other nodes to take its load.
pub struct ScheduledSource<C> {
    cache: Arc<C>,
    client: Arc<SchedulerClient>,
}

/// Talks to the cache's scheduler.
struct SchedulerClient {
    fetcher: Arc<Fetcher>,
    holdings: Arc<Holdings>,
    dial: Arc<CacheDial>,
    idle_connections: Mutex<Vec<Arc<CacheConnection>>>,
    paused_until: Mutex<Instant>,
}

/// One blob's transfer. Clones share its connection.
#[derive(Clone)]
struct Session {
    client: Arc<SchedulerClient>,
    connection: Arc<CacheConnection>,
    pull: Pull,
}

impl<C: Source> ScheduledSource<C> {
    pub fn new(
        fetcher: Arc<Fetcher>,
        holdings: Arc<Holdings>,
        dial: Arc<CacheDial>,
        cache: C,
    ) -> Self {
        let client = SchedulerClient {
            fetcher,
            holdings,
            dial,
            idle_connections: Mutex::default(),
            paused_until: Mutex::new(Instant::now()),
        };
        Self {
            cache: Arc::new(cache),
            client: Arc::new(client),
        }
    }

    async fn scheduled_blob(&self, pull: &Pull, digest: &Digest) -> Answer {
        let session = Session::open(&self.client, pull);
        let ticket = session.request(protocol::ASK).await;
        let Some((sharing, ticket)) =
            ticket.and_then(|ticket| Some((ticket.sharing.clone()?, ticket)))
        else {
            session.close();
            return self.cache.blob(pull, digest).await;
        };

        let SchedulerClient {
            fetcher, holdings, ..
        } = &*self.client;
        holdings.add_fresh(ticket.repo.clone(), digest.clone(), sharing.clone());
        let (until_sent, sent) = oneshot::channel::<()>();
        let ending = session.clone().end_once(sent, digest.clone());
        fetcher.process.spawn("transfer report", ending);

        if !matches!(ticket.source, BlobSource::Cache) {
            let wanted = Wanted {
                repo: ticket.repo.clone(),
                digest: digest.clone(),
                size: ticket.size,
            };
            let cache = Supplier::trusted(self.cache.clone(), pull);
            let route = session.route(ticket.source, sharing, cache);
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
    fn open(client: &Arc<SchedulerClient>, pull: &Pull) -> Self {
        let idle = client.idle_connections.lock().pop();
        Self {
            client: client.clone(),
            connection: idle.unwrap_or_else(|| Arc::new(Relay::new(client.dial.clone()))),
            pull: pull.clone(),
        }
    }

    fn close(self) {
        let mut idle = self.client.idle_connections.lock();
        if idle.len() < MAX_IDLE_CONNECTIONS {
            idle.push(self.connection);
        }
    }

    /// Gives `None` unless the cache answers with a ticket. The blob then comes from the cache, whose
    /// own answer tells the runtime what is wrong.
    async fn request(&self, step: &str) -> Option<Ticket> {
        let log = |error: &_| tracing::debug!(step, "the cache gave no ticket: {error:#}");
        self.try_request(step).await.inspect_err(log).ok()
    }

    async fn try_request(&self, step: &str) -> anyhow::Result<Ticket> {
        let faulty = self
            .client
            .fetcher
            .peer_health
            .faulty(protocol::MAX_AVOIDED);
        let request = self.pull.clone().with_param(protocol::STEP_PARAM, step);
        let request = request.with_param(protocol::AVOID_PARAM, &faulty.join(","));
        let answer = self.connection.ask_securely(&request).await;
        if let Err(Failure::Unreachable(_)) = answer {
            *self.client.paused_until.lock() = Instant::now() + PAUSE;
        }
        let reply = answer.map_err(|failure| anyhow!("{failure}"))?;
        let is_ticket = reply.header("content-type") == Some(protocol::TICKET_TYPE);
        ensure!(is_ticket, "its reply has another type");
        let body = reply.read(protocol::MAX_TICKET_BYTES).await?;
        Ok(serde_json::from_slice(&body)?)
    }

    /// Asks again for as long as it is told to wait.
    async fn route(self, mut source: BlobSource, mut sharing: Sharing, cache: Supplier) -> Route {
        let deadline = Instant::now() + LONGEST_WAIT;
        while matches!(source, BlobSource::Wait)
            && Instant::now() < deadline
            && let Some(ticket) = self.request(protocol::ASK).await
        {
            source = ticket.source;
            sharing = ticket.sharing.unwrap_or(sharing);
        }

        let (contacts, pieces) = match source {
            BlobSource::Peers { contacts, pieces } => (contacts, pieces),
            BlobSource::Cache | BlobSource::Wait => (Vec::new(), Vec::new()),
        };
        let pass = match &sharing {
            Sharing::Public => None,
            Sharing::WithPass(pass) => Some(&**pass),
        };
        let peers = self.client.fetcher.peers(&contacts, pass);
        let mut suppliers: Vec<_> = peers.into_iter().map(Supplier::Node).collect();
        suppliers.push(cache);
        Route { suppliers, pieces }
    }

    /// Reports the transfer once the reply is gone, and the runtime has had time to store the blob.
    async fn end_once(self, sent: oneshot::Receiver<()>, digest: Digest) {
        // Nothing is sent on the channel. Its sender is dropped with the reply.
        let _ = sent.await;
        let file = self.client.holdings.file(&digest);
        let stored = async {
            while !tokio::fs::try_exists(&file).await.unwrap_or(false) {
                sleep(COMMIT_POLL).await;
            }
        };
        let can_keep = self.client.holdings.keeps_layers();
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

impl<C: Source> Source for ScheduledSource<C> {
    fn manifest(&self, pull: &Pull, reference: &Reference) -> impl Future<Output = Answer> + Send {
        self.cache.manifest(pull, reference)
    }

    async fn blob(&self, pull: &Pull, digest: &Digest) -> Answer {
        // A range that comes this far is short, or its spool has just failed.
        let is_paused = Instant::now() < *self.client.paused_until.lock();
        if pull.is_head() || pull.has_range() || is_paused {
            return self.cache.blob(pull, digest).await;
        }
        Box::pin(self.scheduled_blob(pull, digest)).await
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
