//! A node's container runtime: its images through [`cri`], what only [`containerd`] itself tells of
//! them, and the files that give it a mirror: containerd's [`hosts`], and those of [`crio`].
//!
//! This crate is internal to kuik. Its interface may change in any release.

pub mod containerd;
pub mod cri;
pub mod crio;
mod files;
pub mod hosts;
