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
use oci_registry::{Credential, Error, Keyring};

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
    /// What a kubelet would use for a new pod. Admission gives a pod its ServiceAccount's pull
    /// secrets only if it names none itself.
    pub fn after_admission(mut self) -> Self {
        if !self.secrets.is_empty() {
            self.service_account = None;
        }
        self
    }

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
    /// Whether the API server has left a read unanswered, or a cloud a login, so that there may be more credentials.
    pub is_incomplete: bool,
}

impl Found {
    /// Adds what was found for another identity, less the credentials that are here already.
    pub fn extend(&mut self, other: Self) {
        for credential in other.credentials {
            if !self.credentials.contains(&credential) {
                self.credentials.push(credential);
            }
        }
        self.problems.extend(other.problems);
        self.is_incomplete |= other.is_incomplete;
    }

    /// What a registry's error means, given these credentials. A refusal or a 404 settles nothing
    /// while a login is unread, since registries hide private images that way.
    pub fn interpret(&self, error: Error) -> Error {
        let may_be_hidden = error.is_refusal() || matches!(error, Error::NotFound { .. });
        if !self.is_incomplete || !may_be_hidden {
            return error;
        }
        let problems = self.problems.join("; ");
        Error::Invalid(format!("{error}, but it may hide the image: {problems}"))
    }
}

/// The credentials that `identity` has for `repo`. They may be [incomplete](Found::is_incomplete).
pub async fn credentials(client: &Client, identity: &PullIdentity, repo: &Repo) -> Found {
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

    let is_unanswered = |error: &ReadError| matches!(error, ReadError::Unanswered(_));
    Found {
        credentials: keyring.lookup(repo),
        is_incomplete: errors.iter().any(is_unanswered),
        problems: errors.into_iter().map(ReadError::into_message).collect(),
    }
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

#[cfg(test)]
mod tests {
    use controller_kit::testing::{self, Reply};

    use super::*;

    #[tokio::test]
    async fn a_404_is_no_absence_while_a_pull_secret_is_unread() {
        let identity = PullIdentity {
            namespace: "shop".into(),
            service_account: None,
            secrets: vec!["login".into()],
        };
        let not_found = Error::NotFound {
            host: "r.example".into(),
            detail: String::new(),
        };
        for (status, is_absent) in [(404, true), (403, false), (500, false)] {
            let client = testing::process(move |_| Reply::Status(status)).client;
            let found = credentials(&client, &identity, &"r.example/app".parse().unwrap()).await;
            let error = found.interpret(not_found.clone());
            assert_eq!(error == not_found, is_absent, "{status}: {error}");
        }
    }
}
