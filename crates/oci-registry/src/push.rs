//! Writes and deletes manifests.

use kuik_core::{Digest, Reference};
use reqwest::{
    Method,
    header::{CONTENT_TYPE, HeaderValue},
};

use crate::{Error, Finding, Manifest, Remote, RequestKind, access::Access, transport::Body};

impl Remote {
    /// Stores a manifest under a tag, or under its digest. All that it refers to must be there.
    ///
    /// This replaces whatever the tag stood for, since the protocol has no condition for a write.
    #[tracing::instrument(
        name = "registry.push_manifest",
        skip_all,
        fields(repository = %self.repo, %reference),
    )]
    pub async fn push_manifest(
        &self,
        reference: &Reference,
        manifest: &Manifest,
    ) -> Result<(), Error> {
        let mut request = self.request(Method::PUT, &format!("manifests/{reference}"))?;
        let media_type = HeaderValue::from_static(manifest.media_type);
        request.headers.insert(CONTENT_TYPE, media_type);
        request.body = Some(Body::Whole(manifest.bytes.clone()));
        let pusher = self.with_access(Access::Push);
        pusher.open(RequestKind::Write, &request).await?;

        // Anything can answer 200, and some registries convert what they are given.
        match pusher.find(reference).await {
            Finding::Present(stored) if stored == manifest.digest => Ok(()),
            Finding::Present(stored) => Err(Error::Corrupt {
                expected: manifest.digest.clone(),
                cause: format!("{} has stored it as {stored}", self.repo.registry()),
            }),
            Finding::Absent(error) | Finding::Unknown(error) => Err(error),
        }
    }

    /// Deletes a manifest, and with it **every** tag that stands for it. One that is gone already
    /// counts as deleted.
    ///
    /// Artifact Registry keeps a manifest for as long as it has a tag. There, those of `own_tags` that
    /// stand for it are deleted first, in their order.
    #[tracing::instrument(
        name = "registry.delete_manifest",
        skip_all,
        fields(repository = %self.repo, %digest),
    )]
    pub async fn delete_manifest(
        &self,
        digest: &Digest,
        own_tags: &[Reference],
    ) -> Result<(), Error> {
        let reference = Reference::Digest(digest.clone());
        let mut refusal = self.delete(&reference).await.err();
        if refusal
            .as_ref()
            .is_some_and(|refusal| refusal.has_status(400))
        {
            for tag in own_tags {
                if self.find_by_list(tag).await.into_answer()?.as_ref() == Some(digest) {
                    self.delete(tag).await?;
                }
            }
            refusal = self.delete(&reference).await.err();
        }

        // Registries that cannot delete answer 404 too.
        match self.find(&reference).await {
            Finding::Absent(_) => Ok(()),
            Finding::Unknown(error) => Err(refusal.unwrap_or(error)),
            Finding::Present(_) => Err(refusal.unwrap_or_else(|| {
                Error::Invalid(format!(
                    "{} still has {digest} after its deletion",
                    self.repo
                ))
            })),
        }
    }

    async fn delete(&self, reference: &Reference) -> Result<(), Error> {
        let request = self.request(Method::DELETE, &format!("manifests/{reference}"))?;
        let deleter = self.with_access(Access::Delete);
        deleter.open(RequestKind::Write, &request).await.map(drop)
    }
}
