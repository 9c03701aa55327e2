//! The tags that the failover adds to a mirror for its own use. These names are a stored format.

use crate::{Digest, ImageRef, Reference};

const PINNED_PREFIX: &str = "kuik-";
const PINNED_HASH_LEN: usize = 64;
const MARK_HASH_LEN: usize = 32;

/// A tag beside a copy's own, by which the copy is recognised.
#[derive(Clone, Copy)]
pub enum Mark {
    /// It stands for what kuik last wrote to the copy's tag.
    Current,
    /// It stands for what kuik is about to write there.
    Next,
}

impl Mark {
    fn prefix(self) -> &'static str {
        match self {
            Self::Current => "kuik-copy-",
            Self::Next => "kuik-next-",
        }
    }

    /// The mark of `name`, as a copy from the repository `from`.
    pub fn of(self, name: &ImageRef, from: &str) -> Reference {
        let hash = Digest::of(format!("{from}:{}", name.reference()));
        Reference::Tag(format!("{}{}", self.prefix(), &hash.hex()[..MARK_HASH_LEN]).into())
    }
}

/// The tag of the copy of an image that is in use by its digest alone. Registries collect what has
/// no tag.
pub fn pinned_tag(digest: &Digest) -> String {
    format!("{PINNED_PREFIX}{}", &digest.hex()[..PINNED_HASH_LEN])
}

/// Whether a tag has the form of a [`Mark`].
pub fn is_mark(tag: &str) -> bool {
    let marks = [Mark::Current, Mark::Next];
    marks
        .into_iter()
        .any(|mark| is_prefixed_hash(tag, mark.prefix(), MARK_HASH_LEN))
}

/// Whether a tag is any of these, and so names no release.
pub fn is_internal(tag: &str) -> bool {
    is_mark(tag) || is_prefixed_hash(tag, PINNED_PREFIX, PINNED_HASH_LEN)
}

fn is_prefixed_hash(tag: &str, prefix: &str, length: usize) -> bool {
    tag.strip_prefix(prefix).is_some_and(|hash| {
        hash.len() == length && hash.bytes().all(|byte| byte.is_ascii_hexdigit())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Mirrors hold these names, so every later version must arrive at the same.
    #[test]
    fn a_mark_is_named_after_its_tag_and_its_origin() {
        let name = "m.example/app:1".parse().unwrap();
        let mark = Mark::Current.of(&name, "r.example/app").to_string();
        assert_eq!(mark, "kuik-copy-393f98fb7fe7bae3c05ad03b6ec8b873");
        assert!(is_mark(&mark) && !is_mark("kuik-copy-of-mine"));
        assert_ne!(
            Mark::Current.of(&name, "other.example/app").to_string(),
            mark
        );
    }

    #[test]
    fn a_pinned_tag_is_internal_and_a_release_is_not() {
        assert!(is_internal(&pinned_tag(&Digest::of("app"))));
        assert!(!is_internal("kuik-1.2.0"));
    }
}
