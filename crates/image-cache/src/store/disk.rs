//! A store in a directory. Every file is written under `incoming/`, synced, and renamed into place.
//!
//! A volume can hang, so whatever touches it here blocks, and is run off the async threads. A
//! volume can also turn read-only after an error. The store then opens all the same, and only
//! writes fail.

use std::{
    fs::{self, File, TryLockError},
    io::{self, ErrorKind, Write},
    os::unix::fs::{MetadataExt, OpenOptionsExt},
    path::{Path, PathBuf},
    sync::Arc,
    time::Instant,
};

use anyhow::ensure;
use bytes::Bytes;
use parking_lot::Mutex;
use tempfile::NamedTempFile;

use super::{
    incoming::Incoming,
    layout::{
        self, BLOB_DIRECTORIES, CLUSTERS, GARBAGE, GRANTS, HOLDS, IMAGES, ListedFile, MARKER,
        PARTIAL, WITHDRAWALS,
    },
    open_files::OpenFiles,
};

const INCOMING: &str = "incoming";

pub struct Disk {
    root: PathBuf,
    /// The locked marker file. Two processes in one directory would collect each other's content.
    lock: Mutex<File>,
    open_files: Mutex<OpenFiles>,
    volume_size: Mutex<Option<u64>>,
}

impl Disk {
    pub fn open(root: &Path) -> anyhow::Result<Self> {
        fs::create_dir_all(root)?;
        match ignore_missing(fs::read(root.join(MARKER)))? {
            Some(json) => layout::check_marker(&json)?,
            None => {
                let is_empty = ["blobs", IMAGES, INCOMING]
                    .iter()
                    .all(|directory| !root.join(directory).exists());
                ensure!(
                    is_empty,
                    "it holds other data, and no {MARKER}; use an empty directory"
                );
                write_marker(root)?;
            }
        }
        let disk = Self {
            root: root.into(),
            lock: lock(root)?.into(),
            open_files: Mutex::default(),
            volume_size: Mutex::default(),
        };
        unless_read_only(ignore_missing(fs::remove_dir_all(root.join(INCOMING))))?;
        disk.prepare()?;
        Ok(disk)
    }

    /// Creates what an empty store has. If the directory was wiped, its lock is taken anew.
    pub fn prepare(&self) -> io::Result<()> {
        if self.size(MARKER)?.is_none() {
            fs::create_dir_all(&self.root)?;
            write_marker(&self.root)?;
            *self.lock.lock() = lock(&self.root)?;
        }
        for directory in [
            INCOMING,
            IMAGES,
            GRANTS,
            GARBAGE,
            CLUSTERS,
            HOLDS,
            WITHDRAWALS,
            PARTIAL,
        ]
        .into_iter()
        .chain(BLOB_DIRECTORIES)
        {
            unless_read_only(fs::create_dir_all(self.root.join(directory)))?;
        }

        let volume = rustix::fs::statvfs(&self.root);
        let bytes = volume.map_or(0, |volume| volume.f_blocks.saturating_mul(volume.f_frsize));
        *self.volume_size.lock() = (bytes > 0).then_some(bytes);
        Ok(())
    }

    /// The size that [`Self::prepare`] has found, unless the file system does not tell it. This
    /// does not block.
    pub fn volume_size(&self) -> Option<u64> {
        *self.volume_size.lock()
    }

    pub fn list(&self, directory: &str, mut each: impl FnMut(ListedFile)) -> io::Result<()> {
        let Some(entries) = ignore_missing(fs::read_dir(self.root.join(directory)))? else {
            return Ok(());
        };
        for entry in entries {
            let entry = entry?;
            // A file may be deleted while the directory is read.
            if let Some(metadata) = ignore_missing(entry.metadata())?
                && metadata.is_file()
            {
                each(ListedFile {
                    name: entry.file_name().to_string_lossy().into(),
                    size: metadata.len(),
                    version: format!(
                        "{} {} {}",
                        metadata.ino(),
                        metadata.mtime(),
                        metadata.mtime_nsec()
                    ),
                });
            }
        }
        Ok(())
    }

    pub fn size(&self, key: &str) -> io::Result<Option<u64>> {
        Ok(ignore_missing(fs::metadata(self.root.join(key)))?.map(|metadata| metadata.len()))
    }

    pub fn read(&self, key: &str) -> io::Result<Option<Bytes>> {
        Ok(ignore_missing(fs::read(self.root.join(key)))?.map(Into::into))
    }

    /// A file that [`Self::open_file`] has just opened. This does not block.
    pub fn recent_file(&self, key: &str, size: u64) -> Option<Arc<File>> {
        self.open_files.lock().get(key, size, Instant::now())
    }

    pub fn open_file(&self, key: &str, size: u64) -> io::Result<Option<Arc<File>>> {
        let Some(file) = ignore_missing(File::open(self.root.join(key)))? else {
            return Ok(None);
        };
        if file.metadata()?.len() != size {
            return Ok(None);
        }
        let file = Arc::new(file);
        self.open_files
            .lock()
            .insert(key, file.clone(), size, Instant::now());
        Ok(Some(file))
    }

    pub fn write(&self, key: &str, bytes: &[u8]) -> io::Result<()> {
        let sync = |directory| File::open(self.root.join(directory))?.sync_all();
        let (directory, _) = key.rsplit_once('/').unwrap_or_default();
        let incoming = self.begin(0)?;
        (&*incoming.file).write_all(bytes)?;
        // After a power cut, a record must not be there without its blobs.
        if directory == IMAGES {
            BLOB_DIRECTORIES.into_iter().try_for_each(sync)?;
        }
        self.keep(key, incoming)?;
        // The directories of the blobs are synced once for each record, and not for each blob.
        // A pull waits for the entry in `garbage/`, whose loss would only waste room.
        if !BLOB_DIRECTORIES.contains(&directory) && directory != GARBAGE {
            sync(directory)?;
        }
        Ok(())
    }

    pub fn delete(&self, key: &str) -> io::Result<()> {
        ignore_missing(fs::remove_file(self.root.join(key)))?;
        self.open_files.lock().remove(key);
        Ok(())
    }

    /// This needs no room, so it works on a full volume. Tells whether the file was there.
    pub fn rename(&self, key: &str, new_key: &str) -> io::Result<bool> {
        let renamed = fs::rename(self.root.join(key), self.root.join(new_key));
        Ok(ignore_missing(renamed)?.is_some())
    }

    pub fn free_bytes(&self) -> io::Result<Option<u64>> {
        free_bytes(&self.root)
    }

    /// Opens or creates a file that outlives the process, to hold `size` bytes in the end.
    pub fn open_partial(&self, key: &str, size: u64) -> io::Result<Incoming> {
        if !self.root.join(PARTIAL).exists() {
            self.prepare()?;
        }
        let length = self.size(key)?.unwrap_or(0);
        check_room(&self.root, size.saturating_sub(length))?;
        let mut options = File::options();
        let options = options.read(true).write(true).create(true).mode(0o600);
        Ok(Incoming {
            file: options.open(self.root.join(key))?.into(),
            path: None,
            length,
        })
    }

    /// Stores a finished partial file under `key`. It keeps its first name too where the volume
    /// allows that, so that its fill need not download it again after a restart.
    pub fn keep_partial(&self, partial: &str, key: &str, file: &File) -> io::Result<()> {
        file.sync_data()?;
        let partial = self.root.join(partial);
        let blob = self.root.join(key);
        fs::hard_link(&partial, &blob).or_else(|_| fs::rename(&partial, &blob))?;
        self.open_files.lock().remove(key);
        Ok(())
    }

    pub fn begin(&self, size: u64) -> io::Result<Incoming> {
        let directory = self.root.join(INCOMING);
        if !directory.exists() {
            self.prepare()?;
        }
        check_room(&directory, size)?;
        // The error of `tempfile` names a random path, which would make each failure read as a new
        // one.
        let (file, path) = NamedTempFile::new_in(directory)
            .map_err(|error| error.kind())?
            .into_parts();
        Ok(Incoming {
            file: file.into(),
            path: Some(path),
            length: 0,
        })
    }

    pub fn keep(&self, key: &str, mut incoming: Incoming) -> io::Result<()> {
        incoming.file.sync_data()?;
        let path = incoming.path.take().ok_or(ErrorKind::NotFound)?;
        path.persist(self.root.join(key))
            .map_err(|failure| failure.error)?;
        self.open_files.lock().remove(key);
        Ok(())
    }
}

/// Gives `None` if the file system does not tell.
fn free_bytes(directory: &Path) -> io::Result<Option<u64>> {
    let volume = rustix::fs::statvfs(directory)?;
    Ok((volume.f_blocks > 0).then(|| volume.f_bavail.saturating_mul(volume.f_frsize)))
}

/// Fails if the volume of `directory` is known to lack room for `size` bytes.
pub fn check_room(directory: &Path, size: u64) -> io::Result<()> {
    if free_bytes(directory)?.is_some_and(|free_bytes| size > free_bytes) {
        return Err(io::Error::new(
            ErrorKind::StorageFull,
            format!("no room for a blob of {size} bytes"),
        ));
    }
    Ok(())
}

fn lock(root: &Path) -> io::Result<File> {
    let path = root.join(MARKER);
    // NFS gives an exclusive lock only on a file that is open for writing.
    let (file, locked) = match unless_read_only(File::options().write(true).open(&path))? {
        Some(file) => {
            let locked = file.try_lock();
            (file, locked)
        }
        None => {
            tracing::warn!("the store is read-only: it serves what it has, and can take no more");
            let file = File::open(&path)?;
            let locked = file.try_lock_shared();
            (file, locked)
        }
    };
    match locked {
        Ok(()) => Ok(file),
        Err(TryLockError::WouldBlock) => Err(io::Error::other("another process is using it")),
        Err(TryLockError::Error(error)) => Err(error),
    }
}

/// Whether a write has failed because the volume, or the directory, takes none.
pub fn is_read_only(error: &io::Error) -> bool {
    matches!(
        error.kind(),
        ErrorKind::ReadOnlyFilesystem | ErrorKind::PermissionDenied
    )
}

fn unless_read_only<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(error) if is_read_only(&error) => Ok(None),
        outcome => outcome.map(Some),
    }
}

fn write_marker(root: &Path) -> io::Result<()> {
    let mut marker = NamedTempFile::new_in(root)?;
    marker.write_all(layout::marker().as_bytes())?;
    marker.as_file().sync_data()?;
    marker.persist(root.join(MARKER))?;
    File::open(root)?.sync_all()
}

fn ignore_missing<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        outcome => outcome.map(Some),
    }
}
