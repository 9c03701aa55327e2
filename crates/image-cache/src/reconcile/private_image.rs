//! Checks the logins of a private image's users, and works out which pods it is served to.
//!
//! Routers and the plugin read no Secret. So the image's status names the pull secrets and the
//! ServiceAccounts that would do, which is its *audience*.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::Duration,
};

use controller_kit::queue::Action;
use kuik_core::{ImageRef, api::cache::Access, record::Visibility};
use parking_lot::Mutex;
use tokio::{sync::Semaphore, time::timeout};

use super::{Parts, triggers::Triggers};
use crate::{
    credentials::{
        self, CHECK_DEADLINE, Credentials, Login, Providers, Recheck, Upstream, Verdict,
    },
    demand::{Demand, Use},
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
    demand: Arc<Demand>,
    store: Arc<Store>,
    credentials: Arc<Credentials>,
    filler: Arc<Filler>,
    audiences: Audiences,
    triggers: Triggers,
    slots: Semaphore,
    failing_slots: Semaphore,
}

impl PrivateImages {
    pub fn new(parts: &Parts, audiences: Audiences, triggers: Triggers) -> Self {
        Self {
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
        let Some(stored) = self.store.image(image).map(|stored| stored.unpinned()) else {
            return Ok(Action::await_change());
        };
        if stored.visibility != Visibility::Private
            || stored.is_unconfirmed()
            || !self.demand.has_image(image)
        {
            return Ok(Action::await_change());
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
        let verdict = timeout(CHECK_DEADLINE, asking).await.unwrap_or(None);
        if verdict == Some(Verdict::Public) {
            // A fill records that the image has become public.
            self.filler.start(image, Priority::Background);
        }

        let audience = Box::pin(self.audience(&stored, verdict)).await?;
        let previous = self
            .audiences
            .by_image
            .lock()
            .insert(image.clone(), audience.clone());
        if previous != Some(audience) {
            self.triggers.review_images_with(&Use::Image(image.clone()));
        }
        // A check of all logins comes again by the clock.
        if verdict.is_none() && recheck == Recheck::NewLogins {
            return Ok(Action::requeue(RETRY_WITHOUT_VERDICT));
        }
        Ok(Action::await_change())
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
            .check_credentials(&self.store, stored, recheck)
            .await
        {
            Ok(Verdict::PartlyAccepted) | Err(_) => None,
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
        let providers_only = self.credentials.of(&[], origin, Providers::NameOnly).await;
        let mut audience = Access {
            every_pod: providers_only.has_grant(&self.store).await?,
            ..Access::default()
        };

        let identities = credentials::identities(&self.demand, &stored.image);
        let sources: BTreeMap<_, _> = identities
            .iter()
            .flat_map(|identity| identity.sources())
            .collect();
        for (name, source) in sources.into_iter().take(MAX_LISTED) {
            let found = match self.credentials.secrets.credentials(&source, origin).await {
                Ok(found) => found,
                // The earlier audience stands until every read is answered.
                Err(partial) => anyhow::bail!(partial.problems.join("; ")),
            };
            let upstream = Upstream {
                logins: found.credentials.into_iter().map(Login::Secret).collect(),
                ..providers_only.clone()
            };
            if upstream.has_grant(&self.store).await? {
                audience.accepted.push(name);
            } else if upstream.logins.is_empty() || verdict.is_some() {
                audience.refused.push(name);
            }
        }
        Ok(audience)
    }
}
