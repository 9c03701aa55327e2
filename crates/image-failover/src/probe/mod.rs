//! Asks a repository for an image, and judges whether that can stand in for another.

pub mod check;
pub mod originals;
pub mod refusal;

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use controller_kit::{Process, memo::Memo, metrics::Counter};
use image_usage::nodes::Platforms;
use kuik_core::{
    Digest, ImageRef, Platform, Reference, Repo,
    content::{ImageContent, Mismatch, Requirements},
    expiring::ExpiringMap,
};
use oci_registry::{Error, Remote, Retry};
use parking_lot::Mutex;
use registry_access::clouds::{Clouds, logins_for};
use tokio::time::timeout;
use withdrawals::{Withdrawals, refuse_withdrawn};

use self::refusal::Refusal;
use crate::{copies::Copies, flags::Flags, source::Source, usage::pods::Identity};

/// An answer that nobody has asked for in this long is forgotten.
const KEEP_ANSWERS: Duration = Duration::from_secs(24 * 3600);

pub type Answer = Result<Arc<ImageContent>, Refusal>;

/// The size of each blob of one manifest.
type Blobs = Arc<BTreeMap<Digest, u64>>;

/// What pods run under a name.
pub struct RunningImage {
    pub image: ImageRef,
    pub digest: Digest,
}

/// What an alternate must offer, and with whose pull secrets it is asked.
pub struct Needs<'a> {
    pub source: &'a Source,
    pub platform: Option<&'a Platform>,
    pub running: &'a [RunningImage],
    pub identity: &'a Identity,
}

pub struct Judgement {
    pub verdict: Result<(), Refusal>,
    /// The running indexes that it took to tell.
    pub indexes: Vec<ImageContent>,
}

pub struct Prober {
    api: kube::Client,
    registry: oci_registry::Client,
    clouds: Clouds,
    answers: Memo<(ImageRef, Identity), Answer>,
    digests: Memo<(ImageRef, Identity), Result<Digest, Refusal>>,
    copies: Copies,
    withdrawals: Withdrawals,
    /// By the digest of a manifest: its blobs, if all of them are served.
    served: Memo<(ImageRef, Identity), Result<Blobs, Refusal>>,
    /// When the controller itself last wrote to each repository.
    written_at: Mutex<ExpiringMap<Repo, Instant>>,
    platforms: Platforms,
    timeout: Duration,
    /// How soon a repository that has failed is asked again.
    pub interval: Duration,
    probes: Counter,
}

impl Prober {
    pub fn new(
        process: &Process,
        flags: &Flags,
        registry: oci_registry::Client,
        clouds: Clouds,
        platforms: Platforms,
        copies: Copies,
        withdrawals: Withdrawals,
    ) -> Self {
        Self {
            api: process.client.clone(),
            registry,
            clouds,
            written_at: Mutex::default(),
            answers: Memo::new(KEEP_ANSWERS),
            digests: Memo::new(KEEP_ANSWERS),
            copies,
            withdrawals,
            served: Memo::new(KEEP_ANSWERS),
            platforms,
            timeout: flags.probe_timeout,
            interval: flags.probe_interval,
            probes: process.metrics.add(
                "kuik_image_failover_probes",
                "Times that a repository was asked for an image",
            ),
        }
    }

    /// Makes all answers so far about a repository outdated.
    pub fn forget(&self, repo: &Repo) {
        let now = Instant::now();
        let mut written_at = self.written_at.lock();
        written_at.insert(repo.clone(), now, now, KEEP_ANSWERS);
    }

    /// How old a good answer may be when a pod is moved on its word.
    pub fn usual_max_age(&self) -> Duration {
        self.interval * 3
    }

    /// What the repository has. All who ask with the same pull secrets share the answer, and a good
    /// one is reused for `max_age`.
    pub async fn probe(&self, image: &ImageRef, identity: &Identity, max_age: Duration) -> Answer {
        let ask = async |last: Option<Answer>| {
            self.probes.inc();
            let ask = |remote| ask_for_content(remote, image, last.and_then(Result::ok));
            let asking = Box::pin(self.with_remote(image, identity, ask));
            match timeout(self.timeout, asking).await {
                Ok(Ok(content)) => Ok(content),
                Ok(Err(error)) => Err(Refusal::of(error, image.repo())),
                Err(_) => Err(Refusal::Timeout(self.timeout)),
            }
        };
        let max_age = |answer: &Answer| self.lifetime(image.repo(), answer, max_age);
        self.answers
            .get((image.pulled(), identity.clone()), max_age, ask)
            .await
    }

    /// What a name stands for. This sends only a HEAD, which no registry meters.
    pub async fn resolve(
        &self,
        image: &ImageRef,
        identity: &Identity,
        max_age: Duration,
    ) -> Result<Digest, Refusal> {
        let ask = async |_last| {
            let ask = async |remote: Remote| {
                let remote = remote.with_stall_timeout(self.timeout);
                remote.find(&image.reference()).await.into_result()
            };
            let answer = Box::pin(self.with_remote(image, identity, ask)).await;
            answer.map_err(|error| Refusal::of(error, image.repo()))
        };
        let max_age = |answer: &Result<_, _>| match answer {
            // Only the nodes may have a login, and asking again does not change that.
            Err(Refusal::Credentials(..)) => max_age,
            _ => self.lifetime(image.repo(), answer, max_age),
        };
        self.digests
            .get((image.pulled(), identity.clone()), max_age, ask)
            .await
    }

    pub fn is_failing(&self, repo: &Repo) -> bool {
        self.registry.health(repo.registry()).is_failing
    }

    /// How long an answer stands.
    fn lifetime<T>(&self, repo: &Repo, answer: &Result<T, Refusal>, if_good: Duration) -> Duration {
        let lifetime = match answer {
            Ok(_) => if_good,
            Err(Refusal::Registry(error) | Refusal::Incomplete(error)) => {
                error.retry_after().unwrap_or_default().max(self.interval)
            }
            Err(_) => self.interval,
        };
        match self.written_at.lock().get(repo, Instant::now()) {
            Some(time) => lifetime.min(time.elapsed()),
            None => lifetime,
        }
    }

    /// Calls `ask` with the repository of `image`, and the pull secrets of `identity`. The controller's
    /// login in a cloud stands in for that of the nodes.
    async fn with_remote<T, F: Future<Output = Result<T, Error>>>(
        &self,
        image: &ImageRef,
        identity: &Identity,
        ask: impl FnOnce(Remote) -> F,
    ) -> Result<T, Error> {
        let identities: Vec<_> = identity.as_deref().into_iter().collect();
        let found = logins_for(&self.api, &identities, Some(&self.clouds), image.repo()).await;
        let remote = self
            .registry
            .remote(image.repo(), found.credentials.clone());
        let answer = ask(remote.with_retry(Retry::NEVER)).await;
        answer.map_err(|error| found.interpret(error))
    }

    /// Succeeds if the repository serves all that a node of `platform` would pull. Without a
    /// platform, that holds for each of the cluster's that the image has.
    pub async fn check_pullable(
        &self,
        image: &ImageRef,
        platform: Option<&Platform>,
        identity: &Identity,
        max_age: Duration,
    ) -> Result<(), Refusal> {
        let content = self.probe(image, identity, max_age).await?;
        refuse_withdrawn(self.withdrawals.of_content(&content))?;
        let platforms = match platform {
            Some(platform) => vec![platform.clone()],
            None => self.platforms.index_keys(),
        };
        for digest in content.manifests_for(&platforms)? {
            let manifest = image.repo().image(Reference::Digest(digest.clone()));
            self.served_blobs(&manifest, identity, max_age).await?;
        }
        Ok(())
    }

    async fn served_blobs(
        &self,
        manifest: &ImageRef,
        identity: &Identity,
        max_age: Duration,
    ) -> Result<Blobs, Refusal> {
        let ask = async |last: Option<Result<Blobs, Refusal>>| {
            let ask = |remote| ask_for_blobs(remote, manifest, last.and_then(Result::ok));
            let asking = Box::pin(self.with_remote(manifest, identity, ask));
            match timeout(self.timeout, asking).await {
                Ok(answer) => answer.map_err(Refusal::Incomplete),
                Err(_) => Err(Refusal::Timeout(self.timeout)),
            }
        };
        let max_age =
            |answer: &Result<Blobs, Refusal>| self.lifetime(manifest.repo(), answer, max_age);
        self.served
            .get((manifest.clone(), identity.clone()), max_age, ask)
            .await
    }

    /// Whether `alternate` may stand in for what is running.
    pub async fn judge(
        &self,
        alternate: &ImageRef,
        needs: &Needs<'_>,
        max_age: Duration,
    ) -> Judgement {
        let mut indexes = Vec::new();
        let content = match self.probe(alternate, needs.identity, max_age).await {
            Ok(content) => content,
            Err(refusal) => {
                return Judgement {
                    verdict: Err(refusal),
                    indexes,
                };
            }
        };
        let allows_different_content = needs.source.spec.allow_different_content;
        let copy = self.copies.get(needs.source, alternate);
        let qualifies = |running: &[ImageContent]| {
            content.qualifies(&Requirements {
                allows_different_content,
                copy: copy.as_ref(),
                platform: needs.platform,
                running,
            })
        };
        let bare = |running: &RunningImage| ImageContent::bare(running.digest.clone());
        let digests: Vec<_> = needs.running.iter().map(bare).collect();
        let mut verdict = qualifies(&digests);

        // Another digest may still be a copy with fewer platforms. The running index tells.
        if matches!(verdict, Err(Mismatch::Content(_))) {
            for running in needs.running {
                indexes.extend(self.index_of(running, needs).await);
            }
            if !indexes.is_empty() {
                verdict = qualifies(&indexes);
            }
        }
        let mut verdict = self
            .check_withdrawals(alternate, &content, needs, &indexes)
            .and(verdict.map_err(Refusal::from));
        if verdict.is_ok() {
            verdict = self
                .check_pullable(alternate, needs.platform, needs.identity, max_age)
                .await;
        }
        Judgement { verdict, indexes }
    }

    /// An alternate may also have withdrawn content under another digest, as a copy with fewer
    /// platforms does. `indexes` are those of the running digests that have been read.
    fn check_withdrawals(
        &self,
        alternate: &ImageRef,
        content: &ImageContent,
        needs: &Needs<'_>,
        indexes: &[ImageContent],
    ) -> Result<(), Refusal> {
        refuse_withdrawn(self.withdrawals.of_content(content))?;
        let copy = self.copies.get(needs.source, alternate);
        let copy = copy.filter(|copy| copy.digest.as_deref() == Some(content.digest.as_str()));
        refuse_withdrawn(copy.and_then(|copy| self.withdrawals.of_copy(&copy)))?;

        let known = |running: &RunningImage| {
            ImageContent::as_known_to(&running.digest, &needs.source.status)
        };
        for running in needs.running.iter().map(known).chain(indexes.to_vec()) {
            let same_content = Requirements {
                allows_different_content: false,
                copy: None,
                platform: needs.platform,
                running: std::slice::from_ref(&running),
            };
            if content.qualifies(&same_content).is_ok() {
                refuse_withdrawn(self.withdrawals.of_digest(&running.digest))?;
            }
        }
        Ok(())
    }

    /// Judges an alternate that may not be asked. It is taken to have what the original has.
    pub fn judge_unasked(&self, alternate: &ImageRef, needs: &Needs<'_>) -> Result<(), Refusal> {
        let withdrawals = &self.withdrawals;
        refuse_withdrawn(withdrawals.of_name(alternate))?;
        let withdrawal = match self.copies.get(needs.source, alternate) {
            Some(copy) => withdrawals.of_copy(&copy),
            None => needs
                .running
                .iter()
                .find_map(|running| withdrawals.of_digest(&running.digest)),
        };
        Ok(refuse_withdrawn(withdrawal)?)
    }

    /// The digest of an alternate that has just qualified, if that is other content than what is
    /// running. No registry that is down is waited for.
    pub async fn other_content(&self, alternate: &ImageRef, needs: &Needs<'_>) -> Option<Digest> {
        let content = self
            .probe(alternate, needs.identity, Duration::MAX)
            .await
            .ok()?;
        let content_of = |running: &RunningImage| {
            ImageContent::as_known_to(&running.digest, &needs.source.status)
        };
        let verdict = content.qualifies(&Requirements {
            allows_different_content: false,
            copy: self.copies.get(needs.source, alternate).as_ref(),
            platform: needs.platform,
            running: &needs.running.iter().map(content_of).collect::<Vec<_>>(),
        });
        verdict.is_err().then(|| content.digest.clone())
    }

    /// What a running digest consists of, as the status has it from before the outage, or else as
    /// its own repository gives it now.
    async fn index_of(&self, running: &RunningImage, needs: &Needs<'_>) -> Option<ImageContent> {
        if let Some(content) = ImageContent::from_status(&running.digest, &needs.source.status) {
            return Some(content);
        }
        // What a digest stands for never changes.
        let pinned = Reference::Digest(running.digest.clone());
        let image = running.image.repo().image(pinned);
        let answer = self.probe(&image, needs.identity, Duration::MAX).await;
        // Without the index, only the very same digest qualifies.
        let log = |refusal: &_| tracing::debug!(%image, "its index is not known: {refusal}");
        answer.inspect_err(log).ok().map(Arc::unwrap_or_clone)
    }
}

async fn ask_for_content(
    remote: Remote,
    image: &ImageRef,
    last: Option<Arc<ImageContent>>,
) -> Result<Arc<ImageContent>, Error> {
    // A HEAD does not count against a pull limit.
    if let Some(last) = last
        && remote.digest(&image.reference()).await? == last.digest
    {
        return Ok(last);
    }
    let manifest = remote.manifest(&image.reference()).await?;
    Ok(Arc::new(remote.content(manifest).await?))
}

async fn ask_for_blobs(
    remote: Remote,
    manifest: &ImageRef,
    last: Option<Blobs>,
) -> Result<Blobs, Error> {
    let blobs = match last {
        // What a digest stands for never changes, so a HEAD tells that it is still there.
        Some(blobs) => {
            remote.digest(&manifest.reference()).await?;
            blobs
        }
        None => Arc::new(remote.manifest(&manifest.reference()).await?.blob_sizes()),
    };
    remote.check_blobs(&blobs).await?;
    Ok(blobs)
}
