//! Publishes the controller's routing flags on the webhook's configuration, where routers and the
//! plugin read them.
//!
//! So there is one place to set them, and an overlay that patches only the controller's Deployment
//! still decides. This also ends a [pause](cache_client::pause) that an uninstall has left behind.

use std::{sync::Arc, time::Duration};

use cache_client::{
    pause,
    route::{SETTINGS_ANNOTATION, Settings},
};
use controller_kit::{Process, describe, write};
use jiff::Timestamp;
use k8s_openapi::api::admissionregistration::v1::MutatingWebhookConfiguration;
use kube::{Api, api::Patch};
use kuik_core::transfer::CACHE_NAME;
use serde_json::json;
use tokio::sync::Notify;

use super::Router;

const RETRY: Duration = Duration::from_secs(5);

/// Keeps the annotation at this process's settings.
pub struct Publisher {
    process: Process,
    router: Arc<Router>,
    changed: Arc<Notify>,
}

impl Publisher {
    pub fn new(process: &Process, router: Arc<Router>) -> Self {
        let changed = Arc::new(Notify::new());
        let on_change = changed.clone();
        router
            .observer
            .observed
            .webhooks
            .on_change(move |_, _, _| on_change.notify_one());
        Self {
            process: process.clone(),
            router,
            changed,
        }
    }

    /// Only the store's leader runs this, so that replicas with different flags do not take turns
    /// during a rollout.
    pub async fn run(&self) {
        loop {
            let work = async {
                self.publish().await?;
                self.end_lapsed_pause().await
            };
            match work.await {
                Ok(None) => self.changed.notified().await,
                Ok(Some(pause_left)) => {
                    let _ = tokio::time::timeout(pause_left, self.changed.notified()).await;
                }
                Err(error) => {
                    tracing::warn!("cannot publish the routing settings: {}", describe(&error));
                    tokio::time::sleep(RETRY).await;
                }
            }
        }
    }

    /// Gives what is left of a pause that still holds.
    async fn end_lapsed_pause(&self) -> kube::Result<Option<Duration>> {
        let configuration = self.router.observer.observed.configuration();
        let Some(end) = configuration.as_deref().and_then(pause::end) else {
            return Ok(None);
        };
        if let Ok(left) = Duration::try_from(Timestamp::now().duration_until(end)) {
            return Ok(Some(left));
        }
        tracing::warn!("an uninstall has ended half way, so pods are admitted again");
        pause::set(&self.process.client, None).await?;
        Ok(None)
    }

    async fn publish(&self) -> kube::Result<()> {
        let Some(configuration) = self.router.observer.observed.configuration() else {
            return Ok(());
        };
        let rules = self.router.observer.rules();
        if Settings::published_on(&configuration).as_ref() == Some(&rules.settings) {
            return Ok(());
        }
        let settings = json!(rules.settings).to_string();
        let patch = json!({"metadata": {"annotations": {SETTINGS_ANNOTATION: settings}}});
        let api = Api::<MutatingWebhookConfiguration>::all(self.process.client.clone());
        api.patch(
            CACHE_NAME,
            &write::params(&self.process),
            &Patch::Merge(patch),
        )
        .await?;
        Ok(())
    }
}
