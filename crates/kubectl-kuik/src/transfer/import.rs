//! Puts the images of a layout into the cache. The whole layout is checked before anything is sent.

use std::future::ready;

use anyhow::{Context, ensure};
use bytes::Bytes;
use cache_client::transfer::Link;
use futures::{StreamExt, TryStreamExt, stream};
use indicatif::ProgressBar;
use kube::api::ListParams;
use kuik_core::{
    names,
    record::{Record, Visibility},
    transfer::{IMAGE_PATH, IMPORTER, TransferHeader},
};
use oci_registry::{Child, Manifest};
use serde_json::json;
use tokio_util::io::ReaderStream;

use super::{
    archive,
    entries::{Entries, ListedImage},
    layout::{Extras, Layout},
};
use crate::{
    cache::{self, CachedImages, Goal, Outcome, Retention},
    cluster::Cluster,
    flags::ImportFlags,
    output::{self, Finding},
};

const CHUNK_BYTES: usize = 256 << 10;

pub async fn import(cluster: &Cluster, flags: &ImportFlags) -> anyhow::Result<Finding> {
    let (layout, _scratch) = if flags.path.is_file() {
        archive::unpack(&flags.path).map(|(layout, scratch)| (layout, Some(scratch)))?
    } else {
        (Layout::open(&flags.path)?, None)
    };
    let entries = Entries::read(&layout)?;
    let mut headers = Vec::new();
    for listed in entries.choose(&flags.images)? {
        let context = format!("cannot import {}", listed.image);
        headers.push(
            pack(&layout, &entries, listed, flags)
                .await
                .context(context)?,
        );
    }

    let link = Link::open(&cluster.client, &cluster.config, IMPORTER).await?;
    let objects = CachedImages::list(cluster, &ListParams::default()).await?;
    let retention = if flags.no_retain {
        Retention::AsItIs
    } else {
        Retention::Retain
    };
    // A caller who may not list withdrawals gets the cache's own refusal instead.
    let withdrawals = cluster.withdrawals_if_allowed().await?;
    let total_bytes = headers.iter().map(|header| header.record.size()).sum();
    let bar = output::byte_progress("importing", total_bytes);
    let mut outcomes = Vec::new();
    for header in &headers {
        let image = &header.record.image;
        let written = image.to_string();
        if let Some(withdrawal) = withdrawals.of_record(&header.record) {
            let name = names::candidates(&written).remove(0);
            let mut outcome = Outcome::new(name, &written, "imported");
            outcome.fail(withdrawal.to_string());
            outcomes.push(outcome);
            continue;
        }
        // The object comes first, since the cache collects an image that nothing names.
        let name = objects.add(&written, image, retention).await?;
        let body = request_body(&layout, header, bar.clone());
        link.post(IMAGE_PATH, body)
            .await
            .with_context(|| format!("cannot import {image}"))?;
        outcomes.push(Outcome::new(name, &written, "imported"));
    }
    bar.finish_and_clear();
    cache::finish(cluster, outcomes, Goal::Imported, &flags.wait).await
}

/// Describes an image by what the layout has of it.
async fn pack(
    layout: &Layout,
    entries: &Entries,
    listed: ListedImage,
    flags: &ImportFlags,
) -> anyhow::Result<TransferHeader> {
    ensure!(
        flags.public || listed.extras.is_some(),
        "the layout does not say who may pull it; pass --public to let every pod"
    );

    let mut record = Record::new(listed.image, listed.root.clone(), jiff::Timestamp::now());
    let root = layout.manifest(&listed.root, listed.media_type.as_deref())?;
    add_tree(&mut record, layout, root).await?;
    ensure!(
        !record.blobs.is_empty(),
        "the layout has it for no platform"
    );
    let extras = listed.extras.unwrap_or_else(|| Extras {
        attached: entries.attached_to(&Vec::from_iter(record.manifests.keys().cloned())),
        ..Extras::default()
    });
    for attached in extras.attached.roots() {
        add_tree(&mut record, layout, layout.manifest(&attached, None)?).await?;
    }
    for (digest, size) in record.content() {
        ensure!(
            layout.size(digest) == Some(size),
            "{} is missing, or not of {size} bytes",
            layout.path(digest).display()
        );
    }

    record.visibility = if flags.public {
        Visibility::Public
    } else {
        extras.visibility
    };
    record.source = extras.source;
    record.attached = extras.attached;
    Ok(TransferHeader {
        record,
        grants: extras.grants,
    })
}

/// Records a manifest and all below it. An index may lack some of its platforms.
async fn add_tree(record: &mut Record, layout: &Layout, root: Manifest) -> anyhow::Result<()> {
    let is_present = |child: &Child| layout.size(&child.descriptor.digest).is_some();
    let choose = |children: Vec<Child>| children.into_iter().partition(is_present);
    let read = |Child { descriptor, .. }| {
        let manifest = layout.manifest(&descriptor.digest, Some(&descriptor.media_type));
        ready(manifest.map(Some))
    };
    oci_registry::gather(record, root, choose, read).await?;
    Ok(())
}

/// The header as one line of JSON, and then the bytes of its content in the record's order.
fn request_body(layout: &Layout, header: &TransferHeader, bar: ProgressBar) -> reqwest::Body {
    let head = Bytes::from(format!("{}\n", json!(header)));
    let paths: Vec<_> = header
        .record
        .content()
        .map(|(digest, _)| layout.path(digest))
        .collect();
    let content = stream::iter(paths)
        .then(tokio::fs::File::open)
        .map_ok(|file| ReaderStream::with_capacity(file, CHUNK_BYTES))
        .try_flatten()
        .inspect_ok(move |chunk| bar.inc(chunk.len() as u64));
    reqwest::Body::wrap_stream(stream::iter([Ok(head)]).chain(content))
}
