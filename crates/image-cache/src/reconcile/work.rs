//! The keys of the leader's queue.

use std::fmt;

use controller_kit::watch::Key;
use kuik_core::ImageRef;

use crate::credentials::Recheck;

/// One pass that is due.
#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Work {
    /// Give an image in use its CachedImage.
    Adopt(ImageRef),
    CachedImage(Key),
    Repository(Key),
    /// Ask upstream about the logins of those who use a private image.
    CheckLogins(ImageRef, Recheck),
    /// Ask upstream about an image if a pod still waits for it, to learn of an outage early.
    CheckIfAwaited(ImageRef),
    /// Find the images that new credentials may matter to.
    PullSecretsChanged,
    /// Find the images that a node may now be able to supply.
    HoldersChanged,
    /// Bring the orders of all nodes up to date.
    PullAhead,
}

impl fmt::Display for Work {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Adopt(image) | Self::CheckLogins(image, _) | Self::CheckIfAwaited(image) => {
                write!(f, "image {image}")
            }
            Self::CachedImage(key) => write!(f, "CachedImage {key}"),
            Self::Repository(key) => write!(f, "Repository {key}"),
            Self::PullSecretsChanged => f.write_str("pull secrets"),
            Self::HoldersChanged => f.write_str("the images of nodes"),
            Self::PullAhead => f.write_str("pulling ahead"),
        }
    }
}
