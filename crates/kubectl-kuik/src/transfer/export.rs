//! Writes cached images to a layout. Content that the layout has already is not fetched again.

use std::{collections::BTreeSet, io::Write};

use anyhow::{Context, ensure};
use bytesize::ByteSize;
use cache_client::transfer::Link;
use indicatif::ProgressBar;
use kuik_core::{
    Digest, ImageRef,
    record::Record,
    text::some_of,
    transfer::{CONTENT_PATH, EXPORTER, IMAGE_PATH, TransferHeader},
};
use serde::Serialize;
use serde_json::json;

use super::layout::Layout;
use crate::{
    cache::{CachedImages, used_in_named_namespace},
    cluster::Cluster,
    flags::ExportFlags,
    output::{self, Finding, Table, Width},
};

#[derive(Serialize)]
struct Exported {
    image: ImageRef,
    digest: Digest,
    size: u64,
}

pub async fn export(cluster: &Cluster, flags: &ExportFlags) -> anyhow::Result<Finding> {
    let link = Link::open(&cluster.client, &cluster.config, EXPORTER).await?;
    // Every image is looked up before anything is written, so a wrong name leaves no directory.
    let mut headers: Vec<TransferHeader> = Vec::new();
    let Selection { images, uncached } = select(cluster, flags).await?;
    for image in images {
        let reply = link
            .get(IMAGE_PATH, &[("image", &image.to_string())])
            .await?;
        headers.push(reply.json().await?);
    }

    let mut layout = Layout::open_or_create(&flags.directory)?;
    let total_bytes = headers.iter().map(|header| header.record.size()).sum();
    let bar = output::byte_progress("exporting", total_bytes);
    let mut items = Vec::new();
    for header in headers {
        let record = &header.record;
        download_missing(&link, &layout, record, &bar)
            .await
            .with_context(|| format!("cannot export {}", record.image))?;
        warn_of_missing_platforms(record, &bar);
        items.push(Exported {
            image: record.image.clone(),
            digest: record.root.clone(),
            size: record.size(),
        });
        layout.add(header)?;
    }
    bar.finish_and_clear();

    output::show(cluster.format, &json!({"items": items}), |width| {
        for_people(&items, width)
    })?;
    if !uncached.is_empty() {
        let names = some_of(&uncached, 20);
        eprintln!("warning: in use, but not cached and so not exported: {names}");
    }
    Ok(Finding::fine_if(uncached.is_empty()))
}

struct Selection {
    images: BTreeSet<ImageRef>,
    /// What the namespace of `-n` uses, and the cache lacks.
    uncached: Vec<ImageRef>,
}

/// The images that were named, or else all that are ready and that `-n` and `-l` leave.
async fn select(cluster: &Cluster, flags: &ExportFlags) -> anyhow::Result<Selection> {
    let has_selector = cluster.selected.label_selector.is_some();
    if !flags.images.is_empty() {
        ensure!(
            cluster.named_scope().is_none() && !has_selector,
            "name images, or select them with -n and -l, but not both"
        );
        return Ok(Selection {
            images: flags.images.iter().map(ImageRef::pulled).collect(),
            uncached: Vec::new(),
        });
    }

    let objects = CachedImages::list(cluster, &cluster.selected).await?;
    let mut images: BTreeSet<_> = objects.ready_images().cloned().collect();
    let mut uncached = Vec::new();
    if let Some(used) = used_in_named_namespace(cluster).await? {
        if !has_selector {
            uncached.extend(used.difference(&images).cloned());
        }
        images.retain(|image| used.contains(image));
    }
    ensure!(
        !images.is_empty(),
        "no image is cached, or none is selected"
    );
    Ok(Selection { images, uncached })
}

async fn download_missing(
    link: &Link,
    layout: &Layout,
    record: &Record,
    bar: &ProgressBar,
) -> anyhow::Result<()> {
    let image = record.image.to_string();
    for (digest, size) in record.content() {
        if layout.size(digest) == Some(size) {
            bar.inc(size);
            continue;
        }
        let query = [("image", image.as_str()), ("digest", digest.as_str())];
        let mut reply = link.get(CONTENT_PATH, &query).await?;
        let mut file = layout.temporary_file()?;
        let mut hasher = digest.hasher();
        while let Some(chunk) = reply.chunk().await? {
            hasher.update(&chunk);
            file.write_all(&chunk)?;
            bar.inc(chunk.len() as u64);
        }
        ensure!(
            hasher.finish() == *digest,
            "the cache's copy of {digest} is damaged"
        );
        layout.add_content(file, digest)?;
    }
    Ok(())
}

fn warn_of_missing_platforms(record: &Record, bar: &ProgressBar) {
    let platforms: Vec<_> = record.skipped.values().flatten().collect();
    if !platforms.is_empty() {
        let platforms = output::printable(&some_of(platforms, 8));
        bar.suspend(|| eprintln!("warning: {} is cached without {platforms}", record.image));
    }
}

fn for_people(items: &[Exported], width: Width) -> String {
    let mut table = Table::new(["EXPORTED", "SIZE", "DIGEST"]);
    if width == Width::Normal {
        table.hide(&["DIGEST"]);
    }
    for item in items {
        table.push([
            item.image.to_string(),
            ByteSize(item.size).to_string(),
            item.digest.to_string(),
        ]);
    }
    table.to_text()
}
