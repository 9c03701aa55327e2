//! The decisions of a policy's pass that need no registry.

use std::{collections::BTreeMap, time::Duration};

use controller_kit::watch::Key;
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kuik_core::{
    Digest,
    api::flux::{
        Caching, Chosen, HeldBack, ImagePolicy, ImagePolicyStatus, ImageRepository,
        NamespaceSelector,
    },
    conditions::{self, READY},
    text::{shorten, some_of},
};

use super::{history::ScanRecord, report};
use crate::{
    policy::{
        Policy,
        age::{self, Sightings, TRACKED},
        dropped::{Dropped, Step},
    },
    tags::Tags,
};

/// How many tags are looked up, for `requirePlatforms`, `verify` or withdrawals, before the pass gives
/// up.
pub const MAX_PROBES: usize = 20;

pub fn repository_key(policy: &ImagePolicy) -> Key {
    let reference = &policy.spec.image_repository_ref;
    let namespace = match reference.namespace.as_str() {
        "" => policy.metadata.namespace.as_deref().unwrap_or_default(),
        namespace => namespace,
    };
    Key::new(namespace, &reference.name)
}

/// Whether the policies of another namespace, which has `labels`, may use the repository.
pub fn grants_access(repository: &ImageRepository, labels: &BTreeMap<String, String>) -> bool {
    let selects = |selector: &NamespaceSelector| {
        selector
            .match_labels
            .iter()
            .all(|(name, value)| labels.get(name) == Some(value))
    };
    let access = repository.spec.access_from.as_ref();
    access.is_some_and(|access| access.namespace_selectors.iter().any(selects))
}

/// What a policy does while its repository's tags are not in memory, as after a restart.
pub enum WithoutTags {
    /// Leave the status as it is. The next scan brings another pass.
    Wait,
    /// The same, but the scan should not wait for its turn.
    ScanNow,
    /// No scan is near, for this reason.
    Fail(&'static str),
}

pub fn without_tags(
    policy: &ImagePolicy,
    repository: &ImageRepository,
    record: Option<&ScanRecord>,
) -> WithoutTags {
    let status = policy.status.clone().unwrap_or_default();
    let is_requested = report::is_requested(policy, &status.pass);
    let is_same_image = status
        .latest_ref
        .is_some_and(|chosen| chosen.name == repository.spec.image);
    let choice_stands =
        !is_requested && is_same_image && conditions::is_true(&status.pass.conditions, READY);

    let obstacle = if repository.spec.suspend {
        Some("is suspended, and has not been scanned since the controller started")
    } else if record.is_some_and(ScanRecord::is_failing) {
        Some("has not been scanned: see its status for the cause")
    } else {
        None
    };
    match obstacle {
        Some(_) if choice_stands => WithoutTags::Wait,
        Some(why) => WithoutTags::Fail(why),
        // The link to the cache is kept up by whole passes, which need the tags.
        None if is_requested || policy.spec.cache != Caching::Never => WithoutTags::ScanNow,
        None => WithoutTags::Wait,
    }
}

#[derive(Default)]
pub struct Shortlist<'a> {
    /// The tags that may be chosen, the best first.
    pub tags: Vec<&'a str>,
    pub dropped: Dropped,
    /// Those of the best that have turned out to be withdrawn.
    pub withdrawn: Vec<&'a str>,
    /// Those that have turned out to be unreadable, with the reasons.
    pub unreadable: BTreeMap<String, String>,
    /// There is none if it is zero.
    pub minimum_age: Option<Duration>,
    pub sightings: Sightings,
    /// The tracked tags that are too young, the best first.
    pub waiting: Vec<&'a str>,
    /// When the next tag comes of age.
    pub changes_at: Option<Timestamp>,
    pub held_back: Option<HeldBack>,
}

impl Shortlist<'_> {
    /// Notes what a tag stands for now. Gives the time when that comes of age, if it has not.
    pub fn note_digest(&mut self, tag: &str, digest: &Digest, now: Timestamp) -> Option<Timestamp> {
        let minimum = self.minimum_age?;
        let since = self.sightings.note(tag, digest.as_str(), now);
        let until = since.checked_add(minimum).unwrap_or(Timestamp::MAX);
        if let Some(held_back) = &mut self.held_back
            && held_back.tag == tag
        {
            held_back.until = Time(until);
        }
        (until > now).then_some(until)
    }

    /// Records that a tag which seemed old enough has new content.
    pub fn hold_back(&mut self, tag: &str, until: Timestamp) {
        self.changes_at = Some(self.changes_at.map_or(until, |earlier| earlier.min(until)));
        self.held_back.get_or_insert(HeldBack {
            tag: tag.into(),
            until: Time(until),
        });
    }
}

/// The reason for an unreadable tag, at a length of which a thousand fit in a status.
pub fn reason_of(error: &oci_registry::Error) -> String {
    shorten(&error.to_string(), 250).into()
}

/// Ranks the tags, and leaves out those that are too young.
///
/// `current` is the tag that is chosen now. A tag's clock starts only once its digest has been noted.
pub fn shortlist<'a>(
    policy: &mut Policy,
    tags: &'a Tags,
    current: Option<&str>,
    mut sightings: Sightings,
    has_withdrawals: bool,
    now: Timestamp,
) -> Shortlist<'a> {
    let keep = if policy.minimum_age.is_some() {
        TRACKED
    } else if policy.inspects_images() || has_withdrawals {
        MAX_PROBES
    } else {
        1
    };
    let ranking = policy.rank(tags.iter(), keep);
    let mut ranked: Vec<_> = ranking.best.iter().map(|best| best.tag).collect();
    let mut dropped = ranking.dropped;
    let Some(minimum) = policy.minimum_age else {
        return Shortlist {
            tags: ranked,
            dropped,
            ..Shortlist::default()
        };
    };
    let known = &sightings.first_seen;
    // Newer tags may have pushed out some that are coming of age. Those still count.
    if ranked.len() == keep {
        let remembered = tags.iter().filter(|tag| {
            (known.contains_key(*tag) || Some(*tag) == current) && !ranked.contains(tag)
        });
        let further = policy.rank(remembered, usize::MAX).best;
        ranked.extend(further.iter().map(|candidate| candidate.tag));
    }
    let ages = age::sort_out(&ranked, known, current, minimum, now);
    for (tag, _) in &ages.waiting {
        dropped.add(Step::TooYoung, tag);
    }
    if ages.eligible.is_empty() && !ranked.is_empty() {
        dropped.add_rest(Step::TooYoung);
    }
    // A young tag matters only if it would win.
    let held_back = match ages.waiting.first() {
        Some((tag, until)) if ranked.first() == Some(tag) => Some(HeldBack {
            tag: tag.to_string(),
            until: Time(*until),
        }),
        _ => None,
    };
    sightings.retain(&ages.first_seen);
    let waiting = ages.waiting.iter().map(|(tag, _)| *tag);
    Shortlist {
        held_back,
        tags: ages.eligible,
        withdrawn: Vec::new(),
        unreadable: BTreeMap::new(),
        dropped,
        minimum_age: Some(minimum).filter(|minimum| !minimum.is_zero()),
        sightings,
        waiting: waiting
            .filter(|tag| ages.first_seen.contains_key(*tag))
            .collect(),
        changes_at: ages.waiting.iter().map(|(_, at)| *at).min(),
    }
}

pub fn describe_held_back(HeldBack { tag, until }: &HeldBack) -> String {
    format!("minimumAge holds {tag} back until {}", until.0)
}

pub fn describe_unreadable(status: &ImagePolicyStatus) -> Option<String> {
    if status.unreadable.is_empty() {
        return None;
    }
    let tags = status.unreadable.iter();
    let phrases = tags.map(|(tag, why)| format!("({tag}: {why})"));
    Some(format!("passed over: {}", some_of(phrases, 3)))
}

/// Takes the choice off the status, so that nothing rolls it out.
pub fn retract(status: &mut ImagePolicyStatus) {
    status.latest_ref = None;
    status.latest_image = None;
}

/// Puts a choice on the status, and gives the message for it.
pub fn record(status: &mut ImagePolicyStatus, chosen: Chosen) -> String {
    let mut message = format!(
        "Latest image tag for {} resolved to {}",
        chosen.name, chosen.tag
    );
    if let Some(digest) = &chosen.digest {
        message += &format!(" with digest {digest}");
    }
    if status.latest_ref.as_ref() != Some(&chosen) {
        status.observed_previous_ref = status.latest_ref.replace(chosen);
    }
    let image = |chosen: &Chosen| format!("{}:{}", chosen.name, chosen.tag);
    status.latest_image = status.latest_ref.as_ref().map(image);
    status.observed_previous_image = status.observed_previous_ref.as_ref().map(image);
    if let Some(previous) = &status.observed_previous_ref {
        message += &match &previous.digest {
            Some(digest) => format!(" (previously {}@{digest})", image(previous)),
            None => format!(" (previously {})", image(previous)),
        };
    }
    message
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_previous_choice_changes_only_with_the_choice() {
        let chosen = |tag: &str| Chosen {
            name: "app".into(),
            tag: tag.into(),
            digest: None,
        };
        let mut status = ImagePolicyStatus::default();
        let messages = ["1", "2", "2"].map(|tag| record(&mut status, chosen(tag)));
        assert_eq!(
            messages[2],
            "Latest image tag for app resolved to 2 (previously app:1)"
        );
        assert_eq!(status.latest_image.unwrap(), "app:2");
        assert_eq!(status.observed_previous_image.unwrap(), "app:1");
    }
}
