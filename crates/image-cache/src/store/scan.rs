//! Brings what is known in memory into line with the backend.
//!
//! Other replicas write to a bucket, and accidents damage any backend. So the records are listed
//! again whenever they may have changed, and the content is checked at least once a minute.

use std::{
    collections::{HashMap, HashSet},
    io,
    sync::Arc,
    time::{Duration, Instant},
};

use futures::{StreamExt, TryStreamExt, future};
use kuik_core::{Digest, ImageRef, record::Record};
use serde::de::DeserializeOwned;
use tokio::time::{sleep, timeout};

use super::{
    GcLease, PinnedImage, REQUESTS_AT_ONCE, Store,
    bucket_lease::FILLS,
    layout::{BLOB_DIRECTORIES, GRANTS, IMAGES, ListedFile, record_name},
};

const SHORTEST_CHECK_INTERVAL: Duration = Duration::from_secs(1);
const LONGEST_CHECK_INTERVAL: Duration = Duration::from_secs(60);

/// What the last listing of the records showed.
#[derive(Default)]
pub struct Listing {
    /// The version of each record, by its file's name.
    versions: HashMap<String, String>,
    /// The fills of other replicas, by the name of their leases.
    foreign_fills: HashMap<String, Arc<PinnedImage>>,
    started_at: Option<Instant>,
}

impl Store {
    /// Verifies the contents every `interval`, sooner on request, and each second while that fails.
    pub async fn keep_verifying(&self, interval: Duration) {
        let interval = interval.min(LONGEST_CHECK_INTERVAL);
        loop {
            sleep(SHORTEST_CHECK_INTERVAL).await;
            let was_readable = self.backend_error().is_none();
            if was_readable {
                let rest = interval.saturating_sub(SHORTEST_CHECK_INTERVAL);
                // A request and the end of the interval both lead to a check.
                let _ = timeout(rest, self.rescan_requested.notified()).await;
            }
            match self.verify_contents().await {
                Err(error) if was_readable => tracing::error!(%error, "the store cannot be read"),
                Ok(()) if !was_readable => tracing::info!("the store is back"),
                _ => {}
            }
        }
    }

    /// Reads the records and the grants, and finds the content that is missing.
    ///
    /// A failure shows in [`Self::backend_error`] until a later call succeeds.
    pub async fn verify_contents(&self) -> io::Result<()> {
        let outcome = self.read_everything().await;
        let error = outcome.as_ref().err().map(ToString::to_string);
        let earlier_error = std::mem::replace(&mut *self.backend_error.write(), error);
        if earlier_error.is_some() != outcome.is_err() {
            self.announce_change();
        }
        outcome
    }

    async fn read_everything(&self) -> io::Result<()> {
        self.backend.prepare().await?;
        self.read_records().await?;
        self.read_grants().await?;
        self.find_missing_content().await
    }

    async fn read_grants(&self) -> io::Result<()> {
        let _listing = self.listing.write().await;
        let listed = self.backend.list(GRANTS).await?;
        *self.grants.write() = listed.into_iter().map(|grant| grant.name).collect();
        Ok(())
    }

    async fn find_missing_content(&self) -> io::Result<()> {
        // The images are taken first, since one that is stored later has content that the listing
        // lacks.
        let mut needed = HashSet::new();
        for image in self.images() {
            needed.extend(image.content().map(|(digest, size)| (digest.clone(), size)));
        }
        let needed_count = needed.len();
        let cross_off = |needed: &mut HashSet<_>, digest, size| {
            needed.remove(&(digest, size));
        };
        let unlisted = self.fold_content(needed, cross_off).await?;

        let is_wiped = unlisted.len() == needed_count;
        let mut missing = HashSet::new();
        for (digest, size) in unlisted {
            // A fill may have brought it back since the listing. A wiped store is not asked again.
            if is_wiped || !self.has(&digest, size).await? {
                missing.insert(digest);
            }
        }

        if *self.missing.read() != missing {
            *self.missing.write() = missing;
            self.announce_change();
        }
        Ok(())
    }

    /// Adds the digest and the size of everything that is stored to `state`.
    pub(super) async fn fold_content<S: Send + 'static>(
        &self,
        mut state: S,
        add: impl Fn(&mut S, Digest, u64) + Clone + Send + Sync + 'static,
    ) -> io::Result<S> {
        for directory in BLOB_DIRECTORIES {
            let algorithm = directory.trim_start_matches("blobs/");
            let add = add.clone();
            let add_file = move |state: &mut S, file: ListedFile| {
                if let Ok(digest) = format!("{algorithm}:{}", file.name).parse() {
                    add(state, digest, file.size);
                }
            };
            state = self.backend.fold(directory, state, add_file).await?;
        }
        Ok(state)
    }

    /// Learns what other replicas have stored or are filling, where there can be any.
    pub async fn catch_up(&self) -> io::Result<()> {
        if self.bucket().is_none() {
            return Ok(());
        }
        self.read_records().await
    }

    /// Like [`Self::catch_up`], but costs only one request if this image has not changed.
    pub async fn catch_up_on(&self, image: &ImageRef) -> io::Result<()> {
        if self.bucket().is_none() {
            return Ok(());
        }
        let in_bucket = self.read_record(&record_name(image)).await?;
        let in_memory = self.image(image);
        if in_bucket.as_ref() == in_memory.as_ref().map(|pinned| pinned.record()) {
            return Ok(());
        }
        drop(in_memory);
        self.read_records().await
    }

    /// Callers that wait together share one listing, which begins after each of them came.
    pub(super) async fn read_records(&self) -> io::Result<()> {
        let asked_at = Instant::now();
        let mut listing = self.listing.write().await;
        if listing
            .started_at
            .is_some_and(|started_at| started_at > asked_at)
        {
            return Ok(());
        }
        let started_at = Instant::now();
        // A fill writes its record before it ends its lease, so the leases are read first.
        let foreign_fills = self.foreign_fills(&listing).await?;
        let note_version = |versions: &mut HashMap<_, _>, file: ListedFile| {
            versions.insert(file.name, file.version);
        };
        let versions = self
            .backend
            .fold(IMAGES, HashMap::new(), note_version)
            .await?;

        let mut changed_names = Vec::new();
        for (name, version) in &versions {
            if listing.versions.get(name) != Some(version) {
                changed_names.push(name.clone());
            }
        }
        self.adopt_records(changed_names).await?;

        if self.forget_images_without_record(&versions) {
            self.announce_change();
        }
        *listing = Listing {
            versions,
            foreign_fills,
            started_at: Some(started_at),
        };
        Ok(())
    }

    /// Takes in each record as it comes, so that a large store is never in memory twice.
    async fn adopt_records(&self, names: Vec<String>) -> io::Result<()> {
        let mut has_changed = false;
        let outcome = futures::stream::iter(names)
            .map(|name| async move { self.read_record(&name).await })
            .buffer_unordered(REQUESTS_AT_ONCE)
            .try_for_each(|record| {
                if let Some(record) = record {
                    has_changed |= self.adopt_record(record);
                }
                future::ok(())
            })
            .await;
        // Those that were read before a failure are served too.
        if has_changed {
            self.announce_change();
        }
        outcome
    }

    /// Tells whether there were any.
    fn forget_images_without_record(&self, versions: &HashMap<String, String>) -> bool {
        let mut gone: Vec<ImageRef> = self.images.read().keys().cloned().collect();
        gone.retain(|image| !versions.contains_key(&record_name(image)));
        for image in &gone {
            self.stop_serving(image);
        }
        !gone.is_empty()
    }

    /// Serves a record that was read from the backend. Tells whether it was new.
    fn adopt_record(&self, record: Record) -> bool {
        let known = self.image(&record.image);
        if known.is_some_and(|known| *known.record() == record) {
            return false;
        }
        let pinned = self.index.pin(record);
        pinned.prove_all();
        if let Some(pinned) = self.start_serving(pinned) {
            // The replica that replaced it holds the lease in the bucket.
            self.keep_for_grace_period(GcLease {
                pinned,
                bucket_lease: None,
                garbage_key: None,
            });
        }
        true
    }

    async fn foreign_fills(&self, last: &Listing) -> io::Result<HashMap<String, Arc<PinnedImage>>> {
        let mut fills = HashMap::new();
        let Some(bucket) = self.bucket() else {
            return Ok(fills);
        };
        for name in bucket.live_leases(FILLS).await? {
            if bucket.leases.is_ours(&name) {
                continue;
            }
            if let Some(pinned) = last.foreign_fills.get(&name) {
                fills.insert(name, pinned.clone());
            } else if let Some(record) = bucket.read_lease(FILLS, &name).await? {
                fills.insert(name, self.index.pin(record));
            }
        }
        Ok(fills)
    }

    /// Gives `None` for a record that is absent, unreadable, or under another image's name.
    async fn read_record(&self, name: &str) -> io::Result<Option<Record>> {
        let record: Option<Record> = self.read_json(&format!("{IMAGES}/{name}")).await?;
        Ok(record.filter(|record| record_name(&record.image) == name))
    }

    /// Gives `None` for a file that is absent or unreadable.
    pub(super) async fn read_json<T: DeserializeOwned>(&self, key: &str) -> io::Result<Option<T>> {
        let json = self.backend.read(key).await?;
        let warn = |error: &_| tracing::warn!(key, %error, "skipping an unreadable file");
        Ok(json.and_then(|json| serde_json::from_slice(&json).inspect_err(warn).ok()))
    }
}
