//! The cache's side of peers. The cache follows every node in a [`Directory`], and so can tell a
//! proxy whom to ask.

mod directory;
pub mod fill_plan;
pub mod pull_ahead;
pub mod scheduler;
mod stranded_nodes;

pub use self::{
    directory::{Directory, NodeEntry},
    stranded_nodes::StrandedNodes,
};
