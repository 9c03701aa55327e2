//! The store's format: which files it has, and what they are called.
//!
//! ```text
//! kuik-store.json          {"format":1}
//! blobs/<algorithm>/<hex>  manifests, configurations and layers, each whole and verified
//! images/<hex>.json        a record for each whole image, named by the SHA-256 of its reference
//! grants/<name>            an empty file for each credential that upstream accepts, and for each
//!                          digest that it has shown to one
//! garbage/<name>.json      the record of an image whose content may be deleted, named by the reason
//! clusters/<id>            a file for each cluster that uses the store
//! holds/<hex>-<id>         the CachedImages that one cluster has for one image
//! withdrawals/<hex>-<id>   a withdrawal that one cluster has made
//! partial/<name>           the start of a large blob, in a directory only
//! ```
//!
//! A store without the last five is whole. A release that does not know them passes over them.

use anyhow::{Context, ensure};
use kuik_core::{Digest, ImageRef};
use serde::Deserialize;

const FORMAT: u32 = 1;
pub const MARKER: &str = "kuik-store.json";
pub const BLOB_DIRECTORIES: [&str; 2] = ["blobs/sha256", "blobs/sha512"];
pub const IMAGES: &str = "images";
pub const GRANTS: &str = "grants";
pub const GARBAGE: &str = "garbage";
pub const CLUSTERS: &str = "clusters";
pub const HOLDS: &str = "holds";
pub const WITHDRAWALS: &str = "withdrawals";
pub const PARTIAL: &str = "partial";
/// The length of a SHA-256 in hex.
pub const HEX_LEN: usize = 64;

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

/// What stands for an image in the names of its files.
pub fn name_hash(image: &ImageRef) -> String {
    Digest::of(image.to_string()).hex().into()
}

/// A whole SHA-512 would make a file's name too long.
pub fn short_hex(digest: &Digest) -> &str {
    &digest.hex()[..HEX_LEN]
}

pub fn record_name(image: &ImageRef) -> String {
    format!("{}.json", name_hash(image))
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
