//! Finds the signatures and attestations of an image, and copies them.

use std::collections::{BTreeMap, BTreeSet};

use kuik_core::{
    Digest, Reference,
    api::failover::ImageCopy,
    record::{Attached, TAG_SUFFIXES},
};
use oci_registry::{Error, Finding, Manifest, OCI_INDEX, Referrers, Remote};
use serde_json::{Value, json};

use super::{destination::Mirror, error::FillError, origin::Origin};

/// The image and this many of its manifests in all are asked about.
const MAX_SUBJECTS: usize = 32;
const MAX_REFERRERS: usize = 64;

/// The tags under which something is attached to `subject`. This sends only HEADs.
pub async fn tags_of(remote: &Remote, subject: &Digest) -> Result<BTreeMap<String, Digest>, Error> {
    let mut tags = BTreeMap::new();
    for suffix in TAG_SUFFIXES {
        let tag = Attached::tag(subject, suffix);
        match remote.find(&Reference::Tag(tag.as_str().into())).await {
            // GitLab takes such a tag for the digest that it spells, and answers with the image.
            Finding::Present(digest) if digest == *subject => {}
            Finding::Present(digest) => {
                tags.insert(tag, digest);
            }
            // Some registries refuse every tag that they lack.
            Finding::Unknown(error) if !error.is_refusal() => return Err(error),
            Finding::Unknown(_) | Finding::Absent(_) => {}
        }
    }
    Ok(tags)
}

/// What is attached to any of an image's manifests, of which the first is its root.
pub async fn find(origin: &Origin, manifests: &[Digest]) -> Result<Attached, FillError> {
    let remote = match origin {
        Origin::Registry { remote, .. } => remote,
        Origin::Cache(cached) => return Ok(only_of(&cached.record.attached, manifests)),
    };
    let mut attached = Attached::default();
    for subject in manifests.iter().take(MAX_SUBJECTS) {
        let (tags, referrers) = tokio::join!(tags_of(remote, subject), remote.referrers(subject));
        attached.tags.extend(tags.map_err(FillError::Read)?);
        let referrers = referrers.map_err(FillError::Read)?.unwrap_or_default();
        if referrers.len() > MAX_REFERRERS {
            return Err(FillError::Limit(format!(
                "{subject} has more than the limit of {MAX_REFERRERS} referrers"
            )));
        }
        if !referrers.is_empty() {
            attached.referrers.insert(subject.clone(), referrers);
        }
    }
    Ok(attached)
}

fn only_of(all: &Attached, subjects: &[Digest]) -> Attached {
    let mut attached = all.clone();
    attached
        .tags
        .retain(|tag, _| Attached::subject(tag).is_some_and(|subject| subjects.contains(&subject)));
    attached
        .referrers
        .retain(|subject, _| subjects.contains(subject));
    attached
}

/// Gives the mirror all of `attached`, and notes each tag with `record`. One attachment that fails
/// keeps no other from being copied.
pub async fn copy(
    mirror: &Mirror<'_>,
    origin: &Origin,
    mut attached: Attached,
    record: &ImageCopy,
) -> Result<(), FillError> {
    let mut outcomes = Vec::new();
    for (subject, descriptors) in attached.referrers {
        // The list that the registry has just given is newer than one under a tag.
        attached.tags.remove(&Attached::tag(&subject, ""));
        outcomes.push(copy_referrers(mirror, origin, &subject, descriptors, record).await);
    }
    for (tag, digest) in &attached.tags {
        let copying = async {
            let manifest = origin.manifest(digest).await.map_err(FillError::Read)?;
            mirror.push_content(origin, &manifest).await?;
            mirror
                .write_tag(&mirror.named(tag), &manifest, record)
                .await
        };
        outcomes.push(copying.await.map(drop));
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
    let name = mirror.named(&Attached::tag(subject, ""));
    mirror.write_tag(&name, &index, record).await.map(drop)
}
