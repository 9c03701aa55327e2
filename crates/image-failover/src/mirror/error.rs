//! Why a copy was not made. Each message is for a source's status.

use kuik_core::{Digest, ImageRef, Repo, text::some_of};
use oci_registry::{Error, GatherError, logins::LoginError};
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
    #[error("{0}")]
    CloudLogin(LoginError),
    #[error(
        "the repository {repo} does not exist, and its registry does not create one on a push; \
         create it, or in ECR a repository creation template that matches it: {cause}"
    )]
    NoRepository { repo: Repo, cause: Error },
    #[error(
        "the repository {repo} does not exist, and cannot be created: {cause}; create it, or allow \
         the controller's identity ecr:CreateRepository"
    )]
    NotCreated { repo: Repo, cause: LoginError },
    #[error(
        "the mirror refuses {}, whose layers have URLs of their own; distribution takes such only with \
         its setting validation.manifests.urls.allow: {cause}",
        some_of(manifests, 5)
    )]
    ForeignLayers {
        manifests: Vec<Digest>,
        cause: Error,
    },
    #[error("its index has no image that the mirror takes, or none of spec.fill.platforms")]
    NothingLeft,
    #[error(
        "the mirror cannot keep a list of referrers, since it lacks that API and answers the tag \
         {tag} with the image itself, as GitLab does; cosign's signatures under a .sig tag work there"
    )]
    ListNotKept { tag: String },
    #[error("this registry cannot delete, or has that turned off: {0}")]
    CannotDelete(Error),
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

impl From<GatherError> for FillError {
    fn from(error: GatherError) -> Self {
        match error {
            GatherError::Fetch(error) => Self::Read(error),
            too_large @ GatherError::TooLarge(_) => Self::Limit(too_large.to_string()),
        }
    }
}
