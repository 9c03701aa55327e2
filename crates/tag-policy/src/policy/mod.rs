//! Ranking tags by a policy. Nothing here does I/O or reads the clock.

pub mod age;
#[cfg(test)]
mod cases;
pub mod dropped;
mod number;
mod range;
mod version;

use std::{
    borrow::Cow,
    cmp::Ordering,
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use anyhow::{Result, anyhow, bail, ensure};
use dropped::{Dropped, Step};
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kuik_core::{
    Platform,
    api::flux::{Choice, DigestReflection, ImagePolicySpec, Order, TagFilter},
    duration,
    pattern::{Pattern, Template},
    text::{shorten, some_of},
};
use number::Number;
use range::Range;
use version::Version;

const MAX_EXTRACT_LEN: usize = 1024;

/// Reproducible builds claim a fixed time, such as the start of 1970, 1980 or 2000. No image was built
/// before 2013.
pub fn is_real_build_time(time: Timestamp) -> bool {
    const START_OF_2013: i64 = 1_356_998_400;
    time.as_second() >= START_OF_2013
}

pub struct Policy {
    filter: Filter,
    rule: Rule,
    pub minimum_age: Option<Duration>,
    pub platforms: Vec<Platform>,
    needs_signature: bool,
    reflects_digest: bool,
}

enum Filter {
    None,
    Match(Pattern),
    Extract(Template),
}

enum Rule {
    Semver(Range),
    Alphabetical(Order),
    Numerical(Order),
    /// This holds the time of each tag, once the caller has read them.
    BuildTime(BTreeMap<String, Time>),
}

/// A tag that passed every step, with the value that it is ranked by.
#[derive(Clone, Debug)]
pub struct Candidate<'a> {
    pub tag: &'a str,
    pub value: Cow<'a, str>,
    key: SortKey,
}

/// A candidate's value as its rule reads it.
#[derive(Clone, Debug)]
enum SortKey {
    Version(Version<String>),
    Number(f64),
    Time(Timestamp),
    Text,
}

pub struct Ranking<'a> {
    /// The best first.
    pub best: Vec<Candidate<'a>>,
    pub dropped: Dropped,
}

impl Rule {
    fn new(choice: &Choice) -> Result<Self> {
        if let Some(semver) = &choice.semver {
            let range = semver.range.parse().map_err(|why| {
                let range = shorten(&semver.range, 200);
                anyhow!("spec.policy.semver.range '{range}' is invalid: {why}")
            })?;
            Ok(Self::Semver(range))
        } else if let Some(alphabetical) = &choice.alphabetical {
            Ok(Self::Alphabetical(alphabetical.order))
        } else if let Some(numerical) = &choice.numerical {
            Ok(Self::Numerical(numerical.order))
        } else if choice.build_time.is_some() {
            Ok(Self::BuildTime(BTreeMap::new()))
        } else {
            bail!("spec.policy needs one of semver, alphabetical, numerical and buildTime")
        }
    }

    fn sort_key(&self, tag: &str, value: &str) -> Result<SortKey, Step> {
        match self {
            Self::BuildTime(times) => match times.get(tag) {
                Some(Time(time)) if is_real_build_time(*time) => Ok(SortKey::Time(*time)),
                _ => Err(Step::NoBuildTime),
            },
            Self::Alphabetical(_) => Ok(SortKey::Text),
            Self::Numerical(_) => number::approximate(value)
                .map(SortKey::Number)
                .ok_or(Step::NotNumber),
            Self::Semver(range) => {
                let version = Version::of_tag(value).ok_or(Step::NotSemver)?;
                if range.contains(&version) {
                    Ok(SortKey::Version(version.owned()))
                } else if version.prerelease.is_empty() {
                    Err(Step::OutOfRange)
                } else {
                    Err(Step::Prerelease)
                }
            }
        }
    }
}

impl Filter {
    fn new(filter: Option<&TagFilter>) -> Result<Self> {
        let Some(TagFilter { pattern, extract }) = filter else {
            return Ok(Self::None);
        };
        ensure!(
            extract.len() <= MAX_EXTRACT_LEN,
            "spec.filterTags.extract is longer than {MAX_EXTRACT_LEN} bytes"
        );
        let pattern: Pattern = pattern
            .parse()
            .map_err(|why| anyhow!("spec.filterTags.pattern: {why}"))?;
        if extract.is_empty() {
            Ok(Self::Match(pattern))
        } else {
            Ok(Self::Extract(pattern.template(extract)))
        }
    }

    /// The value that a tag is ranked by, unless the filter leaves it out.
    fn value_of<'a>(&mut self, tag: &'a str) -> Option<Cow<'a, str>> {
        match self {
            Self::None => Some(tag.into()),
            Self::Match(pattern) => pattern.is_match(tag).then(|| tag.into()),
            Self::Extract(template) => template.expand(tag).map(Cow::Owned),
        }
    }
}

impl Policy {
    /// Reads a spec. An error names the field.
    pub fn new(spec: &ImagePolicySpec) -> Result<Self> {
        let minimum_age = spec.minimum_age.as_deref().map(duration::parse).transpose();
        let platforms: Result<_, _> = spec
            .require_platforms
            .iter()
            .map(|platform| platform.parse())
            .collect();
        Ok(Self {
            rule: Rule::new(&spec.policy)?,
            filter: Filter::new(spec.filter_tags.as_ref())?,
            minimum_age: minimum_age.map_err(|why| anyhow!("spec.minimumAge: {why}"))?,
            platforms: platforms.map_err(|why| anyhow!("spec.requirePlatforms: {why}"))?,
            needs_signature: spec.verify.is_some(),
            reflects_digest: spec.digest_reflection_policy != DigestReflection::Never,
        })
    }

    /// Whether the best tag may yet be passed over for what its image lacks.
    pub fn inspects_images(&self) -> bool {
        self.needs_signature || self.reflects_digest || !self.platforms.is_empty()
    }

    pub fn ranks_by_build_time(&self) -> bool {
        matches!(self.rule, Rule::BuildTime(_))
    }

    /// The tags whose build times the ranking needs, or `None` under any other rule.
    pub fn tags_to_date<'a>(
        &mut self,
        tags: impl IntoIterator<Item = &'a str>,
    ) -> Option<BTreeSet<&'a str>> {
        if !self.ranks_by_build_time() {
            return None;
        }
        // Signatures and attestations are kept under such tags, and have a time too.
        let images = tags.into_iter().filter(|tag| !tag.starts_with("sha256-"));
        Some(
            images
                .filter(|tag| self.filter.value_of(tag).is_some())
                .collect(),
        )
    }

    pub fn set_build_times(&mut self, times: BTreeMap<String, Time>) {
        if let Rule::BuildTime(known) = &mut self.rule {
            *known = times;
        }
    }

    /// A likely mistake that does not make the policy invalid.
    pub fn warning(&self) -> Option<String> {
        let Filter::Extract(template) = &self.filter else {
            return None;
        };
        let missing = template.missing_groups();
        if missing.is_empty() {
            return None;
        }
        let names = some_of(missing.iter().map(|name| format!("'{name}'")), 3);
        Some(format!(
            "filterTags.extract names the group {names}, which the pattern lacks \
             (write ${{1}}_x to put text after a group)"
        ))
    }

    /// The `keep` best tags, in one pass. Their order does not depend on that of `tags`.
    pub fn rank<'a>(
        &mut self,
        tags: impl IntoIterator<Item = &'a str>,
        keep: usize,
    ) -> Ranking<'a> {
        let mut best = Vec::<Candidate>::new();
        let mut dropped = Dropped::default();
        for tag in tags {
            dropped.total += 1;
            match self.candidate(tag) {
                Ok(candidate) => self.insert_if_among_best(&mut best, candidate, keep),
                Err(step) => dropped.add(step, tag),
            }
        }
        // As in Flux, one tag that is no number fails a numerical policy as a whole.
        if dropped.count(Step::NotNumber) > 0 {
            best.clear();
        }
        Ranking { best, dropped }
    }

    fn insert_if_among_best<'a>(
        &self,
        best: &mut Vec<Candidate<'a>>,
        candidate: Candidate<'a>,
        keep: usize,
    ) {
        // Most tags are worse than all that are kept, which one comparison shows.
        if best.len() == keep
            && let Some(worst) = best.last()
            && self.compare(&candidate, worst).is_le()
        {
            return;
        }
        // A tag that is found is a repeat.
        if let Err(place) = best.binary_search_by(|kept| self.compare(&candidate, kept)) {
            best.insert(place, candidate);
            best.truncate(keep);
        }
    }

    fn candidate<'a>(&mut self, tag: &'a str) -> Result<Candidate<'a>, Step> {
        let value = self.filter.value_of(tag).ok_or(Step::Pattern)?;
        let key = self.rule.sort_key(tag, &value)?;
        Ok(Candidate { tag, value, key })
    }

    /// Which is better by the rule alone.
    pub fn compare_values(&self, a: &Candidate, b: &Candidate) -> Ordering {
        let ascending = match (&a.key, &b.key) {
            (SortKey::Version(a), SortKey::Version(b)) => a.compare(b),
            (SortKey::Time(a), SortKey::Time(b)) => a.cmp(b),
            (SortKey::Number(first), SortKey::Number(second)) => {
                Number::new(*first, &a.value).compare(Number::new(*second, &b.value))
            }
            _ => a.value.cmp(&b.value),
        };
        match self.rule {
            Rule::Alphabetical(Order::Desc) | Rule::Numerical(Order::Desc) => ascending.reverse(),
            _ => ascending,
        }
    }

    /// Ties go as they do in Flux: to the greater spelling of a version, and otherwise to the
    /// lesser string.
    fn compare(&self, a: &Candidate, b: &Candidate) -> Ordering {
        let by_spelling = || {
            if matches!(self.rule, Rule::Semver(_)) {
                a.value.cmp(&b.value)
            } else {
                b.value.cmp(&a.value)
            }
        };
        self.compare_values(a, b)
            .then_with(by_spelling)
            .then_with(|| b.tag.cmp(a.tag))
    }

    /// Under an alphabetical rule, the tag that would win if runs of digits were compared as
    /// numbers.
    pub fn natural_choice<'a>(
        &mut self,
        tags: impl IntoIterator<Item = &'a str>,
    ) -> Option<&'a str> {
        let Rule::Alphabetical(order) = self.rule else {
            return None;
        };
        let candidates = tags.into_iter().filter_map(|tag| self.candidate(tag).ok());
        let keyed = candidates.map(|candidate| (natural_key(&candidate.value), candidate.tag));
        let (_, tag) = keyed.min_by(|(a_key, a_tag), (b_key, b_tag)| {
            let best_first = match order {
                Order::Asc => b_key.cmp(a_key),
                Order::Desc => a_key.cmp(b_key),
            };
            best_first.then(a_tag.cmp(b_tag))
        })?;
        Some(tag)
    }

    /// Why nothing was chosen.
    pub fn failure(&self, dropped: &Dropped) -> String {
        if dropped.total == 0 {
            return "there are no tags to choose from".into();
        }
        let mut causes = dropped.lines();
        causes.extend(self.warning());
        format!(
            "none of {} tags qualifies: {}",
            dropped.total,
            causes.join("; ")
        )
    }
}

/// A run of digits, or of other bytes. Numbers sort before text, and by length before their digits.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Run {
    Number { length: usize, digits: Vec<u8> },
    Text(Vec<u8>),
}

/// A key that sorts `app-9` before `app-63`.
fn natural_key(value: &str) -> Vec<Run> {
    let is_same_run = |a: &u8, b: &u8| a.is_ascii_digit() == b.is_ascii_digit();
    let mut key = Vec::new();
    for run in value.as_bytes().chunk_by(is_same_run) {
        if run[0].is_ascii_digit() {
            let digits: Vec<u8> = run
                .iter()
                .copied()
                .skip_while(|digit| *digit == b'0')
                .collect();
            key.push(Run::Number {
                length: digits.len(),
                digits,
            });
        } else {
            key.push(Run::Text(run.into()));
        }
    }
    key
}
