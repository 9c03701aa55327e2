//! What a registry last said about each login. That stands for as long as it gives no other answer.

use std::{io, sync::Arc, time::Duration};

use controller_kit::memo::Memo;
use kuik_core::{Digest, Repo};
use oci_serve::file::blocking;

use super::Login;
use crate::store::{Fingerprint, Store};

/// Each request of a pull needs its login's fingerprint, which takes milliseconds to make.
const FINGERPRINT_REUSE: Duration = Duration::from_secs(60);
/// Stands for any node's login, so that a status can tell of those without knowing an account.
const ANY_NODE: &[&str] = &["node"];

pub struct Grants {
    store: Arc<Store>,
    /// These are kept by a digest of the login, so that no password stays in memory.
    fingerprints: Memo<(Repo, Digest), Option<Fingerprint>>,
}

impl Grants {
    pub fn new(store: Arc<Store>) -> Self {
        Self {
            store,
            fingerprints: Memo::new(FINGERPRINT_REUSE),
        }
    }

    /// Whether the registry's last answer about a login was to accept it.
    pub async fn is_accepted(&self, repo: &Repo, login: &Login) -> io::Result<bool> {
        let fingerprint = self.fingerprint(repo, &login.identifying_parts()).await?;
        self.store.is_granted(&fingerprint).await
    }

    /// Whether its last answer about the own login of any node was to accept it.
    pub async fn accepts_nodes(&self, repo: &Repo) -> io::Result<bool> {
        let fingerprint = self.fingerprint(repo, ANY_NODE).await?;
        self.store.is_granted(&fingerprint).await
    }

    /// Whether the registry has ever shown a digest to a login, whatever it says of the login now.
    pub async fn was_shown(&self, repo: &Repo, login: &Login, root: &Digest) -> io::Result<bool> {
        let fingerprint = self.fingerprint(repo, &login.identifying_parts()).await?;
        self.store.is_granted(&fingerprint.with_digest(root)).await
    }

    /// Notes that the registry has shown `root` to a login.
    ///
    /// A failure is only logged. The login is good all the same, and is asked about again.
    pub async fn accept(&self, repo: &Repo, login: &Login, root: &Digest) {
        let store = async {
            let fingerprint = self.fingerprint(repo, &login.identifying_parts()).await?;
            self.store.grant(&fingerprint).await?;
            self.store.grant(&fingerprint.with_digest(root)).await?;
            if let Login::Node(_) = login {
                let any_node = self.fingerprint(repo, ANY_NODE).await?;
                self.store.grant(&any_node).await?;
            }
            io::Result::Ok(())
        };
        if let Err(error) = store.await {
            tracing::warn!(%error, "an accepted login cannot be stored");
        }
    }

    /// Notes that the registry has refused a login. In this process that holds even if it cannot be
    /// stored.
    pub async fn refuse(&self, repo: &Repo, login: &Login) {
        let mut revoked = vec![login.identifying_parts()];
        if let Login::Node(_) = login {
            revoked.push(ANY_NODE.into());
        }
        for parts in revoked {
            let store = async {
                self.store
                    .revoke(&self.fingerprint(repo, &parts).await?)
                    .await
            };
            if let Err(error) = store.await {
                tracing::warn!(%error, "a refused login cannot be removed from the store");
            }
        }
    }

    async fn fingerprint(&self, repo: &Repo, parts: &[&str]) -> io::Result<Fingerprint> {
        let key = (
            repo.clone(),
            Digest::of(serde_json::json!(parts).to_string()),
        );
        let compute = async |_last| {
            let repo = repo.clone();
            let parts: Vec<String> = parts.iter().map(ToString::to_string).collect();
            let hash = move || {
                let parts: Vec<&str> = parts.iter().map(String::as_str).collect();
                Ok(Fingerprint::new(&repo, &parts))
            };
            blocking(hash).await.ok()
        };
        let max_age = |_: &_| FINGERPRINT_REUSE;
        let fingerprint = self.fingerprints.get(key, max_age, compute).await;
        fingerprint.ok_or_else(|| io::Error::other("the process is shutting down"))
    }
}
