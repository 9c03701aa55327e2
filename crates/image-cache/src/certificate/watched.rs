//! Follows the Secret with our own certificate, and the configuration that says what the API server
//! trusts.

use std::{sync::Arc, time::Duration};

use controller_kit::{
    Process,
    watch::{self, Cache, Watchable},
};
use k8s_openapi::api::{admissionregistration::v1::MutatingWebhookConfiguration, core::v1::Secret};
use kube::{Api, core::DeserializeGuard};
use kuik_core::transfer::{CACHE_NAME, LAST_WEBHOOK_NAME};
use tokio::sync::Notify;

pub const SECRET: &str = "kuik-image-cache-webhook";
/// How long the API servers get to see a new authority before its certificate is shown to them.
pub const PROPAGATION: Duration = Duration::from_secs(1);

/// The three objects. Each cache holds at most one.
pub struct Watched {
    secrets: Cache<Secret>,
    configurations: Cache<MutatingWebhookConfiguration>,
    last_configurations: Cache<MutatingWebhookConfiguration>,
    changed: Arc<Notify>,
}

impl Watched {
    pub fn start(process: &Process) -> Self {
        let changed = Arc::new(Notify::new());

        let client = &process.client;
        let own_namespace = Api::namespaced(client.clone(), &process.namespace);
        let everywhere = Api::all(client.clone());
        Self {
            secrets: watch_one(process, own_namespace, SECRET, &changed),
            configurations: watch_one(process, everywhere.clone(), CACHE_NAME, &changed),
            last_configurations: watch_one(process, everywhere, LAST_WEBHOOK_NAME, &changed),
            changed,
        }
    }

    pub async fn synced(&self) {
        tokio::join!(
            self.secrets.synced(),
            self.configurations.synced(),
            self.last_configurations.synced()
        );
    }

    /// Waits until any of them has changed since the last call.
    pub async fn changed(&self) {
        self.changed.notified().await;
    }

    pub fn configuration(&self) -> Option<Arc<MutatingWebhookConfiguration>> {
        self.configurations.values().pop()
    }

    /// That of the webhook which is called after all others.
    pub fn last_configuration(&self) -> Option<Arc<MutatingWebhookConfiguration>> {
        self.last_configurations.values().pop()
    }

    pub fn secret(&self) -> Option<Arc<Secret>> {
        self.secrets.values().pop()
    }
}

fn watch_one<K: Watchable + Sync>(
    process: &Process,
    api: Api<DeserializeGuard<K>>,
    name: &str,
    changed: &Arc<Notify>,
) -> Cache<K> {
    let cache = Cache::default();
    let changed = changed.clone();
    cache.on_change(move |_, _, _| changed.notify_one());
    cache.watch_only(process, api, watch::named(name), Some);
    cache
}
