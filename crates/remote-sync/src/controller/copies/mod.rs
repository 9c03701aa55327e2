//! Stored copies of the revisions that a resource's targets have, or may go back to.
//!
//! With them, a rollback and the correction of drift need no registry, also after a restart. They are
//! Secrets in the controller's namespace, since a package may hold Secrets. A revision is one
//! [package](packages), which others may share, and its [values] if it has any.

mod packages;
mod values;

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
};

use anyhow::{Context, Error, Result, ensure};
use controller_kit::{Process, explain, has_code, if_found, watch::Key};
use k8s_openapi::{ByteString, api::core::v1::Secret};
use kube::{
    Api, ResourceExt,
    api::{DeleteParams, ListParams, ObjectMeta, PostParams},
};
use kuik_core::{
    Digest,
    api::sync::{OWNER_ANNOTATION, SyncStatus},
    names,
};
use tokio::task::spawn_blocking;

use crate::{
    inputs::values::Releases,
    package::{NamedRevision, Package, Release, Variant},
};

/// Its value is a hash of the owner's name, which may be too long for a label.
const OWNER_LABEL: &str = "sync.kuik.dev/copy-of";
/// A Secret holds at most 1 MiB.
const MAX_SECRET_BYTES: usize = 1_000_000;

/// Each revision that was asked for, or why it cannot be had.
pub type Restored = HashMap<NamedRevision, Result<Arc<Release>, String>>;

#[derive(Clone)]
pub struct Copies {
    api: Api<Secret>,
}

impl Copies {
    pub fn new(process: &Process) -> Self {
        Self {
            api: Api::namespaced(process.client.clone(), &process.namespace),
        }
    }

    /// Stores `current`. Then deletes the copies that neither it, nor `previous`, nor the status
    /// refers to. A target may have been given `previous` a moment ago.
    pub async fn store(
        &self,
        owner: &Key,
        current: &Releases,
        previous: &CopySet,
        status: &SyncStatus,
    ) -> Result<()> {
        let (Some(digest), Some(package)) = (&current.digest, &current.package) else {
            return Ok(());
        };
        let mut in_use = CopySet::of(current);
        in_use.add_set(previous);
        in_use.add_status(status);
        let is_new = self.store_package(owner, digest, package).await?;
        self.store_values(owner, current, &in_use.values).await?;
        if status.targets.iter().any(|target| target.digest.is_some()) {
            self.discard_except(owner, &in_use).await?;
            if is_new {
                self.delete(&packages::unlabelled_name(owner)).await?;
            }
        }
        Ok(())
    }

    /// `current` spares the reading of a package that is in memory.
    pub async fn restore(
        &self,
        owner: &Key,
        wanted: Vec<NamedRevision>,
        current: &Releases,
    ) -> Restored {
        let mut by_name: BTreeMap<String, Vec<NamedRevision>> = BTreeMap::new();
        for named in wanted {
            by_name.entry(named.name.clone()).or_default().push(named);
        }
        let mut restored = Restored::new();
        for revisions in by_name.into_values() {
            match self.restore_one_name(owner, &revisions, current).await {
                Ok(releases) => restored.extend(releases),
                Err(error) => {
                    let failed = |named| (named, Err(explain(&error)));
                    restored.extend(revisions.into_iter().map(failed));
                }
            }
        }
        restored
    }

    /// Revisions of one name differ only in their targets' labels.
    async fn restore_one_name(
        &self,
        owner: &Key,
        revisions: &[NamedRevision],
        current: &Releases,
    ) -> Result<Restored> {
        let NamedRevision { name, revision } = revisions.first().context("none is named")?;
        let package = match &current.package {
            Some(package) if current.digest.as_ref() == Some(&revision.digest) => package.clone(),
            _ => {
                let stored = self.load_package(owner, &revision.digest).await?;
                Arc::new(stored.context("its package is not stored")?)
            }
        };
        let mut stored_values = None;
        if revision.values.is_some() {
            let stored = self.load_values(owner, name).await?;
            stored_values = Some(stored.context("its values are not stored")?);
        }

        let revisions = revisions.to_vec();
        let rebuild_all = move || {
            let mut restored = Restored::new();
            for named in revisions {
                let variant = match (&stored_values, &named.revision.values) {
                    (Some(stored), Some(hash)) => stored.variant(hash),
                    _ => Some(Variant::default()),
                };
                restored.entry(named).or_insert_with_key(|named| {
                    rebuild(named, &package, variant).map_err(|error| explain(&error))
                });
            }
            restored
        };
        Ok(spawn_blocking(rebuild_all).await?)
    }

    pub async fn discard(&self, owner: &Key) -> kube::Result<()> {
        self.delete(&packages::unlabelled_name(owner)).await?;
        self.discard_except(owner, &CopySet::default()).await
    }

    async fn discard_except(&self, owner: &Key, in_use: &CopySet) -> kube::Result<()> {
        let mut kept = BTreeSet::new();
        for digest in &in_use.digests {
            kept.extend(packages::part_names(owner, digest));
        }
        kept.extend(
            in_use
                .names
                .iter()
                .map(|name| values::secret_name(owner, name)),
        );

        let selector = format!("{OWNER_LABEL}={}", owner_hash(owner));
        let labelled = ListParams::default().labels(&selector);
        for secret in self.api.list_metadata(&labelled).await? {
            if !kept.contains(&secret.name_any()) {
                self.delete(&secret.name_any()).await?;
            }
        }
        Ok(())
    }

    async fn delete(&self, name: &str) -> kube::Result<()> {
        if_found(self.api.delete(name, &DeleteParams::default()).await)?;
        Ok(())
    }

    /// Creates a Secret, or replaces it.
    async fn write(&self, owner: &Key, name: &str, data: Vec<(&str, Vec<u8>)>) -> kube::Result<()> {
        let data = data
            .into_iter()
            .map(|(key, bytes)| (key.into(), ByteString(bytes)));
        let secret = Secret {
            metadata: ObjectMeta {
                name: Some(name.into()),
                labels: Some([(OWNER_LABEL.into(), owner_hash(owner))].into()),
                annotations: Some([(OWNER_ANNOTATION.into(), owner.to_string())].into()),
                ..ObjectMeta::default()
            },
            data: Some(data.collect()),
            ..Secret::default()
        };
        let params = PostParams::default();
        match self.api.create(&params, &secret).await {
            Err(error) if has_code(&error, 409) => self.api.replace(name, &params, &secret).await?,
            created => created?,
        };
        Ok(())
    }
}

fn rebuild(
    named: &NamedRevision,
    package: &Arc<Package>,
    variant: Option<Variant>,
) -> Result<Arc<Release>> {
    let variant = variant.context("this target's values are not stored")?;
    let digest = named.revision.digest.clone();
    let release = Release::new(digest, package.clone(), variant).map_err(Error::msg)?;
    ensure!(
        release.named_revision() == *named,
        "what is stored gives another revision"
    );
    Ok(Arc::new(release))
}

/// What some copies are known by.
#[derive(Default, PartialEq)]
pub struct CopySet {
    digests: BTreeSet<String>,
    names: BTreeSet<String>,
    /// The hashes of targets' values.
    values: BTreeSet<String>,
}

impl CopySet {
    pub fn of(releases: &Releases) -> Self {
        let mut set = Self::default();
        set.digests
            .extend(releases.digest.as_ref().map(Digest::to_string));
        for release in releases.by_target.values() {
            let revision = &release.revision;
            set.add(
                revision.digest.as_str(),
                Some(&release.name),
                &revision.values,
            );
        }
        set
    }

    fn add_set(&mut self, other: &Self) {
        self.digests.extend(other.digests.clone());
        self.names.extend(other.names.clone());
        self.values.extend(other.values.clone());
    }

    fn add_status(&mut self, status: &SyncStatus) {
        self.digests.extend(status.digest.clone());
        for target in &status.targets {
            for entry in &target.history {
                self.add(&entry.digest, entry.revision.as_ref(), &entry.values);
            }
            if let Some(attempt) = &target.attempt {
                self.add(&attempt.digest, Some(&attempt.revision), &attempt.values);
            }
        }
    }

    fn add(&mut self, digest: &str, name: Option<&String>, values: &Option<String>) {
        self.digests.insert(digest.into());
        self.names.extend(name.cloned());
        self.values.extend(values.clone());
    }
}

fn owner_hash(owner: &Key) -> String {
    Digest::of(owner.to_string()).hex()[..32].into()
}

/// `identity` tells the Secret from the owner's others of this kind.
fn name_of(kind: &str, owner: &Key, identity: &str) -> String {
    let prefix = format!("{kind}-{}", owner.name());
    names::with_hash(&prefix, &format!("{owner}{identity}"), names::MAX_LABEL_LEN)
}
