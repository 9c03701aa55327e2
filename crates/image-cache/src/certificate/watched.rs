//! Follows the Secret with our own certificate, and the configuration that says what the API server
//! trusts.

use std::{sync::Arc, time::Duration};

use controller_kit::{
    Process,
    watch::{self, Cache},
};
use k8s_openapi::api::core::v1::Secret;
use kube::Api;
use tokio::sync::Notify;

use super::configuration::Configurations;

pub const SECRET: &str = "kuik-image-cache-webhook";
/// How long the API servers get to see a new authority before its certificate is shown to them.
pub const PROPAGATION: Duration = Duration::from_secs(1);

/// The three objects.
pub struct Watched {
    secrets: Cache<Secret>,
    pub configurations: Configurations,
    changed: Arc<Notify>,
}

impl Watched {
    pub fn start(process: &Process, configurations: Configurations) -> Self {
        let changed = Arc::new(Notify::new());
        for cache in [&configurations.first, &configurations.last] {
            let changed = changed.clone();
            cache.on_change(move |_, _, _| changed.notify_one());
        }
        let secrets = Cache::default();
        let on_change = changed.clone();
        secrets.on_change(move |_, _, _| on_change.notify_one());
        let api = Api::namespaced(process.client.clone(), &process.namespace);
        secrets.watch_only(process, api, watch::named(SECRET), Some);
        Self {
            secrets,
            configurations,
            changed,
        }
    }

    pub async fn synced(&self) {
        let Configurations { first, last } = &self.configurations;
        tokio::join!(self.secrets.synced(), first.synced(), last.synced());
    }

    /// Waits until any of them has changed since the last call.
    pub async fn changed(&self) {
        self.changed.notified().await;
    }

    pub fn secret(&self) -> Option<Arc<Secret>> {
        self.secrets.values().pop()
    }
}
