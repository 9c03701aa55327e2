//! Where the bytes are: a directory or a bucket, with the same keys in both.

use std::{fs::File, io, ops::Range, sync::Arc};

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream::BoxStream};
use oci_serve::file::{self, blocking};

use super::{
    bucket::Bucket,
    disk::Disk,
    incoming::Incoming,
    layout::{ListedFile, MARKER, marker},
};

pub enum Backend {
    Disk(Arc<Disk>),
    Bucket(Arc<Bucket>),
}

/// Stored bytes on their way out.
pub enum Content {
    File(Arc<File>, Range<u64>),
    Stream(BoxStream<'static, io::Result<Bytes>>),
}

/// Runs one of the disk's methods off the async threads.
pub async fn on_disk<T: Send + 'static>(
    disk: &Arc<Disk>,
    key: &str,
    work: impl FnOnce(&Disk, &str) -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    let disk = disk.clone();
    let key = key.to_owned();
    blocking(move || work(&disk, &key)).await
}

impl Backend {
    /// Puts back what an empty store has, should the volume or the bucket have been wiped.
    pub async fn prepare(&self) -> io::Result<()> {
        match self {
            Self::Disk(disk) => on_disk(disk, "", |disk, _| disk.prepare()).await,
            Self::Bucket(bucket) if bucket.size(MARKER).await?.is_some() => Ok(()),
            Self::Bucket(bucket) => bucket.write(MARKER, marker().into()).await,
        }
    }

    pub async fn list(&self, directory: &str) -> io::Result<Vec<ListedFile>> {
        self.fold(directory, Vec::new(), Vec::push).await
    }

    /// Adds each file of a directory to `state`, without keeping the whole listing in memory.
    pub async fn fold<S: Send + 'static>(
        &self,
        directory: &str,
        mut state: S,
        add: impl Fn(&mut S, ListedFile) + Send + Sync + 'static,
    ) -> io::Result<S> {
        match self {
            Self::Disk(disk) => {
                let list = move |disk: &Disk, directory: &str| {
                    disk.list(directory, |file| add(&mut state, file))?;
                    Ok(state)
                };
                on_disk(disk, directory, list).await
            }
            Self::Bucket(bucket) => {
                let mut files = bucket.list(directory);
                while let Some(file) = files.try_next().await? {
                    add(&mut state, file);
                }
                Ok(state)
            }
        }
    }

    pub async fn size(&self, key: &str) -> io::Result<Option<u64>> {
        match self {
            Self::Disk(disk) => on_disk(disk, key, Disk::size).await,
            Self::Bucket(bucket) => bucket.size(key).await,
        }
    }

    /// Reads a small file.
    pub async fn read(&self, key: &str) -> io::Result<Option<Bytes>> {
        match self {
            Self::Disk(disk) => on_disk(disk, key, Disk::read).await,
            Self::Bucket(bucket) => bucket.read(key).await,
        }
    }

    /// Writes a small file, which appears whole.
    pub async fn write(&self, key: &str, bytes: Bytes) -> io::Result<()> {
        match self {
            Self::Disk(disk) => on_disk(disk, key, move |disk, key| disk.write(key, &bytes)).await,
            Self::Bucket(bucket) => bucket.write(key, bytes).await,
        }
    }

    pub async fn delete(&self, key: &str) -> io::Result<()> {
        match self {
            Self::Disk(disk) => on_disk(disk, key, Disk::delete).await,
            Self::Bucket(bucket) => bucket.delete(key).await,
        }
    }

    /// Gives a small file another name. Tells whether it was there.
    pub async fn rename(&self, key: &str, new_key: String) -> io::Result<bool> {
        match self {
            Self::Disk(disk) => {
                on_disk(disk, key, move |disk, key| disk.rename(key, &new_key)).await
            }
            Self::Bucket(bucket) => {
                let Some(bytes) = bucket.read(key).await? else {
                    return Ok(false);
                };
                bucket.write(&new_key, bytes).await?;
                bucket.delete(key).await?;
                Ok(true)
            }
        }
    }

    /// The room that is left, where there is a volume.
    pub async fn free_bytes(&self) -> io::Result<Option<u64>> {
        match self {
            Self::Disk(disk) => on_disk(disk, "", |disk, _| disk.free_bytes()).await,
            Self::Bucket(_) => Ok(None),
        }
    }

    /// A part of a file, unless that is missing or has another size.
    pub async fn open(
        &self,
        key: &str,
        size: u64,
        range: Range<u64>,
    ) -> io::Result<Option<Content>> {
        match self {
            Self::Disk(disk) => {
                let mut file = disk.recent_file(key, size);
                if file.is_none() {
                    let open = move |disk: &Disk, key: &str| disk.open_file(key, size);
                    file = Box::pin(on_disk(disk, key, open)).await?;
                }
                Ok(file.map(|file| Content::File(file, range)))
            }
            Self::Bucket(bucket) => {
                let stream = Box::pin(bucket.open(key, size, range)).await?;
                Ok(stream.map(Content::Stream))
            }
        }
    }

    /// Starts a large file. One that cannot fit is refused before it takes the room that others
    /// need.
    pub async fn begin(&self, size: u64) -> io::Result<Incoming> {
        match self {
            Self::Disk(disk) => on_disk(disk, "", move |disk, _| disk.begin(size)).await,
            Self::Bucket(_) => blocking(move || Bucket::spool(size)).await,
        }
    }

    pub async fn keep(&self, key: &str, incoming: Incoming) -> io::Result<()> {
        match self {
            Self::Disk(disk) => on_disk(disk, key, |disk, key| disk.keep(key, incoming)).await,
            Self::Bucket(bucket) => bucket.upload(key, incoming.file()).await,
        }
    }
}

impl Content {
    pub fn into_stream(self) -> BoxStream<'static, io::Result<Bytes>> {
        match self {
            Self::File(file, range) => file::stream(file, range).boxed(),
            Self::Stream(stream) => stream,
        }
    }
}
