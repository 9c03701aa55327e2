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
        namespace_shares::{self, Excess, implicit_limit, most_of},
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

        // The shares take a walk over the store, which is spared while no limit can be near.
        let fullness = self.measure();
        let is_roomy = fullness
            .capacity
            .is_none_or(|capacity| fullness.protected <= most_of(capacity));
        let namespaces = self.demand.namespaces_of(image);
        let is_unlimited =
            |namespace: &Arc<str>| self.demand.namespace_limits.of(namespace).is_none();
        if namespaces.is_empty() || (is_roomy && namespaces.iter().any(is_unlimited)) {
            return Ok(());
        }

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

    /// The bytes of the images that each namespace uses. A fill that is under way counts in place of
    /// what it will replace.
    pub fn namespace_bytes(&self) -> BTreeMap<Arc<str>, u64> {
        let mut versions = HashMap::new();
        for stored in self.store.images() {
            versions.insert(stored.image.clone(), stored.unpinned());
        }
        for version in self.store.index.images() {
            if version.is_being_filled() {
                versions.insert(version.image.clone(), version);
            }
        }
        let used: Vec<_> = versions
            .into_iter()
            .map(|(image, version)| (version, self.demand.namespaces_of(&image)))
            .collect();
        let records = used
            .iter()
            .map(|(version, namespaces)| (&***version, namespaces));
        namespace_shares::bytes_by_namespace(records)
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
