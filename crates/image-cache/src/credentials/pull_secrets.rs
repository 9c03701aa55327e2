//! Reads pull secrets, and reads one again only when it has changed.
//!
//! A watch of the Secrets' metadata tells when that is, so no Secret's content is received unless
//! something names it as a pull secret.

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    sync::Arc,
    time::{Duration, Instant},
};

use controller_kit::{
    Process,
    memo::Memo,
    watch::{Cache, Key},
};
use k8s_openapi::api::core::v1::{Secret, ServiceAccount};
use kuik_core::{Repo, expiring::ExpiringMap};
use parking_lot::Mutex;
use registry_access::pull_secrets::{self, Found, PullIdentity};

/// Even a watched Secret is read again after this long, in case the watch has been refused since.
const WATCHED_REUSE: Duration = Duration::from_secs(600);
/// This applies until the watches have shown the Secrets and the ServiceAccount, and after a failure.
const UNWATCHED_REUSE: Duration = Duration::from_secs(2);
/// What nobody has asked for in this long is forgotten.
const MEMORY: Duration = Duration::from_secs(6 * 3600);

/// The pull secrets of the cluster, as far as they have been asked for.
pub struct PullSecrets {
    client: kube::Client,
    /// The resource version of every Secret.
    versions: Cache<String>,
    /// The names of each ServiceAccount's pull secrets.
    accounts: Cache<Vec<Arc<str>>>,
    /// The Secrets that something has named as a pull secret, whether or not they exist.
    named: Mutex<ExpiringMap<Key, ()>>,
    readings: Memo<(PullIdentity, Repo), Reading>,
}

#[derive(Clone)]
struct Reading {
    /// The [stamp](PullSecrets::stamp) just before the read. It is absent if this is left from an
    /// earlier read, because the API server has not answered the last.
    stamp: Option<u64>,
    found: Result<Found, Found>,
}

impl PullSecrets {
    pub fn new(client: kube::Client) -> Arc<Self> {
        Arc::new(Self {
            client,
            versions: Cache::default(),
            accounts: Cache::default(),
            named: Mutex::default(),
            readings: Memo::new(MEMORY),
        })
    }

    pub fn watch(&self, process: &Process) {
        self.versions
            .watch_metadata::<Secret>(process, |metadata| metadata.resource_version);
        self.accounts.watch(process, |account: ServiceAccount| {
            let secrets = account.image_pull_secrets.unwrap_or_default();
            Some(
                secrets
                    .into_iter()
                    .map(|secret| secret.name.into())
                    .collect(),
            )
        });
    }

    /// Calls `listener` when a pull secret has changed, or a ServiceAccount's list of them.
    pub fn on_change(self: &Arc<Self>, listener: impl Fn() + Clone + Send + Sync + 'static) {
        let this = self.clone();
        let tell = listener.clone();
        self.versions.on_change(move |key, old, new| {
            let is_named = this.named.lock().get(key, Instant::now()).is_some();
            if is_named && old != new {
                tell();
            }
        });
        self.accounts.on_change(move |_, old, new| {
            if old.map_or(&[][..], Vec::as_slice) != new.map_or(&[][..], Vec::as_slice) {
                listener();
            }
        });
    }

    /// A number that changes with the pull secrets of `identity`. Nothing is read for it.
    pub fn stamp(&self, identity: &PullIdentity) -> u64 {
        let identity = self.with_accounts_secrets(identity);
        let mut hasher = DefaultHasher::new();
        for name in &identity.secrets {
            let key = Key::new(&identity.namespace, name);
            self.named
                .lock()
                .insert(key.clone(), (), Instant::now(), MEMORY);
            self.versions.get(&key).hash(&mut hasher);
        }
        hasher.finish()
    }

    /// The credentials that `identity` has for `repo`. They are an error if there may be more.
    pub async fn credentials(&self, identity: &PullIdentity, repo: &Repo) -> Result<Found, Found> {
        let identity = self.with_accounts_secrets(identity);
        if identity.secrets.is_empty() && identity.service_account.is_none() {
            return Ok(Found::default());
        }

        let stamp = Some(self.stamp(&identity));
        let is_watched = self.versions.is_synced() && identity.service_account.is_none();
        let max_age = |reading: &Reading| match reading.stamp {
            Some(_) if reading.stamp != stamp => Duration::ZERO,
            Some(_) if is_watched => WATCHED_REUSE,
            Some(_) | None => UNWATCHED_REUSE,
        };
        let read = async |last: Option<Reading>| {
            let found = Box::pin(pull_secrets::credentials(&self.client, &identity, repo)).await;
            if found.is_incomplete {
                return Reading {
                    stamp: None,
                    found: last.and_then(|last| last.found.ok()).ok_or(found),
                };
            }
            Reading {
                stamp,
                found: Ok(found),
            }
        };
        let key = (identity.clone(), repo.clone());
        self.readings.get(key, max_age, read).await.found
    }

    /// Replaces the ServiceAccount with its pull secrets, if the watch has shown it.
    fn with_accounts_secrets(&self, identity: &PullIdentity) -> PullIdentity {
        let mut identity = identity.clone();
        if let Some(account) = &identity.service_account
            && let Some(names) = self.accounts.get(&Key::new(&identity.namespace, account))
        {
            identity.service_account = None;
            super::extend_without_repeats(&mut identity.secrets, names.iter().cloned());
        }
        identity
    }
}

#[cfg(test)]
mod tests {
    use controller_kit::testing::{self, Reply};
    use k8s_openapi::ByteString;
    use oci_registry::Credential;
    use serde_json::json;

    use super::*;

    /// An API server whose every Secret has this password. Without one it fails.
    #[derive(Default)]
    struct ApiServer {
        password: Option<&'static str>,
        reads: u32,
    }

    #[tokio::test]
    async fn a_secret_is_read_once_for_each_version_and_outlives_the_api_server() {
        let server = Arc::new(Mutex::new(ApiServer::default()));
        let shared = server.clone();
        let process = testing::process(move |_| {
            let mut server = shared.lock();
            server.reads += 1;
            let Some(password) = server.password else {
                return Reply::Status(500);
            };
            let config = json!({"auths": {"r.example": {"username": "u", "password": password}}});
            let config = ByteString(config.to_string().into());
            Reply::Object(json!({"metadata": {}, "data": {".dockerconfigjson": config}}))
        });
        let secrets = PullSecrets::new(process.client);
        secrets
            .accounts
            .preload([(Key::new("shop", "web"), vec!["login".into()])]);
        let identity = PullIdentity {
            namespace: "shop".into(),
            service_account: Some("web".into()),
            secrets: Vec::new(),
        };
        let repo = "r.example/app".parse().unwrap();

        for (version, password, expected, reads) in [
            ("1", Some("old"), "old", 1),
            ("1", Some("old"), "old", 1),
            ("2", Some("new"), "new", 2),
            ("3", None, "new", 3),
        ] {
            server.lock().password = password;
            secrets
                .versions
                .preload([(Key::new("shop", "login"), version.into())]);
            let found = secrets.credentials(&identity, &repo).await.unwrap();
            assert_eq!(found.credentials, [Credential::basic("u", expected)]);
            assert_eq!(server.lock().reads, reads);
        }
    }
}
