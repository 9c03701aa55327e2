//! Watch caches that keep only what a controller needs of each object, with an index over that.
//!
//! kube's reflector stores whole objects, which for pods is most of a controller's memory. Here a
//! function turns each object into a value, or passes it over. The price is that the cache must
//! [list again](Cache::relist) when that function would judge objects otherwise.
//!
//! ```
//! use controller_kit::watch::Cache;
//! use k8s_openapi::api::core::v1::Pod;
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() {
//! # let process = controller_kit::testing::offline_process();
//! // Of each pod, keep the name of its node, and find pods by that.
//! let nodes = Cache::indexed(|node: &String| vec![node.clone()]);
//! nodes.on_change(|key, _old, new| println!("{key} is on {new:?}"));
//! nodes.watch(&process, |pod: Pod| pod.spec?.node_name);
//!
//! assert_eq!(nodes.count(&"node-a".into()), 0);
//! # }
//! ```
//!
//! Readiness depends on each watch. The process is not ready before the first list is complete, and
//! stays ready if the API server goes away afterwards, so that it goes on serving what it knows.

mod cache;
mod feed;
mod key;
mod list;
mod start;
#[cfg(test)]
mod tests;

use std::fmt::Debug;

use kube::{Resource, core::ObjectMeta, runtime::watcher};
use serde::de::DeserializeOwned;

pub use self::{
    cache::Cache,
    key::Key,
    list::{list_if_installed, list_pages},
};

/// A kind that can be watched.
pub trait Watchable:
    Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + 'static
{
}

impl<K> Watchable for K where
    K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + 'static
{
}

/// Selects the one object of this name.
pub fn named(name: &str) -> watcher::Config {
    watcher::Config::default().fields(&format!("metadata.name={name}"))
}

/// Selects the pods that are bound to this node.
pub fn on_node(node: &str) -> watcher::Config {
    watcher::Config::default().fields(&format!("spec.nodeName={node}"))
}

/// Whether an object came, went, or was edited in more than its status.
///
/// Only the metadata is compared. An edit of the spec shows there as a new generation.
pub fn is_edited<K: Resource>(old: Option<&K>, new: Option<&K>) -> bool {
    let without_version = |object: &K| ObjectMeta {
        resource_version: None,
        ..object.meta().clone()
    };
    old.map(without_version) != new.map(without_version)
}
