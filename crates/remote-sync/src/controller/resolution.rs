//! What a resource asks for right now: its targets, and the release that each is to have.
//!
//! The source pass writes a [`Resolution`], and the plan pass reads it.

use std::{collections::HashMap, sync::Arc, time::Duration};

use controller_kit::watch::Key;
use kuik_core::{
    api::sync::{ClusterRef, RemoteRootSyncSet, SyncSpec},
    duration,
    failure::Failure,
};
use parking_lot::Mutex;

use super::settings::RolloutSettings;
use crate::{
    inputs::{targets::Waves, values::Releases},
    package::Release,
};

/// The result of one source pass.
#[derive(Clone)]
pub struct Resolution {
    pub spec_version: SpecVersion,
    /// After an error nobody knows which targets have left, so none is dropped.
    pub targets: Option<Waves>,
    /// There are none if they are invalid.
    pub settings: Option<Arc<RolloutSettings>>,
    /// What each target is to have. After a failure, these are the last that were good, and they
    /// only serve to correct drift.
    pub releases: Arc<Releases>,
    /// What is wrong with the resource as a whole.
    pub failure: Option<Failure>,
}

impl Resolution {
    /// What is known of a resource before its source pass has ended.
    pub fn unfinished(resource: &RemoteRootSyncSet) -> Self {
        Self {
            spec_version: SpecVersion::of(resource),
            targets: None,
            settings: RolloutSettings::of(&resource.spec).ok().map(Arc::new),
            releases: Arc::default(),
            failure: Some(Failure::waiting(
                "PullFailed",
                "its package has not been pulled yet",
            )),
        }
    }

    pub fn release(&self, target: &ClusterRef) -> Option<&Arc<Release>> {
        self.releases.by_target.get(target)
    }
}

/// The latest resolution of each resource. Clones share them.
#[derive(Clone, Default)]
pub struct Resolutions {
    by_resource: Arc<Mutex<HashMap<Key, Resolution>>>,
}

impl Resolutions {
    pub fn get(&self, key: &Key) -> Option<Resolution> {
        self.by_resource.lock().get(key).cloned()
    }

    pub fn insert(&self, key: Key, resolution: Resolution) {
        self.by_resource.lock().insert(key, resolution);
    }

    pub fn remove(&self, key: &Key) {
        self.by_resource.lock().remove(key);
    }

    pub fn clear(&self) {
        self.by_resource.lock().clear();
    }
}

/// Tells one spec from another, even when a resource is deleted and made again under its name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SpecVersion {
    uid: Option<String>,
    generation: Option<i64>,
}

impl SpecVersion {
    pub fn of(resource: &RemoteRootSyncSet) -> Self {
        Self {
            uid: resource.metadata.uid.clone(),
            generation: resource.metadata.generation,
        }
    }
}

/// A resource's `spec.interval` and `spec.timeout`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Timing {
    pub interval: Duration,
    pub timeout: Duration,
}

impl Default for Timing {
    fn default() -> Self {
        Self {
            interval: Duration::from_secs(60),
            timeout: Duration::from_secs(300),
        }
    }
}

impl Timing {
    pub fn of(spec: &SyncSpec) -> Result<Self, Failure> {
        let mut timing = Self::default();
        if let Some(text) = &spec.interval {
            timing.interval = parse_duration("interval", text)?;
        }
        if let Some(text) = &spec.timeout {
            timing.timeout = parse_duration("timeout", text)?;
        }
        Ok(timing)
    }
}

/// Anything shorter than a second counts as a second.
pub fn parse_duration(field: &str, text: &str) -> Result<Duration, Failure> {
    match duration::parse(text) {
        Ok(parsed) => Ok(parsed.max(Duration::from_secs(1))),
        Err(why) => Err(Failure::invalid_spec(format!("spec.{field}: {why}"))),
    }
}
