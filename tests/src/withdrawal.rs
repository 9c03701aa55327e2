//! Withdraws images as an operator does, and follows what comes of that.

use anyhow::Result;
use kuik_core::Digest;
use serde_json::{Value, json};

use crate::{
    api::{Api, condition, text},
    objects::object,
};

/// The resource's kind.
pub const KIND: &str = "ImageWithdrawal";
/// The reason that every withdrawal here gives.
pub const REASON: &str = "it mines";

/// A withdrawal as it comes from Git.
pub fn manifest(name: &str, digest: &Digest) -> Value {
    let spec = json!({"image": digest, "reason": REASON});
    object("kuik.dev/v1alpha1", KIND, name, spec)
}

/// Runs `kubectl kuik withdraw`, and gives the name of the resource.
pub async fn withdraw(api: &Api, image: &str) -> Result<String> {
    let args = ["withdraw", image, "--reason", REASON, "-o=json"];
    let created: Value = serde_json::from_str(&api.kuik(&args).await?.success()?)?;
    Ok(text(&created["metadata"]["name"]).into())
}

/// Waits until a condition of a withdrawal has this reason, and gives the withdrawal.
pub async fn until_reported(api: &Api, name: &str, kind: &str, reason: &str) -> Result<Value> {
    let has_reason = |withdrawal: &Value| condition(withdrawal, kind)["reason"] == reason;
    api.until(KIND, name, has_reason).await
}
