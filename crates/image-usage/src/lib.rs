//! Which images a cluster names and runs, for which workload, and with which pull secrets.
//!
//! Whatever names an image is first turned into a [pod](pods): the template of one of the
//! [`workloads`], or what is found in one of the custom [`resources`]. [`images`] then tells which
//! images that pod names, [`in_use`] which pods count, and [`owners`] whose they are.

pub mod failed_pull;
pub mod images;
pub mod in_use;
pub mod nodes;
pub mod owners;
pub mod placement;
pub mod pods;
pub mod resources;
pub mod workloads;
