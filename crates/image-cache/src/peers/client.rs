//! Requests to one node.

use std::{io, sync::Arc};

use cache_client::peers::Contact;
use kuik_core::{Digest, Reference, Repo};
use oci_registry::{MAX_MANIFEST_BYTES, Manifest};
use oci_serve::{Answer, Dial, Pull, Relay, Security, Source, Wire};
use tokio::net::TcpStream;

use super::tls::{self, ClientIdentity};

/// Another node's proxy. Its connections close when this is dropped.
pub struct Peer {
    pub node: Arc<str>,
    relay: Relay<PeerDial>,
}

struct PeerDial {
    contact: Contact,
    authority: String,
    identity: ClientIdentity,
    claim: Option<Arc<str>>,
}

impl Peer {
    /// A proxy says in `claim` which node it is. The cache is known by its certificate alone.
    pub fn new(contact: Contact, identity: ClientIdentity, claim: Option<Arc<str>>) -> Self {
        Self {
            node: contact.node.clone(),
            relay: Relay::new(PeerDial {
                authority: contact.address.to_string(),
                contact,
                identity,
                claim,
            }),
        }
    }

    /// A manifest, which is checked if it was asked for by its digest. For a tag, it is no more
    /// than this node's word.
    pub async fn manifest(&self, repo: &Repo, reference: &Reference) -> io::Result<Manifest> {
        let pull = Pull::manifest(repo, reference);
        let reply = self.relay.ask_securely(&pull).await;
        let reply = reply.map_err(|failure| io::Error::other(failure.to_string()))?;
        let bytes = reply.read(MAX_MANIFEST_BYTES).await?;
        let digest = match reference {
            Reference::Tag(_) => Digest::of(&bytes),
            Reference::Digest(digest) if digest.of_same_algorithm(&bytes) == *digest => {
                digest.clone()
            }
            Reference::Digest(_) => return Err(io::Error::other("it sent other content")),
        };
        Manifest::parse(digest, None, bytes).map_err(io::Error::other)
    }

    /// A blob from the byte `start` on. The caller must check it.
    pub async fn blob(&self, repo: &Repo, digest: &Digest, start: u64) -> Answer {
        let pull = Pull::blob(repo, digest, start);
        self.relay.blob(&pull, digest).await
    }
}

impl Dial for PeerDial {
    const NAME: &str = "the node";

    fn authority(&self) -> &str {
        &self.authority
    }

    async fn connect(&self, security: Security) -> io::Result<Wire> {
        let socket = TcpStream::connect(self.contact.address).await?;
        socket.set_nodelay(true)?;
        if security == Security::Plain {
            return Ok(socket.into());
        }
        let (connector, name) = tls::connector(&self.contact.certificate, self.identity.clone())?;
        Wire::connect_tls(&connector, name, socket).await
    }

    fn token(&self) -> Option<Arc<str>> {
        self.claim.clone()
    }
}
