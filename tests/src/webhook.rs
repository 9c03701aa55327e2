//! A mutating webhook that is not kuik's.

use std::time::Duration;

use anyhow::Result;
use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};

use crate::{
    api::Api,
    front::{Fault, Front},
    objects::with,
    pki::Authority,
};

/// Registers a server for the creation of each of `resources` that has the label `<name>=yes`. The
/// caller gives the server its answers.
pub async fn register(api: &Api, name: &str, resources: &str, timeout: Duration) -> Result<Front> {
    let authority = Authority::new()?;
    let tls = authority.issue(&[])?.acceptor(None)?;
    let server = Front::start(&api.sandbox, None, Some(tls))?;
    let webhook = json!({
        "name": format!("{name}.example.com"),
        "admissionReviewVersions": ["v1"],
        "sideEffects": "None",
        "timeoutSeconds": timeout.as_secs(),
        "clientConfig": {"url": server.url(), "caBundle": BASE64_STANDARD.encode(authority.pem())},
        "objectSelector": {"matchLabels": {name: "yes"}},
        "rules": [{
            "apiGroups": [""],
            "apiVersions": ["v1"],
            "operations": ["CREATE"],
            "resources": [resources],
        }],
    });
    let configuration = json!({
        "apiVersion": "admissionregistration.k8s.io/v1",
        "kind": "MutatingWebhookConfiguration",
        "metadata": {"name": name},
        "webhooks": [webhook],
    });
    api.create(configuration).await?;
    Ok(server)
}

/// The answer to a review that admits its object as it is.
pub fn admit(review: Value) -> Option<Fault> {
    let response = json!({"uid": review["request"]["uid"], "allowed": true});
    Fault::reply(axum::Json(with(review, "/response", response)))
}
