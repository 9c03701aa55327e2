//! Pull secrets, read by name each time they are needed.

use std::sync::Arc;

use k8s_openapi::api::core::v1::{Secret, ServiceAccount};
use kube::{Api, Client};
use kuik_core::{Repo, names::is_object_name, text::shorten};
use oci_registry::{Credential, Keyring};

use crate::{describe, watch::Watchable};

/// Where a pod's pull credentials are.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct PullIdentity {
    /// The namespace of the rest.
    pub namespace: Arc<str>,
    /// An account whose pull secrets follow those named here.
    pub service_account: Option<Arc<str>>,
    /// Pull secrets, in order.
    pub secrets: Vec<Arc<str>>,
}

/// The credentials that were found, and what was wrong with the rest.
#[derive(Clone, Debug, Default)]
pub struct Found {
    /// In the order that the kubelet would try them.
    pub credentials: Vec<Credential>,
    /// A sentence for each secret that is missing or unreadable. The kubelet passes over those too.
    pub problems: Vec<String>,
}

/// Reads one object by a name that a user wrote. The error is a sentence for a status.
pub async fn read<K>(client: &Client, namespace: &str, name: &str) -> Result<K, String>
where
    K: Watchable<Scope = k8s_openapi::NamespaceResourceScope>,
{
    let what = format!("{} {}/{}", K::kind(&()), shorten(namespace, 63), shorten(name, 253));
    if !is_object_name(namespace) || !is_object_name(name) {
        return Err(format!("{what} is not a valid name"));
    }
    match Api::namespaced(client.clone(), namespace).get_opt(name).await {
        Ok(Some(object)) => Ok(object),
        Ok(None) => Err(format!("{what} does not exist")),
        Err(error) => Err(format!("{what} cannot be read: {}", describe(&error))),
    }
}

/// The bytes under one key of a Secret.
pub fn value<'a>(secret: &'a Secret, key: &str) -> Option<&'a [u8]> {
    secret.data.as_ref()?.get(key).map(|value| &value.0[..])
}

/// The credentials that `identity` has for `repo`.
pub async fn credentials(client: &Client, identity: &PullIdentity, repo: &Repo) -> Found {
    let namespace = &*identity.namespace;
    let (mut keyring, mut problems) = (Keyring::default(), Vec::new());
    let mut names: Vec<String> = identity.secrets.iter().map(ToString::to_string).collect();
    if let Some(account) = &identity.service_account {
        match read::<ServiceAccount>(client, namespace, account).await {
            Ok(account) => {
                let own = account.image_pull_secrets.into_iter().flatten().map(|secret| secret.name);
                names.extend(own.filter(|name| !identity.secrets.iter().any(|named| **named == **name)));
            }
            Err(problem) => problems.push(problem),
        }
    }
    for name in names.iter().filter(|name| !name.is_empty()) {
        let added = read::<Secret>(client, namespace, name).await.and_then(|secret| {
            let config = value(&secret, ".dockerconfigjson").or_else(|| value(&secret, ".dockercfg"));
            let config = config.ok_or_else(|| format!("Secret {namespace}/{name} has no .dockerconfigjson key"))?;
            keyring.add(config).map_err(|error| format!("Secret {namespace}/{name} is malformed: {error}"))
        });
        problems.extend(added.err());
    }
    Found { credentials: keyring.lookup(repo), problems }
}
