//! A node's container runtime: its images through [`cri`], what only [`containerd`] itself tells of
//! them, and containerd's registry [`hosts`].
//!
//! This crate is internal to kuik. Its interface may change in any release.

pub mod containerd;
pub mod cri;
pub mod hosts;
