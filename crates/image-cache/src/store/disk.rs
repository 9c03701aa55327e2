//! The store's files.
//!
//! ```text
//! kuik-store.json          {"format":1}
//! blobs/<algorithm>/<hex>  manifests, configurations and layers, each whole and verified
//! images/<hex>.json        a record for each whole image, named by the SHA-256 of its reference
//! incoming/                files being written, emptied at start
//! ```
//!
//! Every file is written under `incoming/`, synced, and renamed into place.

use std::{
    fs::{self, File},
    io::{self, ErrorKind, Write},
    path::{Path, PathBuf},
};

use anyhow::{Context, bail, ensure};
use kuik_core::{Digest, ImageRef};
use serde::Deserialize;
use tempfile::NamedTempFile;

use super::Record;

const FORMAT: u32 = 1;
const MARKER: &str = "kuik-store.json";
const ALGORITHMS: [&str; 2] = ["sha256", "sha512"];

pub struct Disk {
    root: PathBuf,
    /// Two processes would collect each other's content.
    _lock: File,
}

/// A file being written. It is removed if dropped before [`Incoming::finish`].
pub struct Incoming {
    file: NamedTempFile,
    target: PathBuf,
}

impl Disk {
    pub fn open(root: &Path) -> anyhow::Result<Self> {
        let open = || {
            fs::create_dir_all(root)?;
            check_format(root)?;
            // Opened for writing, which NFS needs for an exclusive lock.
            let lock = File::options().write(true).open(root.join(MARKER))?;
            lock.try_lock().context("another process is using it")?;
            ignore_missing(fs::remove_dir_all(root.join("incoming")))?;
            for directory in ["incoming", "images", "blobs/sha256", "blobs/sha512"] {
                fs::create_dir_all(root.join(directory))?;
            }
            anyhow::Ok(Self { root: root.into(), _lock: lock })
        };
        open().with_context(|| format!("cannot open the store at {}", root.display()))
    }

    fn blob_path(&self, digest: &Digest) -> PathBuf {
        self.root.join(format!("blobs/{}/{}", digest.algorithm(), digest.hex()))
    }

    fn record_path(&self, image: &ImageRef) -> PathBuf {
        self.root.join(format!("images/{}.json", Digest::of(image.to_string()).hex()))
    }

    pub fn size(&self, digest: &Digest) -> Option<u64> {
        fs::metadata(self.blob_path(digest)).ok().map(|metadata| metadata.len())
    }

    /// Opens stored content, unless it is missing or has another size.
    pub fn open_blob(&self, digest: &Digest, size: u64) -> io::Result<Option<File>> {
        let Some(file) = ignore_missing(File::open(self.blob_path(digest)))? else { return Ok(None) };
        Ok((file.metadata()?.len() == size).then_some(file))
    }

    /// Starts a blob. One that cannot fit is refused before it takes the room that others need.
    pub fn begin(&self, digest: &Digest, size: u64) -> io::Result<Incoming> {
        let volume = rustix::fs::statvfs(&self.root)?;
        let free = volume.f_bavail.saturating_mul(volume.f_frsize);
        if size > free && volume.f_blocks > 0 {
            return Err(io::Error::new(ErrorKind::StorageFull, format!("no room for a blob of {size} bytes")));
        }
        self.incoming(self.blob_path(digest))
    }

    fn incoming(&self, target: PathBuf) -> io::Result<Incoming> {
        // The error of `tempfile` names a random path, which would make each failure read as a new one.
        let file = NamedTempFile::new_in(self.root.join("incoming")).map_err(|error| io::Error::from(error.kind()))?;
        Ok(Incoming { file, target })
    }

    /// Stores small content whose digest has been checked.
    pub fn put(&self, digest: &Digest, bytes: &[u8]) -> io::Result<()> {
        if self.size(digest) == Some(bytes.len() as u64) {
            return Ok(());
        }
        let mut incoming = self.incoming(self.blob_path(digest))?;
        incoming.write(bytes)?;
        incoming.finish()
    }

    /// Removes content from its directory. Its space is freed when the returned file is closed.
    pub fn unlink(&self, digest: &Digest) -> io::Result<Option<File>> {
        let path = self.blob_path(digest);
        let file = File::open(&path).ok();
        ignore_missing(fs::remove_file(path)).map(|_| file)
    }

    pub fn digests(&self) -> io::Result<Vec<Digest>> {
        let mut digests = Vec::new();
        for algorithm in ALGORITHMS {
            for entry in fs::read_dir(self.root.join("blobs").join(algorithm))? {
                digests.extend(format!("{algorithm}:{}", entry?.file_name().display()).parse::<Digest>());
            }
        }
        Ok(digests)
    }

    pub fn records(&self) -> io::Result<Vec<Record>> {
        let mut records = Vec::new();
        for entry in fs::read_dir(self.root.join("images"))? {
            let path = entry?.path();
            match fs::read(&path).and_then(|json| Ok(serde_json::from_slice(&json)?)) {
                Ok(record) => records.push(record),
                Err(error) => tracing::warn!(path = %path.display(), %error, "skipping an unreadable record"),
            }
        }
        Ok(records)
    }

    pub fn write_record(&self, record: &Record) -> io::Result<()> {
        // After a power cut, a record must not be there without its blobs.
        for algorithm in ALGORITHMS {
            File::open(self.root.join("blobs").join(algorithm))?.sync_all()?;
        }
        let mut incoming = self.incoming(self.record_path(&record.image))?;
        incoming.write(&serde_json::to_vec(record)?)?;
        incoming.finish()?;
        File::open(self.root.join("images"))?.sync_all()
    }

    pub fn remove_record(&self, image: &ImageRef) -> io::Result<()> {
        ignore_missing(fs::remove_file(self.record_path(image))).map(drop)
    }
}

impl Incoming {
    pub fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.file.as_file_mut().write_all(bytes)
    }

    /// A handle for reading what has been written so far.
    pub fn reader(&self) -> io::Result<File> {
        self.file.as_file().try_clone()
    }

    pub fn finish(self) -> io::Result<()> {
        self.file.as_file().sync_data()?;
        self.file.persist(self.target).map(drop).map_err(|failure| failure.error)
    }
}

/// Reads the format version, or writes it as the first file of a new store.
fn check_format(root: &Path) -> anyhow::Result<()> {
    #[derive(Deserialize)]
    struct Marker {
        format: u32,
    }

    let path = root.join(MARKER);
    if let Some(json) = ignore_missing(fs::read(&path))? {
        let Marker { format } = serde_json::from_slice(&json).with_context(|| format!("{MARKER} is unreadable"))?;
        ensure!(format == FORMAT, "it has format {format}, and this version reads format {FORMAT}; upgrade kuik");
        return Ok(());
    }
    if ["blobs", "images", "incoming"].iter().any(|directory| root.join(directory).exists()) {
        bail!("it holds other data, and no {MARKER}; use an empty directory");
    }
    let mut marker = NamedTempFile::new_in(root)?;
    writeln!(marker, r#"{{"format":{FORMAT}}}"#)?;
    marker.as_file().sync_data()?;
    marker.persist(path)?;
    Ok(File::open(root)?.sync_all()?)
}

fn ignore_missing<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        outcome => outcome.map(Some),
    }
}
