//! Decides who may have what this node holds. Where that cannot be told, nobody may.
//!
//! | caller | gets |
//! |---|---|
//! | the cache | anything, and it alone learns what a tag means here |
//! | anyone | what the cache calls public |
//! | a node with the cache's pass for a layer | that layer |
//! | a node that proves itself | a private image, if the CachedImage admits one of its pods |

use std::{sync::Arc, time::Duration};

use cache_client::route::ImageFacts;
use controller_kit::{describe, memo::Memo, watch::list_pages};
use http::StatusCode;
use kube::{Api, ResourceExt, api::ListParams};
use kuik_core::{Digest, Reference, Repo, api::peer::ImagePeer, names::is_object_name};
use oci_serve::{Answer, ErrorCode, Pull, Refusal, Source};
use tokio::{sync::Semaphore, time::timeout};

use super::{NodeContent, content::repo_of};
use crate::{
    demand::{Rules, Usage},
    peers::{
        node::{Catalog, catalog::API_DEADLINE},
        protocol::{Claim, Sharing},
        tls,
    },
    proxy::CacheDial,
};

/// How long it stands that a node may have an image.
const ACCEPTANCE_REUSE: Duration = Duration::from_secs(10);
/// A refusal stands for less, since the node's pod may be new.
const REFUSAL_REUSE: Duration = Duration::from_millis(500);
/// Anyone can claim to be a node, which must not use up the proxy's requests to the API server.
const CHECKS_AT_ONCE: usize = 4;

/// The source that other nodes and the cache reach.
pub struct AuthorizedContent {
    content: NodeContent,
    catalog: Arc<Catalog>,
    cache: Arc<CacheDial>,
    rules: Arc<Rules>,
    client: kube::Client,
    answers: Memo<Question, bool>,
    checks: Semaphore,
}

/// Whether the caller with this certificate is `node`, and may have one of these images.
#[derive(PartialEq, Eq, Hash)]
struct Question {
    node: String,
    certificate: Digest,
    repo: Repo,
    roots: Vec<Digest>,
}

impl AuthorizedContent {
    pub fn new(
        content: NodeContent,
        catalog: Arc<Catalog>,
        cache: Arc<CacheDial>,
        rules: Arc<Rules>,
        client: kube::Client,
    ) -> Self {
        Self {
            content,
            catalog,
            cache,
            rules,
            client,
            answers: Memo::new(ACCEPTANCE_REUSE),
            checks: Semaphore::new(CHECKS_AT_ONCE),
        }
    }

    async fn authorize(&self, pull: &Pull, digest: &Digest) -> Result<(), Refusal> {
        let repo = repo_of(pull);
        let claim = pull.token().map(Claim::parse);
        let pass = claim.as_ref().and_then(|claim| claim.pass);
        let sharing = self.content.holdings.sharing_of(repo, digest);
        let is_shared_with_caller = sharing.as_ref().is_some_and(|sharing| match sharing {
            Sharing::Public => true,
            // Digests are compared, so that the time this takes tells nothing of the pass.
            Sharing::WithPass(wanted) => pass.map(Digest::of) == Some(Digest::of(&**wanted)),
        });
        if is_shared_with_caller || self.cache.is_shown_in(pull.certificates()) {
            return Ok(());
        }

        let roots = self.content.holdings.roots_with(repo, digest);
        if roots.is_empty() {
            return Err(match sharing {
                Some(_) => denial("it needs the cache's pass"),
                None => pull.unknown(),
            });
        }
        let Some(listed) = self.catalog.images_of(repo).await else {
            return Err(denial("its CachedImage cannot be read"));
        };
        let mut images: Vec<&ImageFacts> = listed.iter().collect();
        images.retain(|image| {
            roots
                .iter()
                .any(|root| image.served_digest.as_ref() == Some(root))
        });
        if images.is_empty() {
            return Err(denial("the cache has never said who may have it"));
        }
        if images.iter().any(|image| image.access.is_none()) {
            return Ok(());
        }

        let (Some(claim), Some(certificate)) = (claim, pull.certificates().first()) else {
            return Err(denial("it is private, and goes only to a node over TLS"));
        };
        let question = Question {
            node: claim.node.into(),
            certificate: Digest::of(certificate),
            repo: repo.clone(),
            roots,
        };
        let check = async {
            let _permit = self.checks.acquire().await;
            let is_node = self.published_certificate(claim.node).await;
            is_node.is_some_and(|published| tls::is_published(certificate, &published))
                && self.runs_entitled_pod(claim.node, &images).await
        };
        let ask = |_last| Box::pin(async { timeout(API_DEADLINE, check).await == Ok(true) });
        if self.answers.get(question, max_age, ask).await {
            return Ok(());
        }
        Err(denial(
            "it is private, and the caller is not known to be a node with a pod that may have it",
        ))
    }

    async fn published_certificate(&self, node: &str) -> Option<String> {
        if !is_object_name(node) {
            return None;
        }
        let peer = Api::<ImagePeer>::all(self.client.clone()).get(node).await;
        let log = |error: &_| tracing::debug!(node, "it is refused: {}", describe(error));
        peer.inspect_err(log).ok()?.status?.certificate
    }

    async fn runs_entitled_pod(&self, node: &str, images: &[&ImageFacts]) -> bool {
        // Only the API server's own cache has the pods by node. etcd would be read whole.
        let on_node = ListParams::default()
            .fields(&format!("spec.nodeName={node}"))
            .match_any();
        let mut is_entitled = false;
        let check = |pod: image_usage::pods::Pod| {
            let namespace = pod.namespace().unwrap_or_default();
            let Some(usage) = Usage::of(&self.rules, &namespace, &pod, |_| false) else {
                return;
            };
            is_entitled |= images.iter().any(|image| {
                let mut repos = usage.images.iter().map(|used| used.image.repo());
                repos.any(|repo| repo == image.image.repo())
                    && image.is_served_to(&usage.identity) == Some(true)
            });
        };
        let listed = list_pages(&Api::all(self.client.clone()), &on_node, check).await;
        let warn = |error: &_| tracing::warn!(node, "it is refused: {}", describe(error));
        listed.inspect_err(warn).is_ok() && is_entitled
    }
}

fn max_age(is_accepted: &bool) -> Duration {
    if *is_accepted {
        ACCEPTANCE_REUSE
    } else {
        REFUSAL_REUSE
    }
}

fn denial(why: &str) -> Refusal {
    let message = format!("this node does not serve it: {why}");
    Refusal::new(StatusCode::FORBIDDEN, ErrorCode::Denied, message)
}

impl Source for AuthorizedContent {
    async fn manifest(&self, pull: &Pull, reference: &Reference) -> Answer {
        match reference {
            Reference::Digest(digest) => self.authorize(pull, digest).await?,
            Reference::Tag(_) if self.cache.is_shown_in(pull.certificates()) => {}
            Reference::Tag(_) => return Err(denial("only the cache may ask for a tag").into()),
        }
        self.content.manifest(pull, reference).await
    }

    async fn blob(&self, pull: &Pull, digest: &Digest) -> Answer {
        self.authorize(pull, digest).await?;
        self.content.blob(pull, digest).await
    }

    async fn referrers(&self, pull: &Pull, subject: &Digest, kind: Option<&str>) -> Answer {
        self.content.referrers(pull, subject, kind).await
    }
}
