//! Unpacks an archive of images into a temporary OCI layout.
//!
//! Docker 25 and later save such a layout. Earlier ones, crane's `pull` and skopeo's `docker-archive`
//! write only `manifest.json`, with no registry's manifest. One is then made, which has another digest.

use std::{
    fs::{self, File},
    io::{BufRead, BufReader, Read},
    path::Path,
};

use anyhow::{Context, ensure};
use flate2::bufread::MultiGzDecoder;
use kuik_core::{Digest, bounded::Limit};
use serde::Deserialize;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::layout::{Layout, read_file};

/// What an archive may unpack to.
const MAX_BYTES: u64 = 1 << 40;
const MAX_LIST: Limit = Limit::mebibytes(4);
const GZIP_START: [u8; 2] = [0x1f, 0x8b];
const ZSTD_START: [u8; 4] = [0x28, 0xb5, 0x2f, 0xfd];
const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";

/// One entry of `manifest.json`. Its paths are those of the archive.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct SavedImage {
    config: String,
    repo_tags: Option<Vec<String>>,
    layers: Vec<String>,
}

/// Gives the layout, and the directory that must outlive its use.
pub fn unpack(path: &Path) -> anyhow::Result<(Layout, TempDir)> {
    let scratch = tempfile::tempdir().context("cannot make a temporary directory")?;
    let unpacked = scratch.path().join("archive");
    let mut file = BufReader::new(
        File::open(path).with_context(|| format!("cannot read {}", path.display()))?,
    );
    let bytes: Box<dyn Read> = if file.fill_buf()?.starts_with(&GZIP_START) {
        Box::new(MultiGzDecoder::new(file))
    } else {
        Box::new(file)
    };
    let unpacking = tar::Archive::new(bytes.take(MAX_BYTES)).unpack(&unpacked);
    unpacking.with_context(|| {
        format!(
            "{} is neither a directory nor a whole tar archive",
            path.display()
        )
    })?;
    let unpacked = unpacked.canonicalize()?;
    refuse_links_out(&unpacked, &unpacked)?;

    if Layout::is_at(&unpacked) {
        return Ok((Layout::open(&unpacked)?, scratch));
    }
    let list = unpacked.join("manifest.json");
    ensure!(
        list.is_file(),
        "{} has neither an OCI layout nor a manifest.json",
        path.display()
    );
    let saved: Vec<SavedImage> =
        serde_json::from_slice(&read_file(&list, MAX_LIST)?).context("manifest.json is invalid")?;
    let mut layout = Layout::open_or_create(&scratch.path().join("layout"))?;
    for image in saved {
        add_image(&mut layout, &unpacked, image)?;
    }
    Ok((layout, scratch))
}

/// Docker links a layer that two images share. A link to anywhere else would put a file of this machine
/// into the cache.
fn refuse_links_out(directory: &Path, root: &Path) -> anyhow::Result<()> {
    for entry in fs::read_dir(directory)? {
        let entry = entry?;
        if entry.file_type()?.is_dir() {
            refuse_links_out(&entry.path(), root)?;
        } else {
            let stays_inside = entry
                .path()
                .canonicalize()
                .is_ok_and(|target| target.starts_with(root));
            ensure!(
                stays_inside,
                "the archive's {} is a link that leads out of it",
                entry.file_name().display()
            );
        }
    }
    Ok(())
}

fn add_image(layout: &mut Layout, root: &Path, image: SavedImage) -> anyhow::Result<()> {
    let mut config = add_blob(layout, root, &image.config)?;
    config["mediaType"] = json!("application/vnd.oci.image.config.v1+json");
    let layers = image
        .layers
        .iter()
        .map(|layer| add_blob(layout, root, layer));
    let layers: Vec<_> = layers.collect::<Result<_, _>>()?;
    let manifest =
        json!({"schemaVersion": 2, "mediaType": MANIFEST, "config": config, "layers": layers})
            .to_string();
    let digest = Digest::of(&manifest);
    fs::write(layout.path(&digest), &manifest)?;

    let descriptor = json!({"mediaType": MANIFEST, "digest": digest, "size": manifest.len()});
    let names = image.repo_tags.unwrap_or_default();
    if names.is_empty() {
        layout.list(descriptor.clone(), None);
    }
    for name in names {
        layout.list(descriptor.clone(), Some(&name));
    }
    Ok(())
}

/// Links a file of the archive into the layout, and describes it as a layer.
fn add_blob(layout: &Layout, root: &Path, name: &str) -> anyhow::Result<Value> {
    let path = root
        .join(name)
        .canonicalize()
        .ok()
        .filter(|path| path.starts_with(root));
    let path =
        path.with_context(|| format!("manifest.json names {name:?}, which the archive lacks"))?;
    let mut file = BufReader::with_capacity(1 << 20, File::open(&path)?);
    let compression = match file.fill_buf()? {
        start if start.starts_with(&GZIP_START) => "+gzip",
        start if start.starts_with(&ZSTD_START) => "+zstd",
        _ => "",
    };
    let mut hasher = Digest::of("").hasher();
    let mut size = 0;
    while let chunk @ [_, ..] = file.fill_buf()? {
        hasher.update(chunk);
        let length = chunk.len();
        size += length as u64;
        file.consume(length);
    }
    let digest = hasher.finish();
    let target = layout.path(&digest);
    if !target.exists() {
        fs::create_dir_all(target.parent().unwrap_or(root))?;
        fs::hard_link(&path, &target)?;
    }
    let media_type = format!("application/vnd.oci.image.layer.v1.tar{compression}");
    Ok(json!({"mediaType": media_type, "digest": digest, "size": size}))
}
