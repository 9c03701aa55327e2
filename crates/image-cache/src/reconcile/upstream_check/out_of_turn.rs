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
use crate::store::PinnedImage;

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
            // One image is enough to tell the routers of a whole registry.
            for registry in in_trouble.difference(&were_in_trouble) {
                self.check_one_of(registry, &self.store.images());
            }
            for registry in were_in_trouble.difference(&in_trouble) {
                self.check_unknown_of(registry);
            }
            let (down, in_doubt): (Vec<_>, Vec<_>) = blamed.into_iter().partition(|registry| {
                in_trouble.contains(registry) && self.unanswered.lock().contains(registry)
            });
            let asked = self.check_those_shown_down(in_doubt);
            self.blamed.lock().extend(down.into_iter().chain(asked));
            were_in_trouble = in_trouble;
        }
    }

    /// Asks each of these registries that the statuses show as down about one image that could prove
    /// them wrong. Gives those that it has asked.
    fn check_those_shown_down(self: &Arc<Self>, mut in_doubt: Vec<String>) -> Vec<String> {
        if in_doubt.is_empty() {
            return in_doubt;
        }
        let entries = self.credentials.demand.cached_images.values();
        let objects = entries.iter().map(|entry| &entry.object);
        let states = RegistryState::of_each(objects.clone());
        let last_shown: Vec<_> = objects
            .filter(|object| object.own_status().is_some_and(registries::was_last_shown))
            .filter_map(|object| self.store.image(&object.image()?))
            .collect();
        in_doubt.retain(|registry| {
            let is_shown_down = states.get(registry).and_then(RegistryState::down).is_some();
            is_shown_down && self.check_one_of(registry, &last_shown)
        });
        in_doubt
    }

    /// Asks about one of the candidates from a registry, and prefers a public one, which needs no login.
    /// Gives whether there was any.
    fn check_one_of(self: &Arc<Self>, registry: &str, candidates: &[Arc<PinnedImage>]) -> bool {
        let of_registry = candidates
            .iter()
            .filter(|stored| stored.image.repo().registry() == registry);
        let chosen = of_registry.min_by_key(|stored| (stored.visibility, &stored.image));
        if let Some(stored) = chosen {
            self.request(&stored.image);
        }
        chosen.is_some()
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
