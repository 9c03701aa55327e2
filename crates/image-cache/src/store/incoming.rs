//! Content on its way into the store, which can be read while it is written.

use std::{fs::File, io, os::unix::fs::FileExt, sync::Arc};

use bytes::Bytes;
use oci_serve::file::blocking;
use tempfile::TempPath;

/// A local file that is being written. It is removed unless it is given to [`super::Store::keep`].
pub struct Incoming {
    pub(super) file: Arc<File>,
    pub(super) path: Option<TempPath>,
    /// How many bytes have been written.
    pub(super) length: u64,
}

impl Incoming {
    /// A write that is given up on may still be carried out. It has its own place in the file, so it
    /// cannot disturb a later one.
    pub async fn write(&mut self, bytes: Bytes) -> io::Result<()> {
        let file = self.file.clone();
        let offset = self.length;
        let end = offset + bytes.len() as u64;
        blocking(move || file.write_all_at(&bytes, offset)).await?;
        self.length = end;
        Ok(())
    }

    pub fn length(&self) -> u64 {
        self.length
    }

    /// The file, from which what has been written so far can be read.
    pub fn file(&self) -> Arc<File> {
        self.file.clone()
    }
}

impl Drop for Incoming {
    fn drop(&mut self) {
        // Removing the file can block like any other use of the volume.
        if let Some(path) = self.path.take()
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            runtime.spawn(blocking(move || path.close()));
        }
    }
}
