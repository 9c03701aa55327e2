//! A router shows the certificate that the controller has issued, and never issues one itself.

use std::sync::Arc;

use controller_kit::Process;
use k8s_openapi::api::admissionregistration::v1::MutatingWebhookConfiguration;

use super::{
    configuration,
    current::Current,
    issued::Issued,
    watched::{PROPAGATION, Watched},
};

const NO_CERTIFICATE: &str = "the controller has issued none that the API server trusts; \
                              if it has --webhook-cert-dir, give the routers that too";

/// The task that keeps `current` at the newest certificate that the API server trusts.
///
/// Without one, the router is not ready, which keeps admissions away from it.
pub fn follow(
    process: &Process,
    watched: Watched,
    current: Arc<Current>,
) -> impl Future<Output = ()> + use<> {
    let gate = process.health.gate("webhook certificate");
    async move {
        watched.synced().await;
        let mut serving: Option<Issued> = None;
        loop {
            let webhook = watched.configurations.first();
            let is_trusted = |issued: &Issued| {
                webhook
                    .as_ref()
                    .is_some_and(|webhook| trusts(webhook, issued))
            };
            if let Some(issued) = watched.secret().as_deref().and_then(Issued::in_secret)
                && is_trusted(&issued)
                && serving.as_ref() != Some(&issued)
                && let Ok(key) = issued.load()
            {
                if serving.is_some() {
                    tokio::time::sleep(PROPAGATION).await;
                }
                current.replace(key);
                serving = Some(issued);
            }
            if serving.as_ref().is_some_and(is_trusted) {
                gate.open();
            } else {
                gate.close(NO_CERTIFICATE.into());
            }
            watched.changed().await;
        }
    }
}

fn trusts(webhook: &MutatingWebhookConfiguration, issued: &Issued) -> bool {
    let bundle = configuration::ca_bundle(webhook).unwrap_or_default();
    String::from_utf8_lossy(bundle).contains(issued.authority())
}
