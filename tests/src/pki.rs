//! A private certificate authority.

use std::sync::Arc;

use anyhow::Result;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use rustls::{
    RootCertStore, ServerConfig,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    server::WebPkiClientVerifier,
};
use tokio_rustls::TlsAcceptor;

/// An authority that nothing trusts until told to.
pub struct Authority {
    issuer: CertifiedIssuer<'static, KeyPair>,
}

/// A certificate with its key, as PEM.
pub struct Pair {
    /// The certificate.
    pub certificate: String,
    /// Its key.
    pub key: String,
}

impl Authority {
    /// A new authority. It is also valid as the server `127.0.0.1`, like one from `openssl req
    /// -x509`.
    pub fn new() -> Result<Self> {
        let mut params = CertificateParams::new(["127.0.0.1".to_owned()])?;
        params
            .distinguished_name
            .push(DnType::CommonName, "test authority");
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let issuer = CertifiedIssuer::self_signed(params, KeyPair::generate()?)?;
        Ok(Self { issuer })
    }

    /// Its certificate.
    pub fn pem(&self) -> String {
        self.issuer.pem()
    }

    /// Its own certificate and key.
    pub fn itself(&self) -> Pair {
        Pair {
            certificate: self.pem(),
            key: self.issuer.key().serialize_pem(),
        }
    }

    /// A certificate for `127.0.0.1` and the given names.
    pub fn issue(&self, names: &[&str]) -> Result<Pair> {
        let names: Vec<_> = names
            .iter()
            .chain(&["127.0.0.1"])
            .map(ToString::to_string)
            .collect();
        let key = KeyPair::generate()?;
        Ok(Pair {
            certificate: CertificateParams::new(names)?
                .signed_by(&key, &self.issuer)?
                .pem(),
            key: key.serialize_pem(),
        })
    }
}

impl Pair {
    /// Serves TLS with this pair. With `clients`, each client must show a certificate from that
    /// authority.
    pub fn acceptor(&self, clients: Option<&Authority>) -> Result<TlsAcceptor> {
        let provider = oci_registry::crypto_provider();
        let builder = ServerConfig::builder_with_provider(provider.clone())
            .with_safe_default_protocol_versions()?;
        let builder = match clients {
            Some(authority) => {
                let mut roots = RootCertStore::empty();
                roots.add(authority.issuer.der().clone())?;
                builder.with_client_cert_verifier(
                    WebPkiClientVerifier::builder_with_provider(roots.into(), provider).build()?,
                )
            }
            None => builder.with_no_client_auth(),
        };
        let chain = vec![CertificateDer::from_pem_slice(self.certificate.as_bytes())?];
        let key = PrivateKeyDer::from_pem_slice(self.key.as_bytes())?;
        let config = builder.with_single_cert(chain, key)?;
        Ok(TlsAcceptor::from(Arc::new(config)))
    }
}
