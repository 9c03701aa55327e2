//! Keeps each namespace within its limit. Nothing is evicted for that: a namespace at its limit gets no
//! new image cached.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use kuik_core::{
    api::cache::NAMESPACE_LIMIT,
    transfer::{NamespaceUsage, UsageReport},
};

use super::{Capacity, Fullness};
use crate::{
    fill::{
        FillError,
        namespace_shares::{Excess, implicit_limit},
    },
    store::IndexedImage,
};

impl Capacity {
    /// An image is let in if one of its namespaces has room for its share. What an administrator
    /// retains is let in anyway, and so is a new record of an image that is stored.
    pub(super) fn check_namespaces(&self, newcomer: &IndexedImage) -> Result<(), FillError> {
        let image = &newcomer.image;
        let entries = self.demand.cached_images_of(image);
        let stored = self.store.image(image);
        if entries.iter().any(|entry| entry.object.spec.is_retained())
            || stored.is_some_and(|stored| stored.root == newcomer.root)
        {
            return Ok(());
        }

        let namespaces = self.demand.namespaces_of(image);
        if namespaces.is_empty() {
            return Ok(());
        }

        let fullness = self.measure();
        let shares = self.namespace_bytes();
        let mut excesses = Vec::new();
        for namespace in namespaces {
            let bytes = shares.get(&namespace).copied().unwrap_or(0);
            match self.limit_of(&namespace, bytes, &fullness) {
                Some(limit) if bytes > limit => excesses.push(Excess {
                    namespace,
                    bytes,
                    limit,
                }),
                _ => return Ok(()),
            }
        }
        Err(FillError::NamespaceLimit(excesses))
    }

    fn limit_of(&self, namespace: &str, bytes: u64, fullness: &Fullness) -> Option<u64> {
        let implicit = || {
            Some(implicit_limit(
                fullness.capacity?,
                fullness.protected,
                bytes,
            ))
        };
        self.demand.namespace_limits.of(namespace).or_else(implicit)
    }

    /// The bytes of the images that each namespace uses.
    pub fn namespace_bytes(&self) -> BTreeMap<Arc<str>, u64> {
        self.usage.by_namespace()
    }

    /// What `kubectl kuik cache usage` shows.
    pub fn report(&self) -> UsageReport {
        let fullness = self.measure();
        let mut shares = self.namespace_bytes();
        let mut refused = HashMap::<_, usize>::new();
        for entry in self.demand.cached_images.values() {
            if entry.object.failure_reason() == Some(NAMESPACE_LIMIT)
                && let Some(image) = entry.image()
            {
                for namespace in self.demand.namespaces_of(image) {
                    shares.entry(namespace.clone()).or_default();
                    *refused.entry(namespace).or_default() += 1;
                }
            }
        }
        let limits = &self.demand.namespace_limits;
        let describe = |(name, bytes): (Arc<str>, u64)| NamespaceUsage {
            name: name.to_string(),
            bytes,
            limit: self.limit_of(&name, bytes, &fullness),
            is_limit_set: limits.of(&name).is_some(),
            refused_images: refused.get(&name).copied().unwrap_or(0),
            problem: limits.problem_of(&name),
        };
        UsageReport {
            stored_bytes: fullness.stored,
            capacity_bytes: fullness.capacity,
            namespaces: shares.into_iter().map(describe).collect(),
        }
    }
}
