//! `minimumAge`: when each tag was first seen with its present content, kept in a status of bounded size.

use std::{collections::BTreeMap, time::Duration};

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kuik_core::duration::next_second;

/// How many of the best tags are always tracked. As many again are tracked after newer ones have
/// pushed them out, so that a busy repository cannot keep every tag young.
pub const TRACKED: usize = 50;

pub struct Ages<'a> {
    pub first_seen: BTreeMap<String, Time>,
    /// The best first.
    pub eligible: Vec<&'a str>,
    /// The other tags, each with when it comes of age.
    pub waiting: Vec<(&'a str, Timestamp)>,
}

/// Tells the tags that are old enough from those that must wait.
///
/// `ranked` is the best [`TRACKED`] tags, and after them those of `known` and `current` that still
/// qualify.
///
/// The current choice is always eligible, so that adding `minimumAge` to a policy rolls nothing
/// back.
pub fn sort_out<'a>(
    ranked: &[&'a str],
    known: &BTreeMap<String, Time>,
    current: Option<&str>,
    minimum: Duration,
    now: Timestamp,
) -> Ages<'a> {
    let this_second = next_second(now);
    let seen = |tag: &str| known.get(tag).map_or(this_second, |time| time.0);
    let comes_of_age = |tag: &str| seen(tag).checked_add(minimum).unwrap_or(Timestamp::MAX);
    let is_eligible =
        |tag: &&str| Some(*tag) == current || minimum.is_zero() || comes_of_age(tag) <= now;

    // Tags below the best eligible one can never be chosen, so they need no tracking. Of the others
    // that were pushed out, the oldest are the next to come of age.
    let best_eligible = ranked.iter().position(is_eligible).unwrap_or(ranked.len());
    let mut pushed_out: Vec<_> = ranked
        .iter()
        .take(best_eligible + 1)
        .skip(TRACKED)
        .collect();
    pushed_out.sort_by_key(|tag| seen(tag));
    let tracked = ranked
        .iter()
        .take(TRACKED)
        .chain(pushed_out.into_iter().take(TRACKED));
    Ages {
        first_seen: tracked
            .map(|tag| (tag.to_string(), Time(seen(tag))))
            .collect(),
        eligible: ranked.iter().copied().filter(is_eligible).collect(),
        waiting: ranked
            .iter()
            .filter(|tag| !is_eligible(tag))
            .map(|tag| (*tag, comes_of_age(tag)))
            .collect(),
    }
}

/// Since when each tracked tag has stood for its content.
#[derive(Default)]
pub struct Sightings {
    pub first_seen: BTreeMap<String, Time>,
    pub digests: BTreeMap<String, String>,
}

impl Sightings {
    /// Notes what a tag stands for now, and gives the time since when it has.
    ///
    /// A time without a digest stands: an earlier release of kuik has recorded none.
    pub fn note(&mut self, tag: &str, digest: &str, now: Timestamp) -> Timestamp {
        let earlier = self.digests.insert(tag.into(), digest.into());
        if earlier.is_some_and(|earlier| earlier != digest) {
            self.first_seen.remove(tag);
        }
        let first_seen = self.first_seen.entry(tag.into());
        first_seen.or_insert(Time(next_second(now))).0
    }

    /// Forgets the tags that are no longer tracked.
    pub fn retain(&mut self, tracked: &BTreeMap<String, Time>) {
        self.first_seen.retain(|tag, _| tracked.contains_key(tag));
        self.digests.retain(|tag, _| tracked.contains_key(tag));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MINUTE: Duration = Duration::from_secs(60);

    fn at(second: i64) -> Timestamp {
        Timestamp::from_second(second).unwrap()
    }

    #[test]
    fn a_tag_waits_its_time_and_the_current_one_never_does() {
        let first = sort_out(&["2", "1"], &BTreeMap::new(), Some("1"), MINUTE, at(0));
        assert_eq!(first.eligible, ["1"]);
        assert_eq!(first.waiting, [("2", at(61))]);

        let eligible_at = |second| {
            sort_out(
                &["3", "2", "1"],
                &first.first_seen,
                Some("1"),
                MINUTE,
                at(second),
            )
            .eligible
        };
        assert_eq!(eligible_at(60), ["1"]);
        assert_eq!(eligible_at(61), ["2", "1"]);
    }

    #[test]
    fn other_content_starts_the_clock_again() {
        let mut sightings = Sightings::default();
        assert_eq!(sightings.note("1", "a", at(0)), at(1));
        assert_eq!(sightings.note("1", "a", at(50)), at(1));
        assert_eq!(sightings.note("1", "b", at(60)), at(61));
        assert_eq!(sightings.note("1", "a", at(70)), at(71));
    }

    #[test]
    fn a_flood_of_new_tags_neither_grows_the_status_nor_starves_the_choice() {
        let mut known = BTreeMap::<String, Time>::new();
        let mut chosen = None::<String>;
        for round in 1..=30 {
            let newest = (0..TRACKED).map(|n| format!("{:05}", round * 100 - n));
            let ranked: Vec<_> = newest.chain(known.keys().rev().cloned()).collect();
            let ranked: Vec<_> = ranked.iter().map(String::as_str).collect();
            let ages = sort_out(
                &ranked,
                &known,
                chosen.as_deref(),
                MINUTE,
                at(round as i64 * 10),
            );
            chosen = ages.eligible.first().map(ToString::to_string).or(chosen);
            known = ages.first_seen;
            assert!(known.len() <= 2 * TRACKED);
        }
        assert!(chosen.unwrap().as_str() > "01500");
    }
}
