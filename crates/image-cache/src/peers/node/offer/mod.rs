//! What this node offers to others.
//!
//! The [`Scanner`] keeps the [`Holdings`] true to containerd, and the [`Reporter`] puts them on the
//! node's ImagePeer. [`NodeContent`] serves them from containerd's own files, behind
//! [`AuthorizedContent`].

mod authorize;
mod content;
mod holdings;
mod report;
mod scan;

#[cfg(test)]
pub use self::holdings::{HeldImage, Inventory};
pub use self::{
    authorize::AuthorizedContent, content::NodeContent, holdings::Holdings, report::Reporter,
    scan::Scanner,
};
