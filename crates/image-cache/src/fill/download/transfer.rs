//! Writes a blob to its file in order, and checks it against its digest.

use std::{io, pin::pin};

use futures::TryStreamExt;
use kuik_core::{Digest, Hasher};
use oci_registry::ensure_digest;
use oci_serve::file;

use super::parallel::{BlobSource, ParallelReader};
use crate::{fill::FillError, store::Incoming};

/// Brings the bytes that `incoming` lacks. `publish` is told how many of them readers may have.
pub async fn run(
    source: BlobSource,
    incoming: &mut Incoming,
    publish: impl Fn(u64),
) -> Result<(), FillError> {
    let digest = source.digest.clone();
    let size = source.size;
    source.pacer.pause().await;
    let mut hasher = hash_start(incoming, &digest).await?;
    let mut reader = ParallelReader::open(source, incoming.length()).await?;

    // Readers get the bytes of an earlier attempt only now that upstream has shown the blob again,
    // and the last byte only once the digest has been checked.
    let all_but_last = size.saturating_sub(1);
    publish(incoming.length().min(all_but_last));
    while let Some(chunk) = reader.chunk().await? {
        hasher.update(&chunk);
        incoming.write(chunk).await?;
        publish(incoming.length().min(all_but_last));
    }
    ensure_digest(hasher, &digest).inspect_err(|error| reader.suspect_ranges(error))?;
    publish(size);
    Ok(())
}

/// Reads what an earlier attempt has written.
async fn hash_start(incoming: &Incoming, digest: &Digest) -> io::Result<Hasher> {
    let mut hasher = digest.hasher();
    let mut chunks = pin!(file::stream(incoming.file(), 0..incoming.length()));
    while let Some(chunk) = chunks.try_next().await? {
        hasher.update(&chunk);
    }
    Ok(hasher)
}
