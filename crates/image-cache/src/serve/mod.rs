//! What every replica serves: nodes' pulls, and the plugin's exports and imports.
//!
//! A pull goes through three steps:
//!
//! 1. [`lookup`] finds the repository that is meant, and refuses what nothing in the cluster names.
//! 2. [`authorize`] asks the registry what the name stands for, and whether this pull may have it.
//! 3. [`names`] and [`answer`] reply from the store, or start a fill and follow it.
//!
//! A node that shares its layers first asks the [`Scheduler`] where to get each.

mod answer;
mod authorize;
mod callers;
mod logins;
mod lookup;
mod names;
mod probe;
mod questions;
mod rescues;
mod stale;
#[cfg(test)]
mod tests;
pub mod transfer;
mod verdict;

use std::{sync::Arc, time::Duration};

use self::{
    answer::{Exchange, UpstreamUse},
    authorize::Authorizer,
    rescues::RescueCounter,
    stale::StaleNotices,
};
pub use self::{callers::Callers, logins::LoginJudge, questions::Questions};
use crate::{
    credentials::Credentials,
    demand::{Demand, NodePods},
    fill::Filler,
    headers,
    metrics::Counters,
    peers::{
        cache::{Directory, scheduler::Scheduler},
        protocol::STEP_PARAM,
    },
    store::Store,
};
use controller_kit::Process;
use kuik_core::{Digest, Reference};
use oci_serve::{Answer, Pull, Refusal, Reply, Source};
use tokio::time::{Instant, sleep};

/// How long a request waits for a fill's manifests. Runtimes give up on a reply's headers at 30
/// seconds, and the proxy needs some of those to ask the registry itself.
const MISS_DEADLINE: Duration = Duration::from_secs(20);
/// While a request is not answered, the store is checked this often for whether it hangs.
const HANG_CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// What the pull API is built from.
pub struct Parts {
    pub process: Process,
    pub judge: LoginJudge,
    pub callers: Arc<Callers>,
    /// This is absent without `--peers`.
    pub directory: Option<Directory>,
    pub counters: Counters,
}

/// The read-only pull API.
pub struct PullApi {
    demand: Arc<Demand>,
    store: Arc<Store>,
    credentials: Arc<Credentials>,
    filler: Arc<Filler>,
    authorizer: Authorizer,
    stale_notices: Arc<StaleNotices>,
    rescues: Arc<RescueCounter>,
    /// This is absent without `--peers`.
    scheduler: Option<Scheduler>,
    counters: Counters,
}

impl Source for PullApi {
    async fn manifest(&self, pull: &Pull, reference: &Reference) -> Answer {
        if probe::is_asked_for(pull) {
            return Ok(probe::manifest(pull, reference)?);
        }
        let answer = async {
            let mut exchange = self.begin(pull).await?;
            let reply = exchange.manifest(reference).await;
            self.end(&exchange, reply)
        };
        self.unless_store_hangs(pull, answer).await
    }

    async fn blob(&self, pull: &Pull, digest: &Digest) -> Answer {
        if probe::is_asked_for(pull) {
            return Ok(probe::blob(pull, digest)?);
        }
        let answer = async {
            let mut exchange = self.begin(pull).await?;
            if let Some(step) = pull.param(STEP_PARAM) {
                return Ok(Box::pin(exchange.schedule(&step, digest)).await?);
            }
            let reply = exchange.blob(digest).await;
            self.end(&exchange, reply)
        };
        self.unless_store_hangs(pull, answer).await
    }

    async fn referrers(
        &self,
        pull: &Pull,
        subject: &Digest,
        artifact_type: Option<&str>,
    ) -> Answer {
        let mut exchange = self.begin(pull).await?;
        let reply = exchange.referrers(subject, artifact_type).await;
        self.end(&exchange, reply)
    }
}

impl PullApi {
    pub fn new(parts: Parts) -> Self {
        let Parts {
            process,
            judge,
            callers,
            directory,
            counters,
        } = parts;
        let LoginJudge {
            store,
            credentials,
            questions,
            filler,
        } = judge.clone();
        let demand = credentials.demand.clone();
        let node_pods = NodePods::new(process.client.clone(), demand.rules.proxy.clone());
        let node_pods = Arc::new(node_pods);
        let scheduler = |directory| Scheduler::new(process.clone(), directory, store.clone());
        Self {
            scheduler: directory.clone().map(scheduler),
            rescues: RescueCounter::start(&process, demand.clone()),
            stale_notices: StaleNotices::new(
                process.clone(),
                demand.clone(),
                callers.clone(),
                node_pods.clone(),
                questions,
            ),
            authorizer: Authorizer {
                callers,
                demand: demand.clone(),
                node_pods,
                judge,
                directory: directory.unwrap_or_default(),
                counters: counters.clone(),
            },
            demand,
            store,
            credentials,
            filler,
            counters,
        }
    }

    /// Leaves a pull to its registry if the store hangs. While the registry is failing, a slow store
    /// is still the better hope.
    async fn unless_store_hangs(
        &self,
        pull: &Pull,
        answer: impl Future<Output = Answer>,
    ) -> Answer {
        let is_registry_failing = || {
            let mut registries = pull.candidate_repos.iter().map(|repo| repo.registry());
            registries.any(|registry| self.credentials.registry.health(registry).is_failing)
        };
        let store_hangs = async {
            loop {
                sleep(HANG_CHECK_INTERVAL).await;
                if !is_registry_failing() && Box::pin(self.store.is_hanging()).await {
                    return;
                }
            }
        };
        tokio::select! {
            biased;
            answer = answer => answer,
            () = store_hangs => Err(names::left_to_registry("its store does not answer").into()),
        }
    }

    async fn begin<'a>(&'a self, pull: &'a Pull) -> Result<Exchange<'a>, Refusal> {
        // Here and elsewhere, a rare path is boxed so that its state is not part of every
        // connection's task.
        let repo = match lookup::find_repo(&self.demand, &self.store, pull) {
            Some(repo) => repo,
            None => Box::pin(lookup::wait_for_repo(&self.demand, &self.store, pull)).await?,
        };
        Ok(Exchange {
            api: self,
            pull,
            repo,
            upstream_use: UpstreamUse::None,
            deadline: Instant::now() + MISS_DEADLINE,
        })
    }

    /// Counts a reply, and adds our headers to it.
    fn end(&self, exchange: &Exchange, reply: Result<Reply, Refusal>) -> Answer {
        let is_hit = exchange.upstream_use == UpstreamUse::None;
        if !is_hit {
            self.counters.misses.inc();
        } else if reply.is_ok() {
            self.counters.hits.inc();
        }
        let saves_bytes = exchange.upstream_use != UpstreamUse::Own && !exchange.pull.is_head();
        let reply = match reply {
            Ok(reply) if saves_bytes => {
                let saved_bytes = self.counters.saved_bytes.clone();
                Ok(reply.counted(move |count| {
                    saved_bytes.inc_by(count);
                }))
            }
            other => other,
        };

        let outcome = if is_hit { headers::HIT } else { headers::MISS };
        let registry = exchange.repo.registry();
        match reply {
            Ok(reply) => Ok(reply
                .with_header(headers::CACHE, outcome)
                .with_header(headers::REGISTRY, registry)),
            Err(refusal) => Err(refusal
                .with_header(headers::CACHE, outcome)
                .with_header(headers::REGISTRY, registry)
                .into()),
        }
    }
}
