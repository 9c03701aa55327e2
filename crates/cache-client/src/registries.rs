//! How each registry stands, as the CachedImages of its images tell. The plugin and the cache's gauges
//! both go by this, so `status` and the alerts agree, and a restart forgets nothing.

use std::collections::BTreeMap;

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kuik_core::{
    api::cache::{CachedImage, CachedImageStatus, Rescues, UP_TO_DATE, UPSTREAM_KNOWN},
    conditions::{self, Condition, READY},
};

/// The reasons of a failed request that are about the whole registry.
pub(crate) const OUTAGE_REASONS: [&str; 3] = ["Unreachable", "RegistryError", "RateLimited"];

/// What is known of one registry.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct RegistryState {
    /// When it last showed the cache an image. It may never have.
    pub last_answer: Option<Timestamp>,
    /// This is present if every request since has failed.
    pub outage: Option<Outage>,
}

/// The failures of a registry since its last answer.
#[derive(Clone, Debug, PartialEq)]
pub struct Outage {
    /// When the cache first found it failing. It may have failed before, while nothing asked it.
    pub since: Timestamp,
    /// The latest failure.
    pub cause: String,
    /// How many pulls the cache has served in its place.
    pub rescued_pulls: i64,
}

impl RegistryState {
    /// The state of each registry that any of `objects` is from.
    pub fn of_each<'a>(
        objects: impl IntoIterator<Item = &'a CachedImage>,
    ) -> BTreeMap<String, Self> {
        let mut by_registry = BTreeMap::<String, Vec<&CachedImageStatus>>::new();
        for object in objects {
            if let (Some(image), Some(status)) = (object.image(), object.own_status()) {
                let registry = image.repo().registry().into();
                by_registry.entry(registry).or_default().push(status);
            }
        }
        let states = by_registry.into_iter();
        states
            .map(|(registry, statuses)| (registry, Self::of(&statuses)))
            .collect()
    }

    fn of(statuses: &[&CachedImageStatus]) -> Self {
        let answers = statuses
            .iter()
            .filter_map(|status| status.last_seen_upstream.as_ref());
        let mut state = Self {
            last_answer: answers.map(|time| time.0).max(),
            outage: None,
        };
        // An image keeps its failure until it is asked about again, though another has been shown since.
        let mut failures: Vec<_> = statuses
            .iter()
            .filter_map(|status| last_failure(status))
            .collect();
        failures.retain(|(at, _)| state.is_since_last_answer(*at));
        let first = failures
            .iter()
            .map(|(_, failure)| failure.last_transition_time.0)
            .min();
        if let (Some(first), Some((_, latest))) = (first, failures.iter().max_by_key(|(at, _)| *at))
        {
            let rescues = statuses
                .iter()
                .map(|status| state.pulls_of(status.rescues.as_ref()));
            state.outage = Some(Outage {
                since: first.max(state.last_answer.unwrap_or(first)),
                cause: latest.message.clone(),
                rescued_pulls: rescues.sum(),
            });
        }
        state
    }

    fn is_since_last_answer(&self, time: Timestamp) -> bool {
        self.last_answer.is_none_or(|answer| time >= answer)
    }

    /// The count of an image's rescues, unless they are of an outage that has ended.
    pub fn pulls_of(&self, rescues: Option<&Rescues>) -> i64 {
        let current = rescues.filter(|rescues| self.is_since_last_answer(rescues.last.0));
        current.map_or(0, |rescues| rescues.pulls)
    }

    /// The outage of a registry that has answered before. One that never has may be mistyped, or open
    /// only to the nodes.
    pub fn down(&self) -> Option<&Outage> {
        self.last_answer.and(self.outage.as_ref())
    }
}

/// Whether an image's status counts against its registry.
pub fn has_failed(status: &CachedImageStatus) -> bool {
    last_failure(status).is_some()
}

/// Whether the registry showed an image when it was last asked. Only a check of such an image is
/// likely to date an answer, and one that does not takes the image out of this group.
pub fn was_last_shown(status: &CachedImageStatus) -> bool {
    status.last_seen_upstream.is_some()
        && status.last_seen_upstream == status.last_upstream_check
        && !has_failed(status)
}

/// When the last request about an image has failed for its registry's sake, and how.
fn last_failure(status: &CachedImageStatus) -> Option<(Timestamp, &Condition)> {
    let failure = [UPSTREAM_KNOWN, UP_TO_DATE, READY]
        .into_iter()
        .filter_map(|kind| conditions::find_false(&status.conditions, kind))
        .find(|condition| OUTAGE_REASONS.contains(&condition.reason.as_str()))?;
    let Time(at) = status
        .last_upstream_check
        .as_ref()
        .max(status.last_sync.as_ref())?;
    Some((*at, failure))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn at(minute: u32) -> String {
        format!("2026-01-01T03:{minute:02}:00Z")
    }

    fn answered(minute: u32) -> Value {
        json!({"lastSeenUpstream": at(minute), "lastUpstreamCheck": at(minute)})
    }

    fn failing(from: u32, until: u32, reason: &str) -> Value {
        let failure = json!({
            "type": UPSTREAM_KNOWN,
            "status": "False",
            "reason": reason,
            "message": format!("failed at {until}"),
            "lastTransitionTime": at(from),
        });
        json!({"lastUpstreamCheck": at(until), "conditions": [failure]})
    }

    fn state(statuses: &[Value]) -> RegistryState {
        let parse = |status: &Value| serde_json::from_value(status.clone()).unwrap();
        let statuses: Vec<CachedImageStatus> = statuses.iter().map(parse).collect();
        RegistryState::of(&Vec::from_iter(&statuses))
    }

    #[test]
    fn an_outage_dates_from_its_first_failure_and_counts_only_its_own_rescues() {
        let rescued = |pulls: i64, minute| json!({"rescues": {"pulls": pulls, "last": at(minute)}});
        let statuses = [
            answered(10),
            failing(12, 30, "Unreachable"),
            failing(20, 31, "RateLimited"),
            rescued(100, 5),
            rescued(3, 11),
            rescued(4, 30),
        ];
        let expected = Outage {
            since: at(12).parse().unwrap(),
            cause: "failed at 31".into(),
            rescued_pulls: 7,
        };
        assert_eq!(state(&statuses).down(), Some(&expected));
    }

    #[test]
    fn a_later_answer_or_a_refusal_is_no_outage() {
        assert_eq!(
            state(&[failing(1, 9, "RegistryError"), answered(10)]).outage,
            None
        );
        assert_eq!(
            state(&[answered(10), failing(11, 12, "Unauthorized")]).outage,
            None
        );
        let never_answered = state(&[failing(1, 9, "Unreachable")]);
        assert!(never_answered.outage.is_some() && never_answered.down().is_none());
    }
}
