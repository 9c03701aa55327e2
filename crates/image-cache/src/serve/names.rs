//! Answers the request with which a pull begins: what does this name stand for?

use std::{sync::Arc, time::Duration};

use http::StatusCode;
use jiff::Timestamp;
use kuik_core::{Digest, ImageRef, record::Visibility};
use oci_serve::{ErrorCode, Refusal, Reply};
use tokio::time::{Instant, timeout_at};

use super::{
    PullApi,
    answer::{Exchange, UpstreamUse, vanished},
    authorize::Meaning,
    logins::Subject,
};
use crate::{
    fill::{FillError, Job, Origin, Servable, TagHold},
    store::IndexedImage,
};

/// How long a node whose pull has failed waits to see whether a tag's new layers come.
const LAYER_DEADLINE: Duration = Duration::from_secs(10);

impl Exchange<'_> {
    /// The manifest that `name` stands for. `stored` is the image that the store has for it.
    pub(super) async fn resolve(
        &mut self,
        name: &ImageRef,
        stored: Option<Arc<IndexedImage>>,
    ) -> Result<Reply, Refusal> {
        if let Some(stored) = stored
            && let Some(reply) = self.resolve_stored(name, &stored).await?
        {
            return Ok(reply);
        }
        self.resolve_missed(name).await
    }

    /// Gives `None` if the store has lost the manifest.
    async fn resolve_stored(
        &mut self,
        name: &ImageRef,
        stored: &IndexedImage,
    ) -> Result<Option<Reply>, Refusal> {
        let digest = name.digest().unwrap_or(&stored.root);
        if stored.is_unconfirmed() {
            self.refuse_until_own_pull_fails(name).await?;
            return self.authorized_manifest(stored, digest).await;
        }
        let subject = Subject {
            name,
            stored,
            digest,
        };
        let cause = match self.api.authorizer.resolve(self.pull, subject).await? {
            Meaning::Current(current) if current == *digest => None,
            Meaning::Current(current) => return self.resolve_moved(stored, &current).await,
            Meaning::LastKnown(cause) => Some(cause),
        };
        // What a digest stands for cannot be out of date.
        if let Some(cause) = cause.filter(|_| name.digest().is_none()) {
            self.api.stale_notices.tell(self.pull, stored, &cause);
        }
        self.stored_manifest(stored, digest).await
    }

    /// The registry has shown this pull that the tag is no longer what `stored` is.
    ///
    /// What the cache cannot get, the node may. So the old copy is served only to a node whose pull
    /// has failed, and only if the registry withholds the new one from the cache too. It is also served
    /// where an administrator does not want the new one.
    async fn resolve_moved(
        &mut self,
        stored: &IndexedImage,
        current: &Digest,
    ) -> Result<Option<Reply>, Refusal> {
        let name = &stored.image;
        if let Some(cause) = self.known_refusal(name, current) {
            return self.last_known(stored, &cause).await;
        }
        // No failure may send the node to a registry that has unreleased content under the tag.
        let PullApi { demand, store, .. } = self.api;
        let is_held = TagHold::of(demand, store, name, Timestamp::now()).is_some();
        let has_node_failed = self.api.authorizer.has_node_failed(self.pull, name).await;
        let error = match self.fill(name).await? {
            Ok(newer) if newer.image.root != *current && is_held => {
                return self.stored_manifest(&newer.image, &newer.image.root).await;
            }
            Ok(newer) if newer.image.root != *current => {
                return Err(left_to_registry(
                    "its tag has moved while it was being cached",
                ));
            }
            Ok(Servable {
                job, image: newer, ..
            }) => {
                let mut layers = Ok(());
                if has_node_failed {
                    layers = self.await_layers(job, &newer).await;
                }
                match layers {
                    Ok(()) => return self.stored_manifest(&newer, current).await,
                    Err(error) => error,
                }
            }
            Err(error) => error,
        };
        let cause = format!("its tag has moved to {current}, which cannot be had: {error}");
        let is_withheld = has_node_failed && matches!(error, FillError::Upstream { .. });
        if is_withheld || is_held || error.is_unwanted_content() {
            return self.last_known(stored, &cause).await;
        }
        Err(left_to_registry(&cause))
    }

    /// Why the tag does not follow to `current`, if that is known without another fill.
    fn known_refusal(&self, name: &ImageRef, current: &Digest) -> Option<String> {
        let PullApi { demand, filler, .. } = self.api;
        if let Some(withdrawal) = demand.withdrawals.of_digest(current) {
            return Some(format!("its tag has moved to {current}, and {withdrawal}"));
        }
        let last = filler.jobs.status(name).last?;
        let error = last.error?;
        let is_held = matches!(&error, FillError::TagHeld { new, .. } if new == current);
        let stands = || {
            Timestamp::now() < last.retry_at && last.inputs == filler.planner.order(name).inputs()
        };
        (is_held && stands()).then(|| error.to_string())
    }

    async fn last_known(
        &self,
        stored: &IndexedImage,
        cause: &str,
    ) -> Result<Option<Reply>, Refusal> {
        self.api.stale_notices.tell(self.pull, stored, cause);
        self.stored_manifest(stored, &stored.root).await
    }

    async fn resolve_missed(&mut self, name: &ImageRef) -> Result<Reply, Refusal> {
        let PullApi { store, filler, .. } = self.api;
        // Another replica may have stored it.
        let known = store.unpinned_image(name);
        store.catch_up_on(name).await.map_err(FillError::from)?;
        if known.is_none()
            && let Some(stored) = store.unpinned_image(name)
            && let Some(reply) = self.resolve_stored(name, &stored).await?
        {
            return Ok(reply);
        }

        // Nodes that retry must not keep a rate-limited registry from recovering.
        if let Some(last) = filler.jobs.status(name).last
            && let Some(error) = last.error
            && Timestamp::now() < last.finished + error.retry_after()
            && last.inputs == filler.planner.order(name).inputs()
        {
            self.upstream_use = UpstreamUse::Own;
            return Err(error.into());
        }
        let may_have_login = self.pull.is_mirrored && self.pull.login().is_none();
        let Servable { image, origin, .. } = match self.fill(name).await? {
            Ok(servable) => servable,
            Err(error) if error.is_unauthorized() && may_have_login => {
                return Err(Refusal::challenge());
            }
            Err(error) => return Err(error.into()),
        };
        // The fill had the logins of all who use the image, which says nothing of this pull's. And
        // if it began before this pull, the tag may have moved since.
        let reply = if image.visibility == Visibility::Public && origin == Origin::Started {
            self.stored_manifest(&image, &image.root).await?
        } else {
            self.resolve_stored(name, &image).await?
        };
        reply.ok_or_else(vanished)
    }

    /// Starts or joins the fill of a name, and waits for its manifests.
    async fn fill(&mut self, name: &ImageRef) -> Result<Result<Servable, FillError>, Refusal> {
        let PullApi {
            authorizer, filler, ..
        } = self.api;
        let login = authorizer.shown_login(self.pull, name.repo()).await?;
        self.upstream_use = UpstreamUse::Own;
        let resolved = timeout_at(self.deadline, filler.resolve_for_pull(name, login)).await;
        Ok(resolved.unwrap_or_else(|_| Err(FillError::stalled(name))))
    }

    /// Fails if the fill does, or if no byte of a layer comes for as long as a node can wait.
    async fn await_layers(&self, job: Job, image: &IndexedImage) -> Result<(), FillError> {
        let filler = &self.api.filler;
        let missing_before = filler.downloads.missing_bytes(image);
        let deadline = self.deadline.min(Instant::now() + LAYER_DEADLINE);
        let has_ended = timeout_at(deadline, job.ended()).await.is_ok();
        if image.has_all_blobs() {
            return Ok(());
        }
        if has_ended {
            let last = filler.jobs.status(&image.image).last;
            return Err(last
                .and_then(|last| last.error)
                .unwrap_or(FillError::Cancelled));
        }
        if filler.downloads.missing_bytes(image) < missing_before {
            return Ok(());
        }
        Err(FillError::stalled(&image.image))
    }

    /// A runtime asks its mirror before upstream, which knows better than another node what a tag
    /// means. So it is sent on to upstream, and is served when it comes back with a failure.
    async fn refuse_until_own_pull_fails(&self, name: &ImageRef) -> Result<(), Refusal> {
        let is_mirrored_tag = self.pull.is_mirrored && name.digest().is_none();
        if !is_mirrored_tag || self.api.authorizer.has_node_failed(self.pull, name).await {
            return Ok(());
        }
        Err(Refusal::new(
            StatusCode::NOT_FOUND,
            ErrorCode::ManifestUnknown,
            "only a node has said what this tag means, so its registry is to be asked first",
        ))
    }
}

/// Has the node's proxy ask the registry itself, and after it the runtime.
pub fn left_to_registry(why: &str) -> Refusal {
    let message = format!("the cache leaves this pull to the registry, because {why}");
    Refusal::failed(StatusCode::SERVICE_UNAVAILABLE, message)
}
