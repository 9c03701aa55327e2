//! Keeps the certificate that the webhook and the pull API show current.
//!
//! By default the controller issues its own, keeps it in a Secret, and writes its authority into
//! the webhook's configuration. A new certificate is shown only once that authority is there.

pub mod configuration;
mod current;
mod follow;
mod issued;
mod issuer;
mod watched;

use std::{path::PathBuf, sync::Arc, time::Duration};

use controller_kit::Process;
use rustls::{ServerConfig, client::ResolvesClientCert};
use tokio_rustls::TlsAcceptor;

use self::{configuration::Configurations, current::Current, issuer::Issuer, watched::Watched};

/// Where the certificate comes from.
pub enum CertificateSource {
    /// Someone else renews `tls.crt` and `tls.key` in this directory.
    Files(PathBuf),
    /// This process issues it.
    SelfIssued { lifetime: Duration },
    /// The controller issues it, and this process is a router.
    Controller,
}

/// Both always show the newest certificate.
pub struct Tls {
    pub acceptor: TlsAcceptor,
    /// This proves the cache to the nodes that it fills from.
    pub as_client: Arc<dyn ResolvesClientCert>,
}

pub fn keep_current(
    process: &Process,
    source: CertificateSource,
    configurations: &Configurations,
) -> anyhow::Result<Tls> {
    const TASK: &str = "webhook certificate";
    let current = Arc::new(Current::default());
    let watch = || Watched::start(process, configurations.clone());
    match source {
        CertificateSource::Files(directory) => {
            current.replace(current::load_files(&directory)?);
            process.spawn(TASK, current::keep_reloading(directory, current.clone()));
        }
        CertificateSource::SelfIssued { lifetime } => {
            let issuer = Issuer::new(process, watch(), lifetime, current.clone());
            process.spawn(TASK, issuer.run());
        }
        CertificateSource::Controller => {
            process.spawn(TASK, follow::follow(process, watch(), current.clone()))
        }
    }
    let config = ServerConfig::builder_with_provider(oci_registry::crypto_provider())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_cert_resolver(current.clone());
    Ok(Tls {
        acceptor: Arc::new(config).into(),
        as_client: current,
    })
}
