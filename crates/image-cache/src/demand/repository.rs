//! What is kept of each Repository: the pull secrets and the refresh schedule of its images.

use std::{sync::Arc, time::Duration};

use kuik_core::{
    InvalidReference, Repo,
    api::cache::{Repository, RepositorySpec},
    duration::{self, InvalidDuration},
    pattern::{InvalidPattern, Pattern},
};
use registry_access::pull_secrets::PullIdentity;

use super::{
    CachedImageEntry,
    tag_hold::{InvalidTagHold, TagHoldPolicy},
};

const SHORTEST_INTERVAL: Duration = Duration::from_secs(1);
const MAX_FILTERS: usize = 100;

/// A Repository with its spec parsed.
pub struct RepositoryEntry {
    pub object: Repository,
    /// This is absent if `spec.name` is invalid.
    pub repo: Option<Repo>,
    /// This is absent too if one of its fields is invalid.
    schedule: Option<UpdateSchedule>,
    pub(super) tag_hold: Option<Arc<TagHoldPolicy>>,
    /// The first thing that is wrong with the spec. The fields that are valid still count.
    pub problem: Option<InvalidSpec>,
}

struct UpdateSchedule {
    interval: Duration,
    /// If there are any, only the images that match one are refreshed.
    filters: Vec<Pattern>,
}

#[derive(Debug, thiserror::Error)]
pub enum InvalidSpec {
    #[error("spec.name is not a repository: {0}")]
    Name(InvalidReference),
    #[error("spec.updateInterval: {0}")]
    Interval(InvalidDuration),
    #[error("spec.updateInterval must be at least 1s")]
    IntervalTooShort,
    #[error("spec.updateFilters has more than {MAX_FILTERS} entries")]
    TooManyFilters,
    #[error("spec.updateFilters: {0}")]
    Filter(InvalidPattern),
    #[error("spec.pullSecretNames needs spec.pullSecretsNamespace")]
    SecretsWithoutNamespace,
    #[error("spec.holdMovedTags.{0}; until that is mended, only a person releases a tag")]
    TagHold(InvalidTagHold),
}

impl RepositoryEntry {
    pub fn new(object: Repository, default_interval: Option<Duration>) -> Self {
        let spec = &object.spec;
        let mut problems = Vec::new();
        let repo = spec.name.parse().map(Some).unwrap_or_else(|why| {
            problems.push(InvalidSpec::Name(why));
            None
        });
        let schedule = UpdateSchedule::parse(spec, default_interval).unwrap_or_else(|problem| {
            problems.push(problem);
            None
        });
        if !spec.pull_secret_names.is_empty() && spec.pull_secrets_namespace.is_none() {
            problems.push(InvalidSpec::SecretsWithoutNamespace);
        }
        // A mistake must not let through what was meant to be held.
        let tag_hold = spec.hold_moved_tags.as_ref().map(|hold| {
            Arc::new(TagHoldPolicy::parse(hold).unwrap_or_else(|why| {
                problems.push(InvalidSpec::TagHold(why));
                TagHoldPolicy::default()
            }))
        });
        Self {
            object,
            repo,
            tag_hold,
            schedule,
            problem: problems.into_iter().next(),
        }
    }

    pub(super) fn keys(&self) -> Vec<Repo> {
        self.repo.iter().cloned().collect()
    }

    pub fn is_being_deleted(&self) -> bool {
        self.object.metadata.deletion_timestamp.is_some()
    }

    /// Its pull secrets, if it says which namespace they are in.
    pub fn pull_identity(&self) -> Option<PullIdentity> {
        let spec = &self.object.spec;
        Some(PullIdentity {
            namespace: spec.pull_secrets_namespace.as_deref()?.into(),
            service_account: None,
            secrets: spec
                .pull_secret_names
                .iter()
                .map(|name| name.as_str().into())
                .collect(),
        })
    }

    /// How often this Repository has an image refreshed, if at all.
    pub fn update_interval(&self, cached_image: &CachedImageEntry) -> Option<Duration> {
        let UpdateSchedule { interval, filters } = self.schedule.as_ref()?;
        let written = &cached_image.object.spec.source_image;
        let normalized = cached_image.image()?.to_string();
        let matches = |filter: &Pattern| filter.is_match(written) || filter.is_match(&normalized);
        (filters.is_empty() || filters.iter().any(matches)).then_some(*interval)
    }
}

impl UpdateSchedule {
    fn parse(
        spec: &RepositorySpec,
        default: Option<Duration>,
    ) -> Result<Option<Self>, InvalidSpec> {
        let interval = match (&spec.update_interval, default) {
            (Some(text), _) => duration::parse(text).map_err(InvalidSpec::Interval)?,
            (None, Some(default)) => default,
            (None, None) => return Ok(None),
        };
        if interval < SHORTEST_INTERVAL {
            return Err(InvalidSpec::IntervalTooShort);
        }
        if spec.update_filters.len() > MAX_FILTERS {
            return Err(InvalidSpec::TooManyFilters);
        }
        let mut filters = Vec::new();
        for filter in &spec.update_filters {
            filters.push(filter.parse().map_err(InvalidSpec::Filter)?);
        }
        Ok(Some(Self { interval, filters }))
    }
}

#[cfg(test)]
mod tests {
    use kuik_core::api::cache::CachedImage;
    use serde_json::{Value, json};

    use super::*;

    fn repository(spec: Value) -> RepositoryEntry {
        RepositoryEntry::new(
            Repository::new("r", serde_json::from_value(spec).unwrap()),
            None,
        )
    }

    #[test]
    fn filters_choose_what_is_refreshed() {
        let entry =
            repository(json!({"name": "a", "updateInterval": "1h", "updateFilters": [":latest$"]}));
        let is_refreshed = |image: &str| {
            let spec = serde_json::from_value(json!({"sourceImage": image})).unwrap();
            let cached_image = CachedImageEntry::new(CachedImage::new("c", spec));
            entry.update_interval(&cached_image).is_some()
        };
        assert!(is_refreshed("a"));
        assert!(!is_refreshed("a:1"));
    }

    #[test]
    fn a_bad_field_is_named() {
        for (spec, field) in [
            (json!({"name": "a:1"}), "spec.name"),
            (
                json!({"name": "a", "updateInterval": "1d"}),
                "spec.updateInterval",
            ),
            (
                json!({"name": "a", "updateInterval": "0s"}),
                "spec.updateInterval",
            ),
            (
                json!({"name": "a", "updateInterval": "1h", "updateFilters": ["("]}),
                "spec.updateFilters",
            ),
            (
                json!({"name": "a", "holdMovedTags": {"minimumAge": "3d"}}),
                "spec.holdMovedTags.minimumAge",
            ),
            (
                json!({"name": "a", "holdMovedTags": {"publicKeys": ["key"]}}),
                "spec.holdMovedTags.publicKeys[0]",
            ),
            (
                json!({"name": "a", "pullSecretNames": ["s"]}),
                "spec.pullSecretNames",
            ),
        ] {
            let problem = repository(spec).problem.unwrap().to_string();
            assert!(problem.starts_with(field), "{problem}");
        }
    }
}
