//! `kubectl kuik export` and `import`: moves cached images to and from an OCI layout on disk.

mod archive;
mod entries;
mod export;
mod import;
mod layout;

pub use self::{export::export, import::import};
