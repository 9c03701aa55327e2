//! What this node offers to others.
//!
//! The [`Scanner`] keeps the [`Holdings`] true to containerd, and the [`Reporter`] puts them on the
//! node's ImagePeer. [`NodeContent`] serves them from containerd's own files, behind the [`Gate`].

mod content;
mod gate;
mod holdings;
mod report;
mod scan;

#[cfg(test)]
pub use self::holdings::{HeldImage, Inventory};
pub use self::{
    content::NodeContent, gate::Gate, holdings::Holdings, report::Reporter, scan::Scanner,
};
