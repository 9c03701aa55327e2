//! How many of the store's bytes are each namespace's, and whether it may have more. Nothing here does
//! I/O.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use kuik_core::ImageRef;

use crate::store::byte_counts::SizedDigest;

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

/// The content that an image's name stands for, and the namespaces that use it.
#[derive(Default, PartialEq)]
pub struct UsedContent {
    pub content: Box<[SizedDigest]>,
    pub namespaces: Box<[Arc<str>]>,
}

/// The namespaces that use one layer or manifest, and by how many images each of them does.
type Users = Box<[(Arc<str>, u32)]>;

/// Splits each layer evenly between the namespaces that use it, however many of their images have it.
///
/// Each change costs as much as the one image that it is about, however many are stored.
#[derive(Default)]
pub struct NamespaceShares {
    images: HashMap<ImageRef, UsedContent>,
    users: HashMap<SizedDigest, Users>,
    /// The sums are wide, since sizes come from manifests that anyone may have written.
    bytes: BTreeMap<Arc<str>, u128>,
}

impl NamespaceShares {
    pub fn by_namespace(&self) -> BTreeMap<Arc<str>, u64> {
        let clamp = |bytes: u128| bytes.try_into().unwrap_or(u64::MAX);
        let shares = self.bytes.iter();
        shares
            .map(|(namespace, bytes)| (namespace.clone(), clamp(*bytes)))
            .collect()
    }

    /// Replaces what is counted for an image. One without content or namespaces is forgotten.
    pub fn set(&mut self, image: &ImageRef, new: UsedContent) {
        let old = self.images.remove(image).unwrap_or_default();
        if old != new {
            self.count(&old, -1);
            self.count(&new, 1);
        }
        if !new.content.is_empty() && !new.namespaces.is_empty() {
            self.images.insert(image.clone(), new);
        }
    }

    /// Counts `change` more images with this content, in each of these namespaces.
    fn count(&mut self, used: &UsedContent, change: i32) {
        for content @ (_, size) in &used.content {
            let mut users = BTreeMap::from_iter(self.users.remove(content).unwrap_or_default());
            for namespace in users.keys() {
                let share = u128::from(*size) / users.len() as u128;
                *self.bytes.entry(namespace.clone()).or_default() -= share;
            }
            for namespace in &used.namespaces {
                let images = users.entry(namespace.clone()).or_default();
                *images = images.saturating_add_signed(change);
            }
            users.retain(|_, images| *images > 0);
            for namespace in users.keys() {
                let share = u128::from(*size) / users.len() as u128;
                *self.bytes.entry(namespace.clone()).or_default() += share;
            }
            if !users.is_empty() {
                self.users
                    .insert(content.clone(), users.into_iter().collect());
            }
        }
        for namespace in &used.namespaces {
            if self.bytes.get(namespace) == Some(&0) {
                self.bytes.remove(namespace);
            }
        }
    }
}

/// The limit of a namespace that has none set. `own` is its part of `protected`, the bytes that
/// cannot be evicted.
pub fn implicit_limit(capacity: u64, protected: u64, own: u64) -> u64 {
    let of_others = protected.saturating_sub(own);
    most_of(capacity.saturating_sub(of_others))
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use kuik_core::Digest;

    use super::*;

    /// Each letter of `blobs` is a blob of 600 bytes, and each of `namespaces` a namespace.
    fn used(blobs: &str, namespaces: &str) -> UsedContent {
        UsedContent {
            content: blobs
                .bytes()
                .map(|blob| (Digest::of([blob]), 600))
                .collect(),
            namespaces: namespaces
                .chars()
                .map(|name| name.to_string().into())
                .collect(),
        }
    }

    fn image(number: impl std::fmt::Display) -> ImageRef {
        format!("app:{number}").parse().unwrap()
    }

    #[test]
    fn a_shared_layer_is_split_by_namespace_and_not_by_image() {
        let mut shares = NamespaceShares::default();
        for (blobs, namespaces) in [("ab", "x"), ("ac", "x"), ("ad", "xy"), ("ae", "")] {
            shares.set(&image(blobs), used(blobs, namespaces));
        }
        let expected = [("x".into(), 1800), ("y".into(), 600)];
        assert_eq!(shares.by_namespace(), expected.into());
    }

    #[test]
    fn after_any_changes_the_shares_are_those_of_a_count_from_scratch() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut shares = NamespaceShares::default();
        let mut images = HashMap::new();

        for _ in 0..1000 {
            let number = rng.u8(..8);
            let blobs: String = ('a'..='h').filter(|_| rng.u8(..4) == 0).collect();
            let namespaces: String = ('t'..='z').filter(|_| rng.u8(..3) == 0).collect();
            shares.set(&image(number), used(&blobs, &namespaces));
            images.insert(number, (blobs, namespaces));

            let mut expected = BTreeMap::<Arc<str>, u64>::new();
            for blob in 'a'..='h' {
                let holders = images.values().filter(|(blobs, _)| blobs.contains(blob));
                let users: BTreeSet<_> = holders.flat_map(|(_, names)| names.chars()).collect();
                for user in &users {
                    let sum = expected.entry(user.to_string().into()).or_default();
                    *sum += 600 / users.len() as u64;
                }
            }
            assert_eq!(shares.by_namespace(), expected);
        }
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
