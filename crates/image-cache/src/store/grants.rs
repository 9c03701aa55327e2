//! The credentials that upstream has accepted for each repository, and the digests that it has shown
//! to each. They are stored, so that they outlive an outage.

use std::{collections::HashSet, io, num::NonZeroU32};

use bytes::Bytes;
use kuik_core::{Digest, Repo};
use ring::pbkdf2;

use super::{
    Store,
    layout::{GRANTS, HEX_LEN, short_hex},
};

/// Slows the guessing of a password by someone who has the store, or an export of it.
const ROUNDS: NonZeroU32 = NonZeroU32::new(10_000).unwrap();

/// Stands for one credential at one repository. How it is made is part of the store's format.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Fingerprint {
    /// The repository's [`prefix`], the hash of the credential, and after [`Self::with_digest`] a
    /// dash and that digest.
    file_name: String,
}

/// What the names of a repository's grants start with.
fn prefix(repo: &Repo) -> String {
    format!("{}-", Digest::of(repo.as_str()).hex())
}

impl Fingerprint {
    /// Hashes the parts of a credential. This blocks for a few milliseconds.
    pub fn new(repo: &Repo, secret: &[&str]) -> Self {
        let secret = serde_json::json!(secret).to_string();
        let mut hash = [0; HEX_LEN / 2];
        pbkdf2::derive(
            pbkdf2::PBKDF2_HMAC_SHA256,
            ROUNDS,
            repo.as_str().as_bytes(),
            secret.as_bytes(),
            &mut hash,
        );
        Self {
            file_name: prefix(repo) + &hex::encode(hash),
        }
    }

    /// Stands for this credential having been shown one digest.
    pub fn with_digest(&self, digest: &Digest) -> Self {
        Self {
            file_name: format!("{}-{}", self.file_name, short_hex(digest)),
        }
    }

    /// Reads what [`Store::grants_of`] gave.
    pub fn parse(repo: &Repo, text: &str) -> Option<Self> {
        let is_hash = |part: &str| {
            let is_hex = |byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f');
            part.len() == HEX_LEN && part.bytes().all(is_hex)
        };
        text.splitn(2, '-').all(is_hash).then(|| Self {
            file_name: prefix(repo) + text,
        })
    }

    fn key(&self) -> String {
        format!("{GRANTS}/{}", self.file_name)
    }
}

impl Store {
    /// Whether upstream has accepted a credential, as told to this replica or to another.
    pub async fn is_granted(&self, fingerprint: &Fingerprint) -> io::Result<bool> {
        if self.failed_revocations.read().contains(fingerprint) {
            return Ok(false);
        }
        let is_known = self.grants.read().contains(&fingerprint.file_name);
        Ok(is_known || self.backend.size(&fingerprint.key()).await?.is_some())
    }

    pub async fn grant(&self, fingerprint: &Fingerprint) -> io::Result<()> {
        self.failed_revocations.write().remove(fingerprint);
        if self.grants.read().contains(&fingerprint.file_name) {
            return Ok(());
        }
        let _writing = self.listing.read().await;
        if self.backend.size(&fingerprint.key()).await?.is_none() {
            self.backend.write(&fingerprint.key(), Bytes::new()).await?;
        }
        self.grants.write().insert(fingerprint.file_name.clone());
        Ok(())
    }

    /// In this process the grant ends at once, even if the backend then fails or hangs.
    pub async fn revoke(&self, fingerprint: &Fingerprint) -> io::Result<()> {
        self.failed_revocations.write().insert(fingerprint.clone());
        self.grants.write().remove(&fingerprint.file_name);
        let _writing = self.listing.read().await;
        if self.backend.size(&fingerprint.key()).await?.is_some() {
            self.backend.delete(&fingerprint.key()).await?;
        }
        // A listing may have brought it back while this waited for the lock.
        self.grants.write().remove(&fingerprint.file_name);
        self.failed_revocations.write().remove(fingerprint);
        Ok(())
    }

    /// The hashes of the credentials that are granted for a repository, for an export.
    pub async fn grants_of(&self, repo: &Repo) -> io::Result<Vec<String>> {
        let prefix = prefix(repo);
        let listed = self.backend.list(GRANTS).await?;
        Ok(listed
            .iter()
            .filter_map(|grant| grant.name.strip_prefix(&prefix))
            .map(Into::into)
            .collect())
    }

    /// Removes the grants of those of `repos` that have no image, and their grants for a digest that
    /// no image has. A fill pins its image before it grants.
    pub(super) async fn collect_grants(&self, repos: &HashSet<Repo>) -> io::Result<()> {
        let prefixes: HashSet<_> = repos.iter().map(prefix).collect();
        let listed = self.backend.list(GRANTS).await?;
        self.catch_up().await?;
        let images = self.index.images();
        let mut prefixes_in_use = HashSet::new();
        let mut digests_in_use = HashSet::new();
        for image in &images {
            prefixes_in_use.extend([prefix(image.image.repo()), prefix(image.origin())]);
            digests_in_use.insert(short_hex(&image.root));
        }
        for grant in listed {
            let prefix = grant.name.get(..=HEX_LEN);
            let Some(prefix) = prefix.filter(|prefix| prefixes.contains(*prefix)) else {
                continue;
            };
            let digest = grant.name.split('-').nth(2);
            let has_lost_digest = digest.is_some_and(|digest| !digests_in_use.contains(digest));
            if !prefixes_in_use.contains(prefix) || has_lost_digest {
                self.revoke(&Fingerprint {
                    file_name: grant.name,
                })
                .await?;
            }
        }
        Ok(())
    }
}
