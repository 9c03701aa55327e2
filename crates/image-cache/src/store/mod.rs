//! The content-addressed store, and which of its content each image needs.
//!
//! Content is safe from collection for as long as some [`Held`] names it. A fill holds an image before it looks for
//! its blobs, and collection checks and unlinks under the same lock, so neither can pull a blob from under the other.

mod disk;
pub mod read;
mod record;
#[cfg(test)]
mod tests;

use std::{
    collections::{HashMap, hash_map::Entry},
    hash::Hash,
    io,
    ops::Deref,
    path::Path,
    sync::Arc,
    time::{Duration, Instant},
};

use disk::Disk;
use kuik_core::{Digest, ImageRef, Repo};
use parking_lot::{Mutex, RwLock};
pub use record::{ManifestEntry, Record, Role};

/// Its methods that return `io::Result` block.
pub struct Store {
    pub disk: Disk,
    images: RwLock<HashMap<ImageRef, Arc<Held>>>,
    /// Replaced images and failed fills, kept for pulls that are under way and for the next attempt.
    lingering: Mutex<Lingering>,
    holds: Arc<RwLock<Holds>>,
    /// Keeps the records on disk and in `images` in the same order.
    writing: Mutex<()>,
}

/// By image and root digest, with when each began to linger.
type Lingering = HashMap<(ImageRef, Digest), (Instant, Arc<Held>)>;

/// A record whose content is kept, and visible in its repository, until this is dropped.
pub struct Held {
    record: Record,
    holds: Arc<RwLock<Holds>>,
}

/// What a repository's images say of one digest.
#[derive(Clone, Debug, PartialEq)]
pub struct Described {
    pub media_type: Option<Arc<str>>,
    pub size: u64,
}

#[derive(Default)]
struct Holds {
    content: HashMap<Digest, (u32, ())>,
    repos: HashMap<Repo, (u32, ())>,
    visible: HashMap<(Repo, Role, Digest), (u32, Described)>,
}

impl Store {
    /// Opens or creates the store. An image that has lost content is forgotten, so that it is filled again.
    pub fn open(root: &Path) -> anyhow::Result<Self> {
        let disk = Disk::open(root)?;
        let records = disk.records()?;
        let store = Self {
            disk,
            images: RwLock::default(),
            lingering: Mutex::default(),
            holds: Arc::default(),
            writing: Mutex::default(),
        };
        for record in records {
            let image = record.image.clone();
            if store.is_whole(&record) {
                store.images.write().insert(image, store.hold(record));
            } else {
                tracing::warn!(%image, "some of its content is missing from the store");
                store.linger(store.hold(record));
                store.disk.remove_record(&image)?;
            }
        }
        Ok(store)
    }

    pub fn is_whole(&self, record: &Record) -> bool {
        record.content().all(|(digest, size)| self.disk.size(digest) == Some(size))
    }

    /// The whole image, if it is stored.
    pub fn image(&self, image: &ImageRef) -> Option<Arc<Held>> {
        self.images.read().get(image).cloned()
    }

    pub fn images(&self) -> Vec<ImageRef> {
        self.images.read().keys().cloned().collect()
    }

    pub fn has_repo(&self, repo: &Repo) -> bool {
        self.holds.read().repos.contains_key(repo)
    }

    /// What `repo` knows of a digest. Another repository's content is never found.
    pub fn describe(&self, repo: &Repo, role: Role, digest: &Digest) -> Option<Described> {
        self.holds.read().visible.get(&(repo.clone(), role, digest.clone())).map(|(_, described)| described.clone())
    }

    pub fn hold(&self, record: Record) -> Arc<Held> {
        let (mut holds, repo) = (self.holds.write(), record.image.repo());
        acquire(&mut holds.repos, repo.clone(), ());
        record.content().for_each(|(digest, _)| acquire(&mut holds.content, digest.clone(), ()));
        for (role, digest, described) in record.entries() {
            acquire(&mut holds.visible, (repo.clone(), role, digest.clone()), described);
        }
        Arc::new(Held { record, holds: self.holds.clone() })
    }

    /// Makes an image whose content is all stored the one that its name serves.
    pub fn commit(&self, held: &Arc<Held>) -> io::Result<()> {
        let _writing = self.writing.lock();
        if !self.is_whole(held) {
            return Err(io::Error::other(
                "content of the image is missing, or not of the size that its manifest gives",
            ));
        }
        self.disk.write_record(held)?;
        let replaced = self.images.write().insert(held.image.clone(), held.clone());
        replaced.into_iter().for_each(|replaced| self.linger(replaced));
        Ok(())
    }

    pub fn linger(&self, held: Arc<Held>) {
        self.lingering.lock().insert((held.image.clone(), held.root.clone()), (Instant::now(), held));
    }

    /// Forgets an image and removes the content that no other needs. Tells whether it was stored.
    pub fn remove(&self, image: &ImageRef) -> io::Result<bool> {
        let writing = self.writing.lock();
        self.disk.remove_record(image)?;
        let stored = self.images.write().remove(image);
        drop(writing);
        let was_stored = stored.is_some();
        let lingering: Vec<_> = self.lingering.lock().extract_if(|(name, _), _| name == image).collect();
        let held = lingering.into_iter().map(|(_, (_, held))| held).chain(stored);
        let content: Vec<_> =
            held.flat_map(|held| held.content().map(|(digest, _)| digest.clone()).collect::<Vec<_>>()).collect();
        self.sweep(&content).map(|()| was_stored)
    }

    /// Lets go of what has lingered for `grace`, and removes all content that nothing holds.
    pub fn collect(&self, grace: Duration) -> io::Result<()> {
        self.lingering.lock().retain(|_, (since, _)| since.elapsed() < grace);
        self.sweep(&self.disk.digests()?)
    }

    fn sweep(&self, candidates: &[Digest]) -> io::Result<()> {
        for digest in candidates {
            let holds = self.holds.read();
            let doomed = if holds.content.contains_key(digest) { None } else { self.disk.unlink(digest)? };
            // Freeing a large file's blocks is slow, and happens as it is closed: after the lock is released.
            drop(holds);
            drop(doomed);
        }
        Ok(())
    }
}

impl Deref for Held {
    type Target = Record;

    fn deref(&self) -> &Record {
        &self.record
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        let (mut holds, repo) = (self.holds.write(), self.record.image.repo());
        release(&mut holds.repos, repo.clone());
        self.record.content().for_each(|(digest, _)| release(&mut holds.content, digest.clone()));
        self.record
            .entries()
            .for_each(|(role, digest, _)| release(&mut holds.visible, (repo.clone(), role, digest.clone())));
    }
}

fn acquire<K: Eq + Hash, V>(counts: &mut HashMap<K, (u32, V)>, key: K, value: V) {
    counts.entry(key).or_insert((0, value)).0 += 1;
}

fn release<K: Eq + Hash, V>(counts: &mut HashMap<K, (u32, V)>, key: K) {
    if let Entry::Occupied(mut entry) = counts.entry(key) {
        entry.get_mut().0 -= 1;
        if entry.get().0 == 0 {
            entry.remove();
        }
    }
}

/// Runs file I/O off the async threads.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> io::Result<T> + Send + 'static) -> io::Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(io::Error::other)?
}
