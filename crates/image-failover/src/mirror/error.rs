//! Why a copy was not made. Each message is for a source's status.

use kuik_core::{Digest, ImageRef, Repo};
use oci_registry::{Error, GatherError, PushError};
use withdrawals::Withdrawn;

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum FillError {
    #[error("the original cannot be read: {0}")]
    Read(Error),
    #[error("the original cannot be read: {registry}; nor can the image cache give it: {cache}")]
    NoOrigin { registry: Error, cache: String },
    #[error("the mirror fails: {0}")]
    Write(Error),
    #[error("spec.fill.secretRef: {0}")]
    Secret(String),
    #[error(
        "{name} has other content ({found}), which this source did not write; delete that tag to \
         have it written"
    )]
    TagTaken { name: ImageRef, found: Digest },
    #[error(
        "it is the name for images of both {first} and {second}; give each a prefix of its own"
    )]
    NameShared { first: Repo, second: Repo },
    #[error(
        "it has only the platforms that the image cache had, and so another digest, since the \
         original cannot be read: {0}"
    )]
    Partial(Error),
    #[error("the image is there, but not all of its signatures: {0}")]
    Signatures(Box<FillError>),
    #[error("{0}")]
    Limit(String),
    #[error("{0}")]
    Withdrawn(#[from] Withdrawn),
    #[error("the source has been deleted")]
    SourceDeleted,
}

impl From<PushError> for FillError {
    fn from(error: PushError) -> Self {
        match error {
            PushError::Read(error) => Self::Read(error),
            PushError::Write(error) => Self::Write(error),
        }
    }
}

impl From<GatherError> for FillError {
    fn from(error: GatherError) -> Self {
        match error {
            GatherError::Fetch(error) => Self::Read(error),
            too_large @ GatherError::TooLarge(_) => Self::Limit(too_large.to_string()),
        }
    }
}
