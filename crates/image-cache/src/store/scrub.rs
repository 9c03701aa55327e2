//! Checks stored content against its digests, and discards what is damaged so that it is fetched
//! again.

use std::{collections::HashMap, io, sync::Arc, time::Duration};

use controller_kit::Process;
use futures::TryStreamExt;
use kuik_core::{Digest, ImageRef};
use rustix::io::Errno;
use tokio::{
    sync::Mutex,
    time::{Instant, sleep, sleep_until},
};

use super::Store;
use crate::metrics::Counters;

/// Opening a file is work too, so each counts as at least this much.
const LEAST_BYTES_PER_FILE: u64 = 64 << 10;
const PAUSE_AFTER_ERROR: Duration = Duration::from_secs(1);

/// Checks the content that it is asked to.
pub struct Verifier {
    store: Arc<Store>,
    counters: Counters,
    /// One image is checked at a time, since the same volume serves pulls.
    checking: Mutex<()>,
}

/// Checks all content, slowly. The leader runs this.
pub struct Scrubber {
    pub verifier: Arc<Verifier>,
    /// At 0, nothing is checked.
    pub bytes_per_second: u64,
    /// The pause before the first round. It is short, so that a process which is restarted every
    /// day still gets to it.
    pub first_pause: Duration,
    /// The pause between two rounds.
    pub interval: Duration,
}

impl Scrubber {
    /// Never returns.
    pub async fn run(&self) {
        if self.bytes_per_second == 0 {
            return std::future::pending().await;
        }
        sleep(self.first_pause).await;
        loop {
            self.check_everything().await;
            sleep(self.interval).await;
        }
    }

    pub(super) async fn check_everything(&self) {
        // The order of a HashMap differs each time, so rounds that are cut short leave out
        // different blobs.
        let mut content = HashMap::new();
        for pinned in self.verifier.store.images() {
            content.extend(
                pinned
                    .content()
                    .map(|(digest, size)| (digest.clone(), size)),
            );
        }
        for (digest, size) in content {
            let checking = self
                .verifier
                .check(&digest, size, Some(self.bytes_per_second));
            if let Err(error) = checking.await {
                tracing::warn!(%digest, %error, "cannot check stored content");
                sleep(PAUSE_AFTER_ERROR).await;
            }
        }
    }
}

impl Verifier {
    pub fn new(store: Arc<Store>, counters: Counters) -> Arc<Self> {
        Arc::new(Self {
            store,
            counters,
            checking: Mutex::default(),
        })
    }

    /// Checks all of an image's content at full speed, if it is stored.
    pub async fn check_image(&self, image: &ImageRef) -> io::Result<()> {
        let _checking = self.checking.lock().await;
        let Some(stored) = self.store.unpinned_image(image) else {
            return Ok(());
        };
        for (digest, size) in stored.content().collect::<Vec<_>>() {
            self.check(digest, size, None).await?;
        }
        Ok(())
    }

    /// Like [`Self::check_image`], without waiting for it.
    pub fn check_soon(self: &Arc<Self>, process: &Process, image: ImageRef) {
        let this = self.clone();
        process.spawn("content check", async move {
            if let Err(error) = this.check_image(&image).await {
                tracing::warn!(%image, %error, "cannot check stored content");
            }
        });
    }

    /// A fault may have been on the way, and this may be the last copy. So it must show twice.
    async fn check(&self, digest: &Digest, size: u64, rate: Option<u64>) -> io::Result<()> {
        if self.is_damaged(digest, size, rate).await? && self.is_damaged(digest, size, rate).await?
        {
            self.counters.damaged_blobs.inc();
            self.store.discard(digest).await?;
        }
        Ok(())
    }

    /// Reads at most `rate` bytes a second.
    async fn is_damaged(&self, digest: &Digest, size: u64, rate: Option<u64>) -> io::Result<bool> {
        let started = Instant::now();
        let wait_for_budget = async |bytes: u64| {
            if let Some(rate) = rate {
                sleep_until(started + Duration::from_secs_f64(bytes as f64 / rate as f64)).await;
            }
        };
        let Some(content) = self.store.open(digest, size, 0..size).await? else {
            self.store.mark_as_missing(digest);
            return Ok(false);
        };
        let mut chunks = content.into_stream();
        let mut hasher = digest.hasher();
        let mut bytes_read = 0;
        let is_damaged = loop {
            let chunk = match chunks.try_next().await {
                Ok(Some(chunk)) => chunk,
                Ok(None) => break hasher.finish() != *digest,
                // This is how a bad sector shows. Any other error says nothing about the content.
                Err(error) if Errno::from_io_error(&error) == Some(Errno::IO) => break true,
                Err(error) => return Err(error),
            };
            hasher.update(&chunk);
            bytes_read += chunk.len() as u64;
            self.counters.scrubbed_bytes.inc_by(chunk.len() as u64);
            wait_for_budget(bytes_read).await;
        };
        wait_for_budget(LEAST_BYTES_PER_FILE).await;
        Ok(is_damaged)
    }
}
