//! Answers one pull from the store, or by starting a fill and following it.

use std::{sync::Arc, time::Duration};

use http::StatusCode;
use jiff::Timestamp;
use kuik_core::{
    Digest, Reference, Repo,
    record::{Attached, Record, Visibility},
};
use oci_serve::{Body, ErrorCode, Part, Pull, Refusal, Reply, Wanted};
use tokio::time::{Instant, timeout_at};
use withdrawals::refuse_withdrawn;

use super::{PullApi, logins::Subject};
use crate::{
    credentials::Login,
    fill::{FillError, Origin, Priority},
    headers,
    peers::cache::scheduler::ScheduleRequest,
    store::{Content, IndexedImage, Role},
};

/// How often requests for a signature that is not there make us look upstream.
const SIGNATURE_RECHECK: Duration = Duration::from_secs(5);

/// One pull, while it is answered.
pub struct Exchange<'a> {
    pub api: &'a PullApi,
    pub pull: &'a Pull,
    pub repo: &'a Repo,
    pub upstream_use: UpstreamUse,
    /// When it stops waiting for a fill's manifests.
    pub deadline: Instant,
}

/// What an answer has needed of upstream.
#[derive(Clone, Copy, PartialEq)]
pub enum UpstreamUse {
    /// It is a hit.
    None,
    /// It is a miss, but its bytes were not downloaded for its sake.
    Shared,
    /// It is a miss, and has caused a download.
    Own,
}

/// Manifests.
impl Exchange<'_> {
    pub async fn manifest(&mut self, reference: &Reference) -> Result<Reply, Refusal> {
        let PullApi { demand, store, .. } = self.api;
        let name = self.repo.image(reference.clone());
        let stored = match reference {
            Reference::Digest(digest) => {
                let owner = self.find_owner(Role::Manifest, digest)?;
                // containerd begins a pull with HEAD, and other runtimes with the name of a pod.
                let begins_pull = self.pull.is_head() || demand.has_image(&name);
                if !begins_pull
                    && let Some(owner) = &owner
                    && let Some(reply) = self.authorized_manifest(owner, digest).await?
                {
                    return Ok(match owner.visibility {
                        Visibility::Public => reply.with_header(headers::PUBLIC, "true"),
                        _ => reply,
                    });
                }
                owner
            }
            Reference::Tag(tag) => {
                // A pod may name a tag that only looks like a signature's.
                if let Some(subject) = Attached::subject(tag)
                    && !demand.has_image(&name)
                {
                    return Box::pin(self.attachment(&subject, tag)).await;
                }
                // Its registry may have a good release under the same tag by now.
                let stored = store.unpinned_image(&name);
                stored.filter(|stored| demand.withdrawals.of_record(stored).is_none())
            }
        };
        let stored_name = stored.as_ref().map(|stored| stored.image.clone());
        let reply = Box::pin(self.resolve(&name, stored)).await?;
        let registries = &self.api.credentials.registry;
        // A pull by digest asks for its manifest twice.
        if let Some(image) = stored_name
            && (self.pull.is_head() || name.digest().is_none())
            && registries.health(self.repo.registry()).is_in_trouble()
        {
            self.api.rescues.add(&image, 1);
        }
        Ok(reply)
    }

    /// The image under which a digest is served. This fails if only withdrawn images have it.
    fn find_owner(
        &self,
        role: Role,
        digest: &Digest,
    ) -> Result<Option<Arc<IndexedImage>>, Refusal> {
        let index = &self.api.store.index;
        let withdrawals = &self.api.demand.withdrawals;
        let owner = index.find(self.repo, role, digest);
        let Some(withdrawal) = owner
            .as_ref()
            .and_then(|owner| withdrawals.of_record(owner))
        else {
            return Ok(owner);
        };
        let is_allowed = |record: &Record| withdrawals.of_record(record).is_none();
        match index.find_among(self.repo, role, digest, is_allowed) {
            Some(other) => Ok(Some(other)),
            None => Err(FillError::Withdrawn(withdrawal.as_ref().into()).into()),
        }
    }

    /// Like [`Self::stored_manifest`], once the pull has been checked.
    pub(super) async fn authorized_manifest(
        &self,
        image: &IndexedImage,
        digest: &Digest,
    ) -> Result<Option<Reply>, Refusal> {
        self.authorize(image).await?;
        self.stored_manifest(image, digest).await
    }

    /// One of `image`'s manifests, unless the store has lost it. The pull must be one that may have
    /// it.
    pub(super) async fn stored_manifest(
        &self,
        image: &IndexedImage,
        digest: &Digest,
    ) -> Result<Option<Reply>, Refusal> {
        refuse_withdrawn(self.api.demand.withdrawals.of_record(image)).map_err(FillError::from)?;
        let store = &self.api.store;
        let bytes = store.manifest(digest).await.map_err(FillError::from)?;
        let (Some(bytes), Some(described)) = (bytes, image.manifests.get(digest)) else {
            store.request_rescan();
            return Ok(None);
        };
        image.mark_as_pulled();
        Ok(Some(Reply::manifest(digest, &described.media_type, bytes)))
    }

    async fn authorize(&self, image: &IndexedImage) -> Result<(), Refusal> {
        if image.visibility == Visibility::Public {
            return Ok(());
        }
        let digest = match &self.pull.wanted {
            Wanted::Blob(digest) | Wanted::Manifest(Reference::Digest(digest)) => digest,
            Wanted::Manifest(Reference::Tag(_)) | Wanted::Referrers { .. } => &image.root,
        };
        let subject = Subject {
            name: &image.image,
            stored: image,
            digest,
        };
        Box::pin(self.api.authorizer.authorize(self.pull, subject)).await
    }
}

/// Signatures and attestations.
impl Exchange<'_> {
    pub async fn referrers(
        &mut self,
        subject: &Digest,
        artifact_type: Option<&str>,
    ) -> Result<Reply, Refusal> {
        let has_referrers = |attached: &Attached| attached.referrers.contains_key(subject);
        let image = self.image_with_attachment(subject, has_referrers).await?;
        let listed = image
            .as_ref()
            .and_then(|image| image.attached.referrers.get(subject));
        Ok(Reply::referrers(
            listed.map_or(&[], Vec::as_slice),
            artifact_type,
        ))
    }

    /// The manifest under one of cosign's tags.
    async fn attachment(&mut self, subject: &Digest, tag: &str) -> Result<Reply, Refusal> {
        let has_tag = |attached: &Attached| attached.tags.contains_key(tag);
        if let Some(image) = self.image_with_attachment(subject, has_tag).await?
            && let Some(digest) = image.attached.tags.get(tag)
        {
            return self
                .stored_manifest(&image, digest)
                .await?
                .ok_or_else(vanished);
        }
        let message = "the image has no such attachment";
        Err(Refusal::new(
            StatusCode::NOT_FOUND,
            ErrorCode::ManifestUnknown,
            message,
        ))
    }

    /// The newest image that has the manifest `subject`, and the attachment that is wanted.
    ///
    /// Images are often signed after they are pushed, so upstream is asked again if there is none.
    async fn image_with_attachment(
        &mut self,
        subject: &Digest,
        has_attachment: impl Fn(&Attached) -> bool,
    ) -> Result<Option<Arc<IndexedImage>>, Refusal> {
        let images = || self.api.store.current_with_manifest(self.repo, subject);
        let find = || {
            images()
                .into_iter()
                .find(|image| has_attachment(&image.attached))
        };
        let mut found = find();
        if found.is_none() {
            let Some(newest) = images().into_iter().next() else {
                return Ok(None);
            };
            self.authorize(&newest).await?;
            if self.may_refresh_attachments(&newest).await {
                self.upstream_use = UpstreamUse::Shared;
                let job = self.api.filler.start(&newest.image, Priority::Urgent);
                // If the fill takes too long, the answer is what is known so far.
                let _ = timeout_at(self.deadline, job.ended()).await;
            }
            found = find();
        }
        if let Some(image) = &found {
            self.authorize(image).await?;
        }
        Ok(found)
    }

    async fn may_refresh_attachments(&self, image: &IndexedImage) -> bool {
        let fills = self.api.filler.jobs.status(&image.image);
        if fills.stage.is_some() {
            return true;
        }
        if let Some(last) = fills.last
            && Timestamp::now() < last.retry_at.max(last.finished + SIGNATURE_RECHECK)
        {
            return false;
        }
        // A refresh would also follow a tag that has moved, which is not for a client to cause.
        let upstream_digest = self.api.authorizer.judge.shown_to_users(&image.image).await;
        upstream_digest.as_ref() == Some(&image.root)
    }
}

/// Blobs.
impl Exchange<'_> {
    /// The image under which the caller may have a blob, and the blob's size.
    async fn owner_of(&self, digest: &Digest) -> Result<(Arc<IndexedImage>, u64), Refusal> {
        let image = self.find_owner(Role::Blob, digest)?.ok_or_else(vanished)?;
        self.authorize(&image).await?;
        let size = image.size_of(digest).ok_or_else(vanished)?;
        Ok((image, size))
    }

    /// Tells a node where to get a blob, or takes its report.
    pub async fn schedule(&self, step: &str, digest: &Digest) -> Result<Reply, Refusal> {
        let unsupported = |why| Refusal::failed(StatusCode::NOT_FOUND, why);
        let Some(scheduler) = &self.api.scheduler else {
            return Err(unsupported("the cache runs without --peers"));
        };
        let (image, size) = self.owner_of(digest).await?;
        let Some(node) = self.api.authorizer.node_of(self.pull.token()).await? else {
            return Err(unsupported("only a node's proxy is scheduled"));
        };
        let request = ScheduleRequest {
            pull: self.pull,
            node,
            image: &image,
            digest,
            size,
        };
        scheduler.answer(step, request).await
    }

    pub async fn blob(&mut self, digest: &Digest) -> Result<Reply, Refusal> {
        let store = &self.api.store;
        let (image, size) = self.owner_of(digest).await?;
        if self.pull.is_head() {
            if !image.has_proven(digest) {
                self.upstream_use = UpstreamUse::Shared;
            }
            return Ok(Reply::blob(digest, Some(size), Body::EMPTY));
        }
        let part = self.pull.part(size)?;
        if image.has_proven(digest) {
            match self.stored_blob(digest, size, &part).await? {
                Some(reply) => return Ok(reply),
                None => store.request_rescan(),
            }
        }
        Box::pin(self.missed_blob(&image, digest, size, &part)).await
    }

    async fn missed_blob(
        &mut self,
        image: &Arc<IndexedImage>,
        digest: &Digest,
        size: u64,
        part: &Part,
    ) -> Result<Reply, Refusal> {
        let PullApi {
            store,
            filler,
            credentials,
            ..
        } = self.api;
        self.upstream_use = UpstreamUse::Shared;
        // A fill on another replica may have ended since its lease was read.
        if filler.jobs.status(&image.image).stage.is_none() {
            store
                .catch_up_on(&image.image)
                .await
                .map_err(FillError::from)?;
        }
        let remote = match filler.jobs.remote(image.origin()) {
            Some(remote) => remote,
            None => {
                let mut upstream = credentials.of_users(&image.image, image.origin()).await;
                // A login goes to no other registry than the one that it was meant for.
                if let Some(shown) = self.pull.login().filter(|_| image.source.is_none()) {
                    upstream = credentials.with_first_login(upstream, Login::Secret(shown.clone()));
                }
                upstream.remote
            }
        };
        // The fill has yet to start some of the other layers, which the node will ask for next.
        filler.jobs.raise_priority(&image.image, Priority::Urgent);
        let download = filler
            .downloads
            .join_or_start(image, &remote, digest, Priority::Urgent)
            .await?;
        let origin = download.origin;
        if let Some(body) = download.follow(part.range(size)).await? {
            if origin == Origin::Started {
                self.upstream_use = UpstreamUse::Own;
            }
            return Ok(Reply::blob_part(digest, size, part, body));
        }
        self.stored_blob(digest, size, part)
            .await?
            .ok_or_else(vanished)
    }

    async fn stored_blob(
        &self,
        digest: &Digest,
        size: u64,
        part: &Part,
    ) -> Result<Option<Reply>, Refusal> {
        let opened = self.api.store.open(digest, size, part.range(size)).await;
        let body = match opened.map_err(FillError::from)? {
            Some(Content::File(file, range)) => Body::File(file, range),
            Some(Content::Stream(stream)) => Body::Stream(stream),
            None => return Ok(None),
        };
        Ok(Some(Reply::blob_part(digest, size, part, body)))
    }
}

pub fn vanished() -> Refusal {
    Refusal::failed(
        StatusCode::SERVICE_UNAVAILABLE,
        "the image was removed during the request",
    )
}
