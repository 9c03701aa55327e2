//! Connects the proxy's relay to the cache.

use std::{io, path::Path, sync::Arc};

use controller_kit::Process;
use oci_serve::{Dial, Security, Wire};
use rustls::pki_types::CertificateDer;
use url::Url;

use super::{
    address::Address,
    identity::{CacheCertificate, NodeToken},
};

/// Where the cache is, how it is verified, and how the proxy proves its node to it.
pub struct CacheDial {
    address: Address,
    certificate: CacheCertificate,
    token: NodeToken,
}

impl CacheDial {
    pub fn watch(process: &Process, url: &Url, token_file: &Path) -> anyhow::Result<Self> {
        Ok(Self {
            address: Address::watch(process, url)?,
            certificate: CacheCertificate::watch(process),
            token: NodeToken::new(token_file),
        })
    }

    /// Whether a client that has shown this chain is the cache.
    pub fn is_shown_in(&self, chain: &[CertificateDer]) -> bool {
        let verifier = self.certificate.verifier();
        verifier.is_ok_and(|verifier| verifier.accepts(chain))
    }
}

impl Dial for CacheDial {
    const NAME: &str = "the cache";

    fn authority(&self) -> &str {
        &self.address.authority
    }

    async fn connect(&self, security: Security) -> io::Result<Wire> {
        if security == Security::Plain {
            return Ok(self.address.connect().await?.into());
        }
        let verifier = self.certificate.verifier()?;
        let socket = self.address.connect().await?;
        Wire::connect_tls(&verifier.connector, verifier.name, socket).await
    }

    fn token(&self) -> Option<Arc<str>> {
        self.token.get()
    }
}
