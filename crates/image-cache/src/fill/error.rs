//! Why a fill fails, in the words of a status and as the reply to a node.

use std::{
    io::{self, ErrorKind},
    time::Duration,
};

use bytesize::ByteSize;
use http::StatusCode;
use kuik_core::{
    Digest, ImageRef,
    api::cache::{NAMESPACE_LIMIT, TAG_HELD},
};
use oci_registry::{
    Error::{Corrupt, NotFound, Status, Unauthorized},
    GatherError, Quota,
};
use oci_serve::{ErrorCode, Refusal};
use withdrawals::{WITHDRAWN, Withdrawn};

use super::namespace_shares::Excess;
use crate::store::is_read_only;

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum FillError {
    #[error("{cause}{advice}")]
    Upstream {
        cause: oci_registry::Error,
        /// What to do about it. This is empty, or starts with a semicolon.
        advice: String,
    },
    #[error(
        "the image has nothing for {wanted}, only for {offered}; use another image, or set --arch"
    )]
    NoPlatform { wanted: String, offered: String },
    #[error("the image passes the limit of {0}")]
    TooLarge(String),
    #[error("the store's disk is full: {0}; enlarge the volume, or delete unused CachedImages")]
    DiskFull(String),
    #[error(
        "the store is full: with this image, those in use or retained would take more than {0}; \
         raise --store-limit, or release retained images"
    )]
    OverLimit(ByteSize),
    #[error("it has other content ({0}) than the image's own repository had")]
    OtherContent(Digest),
    #[error("its signatures were not fetched: {0}")]
    Attachments(Box<Self>),
    #[error(
        "its download is put off, because only {} of the registry's {} pulls are left",
        .0.remaining,
        .0.limit
    )]
    QuotaLow(Quota),
    #[error("the store is read-only: {0}; check the volume, and who owns its files")]
    ReadOnly(String),
    #[error("the store failed: {0}")]
    Store(String),
    #[error("no node can stand in: {0}")]
    Nodes(String),
    #[error(transparent)]
    Withdrawn(#[from] Withdrawn),
    #[error("its tag is held at {known}, and upstream's {new} is not released{signatures}")]
    TagHeld {
        known: Digest,
        new: Digest,
        /// What is wrong with those of `new`. This is empty, or starts with a colon.
        signatures: String,
    },
    #[error(
        "each namespace that uses it is at its limit in the cache, so its pods need their registry; \
         an administrator can see that with kubectl kuik cache usage"
    )]
    NamespaceLimit(Vec<Excess>),
    #[error("the fill was called off")]
    Cancelled,
}

impl FillError {
    /// Upstream takes longer over an image than a node can wait.
    pub fn stalled(image: &ImageRef) -> Self {
        let cause = oci_registry::Error::Interrupted {
            host: image.repo().registry().into(),
            cause: "it is too slow".into(),
        };
        cause.into()
    }

    /// The reason of the condition that tells of it.
    pub fn reason(&self) -> &'static str {
        match self {
            Self::Upstream { cause, .. } => cause.reason(),
            Self::NoPlatform { .. } => "NoPlatform",
            Self::TooLarge(_) => "TooLarge",
            Self::DiskFull(_) => "DiskFull",
            Self::OverLimit(_) => "StoreFull",
            Self::OtherContent(_) => "OtherContent",
            Self::Attachments(_) => "SignaturesFailed",
            Self::QuotaLow(_) => "QuotaLow",
            Self::Nodes(_) => "NodesFailed",
            Self::Withdrawn(_) => WITHDRAWN,
            Self::TagHeld { .. } => TAG_HELD,
            Self::NamespaceLimit(_) => NAMESPACE_LIMIT,
            Self::ReadOnly(_) => "StoreReadOnly",
            Self::Store(_) | Self::Cancelled => "StoreFailed",
        }
    }

    /// How long upstream has asked to be left alone.
    pub fn retry_after(&self) -> Duration {
        match self {
            Self::Upstream { cause, .. } => cause.retry_after().unwrap_or_default(),
            Self::Attachments(error) => error.retry_after(),
            _ => Duration::ZERO,
        }
    }

    /// Whether upstream has failed to give the image, as opposed to refusing it.
    pub fn is_outage(&self) -> bool {
        match self {
            Self::Upstream { cause, .. } => !cause.is_refusal(),
            _ => false,
        }
    }

    /// Whether upstream has the content, and an administrator does not want it.
    pub fn is_unwanted_content(&self) -> bool {
        matches!(self, Self::Withdrawn(_) | Self::TagHeld { .. })
    }

    /// Whether upstream has let a deadline pass, or has broken off.
    pub fn is_interruption(&self) -> bool {
        matches!(
            self,
            Self::Upstream {
                cause: oci_registry::Error::Interrupted { .. },
                ..
            }
        )
    }

    /// Whether the content could be had, and the store would not take it.
    pub fn is_failed_write(&self) -> bool {
        matches!(self, Self::DiskFull(_) | Self::ReadOnly(_) | Self::Store(_))
    }

    /// Whether a download that has failed like this may go on later. Its bytes are otherwise suspect,
    /// or in the way, or the registry cannot send the rest.
    pub fn allows_resuming(&self) -> bool {
        match self {
            Self::Upstream {
                cause: Corrupt { .. },
                ..
            } => false,
            Self::Upstream {
                cause: cause @ Status { .. },
                ..
            } => cause.is_transient() || cause.is_refusal(),
            Self::Upstream { .. } | Self::Cancelled => true,
            _ => false,
        }
    }

    /// Whether upstream has refused every login that the fill had.
    pub fn is_unauthorized(&self) -> bool {
        matches!(
            self,
            Self::Upstream {
                cause: Unauthorized { .. },
                ..
            }
        )
    }

    pub fn is_not_found(&self) -> bool {
        matches!(
            self,
            Self::Upstream {
                cause: NotFound { .. },
                ..
            }
        )
    }

    /// Adds what to do about a refusal. Registries also answer 404 for what a login may not see.
    pub fn with_advice(self, secret_problems: &[String]) -> Self {
        let Self::Upstream { cause, mut advice } = self else {
            return self;
        };
        match cause {
            Unauthorized { .. } | NotFound { .. } if !secret_problems.is_empty() => {
                advice = format!("; {}", secret_problems.join("; "));
            }
            Unauthorized { .. } => {
                advice = "; give the pod, its ServiceAccount or the Repository a valid pull secret"
                    .into();
            }
            _ => {}
        }
        Self::Upstream { cause, advice }
    }
}

impl From<oci_registry::Error> for FillError {
    fn from(cause: oci_registry::Error) -> Self {
        Self::Upstream {
            cause,
            advice: String::new(),
        }
    }
}

impl From<GatherError> for FillError {
    fn from(error: GatherError) -> Self {
        match error {
            GatherError::Fetch(error) => error.into(),
            GatherError::TooLarge(limit) => Self::TooLarge(limit),
        }
    }
}

impl From<io::Error> for FillError {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            ErrorKind::StorageFull | ErrorKind::QuotaExceeded | ErrorKind::FileTooLarge => {
                Self::DiskFull(error.to_string())
            }
            _ if is_read_only(&error) => Self::ReadOnly(error.to_string()),
            _ => Self::Store(error.to_string()),
        }
    }
}

impl From<FillError> for Refusal {
    fn from(error: FillError) -> Self {
        match &error {
            // The advice may name the pull secrets of other namespaces, and pods show what a node is told.
            FillError::Upstream { cause, .. } => Self::upstream(cause, cause),
            FillError::NoPlatform { .. } => {
                Self::new(StatusCode::NOT_FOUND, ErrorCode::ManifestUnknown, error)
            }
            FillError::Withdrawn(_) | FillError::TagHeld { .. } => {
                Self::new(StatusCode::FORBIDDEN, ErrorCode::Denied, error)
            }
            FillError::DiskFull(_) | FillError::OverLimit(_) | FillError::NamespaceLimit(_) => {
                Self::failed(StatusCode::INSUFFICIENT_STORAGE, error)
            }
            _ => Self::failed(StatusCode::INTERNAL_SERVER_ERROR, error),
        }
    }
}
