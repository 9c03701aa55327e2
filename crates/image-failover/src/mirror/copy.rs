//! Brings one copy up to date.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use kuik_core::{
    Digest, Reference,
    api::failover::ImageCopy,
    record::{Attached, Visibility},
};
use oci_registry::{Credential, Error, Finding, Manifest, Remote, attachments};
use registry_access::clouds::logins_for;
use tokio::time::Instant;
use withdrawals::{Withdrawals, refuse_withdrawn};

use super::{
    attached,
    desired::{self, DesiredCopy},
    destination::{Mirror, Tagged},
    error::FillError,
    fetched::{Fetched, Upstream},
    omitted::{Omitted, has_manifest, without_children},
    origin::{CachedImage, Origin},
    ownership,
    shared::Shared,
};
use crate::source::FillSettings;

/// The pull secrets of so many different users are tried on the image's own registry.
const MAX_IDENTITIES: usize = 8;
/// How often a copy is gone through whole, although no HEAD shows a change. That finds a layer which
/// the mirror has lost, and a signature which only a list of referrers shows.
const WHOLE_PASS_INTERVAL: Duration = Duration::from_secs(24 * 3600);

/// What the image's registry showed when the copy was last gone through whole.
#[derive(Clone, Debug, PartialEq)]
pub struct Seen {
    at: Instant,
    pub digest: Digest,
    /// The tags that are attached to `digest` itself.
    attached: BTreeMap<String, Digest>,
    pub omitted: Omitted,
    /// What the mirror was given. That is `digest`, unless something was omitted.
    copy: Digest,
}

#[derive(Debug)]
pub enum Outcome {
    /// The copy is what the image's registry has.
    Current(Seen),
    /// The mirror has a copy, and the image's registry does not say whether that is current.
    Unsettled,
    /// The image needs a login, and the source does not include such.
    Private,
    /// Pods name a tag of the mirror that is no copy of ours.
    Foreign,
    /// They name one that has just been found to be.
    Recognised,
    Failed(FillError),
}

pub struct Copier<'a> {
    pub shared: &'a Shared,
    pub mirror: &'a Mirror<'a>,
    pub fill: &'a FillSettings,
    pub desired: &'a DesiredCopy,
    pub withdrawals: &'a Withdrawals,
    pub fetched: Fetched,
}

impl Copier<'_> {
    pub async fn run(&self, earlier: Option<&Seen>) -> Outcome {
        self.try_run(earlier).await.unwrap_or_else(Outcome::Failed)
    }

    async fn try_run(&self, earlier: Option<&Seen>) -> Result<Outcome, FillError> {
        refuse_withdrawn(self.withdrawals.of_name(&self.desired.origin))?;
        let found = self
            .mirror
            .look_up(&self.desired.target.reference())
            .await?;
        if self.desired.is_origin_unknown {
            return self.look_for_origin(found).await;
        }
        if let Some(found) = &found {
            self.mirror
                .recognise(&self.desired.target, found, &self.record())
                .await?;
        }
        let upstream = self.upstream().await;
        let with_timeout = upstream
            .clone()
            .with_stall_timeout(self.shared.resolve_timeout);
        let digest = match with_timeout.find(&self.desired.origin.reference()).await {
            Finding::Present(digest) => digest,
            Finding::Absent(error) | Finding::Unknown(error) => {
                return match found {
                    Some(found) => self.judge_without_upstream(&found, error),
                    None => self.copy_from_cache(error).await,
                };
            }
        };
        refuse_withdrawn(self.withdrawals.of_digest(&digest))?;

        if let Some(seen) = earlier.filter(|seen| seen.is_recent_of(&digest, found.as_ref())) {
            match seen.has_changed(&upstream).await {
                Ok(true) => {}
                Ok(false) => {
                    self.mirror
                        .confirm(&self.desired.target, &seen.copy, &self.record())?;
                    return Ok(Outcome::Current(seen.clone()));
                }
                Err(error) => {
                    tracing::debug!(%error, "the copy stays, since its parts cannot be compared");
                    return Ok(Outcome::Unsettled);
                }
            }
        }

        match (self.is_kept_private(&with_timeout, &digest).await, &found) {
            (Ok(false), _) => {}
            (Ok(true), _) => return Ok(Outcome::Private),
            (Err(error), Some(found)) => return self.judge_without_upstream(found, error),
            (Err(error), None) => return Err(FillError::Read(error)),
        }
        self.mirror
            .check_writable(&self.desired.target, found.as_ref(), &digest)?;
        let mut earlier_copy = None;
        if found.is_some() {
            earlier_copy = Some(self.mirror.remote().await?.clone());
        }
        self.fetched.begin(&digest);
        let origin = Origin::Registry(Box::new(Upstream {
            remote: upstream.clone(),
            earlier_copy,
            fetched: self.fetched.clone(),
            room: self.shared.room_for_manifests.clone(),
        }));
        match self.copy_from_registry(&origin, &upstream, digest).await {
            Err(FillError::Read(error)) if found.is_none() => self.copy_from_cache(error).await,
            outcome => outcome,
        }
    }

    /// Finds out whether a tag that pods name in the mirror is a copy from any equivalent repository.
    async fn look_for_origin(&self, found: Option<Digest>) -> Result<Outcome, FillError> {
        let target = &self.desired.target;
        let Some(found) = found else {
            return Ok(Outcome::Foreign);
        };
        for origin in desired::possible_origins(self.mirror.source, target) {
            let record = ImageCopy {
                from: origin.to_string(),
                ..ImageCopy::default()
            };
            if self.mirror.recognise(target, &found, &record).await? {
                return Ok(Outcome::Recognised);
            }
        }
        Ok(Outcome::Foreign)
    }

    /// Whether the image must be left out, because its registry shows it only to a login.
    async fn is_kept_private(&self, upstream: &Remote, digest: &Digest) -> Result<bool, Error> {
        if self.fill.includes_private
            || upstream.accepted_credential() == Some(&Credential::Anonymous)
        {
            return Ok(false);
        }
        let anonymous = upstream.with_credential(Credential::Anonymous);
        match anonymous.find(&Reference::Digest(digest.clone())).await {
            Finding::Present(_) => Ok(false),
            Finding::Absent(_) => Ok(true),
            Finding::Unknown(error) if error.is_refusal() => Ok(true),
            Finding::Unknown(error) => Err(error),
        }
    }

    /// The image's own repository, with the pull secrets of those who use it, and the controller's login
    /// in a cloud.
    async fn upstream(&self) -> Remote {
        let client = &self.shared.process.client;
        let repo = self.desired.origin.repo();
        let identities = self.desired.identities.iter().flatten().map(Arc::as_ref);
        let identities: Vec<_> = identities.take(MAX_IDENTITIES).collect();
        let clouds = self.shared.clouds_for(self.mirror.source);
        let mut found = logins_for(client, &identities, clouds, repo).await;
        if found.is_incomplete {
            // A refusal for want of a login settles nothing, and so changes no copy.
            tracing::warn!(%repo, "{}", found.problems.join("; "));
        }
        found.credentials.push(Credential::Anonymous);
        let registry = self.shared.registry_for(self.mirror.source);
        registry.remote(repo, found.credentials).in_background()
    }

    /// What the record of a whole copy says.
    ///
    /// What the pods run was read before the tag was resolved, so it cannot be newer than the copy.
    fn record(&self) -> ImageCopy {
        ImageCopy {
            from: self.desired.origin.repo().to_string(),
            stands_for: self
                .desired
                .running
                .iter()
                .map(ToString::to_string)
                .collect(),
            ..ImageCopy::default()
        }
    }

    /// A tag that is there is never replaced on the word of the cache, which may be older.
    fn judge_without_upstream(&self, found: &Digest, error: Error) -> Result<Outcome, FillError> {
        let record = self.mirror.records.get(&self.desired.target);
        let is_ours = ownership::is_ours(record.as_ref(), found);
        let is_in_use =
            self.desired.running.contains(found) || self.desired.origin.digest() == Some(found);
        if is_ours && record.is_some_and(|record| record.partial) {
            Err(FillError::Partial(error))
        } else if is_ours || is_in_use {
            Ok(Outcome::Unsettled)
        } else {
            Err(FillError::Read(error))
        }
    }

    async fn copy_from_registry(
        &self,
        origin: &Origin,
        upstream: &Remote,
        digest: Digest,
    ) -> Result<Outcome, FillError> {
        let root = origin.manifest(&digest).await.map_err(FillError::Read)?;
        // These are read first, so that a signature which comes during the copy shows as a change.
        let attached = attachments::tags_of(upstream, &digest).await;
        let (copy, omitted) = if self.desired.origin.digest().is_some() {
            // A pinned image is of use only under its own digest.
            self.push(origin, &root, &self.record()).await?;
            (digest.clone(), Omitted::default())
        } else {
            self.push_what_can_be_had(origin, upstream, &root).await?
        };
        let attached =
            attached.map_err(|error| FillError::Signatures(FillError::Read(error).into()))?;
        Ok(Outcome::Current(Seen {
            at: Instant::now(),
            digest,
            attached,
            omitted,
            copy,
        }))
    }

    /// Pushes `root`, less the entries that are unwanted, missing or refused. Gives the digest of what
    /// the mirror has got.
    async fn push_what_can_be_had(
        &self,
        origin: &Origin,
        upstream: &Remote,
        root: &Manifest,
    ) -> Result<(Digest, Omitted), FillError> {
        let mut omitted = Omitted::for_platforms(root, &self.fill.platforms);
        loop {
            let copy = omitted.cut(root)?;
            let mut record = self.record();
            if copy.digest != root.digest {
                record.stands_for.insert(root.digest.to_string());
                record.cut_from = Some(root.digest.to_string());
            }
            let Err(error) = self.push(origin, &copy, &record).await else {
                return Ok((copy.digest, omitted));
            };
            match &error {
                FillError::Read(Error::NotFound { .. }) => {
                    omitted
                        .add_missing(upstream, root)
                        .await
                        .map_err(FillError::Read)?;
                }
                FillError::ForeignLayers { manifests, .. } => {
                    omitted.refused.extend(manifests.clone())
                }
                _ => return Err(error),
            }
            // Each round has fewer entries than the last, or is the last.
            if !omitted.leaves_an_image(root) || omitted.cut(root)?.digest == copy.digest {
                return Err(error);
            }
        }
    }

    /// `registry` is what the image's own registry has answered.
    async fn copy_from_cache(&self, registry: Error) -> Result<Outcome, FillError> {
        let no_origin = |cache: String| FillError::NoOrigin {
            registry: registry.clone(),
            cache,
        };
        let cached = CachedImage::open(self.shared, self.desired)
            .await
            .map_err(no_origin)?;
        let held = cached.record.clone();
        if held.visibility != Visibility::Public && !self.fill.includes_private {
            return Ok(Outcome::Private);
        }
        let origin = Origin::Cache(Box::new(cached));
        let mut root = origin
            .manifest(&held.root)
            .await
            .map_err(|error| no_origin(error.to_string()))?;

        // The cache's copy may be older than what the pods run, so it stands for none of that.
        let mut record = ImageCopy {
            stands_for: Default::default(),
            ..self.record()
        };
        if !held.skipped.is_empty() {
            if self.desired.origin.digest().is_some() {
                return Err(no_origin(
                    "it lacks some platforms, so the digest would change".into(),
                ));
            }
            root = without_children(&root, |child| held.skipped.contains_key(child))?;
            record.partial = true;
            record.cut_from = Some(held.root.to_string());
            record.stands_for.insert(held.root.to_string());
        }
        match self.push(&origin, &root, &record).await {
            Err(FillError::Read(error)) => Err(no_origin(error.to_string())),
            Err(error) => Err(error),
            Ok(()) if record.partial => Err(FillError::Partial(registry)),
            Ok(()) => Ok(Outcome::Unsettled),
        }
    }

    /// Pushes the content, then the signatures, and then the tag.
    async fn push(
        &self,
        origin: &Origin,
        root: &Manifest,
        record: &ImageCopy,
    ) -> Result<(), FillError> {
        refuse_withdrawn(self.withdrawals.of_manifest(root))?;
        let manifests = self.mirror.push_content(origin, root).await?;
        // An image without its signatures is still better than none, so the tag is written anyway.
        let attached = Box::pin(self.push_attached(origin, root, &manifests)).await;
        if self
            .mirror
            .write_tag(&self.desired.target, root, record)
            .await?
            == Tagged::Now
        {
            self.shared.counters.count_copy(match origin {
                Origin::Registry(_) => "registry",
                Origin::Cache(_) => "cache",
            });
        }
        attached.map_err(|error| FillError::Signatures(Box::new(error)))
    }

    async fn push_attached(
        &self,
        origin: &Origin,
        root: &Manifest,
        manifests: &[Digest],
    ) -> Result<(), FillError> {
        let attached = attached::find(origin, &root.digest, manifests).await?;
        if attached != Attached::default() {
            // Some registries take a signature only for a manifest that they have.
            self.mirror.push_by_digest(root).await?;
            let record = ImageCopy {
                from: self.desired.origin.repo().to_string(),
                attached_to: Some(root.digest.to_string()),
                ..ImageCopy::default()
            };
            attached::copy(self.mirror, origin, attached, &record).await?;
        }
        Ok(())
    }
}

impl Seen {
    /// Whether this is of what the registry and the mirror have now.
    fn is_recent_of(&self, digest: &Digest, in_mirror: Option<&Digest>) -> bool {
        self.digest == *digest
            && in_mirror == Some(&self.copy)
            && self.at.elapsed() < WHOLE_PASS_INTERVAL
    }

    /// Whether a signature has come or gone, or a missing manifest has come. This sends only HEADs.
    async fn has_changed(&self, upstream: &Remote) -> Result<bool, Error> {
        for digest in &self.omitted.missing {
            if has_manifest(upstream, digest).await? {
                return Ok(true);
            }
        }
        Ok(attachments::tags_of(upstream, &self.digest).await? != self.attached)
    }
}
