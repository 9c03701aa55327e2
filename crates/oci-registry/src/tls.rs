//! Which servers are trusted, and which certificate we show them.

use std::{
    error::Error,
    io,
    sync::{Arc, LazyLock},
};

use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme,
    client::{
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        verify_server_cert_signed_by_trust_anchor, verify_server_name,
    },
    crypto::{self, CryptoProvider},
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime, pem::PemObject},
    server::ParsedCertificate,
    sign::{CertifiedKey, SingleCertAndKey},
};

use crate::ConfigError;

#[expect(
    deprecated,
    reason = "ring has no post-quantum key exchange, but aws-lc-rs takes more memory on each node"
)]
static PROVIDER: LazyLock<Arc<CryptoProvider>> = LazyLock::new(|| {
    let mut provider = crypto::ring::default_provider();
    provider.signature_verification_algorithms =
        crate::p521::added_to(provider.signature_verification_algorithms);
    Arc::new(provider)
});

static SYSTEM_ROOTS: LazyLock<RootCertStore> = LazyLock::new(|| {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    roots
});

/// The one crypto provider that kuik links.
pub fn crypto_provider() -> Arc<CryptoProvider> {
    PROVIDER.clone()
}

/// Makes kuik's one crypto provider the default of the process. Calling it again does nothing.
pub fn install_crypto_provider() {
    let _ = CryptoProvider::clone(&PROVIDER).install_default();
}

/// TLS settings, as PEM.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct Tls {
    /// Certificate authorities to trust beside the system's.
    pub authorities: Vec<Vec<u8>>,
    /// A client certificate chain and its key.
    pub identity: Option<(Vec<u8>, Vec<u8>)>,
}

/// Whether a server's certificate is checked.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ServerCheck {
    /// It must come from one of the given authorities, or of the system's.
    Verify,
    /// It must come from one of the given authorities.
    OnlyGiven,
    /// Any will do.
    Skip,
}

/// Whether a server that asks for our certificate gets it.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum ClientCertificate {
    Show,
    Withhold,
}

/// Whether a request has failed because the server's certificate was refused.
pub(crate) fn is_certificate_error(error: &(dyn Error + 'static)) -> bool {
    if let Some(error) = error.downcast_ref::<rustls::Error>() {
        return matches!(
            error,
            rustls::Error::InvalidCertificate(_) | rustls::Error::NoCertificatesPresented
        );
    }
    // An I/O error does not give the error that it wraps as its source.
    match error
        .downcast_ref::<io::Error>()
        .and_then(io::Error::get_ref)
    {
        Some(wrapped) => is_certificate_error(wrapped),
        None => error.source().is_some_and(is_certificate_error),
    }
}

impl Tls {
    /// These settings for a server that is no registry. They take the certificates that Go's
    /// clients take and rustls alone does not: a client's of X.509 version 1, and a server's that
    /// was given as an authority.
    pub fn to_rustls(&self, check: ServerCheck) -> Result<ClientConfig, ConfigError> {
        self.client_config(check, ClientCertificate::Show)
    }

    /// What checks a server's certificate under those settings.
    pub fn verifier(&self, check: ServerCheck) -> Result<Arc<dyn ServerCertVerifier>, ConfigError> {
        let mut verifier = Verifier {
            check,
            given: Vec::new(),
            roots: RootCertStore::empty(),
        };
        for pem in &self.authorities {
            for certificate in certificates(pem).map_err(ConfigError::Authority)? {
                verifier
                    .roots
                    .add(certificate.clone())
                    .map_err(|error| ConfigError::Authority(error.to_string()))?;
                verifier.given.push(certificate);
            }
        }
        Ok(Arc::new(verifier))
    }

    pub(crate) fn client_config(
        &self,
        check: ServerCheck,
        certificate: ClientCertificate,
    ) -> Result<ClientConfig, ConfigError> {
        let builder = ClientConfig::builder_with_provider(PROVIDER.clone())
            .with_safe_default_protocol_versions()
            .map_err(|error| ConfigError::Http(error.to_string()))?
            .dangerous()
            .with_custom_certificate_verifier(self.verifier(check)?);
        let (ClientCertificate::Show, Some((chain, key))) = (certificate, &self.identity) else {
            return Ok(builder.with_no_client_auth());
        };
        let identity = certified_key(chain, key).map_err(ConfigError::Identity)?;
        Ok(builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(identity))))
    }
}

fn certified_key(chain: &[u8], key: &[u8]) -> Result<CertifiedKey, String> {
    let key = PrivateKeyDer::from_pem_slice(without_bom(key))
        .map_err(|_| "the key is not a PEM private key")?;
    let key = PROVIDER.key_provider.load_private_key(key);
    let key = key.map_err(|error| error.to_string())?;
    let identity = CertifiedKey::new(certificates(chain)?, key);
    match identity.keys_match() {
        // webpki cannot read a certificate of version 1, which is for the server to judge.
        Ok(()) | Err(rustls::Error::InvalidCertificate(CertificateError::Other(_))) => Ok(identity),
        Err(error) => Err(error.to_string()),
    }
}

pub(crate) fn without_bom(pem: &[u8]) -> &[u8] {
    pem.strip_prefix("\u{feff}".as_bytes()).unwrap_or(pem)
}

fn certificates(pem: &[u8]) -> Result<Vec<CertificateDer<'static>>, String> {
    let found = CertificateDer::pem_slice_iter(without_bom(pem)).collect::<Result<Vec<_>, _>>();
    found
        .ok()
        .filter(|found| !found.is_empty())
        .ok_or_else(|| "it holds no readable PEM certificate".into())
}

/// Checks a server against the given authorities, then the system's, which all clients share and
/// load on first use.
#[derive(Debug)]
struct Verifier {
    check: ServerCheck,
    given: Vec<CertificateDer<'static>>,
    roots: RootCertStore,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        if self.check != ServerCheck::Skip {
            let parsed = ParsedCertificate::try_from(leaf)?;
            let algorithms = PROVIDER.signature_verification_algorithms.all;
            let signed_by = |roots| {
                verify_server_cert_signed_by_trust_anchor(
                    &parsed,
                    roots,
                    intermediates,
                    now,
                    algorithms,
                )
            };
            match signed_by(&self.roots) {
                // The server's own certificate was given as an authority: `openssl req -x509` makes
                // one that is both, and Rancher hands out one without its issuer. Go's clients take
                // it. webpki does not, and has checked its dates before it says so.
                Err(rustls::Error::InvalidCertificate(
                    CertificateError::Other(_) | CertificateError::UnknownIssuer,
                )) if self.given.contains(leaf) => {}
                Err(rustls::Error::InvalidCertificate(CertificateError::UnknownIssuer))
                    if self.check == ServerCheck::Verify =>
                {
                    signed_by(&SYSTEM_ROOTS)?
                }
                outcome => outcome?,
            }
            verify_server_name(&parsed, name)?;
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls12_signature(
            message,
            certificate,
            signature,
            &PROVIDER.signature_verification_algorithms,
        )
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls13_signature(
            message,
            certificate,
            signature,
            &PROVIDER.signature_verification_algorithms,
        )
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        PROVIDER
            .signature_verification_algorithms
            .supported_schemes()
    }
}
