//! One pass over a CachedImage. This file observes and acts, and [`decide`] makes the plan between.

mod decide;
mod observed;
mod status;
#[cfg(test)]
mod tests;
mod upstream;

use std::{collections::HashMap, sync::Arc};

use controller_kit::{Process, describe, events::Event, queue::Action, watch::Key, write};
use jiff::Timestamp;
use kube::{Api, Resource};
use kuik_core::{
    ImageRef,
    api::cache::{CACHED_IMAGE_FINALIZER, CachedImage, CachedImageStatus, phase},
};
use parking_lot::Mutex;
use serde_json::json;

use self::{decide::Plan, observed::Observed};
use super::{Parts, Timing, adopt, private_image::Audiences, upstream_check::UpstreamChecks};
use crate::{
    demand::{CachedImageEntry, Demand, RepositoryEntry, Use},
    fill::{Filler, Priority},
    metrics::Counters,
    peers::cache::pull_ahead::PullAheads,
    store::Store,
};

const LOOPBACK_REGISTRY: &str =
    "its registry is a loopback address, which --insecure-registries does not name";

/// The reconciler of CachedImages.
pub struct CachedImages {
    process: Process,
    demand: Arc<Demand>,
    store: Arc<Store>,
    filler: Arc<Filler>,
    counters: Counters,
    audiences: Audiences,
    upstream_checks: Arc<UpstreamChecks>,
    pull_aheads: Arc<PullAheads>,
    timing: Timing,
    /// When each pending `forceUpdate` was first seen.
    forced_since: Mutex<HashMap<Key, Timestamp>>,
}

impl CachedImages {
    pub fn new(
        parts: &Parts,
        audiences: Audiences,
        upstream_checks: Arc<UpstreamChecks>,
        pull_aheads: Arc<PullAheads>,
        timing: Timing,
    ) -> Self {
        Self {
            process: parts.process.clone(),
            demand: parts.demand.clone(),
            store: parts.store.clone(),
            filler: parts.filler.clone(),
            counters: parts.counters.clone(),
            audiences,
            upstream_checks,
            pull_aheads,
            timing,
            forced_since: Mutex::default(),
        }
    }

    pub async fn reconcile(&self, key: &Key) -> anyhow::Result<Action> {
        let Some(entry) = self.demand.cached_images.get(key) else {
            self.forced_since.lock().remove(key);
            return Ok(Action::await_change());
        };
        let mut writer = Writer {
            process: &self.process,
            demand: &self.demand,
            api: Api::all(self.process.client.clone()),
            object: entry.object.clone(),
        };
        if entry.is_being_deleted() {
            self.finalize(&mut writer, &entry).await?;
            return Ok(Action::await_change());
        }

        let now = Timestamp::now();
        let plan = match &entry.source_image {
            Err(why) => decide::invalid(&entry.object, &why.to_string(), now),
            Ok(image) if !self.demand.rules.can_reach(image.repo()) => {
                decide::invalid(&entry.object, LOOPBACK_REGISTRY, now)
            }
            Ok(image) => {
                let repositories = self.repositories_of(image).await?;
                let plan = self.observe_and_decide(&entry, image, &repositories, now);
                if plan.fill {
                    let is_forced = decide::is_forced(&entry.object);
                    let priority = if is_forced {
                        Priority::Requested
                    } else {
                        Priority::Routine
                    };
                    self.filler.start(image, priority);
                }
                if plan.check {
                    self.upstream_checks.request(image);
                }
                plan
            }
        };
        writer.execute(plan).await
    }

    /// The Repositories of an image. One is created if there is none.
    async fn repositories_of(&self, image: &ImageRef) -> anyhow::Result<Vec<Arc<RepositoryEntry>>> {
        let mut repositories = self.demand.repositories.find(image.repo());
        if repositories.is_empty() {
            let created = adopt::create_repository(&self.process, image.repo()).await?;
            repositories.push(Arc::new(self.demand.repository_entry(created)));
        }
        Ok(repositories)
    }

    fn observe_and_decide(
        &self,
        entry: &CachedImageEntry,
        image: &ImageRef,
        repositories: &[Arc<RepositoryEntry>],
        now: Timestamp,
    ) -> Plan {
        let forced_since = self.track_force_update(&entry.object, now);
        // The fill is read before the store. One that ends in between then shows as running, and
        // triggers another pass.
        let fills = self.filler.jobs.status(image);
        let stored = self
            .store
            .image(image)
            .filter(|stored| self.store.is_intact(stored));
        let inputs_changed = fills.last.as_ref().is_some_and(|last| {
            last.error.is_some() && last.inputs != self.filler.planner.order(image).inputs()
        });
        let key = Use::Image(image.clone());
        let templates = self.demand.templates.find(&key);
        let mut workloads: Vec<String> = templates
            .iter()
            .map(|template| template.name.to_string())
            .collect();
        // A custom resource may describe several pods with the same image.
        workloads.dedup();
        let owner = repositories
            .iter()
            .find(|repository| !repository.is_being_deleted());
        let intervals = repositories
            .iter()
            .filter_map(|repository| repository.update_interval(entry));
        let observed = Observed {
            object: &entry.object,
            image,
            pods: self.demand.pods.find_keys(&key),
            workloads,
            running_digests: self.demand.running_digests(image),
            just_admitted: self.demand.admitted.contains(&key),
            owner: owner.map(|owner| &owner.object),
            update_interval: intervals.min(),
            stored: stored.as_ref().map(|stored| stored.record()),
            access: self.audiences.get(image),
            backend_error: self.store.backend_error(),
            platforms: self.demand.platforms(),
            stage: fills.stage,
            outcome: fills.last,
            inputs_changed,
            forced_since,
            check: self.upstream_checks.last(image),
            pull_ahead: self.pull_aheads.progress(&entry.object, now),
            timing: self.timing,
        };
        decide::decide(&observed, now)
    }

    /// When the object's `forceUpdate` was first seen, if it has one.
    fn track_force_update(&self, object: &CachedImage, now: Timestamp) -> Option<Timestamp> {
        let mut forced_since = self.forced_since.lock();
        if !decide::is_forced(object) {
            forced_since.remove(&Key::of(object));
            return None;
        }
        Some(*forced_since.entry(Key::of(object)).or_insert(now))
    }

    /// Lets a deleted object go. Its stored copy stays if anything else needs that, since upstream
    /// may be gone.
    async fn finalize(
        &self,
        writer: &mut Writer<'_>,
        entry: &CachedImageEntry,
    ) -> anyhow::Result<()> {
        let Some(finalizers) = write::without_finalizer(&entry.object, CACHED_IMAGE_FINALIZER)
        else {
            return Ok(());
        };
        let attempt = if entry.phase() == phase::TERMINATING {
            Attempt::Retry
        } else {
            Attempt::First
        };
        writer
            .write_status(&status::terminating(&entry.object, Timestamp::now()))
            .await?;
        if let Some(image) = entry.image()
            && !self.is_still_needed(image)
        {
            self.remove_from_store(writer, image, attempt).await?;
        }
        let patch = json!({"metadata": {"finalizers": finalizers}});
        write::merge(&self.process, &writer.api, &writer.object, patch).await?;
        Ok(())
    }

    fn is_still_needed(&self, image: &ImageRef) -> bool {
        let objects = self.demand.cached_images_of(image);
        self.demand.has_workload_with(&Use::Image(image.clone()))
            || objects.iter().any(|object| !object.is_being_deleted())
    }

    async fn remove_from_store(
        &self,
        writer: &Writer<'_>,
        image: &ImageRef,
        attempt: Attempt,
    ) -> anyhow::Result<()> {
        if attempt == Attempt::First {
            let message = format!("removing {image} from the store");
            writer.publish(Event::normal("CleaningUp", message)).await;
        }
        self.filler.jobs.cancel(image).await;
        // A pod may have come while we waited.
        if self.is_still_needed(image) {
            return Ok(());
        }
        match self.store.remove(image).await {
            Ok(was_stored) => {
                self.counters.removed_images.inc_by(was_stored.into());
                let message = format!("{image} has left the store");
                writer.publish(Event::normal("CleanedUp", message)).await;
                Ok(())
            }
            Err(error) => {
                if attempt == Attempt::First {
                    let message = format!("{image} is still stored: {error}");
                    writer
                        .publish(Event::warning("CleanupFailed", message))
                        .await;
                }
                Err(error.into())
            }
        }
    }
}

/// A retry repeats no events.
#[derive(Clone, Copy, PartialEq)]
enum Attempt {
    First,
    Retry,
}

/// Makes the writes of one pass, each on the object as the one before left it.
struct Writer<'a> {
    process: &'a Process,
    demand: &'a Demand,
    api: Api<CachedImage>,
    object: CachedImage,
}

impl Writer<'_> {
    async fn execute(&mut self, plan: Plan) -> anyhow::Result<Action> {
        if plan.expire {
            self.expire().await?;
            return Ok(Action::await_change());
        }
        // The status goes first. The patch may remove `forceUpdate`, which tells people that the
        // status is current.
        self.write_status(&plan.status).await?;
        for event in plan.events {
            self.publish(event).await;
        }
        if let Some(patch) = plan.patch {
            let written = write::merge(self.process, &self.api, &self.object, patch).await?;
            self.remember(written);
        }
        Ok(Action::requeue_if_some(plan.wake_after))
    }

    async fn expire(&self) -> kube::Result<()> {
        let image = &self.object.spec.source_image;
        let message = format!("{image} is unused and its expiry date has passed");
        self.publish(Event::normal("Expiring", message)).await;
        let outcome = write::delete(&self.api, &self.object).await;
        let event = match &outcome {
            Ok(()) => Event::normal("Expired", format!("{image} has expired")),
            Err(error) => Event::warning(
                "ExpiringFailed",
                format!("{image} was not deleted: {}", describe(error)),
            ),
        };
        self.publish(event).await;
        outcome
    }

    async fn write_status(&mut self, status: &CachedImageStatus) -> kube::Result<()> {
        let old = self.object.status.as_ref();
        let written = write::status(self.process, &self.api, &self.object, old, status).await?;
        if let Some(written) = written {
            self.remember(written);
        }
        Ok(())
    }

    fn remember(&mut self, written: CachedImage) {
        self.demand
            .cached_images
            .wrote(written.clone(), CachedImageEntry::new);
        self.object = written;
    }

    async fn publish(&self, event: Event) {
        event
            .publish(self.process, &self.object.object_ref(&()))
            .await;
    }
}
