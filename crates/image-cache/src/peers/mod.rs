//! Nodes as a source of images: what the cache and the proxies both need to ask a node.
//!
//! A node is trusted with nothing. Every manifest and blob that it sends is checked against a
//! digest, every request has a deadline, and a slow one is overtaken by the next.
//!
//! The cache follows every node in a [`Directory`]. A proxy follows none, and asks the API server
//! when it needs to.

mod client;
mod describe;
mod directory;
mod hedge;
mod pace;
pub mod taint;
pub mod tls;
pub mod turn;

pub use self::{
    client::Peer,
    describe::{Described, describe, manifest_from_any},
    directory::{Directory, NodeEntry, PeerEntry},
    hedge::first_success,
    pace::{Pace, Paced},
};
