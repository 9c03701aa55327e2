//! What every replica serves: nodes' pulls, and the plugin's exports and imports.
//!
//! A pull goes through three steps:
//!
//! 1. [`lookup`] finds the repository that is meant, and refuses what nothing in the cluster names.
//! 2. [`authorize`] checks the node, if the image is private.
//! 3. [`answer`] replies from the store, or starts a fill and follows it.
//!
//! A node that shares its layers first asks [`fan_out`] where to get each.

mod answer;
mod authorize;
mod callers;
mod fan_out;
mod lookup;
mod moved_tags;
mod probe;
#[cfg(test)]
mod tests;
pub mod transfer;

use std::sync::Arc;

use kuik_core::{Digest, Reference};
use oci_serve::{Answer, Pull, Refusal, Reply, Source};

use self::answer::{Exchange, UpstreamUse};
pub use self::{authorize::Authorizer, callers::Callers, fan_out::FanOut, moved_tags::MovedTags};
use crate::{
    credentials::Credentials, demand::Demand, fill::Filler, headers, metrics::Counters,
    peers::turn::TURN_PARAM, store::Store,
};

/// The read-only pull API.
pub struct PullApi {
    pub demand: Arc<Demand>,
    pub store: Arc<Store>,
    pub credentials: Arc<Credentials>,
    pub filler: Arc<Filler>,
    pub authorizer: Authorizer,
    pub moved_tags: MovedTags,
    /// This is absent without `--peers`.
    pub fan_out: Option<FanOut>,
    pub counters: Counters,
}

impl Source for PullApi {
    async fn manifest(&self, pull: &Pull, reference: &Reference) -> Answer {
        if probe::is_asked_for(pull) {
            return Ok(probe::manifest(pull, reference)?);
        }
        let mut exchange = self.begin(pull).await?;
        let reply = exchange.manifest(reference).await;
        self.end(&exchange, reply)
    }

    async fn blob(&self, pull: &Pull, digest: &Digest) -> Answer {
        if probe::is_asked_for(pull) {
            return Ok(probe::blob(pull, digest)?);
        }
        let mut exchange = self.begin(pull).await?;
        if let Some(step) = pull.param(TURN_PARAM) {
            return Ok(Box::pin(exchange.turn(&step, digest)).await?);
        }
        let reply = exchange.blob(digest).await;
        self.end(&exchange, reply)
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
        if let Ok(reply) = &reply
            && exchange.upstream_use != UpstreamUse::Own
            && !exchange.pull.is_head()
        {
            self.counters
                .saved_bytes
                .inc_by(reply.length().unwrap_or(0));
        }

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
