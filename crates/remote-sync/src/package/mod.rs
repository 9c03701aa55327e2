//! Turns an image, an artifact or a directory into objects, in the order that they are applied.
//!
//! [`pull`] or a directory gives [`Files`], and [`Package::parse`] reads the objects in those. A
//! [`Release`] is a package as one target gets it. Nothing is written to disk, and every step has a
//! limit.

mod download;
mod files;
mod hooks;
mod images;
mod kustomization;
pub mod marks;
mod namespace;
mod object;
mod packed;
mod parse;
mod release;
mod steps;
mod values;

pub use self::{
    download::{Error, parse_reference, pull},
    files::Files,
    hooks::{Hook, Occasion, Phase},
    images::Images,
    namespace::is_namespace_name,
    object::{Id, Object, Stage},
    parse::Package,
    release::{NamedRevision, Release, Revision, Variant},
    values::{Text, Texts, Values, is_value_name},
};
