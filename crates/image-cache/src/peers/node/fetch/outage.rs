//! Serves pulls from other nodes while the cache is away, with upstream beside them.
//!
//! No node is ever asked what a tag means. Upstream says that, or else the tag's CachedImage. Nodes
//! are then asked by digest, so the most that one can do is fail to answer.
//!
//! A private image is taken from them only if its CachedImage admits every pod that may be behind
//! the pull, and upstream does not refuse the login that the runtime shows.

use std::{pin::pin, sync::Arc, time::Duration};

use cache_client::{peers::Contact, route::ImageFacts};
use controller_kit::{describe, memo::Memo};
use http::StatusCode;
use kuik_core::{Digest, ImageRef, Reference};
use oci_serve::{Answer, Body, Pull, Refusal, Reply, Source};
use tokio::time::timeout;

use super::{
    Fetcher,
    download::{self, Route, Supplier, Wanted},
    health::Fault,
    holders,
};
use crate::{
    demand::{Freshness, NodePods, Use, name_of},
    headers,
    peers::{
        self, Described,
        node::{Catalog, catalog::API_DEADLINE},
    },
    proxy::{Counted, UpstreamSource},
    registry_wait::wait_for_registry,
};

const FOUND_REUSE: Duration = Duration::from_secs(10);
const NOT_FOUND_REUSE: Duration = Duration::from_secs(1);
/// A request for a blob names only its repository. So many of its images are looked into.
const MAX_GUESSES: usize = 4;

pub struct FromPeers {
    fetcher: Arc<Fetcher>,
    catalog: Arc<Catalog>,
    node_pods: NodePods,
    upstream: Arc<Counted<UpstreamSource>>,
    /// How long upstream has to say what a name means, before the cache's last word is taken.
    tag_timeout: Duration,
    /// These are kept by the image's repository and digest.
    found: Memo<ImageRef, Option<Arc<Found>>>,
}

/// An image that nodes have shown to this one.
struct Found {
    holders: Vec<Contact>,
    described: Described,
}

impl FromPeers {
    pub fn new(
        fetcher: Arc<Fetcher>,
        catalog: Arc<Catalog>,
        upstream: Counted<UpstreamSource>,
        tag_timeout: Duration,
    ) -> Self {
        let proxy = upstream.source.rules.proxy.clone();
        Self {
            node_pods: NodePods::new(fetcher.process.client.clone(), proxy),
            fetcher,
            catalog,
            upstream: Arc::new(upstream),
            tag_timeout,
            found: Memo::new(FOUND_REUSE),
        }
    }

    /// The images that the cache has served of the repositories that `pull` can mean.
    async fn images(&self, pull: &Pull) -> Vec<ImageFacts> {
        let mut images = Vec::new();
        for repo in &pull.candidate_repos {
            let listed = self.catalog.images_of(repo).await;
            images.extend(listed.iter().flat_map(|listed| listed.iter().cloned()));
        }
        // The pull is most likely for a pod of this node that has not started.
        images.sort_by_cached_key(|facts| {
            let pods = self
                .upstream
                .source
                .pods
                .find(&Use::Image(facts.image.clone()));
            let mut uses = pods.iter().flat_map(|pod| &pod.images);
            let is_awaited = uses.any(|used| used.image == facts.image && !used.has_started);
            (!is_awaited, pods.is_empty())
        });
        images
    }

    /// Answers the request with which a pull begins, for a name that the cache has served.
    async fn resolve(&self, pull: &Pull, reference: &Reference, facts: &ImageFacts) -> Answer {
        // A runtime asks its mirror before upstream, where it may have a login that we lack. It gets
        // what only nodes can vouch for once that pull has failed.
        let pods = &self.upstream.source.pods;
        let has_failed_here = pods.contains(&Use::FailingOn(facts.image.clone()));
        let is_first_try = pull.is_mirrored && !has_failed_here;
        let needs_login = facts.access.is_some() && !facts.is_unconfirmed;
        if is_first_try && needs_login && pull.login().is_none() {
            return Err(Refusal::challenge().into());
        }

        let registry = facts.image.repo().registry();
        let health = self.upstream.source.registry.health(registry);
        let wait = wait_for_registry(&health, self.tag_timeout);
        let mut asking = pin!(self.upstream.manifest(pull, reference));
        let failure = match timeout(wait, &mut asking).await {
            Ok(Ok(reply)) => return Ok(reply),
            Ok(Err(failure)) => Some(failure),
            Err(_) => None,
        };
        let is_refused = failure
            .as_ref()
            .is_some_and(|failure| failure.status() == StatusCode::FORBIDDEN);
        let is_left_to_upstream = if is_refused {
            is_first_try || pull.login().is_some()
        } else {
            is_first_try && facts.is_unconfirmed
        };
        if !is_left_to_upstream
            && self.may_have(pull, facts, Freshness::New).await
            && let Some(found) = self.find(facts).await
            && let Some(reply) = found.manifest(&found.described.record.root)
        {
            return Ok(reply);
        }
        match failure {
            Some(failure) => Err(failure),
            None => asking.await,
        }
    }

    /// Whether the image's CachedImage admits every pod that may be behind the pull.
    async fn may_have(&self, pull: &Pull, facts: &ImageFacts, freshness: Freshness) -> bool {
        if facts.access.is_none() {
            return true;
        }
        let node = &self.fetcher.local.name;
        let pullers = self.node_pods.pullers(node, facts.image.repo(), freshness);
        let warn = |why: &_| tracing::warn!("the pull is left to upstream: {why}");
        let Ok(pullers) = pullers.await.inspect_err(warn) else {
            return false;
        };
        let identities = pullers.identities(name_of(pull));
        let is_admitted = |identity: &Arc<_>| facts.is_served_to(identity) == Some(true);
        !identities.is_empty() && identities.iter().all(is_admitted)
    }

    /// The image that has a manifest or a blob, if nodes hold one.
    async fn owner_of(&self, pull: &Pull, digest: &Digest) -> Option<Arc<Found>> {
        let mut images = self.images(pull).await;
        images.sort_by_key(|facts| facts.served_digest.as_ref() != Some(digest));
        for facts in images.iter().take(MAX_GUESSES) {
            if self.may_have(pull, facts, Freshness::Recent).await
                && let Some(found) = self.find(facts).await
                && found
                    .described
                    .record
                    .content()
                    .any(|(held, _)| held == digest)
            {
                return Some(found);
            }
        }
        None
    }

    async fn find(&self, facts: &ImageFacts) -> Option<Arc<Found>> {
        let root = facts.served_digest.as_ref()?;
        let pinned = facts.image.repo().image(Reference::Digest(root.clone()));
        let max_age = |found: &Option<_>| match found {
            Some(_) => FOUND_REUSE,
            None => NOT_FOUND_REUSE,
        };
        let look = |_last| Box::pin(self.ask_holders(&pinned, root));
        self.found.get(pinned.clone(), max_age, look).await
    }

    async fn ask_holders(&self, pinned: &ImageRef, root: &Digest) -> Option<Arc<Found>> {
        let Fetcher { process, local, .. } = &*self.fetcher;
        let listing = holders::find(&process.client, local, pinned);
        let warn = |error: &_| tracing::warn!("cannot list ImagePeers: {}", describe(error));
        let Ok(holders) = timeout(API_DEADLINE, listing).await else {
            tracing::warn!("cannot list ImagePeers: the API server is too slow");
            return None;
        };
        let holders = holders.inspect_err(warn).ok()?;

        let fetch = |digest: Digest| {
            let peers = self.fetcher.peers(&holders, None);
            async move {
                let found = peers::manifest_from_any(&peers, pinned.repo(), &digest).await;
                let (position, manifest) = found?;
                for overtaken in &peers[..position] {
                    self.fetcher.peer_health.note(&overtaken.node, Fault::Slow);
                }
                Some(manifest)
            }
        };
        let root = fetch(root.clone()).await?;
        let platforms = [local.platform()?];
        let warn = |error: &_| tracing::warn!(%error, "{pinned} is not taken from other nodes");
        let described = peers::describe(pinned, root, &platforms, fetch).await;
        let described = described.inspect_err(warn).ok()?;
        Some(Arc::new(Found { holders, described }))
    }
}

impl Found {
    fn manifest(&self, digest: &Digest) -> Option<Reply> {
        let Described { record, manifests } = &self.described;
        let (_, bytes) = manifests.iter().find(|(held, _)| held == digest)?;
        let media_type = &record.manifests.get(digest)?.media_type;
        Some(self.marked(Reply::manifest(digest, media_type, bytes.clone())))
    }

    fn marked(&self, reply: Reply) -> Reply {
        let registry = self.described.record.image.repo().registry();
        reply.with_header(headers::REGISTRY, registry)
    }
}

impl Source for FromPeers {
    async fn manifest(&self, pull: &Pull, reference: &Reference) -> Answer {
        if let Reference::Digest(digest) = reference
            && !pull.is_head()
        {
            let found = self.owner_of(pull, digest).await;
            return match found.and_then(|found| found.manifest(digest)) {
                Some(reply) => Ok(reply),
                None => self.upstream.manifest(pull, reference).await,
            };
        }

        let images = self.images(pull).await;
        let is_meant = |facts: &&ImageFacts| match reference {
            Reference::Tag(_) => facts.image.reference() == *reference,
            Reference::Digest(digest) => facts.served_digest.as_ref() == Some(digest),
        };
        match images.iter().find(is_meant) {
            Some(facts) => Box::pin(self.resolve(pull, reference, facts)).await,
            None => self.upstream.manifest(pull, reference).await,
        }
    }

    async fn blob(&self, pull: &Pull, digest: &Digest) -> Answer {
        if let Some(found) = self.owner_of(pull, digest).await
            && let Some(&size) = found.described.record.blobs.get(digest)
        {
            if pull.is_head() {
                return Ok(found.marked(Reply::blob(digest, Some(size), Body::EMPTY)));
            }
            let wanted = Wanted {
                repo: found.described.record.image.repo().clone(),
                digest: digest.clone(),
                size,
            };
            let peers = self.fetcher.peers(&found.holders, None);
            let mut suppliers: Vec<_> = peers.into_iter().map(Supplier::Node).collect();
            suppliers.push(Supplier::trusted(self.upstream.clone(), pull));
            let route = Route {
                suppliers,
                pieces: Vec::new(),
            };
            match download::reply(&self.fetcher, pull, wanted, async { route }).await {
                Ok(reply) => return Ok(found.marked(reply)),
                Err(error) => tracing::warn!(%error, "cannot get a blob from other nodes"),
            }
        }
        self.upstream.blob(pull, digest).await
    }

    async fn referrers(&self, pull: &Pull, subject: &Digest, kind: Option<&str>) -> Answer {
        self.upstream.referrers(pull, subject, kind).await
    }
}
