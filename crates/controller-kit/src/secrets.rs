//! Reads Secrets by name each time, so that no process keeps a cluster's Secrets.

use k8s_openapi::api::core::v1::Secret;
use kube::{Api, Client};
use kuik_core::{names::is_object_name, text::shorten};

use crate::{describe, watch::Watchable};

/// Why an object was not read. Each variant holds a sentence for a status.
pub enum ReadError {
    /// There is no such object, or it is of no use.
    Unusable(String),
    /// The API server gave no answer that settles it.
    Unanswered(String),
}

impl ReadError {
    /// The sentence.
    pub fn into_message(self) -> String {
        match self {
            Self::Unusable(message) | Self::Unanswered(message) => message,
        }
    }
}

/// Reads one object by a name that a user wrote. The error is a sentence for a status.
pub async fn read<K>(client: &Client, namespace: &str, name: &str) -> Result<K, String>
where
    K: Watchable<Scope = k8s_openapi::NamespaceResourceScope>,
{
    try_read(client, namespace, name)
        .await
        .map_err(ReadError::into_message)
}

/// Like [`read`], for a caller that must tell a missing object from a missing answer.
pub async fn try_read<K>(client: &Client, namespace: &str, name: &str) -> Result<K, ReadError>
where
    K: Watchable<Scope = k8s_openapi::NamespaceResourceScope>,
{
    let what = format!(
        "{} {}/{}",
        K::kind(&()),
        shorten(namespace, 63),
        shorten(name, 253)
    );
    if !is_object_name(namespace) || !is_object_name(name) {
        return Err(ReadError::Unusable(format!("{what} is not a valid name")));
    }
    match Api::namespaced(client.clone(), namespace)
        .get_opt(name)
        .await
    {
        Ok(Some(object)) => Ok(object),
        Ok(None) => Err(ReadError::Unusable(format!("{what} does not exist"))),
        Err(error) => Err(ReadError::Unanswered(format!(
            "{what} cannot be read: {}",
            describe(&error)
        ))),
    }
}

/// The bytes under one key of a Secret.
pub fn value<'a>(secret: &'a Secret, key: &str) -> Option<&'a [u8]> {
    secret.data.as_ref()?.get(key).map(|value| &value.0[..])
}
