//! The proxy's side of peers. All of this needs containerd's socket.
//!
//! | part | job |
//! |---|---|
//! | [`offer`] | finds out what the node holds, says so on its ImagePeer, and serves it |
//! | [`fetch`] | gets layers from other nodes: in a rollout, and while the cache is away |
//! | [`pull_ahead`] | carries out the orders on the ImagePeer |
//! | [`startup`] | lifts the node's start-up taint |
//!
//! A proxy watches only its own Node, its own ImagePeer and its own pods.

mod catalog;
pub mod fetch;
mod headroom;
mod local;
pub mod offer;
pub mod pull_ahead;
pub mod startup;
#[cfg(test)]
mod tests;

pub use self::{catalog::Catalog, headroom::Headroom, local::LocalNode};
