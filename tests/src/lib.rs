//! A real control plane, real registries and kuik's own binaries on loopback, with the harness
//! playing the nodes. [`real`] runs the same scenarios on real nodes.

pub mod api;
pub mod balancer;
pub mod binaries;
pub mod bucket;
pub mod cache;
pub mod chaos;
mod cluster;
pub mod control_plane;
pub mod controller;
pub mod cosign;
pub mod differential;
pub mod ecr;
pub mod eraser;
pub mod front;
pub mod helm;
pub mod image;
mod kinds;
pub mod link;
mod local;
pub mod manual;
mod mode;
pub mod node;
pub mod objects;
pub mod peers;
pub mod pki;
pub mod real;
pub mod recovery;
pub mod registry;
pub mod sandbox;
pub mod situations;
mod stand_in;
pub mod story;
pub mod together;
pub mod tools;
pub mod tunnel;
mod wait;
pub mod webhook;
pub mod withdrawal;

use std::path::{Path, PathBuf};

pub use cluster::{Cluster, Power};
pub use local::{Installed, Local};
pub use mode::Mode;
pub use wait::{Verdict, consistently, eventually, eventually_within};

/// The name of each controller, as in `kustomize/base`.
pub const CONTROLLERS: [&str; 5] = [
    "image-cache",
    "tag-policy",
    "image-failover",
    "node-eraser",
    "remote-sync",
];

/// The root of the checkout.
pub fn workspace() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .ancestors()
        .nth(1)
        .unwrap_or(Path::new("."))
        .into()
}

/// Cargo's target directory.
pub fn target() -> PathBuf {
    workspace().join(std::env::var_os("CARGO_TARGET_DIR").unwrap_or("target".into()))
}
