//! The proxy on each node.
//!
//! It is an [`oci_serve::Server`] over a chain of two sources. The first relays each request to the
//! cache, which it reaches by [`CacheDial`]. The second, [`UpstreamSource`], stands in while the
//! cache is away. With [peers](crate::peers::node), other nodes help both. [`Withholding`] stands
//! before them all. The proxy stores nothing, but remembers [`RecentManifests`] for a moment.

mod address;
mod cache;
mod identity;
mod manifests;
pub mod mirror;
mod origins;
mod requests;
mod upstream;
mod withholding;

pub use self::{
    cache::CacheDial,
    manifests::RecentManifests,
    origins::{Counted, Origins},
    requests::Requests,
    upstream::UpstreamSource,
    withholding::Withholding,
};
