//! How nodes prove themselves to each other.
//!
//! Each proxy makes a key when it starts, and publishes the certificate on its ImagePeer, which
//! only its own node may write. So there is no authority that must be up, and no token that a peer
//! could pass on. The cache proves itself with the certificate of its webhook.

use std::{io, sync::Arc};

use oci_registry::crypto_provider;
use rcgen::{CertificateParams, KeyPair, PKCS_ECDSA_P256_SHA256};
use rustls::{
    ClientConfig, DigitallySignedStruct, DistinguishedName, RootCertStore, ServerConfig,
    SignatureScheme,
    client::{ResolvesClientCert, danger::HandshakeSignatureValid},
    crypto::{self, WebPkiSupportedAlgorithms},
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime, pem::PemObject},
    server::danger::{ClientCertVerified, ClientCertVerifier},
    sign::{CertifiedKey, SingleCertAndKey},
};
use tokio_rustls::{TlsAcceptor, TlsConnector};

/// Every node's certificate has this name. It is the key that tells them apart.
const PEER_NAME: &str = "kuik-peer";

/// The certificate that a client shows.
pub type ClientIdentity = Arc<dyn ResolvesClientCert>;

/// A proxy's own certificate and key.
pub struct NodeIdentity {
    /// The certificate, as it is published.
    pub pem: String,
    key: Arc<SingleCertAndKey>,
}

impl NodeIdentity {
    pub fn generate() -> anyhow::Result<Self> {
        // Each connection to a peer has a handshake, and P-256 makes that several times as quick.
        let pair = KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256)?;
        let certificate = CertificateParams::new([PEER_NAME.into()])?.self_signed(&pair)?;
        let private_key = PrivateKeyDer::Pkcs8(pair.serialize_der().into());
        let chain = vec![certificate.der().clone()];
        let key = CertifiedKey::from_der(chain, private_key, &crypto_provider())?;
        Ok(Self {
            pem: certificate.pem(),
            key: Arc::new(key.into()),
        })
    }

    pub fn as_client(&self) -> ClientIdentity {
        self.key.clone()
    }

    /// Takes any client. Who it is gets settled for each request, from the certificate it showed.
    pub fn acceptor(&self) -> anyhow::Result<TlsAcceptor> {
        let any_client = AnyClient {
            algorithms: crypto_provider().signature_verification_algorithms,
        };
        let config = ServerConfig::builder_with_provider(crypto_provider())
            .with_safe_default_protocol_versions()?
            .with_client_cert_verifier(Arc::new(any_client))
            .with_cert_resolver(self.key.clone());
        Ok(Arc::new(config).into())
    }
}

/// Connects only to the node that has the key of `certificate`.
pub fn connector(
    certificate: &str,
    identity: ClientIdentity,
) -> io::Result<(TlsConnector, ServerName<'static>)> {
    let certificate = CertificateDer::from_pem_slice(certificate.as_bytes());
    let mut roots = RootCertStore::empty();
    roots
        .add(certificate.map_err(io::Error::other)?)
        .map_err(io::Error::other)?;
    let config = ClientConfig::builder_with_provider(crypto_provider())
        .with_safe_default_protocol_versions()
        .map_err(io::Error::other)?
        .with_root_certificates(roots)
        .with_client_cert_resolver(identity);
    let name = PEER_NAME.try_into().map_err(io::Error::other)?;
    Ok((Arc::new(config).into(), name))
}

/// Whether a client has shown the certificate that a node has published.
pub fn is_published(shown: &CertificateDer, published: &str) -> bool {
    CertificateDer::from_pem_slice(published.as_bytes()).is_ok_and(|published| published == *shown)
}

/// Checks only that a client has the key of the certificate that it shows.
#[derive(Debug)]
struct AnyClient {
    algorithms: WebPkiSupportedAlgorithms,
}

impl ClientCertVerifier for AnyClient {
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn client_auth_mandatory(&self) -> bool {
        false
    }

    fn verify_client_cert(
        &self,
        _leaf: &CertificateDer<'_>,
        _intermediates: &[CertificateDer<'_>],
        _now: UnixTime,
    ) -> Result<ClientCertVerified, rustls::Error> {
        Ok(ClientCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
