//! Checks the logins of a private image's users, and works out which pods it is served to.
//!
//! Routers and the plugin read no Secret. So the image's status names the pull secrets and the
//! ServiceAccounts that would do, which is its *audience*.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::{Duration, Instant},
};

use controller_kit::{Process, events::Event, queue::Action, watch::Key};
use image_usage::pods;
use kube::ResourceExt;
use kuik_core::{ImageRef, api::cache::Access, expiring::ExpiringMap, record::Visibility};
use parking_lot::Mutex;
use registry_access::pull_secrets::PullIdentity;
use tokio::{sync::Semaphore, time::timeout};

use super::{Parts, triggers::Triggers};
use crate::{
    credentials::{self, CHECK_DEADLINE, Credentials, Login, Providers, Recheck, Verdict},
    demand::{Demand, Usage, Use},
    fill::{Filler, Priority},
    store::{IndexedImage, Store},
};

/// A registry that hangs must not take the places of the other passes.
const CHECKS_AT_ONCE: usize = 8;
/// Those that are known to be failing share a few places of their own, and leave the rest alone.
const FAILING_CHECKS_AT_ONCE: usize = 2;
const RETRY_WHEN_BUSY: Duration = Duration::from_secs(1);
const RETRY_WITHOUT_VERDICT: Duration = Duration::from_secs(60);
/// The secrets and ServiceAccounts beyond this many count as not checked.
const MAX_LISTED: usize = 256;
/// A pod that stays refused is told again after this long.
const REFUSAL_REPEAT: Duration = Duration::from_secs(3600);

/// What the registry's last answers mean for some logins and one stored image.
#[derive(Clone, Copy, PartialEq)]
enum LoginState {
    Accepted,
    /// One of them has had this digest, and has been refused since.
    Revoked,
    NeverAccepted,
}

/// The audience of each private image, as the leader last found it. Clones share them.
#[derive(Clone, Default)]
pub struct Audiences {
    by_image: Arc<Mutex<HashMap<ImageRef, Access>>>,
}

impl Audiences {
    pub fn get(&self, image: &ImageRef) -> Option<Access> {
        self.by_image.lock().get(image).cloned()
    }
}

/// The reconciler of private images.
pub struct PrivateImages {
    process: Process,
    demand: Arc<Demand>,
    store: Arc<Store>,
    credentials: Arc<Credentials>,
    filler: Arc<Filler>,
    audiences: Audiences,
    triggers: Triggers,
    slots: Semaphore,
    failing_slots: Semaphore,
    /// The pods that have been told of their revoked login, by their UID.
    told: Mutex<ExpiringMap<(String, ImageRef), ()>>,
}

impl PrivateImages {
    pub fn new(parts: &Parts, audiences: Audiences, triggers: Triggers) -> Self {
        Self {
            process: parts.process.clone(),
            told: Mutex::default(),
            demand: parts.demand.clone(),
            store: parts.store.clone(),
            credentials: parts.credentials.clone(),
            filler: parts.filler.clone(),
            audiences,
            triggers,
            slots: Semaphore::new(CHECKS_AT_ONCE),
            failing_slots: Semaphore::new(FAILING_CHECKS_AT_ONCE),
        }
    }

    pub fn forget_removed(&self) {
        let mut audiences = self.audiences.by_image.lock();
        audiences.retain(|image, _| self.store.image(image).is_some());
    }

    pub async fn check(&self, image: &ImageRef, recheck: Recheck) -> anyhow::Result<Action> {
        // A pin would keep the content of a removed image for as long as upstream takes.
        let Some(stored) = self.store.unpinned_image(image) else {
            return Ok(Action::await_change());
        };
        if stored.visibility != Visibility::Private
            || stored.is_unconfirmed()
            || !self.demand.has_image(image)
        {
            return Ok(Action::await_change());
        }
        if self.demand.pods.contains(&Use::FailingOn(image.clone())) {
            Box::pin(self.publish_refusals(&stored)).await?;
        }
        let health = self.credentials.registry.health(stored.origin().registry());
        let slots = if health.is_failing {
            &self.failing_slots
        } else {
            &self.slots
        };
        let Ok(_slot) = slots.try_acquire() else {
            return Ok(Action::requeue(RETRY_WHEN_BUSY));
        };
        let asking = Box::pin(self.ask_upstream(&stored, recheck));
        // Without a verdict the earlier answers stand.
        let verdict = timeout(CHECK_DEADLINE, asking).await.unwrap_or(None);
        if verdict == Some(Verdict::Public) {
            // A fill records that the image has become public.
            self.filler.start(image, Priority::Routine);
        }

        let audience = Box::pin(self.audience(&stored, verdict)).await?;
        self.publish(image, audience);
        if !self.demand.serves_refused_logins(image.repo()) {
            for pod in self.demand.pods.find(&Use::FailingOn(image.clone())) {
                Box::pin(self.tell_if_revoked(&pod, &stored)).await?;
            }
        }
        // A check of all logins comes again by the clock.
        if verdict.is_none() && recheck == Recheck::NewLogins {
            return Ok(Action::requeue(RETRY_WITHOUT_VERDICT));
        }
        Ok(Action::await_change())
    }

    /// A pull may just have cost a login its grant. Its pod is moved by what the status says, so that
    /// does not wait for a check of all logins, which takes long on a slow registry.
    async fn publish_refusals(&self, stored: &IndexedImage) -> anyhow::Result<()> {
        let Some(previous) = self.audiences.get(&stored.image) else {
            return Ok(());
        };
        let audience = self.audience(stored, None).await?;
        let was_accepted = |name: &String| previous.accepted.contains(name);
        if audience.refused.iter().any(was_accepted) {
            self.publish(&stored.image, audience);
        }
        Ok(())
    }

    fn publish(&self, image: &ImageRef, audience: Access) {
        let previous = self
            .audiences
            .by_image
            .lock()
            .insert(image.clone(), audience.clone());
        if previous != Some(audience) {
            self.triggers.review_images_with(&Use::Image(image.clone()));
        }
    }

    /// Gives `None` unless every login has had a clear answer.
    async fn ask_upstream(&self, stored: &IndexedImage, recheck: Recheck) -> Option<Verdict> {
        let upstream = self
            .credentials
            .of_users(&stored.image, stored.origin())
            .await;
        if upstream.logins.is_empty() && recheck == Recheck::NewLogins {
            return Some(Verdict::Refused);
        }
        match upstream
            .check_credentials(&self.credentials.grants, stored, recheck)
            .await
        {
            Ok(Verdict::PartlyAccepted) => None,
            Err(error) => {
                tracing::debug!(%error, "the earlier answers stand until the next check");
                None
            }
            Ok(verdict) => Some(verdict),
        }
    }

    /// `verdict` is what upstream has just said of the users' logins, if it answered.
    async fn audience(
        &self,
        stored: &IndexedImage,
        verdict: Option<Verdict>,
    ) -> anyhow::Result<Access> {
        let origin = stored.origin();
        let serves_revoked = self.demand.serves_refused_logins(stored.image.repo());
        let providers = self.credentials.of(&[], origin, Providers::NameOnly).await;
        let mut audience = Access {
            every_pod: match self.state_of(&providers.logins, stored).await? {
                LoginState::Accepted => true,
                LoginState::Revoked => serves_revoked,
                LoginState::NeverAccepted => false,
            },
            node_login: self.credentials.grants.accepts_nodes(origin).await?,
            ..Access::default()
        };

        for (name, source) in self.sources(&stored.image) {
            let logins = self.secret_logins(&source, stored).await?;
            match self.state_of(&logins, stored).await? {
                LoginState::Accepted => audience.accepted.push(name),
                LoginState::Revoked if serves_revoked => audience.tolerated.push(name),
                LoginState::NeverAccepted if !logins.is_empty() && verdict.is_none() => {}
                LoginState::Revoked | LoginState::NeverAccepted => audience.refused.push(name),
            }
        }
        audience.accepted.sort();
        audience.tolerated.sort();
        audience.refused.sort();
        Ok(audience)
    }

    /// The pull secrets and the ServiceAccounts to list, by their names. Those of failing pods come
    /// first, since only a listed one is moved to the cache.
    fn sources(&self, image: &ImageRef) -> Vec<(String, PullIdentity)> {
        let failing = self.demand.pods.find(&Use::FailingOn(image.clone()));
        let is_failing =
            |identity: &Arc<PullIdentity>| failing.iter().any(|pod| pod.identity == *identity);
        let (first, rest): (Vec<_>, Vec<_>) = credentials::identities(&self.demand, image)
            .into_iter()
            .partition(is_failing);
        // The failing pods of one namespace must not crowd out the other namespaces either.
        let identities = credentials::one_namespace_after_another([first, rest].concat());

        let mut names = HashSet::new();
        let sources = identities.iter().flat_map(|identity| identity.sources());
        sources
            .filter(|(name, _)| names.insert(name.clone()))
            .take(MAX_LISTED)
            .collect()
    }

    async fn secret_logins(
        &self,
        identity: &PullIdentity,
        stored: &IndexedImage,
    ) -> anyhow::Result<Vec<Login>> {
        match self
            .credentials
            .secrets
            .credentials(identity, stored.origin())
            .await
        {
            Ok(found) => Ok(found.credentials.into_iter().map(Login::Secret).collect()),
            // The earlier audience stands until every read is answered.
            Err(partial) => anyhow::bail!(partial.problems.join("; ")),
        }
    }

    async fn state_of(
        &self,
        logins: &[Login],
        stored: &IndexedImage,
    ) -> anyhow::Result<LoginState> {
        let grants = &self.credentials.grants;
        let mut state = LoginState::NeverAccepted;
        for login in logins {
            if grants.is_accepted(stored.origin(), login).await? {
                return Ok(LoginState::Accepted);
            }
            if grants
                .was_shown(stored.origin(), login, &stored.root)
                .await?
            {
                state = LoginState::Revoked;
            }
        }
        Ok(state)
    }

    /// A token that runs out can be an outage too, so the event names the setting for that.
    async fn tell_if_revoked(&self, usage: &Usage, stored: &IndexedImage) -> anyhow::Result<()> {
        let Some(failing) = &usage.failing else {
            return Ok(());
        };
        let uid = failing.pod.uid().unwrap_or_default();
        let key = (uid.clone(), stored.image.clone());
        if self.told.lock().get(&key, Instant::now()).is_some() {
            return Ok(());
        }
        let logins = self.secret_logins(&usage.identity, stored).await?;
        if self.state_of(&logins, stored).await? != LoginState::Revoked {
            return Ok(());
        }
        self.told
            .lock()
            .insert(key, (), Instant::now(), REFUSAL_REPEAT);
        let message = format!(
            "{} no longer accepts this pod's login, so the cached copy of {} is not served to it. \
             Renew the pull secret, or have an administrator set spec.serveRefusedLogins on its \
             Repository, or --serve-refused-logins for all",
            stored.origin().registry(),
            stored.image
        );
        let pod = pods::reference(&Key::of(&failing.pod), &uid);
        Event::warning("LoginRefused", message)
            .publish(&self.process, &pod)
            .await;
        Ok(())
    }
}
