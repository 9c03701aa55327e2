//! The repository that is written to.
//!
//! Content goes from the bottom up: blobs, then manifests, then indexes. The tag comes last, so it
//! never stands for half an image, wherever a copy is cut.

use std::sync::atomic::{AtomicBool, Ordering};

use futures::{FutureExt, StreamExt, TryStreamExt, stream};
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kuik_core::{
    Digest, ImageRef, Reference, api::failover::ImageCopy, mirror_tags::Mark, record::Record,
};
use oci_registry::{
    Child, Content, Credential, Error, Manifest, PushError, Pushed, Remote, gather,
};
use registry_access::{
    clouds::Clouds,
    pull_secrets::{self, PullIdentity},
};
use tokio::sync::OnceCell;

use super::{
    error::FillError,
    origin::Origin,
    ownership,
    records::Records,
    shared::{BlobKey, Shared},
};
use crate::source::Source;

const BLOBS_AT_ONCE: usize = 3;

pub struct Mirror<'a> {
    pub shared: &'a Shared,
    pub source: &'a Source,
    pub records: &'a Records<'a>,
    /// The Secret is read only if a request is to be sent.
    remote: OnceCell<Remote>,
    has_written: AtomicBool,
}

/// What [`Mirror::write_tag`] had to do.
#[derive(Clone, Copy, PartialEq)]
pub enum Tagged {
    Before,
    Now,
}

impl<'a> Mirror<'a> {
    pub fn new(shared: &'a Shared, source: &'a Source, records: &'a Records<'a>) -> Self {
        Self {
            shared,
            source,
            records,
            remote: OnceCell::new(),
            has_written: AtomicBool::new(false),
        }
    }

    pub async fn remote(&self) -> Result<&Remote, FillError> {
        self.remote.get_or_try_init(|| self.log_in()).await
    }

    async fn log_in(&self) -> Result<Remote, FillError> {
        let repo = self.records.repo;
        let mut credentials = Vec::new();
        if let Some(secret) = self.secret() {
            credentials = self.read_secret(secret).await?;
        } else if let Some(clouds) = self.clouds()
            && let Some(cloud) = clouds.hosting(repo)
        {
            let login = clouds.log_in(cloud, repo).await;
            credentials.push(login.map_err(FillError::CloudLogin)?);
        }
        let registry = self.shared.registry_for(self.source);
        Ok(registry.remote(repo, credentials).for_pushing())
    }

    fn secret(&self) -> Option<&str> {
        self.source.fill.as_ref()?.secret.as_deref()
    }

    /// The controller's own identities. A source that names a Secret writes with that alone.
    fn clouds(&self) -> Option<&Clouds> {
        let clouds = self.shared.clouds_for(self.source);
        clouds.filter(|_| self.secret().is_none())
    }

    async fn read_secret(&self, secret: &str) -> Result<Vec<Credential>, FillError> {
        let process = &self.shared.process;
        let repo = self.records.repo;
        let namespace = match self.source.key.namespace() {
            "" => &process.namespace,
            own => own,
        };
        let identity = PullIdentity {
            namespace: namespace.into(),
            service_account: None,
            secrets: vec![secret.into()],
        };
        let mut found = pull_secrets::credentials(&process.client, &identity, repo).await;
        if found.credentials.is_empty() {
            let no_login = || format!("Secret {namespace}/{secret} has no login for {repo}");
            return Err(FillError::Secret(
                found.problems.pop().unwrap_or_else(no_login),
            ));
        }
        Ok(found.credentials)
    }

    /// `cause` is how the registry has said that the repository is missing.
    async fn create_repository(&self, cause: Error) -> Result<(), FillError> {
        let repo = self.records.repo.clone();
        let outcome = match self.clouds() {
            Some(clouds) => clouds.create_repository(&repo).await,
            None => None,
        };
        match outcome {
            Some(Ok(())) => Ok(()),
            Some(Err(cause)) => Err(FillError::NotCreated { repo, cause }),
            None => Err(FillError::NoRepository { repo, cause }),
        }
    }

    pub fn named(&self, tag: &str) -> ImageRef {
        self.records.repo.image(Reference::Tag(tag.into()))
    }

    /// Whether anything was changed since this was last asked.
    pub fn take_has_written(&self) -> bool {
        self.has_written.swap(false, Ordering::Relaxed)
    }

    fn note_write(&self) {
        self.has_written.store(true, Ordering::Relaxed);
    }

    /// What a name stands for. An answer that settles nothing is an error.
    pub async fn look_up(&self, reference: &Reference) -> Result<Option<Digest>, FillError> {
        let finding = self.remote().await?.find_by_list(reference).await;
        finding.into_answer().map_err(FillError::Write)
    }

    /// Fails if `name` stands for something that must not be replaced by `digest`.
    pub fn check_writable(
        &self,
        name: &ImageRef,
        found: Option<&Digest>,
        digest: &Digest,
    ) -> Result<(), FillError> {
        let record = self.records.get(name);
        match found {
            Some(found) if found != digest && !ownership::is_ours(record.as_ref(), found) => {
                Err(FillError::TagTaken {
                    name: name.clone(),
                    found: found.clone(),
                })
            }
            _ => Ok(()),
        }
    }

    /// Pushes all that `root` refers to, but not itself. Gives the digest of each manifest, its own
    /// first.
    pub async fn push_content(
        &self,
        origin: &Origin,
        root: &Manifest,
    ) -> Result<Vec<Digest>, FillError> {
        let name = self
            .records
            .repo
            .image(Reference::Digest(root.digest.clone()));
        let mut record = Record::new(name, root.digest.clone(), Timestamp::now());
        let every_child = |children| (children, Vec::new());
        let fetch =
            |child: Child| async move { origin.manifest(&child.descriptor.digest).await.map(Some) };
        let gathered = gather(&mut record, root.clone(), every_child, fetch).await?;

        let pushes: Vec<_> = record
            .blobs
            .iter()
            .map(|(digest, size)| Box::pin(self.push_blob(origin, digest, *size)))
            .collect();
        stream::iter(pushes)
            .buffer_unordered(BLOBS_AT_ONCE)
            .try_collect::<()>()
            .await?;

        let mut below = Vec::new();
        for (digest, bytes) in gathered.iter().skip(1).rev() {
            let media_type = record.manifests.get(digest).map(|entry| &*entry.media_type);
            let manifest = Manifest::parse(digest.clone(), media_type, bytes.clone());
            below.push(manifest.map_err(FillError::Read)?);
        }
        below.sort_by_key(|manifest| matches!(manifest.content, Content::Index(_)));
        self.push_manifests(&below).await?;
        Ok(gathered.into_iter().map(|(digest, _)| digest).collect())
    }

    /// Pushes each under its digest. All that are refused for their foreign layers are told at once.
    async fn push_manifests(&self, manifests: &[Manifest]) -> Result<(), FillError> {
        let mut refused = Vec::new();
        let mut last_refusal = None;
        for manifest in manifests {
            match self.push_by_digest(manifest).await {
                // Distribution answers 400 or 500, by its version.
                Err(FillError::Write(error))
                    if manifest.has_foreign_layers()
                        && (error.has_status(400) || error.has_status(500)) =>
                {
                    refused.push(manifest.digest.clone());
                    last_refusal = Some(error);
                }
                outcome => outcome?,
            }
        }
        match last_refusal {
            Some(cause) => Err(FillError::ForeignLayers {
                manifests: refused,
                cause,
            }),
            None => Ok(()),
        }
    }

    async fn push_blob(
        &self,
        origin: &Origin,
        digest: &Digest,
        size: u64,
    ) -> Result<(), FillError> {
        let remote = self.remote().await?;
        let repo = remote.repo();
        let key = BlobKey {
            source: self.source.key.clone(),
            registry: repo.registry().into(),
            digest: digest.clone(),
        };
        let beside = origin
            .repo()
            .filter(|other| other.registry() == repo.registry());
        let _lock = self.shared.blob_locks.acquire(key.clone()).await;
        let holder = self.shared.holder_of(&key).filter(|holder| holder != repo);
        let open = |offset| origin.blob(digest, size, offset).boxed();
        let push = || remote.push_blob(digest, size, holder.as_ref().or(beside), open);
        let mut outcome = push().await;
        if let Err(PushError::NoRepository(cause)) = outcome {
            self.create_repository(cause).await?;
            outcome = push().await;
        }
        let pushed = outcome.map_err(|error| match error {
            PushError::Read(error) => FillError::Read(error),
            PushError::Write(error) | PushError::NoRepository(error) => FillError::Write(error),
        })?;
        self.shared.note_holder(key, repo.clone());

        match pushed {
            Pushed::AlreadyThere => return Ok(()),
            Pushed::Mounted => {}
            Pushed::Uploaded => {
                self.shared.counters.uploaded_bytes.inc_by(size);
            }
        }
        self.note_write();
        Ok(())
    }

    pub async fn push_by_digest(&self, manifest: &Manifest) -> Result<(), FillError> {
        let reference = Reference::Digest(manifest.digest.clone());
        if self.look_up(&reference).await?.is_none() {
            self.push_manifest(&reference, manifest).await?;
        }
        Ok(())
    }

    pub async fn push_manifest(
        &self,
        reference: &Reference,
        manifest: &Manifest,
    ) -> Result<(), FillError> {
        self.note_write();
        let pushing = self.remote().await?.push_manifest(reference, manifest);
        pushing.await.map_err(FillError::Write)
    }

    /// Deletes a manifest, and so each of its tags.
    pub async fn delete(&self, digest: &Digest) -> Result<(), FillError> {
        let mut own_tags = Vec::new();
        for (name, copy) in self.records.all() {
            if name.tag().is_some() && ownership::is_ours(Some(&copy), digest) {
                // The tag itself comes last, so that a deletion which is cut short is found again.
                own_tags.extend([Mark::Next, Mark::Current].map(|mark| mark.of(&name, &copy.from)));
                own_tags.push(name.reference());
            }
        }
        match self
            .remote()
            .await?
            .delete_manifest(digest, &own_tags)
            .await
        {
            Ok(()) => Ok(()),
            Err(error) if error.has_status(405) => Err(FillError::CannotDelete(error)),
            Err(error) => Err(FillError::Write(error)),
        }
    }

    /// Points `name` at a manifest whose content is there, unless someone else has written that tag.
    /// `next` is what its record is to say.
    pub async fn write_tag(
        &self,
        name: &ImageRef,
        manifest: &Manifest,
        next: &ImageCopy,
    ) -> Result<Tagged, FillError> {
        // The content may have taken long, so the tag is looked at just before it is written.
        let found = self.look_up(&name.reference()).await?;
        if let Some(found) = &found
            && self.recognise(name, found, next).await?
        {
            self.ensure_mark(name, &next.from, found).await?;
        }
        let digest = &manifest.digest;
        self.check_writable(name, found.as_ref(), digest)?;
        if found.as_ref() == Some(digest) {
            self.confirm(name, digest, next)?;
            return Ok(Tagged::Before);
        }

        let earlier = self.records.get(name);
        let claim = ownership::before_writing(earlier.as_ref(), next, found.as_ref(), digest);
        self.records.set(name, &claim)?;
        // Wherever this is cut, one of the marks agrees with the tag.
        let first_mark = if found.is_some() {
            Mark::Next
        } else {
            Mark::Current
        };
        self.write_mark(first_mark, name, &next.from, manifest)
            .await?;
        self.push_manifest(&name.reference(), manifest).await?;
        self.record_write(name, &claim, digest, next)?;
        if found.is_some() {
            self.write_mark(Mark::Current, name, &next.from, manifest)
                .await?;
        }
        Ok(Tagged::Now)
    }

    /// Brings the record of a tag that stands for `digest` up to date. A tag that someone else has
    /// written stays theirs, even if it has the right content.
    pub fn confirm(
        &self,
        name: &ImageRef,
        digest: &Digest,
        next: &ImageCopy,
    ) -> Result<(), FillError> {
        let Some(earlier) = self.records.get(name) else {
            return Ok(());
        };
        if !ownership::is_ours(Some(&earlier), digest) {
            return self.records.forget(name);
        }
        self.record_write(name, &earlier, digest, next)
    }

    fn record_write(
        &self,
        name: &ImageRef,
        earlier: &ImageCopy,
        digest: &Digest,
        next: &ImageCopy,
    ) -> Result<(), FillError> {
        let record = ownership::after_writing(Some(earlier), next, digest);
        if record == *earlier {
            return Ok(());
        }
        self.keep_for_clean_up(earlier, digest)?;
        self.records.set(name, &record)?;
        self.note_write();
        Ok(())
    }

    /// What a tag stood for before stays in the registry, under its digest alone.
    fn keep_for_clean_up(&self, earlier: &ImageCopy, now: &Digest) -> Result<(), FillError> {
        let has_clean_up = self
            .source
            .fill
            .as_ref()
            .is_some_and(|fill| fill.retention.is_some());
        let replaced = earlier
            .digest
            .as_deref()
            .and_then(|digest| digest.parse().ok());
        let Some(replaced) = replaced.filter(|replaced| has_clean_up && replaced != now) else {
            return Ok(());
        };
        let record = ImageCopy {
            from: earlier.from.clone(),
            digest: earlier.digest.clone(),
            unused_since: Some(Time(Timestamp::now())),
            ..ImageCopy::default()
        };
        let name = self.records.repo.image(Reference::Digest(replaced));
        match self.records.set(&name, &record) {
            // It is then never deleted, which is better than not following the tag.
            Err(FillError::Limit(_)) => Ok(()),
            outcome => outcome,
        }
    }
}
