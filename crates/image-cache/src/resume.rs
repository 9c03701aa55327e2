//! Reads a blob from some byte on: from its registry, or from a response that has all of it.

use std::{fs::File, io, ops::Range, os::unix::fs::FileExt, sync::Arc};

use bytes::Bytes;
use futures::{Stream, StreamExt, TryStreamExt, stream::BoxStream};
use kuik_core::Digest;
use oci_registry::Remote;
use oci_serve::file::blocking;

/// A chunk of a blob, cut where the part ends that the reader does not need.
struct Cut {
    /// Where the chunk begins in the blob.
    offset: u64,
    skipped: Bytes,
    wanted: Bytes,
}

/// A range of a blob of `size` bytes. Only the whole can be checked against the digest here, so a
/// part is left to the runtime that puts it together.
pub async fn from_registry(
    remote: &Remote,
    digest: &Digest,
    size: u64,
    range: Range<u64>,
) -> Result<BoxStream<'static, io::Result<Bytes>>, oci_registry::Error> {
    let chunks = if range == (0..size) {
        let blob = remote.blob(digest, Some(size)).await?;
        blob.into_stream().boxed()
    } else {
        let part = remote.blob_bytes(digest, size, range).await?;
        part.into_stream().boxed()
    };
    Ok(chunks.map_err(io::Error::other).boxed())
}

/// The bytes of `blob` from `start` on.
pub fn skip(
    blob: impl Stream<Item = io::Result<Bytes>>,
    start: u64,
) -> impl Stream<Item = io::Result<Bytes>> {
    cut_at(blob, start).map_ok(|cut| cut.wanted)
}

/// The bytes of `blob` from `sent` on, for a reader that has had the others from `file`.
///
/// The first response never reached its end, so nothing has checked the file against the digest.
/// This fails if the file differs from the start of `blob`, which is checked.
pub fn after_file(
    blob: impl Stream<Item = io::Result<Bytes>>,
    file: Arc<File>,
    sent: u64,
) -> impl Stream<Item = io::Result<Bytes>> {
    cut_at(blob, sent).and_then(move |cut| {
        let file = file.clone();
        async move {
            if !cut.skipped.is_empty() {
                blocking(move || ensure_file_has(&file, cut.offset, &cut.skipped)).await?;
            }
            Ok(cut.wanted)
        }
    })
}

fn cut_at(
    blob: impl Stream<Item = io::Result<Bytes>>,
    start: u64,
) -> impl Stream<Item = io::Result<Cut>> {
    let mut received = 0;
    blob.map_ok(move |mut chunk| {
        let offset = received;
        let length = chunk.len() as u64;
        received += length;
        let skipped = chunk.split_to(start.saturating_sub(offset).min(length) as usize);
        Cut {
            offset,
            skipped,
            wanted: chunk,
        }
    })
}

fn ensure_file_has(file: &File, offset: u64, expected: &[u8]) -> io::Result<()> {
    let mut written = vec![0; expected.len()];
    file.read_exact_at(&mut written, offset)?;
    if written != expected {
        return Err(io::Error::other(
            "upstream has sent two different contents for one blob",
        ));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    fn blob() -> impl Stream<Item = io::Result<Bytes>> {
        futures::stream::iter(["abc", "def", "ghi"].map(|chunk| Ok(Bytes::from(chunk))))
    }

    async fn rest_after(sent: &str) -> io::Result<Vec<u8>> {
        let mut file = tempfile::tempfile()?;
        file.write_all(sent.as_bytes())?;
        let rest = after_file(blob(), Arc::new(file), sent.len() as u64);
        rest.map_ok(Vec::from).try_concat().await
    }

    #[tokio::test]
    async fn a_range_starts_inside_a_chunk() {
        let rest = skip(blob(), 4).map_ok(Vec::from).try_concat().await;
        assert_eq!(rest.unwrap(), b"efghi");
    }

    #[tokio::test]
    async fn the_rest_follows_only_a_start_that_was_right() {
        assert_eq!(rest_after("abcd").await.unwrap(), b"efghi");
        let error = rest_after("abcX").await.unwrap_err();
        assert!(error.to_string().contains("two different contents"));
    }
}
