//! Counts the bytes that images take as they come and go, and chooses which to evict.
//!
//! Each change costs as much as the one image that it is about, however many are stored.

use std::collections::{BTreeSet, HashMap};

use jiff::Timestamp;
use kuik_core::{Digest, ImageRef};

/// A blob or a manifest. The size is part of the key, because a manifest may state a wrong one.
pub type SizedDigest = (Digest, u64);

/// All that takes room under one image's name.
pub struct ImageBytes {
    /// Each blob and manifest, once.
    pub content: Box<[SizedDigest]>,
    /// Since when it has been unused. An image without this cannot be evicted.
    pub idle_since: Option<Timestamp>,
}

/// The bytes of all images, with shared content counted once.
#[derive(Default)]
pub struct ByteCounts {
    images: HashMap<ImageRef, ImageBytes>,
    holders: HashMap<SizedDigest, Holders>,
    /// The images that can be evicted, the least recently used first.
    idle: BTreeSet<(Timestamp, ImageRef)>,
    /// The sums are wide, since sizes come from manifests that anyone may have written.
    stored_bytes: u128,
    protected_bytes: u128,
}

/// How many images have one piece of content.
#[derive(Clone, Copy, Default)]
struct Holders {
    all: u32,
    protected: u32,
}

impl ByteCounts {
    pub fn stored_bytes(&self) -> u64 {
        self.stored_bytes.try_into().unwrap_or(u64::MAX)
    }

    /// The part of the stored bytes that no eviction can free.
    pub fn protected_bytes(&self) -> u64 {
        self.protected_bytes.try_into().unwrap_or(u64::MAX)
    }

    /// Replaces what is counted for an image. One without content is forgotten.
    pub fn set(&mut self, image: &ImageRef, bytes: ImageBytes) {
        if let Some(old) = self.images.remove(image) {
            self.subtract(image, &old);
        }
        if !bytes.content.is_empty() {
            self.add(image, &bytes);
            self.images.insert(image.clone(), bytes);
        }
    }

    fn add(&mut self, image: &ImageRef, bytes: &ImageBytes) {
        if let Some(since) = bytes.idle_since {
            self.idle.insert((since, image.clone()));
        }
        for content @ (_, size) in &bytes.content {
            let holders = self.holders.entry(content.clone()).or_default();
            holders.all += 1;
            if holders.all == 1 {
                self.stored_bytes += u128::from(*size);
            }
            if bytes.idle_since.is_none() {
                holders.protected += 1;
                if holders.protected == 1 {
                    self.protected_bytes += u128::from(*size);
                }
            }
        }
    }

    fn subtract(&mut self, image: &ImageRef, bytes: &ImageBytes) {
        if let Some(since) = bytes.idle_since {
            self.idle.remove(&(since, image.clone()));
        }
        for content @ (_, size) in &bytes.content {
            let Some(holders) = self.holders.get_mut(content) else {
                continue;
            };
            if bytes.idle_since.is_none() {
                holders.protected -= 1;
                if holders.protected == 0 {
                    self.protected_bytes -= u128::from(*size);
                }
            }
            holders.all -= 1;
            if holders.all == 0 {
                self.stored_bytes -= u128::from(*size);
                self.holders.remove(content);
            }
        }
    }

    /// The least recently used images that must go for the rest to fit in `limit`. If the rest
    /// cannot fit, these are all the images whose removal frees anything.
    pub fn victims(&self, limit: u64) -> Vec<ImageRef> {
        let mut victims = Vec::new();
        let mut remaining_bytes = self.stored_bytes;
        let mut holders_left: HashMap<&SizedDigest, u32> = HashMap::new();

        for (_, image) in &self.idle {
            if remaining_bytes <= u128::from(limit) {
                break;
            }
            let mut frees_room = false;
            for content @ (_, size) in &self.images[image].content {
                let holders = self.holders[content];
                if holders.protected > 0 {
                    continue;
                }
                frees_room = true;
                let left = holders_left.entry(content).or_insert(holders.all);
                *left -= 1;
                if *left == 0 {
                    remaining_bytes -= u128::from(*size);
                }
            }
            if frees_room {
                victims.push(image.clone());
            }
        }
        victims
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each letter is a blob of ten bytes.
    fn bytes(blobs: &str, idle_since: Option<i64>) -> ImageBytes {
        ImageBytes {
            content: blobs.bytes().map(|blob| (Digest::of([blob]), 10)).collect(),
            idle_since: idle_since.map(|second| Timestamp::from_second(second).unwrap()),
        }
    }

    /// Each image is its blobs, and the second since which it is idle.
    fn evicted(images: &[(&str, Option<i64>)], limit: u64) -> Vec<String> {
        let mut counts = ByteCounts::default();
        for (position, (blobs, idle_since)) in images.iter().enumerate() {
            let image = format!("app{position}:{blobs}").parse().unwrap();
            counts.set(&image, bytes(blobs, *idle_since));
        }
        let victims = counts.victims(limit);
        victims
            .iter()
            .map(|image| image.tag().unwrap().to_owned())
            .collect()
    }

    #[test]
    fn the_least_recently_used_go_first_and_no_more_than_needed() {
        let images = [("a", Some(3)), ("b", Some(1)), ("c", None), ("d", Some(2))];
        assert!(evicted(&images, 40).is_empty());
        assert_eq!(evicted(&images, 39), ["b"]);
        assert_eq!(evicted(&images, 20), ["b", "d"]);
        assert_eq!(evicted(&images, 0), ["b", "d", "a"]);
    }

    #[test]
    fn shared_content_counts_once_and_an_image_that_frees_nothing_stays() {
        assert_eq!(
            evicted(&[("ab", None), ("a", Some(1)), ("bc", Some(2))], 20),
            ["bc"]
        );
        assert_eq!(
            evicted(&[("a", Some(1)), ("a", Some(2)), ("b", Some(3))], 10),
            ["a", "a"]
        );
    }

    #[test]
    fn after_any_changes_the_sums_are_those_of_a_count_from_scratch() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut counts = ByteCounts::default();
        let mut images: HashMap<u8, (String, Option<i64>)> = HashMap::new();

        for _ in 0..2000 {
            let number = rng.u8(..12);
            let blobs: String = ('a'..='z').filter(|_| rng.u8(..12) == 0).collect();
            let idle_since = rng.bool().then(|| rng.i64(0..4));
            let image = format!("app:{number}").parse().unwrap();
            counts.set(&image, bytes(&blobs, idle_since));
            images.insert(number, (blobs, idle_since));

            let mut stored = BTreeSet::new();
            let mut protected = BTreeSet::new();
            for (blobs, idle_since) in images.values() {
                stored.extend(blobs.chars());
                if idle_since.is_none() {
                    protected.extend(blobs.chars());
                }
            }
            assert_eq!(counts.stored_bytes(), stored.len() as u64 * 10);
            assert_eq!(counts.protected_bytes(), protected.len() as u64 * 10);
        }
    }
}
