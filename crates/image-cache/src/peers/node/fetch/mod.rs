//! Gets layers from other nodes.
//!
//! While the cache is up, [`ScheduledSource`] asks it where to get each large layer. While it is
//! away, [`FromPeers`] asks the API server who holds the image. Both hand the layer to a
//! [`download`], which passes on no byte of a node's before it has been checked. [`Spooled`]
//! stands before them, and makes one request of a runtime's many ranges.

mod check;
mod download;
mod health;
mod holders;
mod outage;
mod scheduled;
mod spool;

use std::{path::PathBuf, sync::Arc};

use cache_client::peers::Contact;
use controller_kit::Process;

pub use self::{health::PeerHealth, outage::FromPeers, scheduled::ScheduledSource, spool::Spooled};
use super::LocalNode;
use crate::{
    peers::{Peer, protocol::Claim, tls::ClientIdentity},
    proxy::Origins,
};

/// What both ways of fetching need.
pub struct Fetcher {
    pub process: Process,
    pub local: Arc<LocalNode>,
    pub identity: ClientIdentity,
    pub peer_health: PeerHealth,
    pub origins: Origins,
    /// Where a layer is kept while it is checked.
    pub scratch: PathBuf,
}

impl Fetcher {
    /// The nodes in the order in which to ask them.
    fn peers(&self, contacts: &[Contact], pass: Option<&str>) -> Vec<Peer> {
        let node = &self.local.name;
        let claim: Arc<str> = Claim { node, pass }.to_string().into();
        let peer = |contact| Peer::new(contact, self.identity.clone(), Some(claim.clone()));
        self.peer_health
            .rank(contacts)
            .into_iter()
            .map(peer)
            .collect()
    }
}
