//! Verifies that a manifest is signed by a key, as `cosign verify --key` does.
//!
//! cosign 2 keeps signatures under the tag `sha256-<hex>.sig`, and cosign 3 keeps them as Sigstore
//! bundles among the manifest's referrers. Either will do. No transparency log is asked.
//!
//! ```no_run
//! # async fn example(remote: oci_registry::Remote, digest: kuik_core::Digest) -> anyhow::Result<()> {
//! use oci_registry::signatures::PublicKey;
//!
//! let keys = [PublicKey::from_pem(&std::fs::read("cosign.pub")?)?];
//! remote.verify(&digest, &keys).await?;
//! # Ok(())
//! # }
//! ```

mod key;
mod signature;

use kuik_core::{Digest, Reference, record::Attached};
use serde_json::Value;

pub use self::key::{InvalidKey, PublicKey};
use self::signature::{BUNDLE_TYPE, SIGNATURE_ANNOTATION, Signature};
use crate::{
    Content, Descriptor, Error, Manifest, Referrers, Remote,
    attachments::{descriptors_in, is_answered_with_subject, list_tag},
};

/// How many signatures of each format are tried, the newest first.
const MAX_SIGNATURES: usize = 32;
const MAX_SIGNATURE_BYTES: usize = 1 << 20;

/// Why a manifest does not count as signed.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Unverified {
    /// The registry has no signature of it.
    #[error("it has no signature")]
    Unsigned,
    /// Its signatures are by other keys, of other content, or malformed.
    #[error("none of its signatures is by a trusted key")]
    Untrusted,
    /// The registry has left a question open, so there may be a good signature.
    #[error("its signatures cannot be read: {0}")]
    Unknown(Error),
}

impl Remote {
    /// Succeeds if any of `keys` has signed the manifest `subject`.
    pub async fn verify(&self, subject: &Digest, keys: &[PublicKey]) -> Result<(), Unverified> {
        let mut search = Search {
            remote: self,
            subject,
            keys,
            verdict: Unverified::Unsigned,
        };
        let tag = Attached::tag(subject, ".sig");
        if search.is_signed_in(&Reference::Tag(tag.into())).await {
            return Ok(());
        }
        for referrer in search.referrers().await {
            if search.is_signed_in(&Reference::Digest(referrer)).await {
                return Ok(());
            }
        }
        Err(search.verdict)
    }
}

struct Search<'a> {
    remote: &'a Remote,
    subject: &'a Digest,
    keys: &'a [PublicKey],
    /// What the answer is if no good signature turns up.
    verdict: Unverified,
}

impl Search<'_> {
    /// Whether a layer of this manifest is a good signature.
    async fn is_signed_in(&mut self, manifest: &Reference) -> bool {
        let Some(Content::Image { layers, .. }) =
            self.manifest(manifest).await.map(|found| found.content)
        else {
            return false;
        };
        for layer in layers.iter().rev().take(MAX_SIGNATURES) {
            if let Some(signature) = self.read(layer).await
                && signature.is_of(self.subject)
                && self.keys.iter().any(|key| signature.is_by(key))
            {
                return true;
            }
        }
        false
    }

    async fn read(&mut self, layer: &Descriptor) -> Option<Signature> {
        let detached = layer.annotations.get(SIGNATURE_ANNOTATION);
        if detached.is_none() && !layer.media_type.starts_with(BUNDLE_TYPE) {
            return None;
        }
        if self.verdict == Unverified::Unsigned {
            self.verdict = Unverified::Untrusted;
        }
        let blob = self.remote.whole_blob(layer, MAX_SIGNATURE_BYTES).await;
        let blob = self.found(blob)?;
        match detached {
            Some(signature) => Signature::detached(blob, signature),
            None => Signature::in_bundle(&blob),
        }
    }

    /// The referrers that may be signatures.
    async fn referrers(&mut self) -> Vec<Digest> {
        let descriptors = match self.remote.find_referrers(self.subject).await {
            Referrers::Listed(descriptors) => descriptors,
            Referrers::NoApi(error) => {
                // Only a 404 says that there is no such API. It may be there, and have a signature.
                if !matches!(error, Error::NotFound { .. }) {
                    self.verdict = Unverified::Unknown(error);
                }
                self.listed_under_tag().await.unwrap_or_default()
            }
            Referrers::Unknown(error) => {
                self.verdict = Unverified::Unknown(error);
                Vec::new()
            }
        };
        let newest_first = descriptors.iter().rev();
        newest_first
            .filter(|descriptor| may_be_signature(descriptor))
            .filter_map(Attached::digest)
            .take(MAX_SIGNATURES)
            .collect()
    }

    async fn listed_under_tag(&mut self) -> Option<Vec<Value>> {
        let tag = list_tag(self.subject);
        let index = self.manifest(&Reference::Tag(tag.as_str().into())).await?;
        (!is_answered_with_subject(&tag, &index.digest)).then(|| descriptors_in(&index))
    }

    async fn manifest(&mut self, reference: &Reference) -> Option<Manifest> {
        let answer = self.remote.manifest(reference).await;
        // Artifactory refuses a tag that it lacks.
        if let Reference::Tag(tag) = reference
            && answer.as_ref().is_err_and(Error::is_forbidden)
            && self.remote.lacks_tag(tag).await
        {
            return None;
        }
        self.found(answer)
    }

    /// Notes an answer that settles nothing.
    fn found<T>(&mut self, answer: Result<T, Error>) -> Option<T> {
        match answer {
            Ok(found) => return Some(found),
            Err(Error::NotFound { .. }) => {}
            Err(error) => self.verdict = Unverified::Unknown(error),
        }
        None
    }
}

/// Some clients list a referrer by the type of its empty configuration, or by none. cosign 2 can keep
/// its own kind of signature as a referrer too.
pub(crate) fn may_be_signature(descriptor: &Value) -> bool {
    match descriptor["artifactType"].as_str() {
        None | Some("application/vnd.oci.empty.v1+json") => true,
        Some("application/vnd.dev.cosign.artifact.sig.v1+json") => true,
        Some(artifact_type) => artifact_type.starts_with(BUNDLE_TYPE),
    }
}
