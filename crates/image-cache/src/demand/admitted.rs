//! Pods that the webhook has just let in. A node can pull for one before the watch shows it.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use kuik_core::expiring::ExpiringMap;
use parking_lot::Mutex;
use registry_access::pull_secrets::PullIdentity;

use super::{Usage, Use};

/// This is longer than a healthy watch lags. It is still short, because a later admission step may
/// refuse the pod.
const MEMORY: Duration = Duration::from_secs(15);

/// The uses of the pods that were admitted lately.
#[derive(Default)]
pub struct Admitted {
    identities: Mutex<ExpiringMap<Use, Arc<PullIdentity>>>,
}

impl Admitted {
    pub fn remember(&self, usage: &Usage) {
        let now = Instant::now();
        let mut identities = self.identities.lock();
        for key in usage.keys() {
            identities.insert(key, usage.identity.clone(), now, MEMORY);
        }
    }

    pub fn contains(&self, key: &Use) -> bool {
        self.identity(key).is_some()
    }

    /// Whose credentials the last pod with this use has.
    pub fn identity(&self, key: &Use) -> Option<Arc<PullIdentity>> {
        self.identities.lock().get(key, Instant::now()).cloned()
    }
}
