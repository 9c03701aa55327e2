//! Finds the signatures and attestations of an image, and copies them.

use std::collections::BTreeSet;

use kuik_core::{Digest, api::failover::ImageCopy, record::Attached};
use oci_registry::{
    Finding, Manifest, OCI_INDEX, Referrers,
    attachments::{self, MAX_REFERRERS, is_answered_with_subject, list_tag},
};
use serde_json::{Value, json};

use super::{destination::Mirror, error::FillError, origin::Origin};

/// What is attached to any of an image's `manifests`, which include its `root`.
pub async fn find(
    origin: &Origin,
    root: &Digest,
    manifests: &[Digest],
) -> Result<Attached, FillError> {
    let upstream = match origin {
        Origin::Registry(upstream) => &**upstream,
        Origin::Cache(cached) => return Ok(cached.record.attached.only_of(manifests)),
    };
    let discovery = attachments::discover(upstream, root, manifests, &Attached::default()).await;
    if let Some(error) = discovery.unsettled {
        return Err(FillError::Read(error));
    }
    if !discovery.attached.left_out.is_empty() {
        return Err(FillError::Limit(format!(
            "{root} has more than the limit of {MAX_REFERRERS} referrers"
        )));
    }
    Ok(discovery.attached)
}

/// Gives the mirror all of `attached`, and notes each tag with `record`. One attachment that fails
/// keeps no other from being copied.
pub async fn copy(
    mirror: &Mirror<'_>,
    origin: &Origin,
    attached: Attached,
    record: &ImageCopy,
) -> Result<(), FillError> {
    let mut outcomes = Vec::new();
    for (subject, descriptors) in attached.referrers {
        // A list under a tag is copied below, byte for byte and with all that it names.
        if !attached.tags.contains_key(&list_tag(&subject)) {
            outcomes.push(copy_referrers(mirror, origin, &subject, descriptors, record).await);
        }
    }
    for (tag, digest) in &attached.tags {
        let copying = async {
            let manifest = origin.manifest(digest).await.map_err(FillError::Read)?;
            mirror.push_content(origin, &manifest).await?;
            write_tag(mirror, tag, &manifest, record).await
        };
        outcomes.push(copying.await);
    }
    outcomes.into_iter().collect()
}

async fn copy_referrers(
    mirror: &Mirror<'_>,
    origin: &Origin,
    subject: &Digest,
    mut descriptors: Vec<Value>,
    record: &ImageCopy,
) -> Result<(), FillError> {
    let digests: BTreeSet<Digest> = descriptors.iter().filter_map(Attached::digest).collect();
    for digest in &digests {
        let manifest = origin.manifest(digest).await.map_err(FillError::Read)?;
        mirror.push_content(origin, &manifest).await?;
        mirror.push_by_digest(&manifest).await?;
    }
    match mirror.remote().await?.find_referrers(subject).await {
        Referrers::Listed(_) => return Ok(()),
        Referrers::Unknown(error) => return Err(FillError::Write(error)),
        Referrers::NoApi(_) => {}
    }

    // Where a registry does not list referrers, clients read an index under this tag.
    descriptors.sort_by_cached_key(Attached::digest);
    let index = json!({"schemaVersion": 2, "mediaType": OCI_INDEX, "manifests": descriptors});
    let bytes = index.to_string();
    let index = Manifest::parse(Digest::of(&bytes), None, bytes.into()).map_err(FillError::Read)?;
    write_tag(mirror, &list_tag(subject), &index, record).await
}

/// GitLab answers a list's tag with the image that the list is about, so the tag seems to be taken.
/// The usual advice, to delete that tag, would be wrong there, so that case gets an error of its own.
async fn write_tag(
    mirror: &Mirror<'_>,
    tag: &str,
    manifest: &Manifest,
    record: &ImageCopy,
) -> Result<(), FillError> {
    let name = mirror.named(tag);
    let Err(error) = mirror.write_tag(&name, manifest, record).await else {
        return Ok(());
    };
    match mirror.remote().await?.find(&name.reference()).await {
        Finding::Present(found) if is_answered_with_subject(tag, &found) => {
            Err(FillError::ListNotKept { tag: tag.into() })
        }
        _ => Err(error),
    }
}
