//! Builds each role from its parts. Only `main` imports this, and only this reads the flags.

pub mod controller;
mod gauges;
mod open_store;
mod peering;
pub mod proxy;
pub mod router;

use crate::{flags::ControllerFlags, webhook::CertificateSource};

/// Where the webhook's certificate comes from.
fn certificate_source(flags: &ControllerFlags) -> CertificateSource {
    if let Some(directory) = &flags.webhook_cert_dir {
        CertificateSource::Files(directory.clone())
    } else if flags.route_only {
        CertificateSource::Controller
    } else {
        CertificateSource::SelfIssued {
            lifetime: flags.webhook_cert_lifetime,
        }
    }
}
