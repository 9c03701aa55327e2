//! What all copies share: clients, permits for each registry, and where each blob is known to be.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use cache_client::transfer::Link;
use controller_kit::{
    KeyedSemaphore, Permit, Process, explain,
    memo::Memo,
    metrics::{Counter, Labelled},
    watch::Key,
};
use kuik_core::{Digest, Repo, expiring::ExpiringMap, transfer::EXPORTER};
use oci_registry::Client;
use parking_lot::Mutex;
use registry_access::clouds::Clouds;
use tokio::sync::Semaphore;

use super::fetched::KEPT_BYTES;
use crate::{flags::Flags, source::Source};

/// How many images are copied at once from one registry to one other.
const IMAGES_AT_ONCE: usize = 4;
const KEEP_HOLDERS: Duration = Duration::from_secs(24 * 3600);
const KEEP_LINK: Duration = Duration::from_secs(60);

/// A blob in a registry that a source writes to.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct BlobKey {
    pub source: Key,
    pub registry: String,
    pub digest: Digest,
}

pub struct Shared {
    pub process: Process,
    registry: Client,
    /// This shows no client certificate.
    tenants_registry: Client,
    clouds: Clouds,
    /// How long an image's own registry has to say what its tag stands for.
    pub resolve_timeout: Duration,
    /// A blob is locked here while it is pushed, so that an image with the same layer waits, and
    /// then mounts it.
    pub blob_locks: KeyedSemaphore<BlobKey>,
    /// The repository that each blob was last pushed to.
    holders: Mutex<ExpiringMap<BlobKey, Repo>>,
    /// By the registry that is read, and the one that is written to.
    copies: KeyedSemaphore<(String, String)>,
    /// A permit for each byte of the manifests that failing copies may still keep.
    pub room_for_manifests: Arc<Semaphore>,
    link: Memo<(), Result<Arc<Link>, String>>,
    pub counters: Counters,
}

pub struct Counters {
    copies: Labelled<Counter, 1>,
    pub uploaded_bytes: Counter,
    pub deletions: Counter,
}

impl Counters {
    pub fn count_copy(&self, origin: &str) {
        self.copies.get_or_create(&[("from", origin.into())]).inc();
    }
}

impl Shared {
    pub fn new(
        process: &Process,
        flags: &Flags,
        registry: Client,
        clouds: Clouds,
    ) -> anyhow::Result<Self> {
        let mut config = flags.registries.config()?;
        let tenants_registry = match config.tls.identity.take() {
            Some(_) => registry.with_config(config)?,
            None => registry.clone(),
        };
        let metrics = &process.metrics;
        Ok(Self {
            process: process.clone(),
            registry,
            tenants_registry,
            clouds,
            resolve_timeout: flags.probe_timeout,
            blob_locks: KeyedSemaphore::new(1),
            holders: Mutex::default(),
            copies: KeyedSemaphore::new(IMAGES_AT_ONCE),
            room_for_manifests: Semaphore::new(KEPT_BYTES).into(),
            link: Memo::new(KEEP_LINK),
            counters: Counters {
                copies: metrics.add(
                    "kuik_image_failover_copies",
                    "Images that were copied to an alternate, by where they were read",
                ),
                uploaded_bytes: metrics.add(
                    "kuik_image_failover_uploaded_bytes",
                    "The size of the blobs that were uploaded for those",
                ),
                deletions: metrics.add(
                    "kuik_image_failover_deleted_copies",
                    "Manifests that the clean-up has deleted",
                ),
            },
        })
    }

    /// The author of a namespace's source must not get to read or write with the controller's own
    /// certificate.
    pub fn registry_for(&self, source: &Source) -> &Client {
        if source.key.namespace().is_empty() {
            &self.registry
        } else {
            &self.tenants_registry
        }
    }

    /// Nor with its identity in a cloud.
    pub fn clouds_for(&self, source: &Source) -> Option<&Clouds> {
        source.key.namespace().is_empty().then_some(&self.clouds)
    }

    /// Each pair of registries has permits of its own, so one that hangs holds up no other.
    pub async fn permit_to_copy(&self, from: &Repo, to: &Repo) -> Permit {
        let pair = (from.registry().to_owned(), to.registry().to_owned());
        self.copies.acquire(pair).await
    }

    /// The repository that a blob can be mounted from.
    pub fn holder_of(&self, blob: &BlobKey) -> Option<Repo> {
        self.holders.lock().get(blob, Instant::now()).cloned()
    }

    pub fn note_holder(&self, blob: BlobKey, repo: Repo) {
        let mut holders = self.holders.lock();
        holders.insert(blob, repo, Instant::now(), KEEP_HOLDERS);
    }

    pub async fn link_to_cache(&self) -> Result<Arc<Link>, String> {
        let Process { client, config, .. } = &self.process;
        let open = |_last| async move {
            let link = Link::open(client, config, EXPORTER).await;
            link.map(Arc::new).map_err(|error| explain(&error))
        };
        let max_age = |link: &Result<_, _>| match link {
            Ok(_) => KEEP_LINK,
            Err(_) => Duration::ZERO,
        };
        self.link.get((), max_age, open).await
    }
}
