//! Judges logins as their registry does, and by its last answer where it gives none.

use std::{io, sync::Arc, time::Duration};

use futures::StreamExt;
use kuik_core::{Digest, ImageRef, Reference, Repo, record::Visibility};
use oci_registry::Credential;
use registry_access::pull_secrets::PullIdentity;
use tokio::time::timeout;

use super::{
    questions::{Asker, Questions},
    verdict::{self, Entitlement, RegistryAnswer, Verdict},
};
use crate::{
    credentials::{Credentials, Login, Providers},
    fill::{Filler, Priority},
    store::{IndexedImage, Store},
};

const LOGINS_AT_ONCE: usize = 8;
/// How long a new login waits to hear whether the registry would have shown the image to anyone.
const ANONYMOUS_DEADLINE: Duration = Duration::from_secs(4);

/// What a request is for.
#[derive(Clone, Copy)]
pub struct Subject<'a> {
    /// The name that the registry is asked about.
    pub name: &'a ImageRef,
    /// The stored image under which it would be served.
    pub stored: &'a IndexedImage,
    /// The stored content that would be served.
    pub digest: &'a Digest,
}

#[derive(Clone)]
pub struct LoginJudge {
    pub store: Arc<Store>,
    pub credentials: Arc<Credentials>,
    pub questions: Arc<Questions>,
    pub filler: Arc<Filler>,
}

impl LoginJudge {
    /// What a pod gets with its own pull secrets, or with a login that counts for every pod.
    pub async fn judge_pod(&self, subject: Subject<'_>, identity: &Arc<PullIdentity>) -> Verdict {
        let logins = self.logins_to_ask_with(subject.name, identity).await;
        let cause = match self.judge_logins(subject, logins).await {
            Verdict::Unvouched(cause) if subject.stored.source.is_some() => {
                if self.is_accepted_by_equivalent(subject, identity).await {
                    return Verdict::LastKnown(cause);
                }
                cause
            }
            Verdict::Unvouched(cause) | Verdict::Refused(cause) => cause,
            served => return served,
        };
        if self.has_run_node_copy(subject, identity) {
            return Verdict::LastKnown(cause);
        }
        Verdict::Refused(cause)
    }

    /// Whether a pod's registry is failing it now, and the cache would serve it all the same.
    pub async fn is_outage_for(&self, name: &ImageRef, identity: &Arc<PullIdentity>) -> bool {
        // Nodes may serve what the store has lost, and then there is nothing to judge a login by.
        let Some(stored) = self.store.unpinned_image(name) else {
            return true;
        };
        let subject = Subject {
            name,
            stored: &stored,
            digest: &stored.root,
        };
        let verdict = self.judge_pod(subject, identity).await;
        let health = self.credentials.registry.health(name.repo().registry());
        match verdict {
            // A deleted tag is no outage. The pod's node may hold the image, and start it as it is.
            Verdict::LastKnown(_) => health.is_failing || !health.paused_for.is_zero(),
            // A registry that meters pulls goes on answering HEAD when none is left.
            Verdict::Current(_) => health.quota.is_some_and(|quota| quota.remaining == 0),
            Verdict::Unvouched(_) | Verdict::Refused(_) => false,
        }
    }

    /// The best that any of the logins gets, or else what anyone gets.
    pub async fn judge_logins(&self, subject: Subject<'_>, logins: Vec<Login>) -> Verdict {
        let judgements: Vec<_> = logins
            .iter()
            .map(|login| self.judge_login(subject, login))
            .collect();
        let mut verdicts = futures::stream::iter(judgements).buffer_unordered(LOGINS_AT_ONCE);
        let mut best: Option<Verdict> = None;
        while let Some(verdict) = verdicts.next().await {
            if let Verdict::Current(_) = verdict {
                return verdict;
            }
            best = Some(best.into_iter().fold(verdict, Verdict::better_of));
        }
        match best {
            Some(served @ Verdict::LastKnown(_)) => served,
            // The image may have become public.
            Some(refusal) => match self.judge_login(subject, &Login::ANONYMOUS).await {
                current @ Verdict::Current(_) => current,
                _ => refusal,
            },
            None => self.judge_login(subject, &Login::ANONYMOUS).await,
        }
    }

    /// Whether a pod may have stored content by what is known already. Nobody is asked.
    pub async fn is_pod_entitled(
        &self,
        subject: Subject<'_>,
        identity: &Arc<PullIdentity>,
    ) -> bool {
        if self.has_run_node_copy(subject, identity) {
            return true;
        }
        let mut repos = vec![subject.stored.image.repo()];
        repos.extend(&subject.stored.source);
        for repo in repos {
            let identities = std::slice::from_ref(identity);
            let upstream = self.credentials.of(identities, repo, Providers::NameOnly);
            for login in upstream.await.logins.iter().chain([&Login::ANONYMOUS]) {
                if self.entitlement(subject, repo, login).await != Entitlement::None {
                    return true;
                }
            }
        }
        false
    }

    /// What is known of a login for `repo`. A store that cannot tell vouches for nobody.
    pub async fn entitlement(
        &self,
        subject: Subject<'_>,
        repo: &Repo,
        login: &Login,
    ) -> Entitlement {
        let grants = &self.credentials.grants;
        match subject.stored.visibility {
            // No login has been shown to be good for content that upstream has never shown.
            _ if subject.stored.is_unconfirmed() => return Entitlement::None,
            Visibility::Public => return Entitlement::Public,
            // Such a record is older than grants, and is served until upstream has been asked.
            Visibility::Unchecked => return Entitlement::Accepted,
            Visibility::Private if *login == Login::ANONYMOUS => return Entitlement::None,
            Visibility::Private => {}
        }
        if self
            .credentials
            .demand
            .serves_refused_logins(subject.stored.image.repo())
        {
            for owner in self.owners(subject) {
                if is_granted(grants.was_shown(repo, login, &owner.root).await) {
                    return Entitlement::Tolerated;
                }
            }
        }
        if is_granted(grants.is_accepted(repo, login).await) {
            Entitlement::Accepted
        } else {
            Entitlement::None
        }
    }

    /// What the registry shows under a name to any who use it, if they have a login.
    pub async fn shown_to_users(&self, name: &ImageRef) -> Option<Digest> {
        match self.questions.ask(name, Asker::Users).await {
            RegistryAnswer::Shows(digest) => Some(digest),
            _ => None,
        }
    }

    /// Has a fill record who may have each image of a repository, now that this has changed.
    pub fn refresh_visibility(&self, repo: &Repo, outdated: Visibility) {
        for stored in self.store.images() {
            if stored.image.repo() == repo && stored.visibility == outdated {
                self.filler.start(&stored.image, Priority::Routine);
            }
        }
    }

    /// Asks the registry about one login, and keeps its answer for a time when it gives none.
    async fn judge_login(&self, subject: Subject<'_>, login: &Login) -> Verdict {
        let repo = subject.name.repo();
        let (answer, entitlement) = tokio::join!(
            self.ask(subject.name, login),
            self.entitlement(subject, repo, login)
        );
        let is_shown_to_others = verdict::depends_on_other_logins(&answer, entitlement)
            && self.shown_to_users(subject.name).await.is_some();

        let grants = &self.credentials.grants;
        match &answer {
            RegistryAnswer::Shows(_) if *login == Login::ANONYMOUS => {
                self.refresh_visibility(repo, Visibility::Private);
            }
            RegistryAnswer::Shows(digest) => self.accept(subject.name, login, digest).await,
            RegistryAnswer::RefusesLogin(_) => grants.refuse(repo, login).await,
            RegistryAnswer::Lacks(_) if is_shown_to_others => grants.refuse(repo, login).await,
            _ => {}
        }
        verdict::judge(answer, entitlement, is_shown_to_others)
    }

    /// The answer to the first of a login's credentials that is not refused.
    async fn ask(&self, name: &ImageRef, login: &Login) -> RegistryAnswer {
        let mut answer = RegistryAnswer::Silent("the cache's own login is not to be had".into());
        for credential in login.credentials() {
            answer = self
                .questions
                .ask(name, Asker::One(credential.clone()))
                .await;
            if !matches!(answer, RegistryAnswer::RefusesLogin(_)) {
                break;
            }
        }
        answer
    }

    async fn accept(&self, name: &ImageRef, login: &Login, digest: &Digest) {
        let grants = &self.credentials.grants;
        if !matches!(grants.is_accepted(name.repo(), login).await, Ok(true)) {
            // An open registry takes any password, which must not count once it is closed again.
            let anonymous = self.questions.ask(name, Asker::One(Credential::Anonymous));
            if let Ok(RegistryAnswer::Shows(_)) = timeout(ANONYMOUS_DEADLINE, anonymous).await {
                return self.refresh_visibility(name.repo(), Visibility::Private);
            }
        }
        grants.accept(name.repo(), login, digest).await;
    }

    /// A cloud's login service may be down with its registry, and is waited for no longer.
    async fn logins_to_ask_with(
        &self,
        name: &ImageRef,
        identity: &Arc<PullIdentity>,
    ) -> Vec<Login> {
        let identities = std::slice::from_ref(identity);
        let read = |providers| self.credentials.of(identities, name.repo(), providers);
        match timeout(self.questions.wait_for(name), read(Providers::Run)).await {
            Ok(upstream) => upstream.logins,
            Err(_) => read(Providers::NameOnly).await.logins,
        }
    }

    /// An image that came from an equivalent repository goes to those whom that one lets in.
    async fn is_accepted_by_equivalent(
        &self,
        subject: Subject<'_>,
        identity: &Arc<PullIdentity>,
    ) -> bool {
        let root = Reference::Digest(subject.stored.root.clone());
        let name = &subject.stored.origin().image(root);
        let logins = self.logins_to_ask_with(name, identity).await;
        let verdict = self.judge_logins(Subject { name, ..subject }, logins).await;
        verdict.is_served()
    }

    /// An image that came from a node goes to the namespaces that have run it.
    fn has_run_node_copy(&self, subject: Subject<'_>, identity: &PullIdentity) -> bool {
        let owners = self.owners(subject);
        let mut copies = owners.iter().filter_map(|owner| owner.node_copy.as_ref());
        copies.any(|copy| copy.namespaces.contains(&*identity.namespace))
    }

    fn owners(&self, subject: Subject<'_>) -> Vec<Arc<IndexedImage>> {
        let repo = subject.stored.image.repo();
        self.store.index.owners(repo, subject.digest)
    }
}

/// A grant that cannot be read admits nobody. The runtime asks again, and nothing is recorded.
fn is_granted(read: io::Result<bool>) -> bool {
    read.unwrap_or_else(|error| {
        tracing::warn!(%error, "cannot read a grant from the store");
        false
    })
}
