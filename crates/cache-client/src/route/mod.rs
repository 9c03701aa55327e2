//! Which name a container pulls: its original, or that of the image cache's proxy.
//!
//! A rewritten name hides from the kubelet all that it knows under the original one: the node's own
//! copy, login, certificate authority and mirror. So no rewrite is final, and a pod that fails
//! under one name is moved to the other.
//!
//! The cache's webhook, its repair, its gauges and `kubectl kuik` all gather their [`Facts`] with
//! [`Observed`], and ask [`decide`]. Nothing here does I/O or reads the clock.

mod cover;
mod decide;
mod image;
mod moves;
mod observed;
mod parts;
mod scope;
mod settings;
#[cfg(test)]
mod tests;

pub use cover::{Cover, EXPLAIN_ANNOTATION, Explanation};
pub use decide::{Decision, Facts, Failure, Name, Obstacle, Occasion, Outlook, decide};
pub use image::{ImageFacts, NodeOnly, RegistryKey};
pub use moves::{Move, Moves};
pub use observed::{ImageKey, ListedPods, Observed, OtherPods, Placement, Subject, Webhook};
pub use parts::{CACHE_PODS_SELECTOR, OwnPod, Part, PartKey, Proxies, ROUTER_LEASE};
pub use scope::{Exclusion, Labels, Scope, WebhookSelectors, is_ci_job};
pub use settings::{OPERATOR_LABELS, RewritePolicy, SETTINGS_ANNOTATION, Settings};
