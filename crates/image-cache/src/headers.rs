//! The headers that the cache adds to a reply, for the proxy's metrics and for people with curl.

/// Says [`HIT`] or [`MISS`].
pub const CACHE: &str = "kuik-cache";
/// The reply came from the store.
pub const HIT: &str = "hit";
/// The reply needed upstream.
pub const MISS: &str = "miss";

/// Names the registry that the request was taken to mean.
pub const REGISTRY: &str = "kuik-registry";

/// Is on a manifest that anyone may have by its digest, without a word from its registry.
pub const PUBLIC: &str = "kuik-public";
