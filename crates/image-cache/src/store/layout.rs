//! The store's format: which files it has, and what they are called.
//!
//! ```text
//! kuik-store.json          {"format":1}
//! blobs/<algorithm>/<hex>  manifests, configurations and layers, each whole and verified
//! images/<hex>.json        a record for each whole image, named by the SHA-256 of its reference
//! grants/<name>            an empty file for each credential that upstream accepts, and for each
//!                          digest that it has shown to one
//! ```

use anyhow::{Context, ensure};
use kuik_core::{Digest, ImageRef};
use serde::Deserialize;

const FORMAT: u32 = 1;
pub const MARKER: &str = "kuik-store.json";
pub const BLOB_DIRECTORIES: [&str; 2] = ["blobs/sha256", "blobs/sha512"];
pub const IMAGES: &str = "images";
pub const GRANTS: &str = "grants";

/// A file in a directory.
pub struct ListedFile {
    pub name: String,
    pub size: u64,
    /// Changes when the file is written again.
    pub version: String,
}

pub fn blob_key(digest: &Digest) -> String {
    format!("blobs/{}/{}", digest.algorithm(), digest.hex())
}

pub fn record_name(image: &ImageRef) -> String {
    format!("{}.json", Digest::of(image.to_string()).hex())
}

pub fn record_key(image: &ImageRef) -> String {
    format!("{IMAGES}/{}", record_name(image))
}

/// The content of the marker file, which states the store's format.
pub fn marker() -> String {
    format!("{{\"format\":{FORMAT}}}\n")
}

pub fn check_marker(json: &[u8]) -> anyhow::Result<()> {
    #[derive(Deserialize)]
    struct Marker {
        format: u32,
    }

    let Marker { format } =
        serde_json::from_slice(json).with_context(|| format!("{MARKER} is unreadable"))?;
    ensure!(
        format == FORMAT,
        "it has format {format}, and this version reads format {FORMAT}; upgrade kuik"
    );
    Ok(())
}
