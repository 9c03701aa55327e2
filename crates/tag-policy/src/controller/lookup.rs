//! Picks one tag from a shortlist, and asks the registry only for what the policy needs to know.

use std::fmt::Display;

use controller_kit::{KeyedSemaphore, Permit};
use jiff::Timestamp;
use kube::ResourceExt;
use kuik_core::{
    Digest, Platform, Reference,
    api::flux::{Chosen, DigestReflection, ImagePolicy, ImageRepository},
    failure::Failure,
};
use oci_registry::{
    Error, Remote,
    signatures::{PublicKey, Unverified},
};
use registry_access::trust;
use tokio::{sync::OnceCell, time::timeout};
use withdrawals::Withdrawals;

use super::{
    access::Connector,
    choose::{self, MAX_PROBES, Shortlist},
    settings::Settings,
};
use crate::policy::dropped::Step;

pub struct Lookup<'a> {
    pub client: &'a kube::Client,
    pub connector: &'a Connector,
    pub per_registry: &'a KeyedSemaphore<String>,
    pub policy: &'a ImagePolicy,
    pub repository: &'a ImageRepository,
    pub settings: &'a Settings,
    /// The choice that stands now.
    pub current: Option<&'a Chosen>,
    pub withdrawals: &'a Withdrawals,
}

/// The repository, for as long as it is this policy's turn at the registry.
pub struct Session {
    pub remote: Remote,
    _permit: Permit,
}

/// What the image of a tag must have.
struct Requirements<'a> {
    platforms: &'a [Platform],
    /// One of these must have signed it.
    keys: Option<Vec<PublicKey>>,
}

enum Verdict {
    /// The tag may be announced, with this digest.
    Qualifies(Option<Digest>),
    Dropped(Step),
    /// The registry's last word is that its image cannot be read.
    Unreadable(Error),
}

pub fn cannot_look_up(tag: &str, cause: impl Display) -> Failure {
    Failure::retrying("Failure", format!("cannot look up the tag {tag}: {cause}"))
}

impl Lookup<'_> {
    pub async fn open(&self) -> Result<Session, Failure> {
        let repo = &self.settings.repo;
        let permit = self.per_registry.acquire(repo.registry().into()).await;
        let connection = self.connector.connect(self.repository, repo).await?;
        Ok(Session {
            remote: connection.remote,
            _permit: permit,
        })
    }

    /// Gives up on `work` at the repository's timeout.
    pub async fn in_time<T>(
        &self,
        work: impl Future<Output = Result<T, Failure>>,
    ) -> Result<T, Failure> {
        let limit = self.settings.timeout;
        match timeout(limit, work).await {
            Ok(outcome) => outcome,
            Err(_) => Err(Failure::retrying(
                "Failure",
                format!("the registry took longer than {limit:?}"),
            )),
        }
    }

    /// Notes what the tags that are too young stand for, which starts their clocks. None of them can be
    /// chosen yet, so a failure only puts that off.
    pub async fn watch_young_tags(&self, shortlist: &mut Shortlist<'_>) {
        let mut tags = Vec::new();
        for (rank, tag) in shortlist.waiting.iter().enumerate() {
            if rank < MAX_PROBES || !shortlist.sightings.digests.contains_key(*tag) {
                tags.push(*tag);
            }
        }
        if tags.is_empty() {
            return;
        }
        let asking = async {
            let session = self.open().await?;
            for tag in tags {
                match session.remote.digest(&Reference::Tag(tag.into())).await {
                    Ok(digest) => {
                        shortlist.note_digest(tag, &digest, Timestamp::now());
                    }
                    Err(error) if error.is_transient() => return Err(cannot_look_up(tag, error)),
                    Err(_) => {}
                }
            }
            Ok(())
        };
        if let Err(failure) = self.in_time(asking).await {
            tracing::debug!("the age of some tags does not count yet: {failure}");
        }
    }

    /// The best tag that has all of `platforms`, and a signature if the policy asks for one. Those
    /// that do not are counted as dropped.
    pub async fn pick(
        &self,
        shortlist: &mut Shortlist<'_>,
        platforms: &[Platform],
    ) -> Result<Option<Chosen>, Failure> {
        let namespace = self.policy.namespace().unwrap_or_default();
        let verify = self.policy.spec.verify.as_ref();
        let keys = trust::keys(self.client, &namespace, "spec.verify", verify).await?;
        let requirements = Requirements { platforms, keys };
        self.in_time(self.first_qualified(shortlist, &requirements))
            .await
    }

    async fn first_qualified(
        &self,
        shortlist: &mut Shortlist<'_>,
        requirements: &Requirements<'_>,
    ) -> Result<Option<Chosen>, Failure> {
        // Most policies need nothing of the registry, and so no Secret is read for them.
        let session = OnceCell::new();
        for tag in shortlist.tags.clone().into_iter().take(MAX_PROBES) {
            let verdict = match self.verdict_without_asking(tag, requirements, shortlist) {
                Some(verdict) => verdict,
                None => {
                    let session = session.get_or_try_init(|| self.open()).await?;
                    let judged =
                        Box::pin(self.judge(&session.remote, tag, requirements, shortlist)).await;
                    judged.or_else(|error| self.verdict_in_outage(tag, requirements, error))?
                }
            };
            match verdict {
                Verdict::Dropped(step) => {
                    shortlist.dropped.add(step, tag);
                    if step == Step::Withdrawn {
                        shortlist.withdrawn.push(tag);
                    }
                }
                Verdict::Unreadable(error) => {
                    shortlist.dropped.add(Step::Unreadable, tag);
                    shortlist
                        .unreadable
                        .insert(tag.into(), choose::reason_of(&error));
                }
                Verdict::Qualifies(digest) => {
                    return Ok(Some(Chosen {
                        name: self.repository.spec.image.clone(),
                        tag: tag.into(),
                        digest: digest.map(|digest| digest.to_string()),
                    }));
                }
            }
        }
        Ok(None)
    }

    fn verdict_without_asking(
        &self,
        tag: &str,
        requirements: &Requirements,
        shortlist: &Shortlist,
    ) -> Option<Verdict> {
        let needs_age = shortlist.minimum_age.is_some() && !self.is_current(tag);
        if needs_age || !requirements.platforms.is_empty() || requirements.keys.is_some() {
            return None;
        }
        if self.policy.spec.digest_reflection_policy == DigestReflection::Never {
            return self
                .withdrawals
                .is_empty()
                .then_some(Verdict::Qualifies(None));
        }
        Some(Verdict::Qualifies(Some(self.kept_digest(tag)?)))
    }

    /// To pass a tag over would choose an older one for no better reason than an outage, unless a
    /// withdrawal names it. A choice that is asked about only for the sake of others stands.
    fn verdict_in_outage(
        &self,
        tag: &str,
        requirements: &Requirements,
        error: Error,
    ) -> Result<Verdict, Failure> {
        let is_named = self.withdrawals.declared.values().iter().any(|withdrawal| {
            let name = withdrawal.object.spec.name();
            name.is_some_and(|name| *name.repo() == self.settings.repo && name.tag() == Some(tag))
        });
        if is_named {
            return Ok(Verdict::Dropped(Step::Withdrawn));
        }
        let needs_no_answer = requirements.platforms.is_empty()
            && requirements.keys.is_none()
            && self.policy.spec.digest_reflection_policy == DigestReflection::Never;
        if needs_no_answer && self.is_current(tag) {
            return Ok(Verdict::Qualifies(None));
        }
        Err(cannot_look_up(tag, error))
    }

    async fn judge(
        &self,
        remote: &Remote,
        tag: &str,
        requirements: &Requirements<'_>,
        shortlist: &mut Shortlist<'_>,
    ) -> Result<Verdict, Error> {
        let (present, is_complete) = match self.inspect(remote, tag, requirements.platforms).await {
            Ok(found) => found,
            Err(error) if error.is_final() => return Ok(Verdict::Unreadable(error)),
            Err(error) => return Err(error),
        };
        let mut digest = self.kept_digest(tag);
        if digest.is_none()
            && let Some(until) = shortlist.note_digest(tag, &present, Timestamp::now())
        {
            if !self.is_current(tag) {
                shortlist.hold_back(tag, until);
                return Ok(Verdict::Dropped(Step::TooYoung));
            }
            // What is announced stands until its successor under the same tag is of age.
            digest = self
                .announced_digest()
                .filter(|announced| *announced != present);
            if digest.is_some() {
                shortlist.hold_back(tag, until);
            }
        }
        // The platforms of a digest that stands were checked when it was announced.
        if !is_complete && digest.as_ref().is_none_or(|standing| *standing == present) {
            return Ok(Verdict::Dropped(Step::LacksPlatform));
        }
        let digest = digest.unwrap_or(present);
        if self.withdrawals.of_digest(&digest).is_some() {
            return Ok(Verdict::Dropped(Step::Withdrawn));
        }

        // It is the digest that will be announced which must be signed, wherever the tag is now.
        if let Some(keys) = &requirements.keys {
            match remote.verify(&digest, keys).await {
                Ok(()) => {}
                Err(Unverified::Unknown(error)) => return Err(error),
                Err(Unverified::Unsigned | Unverified::Untrusted) => {
                    return Ok(Verdict::Dropped(Step::Unsigned));
                }
            }
        }
        let is_reflected = self.policy.spec.digest_reflection_policy != DigestReflection::Never;
        Ok(Verdict::Qualifies(is_reflected.then_some(digest)))
    }

    /// The digest of a tag, and whether its image has every one of `platforms`.
    async fn inspect(
        &self,
        remote: &Remote,
        tag: &str,
        platforms: &[Platform],
    ) -> Result<(Digest, bool), Error> {
        let reference = Reference::Tag(tag.into());
        if platforms.is_empty() {
            return match self.kept_digest(tag) {
                Some(kept) => Ok((kept, true)),
                None => Ok((remote.digest(&reference).await?, true)),
            };
        }
        let content = &remote.summary(&reference).await?.content;
        let is_offered = |wanted: &Platform| content.manifest_for(wanted).is_some();
        let is_complete = platforms.iter().all(is_offered);
        Ok((content.digest.clone(), is_complete))
    }

    fn is_current(&self, tag: &str) -> bool {
        self.current.is_some_and(|current| current.tag == tag)
    }

    fn announced_digest(&self) -> Option<Digest> {
        self.current?.digest.as_ref()?.parse().ok()
    }

    /// Under IfNotPresent, the digest that the status already gives for `tag`.
    fn kept_digest(&self, tag: &str) -> Option<Digest> {
        let is_kept = self.policy.spec.digest_reflection_policy == DigestReflection::IfNotPresent;
        self.announced_digest()
            .filter(|_| is_kept && self.is_current(tag))
    }
}
