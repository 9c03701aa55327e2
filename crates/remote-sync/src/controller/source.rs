//! The source pass: finds out which targets a resource names right now, and what each is to have.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use controller_kit::{
    PassLimit, explain,
    queue::{Action, Queue, backoff},
    watch::Key,
};
use kuik_core::{
    Digest,
    api::sync::{ClusterRef, RemoteRootSyncSet},
    failure::{Failure, Remedy},
};
use parking_lot::Mutex;
use tokio::{task::spawn_blocking, time::timeout};

use super::{
    copies::{Copies, CopySet},
    dependencies::Resources,
    preflight::{self, MISSING_IMAGE, Preflight},
    resolution::{Resolution, Resolutions, SpecVersion, Timing},
    settings::RolloutSettings,
    work::Work,
};
use crate::{
    cluster::Connector,
    inputs::{
        Pulled, Puller, targets,
        values::{self, Releases},
    },
    package::{self, Images, Package},
};

const FIRST_RETRY: Duration = Duration::from_secs(1);

pub struct Resolver {
    pub client: kube::Client,
    pub resources: Resources,
    pub puller: Puller,
    pub preflight: Arc<Preflight>,
    pub connector: Arc<Connector>,
    pub copies: Copies,
    pub memories: Mutex<HashMap<Key, Memory>>,
    /// Its key is the host of the package's registry.
    pub pass_limit: PassLimit<Option<String>>,
    pub resolutions: Resolutions,
    pub queue: Queue<Work>,
}

/// What one source pass leaves for the next.
#[derive(Default)]
pub struct Memory {
    pulled: Pulled,
    /// The last releases that were good.
    releases: Arc<Releases>,
    /// The last releases whose copies have been stored.
    stored: CopySet,
    /// How many passes in a row have failed in a way that a retry may mend.
    failures: u32,
}

impl Resolver {
    pub async fn reconcile(&self, key: &Key) -> anyhow::Result<Action> {
        let registry = self.resources.get(key).and_then(|resource| {
            let image = package::parse_reference(&resource.spec.template.oci.repository).ok()?;
            Some(image.repo().registry().into())
        });
        self.pass_limit.run(registry, || self.refresh(key)).await
    }

    async fn refresh(&self, key: &Key) -> anyhow::Result<Action> {
        let mut memory = self.memories.lock().remove(key).unwrap_or_default();
        let resource = match self.resources.get(key) {
            Some(resource) if is_active(&resource) => resource,
            inactive => {
                self.resolutions.remove(key);
                // The pass before this one may have stored a copy as the resource went.
                if inactive.is_none() {
                    self.copies.discard(key).await?;
                }
                return Ok(Action::await_change());
            }
        };

        let resolution = self.resolve(key, &resource, &mut memory).await;
        let remedy = resolution.failure.as_ref().map(|failure| failure.remedy);
        self.resolutions.insert(key.clone(), resolution);
        self.queue.push(Work::Plan(key.clone()));

        let interval = Timing::of(&resource.spec).unwrap_or_default().interval;
        let earlier_failures = std::mem::take(&mut memory.failures);
        let action = match remedy {
            None => {
                self.store_copy(key, &resource, &mut memory).await;
                Action::requeue(interval)
            }
            Some(Remedy::Edit) => Action::requeue_after_failure(interval),
            Some(Remedy::Retry | Remedy::Wait) => {
                memory.failures = earlier_failures.saturating_add(1);
                Action::requeue_after_failure(backoff(memory.failures, FIRST_RETRY, interval))
            }
        };
        self.memories.lock().insert(key.clone(), memory);
        Ok(action)
    }

    async fn resolve(
        &self,
        key: &Key,
        resource: &RemoteRootSyncSet,
        memory: &mut Memory,
    ) -> Resolution {
        let (package, targets) = tokio::join!(
            self.pull_in_time(key, resource, &mut memory.pulled),
            targets::resolve(&self.connector, key.namespace(), &resource.spec),
        );
        let settings = RolloutSettings::of(&resource.spec).map(Arc::new);
        let releases = async {
            settings.clone()?;
            let targets = targets.clone()?.into_keys().collect();
            let (digest, package) = package?;
            let releases = self
                .releases(key, resource, targets, digest, package, &memory.releases)
                .await?;
            self.check_images(key, resource, &releases).await?;
            Ok(releases)
        };
        let failure = match releases.await {
            Ok(releases) => {
                memory.releases = Arc::new(releases);
                None
            }
            Err(failure) => Some(failure),
        };
        if memory.releases.digest.is_none() {
            match self.restore(key, resource).await {
                Ok(restored) => memory.releases = Arc::new(restored),
                Err(error) => {
                    tracing::warn!(resource = %key, "its stored package cannot be used: {}", explain(&error))
                }
            }
        }
        Resolution {
            spec_version: SpecVersion::of(resource),
            targets: targets.ok(),
            settings: settings.ok(),
            releases: memory.releases.clone(),
            failure,
        }
    }

    async fn pull_in_time(
        &self,
        key: &Key,
        resource: &RemoteRootSyncSet,
        pulled: &mut Pulled,
    ) -> Result<(Digest, Arc<Package>), Failure> {
        let limit = Timing::of(&resource.spec)?.timeout;
        let pull = self.puller.pull(key.namespace(), &resource.spec, pulled);
        match timeout(limit, pull).await {
            Ok(outcome) => outcome,
            Err(_) => {
                let message = format!("the pull took longer than {limit:?}");
                Err(Failure::retrying("PullFailed", message))
            }
        }
    }

    async fn releases(
        &self,
        key: &Key,
        resource: &RemoteRootSyncSet,
        targets: BTreeSet<ClusterRef>,
        digest: Digest,
        package: Arc<Package>,
        last: &Arc<Releases>,
    ) -> Result<Releases, Failure> {
        let variants = values::read(
            &self.client,
            &self.connector,
            key.namespace(),
            &resource.spec,
            targets,
        )
        .await?;
        let last = last.clone();
        match spawn_blocking(move || Releases::new(digest, package, variants, &last)).await {
            Ok(outcome) => outcome,
            Err(panic) => Err(Failure::stalled("InvalidPackage", panic.to_string())),
        }
    }

    /// Refuses a new package whose images do not exist or are withdrawn. Once its rollout has begun,
    /// each target's own pre-flight takes over.
    async fn check_images(
        &self,
        key: &Key,
        resource: &RemoteRootSyncSet,
        releases: &Releases,
    ) -> Result<(), Failure> {
        let Some(checks) = preflight::checks(key, &resource.spec) else {
            return Ok(());
        };
        if reported_digest(resource) == releases.digest {
            return Ok(());
        }
        let not_applied = |why| {
            format!(
                "{} is not applied: {why}",
                resource.spec.template.oci.repository
            )
        };
        let rules = self.preflight.rules().await;
        let rules = rules.map_err(|why| Failure::retrying(MISSING_IMAGE, not_applied(why)))?;
        let mut seen = HashSet::new();
        let mut images = Images::new();
        for release in releases.by_target.values() {
            if seen.insert(&release.revision) {
                let found = release.images(&rules);
                images.extend(
                    found.map_err(|why| Failure::stalled("InvalidPackage", not_applied(why)))?,
                );
            }
        }
        let checked = self.preflight.check_images(&checks.identity, &images).await;
        checked.map_err(|failure| Failure::retrying(failure.reason, not_applied(failure.message)))
    }

    /// The releases of the package that the status reports, from its stored copy. There may be none.
    async fn restore(&self, key: &Key, resource: &RemoteRootSyncSet) -> anyhow::Result<Releases> {
        let Some(digest) = reported_digest(resource) else {
            return Ok(Releases::default());
        };
        let Some(package) = self.copies.load_package(key, &digest).await? else {
            return Ok(Releases::default());
        };
        let reported = resource.status.iter().flat_map(|status| &status.targets);
        let targets = reported.map(|target| target.reference.clone()).collect();
        let restored = self
            .releases(
                key,
                resource,
                targets,
                digest,
                Arc::new(package),
                &Arc::default(),
            )
            .await;
        Ok(restored?)
    }

    /// A failure holds nothing up, and the next pass tries again.
    async fn store_copy(&self, key: &Key, resource: &RemoteRootSyncSet, memory: &mut Memory) {
        let current = CopySet::of(&memory.releases);
        if current == memory.stored {
            return;
        }
        let status = resource.status.clone().unwrap_or_default();
        let stored = self
            .copies
            .store(key, &memory.releases, &memory.stored, &status);
        match stored.await {
            Ok(()) => memory.stored = current,
            Err(error) => {
                tracing::warn!(resource = %key, "its revision cannot be stored: {}", explain(&error))
            }
        }
    }
}

fn is_active(resource: &RemoteRootSyncSet) -> bool {
    resource.metadata.deletion_timestamp.is_none() && !resource.spec.suspend
}

fn reported_digest(resource: &RemoteRootSyncSet) -> Option<Digest> {
    resource.status.as_ref()?.digest.as_ref()?.parse().ok()
}
