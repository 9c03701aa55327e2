//! The name of an empty image that the cache serves by itself, for `kubectl kuik doctor`.
//!
//! Its registry cannot exist, so a node that has pulled it has come through its proxy to the cache.

/// A host under the top-level domain that is reserved for names which never resolve.
pub const REGISTRY: &str = "probe.kuik.invalid";

/// The architectures that there is an image for. Each is a tag.
pub const ARCHITECTURES: [&str; 6] = ["amd64", "arm64", "arm", "ppc64le", "riscv64", "s390x"];

/// Their repository.
pub const REPOSITORY: &str = "probe.kuik.invalid/doctor";

/// The image for the nodes of one architecture.
pub fn image(architecture: &str) -> String {
    format!("{REPOSITORY}:{architecture}")
}
