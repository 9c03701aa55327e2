//! Asks a registry by HEAD what a name stands for, at the start of each pull. Registries do not
//! meter that.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use controller_kit::Process;
use futures::{
    FutureExt,
    future::{BoxFuture, Shared},
};
use jiff::Timestamp;
use kuik_core::{Digest, ImageRef, expiring::ExpiringMap};
use oci_registry::{Credential, Finding, Remote, Retry};
use parking_lot::Mutex;
use tokio::time::timeout_at;

use super::verdict::RegistryAnswer;
use crate::{credentials::Credentials, registry_wait::wait_for_registry};

/// A pull joins a question that is still open and at most this old. An older one may be answered
/// with what the tag was before a push, and whoever has pushed expects the new content.
const SHARING_WINDOW: Duration = Duration::from_millis(250);
/// A CachedImage's status remembers for longer, but less exactly.
const OBSERVATION_MEMORY: Duration = Duration::from_secs(24 * 3600);

/// With whose credentials a question is asked.
#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Asker {
    One(Credential),
    /// Those of all who use the image, in turn.
    Users,
}

type Question = Shared<BoxFuture<'static, RegistryAnswer>>;

pub struct Questions {
    process: Process,
    credentials: Arc<Credentials>,
    /// How long a registry has to answer.
    timeout: Duration,
    open: Mutex<ExpiringMap<(ImageRef, Asker), Question>>,
    /// When a registry last showed each name as each digest.
    observations: Mutex<ExpiringMap<(ImageRef, Digest), Timestamp>>,
}

impl Questions {
    pub fn new(process: Process, credentials: Arc<Credentials>, timeout: Duration) -> Arc<Self> {
        Arc::new(Self {
            process,
            credentials,
            timeout,
            open: Mutex::default(),
            observations: Mutex::default(),
        })
    }

    /// How long a pull waits for anything that the image's registry has to say.
    pub fn wait_for(&self, image: &ImageRef) -> Duration {
        let health = self.credentials.registry.health(image.repo().registry());
        wait_for_registry(&health, self.timeout)
    }

    /// The question goes on after the caller has stopped waiting, so that a late answer still ends
    /// the registry's time as a failing one.
    pub async fn ask(self: &Arc<Self>, image: &ImageRef, asker: Asker) -> RegistryAnswer {
        let asked_at = tokio::time::Instant::now();
        let question = self.join_or_start(image, asker);
        let mut waited = Duration::ZERO;
        // The answer to another question may show meanwhile that the registry is back.
        while waited < self.wait_for(image) {
            waited = self.wait_for(image);
            if let Ok(answer) = timeout_at(asked_at + waited, question.clone()).await {
                return answer;
            }
        }
        let registry = image.repo().registry();
        RegistryAnswer::Silent(format!("{registry} has not answered within {waited:?}"))
    }

    /// When the registry last said that `image` is `digest`, if it did so in the last day.
    pub fn last_sighting(&self, image: &ImageRef, digest: &Digest) -> Option<Timestamp> {
        let key = (image.clone(), digest.clone());
        self.observations.lock().get(&key, Instant::now()).copied()
    }

    fn join_or_start(self: &Arc<Self>, image: &ImageRef, asker: Asker) -> Question {
        let key = (image.clone(), asker.clone());
        let now = Instant::now();
        let mut open = self.open.lock();
        if let Some(question) = open.get(&key, now)
            && question.peek().is_none()
        {
            return question.clone();
        }
        let question = self.clone().send(image.clone(), asker).boxed().shared();
        open.insert(key, question.clone(), now, SHARING_WINDOW);
        self.process.spawn("question", question.clone().map(drop));
        question
    }

    async fn send(self: Arc<Self>, image: ImageRef, asker: Asker) -> RegistryAnswer {
        let remote = self.remote(&image, asker).await;
        let remote = remote
            .with_retry(Retry::ONCE)
            .with_stall_timeout(self.timeout);
        let finding = remote.find(&image.reference()).await;
        if let Finding::Present(digest) = &finding {
            let key = (image, digest.clone());
            let mut observations = self.observations.lock();
            observations.insert(key, Timestamp::now(), Instant::now(), OBSERVATION_MEMORY);
        }
        finding.into()
    }

    async fn remote(&self, image: &ImageRef, asker: Asker) -> Remote {
        let repo = image.repo();
        match asker {
            Asker::One(credential) => {
                let remote = self.credentials.registry.remote(repo, vec![credential]);
                remote.afresh()
            }
            Asker::Users => self.credentials.of_users(image, repo).await.remote,
        }
    }
}
