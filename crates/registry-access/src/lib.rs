//! How a controller reaches registries: by which flags, with which of the cluster's Secrets, and
//! with which metrics. The client itself is `oci-registry`, which knows nothing of Kubernetes.

#[cfg(feature = "cloud")]
pub mod clouds;
mod flags;
mod metrics;
pub mod pull_secrets;
pub mod trust;

pub use flags::RegistryFlags;
