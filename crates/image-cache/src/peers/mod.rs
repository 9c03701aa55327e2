//! Nodes as a source of images.
//!
//! | part | job | runs in |
//! |---|---|---|
//! | [`cache`] | follows every node, schedules a rollout's downloads, and orders pulls ahead | the controller |
//! | [`node`] | offers what the node holds, and fetches from other nodes | the proxy |
//! | the files here | how a node is asked, and the [`protocol`] between those two | both |
//!
//! A node is trusted with nothing. Every manifest and blob that it sends is checked against a
//! digest, every request has a deadline, and a slow node is overtaken by the next.
//!
//! Each proxy keeps an ImagePeer with a label for each image of its node. The cache and its routers watch
//! all of those. A proxy watches only its own, since with every node watching every other a rollout would
//! cost the square of their number. While the cache is up, it tells a proxy whom to ask. While it is down,
//! the proxy lists a few ImagePeers by label.

pub mod cache;
mod client;
mod describe;
mod hedge;
pub mod node;
mod pace;
pub mod protocol;
mod taint;
pub mod tls;

pub use self::{
    client::Peer,
    describe::{Described, describe, manifest_from_any},
    hedge::first_success,
    pace::{Pace, Paced},
};
