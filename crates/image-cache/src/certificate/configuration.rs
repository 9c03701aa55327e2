//! Reads how the API server reaches the webhook. The proxy and routers reach the controller alike.

use std::sync::Arc;

use cache_client::route::Webhook;
use controller_kit::{
    Process,
    watch::{self, Cache},
};
use http::Uri;
use k8s_openapi::api::admissionregistration::v1::{
    MutatingWebhookConfiguration, WebhookClientConfig,
};
use kube::Api;
use kuik_core::transfer::{CACHE_NAME, LAST_WEBHOOK_NAME};

/// The configurations of our two webhooks. Clones share the caches, each of which holds at most one.
#[derive(Clone, Default)]
pub struct Configurations {
    pub first: Cache<Webhook>,
    /// That of the webhook which is called after all others.
    pub last: Cache<Webhook>,
}

impl Configurations {
    pub fn watch(process: &Process) -> Self {
        let this = Self::default();
        for (cache, name) in [(&this.first, CACHE_NAME), (&this.last, LAST_WEBHOOK_NAME)] {
            let api = Api::all(process.client.clone());
            let keep = |configuration| Some(Webhook::of(configuration));
            cache.watch_only(process, api, watch::named(name), keep);
        }
        this
    }

    pub fn first(&self) -> Option<Arc<MutatingWebhookConfiguration>> {
        Some(self.first.values().pop()?.configuration.clone())
    }

    pub fn last(&self) -> Option<Arc<MutatingWebhookConfiguration>> {
        Some(self.last.values().pop()?.configuration.clone())
    }

    /// Whether the API server reaches the last webhook wherever it reaches the first.
    pub fn are_reached_alike(&self) -> bool {
        let (Some(first), Some(last)) = (self.first(), self.last()) else {
            return false;
        };
        hosts(&first).first() == hosts(&last).first() && ca_bundle(&first) == ca_bundle(&last)
    }
}

/// The names that the API server dials the webhook by.
pub fn hosts(configuration: &MutatingWebhookConfiguration) -> Vec<String> {
    let webhooks = configuration.webhooks.iter().flatten();
    webhooks
        .filter_map(|webhook| host(&webhook.client_config))
        .collect()
}

fn host(client: &WebhookClientConfig) -> Option<String> {
    if let Some(service) = &client.service {
        return Some(format!("{}.{}.svc", service.name, service.namespace));
    }
    let url: Uri = client.url.as_ref()?.parse().ok()?;
    // A certificate has an IPv6 address without its brackets.
    Some(url.host()?.trim_matches(['[', ']']).into())
}

/// The authorities by which the API server trusts the webhook, as PEM.
pub fn ca_bundle(configuration: &MutatingWebhookConfiguration) -> Option<&[u8]> {
    let webhook = configuration.webhooks.as_ref()?.first()?;
    Some(&webhook.client_config.ca_bundle.as_ref()?.0)
}
