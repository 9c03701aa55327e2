//! Small objects by which the replicas of one bucket tell each other what they are doing.
//!
//! A lease is written again every quarter of its duration, and deleted when its work ends. If a
//! reader has seen one unchanged for a whole duration, its replica is dead, and the reader deletes
//! it. The reader goes by its own clock, so the replicas' clocks need not agree.

use std::{
    collections::HashMap,
    io,
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::Bytes;
use futures::TryStreamExt;
use parking_lot::Mutex;
use serde::{Serialize, de::DeserializeOwned};
use tokio::{sync::oneshot, time::timeout};

use super::{bucket::Bucket, layout::ListedFile};

/// The directory of the leases that hold the record of a running fill.
pub const FILLS: &str = "claims";
/// The directory of the leases that hold digests which are about to be deleted.
pub const SWEEPS: &str = "sweeps";
/// The directory of the leases that hold the key of a running multipart upload.
pub const UPLOADS: &str = "uploads";

/// What this process knows of the leases in a bucket.
pub struct Leases {
    pub duration: Duration,
    /// What the names of this process's leases start with.
    own_prefix: String,
    /// The leases of the last listing, by directory and then by name.
    observations: Mutex<HashMap<&'static str, HashMap<String, Observation>>>,
}

/// The version that a lease had when it was last listed, and since when it has had that.
struct Observation {
    version: String,
    since: Instant,
}

/// The names in one listing of leases.
#[derive(Debug, Default, PartialEq)]
struct Sorted {
    live: Vec<String>,
    dead: Vec<String>,
}

/// A lease of ours, which is deleted when this is dropped.
pub struct BucketLease {
    object: Arc<LeaseObject>,
    /// A message stops the renewals. Dropping this stops them too, and deletes the lease.
    stop_renewing: oneshot::Sender<()>,
}

/// What the holder of a lease shares with the task that renews it.
struct LeaseObject {
    bucket: Arc<Bucket>,
    key: String,
    json: Bytes,
    /// When the last successful write began.
    written_at: Mutex<Option<Instant>>,
}

impl LeaseObject {
    /// A lease that was just written is left alone, since R2 takes one write a second to a key.
    async fn write_unless_fresh(&self) -> io::Result<()> {
        let freshness = self.bucket.leases.duration / 8;
        let written_at = *self.written_at.lock();
        if written_at.is_some_and(|time| time.elapsed() < freshness) {
            return Ok(());
        }

        let started = Instant::now();
        self.bucket.write(&self.key, self.json.clone()).await?;
        *self.written_at.lock() = Some(started);
        Ok(())
    }

    /// A failure is only logged. The lease then runs out, and whoever relies on it renews it
    /// first.
    async fn keep_renewed(self: Arc<Self>, mut stopped: oneshot::Receiver<()>) {
        loop {
            match timeout(self.bucket.leases.duration / 4, &mut stopped).await {
                Err(_time_to_renew) => {
                    if let Err(error) = self.write_unless_fresh().await {
                        tracing::debug!(%error, "cannot renew a lease in the bucket");
                    }
                }
                Ok(Err(_lease_dropped)) => {
                    if let Err(error) = self.bucket.delete(&self.key).await {
                        tracing::debug!(%error, "cannot delete a lease in the bucket");
                    }
                    return;
                }
                Ok(Ok(())) => return,
            }
        }
    }
}

impl Leases {
    pub fn new(duration: Duration) -> Self {
        Self {
            duration,
            own_prefix: format!("{:016x}-", fastrand::u64(..)),
            observations: Mutex::default(),
        }
    }

    pub fn is_ours(&self, name: &str) -> bool {
        name.starts_with(&self.own_prefix)
    }

    /// A listing may be slow. So a lease's age is counted from the end of the listing that first
    /// showed its version, to the start of this one.
    fn sort(
        &self,
        directory: &'static str,
        listed: Vec<ListedFile>,
        listing: std::ops::Range<Instant>,
    ) -> Sorted {
        let mut all_sightings = self.observations.lock();
        let observations = all_sightings.entry(directory).or_default();
        let earlier = std::mem::take(observations);
        let mut sorted = Sorted::default();
        for ListedFile { name, version, .. } in listed {
            let since = match earlier.get(&name) {
                Some(observation) if observation.version == version => observation.since,
                _ => listing.end,
            };
            if listing.start.saturating_duration_since(since) < self.duration {
                sorted.live.push(name.clone());
            } else {
                sorted.dead.push(name.clone());
            }
            observations.insert(name, Observation { version, since });
        }
        sorted
    }
}

impl BucketLease {
    /// Writes it now, in case it was taken for dead.
    pub async fn renew(&self) -> io::Result<()> {
        self.object.write_unless_fresh().await
    }

    /// Leaves it to run out, for work that may still take effect.
    pub fn let_expire(self) {
        // This fails only if the renewals have stopped already.
        let _ = self.stop_renewing.send(());
    }
}

impl Bucket {
    /// Writes a lease with `content`, and renews it in the background.
    pub async fn take_lease(
        self: &Arc<Self>,
        directory: &str,
        content: &impl Serialize,
    ) -> io::Result<BucketLease> {
        let key = format!(
            "{directory}/{}{:016x}",
            self.leases.own_prefix,
            fastrand::u64(..)
        );
        let object = Arc::new(LeaseObject {
            bucket: self.clone(),
            key,
            json: serde_json::to_vec(content)?.into(),
            written_at: Mutex::default(),
        });
        object.write_unless_fresh().await?;

        let (stop_renewing, stopped) = oneshot::channel();
        tokio::spawn(object.clone().keep_renewed(stopped));
        Ok(BucketLease {
            object,
            stop_renewing,
        })
    }

    /// The names of the live leases in a directory. Those of dead replicas are deleted.
    pub async fn live_leases(&self, directory: &'static str) -> io::Result<Vec<String>> {
        let started = Instant::now();
        let listed = self.list(directory).try_collect().await?;
        let sorted = self.leases.sort(directory, listed, started..Instant::now());
        for name in sorted.dead {
            self.delete(&format!("{directory}/{name}")).await?;
        }
        Ok(sorted.live)
    }

    /// The content of a lease, unless it has gone or cannot be parsed.
    pub async fn read_lease<T: DeserializeOwned>(
        &self,
        directory: &str,
        name: &str,
    ) -> io::Result<Option<T>> {
        let json = self.read(&format!("{directory}/{name}")).await?;
        // We write each lease whole, so one that cannot be parsed is not ours, and guards nothing.
        let warn = |error: &_| tracing::warn!(%error, "{directory}/{name} is no lease");
        Ok(json.and_then(|json| serde_json::from_slice(&json).inspect_err(warn).ok()))
    }

    /// The contents of the live leases in a directory.
    pub async fn read_leases<T: DeserializeOwned>(
        &self,
        directory: &'static str,
    ) -> io::Result<Vec<T>> {
        let mut contents = Vec::new();
        for name in self.live_leases(directory).await? {
            contents.extend(self.read_lease(directory, &name).await?);
        }
        Ok(contents)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lease_is_dead_once_it_has_not_been_renewed_for_its_duration() {
        let leases = Leases::new(Duration::from_secs(60));
        let start = Instant::now();
        let is_live_at = |second: u64, version: &str| {
            let file = ListedFile {
                name: "theirs".into(),
                size: 0,
                version: version.into(),
            };
            let now = start + Duration::from_secs(second);
            leases.sort(FILLS, vec![file], now..now).dead.is_empty()
        };
        assert!(is_live_at(0, "first"));
        assert!(is_live_at(59, "first"));
        assert!(is_live_at(100, "renewed"));
        assert!(!is_live_at(160, "renewed"));
    }
}
