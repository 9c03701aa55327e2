//! What a source may do to a tag, by its records. Nothing here does I/O.

use std::collections::{BTreeMap, BTreeSet};

use kuik_core::{Digest, api::failover::ImageCopy};

/// A source's status must stay well below the largest object that etcd takes.
pub const MAX_RECORDS: usize = 1000;
const MAX_STANDS_FOR: usize = 4;

/// Whether the source has written what a tag stands for now.
pub fn is_ours(record: Option<&ImageCopy>, found: &Digest) -> bool {
    let is_found = |noted: &Option<String>| noted.as_deref() == Some(found.as_str());
    record.is_some_and(|record| is_found(&record.digest) || is_found(&record.pending))
}

/// The record to store before `digest` is written over `found`, which is ours or nothing.
pub fn before_writing(
    earlier: Option<&ImageCopy>,
    next: &ImageCopy,
    found: Option<&Digest>,
    digest: &Digest,
) -> ImageCopy {
    ImageCopy {
        // This may be a write that was still pending.
        digest: found.map(ToString::to_string),
        pending: Some(digest.to_string()),
        ..earlier.cloned().unwrap_or_else(|| ImageCopy {
            stands_for: BTreeSet::new(),
            ..next.clone()
        })
    }
}

/// The record once the tag stands for `digest`.
///
/// The copy also stands for what it has replaced, since the image cache or a node may still have
/// that.
pub fn after_writing(earlier: Option<&ImageCopy>, next: &ImageCopy, digest: &Digest) -> ImageCopy {
    let mut candidates: Vec<&String> = next.stands_for.iter().collect();
    if let Some(earlier) = earlier.filter(|earlier| earlier.from == next.from) {
        candidates.extend(earlier.digest.iter().chain(&earlier.stands_for));
    }
    let mut stands_for = BTreeSet::new();
    for other in candidates {
        if other != digest.as_str() && stands_for.len() < MAX_STANDS_FOR {
            stands_for.insert(other.clone());
        }
    }
    let unchanged = earlier.filter(|earlier| earlier.digest.as_deref() == Some(digest.as_str()));
    let was_cut_from = unchanged.and_then(|earlier| earlier.cut_from.clone());
    ImageCopy {
        digest: Some(digest.to_string()),
        cut_from: next.cut_from.clone().or(was_cut_from),
        stands_for,
        ..next.clone()
    }
}

/// The record that has been unused for longest. To forget it deletes nothing.
pub fn least_needed(records: &BTreeMap<String, ImageCopy>) -> Option<&String> {
    let unused = records
        .iter()
        .filter_map(|(name, record)| Some((record.unused_since.as_ref()?, name)));
    unused.min().map(|(_, name)| name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tag_stays_ours_wherever_a_series_of_writes_is_cut() {
        let next = ImageCopy::default();
        let [first, second, third, foreign] = ["1", "2", "3", "foreign"].map(Digest::of);

        // Each write reaches the registry, and none gets to note that it has.
        let record = before_writing(None, &next, None, &first);
        assert!(is_ours(Some(&record), &first));
        let record = before_writing(Some(&record), &next, Some(&first), &second);
        let record = before_writing(Some(&record), &next, Some(&second), &third);
        assert!(is_ours(Some(&record), &second) && is_ours(Some(&record), &third));

        let record = after_writing(Some(&record), &next, &third);
        assert!(is_ours(Some(&record), &third));
        for other in [&first, &second, &foreign] {
            assert!(!is_ours(Some(&record), other));
        }
        assert!(!is_ours(None, &third));
    }

    #[test]
    fn a_copy_stands_for_what_runs_and_what_it_replaced_but_not_for_another_origin() {
        let [old, new, running] = ["old", "new", "running"].map(Digest::of);
        let earlier = after_writing(None, &ImageCopy::default(), &old);
        let mut next = ImageCopy {
            stands_for: [running.to_string(), new.to_string()].into(),
            ..ImageCopy::default()
        };
        let record = after_writing(Some(&earlier), &next, &new);
        assert_eq!(
            record.stands_for,
            [old.to_string(), running.to_string()].into()
        );
        assert_eq!(after_writing(Some(&record), &next, &new), record);

        next.from = "r.example/other".into();
        let record = after_writing(Some(&earlier), &next, &new);
        assert_eq!(record.stands_for, [running.to_string()].into());
    }
}
