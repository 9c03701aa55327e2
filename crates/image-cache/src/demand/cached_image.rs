//! What is kept of each CachedImage.

use controller_kit::watch;
use kuik_core::{
    ImageRef, InvalidReference,
    api::cache::{CachedImage, Request, phase},
};
use registry_access::pull_secrets::PullIdentity;

use super::Use;

/// A CachedImage with its image parsed.
pub struct CachedImageEntry {
    pub object: CachedImage,
    pub source_image: Result<ImageRef, InvalidReference>,
}

impl CachedImageEntry {
    pub fn new(object: CachedImage) -> Self {
        let parsed = object.spec.source_image.parse::<ImageRef>();
        Self {
            source_image: parsed.map(|image| image.pulled()),
            // A parsed list has room for at least four items, and its copy has only what it needs.
            object: object.clone(),
        }
    }

    /// Its image, unless `spec.sourceImage` is invalid.
    pub fn image(&self) -> Option<&ImageRef> {
        self.source_image.as_ref().ok()
    }

    pub(super) fn keys(&self) -> Vec<Use> {
        let Some(image) = self.image() else {
            return Vec::new();
        };
        let mut keys = vec![Use::Image(image.clone()), Use::Repo(image.repo().clone())];
        if self.is_pulled_ahead() {
            keys.push(Use::PulledAhead);
        }
        keys
    }

    /// Whether it or one of its requests wants the image on nodes.
    pub fn is_pulled_ahead(&self) -> bool {
        let spec = &self.object.spec;
        let mut requests = spec.requests.values();
        spec.pull_ahead.is_some() || requests.any(|request| request.pull_ahead.is_some())
    }

    /// Whether a CachedImage came, went, or was edited in more than its status.
    pub fn is_edited(old: Option<&Self>, new: Option<&Self>) -> bool {
        watch::is_edited(old.map(|old| &old.object), new.map(|new| &new.object))
    }

    pub fn is_being_deleted(&self) -> bool {
        self.object.metadata.deletion_timestamp.is_some()
    }

    /// Whose credentials come with its requests.
    pub fn identities(&self) -> impl Iterator<Item = PullIdentity> {
        self.object.spec.requests.values().map(identity_of)
    }

    /// The phase on its status. A new object has none yet, and counts as synchronizing.
    pub fn phase(&self) -> &str {
        let status = self.object.status.as_ref();
        status
            .and_then(|status| status.phase.as_deref())
            .unwrap_or(phase::SYNCHRONIZING)
    }

    /// The digest that its status says is stored.
    pub fn stored_digest(&self) -> Option<&str> {
        self.object.status.as_ref()?.digest.as_deref()
    }
}

/// Whose credentials come with a request.
pub fn identity_of(request: &Request) -> PullIdentity {
    let secrets = request.pull_secret_names.iter();
    PullIdentity {
        namespace: request.namespace.as_str().into(),
        service_account: request.service_account_name.as_deref().map(Into::into),
        secrets: secrets.map(|name| name.as_str().into()).collect(),
    }
}
