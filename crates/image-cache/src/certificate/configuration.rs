//! Reads how the API server reaches the webhook. The proxy and routers reach the controller alike.

use http::Uri;
use k8s_openapi::api::admissionregistration::v1::{
    MutatingWebhookConfiguration, WebhookClientConfig,
};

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

/// Whether the API server reaches the second webhook wherever it reaches the first.
pub fn are_reached_alike(
    first: &MutatingWebhookConfiguration,
    second: &MutatingWebhookConfiguration,
) -> bool {
    hosts(first).first() == hosts(second).first() && ca_bundle(first) == ca_bundle(second)
}
