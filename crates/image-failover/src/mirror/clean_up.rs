//! Deletes the copies that nothing has used for long.
//!
//! A registry deletes a manifest together with every tag of it. So a manifest goes only if each of
//! its tags is one of ours that has expired, and no index that stays lists it.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kuik_core::{
    Digest, ImageRef, Reference, Repo,
    api::failover::ImageCopy,
    mirror_tags::{is_mark, pinned_tag},
};
use oci_registry::{Content, Error, MAX_NESTING, attachments::is_answered_with_subject};

use super::{destination::Mirror, error::FillError, ownership, records::Records};
use crate::usage::{Needed, Uses};

/// Every tag is read before anything is deleted, so a repository with more is not cleaned up.
const MAX_TAGS: usize = 2000;

pub type Copies = BTreeMap<ImageRef, ImageCopy>;

/// Notes in each record since when it has been unused, or that it is in use again.
pub fn note_uses(records: &Records<'_>, uses: &Uses) -> Result<(), FillError> {
    let copies = records.all();
    if copies.is_empty() {
        return Ok(());
    }
    let in_use = in_use(&copies, &needed(records, uses, &copies));
    for (name, mut copy) in copies {
        if in_use.contains(&name) {
            copy.unused_since = None;
        } else {
            copy.unused_since.get_or_insert(Time(Timestamp::now()));
        }
        records.set(&name, &copy)?;
    }
    Ok(())
}

/// What the cluster needs of the repository, under its own name or an equivalent one.
fn needed(records: &Records<'_>, uses: &Uses, copies: &Copies) -> Needed {
    let mut repos: BTreeSet<Repo> = copies
        .values()
        .filter_map(|copy| copy.from.parse().ok())
        .collect();
    repos.insert(records.repo.clone());
    for repo in repos.clone() {
        let image = repo.image(Reference::Tag("any".into()));
        let alternates = records.source.lists.alternates(&image).into_iter();
        repos.extend(alternates.map(|alternate| alternate.image.repo().clone()));
    }
    uses.needed_in(&repos)
}

fn digests_of(copy: &ImageCopy) -> impl Iterator<Item = Digest> {
    let noted = copy.digest.iter().chain(&copy.pending);
    noted.filter_map(|digest| digest.parse().ok())
}

/// The copies that are named, those with the same content, and the signatures of all these.
fn in_use(copies: &Copies, needed: &Needed) -> BTreeSet<ImageRef> {
    let mut tags = needed.tags.clone();
    tags.extend(needed.digests.iter().map(pinned_tag));
    let is_named = |name: &ImageRef| name.tag().is_some_and(|tag| tags.contains(tag));

    let mut digests = needed.digests.clone();
    for (_, copy) in copies.iter().filter(|(name, _)| is_named(name)) {
        digests.extend(digests_of(copy));
    }
    let is_in_use = |name: &ImageRef, copy: &ImageCopy| {
        let subject = copy
            .attached_to
            .iter()
            .filter_map(|digest| digest.parse().ok());
        is_named(name)
            || digests_of(copy)
                .chain(subject)
                .any(|digest| digests.contains(&digest))
    };
    copies
        .iter()
        .filter(|(name, copy)| is_in_use(name, copy))
        .map(|(name, _)| name.clone())
        .collect()
}

/// The copies that may go now, and how long it is until the next one may.
fn expired(copies: &Copies, retention: Duration, now: Timestamp) -> (Copies, Option<Duration>) {
    let time_left = |copy: &ImageCopy| {
        let unused_for = now.duration_since(copy.unused_since.as_ref()?.0);
        Some(retention.saturating_sub(unused_for.try_into().unwrap_or_default()))
    };
    let is_due = |copy: &ImageCopy| time_left(copy) == Some(Duration::ZERO);
    let staying: BTreeSet<String> = copies
        .values()
        .filter(|copy| !is_due(copy))
        .flat_map(digests_of)
        .map(|digest| digest.to_string())
        .collect();

    // A copy waits for the other tags of its content, and a signature for its image.
    let mut expired = copies.clone();
    expired.retain(|_, copy| {
        let mut ties = copy
            .digest
            .iter()
            .chain(&copy.pending)
            .chain(&copy.attached_to);
        is_due(copy) && !ties.any(|digest| staying.contains(digest))
    });
    let waits = copies.values().filter_map(time_left);
    (expired, waits.filter(|wait| !wait.is_zero()).min())
}

/// Gives the time until the next copy expires.
pub async fn delete_expired(
    mirror: &Mirror<'_>,
    uses: &Uses,
    retention: Duration,
) -> Result<Option<Duration>, FillError> {
    let records = mirror.records;
    let (due, next) = expired(&records.all(), retention, Timestamp::now());
    if due.is_empty() {
        return Ok(next);
    }
    let held = held_by_other_tags(mirror, &due).await?;

    // Signatures come last, so that no image is left without its own if this is cut short.
    let mut due: Vec<_> = due.into_iter().collect();
    due.sort_by_key(|(_, copy)| copy.attached_to.is_some());
    for (name, copy) in due {
        // Reading the tags has taken time, in which a pod may have come.
        note_uses(records, uses)?;
        let (still_due, _) = expired(&records.all(), retention, Timestamp::now());
        if !still_due.contains_key(&name) || !records.is_spec_current() {
            continue;
        }
        let subject = copy
            .attached_to
            .as_deref()
            .and_then(|digest| digest.parse().ok());
        let is_held = |digest: &Digest| {
            held.contains(digest)
                || subject
                    .as_ref()
                    .is_some_and(|subject| held.contains(subject))
        };
        // What someone else has replaced, or relies on, is theirs from now on.
        if let Some(found) = mirror.look_up(&name.reference()).await?
            && ownership::is_ours(Some(&copy), &found)
            && !is_held(&found)
        {
            mirror.delete(&found).await?;
            mirror.shared.counters.deletions.inc();
            tracing::info!("deleted {name}, which was unused for {retention:?}");
        }
        records.forget(&name)?;
    }
    Ok(next)
}

/// The manifests that a tag which stays stands for, or lists in its index.
pub async fn held_by_other_tags(
    mirror: &Mirror<'_>,
    due: &Copies,
) -> Result<BTreeSet<Digest>, FillError> {
    let remote = mirror.remote().await?;
    let mut level = Vec::new();
    for tag in &list_tags(mirror).await? {
        let name = mirror.named(tag);
        if let Some(found) = mirror.look_up(&name.reference()).await?
            && !ownership::is_ours(due.get(&name), &found)
        {
            let is_own_list =
                is_answered_with_subject(tag, &found) && mirror.records.get(&name).is_some();
            if !is_own_list {
                level.push(found);
            }
        }
    }
    let mut held: BTreeSet<Digest> = level.iter().cloned().collect();
    for _ in 0..MAX_NESTING {
        for digest in std::mem::take(&mut level) {
            let manifest = remote.manifest(&Reference::Digest(digest)).await;
            let Content::Index(children) = manifest.map_err(FillError::Write)?.content else {
                continue;
            };
            for child in children.into_iter().map(|child| child.descriptor) {
                let is_index =
                    child.media_type.contains("index") || child.media_type.contains("list");
                if held.insert(child.digest.clone()) && is_index {
                    level.push(child.digest);
                }
            }
        }
    }
    Ok(held)
}

/// A list that lacks one of our own tags may lack those of others too, so it is an error. Marks
/// are left out, since they go with their manifest.
async fn list_tags(mirror: &Mirror<'_>) -> Result<BTreeSet<String>, FillError> {
    let mut tags = BTreeSet::new();
    let add = |tag: &str| {
        if tags.len() <= MAX_TAGS && kuik_core::is_tag(tag) && !is_mark(tag) {
            tags.insert(tag.to_owned());
        }
    };
    match mirror.remote().await?.tags(add).await {
        Ok(()) | Err(Error::NotFound { .. }) => {}
        Err(error) => return Err(FillError::Write(error)),
    }
    if tags.len() > MAX_TAGS {
        return Err(FillError::Limit(format!(
            "it has more than {MAX_TAGS} tags, which is the limit of the clean-up"
        )));
    }
    for name in mirror.records.all().keys() {
        if let Some(tag) = name.tag()
            && !tags.contains(tag)
            && mirror.look_up(&name.reference()).await?.is_some()
        {
            let cause = format!("its list of tags lacks {tag}, which exists");
            return Err(FillError::Write(Error::Invalid(cause)));
        }
    }
    Ok(tags)
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOUR: Duration = Duration::from_secs(3600);

    /// Each copy is a tag, the content that it has, and the hour since which it has been unused.
    fn copies(copies: &[(&str, &str, Option<u32>)]) -> Copies {
        let copy = |(tag, content, unused_since): &(&str, &str, Option<u32>)| {
            let record = ImageCopy {
                digest: Some(Digest::of(content).to_string()),
                attached_to: content
                    .strip_suffix(".sig")
                    .map(|image| Digest::of(image).to_string()),
                unused_since: unused_since.map(|hour| Time(Timestamp::UNIX_EPOCH + HOUR * hour)),
                ..ImageCopy::default()
            };
            (format!("m.example/app:{tag}").parse().unwrap(), record)
        };
        copies.iter().map(copy).collect()
    }

    fn tags<'a>(names: impl IntoIterator<Item = &'a ImageRef>) -> Vec<&'a str> {
        names.into_iter().filter_map(ImageRef::tag).collect()
    }

    #[test]
    fn a_use_by_tag_or_by_digest_keeps_the_content_under_every_tag_with_its_signature() {
        let copies = copies(&[
            ("1", "a", None),
            ("1-alias", "a", None),
            ("1-signature", "a.sig", None),
            ("2", "b", None),
            ("3", "c", None),
            ("3-signature", "c.sig", None),
        ]);
        let needed = Needed {
            tags: ["1".into()].into(),
            digests: [Digest::of("b")].into(),
        };
        assert_eq!(
            tags(&in_use(&copies, &needed)),
            ["1", "1-alias", "1-signature", "2"]
        );
    }

    #[test]
    fn a_copy_expires_with_the_last_tag_of_its_content() {
        let copies = copies(&[
            ("old", "a", Some(0)),
            ("old-signature", "a.sig", Some(0)),
            ("shared", "b", Some(0)),
            ("shared-later", "b", Some(3)),
            ("shared-signature", "b.sig", Some(0)),
            ("used", "c", None),
        ]);
        let at = |hour: u32| expired(&copies, HOUR * 2, Timestamp::UNIX_EPOCH + HOUR * hour);
        assert_eq!(at(1), (Copies::new(), Some(HOUR)));
        assert_eq!(tags(at(4).0.keys()), ["old", "old-signature"]);
        assert_eq!(at(4).1, Some(HOUR));
        assert_eq!(at(5).0.len(), 5);
    }
}
