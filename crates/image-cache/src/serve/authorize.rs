//! Decides whether a node may have a private image.
//!
//! It may if it runs a pod that uses the image's repository, and upstream has accepted that pod's
//! own credentials. For an image that came from a node, the pod's namespace must have run it. A
//! node that the cache has told to pull ahead needs no pod. The node is known from its proxy's
//! token.

use std::{collections::BTreeSet, fmt::Display, sync::Arc, time::Duration};

use controller_kit::{memo::Memo, secrets::PullIdentity};
use futures::StreamExt;
use http::StatusCode;
use kuik_core::{Digest, ImageRef, Repo, record::Visibility};
use oci_serve::{ErrorCode, Refusal};
use tokio::time::{Instant, timeout, timeout_at};

use super::{Callers, lookup::WATCH_LAG};
use crate::{
    credentials::{CHECK_DEADLINE, Credentials, Providers, Recheck, Verdict},
    demand::{Demand, Use},
    fill::{Filler, Priority},
    metrics::Counters,
    peers::Directory,
    store::{IndexedImage, Store},
};

/// How long it stands that a pod's credentials are accepted.
const ACCEPTANCE_REUSE: Duration = Duration::from_secs(10);
/// A refusal stands for less, so that a mended secret works soon.
const REFUSAL_REUSE: Duration = Duration::from_secs(2);

const CHECKS_AT_ONCE: usize = 16;

/// Checks the pulls of private images.
pub struct Authorizer {
    callers: Arc<Callers>,
    demand: Arc<Demand>,
    store: Arc<Store>,
    credentials: Arc<Credentials>,
    filler: Arc<Filler>,
    directory: Directory,
    counters: Counters,
    /// Each of a pull's requests is checked, and this spares hashing the credentials for each.
    grants: Memo<Question, bool>,
    /// What upstream has said of credentials that have no grant.
    upstream_answers: Memo<Question, bool>,
}

/// Whether the credentials of `identity` are accepted for `image`, as it came from `origin`.
#[derive(PartialEq, Eq, Hash)]
struct Question {
    image: ImageRef,
    origin: Repo,
    identity: Arc<PullIdentity>,
}

impl Authorizer {
    pub fn new(
        callers: Arc<Callers>,
        store: Arc<Store>,
        credentials: Arc<Credentials>,
        filler: Arc<Filler>,
        directory: Directory,
        counters: Counters,
    ) -> Self {
        Self {
            callers,
            demand: credentials.demand.clone(),
            store,
            credentials,
            filler,
            directory,
            counters,
            grants: Memo::new(ACCEPTANCE_REUSE),
            upstream_answers: Memo::new(CHECK_DEADLINE + ACCEPTANCE_REUSE),
        }
    }

    /// The node whose proxy has `token`, if there is one.
    pub async fn node_of(&self, token: Option<&str>) -> Result<Option<Arc<str>>, Refusal> {
        let Some(token) = token else {
            return Ok(None);
        };
        let caller = self.callers.identify(token).await.map_err(cannot_check)?;
        Ok(caller.and_then(|caller| caller.node().cloned()))
    }

    /// Fails unless the node whose proxy has `token` may have the content `digest` of `image`.
    pub async fn authorize(
        &self,
        token: Option<&str>,
        image: &IndexedImage,
        digest: &Digest,
    ) -> Result<(), Refusal> {
        let denial = |why: &str| {
            let message = format!("{} needs credentials, and {why}", image.image.repo());
            Refusal::new(StatusCode::FORBIDDEN, ErrorCode::Denied, message)
        };
        // This is not counted as a denial, since a proxy first asks for every blob without TLS.
        if token.is_none() {
            return Err(denial(
                "is served only to a node's proxy, with its token and over TLS",
            ));
        }
        let Some(node) = self.node_of(token).await? else {
            self.counters.denials.inc();
            return Err(denial("the token is not one of a node's proxy"));
        };
        if !self.demand.is_synced() {
            return Err(cannot_check(
                "the cache has not yet read the cluster's pods",
            ));
        }

        // The pod that the node pulls for may not have reached us yet.
        let deadline = Instant::now() + WATCH_LAG;
        loop {
            let change = self.demand.next_change();
            if self.is_to_pull_ahead(&node, image.image.repo(), digest)
                || self.runs_entitled_pod(&node, image, digest).await
            {
                return Ok(());
            }
            if Instant::now() >= deadline || timeout_at(deadline, change).await.is_err() {
                self.counters.denials.inc();
                let why = if image.node_copy.is_some() {
                    format!("no pod on {node} is of a namespace that has run it")
                } else {
                    format!("no pod on {node} has pull credentials that its registry has accepted")
                };
                return Err(denial(&why));
            }
        }
    }

    /// An order entitles a node to that image alone, and not to the rest of its repository.
    fn is_to_pull_ahead(&self, node: &str, repo: &Repo, digest: &Digest) -> bool {
        self.directory
            .ordered_digests(node, repo)
            .iter()
            .any(|root| {
                let ordered = self.store.index.with_manifest(repo, root);
                let is_its_own =
                    |image: &Arc<IndexedImage>| image.needs(digest) && image.has_proven(digest);
                ordered.iter().any(is_its_own)
            })
    }

    async fn runs_entitled_pod(
        &self,
        node: &Arc<str>,
        image: &IndexedImage,
        digest: &Digest,
    ) -> bool {
        let repo = image.image.repo();
        let mut identities = BTreeSet::new();
        for pod in self.demand.pods.find(&Use::Node(node.clone())) {
            if pod.images.iter().any(|used| used.image.repo() == repo) {
                identities.insert(pod.identity.clone());
            }
        }
        // An image whose visibility was never recorded has no grants, so using it is enough.
        if image.visibility == Visibility::Unchecked {
            return !identities.is_empty();
        }

        let namespaces = self.store.index.namespaces_with(repo, digest);
        let mut of_pods = identities.iter().map(|identity| &*identity.namespace);
        if of_pods.any(|namespace| namespaces.contains(namespace)) {
            return true;
        }
        // No login has been shown to be good for content that upstream has never shown.
        if image.is_unconfirmed() {
            return false;
        }

        // One pod with a grant is enough, so no neighbour's new password makes it wait for
        // upstream.
        for identity in &identities {
            let look = |_last| Box::pin(self.has_grant(image, identity.clone()));
            if self
                .grants
                .get(Question::of(image, identity), max_age, look)
                .await
            {
                return true;
            }
        }

        let checks: Vec<_> = identities
            .iter()
            .map(|identity| self.is_accepted(image, identity))
            .collect();
        let answers = futures::stream::iter(checks).buffer_unordered(CHECKS_AT_ONCE);
        answers.any(std::future::ready).await
    }

    /// In an outage this must wait neither for upstream nor for a cloud's login.
    async fn has_grant(&self, image: &IndexedImage, identity: Arc<PullIdentity>) -> bool {
        let upstream = self
            .credentials
            .of(&[identity], image.origin(), Providers::NameOnly)
            .await;
        matches!(upstream.has_grant(&self.store).await, Ok(true))
    }

    async fn is_accepted(&self, image: &IndexedImage, identity: &Arc<PullIdentity>) -> bool {
        let ask = |_last| Box::pin(self.ask_upstream(image, identity.clone()));
        self.upstream_answers
            .get(Question::of(image, identity), max_age, ask)
            .await
    }

    async fn ask_upstream(&self, image: &IndexedImage, identity: Arc<PullIdentity>) -> bool {
        let ask_upstream = async {
            let upstream = self
                .credentials
                .of(&[identity], image.origin(), Providers::Run)
                .await;
            upstream
                .check_credentials(&self.store, image, Recheck::NewLogins)
                .await
        };
        match timeout(CHECK_DEADLINE, ask_upstream).await {
            Ok(Ok(Verdict::Accepted | Verdict::PartlyAccepted)) => true,
            Ok(Ok(Verdict::Public)) => {
                // A fill records that the image has become public.
                self.filler.start(&image.image, Priority::Background);
                true
            }
            Ok(Ok(Verdict::Refused) | Err(_)) | Err(_) => false,
        }
    }
}

impl Question {
    fn of(image: &IndexedImage, identity: &Arc<PullIdentity>) -> Self {
        Self {
            image: image.image.clone(),
            origin: image.origin().clone(),
            identity: identity.clone(),
        }
    }
}

fn max_age(is_accepted: &bool) -> Duration {
    if *is_accepted {
        ACCEPTANCE_REUSE
    } else {
        REFUSAL_REUSE
    }
}

fn cannot_check(why: impl Display) -> Refusal {
    Refusal::failed(
        StatusCode::SERVICE_UNAVAILABLE,
        format!("the node cannot be checked: {why}"),
    )
}
