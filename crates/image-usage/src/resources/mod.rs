//! The images that custom resources name.
//!
//! A resource is turned into the pods that it describes, so that whatever understands a workload's
//! template understands it too. A pod's spec is known by its shape, at any depth. [`Rules`] say
//! which kinds are read from a cluster, and which other fields of theirs hold an image.
//!
//! ```
//! use image_usage::{images, resources::Rules};
//!
//! let resource = serde_json::json!({
//!     "apiVersion": "postgresql.cnpg.io/v1",
//!     "kind": "Cluster",
//!     "spec": {"imageName": "postgres:18"},
//! });
//! let pods = Rules::shipped().pods_in(&resource);
//! let named = pods.iter().flat_map(images::named_by);
//! assert!(named.map(|image| image.written).eq(["postgres:18"]));
//! ```
//!
//! Those who look once use [`list`], and those who keep a cache use [`follow`].

mod follow;
mod kinds;
mod list;
mod object;
mod pods;
mod rules;
#[cfg(test)]
mod tests;

pub use self::{
    follow::follow,
    list::{Listing, Unread, list},
    rules::{RULES_NAME, RULES_NAMESPACE, Rules},
};
