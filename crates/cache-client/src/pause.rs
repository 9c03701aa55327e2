//! Pauses the cache's webhook while an uninstall gives pods their own names back.
//!
//! The webhook is made to ask for a label that no pod has. Its value is the time at which the pause ends
//! unless it is renewed. So an uninstall that is killed or rolled back leaves no cache that admits nothing.

use controller_kit::write;
use jiff::Timestamp;
use k8s_openapi::api::admissionregistration::v1::MutatingWebhookConfiguration;
use kube::{Api, Client, api::Patch};
use kuik_core::transfer::CACHE_NAME;
use serde_json::json;

const LABEL: &str = "kuik.enix.io/uninstalling";

/// When the pause ends, if there is one.
pub fn end(configuration: &MutatingWebhookConfiguration) -> Option<Timestamp> {
    let selector = configuration
        .webhooks
        .as_ref()?
        .first()?
        .object_selector
        .as_ref()?;
    let seconds = selector.match_labels.as_ref()?.get(LABEL)?.parse().ok()?;
    Timestamp::from_second(seconds).ok()
}

/// Pauses the webhook until `end`, or else lets it work again.
pub async fn set(client: &Client, end: Option<Timestamp>) -> kube::Result<()> {
    let api = Api::<MutatingWebhookConfiguration>::all(client.clone());
    let Some(configuration) = api.get_opt(CACHE_NAME).await? else {
        return Ok(());
    };
    let selector = json!({"matchLabels": {LABEL: end.map(|end| end.as_second().to_string())}});
    let webhooks = configuration.webhooks.iter().flatten();
    let webhooks: Vec<_> = webhooks
        .map(|webhook| json!({"name": webhook.name, "objectSelector": selector}))
        .collect();
    write::without_owning(
        &api,
        CACHE_NAME,
        &Patch::Strategic(json!({"webhooks": webhooks})),
    )
    .await
}
