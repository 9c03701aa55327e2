//! Pull secrets. They are read by name each time, so that no process keeps a cluster's Secrets.
//!
//! ```
//! use controller_kit::testing;
//! use registry_access::pull_secrets::{self, PullIdentity};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> anyhow::Result<()> {
//! # let process = testing::process(|_| testing::Reply::Status(404));
//! let identity = PullIdentity {
//!     namespace: "shop".into(),
//!     service_account: None,
//!     secrets: vec!["login".into()],
//! };
//! let found = pull_secrets::credentials(&process.client, &identity, &"ghcr.io/shop/web".parse()?).await;
//! assert_eq!(found.problems, ["Secret shop/login does not exist"]);
//! # Ok(())
//! # }
//! ```

use std::sync::Arc;

use controller_kit::secrets::{ReadError, try_read, value};
use k8s_openapi::api::core::v1::ServiceAccount;
use kube::Client;
use kuik_core::Repo;
use oci_registry::{Credential, Keyring};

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

impl PullIdentity {
    /// Each pull secret and the ServiceAccount on its own, with the name that a CachedImage's
    /// status lists it under.
    pub fn sources(&self) -> impl Iterator<Item = (String, Self)> {
        let namespace = &self.namespace;
        let mut sources = Vec::new();
        for name in &self.secrets {
            let source = Self {
                namespace: namespace.clone(),
                service_account: None,
                secrets: vec![name.clone()],
            };
            sources.push((format!("Secret {namespace}/{name}"), source));
        }
        if let Some(name) = &self.service_account {
            let source = Self {
                secrets: Vec::new(),
                ..self.clone()
            };
            sources.push((format!("ServiceAccount {namespace}/{name}"), source));
        }
        sources.into_iter()
    }
}

/// The credentials that were found, and what was wrong with the rest.
#[derive(Clone, Debug, Default)]
pub struct Found {
    /// In the order that the kubelet would try them.
    pub credentials: Vec<Credential>,
    /// A sentence for each secret that is missing or unreadable. The kubelet passes over those too.
    pub problems: Vec<String>,
}

/// The credentials that `identity` has for `repo`.
pub async fn credentials(client: &Client, identity: &PullIdentity, repo: &Repo) -> Found {
    match all_credentials(client, identity, repo).await {
        Ok(found) | Err(found) => found,
    }
}

/// Like [`credentials`], but what was found is an error if the API server left a read unanswered,
/// so more may exist.
pub async fn all_credentials(
    client: &Client,
    identity: &PullIdentity,
    repo: &Repo,
) -> Result<Found, Found> {
    let namespace = &*identity.namespace;
    let mut errors = Vec::new();

    let mut names: Vec<String> = identity.secrets.iter().map(ToString::to_string).collect();
    if let Some(account) = &identity.service_account {
        match try_read::<ServiceAccount>(client, namespace, account).await {
            Ok(account) => {
                for secret in account.image_pull_secrets.unwrap_or_default() {
                    if !names.contains(&secret.name) {
                        names.push(secret.name);
                    }
                }
            }
            Err(error) => errors.push(error),
        }
    }

    let mut keyring = Keyring::default();
    for name in names.iter().filter(|name| !name.is_empty()) {
        if let Err(error) = add_pull_secret(&mut keyring, client, namespace, name).await {
            errors.push(error);
        }
    }

    let is_complete = errors
        .iter()
        .all(|error| matches!(error, ReadError::Unusable(_)));
    let found = Found {
        credentials: keyring.lookup(repo),
        problems: errors.into_iter().map(ReadError::into_message).collect(),
    };
    if is_complete { Ok(found) } else { Err(found) }
}

async fn add_pull_secret(
    keyring: &mut Keyring,
    client: &Client,
    namespace: &str,
    name: &str,
) -> Result<(), ReadError> {
    let unusable = |why: &str| ReadError::Unusable(format!("Secret {namespace}/{name} {why}"));
    let secret = try_read(client, namespace, name).await?;
    let Some(config) = value(&secret, ".dockerconfigjson").or(value(&secret, ".dockercfg")) else {
        return Err(unusable("has no .dockerconfigjson key"));
    };
    keyring
        .add(config)
        .map_err(|error| unusable(&format!("is malformed: {error}")))
}
