//! Keeps one namespace's fills from spending all of a registry's quota.

use std::{
    collections::BTreeSet,
    sync::Arc,
    time::{Duration, Instant},
};

use kuik_core::expiring::ExpiringMap;
use oci_registry::Quota;
use parking_lot::Mutex;

use super::namespace_shares::most_of;

/// This is the period of Docker Hub's quota.
const MEMORY: Duration = Duration::from_secs(6 * 3600);

/// How many metered requests the fills of each namespace have made.
#[derive(Default)]
pub struct QuotaShares {
    by_registry_and_namespace: Mutex<ExpiringMap<(String, Arc<str>), u64>>,
}

impl QuotaShares {
    /// Notes a fill, from the quota before and after it. Its namespaces split the cost.
    pub fn note(
        &self,
        registry: &str,
        namespaces: &BTreeSet<Arc<str>>,
        before: Quota,
        after: Quota,
    ) {
        let cost = before.remaining.saturating_sub(after.remaining);
        let now = Instant::now();
        let mut spent = self.by_registry_and_namespace.lock();
        for namespace in namespaces {
            let key = (registry.to_owned(), namespace.clone());
            let earlier = spent.get(&key, now).copied().unwrap_or(0);
            let total = earlier + cost.div_ceil(namespaces.len() as u64);
            spent.insert(key, total.min(used(after)), now, MEMORY);
        }
    }

    /// Whether a fill for these namespaces may have some of the `spare` requests of `quota`.
    pub fn may_spend(
        &self,
        registry: &str,
        namespaces: &BTreeSet<Arc<str>>,
        quota: Quota,
        spare: u64,
    ) -> bool {
        let now = Instant::now();
        let spent = self.by_registry_and_namespace.lock();
        let spent_by = |namespace: &Arc<str>| {
            let key = (registry.to_owned(), namespace.clone());
            spent.get(&key, now).copied().unwrap_or(0)
        };
        // What the registry has given back since is no longer anyone's.
        let least = namespaces
            .iter()
            .map(spent_by)
            .min()
            .unwrap_or(0)
            .min(used(quota));
        least < most_of(least.saturating_add(spare))
    }
}

fn used(quota: Quota) -> u64 {
    quota.limit.saturating_sub(quota.remaining)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_namespace_that_never_stops_leaves_a_tenth_and_goes_on_when_the_quota_is_back() {
        let shares = QuotaShares::default();
        let quota = |remaining| Quota {
            limit: 100,
            remaining,
        };
        let [greedy, modest] = ["greedy", "modest"].map(|name| BTreeSet::from([Arc::from(name)]));
        let mut remaining = 100;
        while shares.may_spend("r.example", &greedy, quota(remaining), remaining) {
            shares.note("r.example", &greedy, quota(remaining), quota(remaining - 2));
            remaining -= 2;
        }
        assert_eq!(remaining, 10);
        assert!(shares.may_spend("r.example", &modest, quota(10), 10));
        assert!(!shares.may_spend("r.example", &modest, quota(10), 0));
        assert!(shares.may_spend("other.example", &greedy, quota(10), 10));
        assert!(shares.may_spend("r.example", &greedy, quota(100), 100));
    }
}
