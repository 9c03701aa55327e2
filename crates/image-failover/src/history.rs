//! What has been switched: on the object itself, in the same write as the switch, and summed up on
//! the source.

use std::{collections::BTreeMap, time::Duration};

use image_usage::owners::Owner;
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, Time};
use kuik_core::api::failover::{GroupKind, SWITCHES_ANNOTATION, Switch, Target};
use serde::{Deserialize, Serialize};

/// How long a switch is listed, and counts towards the backoff.
pub const REMEMBERED: Duration = Duration::from_secs(30 * 60);
const MAX_LISTED: usize = 100;
/// How many switches of one container an annotation keeps.
const MAX_HOPS: usize = 8;

/// The annotation's content, by container. It is a stored format.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Journal {
    pub containers: BTreeMap<String, ContainerHistory>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ContainerHistory {
    /// The image before the first switch.
    pub original: String,
    /// `namespace/name`, or `name` for a cluster-scoped source.
    pub source: String,
    /// The last few, the oldest first.
    pub switches: Vec<Switch>,
}

impl Journal {
    /// An annotation that cannot be read counts as none.
    pub fn of(metadata: &ObjectMeta) -> Self {
        let text = metadata
            .annotations
            .as_ref()
            .and_then(|annotations| annotations.get(SWITCHES_ANNOTATION));
        text.and_then(|text| serde_json::from_str(text).ok())
            .unwrap_or_default()
    }

    pub fn switches(&self, container: &str) -> &[Switch] {
        self.containers
            .get(container)
            .map_or(&[], |history| &history.switches)
    }

    /// The journal after one more switch. A history that someone's edit has broken starts anew.
    pub fn with(mut self, source: String, switch: &Switch) -> Self {
        let container = &switch.target.container;
        let mut history = match self.containers.remove(container) {
            Some(history) if history.ends_at(&switch.old_image) => {
                ContainerHistory { source, ..history }
            }
            _ => ContainerHistory {
                original: switch.old_image.clone(),
                source,
                switches: Vec::new(),
            },
        };
        history.switches.push(switch.clone());
        let excess = history.switches.len().saturating_sub(MAX_HOPS);
        history.switches.drain(..excess);
        self.containers.insert(container.clone(), history);
        self
    }

    pub fn without(mut self, container: &str) -> Self {
        self.containers.remove(container);
        self
    }

    /// The annotation's text, or `None` if there should be no annotation.
    pub fn annotation(&self) -> Option<String> {
        if self.containers.is_empty() {
            return None;
        }
        Some(serde_json::json!(self).to_string())
    }
}

impl ContainerHistory {
    /// Whether the last switch was to `image`.
    pub fn ends_at(&self, image: &str) -> bool {
        self.switches
            .last()
            .is_some_and(|last| last.new_image == image)
    }
}

/// A switch at the precision that it is stored with.
pub fn switch(target: Target, old_image: &str, new_image: &str, now: Timestamp) -> Switch {
    let time = Time(kuik_core::duration::whole_second(now));
    Switch {
        time,
        old_image: old_image.into(),
        new_image: new_image.into(),
        target,
    }
}

pub fn is_same_target(a: &Target, b: &Target) -> bool {
    a.uid == b.uid && a.name == b.name && a.container == b.container
}

/// Whether `b` only follows `a`, as each further pod of a workload does.
pub fn is_same_move(a: &Switch, b: &Switch) -> bool {
    is_same_target(&a.target, &b.target) && a.old_image == b.old_image && a.new_image == b.new_image
}

/// Whether the two are records of one and the same switch.
pub fn is_same_switch(a: &Switch, b: &Switch) -> bool {
    a.time == b.time && is_same_move(a, b)
}

/// The newest switches that have not expired, each once, the oldest first.
pub fn recent<'a>(switches: impl IntoIterator<Item = &'a Switch>, now: Timestamp) -> Vec<Switch> {
    let mut kept = Vec::<Switch>::new();
    for switch in switches {
        // A time far in the future is no switch of ours, and would never expire.
        let is_recent = switch.time.0 > now - REMEMBERED && switch.time.0 < now + REMEMBERED;
        if !is_recent || kept.iter().any(|other| is_same_switch(other, switch)) {
            continue;
        }
        let mut switch = switch.clone();
        // Saffire wrote the version after the group.
        let group = &mut switch.target.kind.group;
        if let Some(slash) = group.find('/') {
            group.truncate(slash);
        }
        kept.push(switch);
    }
    kept.sort_by_key(|switch| switch.time.0);
    kept.split_off(kept.len().saturating_sub(MAX_LISTED))
}

/// One container of a top owner, for which switches and their backoff are counted.
pub fn target(owner: &Owner, namespace: &str, container: &str) -> Target {
    Target {
        name: owner.name.to_string(),
        namespace: namespace.into(),
        container: container.into(),
        uid: owner.uid.to_string(),
        kind: GroupKind {
            group: owner.group.to_string(),
            kind: owner.kind.to_string(),
        },
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(second: i64) -> Timestamp {
        Timestamp::from_second(second).unwrap()
    }

    #[test]
    fn the_newest_hundred_of_the_last_half_hour_are_kept() {
        let all: Vec<_> = (0..150)
            .map(|n| switch(Target::default(), "a", "b", at(n)))
            .collect();
        let kept = recent(all.iter().chain(&all), at(150));
        assert_eq!(kept.len(), 100);
        assert_eq!(kept[0].time.0, at(50));
        assert_eq!(recent(&all, at(1800 + 148)).len(), 1);
    }

    #[test]
    fn a_released_annotation_and_saffires_group_are_read() {
        let text = r#"{"web":{"original":"a:1","source":"shop/mirrors","switches":[{"time":"1970-01-01T00:00:01Z",
            "oldImage":"a:1","newImage":"b:1","target":{"name":"web","container":"web","type":{"group":"apps/v1","kind":"Deployment"}}}]}}"#;
        let journal: Journal = serde_json::from_str(text).unwrap();
        let first = recent(journal.switches("web"), at(2)).remove(0);
        assert_eq!(first.target.kind.group, "apps");
        let second = switch(first.target, "b:1", "c:1", at(99));
        let written = journal.with("s".into(), &second).annotation().unwrap();
        let next: Journal = serde_json::from_str(&written).unwrap();
        assert_eq!(next.containers["web"].original, "a:1");
        assert_eq!(next.switches("web").len(), 2);
    }
}
