//! The certificate that is being shown, and how one is loaded from PEM.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::Context;
use parking_lot::RwLock;
use rustls::{
    SignatureScheme,
    client::ResolvesClientCert,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    server::{ClientHello, ResolvesServerCert},
    sign::CertifiedKey,
};

const RELOAD_INTERVAL: Duration = Duration::from_secs(5);

/// What each handshake is answered with. Handshakes fail until there is a certificate.
#[derive(Debug, Default)]
pub struct Current {
    key: RwLock<Option<Arc<CertifiedKey>>>,
}

impl Current {
    pub fn replace(&self, key: CertifiedKey) {
        *self.key.write() = Some(Arc::new(key));
    }
}

impl ResolvesServerCert for Current {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        self.key.read().clone()
    }
}

impl ResolvesClientCert for Current {
    fn resolve(&self, _: &[&[u8]], _: &[SignatureScheme]) -> Option<Arc<CertifiedKey>> {
        self.key.read().clone()
    }

    fn has_certs(&self) -> bool {
        true
    }
}

pub fn load(certificate: &[u8], key: &[u8]) -> anyhow::Result<CertifiedKey> {
    let chain = CertificateDer::pem_slice_iter(certificate)
        .collect::<Result<_, _>>()
        .context("tls.crt is not PEM")?;
    // The parser's error is left out, since it may quote the key.
    let key = PrivateKeyDer::from_pem_slice(key)
        .ok()
        .context("tls.key is not a PEM private key")?;
    CertifiedKey::from_der(chain, key, &oci_registry::crypto_provider())
        .context("tls.crt and tls.key are not a usable pair")
}

pub fn load_files(directory: &Path) -> anyhow::Result<CertifiedKey> {
    let read = |name| {
        std::fs::read(directory.join(name))
            .with_context(|| format!("cannot read {name} in {}", directory.display()))
    };
    load(&read("tls.crt")?, &read("tls.key")?)
}

/// Follows files that someone else renews.
pub async fn keep_reloading(directory: PathBuf, current: Arc<Current>) {
    loop {
        tokio::time::sleep(RELOAD_INTERVAL).await;
        match load_files(&directory) {
            Ok(key) => current.replace(key),
            Err(error) => tracing::warn!("keeping the webhook's certificate: {error:#}"),
        }
    }
}
