//! Downloads that go on where an earlier attempt has stopped.
//!
//! In a directory the bytes so far are a file under `partial/`, which outlives the process. Beside a
//! bucket they are a temporary file, which does not.
//!
//! Those bytes may be private, and nothing has checked them yet. So only a download for the same
//! image, from the same repository, takes them up.

use std::{
    collections::HashMap,
    io::{self, ErrorKind},
};

use controller_kit::{KeyedSemaphore, Permit};
use kuik_core::{Digest, ImageRef, Repo};
use parking_lot::Mutex;

use super::{
    Incoming, Store,
    backend::{Backend, on_disk},
    disk::Disk,
    layout::{HEX_LEN, PARTIAL, blob_key, name_hash, short_hex},
};

/// A smaller blob is downloaded again from its start.
const LEAST_RESUMED_BYTES: u64 = 1 << 20;
/// Each temporary file that is kept takes a file descriptor.
const MAX_TEMPORARY_FILES: usize = 128;

/// The partial downloads that are not running.
pub struct Partials {
    by_name: Mutex<HashMap<String, Partial>>,
    /// Whoever writes or deletes a file holds its lock.
    locks: KeyedSemaphore<String>,
}

struct Partial {
    length: u64,
    /// This is absent in a directory.
    temporary_file: Option<Incoming>,
}

/// The file of a running download. It must be given to [`Store::keep_download`],
/// [`Store::suspend_download`] or [`Store::discard_download`].
pub struct DownloadFile {
    pub incoming: Incoming,
    /// Its name and its lock, if it is large enough to be resumed.
    partial: Option<(String, Permit)>,
}

fn partial_key(name: &str) -> String {
    format!("{PARTIAL}/{name}")
}

impl Default for Partials {
    fn default() -> Self {
        Self {
            by_name: Mutex::default(),
            locks: KeyedSemaphore::new(1),
        }
    }
}

impl Partials {
    /// Takes in what an earlier process has left. This blocks.
    pub fn left_on(disk: &Disk) -> io::Result<Self> {
        let partials = Self::default();
        disk.list(PARTIAL, |file| partials.insert(file.name, file.size, None))?;
        Ok(partials)
    }

    fn insert(&self, name: String, length: u64, temporary_file: Option<Incoming>) {
        let mut by_name = self.by_name.lock();
        if temporary_file.is_none() || by_name.len() < MAX_TEMPORARY_FILES {
            let partial = Partial {
                length,
                temporary_file,
            };
            by_name.insert(name, partial);
        }
    }
}

impl Store {
    /// The bytes of the partial downloads that are not running.
    pub fn partial_bytes(&self) -> u64 {
        let by_name = self.partials.by_name.lock();
        by_name.values().map(|partial| partial.length).sum()
    }

    /// The file for a blob of `image` that comes from `repo`, with what an earlier attempt has brought.
    pub async fn begin_download(
        &self,
        image: &ImageRef,
        repo: &Repo,
        digest: &Digest,
        size: u64,
    ) -> io::Result<DownloadFile> {
        if size < LEAST_RESUMED_BYTES {
            return Ok(DownloadFile {
                incoming: self.begin(size).await?,
                partial: None,
            });
        }
        let image = name_hash(image);
        let source = Digest::of(format!("{repo}@{digest}"));
        let name = format!("{image}-{}", short_hex(&source));
        let mut file = self.open_partial(&name, size).await;
        if matches!(&file, Err(error) if error.kind() == ErrorKind::StorageFull) {
            self.drop_partials(|other| other != image).await?;
            file = self.open_partial(&name, size).await;
        }
        file
    }

    async fn open_partial(&self, name: &str, size: u64) -> io::Result<DownloadFile> {
        let lock = self.partials.locks.acquire(name.into()).await;
        let incoming = match &self.backend {
            Backend::Disk(disk) => {
                let open = move |disk: &Disk, key: &str| disk.open_partial(key, size);
                let incoming = on_disk(disk, &partial_key(name), open).await?;
                self.partials.by_name.lock().remove(name);
                incoming
            }
            Backend::Bucket(_) => {
                let earlier = self.partials.by_name.lock().remove(name);
                match earlier.and_then(|partial| partial.temporary_file) {
                    Some(incoming) => incoming,
                    None => self.begin(size).await?,
                }
            }
        };
        Ok(DownloadFile {
            incoming,
            partial: Some((name.into(), lock)),
        })
    }

    /// Stores a finished download whose digest has been checked.
    pub async fn keep_download(&self, digest: &Digest, file: DownloadFile) -> io::Result<()> {
        match (&self.backend, &file.partial) {
            (Backend::Disk(disk), Some((name, _))) => {
                let content = file.incoming.file();
                let blob = blob_key(digest);
                let keep = move |disk: &Disk, key: &str| disk.keep_partial(key, &blob, &content);
                let kept = on_disk(disk, &partial_key(name), keep).await;
                self.suspend_download(file);
                kept?;
            }
            (Backend::Bucket(bucket), Some(_)) => {
                let uploaded = bucket.upload(&blob_key(digest), file.incoming.file()).await;
                uploaded.inspect_err(|_| self.suspend_download(file))?;
            }
            (_, None) => self.keep(digest, file.incoming).await?,
        }
        // Its fill may have been called off, and collected, while this was being stored.
        self.sweep(vec![digest.clone()]).await
    }

    /// Keeps what has come so far for the next attempt.
    pub fn suspend_download(&self, file: DownloadFile) {
        if let Some((name, _lock)) = file.partial {
            let length = file.incoming.length();
            let temporary_file = self.bucket().map(|_| file.incoming);
            self.partials.insert(name, length, temporary_file);
        }
    }

    /// Has the next attempt start from nothing.
    pub async fn discard_download(&self, file: DownloadFile) {
        if let (Backend::Disk(_), Some((name, _))) = (&self.backend, &file.partial)
            && let Err(error) = self.backend.delete(&partial_key(name)).await
        {
            tracing::warn!(%error, "cannot delete a partial download, so it is kept");
            self.suspend_download(file);
        }
    }

    /// Deletes the partial downloads that are not running, of each image for whose
    /// [`name_hash`] `is_unwanted` holds.
    pub(super) async fn drop_partials(&self, is_unwanted: impl Fn(&str) -> bool) -> io::Result<()> {
        let mut names: Vec<_> = self.partials.by_name.lock().keys().cloned().collect();
        names.retain(|name| name.get(..HEX_LEN).is_none_or(&is_unwanted));
        for name in names {
            // One whose lock is held has been taken up again.
            let Some(_lock) = self.partials.locks.try_acquire(name.clone()) else {
                continue;
            };
            if let Backend::Disk(_) = self.backend {
                self.backend.delete(&partial_key(&name)).await?;
            }
            self.partials.by_name.lock().remove(&name);
        }
        Ok(())
    }
}
