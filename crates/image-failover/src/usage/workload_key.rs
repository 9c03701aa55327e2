//! Names a workload whose template can be switched.

use controller_kit::watch::Key;
use derive_more::Display;
use image_usage::owners::Owner;

/// The kinds whose template can change.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Display)]
pub enum Kind {
    Deployment,
    StatefulSet,
    DaemonSet,
    CronJob,
}

impl Kind {
    /// In the order of their declaration.
    pub const ALL: [Self; 4] = [
        Self::Deployment,
        Self::StatefulSet,
        Self::DaemonSet,
        Self::CronJob,
    ];

    pub fn of(owner: &Owner) -> Option<Self> {
        Self::ALL
            .into_iter()
            .find(|kind| *kind.group() == *owner.group && kind.to_string() == *owner.kind)
    }

    pub fn group(self) -> &'static str {
        if self == Self::CronJob {
            "batch"
        } else {
            "apps"
        }
    }

    pub fn path_to_pod_spec(self) -> &'static [&'static str] {
        if self == Self::CronJob {
            &["spec", "jobTemplate", "spec", "template", "spec"]
        } else {
            &["spec", "template", "spec"]
        }
    }
}

#[derive(Clone, PartialEq, Eq, Hash, Display)]
#[display("{kind} {key}")]
pub struct WorkloadKey {
    pub kind: Kind,
    pub key: Key,
}

impl WorkloadKey {
    pub fn owner(&self, uid: &str) -> Owner {
        Owner {
            group: self.kind.group().into(),
            kind: self.kind.to_string().into(),
            name: self.key.name().into(),
            uid: uid.into(),
        }
    }
}
