//! Keeps what the statuses say of a registry in line with how it answers.
//!
//! Routers, alerts and the plugin read a registry's health from the statuses of its images. So checks
//! are made out of turn when other work finds a registry failing or recovered, and when a status
//! blames a registry that may be answering.

use std::{collections::HashSet, sync::Arc, time::Duration};

use cache_client::registries::{self, RegistryState};
use kuik_core::ImageRef;
use oci_registry::Finding;
use tokio::time::sleep;

use super::UpstreamChecks;

const HEALTH_POLL: Duration = Duration::from_secs(2);

impl UpstreamChecks {
    /// Notes that the status of an image counts against its registry. The fault may be that image's
    /// alone, or a request may have timed out after the registry came back.
    pub fn note_failure(&self, image: &ImageRef) {
        self.blamed.lock().insert(image.repo().registry().into());
    }

    /// Brings the statuses into line with the registries' health. Never returns.
    pub async fn follow_health(self: &Arc<Self>) {
        let mut were_in_trouble = HashSet::new();
        loop {
            // These wait for one poll, since an answer in the second of a failure does not end it.
            let blamed = std::mem::take(&mut *self.blamed.lock());
            sleep(HEALTH_POLL).await;
            let registries = self.credentials.registry.registries().into_keys();
            let in_trouble: HashSet<_> = registries
                .filter(|registry| self.is_failing(registry))
                .collect();
            for registry in in_trouble.difference(&were_in_trouble) {
                self.check_one_of(registry);
            }
            for registry in were_in_trouble.difference(&in_trouble) {
                self.check_unknown_of(registry);
            }
            for registry in blamed {
                let is_down = in_trouble.contains(&registry) && self.has_failed_check(&registry);
                if is_down || self.check_if_shown_down(&registry) {
                    self.blamed.lock().insert(registry);
                }
            }
            were_in_trouble = in_trouble;
        }
    }

    /// Whether the latest check at a registry has got no answer.
    fn has_failed_check(&self, registry: &str) -> bool {
        let observations = self.observations.lock();
        let latest = observations
            .iter()
            .filter(|(image, _)| image.repo().registry() == registry)
            .max_by_key(|(_, observation)| observation.at);
        let finding = latest.and_then(|(_, observation)| observation.finding.as_ref());
        matches!(finding, Some(Finding::Unknown(error)) if !error.is_refusal())
    }

    /// If the statuses show a registry as down, asks about one image that could prove them wrong. Gives
    /// whether it has asked.
    fn check_if_shown_down(self: &Arc<Self>, registry: &str) -> bool {
        let entries = self.credentials.demand.cached_images.values();
        let objects = entries.iter().map(|entry| &entry.object);
        let states = RegistryState::of_each(objects.clone());
        if states.get(registry).and_then(RegistryState::down).is_none() {
            return false;
        }
        let candidates = objects
            .filter(|object| object.own_status().is_some_and(registries::was_last_shown))
            .filter_map(|object| self.store.image(&object.image()?))
            .filter(|stored| stored.image.repo().registry() == registry);
        let Some(stored) =
            candidates.min_by_key(|stored| (stored.visibility, stored.image.clone()))
        else {
            return false;
        };
        self.request(&stored.image);
        true
    }

    /// One image is enough to tell the routers of a whole registry.
    fn check_one_of(self: &Arc<Self>, registry: &str) {
        let stored = self.store.images();
        let of_registry = stored
            .iter()
            .filter(|stored| stored.image.repo().registry() == registry);
        if let Some(stored) = of_registry.min_by_key(|stored| (stored.visibility, &stored.image)) {
            self.request(&stored.image);
        }
    }

    fn check_unknown_of(self: &Arc<Self>, registry: &str) {
        let mut unknown = Vec::new();
        for (image, observation) in self.observations.lock().iter() {
            if image.repo().registry() == registry
                && matches!(observation.finding, Some(Finding::Unknown(_)))
            {
                unknown.push(image.clone());
            }
        }
        for image in &unknown {
            self.request(image);
        }
    }
}
