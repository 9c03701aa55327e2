//! Issues the webhook's certificate, and replaces it in time.
//!
//! This runs on every replica of the controller. Its writes are conditional, so one replica issues,
//! and the others follow.

use std::{sync::Arc, time::Duration};

use controller_kit::{Gate, Process, explain, has_code, write};
use jiff::Timestamp;
use k8s_openapi::{
    ByteString,
    api::{admissionregistration::v1::MutatingWebhookConfiguration, core::v1::Secret},
};
use kube::{
    Api, ResourceExt,
    api::{Patch, PostParams},
};
use serde_json::json;
use tokio::time::{sleep, timeout};

use super::{
    configuration,
    current::Current,
    issued::Issued,
    watched::{PROPAGATION, SECRET, Watched},
};

/// The pause after a write or a failure, unless a watch shows a change sooner.
const RETRY: Duration = Duration::from_secs(5);
/// The certificate is judged at least this often, since the clock may be set.
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

pub struct Issuer {
    process: Process,
    lifetime: Duration,
    current: Arc<Current>,
    gate: Gate,
    watched: Watched,
    /// The certificate that is being shown, as PEM.
    serving: Option<String>,
}

impl Issuer {
    pub fn new(
        process: &Process,
        watched: Watched,
        lifetime: Duration,
        current: Arc<Current>,
    ) -> Self {
        Self {
            process: process.clone(),
            lifetime,
            current,
            gate: process.health.gate("webhook certificate"),
            watched,
            serving: None,
        }
    }

    pub async fn run(mut self) {
        self.watched.synced().await;
        loop {
            let pause = match self.step().await {
                Ok(pause) => pause,
                Err(error) => {
                    self.report(&error);
                    RETRY
                }
            };
            // A change and the end of the pause both lead to the next step.
            let _ = timeout(pause.min(LONGEST_PAUSE), self.watched.changed()).await;
        }
    }

    fn report(&self, error: &anyhow::Error) {
        // Losing a race to another replica is routine.
        if error
            .downcast_ref()
            .is_some_and(|error| has_code(error, 409))
        {
            return;
        }
        // A certificate in hand goes on working, so the replica stays ready.
        if self.serving.is_some() {
            tracing::warn!("cannot renew the webhook's certificate: {}", explain(error));
        } else {
            self.gate.close(explain(error));
        }
    }

    /// Takes the next step towards a good certificate that the API server trusts. Returns how long
    /// to rest.
    async fn step(&mut self) -> anyhow::Result<Duration> {
        let Some(webhook) = self.watched.configurations.first() else {
            // Without a configuration nobody calls the webhook, and the rest of the cache works.
            self.gate.open();
            return Ok(self.lifetime);
        };
        let now = Timestamp::now();
        let hosts = configuration::hosts(&webhook);
        let secret = self.watched.secret();
        let issued = match secret.as_deref().and_then(Issued::in_secret) {
            Some(issued) if issued.is_good(&hosts, self.lifetime, now) => issued,
            outdated => {
                let next = Issued::new(&hosts, outdated.as_ref(), self.lifetime, now)?;
                self.store(&next, secret.as_deref()).await?;
                tracing::info!("issued a certificate for the webhook");
                return Ok(RETRY);
            }
        };

        let bundle = ByteString(issued.bundle.clone().into_bytes());
        let last = self.watched.configurations.last();
        for configuration in last.into_iter().chain([webhook]) {
            let mut webhooks = configuration.webhooks.iter().flatten();
            if webhooks.any(|webhook| webhook.client_config.ca_bundle.as_ref() != Some(&bundle)) {
                self.publish_bundle(&configuration, &bundle).await?;
                return Ok(RETRY);
            }
        }

        if self.serving.as_ref() != Some(&issued.certificate) {
            if self.serving.is_some() {
                sleep(PROPAGATION).await;
            }
            self.current.replace(issued.load()?);
            self.serving = Some(issued.certificate.clone());
        }
        self.gate.open();
        let until_renewal = Timestamp::now().duration_until(issued.renew_at);
        Ok(until_renewal.try_into().unwrap_or_default())
    }

    async fn store(&self, issued: &Issued, existing: Option<&Secret>) -> kube::Result<()> {
        let mut secret = existing.cloned().unwrap_or_default();
        secret.metadata.name = Some(SECRET.into());
        secret.data = Some(issued.to_data());
        let api = Api::namespaced(self.process.client.clone(), &self.process.namespace);
        match existing {
            Some(_) => api.replace(SECRET, &PostParams::default(), &secret).await?,
            None => api.create(&PostParams::default(), &secret).await?,
        };
        Ok(())
    }

    async fn publish_bundle(
        &self,
        configuration: &MutatingWebhookConfiguration,
        bundle: &ByteString,
    ) -> kube::Result<()> {
        let mut webhooks = Vec::new();
        for webhook in configuration.webhooks.iter().flatten() {
            webhooks.push(json!({"name": webhook.name, "clientConfig": {"caBundle": bundle}}));
        }
        let patch = Patch::Strategic(json!({
            "metadata": {"resourceVersion": configuration.metadata.resource_version},
            "webhooks": webhooks,
        }));
        let api = Api::<MutatingWebhookConfiguration>::all(self.process.client.clone());
        api.patch(
            &configuration.name_any(),
            &write::params(&self.process),
            &patch,
        )
        .await?;
        Ok(())
    }
}
