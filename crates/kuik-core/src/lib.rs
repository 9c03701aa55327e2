//! The vocabulary that kuik's controllers share: custom resources, image references, names and
//! durations.
//!
//! Nothing here opens a file or a socket, or reads the clock. Text from outside is parsed into
//! types once, and those are then safe in a URL, a path or a selector.
//!
//! ```
//! use kuik_core::{ImageRef, names, rewrite::Proxy};
//!
//! let image: ImageRef = "nginx:1.27".parse()?;
//! assert_eq!(image.repo().registry(), "docker.io");
//! assert_eq!(image.repo().path(), "library/nginx");
//!
//! // This is the name of its CachedImage, and the name that a pod pulls it by.
//! assert_eq!(names::candidates(&image.to_string())[0], "docker.io-library-nginx-1.27");
//! assert_eq!(Proxy::new(7439).rewrite("nginx:1.27").unwrap(), "localhost:7439/nginx:1.27");
//! # Ok::<(), kuik_core::InvalidReference>(())
//! ```

pub mod api;
pub mod bounded;
pub mod conditions;
pub mod content;
mod digest;
pub mod duration;
pub mod equivalence;
pub mod expiring;
pub mod failure;
mod image;
pub mod mirror_tags;
pub mod names;
pub mod pattern;
mod platform;
pub mod probe;
pub mod record;
pub mod rewrite;
pub mod selector;
pub mod text;
pub mod transfer;
pub mod yaml;

pub use digest::{Digest, Hasher, InvalidDigest};
pub use image::{ImageRef, InvalidReference, Reference, Repo, is_loopback_host, is_tag};
pub use platform::{InvalidPlatform, Platform};

/// Implements serde for a type through its `Display` and `FromStr`.
macro_rules! serde_as_text {
    ($type:ty) => {
        impl serde::Serialize for $type {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        impl<'de> serde::Deserialize<'de> for $type {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                String::deserialize(deserializer)?
                    .parse()
                    .map_err(serde::de::Error::custom)
            }
        }
    };
}
use serde_as_text;

/// A quick property-test configuration that tries the same cases on every run.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config {
        rng_seed: RngSeed::Fixed(7439),
        failure_persistence: None,
        ..Config::default()
    }
}
