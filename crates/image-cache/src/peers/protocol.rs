//! What a proxy and the cache say to each other while many nodes want one blob.
//!
//! The proxy adds `turn=ask` to its request for the blob, over TLS and with its token. The cache
//! authorizes that like the blob itself, and answers with a [`Ticket`]. When the transfer is over,
//! the proxy says `turn=kept` if its runtime now has the blob, and `turn=ended` if not.

use std::{fmt, sync::Arc};

use cache_client::peers::Contact;
use kuik_core::{Digest, Repo};
use serde::{Deserialize, Serialize};

pub const STEP_PARAM: &str = "turn";
pub const ASK: &str = "ask";
pub const KEPT: &str = "kept";
pub const ENDED: &str = "ended";
/// Lists the nodes that have failed this proxy, with commas between them.
pub const AVOID_PARAM: &str = "avoid";
pub const MAX_AVOIDED: usize = 16;

/// A cache that has no scheduler answers with the blob, which has another type.
pub const TICKET_TYPE: &str = "application/vnd.kuik.ticket+json";
pub const MAX_TICKET_BYTES: usize = 256 << 10;

/// A smaller blob is sent sooner than it is arranged for.
pub const LEAST_SHARED_BYTES: u64 = 1 << 20;
const LEAST_PIECE_BYTES: u64 = 4 << 20;
const MAX_PIECES: u64 = 1024;

/// The cache's answer to `turn=ask`.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Ticket {
    /// The repository that the request was taken to mean.
    pub repo: Repo,
    pub size: u64,
    /// This is absent for a blob that is too small to be worth sharing.
    pub sharing: Option<Sharing>,
    #[serde(rename = "turn")]
    pub source: BlobSource,
}

/// Whom a node may pass the blob on to.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Sharing {
    Public,
    /// Only a node that shows this secret, which the cache tells to those that it would serve.
    WithPass(Arc<str>),
}

/// Where a node is to get the blob.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum BlobSource {
    /// Fetch it from the cache.
    Cache,
    /// Every source is busy, so ask again.
    Wait,
    /// Fetch it from the first of these nodes that answers.
    Peers {
        contacts: Vec<Contact>,
        /// The digest of each [`piece_bytes`] of the blob, or nothing if those are not known. With
        /// them a proxy can check each piece, and pass it on before the rest has come.
        pieces: Vec<Digest>,
    },
}

/// The length of each piece of a blob but the last.
pub fn piece_bytes(size: u64) -> u64 {
    size.div_ceil(MAX_PIECES).max(LEAST_PIECE_BYTES)
}

/// What a proxy says of itself to another node, in the place of a bearer token. The node's name
/// counts only together with its certificate.
pub struct Claim<'a> {
    pub node: &'a str,
    pub pass: Option<&'a str>,
}

impl<'a> Claim<'a> {
    pub fn parse(text: &'a str) -> Self {
        match text.split_once('/') {
            Some((node, pass)) => Self {
                node,
                pass: Some(pass),
            },
            None => Self {
                node: text,
                pass: None,
            },
        }
    }
}

impl fmt::Display for Claim<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.pass {
            Some(pass) => write!(f, "{}/{pass}", self.node),
            None => f.write_str(self.node),
        }
    }
}
