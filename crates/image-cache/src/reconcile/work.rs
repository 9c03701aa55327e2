//! The keys of the leader's queue.

use controller_kit::watch::Key;
use derive_more::Display;
use kuik_core::ImageRef;

use crate::credentials::Recheck;

/// One pass that is due.
#[derive(Clone, PartialEq, Eq, Hash, Display)]
pub enum Work {
    /// Give an image that is in use or stored its CachedImage.
    #[display("image {_0}")]
    Adopt(ImageRef),
    #[display("CachedImage {_0}")]
    CachedImage(Key),
    #[display("Repository {_0}")]
    Repository(Key),
    /// Ask upstream about the logins of those who use a private image.
    #[display("image {_0}")]
    CheckLogins(ImageRef, Recheck),
    /// Ask upstream about an image if a pod still waits for it, to learn of an outage early.
    #[display("image {_0}")]
    CheckIfAwaited(ImageRef),
    /// Find the images that new credentials may matter to.
    #[display("pull secrets")]
    PullSecretsChanged,
    /// Find the images that a namespace may now have room for.
    #[display("namespace {_0}")]
    LimitChanged(Key),
    /// Find the images that a node may now be able to supply.
    #[display("the images of nodes")]
    HoldersChanged,
    /// Bring the orders of all nodes up to date.
    #[display("pulling ahead")]
    PullAhead,
}
