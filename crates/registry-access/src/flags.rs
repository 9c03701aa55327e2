//! The flags that say how registries are reached.

use std::path::PathBuf;

use anyhow::Context;
use clap::Args;
use controller_kit::metrics::Metrics;

use crate::metrics::RegistryMetrics;

/// The flags of a process that talks to registries.
#[derive(Args, Clone, Debug)]
#[command(next_help_heading = "Registries")]
pub struct RegistryFlags {
    /// A registry whose certificate is not checked, and that may speak plain HTTP. Repeats
    #[arg(long, value_name = "HOST[:PORT]", value_delimiter = ',')]
    pub insecure_registries: Vec<String>,
    /// A PEM file of certificate authorities to trust beside the system's. Repeats
    #[arg(long, value_name = "FILE", value_delimiter = ',')]
    pub root_certificate_authorities: Vec<PathBuf>,
    /// A PEM client certificate to show registries that ask for one
    #[arg(long, value_name = "FILE", requires = "client_key")]
    pub client_certificate: Option<PathBuf>,
    /// The PEM key of --client-certificate
    #[arg(long, value_name = "FILE", requires = "client_certificate")]
    pub client_key: Option<PathBuf>,
}

impl RegistryFlags {
    /// The client settings that the flags describe.
    pub fn config(&self) -> anyhow::Result<oci_registry::Config> {
        let read = |path: &PathBuf| {
            std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))
        };
        let authorities = self
            .root_certificate_authorities
            .iter()
            .map(read)
            .collect::<Result<_, _>>()?;
        let identity = match (&self.client_certificate, &self.client_key) {
            (Some(certificate), Some(key)) => Some((read(certificate)?, read(key)?)),
            _ => None,
        };
        Ok(oci_registry::Config {
            insecure_registries: self.insecure_registries.clone(),
            tls: oci_registry::Tls {
                authorities,
                identity,
            },
            ..Default::default()
        })
    }

    /// A client with those settings.
    pub fn client(&self) -> anyhow::Result<oci_registry::Client> {
        Ok(oci_registry::Client::new(self.config()?)?)
    }

    /// Like [`Self::client`], and exports the health of its registries. A process has one such.
    pub fn client_with_metrics(&self, metrics: &Metrics) -> anyhow::Result<oci_registry::Client> {
        let client = self.client()?;
        RegistryMetrics::register(metrics, client.clone());
        Ok(client)
    }
}
