//! Decides what a pull gets of a stored image.
//!
//! The registry decides, so it is asked at the start of each pull, with the login that it would
//! have been shown without kuik:
//!
//! - A public image is asked about without any login. That needs no API server.
//! - A runtime that uses the proxy as its mirror is challenged, and shows the kubelet's choice.
//! - A rewritten name carries no login. There the pull secrets are taken of each pod that
//!   [may be behind the pull](crate::demand::Pullers), and all those pods must be let in.
//!
//! The rest of a pull goes by the answers that the registry has given. A node is known from its
//! proxy's token.

use std::{collections::BTreeSet, fmt::Display, sync::Arc};

use cache_client::route::Name;
use futures::future::join_all;
use http::StatusCode;
use kuik_core::{Digest, ImageRef, Repo, record::Visibility};
use oci_registry::Credential;
use oci_serve::{ErrorCode, Pull, Refusal};
use registry_access::pull_secrets::PullIdentity;

use super::{
    Callers,
    logins::{LoginJudge, Subject},
    questions::Asker,
    verdict::{self, Entitlement, RegistryAnswer, Verdict},
};
use crate::{
    credentials::Login,
    demand::{Demand, Freshness, NodePods, Pullers, Use, name_of},
    metrics::Counters,
    peers::cache::Directory,
};

/// Checks pulls.
pub struct Authorizer {
    pub callers: Arc<Callers>,
    pub demand: Arc<Demand>,
    pub node_pods: Arc<NodePods>,
    pub judge: LoginJudge,
    pub directory: Directory,
    pub counters: Counters,
}

/// What a name stands for, to a pull that may have it.
pub enum Meaning {
    /// The registry has just said so. The digest may not be stored yet.
    Current(Digest),
    /// The stored digest stands, for this reason.
    LastKnown(String),
}

/// All that tells whose pull a request is.
struct Claim {
    node: Arc<str>,
    /// The login that the runtime has shown.
    shown: Option<Login>,
    /// Those of the pods that may be behind it.
    identities: BTreeSet<Arc<PullIdentity>>,
    /// Whether it is the pull ahead that the cache has ordered.
    is_ordered: bool,
}

impl Authorizer {
    /// Answers the request with which a pull begins.
    pub async fn resolve(&self, pull: &Pull, subject: Subject<'_>) -> Result<Meaning, Refusal> {
        if subject.stored.visibility != Visibility::Private
            && pull.login().is_none()
            && let Some(meaning) = self.resolve_for_anyone(pull, subject).await?
        {
            return Ok(meaning);
        }
        self.resolve_for_claim(pull, subject).await
    }

    /// Fails unless a later request of a pull may have its content.
    pub async fn authorize(&self, pull: &Pull, subject: Subject<'_>) -> Result<(), Refusal> {
        let claim = self.claim(pull, subject, Freshness::Recent).await?;
        if claim.is_ordered || self.is_entitled(&claim, subject).await {
            return Ok(());
        }
        if !subject.stored.is_unconfirmed() {
            return self.resolve_for_claim(pull, subject).await.map(drop);
        }
        // The pod may be newer than the list.
        let claim = self.claim(pull, subject, Freshness::New).await?;
        if self.is_entitled(&claim, subject).await {
            return Ok(());
        }
        let why = "it came from a node, and goes only to the namespaces that have run it";
        Err(self.deny(pull, subject, why))
    }

    /// The login that the runtime has shown for `repo`, if it has shown one.
    pub async fn shown_login(&self, pull: &Pull, repo: &Repo) -> Result<Option<Login>, Refusal> {
        let Some(credential) = pull.login() else {
            return Ok(None);
        };
        let node = self.proven_node(pull, repo).await?;
        let pullers = self.node_pods.pullers(&node, repo, Freshness::New).await;
        let pullers = pullers.map_err(cannot_check)?;
        Ok(Some(self.classify(credential, repo, &pullers).await))
    }

    /// The node whose proxy has `token`, if there is one.
    pub async fn node_of(&self, token: Option<&str>) -> Result<Option<Arc<str>>, Refusal> {
        let Some(token) = token else {
            return Ok(None);
        };
        let caller = self.callers.identify(token).await.map_err(cannot_check)?;
        Ok(caller.and_then(|caller| caller.node().cloned()))
    }

    /// Whether the pulling node reports a failed pull for a pod with this image.
    pub async fn has_node_failed(&self, pull: &Pull, image: &ImageRef) -> bool {
        let failing = self.demand.pods.find(&Use::FailingOn(image.clone()));
        if failing.is_empty() {
            return false;
        }
        // A node that cannot be identified is treated like one that has not failed, and gets less.
        let Ok(Some(node)) = self.node_of(pull.token()).await else {
            return false;
        };
        failing.iter().any(|pod| pod.node.as_ref() == Some(&node))
    }

    /// Gives `None` if it depends on who is pulling.
    async fn resolve_for_anyone(
        &self,
        pull: &Pull,
        subject: Subject<'_>,
    ) -> Result<Option<Meaning>, Refusal> {
        let Subject { name, stored, .. } = subject;
        let anonymous = Asker::One(Credential::Anonymous);
        let answer = self.judge.questions.ask(name, anonymous).await;
        match &answer {
            RegistryAnswer::Shows(_) => {}
            _ if stored.visibility == Visibility::Unchecked => return Ok(None),
            RegistryAnswer::Silent(_) | RegistryAnswer::BlocksImage(_) => {}
            RegistryAnswer::Throttles(_) => match self.judge.shown_to_users(name).await {
                Some(digest) if digest == *subject.digest => {
                    return Ok(Some(Meaning::Current(digest)));
                }
                Some(_) => return Ok(None),
                None => {}
            },
            RegistryAnswer::Lacks(_) | RegistryAnswer::RefusesLogin(_) => {
                if self.judge.shown_to_users(name).await.is_some() {
                    self.judge
                        .refresh_visibility(name.repo(), Visibility::Public);
                    return Ok(None);
                }
                // The node may have a login of its own that the registry accepts.
                if matches!(answer, RegistryAnswer::RefusesLogin(_))
                    && pull.is_mirrored
                    && !self.has_node_failed(pull, name).await
                {
                    return Err(Refusal::challenge());
                }
            }
        }
        let verdict = verdict::judge(answer, Entitlement::Public, false);
        self.meaning(pull, subject, verdict).map(Some)
    }

    async fn resolve_for_claim(
        &self,
        pull: &Pull,
        subject: Subject<'_>,
    ) -> Result<Meaning, Refusal> {
        let claim = self.claim(pull, subject, Freshness::New).await?;
        if claim.is_ordered {
            return Ok(Meaning::Current(subject.digest.clone()));
        }
        if let Some(login) = &claim.shown {
            match self.judge.judge_logins(subject, vec![login.clone()]).await {
                // The pods may have another right to it, such as the cache's own login in a cloud.
                Verdict::Unvouched(_) if !claim.identities.is_empty() => {}
                verdict => return self.meaning(pull, subject, verdict),
            }
        }

        let pods = claim.identities.iter();
        let verdicts = join_all(pods.map(|pod| self.judge.judge_pod(subject, pod))).await;
        let refusal = verdicts
            .iter()
            .find(|verdict| !verdict.is_served())
            .cloned();
        let verdict = refusal.or_else(|| verdicts.into_iter().reduce(Verdict::better_of));
        let verdict = verdict
            .unwrap_or_else(|| Verdict::Refused(format!("no pod on {} pulls it", claim.node)));
        self.meaning(pull, subject, verdict)
    }

    async fn is_entitled(&self, claim: &Claim, subject: Subject<'_>) -> bool {
        let repo = subject.stored.image.repo();
        if let Some(login) = &claim.shown
            && self.judge.entitlement(subject, repo, login).await != Entitlement::None
        {
            return true;
        }
        for identity in &claim.identities {
            if !self.judge.is_pod_entitled(subject, identity).await {
                return false;
            }
        }
        !claim.identities.is_empty()
    }

    async fn claim(
        &self,
        pull: &Pull,
        subject: Subject<'_>,
        freshness: Freshness,
    ) -> Result<Claim, Refusal> {
        let repo = subject.stored.image.repo();
        let node = self.proven_node(pull, repo).await?;
        let pullers = self.node_pods.pullers(&node, repo, freshness).await;
        let pullers = pullers.map_err(cannot_check)?;

        let name = name_of(pull);
        let shown = match pull.login() {
            Some(credential) => Some(self.classify(credential, repo, &pullers).await),
            // A runtime that has no login to show, or none that fits a challenge, comes back after
            // its pull has failed. Its pods are then judged as under a rewritten name.
            None if pull.is_mirrored && !pullers.has_any_failed(name) => {
                return Err(Refusal::challenge());
            }
            None => None,
        };
        let is_ordered = name == Name::Proxy
            && !pullers.is_any_waiting(name)
            && self.is_to_pull_ahead(&node, repo, subject.digest);
        Ok(Claim {
            shown,
            identities: pullers.identities(name),
            is_ordered,
            node,
        })
    }

    async fn proven_node(&self, pull: &Pull, repo: &Repo) -> Result<Arc<str>, Refusal> {
        // This is not counted as a denial, since a proxy first asks for every blob without TLS.
        if pull.token().is_none() {
            let why = "it is served only to a node's proxy, with its token and over TLS";
            return Err(denial(repo, why));
        }
        self.node_of(pull.token()).await?.ok_or_else(|| {
            self.counters.denials.inc();
            denial(repo, "the token is not one of a node's proxy")
        })
    }

    /// Tells a node's own login from a pod's. It is the node's only if it is known to be in no pull
    /// secret of the pods, since a pod chooses what is in those.
    async fn classify(&self, credential: &Credential, repo: &Repo, pullers: &Pullers) -> Login {
        let secrets = &self.judge.credentials.secrets;
        let mut is_nodes = pullers.under(Name::Original).next().is_some();
        for puller in pullers.under(Name::Original) {
            let found = secrets.credentials(&puller.identity, repo).await;
            is_nodes &= found.is_ok_and(|found| !found.credentials.contains(credential));
        }
        if is_nodes {
            Login::Node(credential.clone())
        } else {
            Login::Secret(credential.clone())
        }
    }

    /// An order entitles a node to that image alone, and not to the rest of its repository.
    fn is_to_pull_ahead(&self, node: &str, repo: &Repo, digest: &Digest) -> bool {
        let ordered = self.directory.ordered_digests(node, repo);
        let owners = self.judge.store.index.owners(repo, digest);
        let mut manifests = owners.iter().flat_map(|owner| owner.manifests.keys());
        manifests.any(|manifest| ordered.contains(manifest))
    }

    fn meaning(
        &self,
        pull: &Pull,
        subject: Subject<'_>,
        verdict: Verdict,
    ) -> Result<Meaning, Refusal> {
        match verdict {
            Verdict::Current(digest) => Ok(Meaning::Current(digest)),
            Verdict::LastKnown(cause) => Ok(Meaning::LastKnown(cause)),
            Verdict::Unvouched(cause) => {
                let why = format!("its registry has never accepted this login, and {cause}");
                Err(self.deny(pull, subject, &why))
            }
            Verdict::Refused(cause) => Err(self.deny(pull, subject, &cause)),
        }
    }

    fn deny(&self, pull: &Pull, subject: Subject<'_>, why: &str) -> Refusal {
        if pull.is_mirrored && pull.login().is_none() {
            return Refusal::challenge();
        }
        self.counters.denials.inc();
        denial(subject.stored.image.repo(), why)
    }
}

fn denial(repo: &Repo, why: &str) -> Refusal {
    let message = format!("{repo} is not served to this pull: {why}");
    Refusal::new(StatusCode::FORBIDDEN, ErrorCode::Denied, message)
}

fn cannot_check(why: impl Display) -> Refusal {
    Refusal::failed(
        StatusCode::SERVICE_UNAVAILABLE,
        format!("the node cannot be checked: {why}"),
    )
}
