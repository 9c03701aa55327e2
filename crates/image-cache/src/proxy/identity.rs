//! How the proxy knows the cache, and how it proves its node.
//!
//! The pull API shows the webhook's certificate. So the webhook's configuration has the authority
//! and the name to verify it by.

use std::{
    io,
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, Instant},
};

use controller_kit::{
    Process,
    watch::{self, Cache},
};
use k8s_openapi::api::admissionregistration::v1::MutatingWebhookConfiguration;
use kube::Api;
use kuik_core::transfer::CACHE_NAME;
use parking_lot::Mutex;
use rustls::{
    ClientConfig, RootCertStore,
    client::{WebPkiServerVerifier, danger::ServerCertVerifier},
    pki_types::{CertificateDer, ServerName, UnixTime, pem::PemObject},
};
use tokio_rustls::TlsConnector;

use crate::certificate::configuration;

/// The kubelet replaces the file minutes before the token in it ends.
const TOKEN_REUSE: Duration = Duration::from_secs(10);

/// Follows what the cache's certificate must be.
pub struct CacheCertificate {
    /// This outlives the configuration, which is the first thing to be deleted in an uninstall.
    latest: Arc<Mutex<Option<Verifier>>>,
}

/// What a TLS connection to the cache is made with.
#[derive(Clone)]
pub struct Verifier {
    pub connector: TlsConnector,
    pub name: ServerName<'static>,
    check: Arc<WebPkiServerVerifier>,
}

impl CacheCertificate {
    pub fn watch(process: &Process) -> Self {
        let latest = Arc::new(Mutex::new(None));
        let updated = latest.clone();
        let update = move |configuration: MutatingWebhookConfiguration| {
            if let Some(verifier) = Verifier::of(&configuration) {
                *updated.lock() = Some(verifier);
            }
            None
        };
        let api = Api::all(process.client.clone());
        Cache::<()>::default().watch_only(process, api, watch::named(CACHE_NAME), update);
        Self { latest }
    }

    pub fn verifier(&self) -> io::Result<Verifier> {
        let latest = self.latest.lock().clone();
        latest.ok_or_else(|| io::Error::other("the webhook's configuration has no caBundle"))
    }
}

impl Verifier {
    fn of(webhook: &MutatingWebhookConfiguration) -> Option<Self> {
        let bundle = configuration::ca_bundle(webhook)?;
        let host = configuration::hosts(webhook).into_iter().next()?;
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(CertificateDer::pem_slice_iter(bundle).flatten());
        let provider = oci_registry::crypto_provider();
        let check = WebPkiServerVerifier::builder_with_provider(roots.into(), provider.clone());
        let check = check.build().ok()?;
        let config = ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .ok()?
            .with_webpki_verifier(check.clone())
            .with_no_client_auth();
        Some(Self {
            connector: Arc::new(config).into(),
            name: host.try_into().ok()?,
            check,
        })
    }

    /// Whether a chain is the cache's. It shows the same one as a client as it does as a server.
    pub fn accepts(&self, chain: &[CertificateDer]) -> bool {
        let Some((leaf, rest)) = chain.split_first() else {
            return false;
        };
        let now = UnixTime::now();
        let verdict = self
            .check
            .verify_server_cert(leaf, rest, &self.name, &[], now);
        verdict.is_ok()
    }
}

/// The ServiceAccount token that is bound to this pod, and so to its node.
pub struct NodeToken {
    file: PathBuf,
    last_read: Mutex<Option<(Instant, Arc<str>)>>,
}

impl NodeToken {
    pub fn new(file: &Path) -> Self {
        let token = Self {
            file: file.into(),
            last_read: Mutex::default(),
        };
        if token.get().is_none() {
            tracing::warn!(
                "there is no token in {}, so private images are not served",
                file.display()
            );
        }
        token
    }

    pub fn get(&self) -> Option<Arc<str>> {
        let mut last_read = self.last_read.lock();
        if let Some((read_at, token)) = &*last_read
            && read_at.elapsed() <= TOKEN_REUSE
        {
            return Some(token.clone());
        }
        let text = std::fs::read_to_string(&self.file).ok()?;
        let token = text.trim();
        // The token goes into a header.
        if token.is_empty() || !token.bytes().all(|byte| byte.is_ascii_graphic()) {
            return None;
        }
        let token = Arc::<str>::from(token);
        *last_read = Some((Instant::now(), token.clone()));
        Some(token)
    }
}
