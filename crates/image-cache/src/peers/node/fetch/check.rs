//! Tells how much of a blob may be passed on, as its bytes come from one source after another.
//! Nothing here does I/O.
//!
//! What the cache or a registry sends is passed on at once, as without peers. What a node sends is
//! held until the end of its piece has matched that piece's digest. Without the cache's list of
//! pieces, the whole blob is one piece.

use std::sync::Arc;

use kuik_core::{Digest, Hasher};

use crate::peers::protocol::piece_bytes;

pub struct Checker {
    size: u64,
    piece_bytes: u64,
    pieces: Vec<Digest>,
    received: Mark,
    trusted: Mark,
    /// Who has sent the bytes between the two marks. `None` is a source other than a node.
    senders: Vec<Option<Arc<str>>>,
}

/// A place in the blob, with the hash of its piece up to there.
#[derive(Clone)]
struct Mark {
    offset: u64,
    hasher: Hasher,
}

/// A piece has not matched its digest, and is to be sent again from [`Checker::received`].
#[derive(Debug, PartialEq)]
pub enum Mismatch {
    /// One node has sent all that was in doubt.
    By(Arc<str>),
    /// Several sources have sent parts of it.
    Shared,
    /// No node had a part in it, so some of it has been passed on.
    Fatal,
}

impl Checker {
    /// A list of pieces that does not fit the size is ignored.
    pub fn new(digest: &Digest, size: u64, mut pieces: Vec<Digest>) -> Self {
        let mut piece_bytes = piece_bytes(size);
        if pieces.is_empty() || pieces.len() as u64 != size.div_ceil(piece_bytes) {
            pieces = vec![digest.clone()];
            piece_bytes = size.max(1);
        }
        let start = Mark {
            offset: 0,
            hasher: digest.hasher(),
        };
        Self {
            size,
            piece_bytes,
            pieces,
            received: start.clone(),
            trusted: start,
            senders: Vec::new(),
        }
    }

    /// Where the next bytes belong.
    pub fn received(&self) -> u64 {
        self.received.offset
    }

    /// How many bytes may be passed on.
    pub fn trusted(&self) -> u64 {
        self.trusted.offset
    }

    pub fn missing(&self) -> u64 {
        self.size - self.received.offset
    }

    /// Takes the next bytes, of which there are at most [`Self::missing`].
    pub fn feed(&mut self, mut bytes: &[u8], node: Option<&Arc<str>>) -> Result<(), Mismatch> {
        while !bytes.is_empty() && self.missing() > 0 {
            let index = self.received.offset / self.piece_bytes;
            let piece_end = self.size.min((index + 1) * self.piece_bytes);
            let length = (piece_end - self.received.offset).min(bytes.len() as u64);
            let (part, rest) = bytes.split_at(length as usize);
            bytes = rest;
            self.received.hasher.update(part);
            self.received.offset += length;
            if !self.senders.contains(&node.cloned()) {
                self.senders.push(node.cloned());
            }

            if self.received.offset == piece_end {
                self.end_piece(index as usize)?;
            } else if self.senders == [None] {
                self.trust_all();
            }
        }
        Ok(())
    }

    fn end_piece(&mut self, index: usize) -> Result<(), Mismatch> {
        let expected = &self.pieces[index];
        let hasher = std::mem::replace(&mut self.received.hasher, expected.hasher());
        if hasher.finish() == *expected {
            self.trust_all();
            return Ok(());
        }
        self.received = self.trusted.clone();
        Err(match &std::mem::take(&mut self.senders)[..] {
            [Some(node)] => Mismatch::By(node.clone()),
            [None] => Mismatch::Fatal,
            _ => Mismatch::Shared,
        })
    }

    fn trust_all(&mut self) {
        self.trusted = self.received.clone();
        self.senders.clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PIECE: usize = 4 << 20;

    /// It has two whole pieces and a short one.
    fn blob() -> Vec<u8> {
        (0..2 * PIECE + 100)
            .map(|index| (index % 251) as u8)
            .collect()
    }

    fn in_pieces(blob: &[u8]) -> Checker {
        let pieces = blob.chunks(PIECE).map(Digest::of).collect();
        Checker::new(&Digest::of(blob), blob.len() as u64, pieces)
    }

    #[test]
    fn a_nodes_bytes_are_trusted_piece_by_piece_and_a_wrong_piece_names_it() {
        let blob = blob();
        let liar: Arc<str> = "liar".into();
        let mut checker = in_pieces(&blob);
        checker.feed(&blob[..PIECE + 10], Some(&liar)).unwrap();
        assert_eq!(checker.trusted(), PIECE as u64);

        let outcome = checker.feed(&vec![0; PIECE], Some(&liar));
        assert_eq!(outcome, Err(Mismatch::By(liar)));
        assert_eq!(checker.received(), PIECE as u64);
        checker
            .feed(&blob[PIECE..], Some(&"honest".into()))
            .unwrap();
        assert_eq!(checker.trusted(), blob.len() as u64);
    }

    #[test]
    fn without_pieces_nothing_of_a_nodes_is_trusted_before_the_end() {
        let blob = blob();
        for pieces in [Vec::new(), vec![Digest::of(&blob[..PIECE])]] {
            let mut checker = Checker::new(&Digest::of(&blob), blob.len() as u64, pieces);
            let (most, last) = blob.split_at(blob.len() - 1);
            checker.feed(most, Some(&"a".into())).unwrap();
            assert_eq!(checker.trusted(), 0);
            checker.feed(last, Some(&"b".into())).unwrap();
            assert_eq!(checker.trusted(), blob.len() as u64);
        }
    }

    #[test]
    fn the_caches_bytes_are_trusted_at_once_unless_they_follow_a_nodes() {
        let blob = blob();
        let mut checker = in_pieces(&blob);
        checker.feed(&blob[..10], None).unwrap();
        assert_eq!(checker.trusted(), 10);

        checker.feed(&[0; 10], Some(&"liar".into())).unwrap();
        checker.feed(&blob[20..30], None).unwrap();
        assert_eq!(checker.trusted(), 10);
        assert_eq!(checker.feed(&blob[30..], None), Err(Mismatch::Shared));
        checker.feed(&blob[10..], None).unwrap();
        assert_eq!(checker.trusted(), blob.len() as u64);
    }
}
