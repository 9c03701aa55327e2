//! Reads the keys that a resource trusts to sign its package or its images.

use controller_kit::secrets;
use k8s_openapi::api::core::v1::Secret;
use kuik_core::{api::sync::Verify, failure::Failure};
use oci_registry::signatures::PublicKey;

/// The reason that Flux gives too.
pub const UNVERIFIED: &str = "VerificationError";
const MAX_KEYS: usize = 32;

/// Gives `None` if no signature is needed. `field` is where the resource has `verify`.
pub async fn keys(
    client: &kube::Client,
    namespace: &str,
    field: &str,
    verify: Option<&Verify>,
) -> Result<Option<Vec<PublicKey>>, Failure> {
    let Some(verify) = verify else {
        return Ok(None);
    };
    if !matches!(verify.provider.as_str(), "" | "cosign") {
        return Err(Failure::invalid_spec(format!(
            "{field}.provider must be cosign"
        )));
    }
    // Identities beside a key are refused too, since they would look as if they were checked.
    let (Some(reference), []) = (&verify.secret_ref, &verify.match_oidc_identity[..]) else {
        return Err(Failure::invalid_spec(format!(
            "{field}: keyless verification is not offered; sign with a key, name its Secret in \
             secretRef, and leave out matchOIDCIdentity"
        )));
    };

    let secret = secrets::read(client, namespace, &reference.name).await;
    match secret.and_then(|secret| keys_in(&secret, &reference.name)) {
        Ok(keys) => Ok(Some(keys)),
        Err(why) => Err(Failure::retrying(UNVERIFIED, why)),
    }
}

fn keys_in(secret: &Secret, name: &str) -> Result<Vec<PublicKey>, String> {
    let mut keys = Vec::new();
    for (key, pem) in secret.data.iter().flatten() {
        if key.ends_with(".pub") {
            keys.push(
                PublicKey::from_pem(&pem.0)
                    .map_err(|why| format!("{key} of Secret {name}: {why}"))?,
            );
        }
    }
    if keys.is_empty() || keys.len() > MAX_KEYS {
        return Err(format!(
            "Secret {name} must have from 1 to {MAX_KEYS} keys that end in .pub"
        ));
    }
    Ok(keys)
}
