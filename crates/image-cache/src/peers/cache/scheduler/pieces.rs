//! The digests of a blob's pieces, by which a node checks what another node sends it.

use std::io;

use bytes::Bytes;
use futures::{Stream, TryStreamExt};
use kuik_core::Digest;

/// Hashes each `piece_bytes` of a blob. Fails unless the whole is `digest`, since wrong pieces
/// would have honest nodes taken for liars.
pub async fn digests(
    mut chunks: impl Stream<Item = io::Result<Bytes>> + Unpin,
    digest: &Digest,
    piece_bytes: u64,
) -> io::Result<Vec<Digest>> {
    let mut pieces = Vec::new();
    let mut whole = digest.hasher();
    let mut piece = digest.hasher();
    let mut in_piece = 0;
    while let Some(mut chunk) = chunks.try_next().await? {
        whole.update(&chunk);
        while !chunk.is_empty() {
            let length = (piece_bytes - in_piece).min(chunk.len() as u64);
            piece.update(&chunk.split_to(length as usize));
            in_piece += length;
            if in_piece == piece_bytes {
                pieces.push(std::mem::replace(&mut piece, digest.hasher()).finish());
                in_piece = 0;
            }
        }
        // A file in the page cache is read without a pause, and pulls must go on meanwhile.
        tokio::task::coop::consume_budget().await;
    }
    if in_piece > 0 {
        pieces.push(piece.finish());
    }
    if whole.finish() != *digest {
        return Err(io::Error::other("the stored blob is damaged"));
    }
    Ok(pieces)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn pieces_do_not_depend_on_how_the_blob_is_read_and_a_damaged_one_has_none() {
        let chunks = || futures::stream::iter(["abcde", "f", "ghij"].map(|text| Ok(text.into())));
        let pieces = digests(chunks(), &Digest::of("abcdefghij"), 4).await;
        assert_eq!(pieces.unwrap(), ["abcd", "efgh", "ij"].map(Digest::of));
        assert!(digests(chunks(), &Digest::of("other"), 4).await.is_err());
    }
}
