//! How many of the store's bytes are each namespace's, and whether it may have more. Nothing here does
//! I/O.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
};

use kuik_core::{Digest, record::Record};

/// A namespace that an image would take past what it may have.
#[derive(Clone, Debug, PartialEq)]
pub struct Excess {
    pub namespace: Arc<str>,
    /// What it would have with the image.
    pub bytes: u64,
    pub limit: u64,
}

/// The most that one user gets of what the others leave, be that bytes or requests. So the last part
/// is never the first comer's, however many there are.
pub fn most_of(available: u64) -> u64 {
    available - available / 10
}

/// Splits each layer evenly between the namespaces that use it, however many of their images have it.
pub fn bytes_by_namespace<'a>(
    images: impl IntoIterator<Item = (&'a Record, &'a BTreeSet<Arc<str>>)>,
) -> BTreeMap<Arc<str>, u64> {
    let mut users = HashMap::<(&Digest, u64), BTreeSet<&Arc<str>>>::new();
    for (record, namespaces) in images {
        for content in record.content() {
            users.entry(content).or_default().extend(namespaces);
        }
    }
    let mut bytes = BTreeMap::<Arc<str>, u64>::new();
    for ((_, size), namespaces) in users {
        for namespace in &namespaces {
            let sum = bytes.entry(Arc::clone(namespace)).or_default();
            *sum = sum.saturating_add(size / namespaces.len() as u64);
        }
    }
    bytes
}

/// The limit of a namespace that has none set. `own` is its part of `protected`, the bytes that
/// cannot be evicted.
pub fn implicit_limit(capacity: u64, protected: u64, own: u64) -> u64 {
    let of_others = protected.saturating_sub(own);
    most_of(capacity.saturating_sub(of_others))
}

#[cfg(test)]
mod tests {
    use jiff::Timestamp;

    use super::*;

    #[test]
    fn a_shared_layer_is_split_by_namespace_and_not_by_image() {
        let image = |own: &str| Record {
            blobs: [(Digest::of("base"), 600), (Digest::of(own), 10)].into(),
            ..Record::new(
                "a:1".parse().unwrap(),
                Digest::of(own),
                Timestamp::UNIX_EPOCH,
            )
        };
        let [shop, both, nobody] = [&["shop"][..], &["shop", "blog"], &[]]
            .map(|names| names.iter().map(|name| Arc::from(*name)).collect());
        let images = ["1", "2", "3", "4"].map(image);
        let bytes = bytes_by_namespace(images.iter().zip([&shop, &shop, &both, &nobody]));
        assert_eq!(bytes, [("blog".into(), 305), ("shop".into(), 325)].into());
    }

    #[test]
    fn each_namespace_that_takes_all_it_may_leaves_room_for_the_next() {
        let mut protected = 0;
        let taken = [(); 3].map(|()| {
            let limit = implicit_limit(1000, protected, 0);
            protected += limit;
            // Its own bytes do not lower its limit.
            assert_eq!(implicit_limit(1000, protected, limit), limit);
            limit
        });
        assert_eq!(taken, [900, 90, 9]);
    }
}
