//! One pass over a CachedImage. This file observes and acts, and [`decide`] makes the plan between.

mod decide;
mod deletion;
mod expiry;
mod limit_notices;
mod observed;
mod status;
mod tag_hold;
#[cfg(test)]
mod tests;
mod upstream;
mod writer;

use std::{collections::HashMap, sync::Arc, time::Duration};

use cache_client::registries;
use controller_kit::{Process, explain, queue::Action, watch::Key, write};
use jiff::Timestamp;
use kuik_core::{ImageRef, api::cache::CACHED_IMAGE_FINALIZER, expiring::ExpiringMap};
use parking_lot::Mutex;
use serde_json::Value;
use tokio::time::timeout;

use self::{
    decide::Plan, limit_notices::LimitNotices, observed::Observed, tag_hold::ObservedHold,
    writer::Writer,
};
use super::{
    Parts, STORE_DEADLINE, Timing, adopt, private_image::Audiences, upstream_check::UpstreamChecks,
};
use crate::{
    demand::{CachedImageEntry, Demand, RepositoryEntry, Use},
    fill::{FillError, Filler, Priority},
    holds::{HoldState, Holds, Release},
    peers::cache::pull_ahead::PullAheads,
    store::Store,
};

const LOOPBACK_REGISTRY: &str =
    "its registry is a loopback address, which --insecure-registries does not name";

/// How soon an object is looked at again that has been restored, and one whose hold is not recorded.
const RESTORATION_PAUSE: Duration = Duration::from_millis(250);
const HOLD_RETRY: Duration = Duration::from_secs(10);

/// The reconciler of CachedImages.
pub struct CachedImages {
    process: Process,
    demand: Arc<Demand>,
    store: Arc<Store>,
    filler: Arc<Filler>,
    holds: Arc<Holds>,
    audiences: Audiences,
    upstream_checks: Arc<UpstreamChecks>,
    pull_aheads: Arc<PullAheads>,
    timing: Timing,
    forced: FirstSeen,
    overdue: FirstSeen,
    limit_notices: LimitNotices,
    /// The UIDs of the objects that have just had an owner which did not exist.
    recent_orphans: Mutex<ExpiringMap<Option<String>, ()>>,
}

/// When each object was first seen in some state, for as long as it stays so.
#[derive(Default)]
struct FirstSeen(Mutex<HashMap<Key, Timestamp>>);

impl FirstSeen {
    fn since(&self, key: &Key, is_in_state: bool, now: Timestamp) -> Option<Timestamp> {
        if !is_in_state {
            self.forget(key);
            return None;
        }
        Some(*self.0.lock().entry(key.clone()).or_insert(now))
    }

    fn forget(&self, key: &Key) {
        self.0.lock().remove(key);
    }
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
            holds: parts.holds.clone(),
            audiences,
            upstream_checks,
            pull_aheads,
            timing,
            forced: FirstSeen::default(),
            overdue: FirstSeen::default(),
            limit_notices: LimitNotices::new(parts.process.clone(), parts.demand.clone()),
            recent_orphans: Mutex::default(),
        }
    }

    pub async fn reconcile(&self, key: &Key) -> anyhow::Result<Action> {
        let Some(entry) = self.demand.cached_images.get(key) else {
            self.forced.forget(key);
            self.overdue.forget(key);
            return Ok(Action::await_change());
        };
        let mut writer = Writer::new(&self.process, &self.demand, entry.object.clone());
        if entry.is_being_deleted() {
            self.overdue.forget(key);
            Box::pin(self.finalize(&mut writer, &entry)).await?;
            return Ok(Action::await_change());
        }
        let why = match &entry.source_image {
            Ok(image) if self.demand.rules.can_reach(image.repo()) => {
                return self.reconcile_valid(&mut writer, &entry, image).await;
            }
            Ok(_) => LOOPBACK_REGISTRY.into(),
            Err(why) => why.to_string(),
        };
        let plan = decide::invalid(&entry.object, &why, Timestamp::now());
        self.execute(&mut writer, plan).await?;
        Ok(Action::await_change())
    }

    async fn reconcile_valid(
        &self,
        writer: &mut Writer<'_>,
        entry: &CachedImageEntry,
        image: &ImageRef,
    ) -> anyhow::Result<Action> {
        let hold = self.sync_hold(image).await;
        if hold == Ok(HoldState::Restoring) {
            return Ok(Action::requeue(RESTORATION_PAUSE));
        }
        let repositories = self.repositories_of(image).await?;
        let hold_error = hold.as_ref().err().map(String::as_str);
        let plan =
            self.observe_and_decide(entry, image, &repositories, hold_error, Timestamp::now());
        if plan.expire {
            return Ok(match Box::pin(self.expire(writer, image)).await? {
                Release::Outdated => Action::requeue(HOLD_RETRY),
                _ => Action::await_change(),
            });
        }
        if plan.fill {
            let priority = if decide::is_forced(&entry.object) {
                Priority::Requested
            } else {
                Priority::Routine
            };
            self.filler.start(image, priority);
        }
        if plan.check {
            self.upstream_checks.request(image);
        }
        let wake_after = plan.wake_after;
        self.execute(writer, plan).await?;
        if writer
            .object
            .own_status()
            .is_some_and(registries::has_failed)
        {
            self.upstream_checks.note_failure(image);
        }

        let last_error = self
            .filler
            .jobs
            .status(image)
            .last
            .and_then(|last| last.error);
        if let Some(FillError::NamespaceLimit(excesses)) = last_error {
            Box::pin(self.limit_notices.tell(image, &excesses)).await?;
        }

        let is_recorded = hold.is_ok() && self.sync_hold(image).await == Ok(HoldState::Recorded);
        let retry = (!is_recorded).then_some(HOLD_RETRY);
        Ok(Action::requeue_if_some(
            wake_after.into_iter().chain(retry).min(),
        ))
    }

    /// The pass goes on if this fails, since the status must tell of a store that is away, and a
    /// deletion reads the hold for itself.
    async fn sync_hold(&self, image: &ImageRef) -> Result<HoldState, String> {
        let outcome = match timeout(STORE_DEADLINE, Box::pin(self.holds.sync(image))).await {
            Ok(outcome) => outcome.map_err(|error| explain(&error)),
            Err(_) => Err(format!("no answer came within {STORE_DEADLINE:?}")),
        };
        outcome.inspect_err(|why| tracing::debug!("its hold is not recorded yet: {why}"))
    }

    async fn execute(&self, writer: &mut Writer<'_>, mut plan: Plan) -> kube::Result<()> {
        // The finalizer goes before the status. Whoever deletes the object on seeing it Ready could
        // otherwise get past the finalizer, and the store would then restore the object.
        if !write::has_finalizer(&writer.object, CACHED_IMAGE_FINALIZER)
            && let Some(patch) = plan.patch.take()
        {
            self.patch(writer, patch).await?;
            // Each pass begins with the hold, which records only an object with the finalizer. So Ready
            // is left to the pass that this patch brings.
            if plan.status.is_cached {
                return Ok(());
            }
        }
        writer.write_status(&plan.status).await?;
        for event in plan.events {
            writer.publish(event).await;
        }
        // A later patch goes after it, since the removal of `forceUpdate` tells people that the status
        // is current.
        if let Some(patch) = plan.patch {
            self.patch(writer, patch).await?;
        }
        Ok(())
    }

    async fn patch(&self, writer: &mut Writer<'_>, patch: Value) -> kube::Result<()> {
        let before = writer.object.clone();
        writer.patch(patch).await?;
        self.note_new_owner(&before, &writer.object);
        Ok(())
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
        hold_error: Option<&str>,
        now: Timestamp,
    ) -> Plan {
        let object_key = Key::of(&entry.object);
        let is_forced = decide::is_forced(&entry.object);
        let expires_at = entry.object.spec.expires_at.as_ref();
        let is_overdue = expires_at.is_some_and(|date| date.0 <= now);
        // The fill is read before the store. One that ends in between then shows as running, and
        // triggers another pass.
        let fills = self.filler.jobs.status(image);
        let withdrawals = &self.demand.withdrawals;
        let stored = self.store.image(image);
        let stored = stored.filter(|stored| {
            self.store.is_intact(stored) && withdrawals.of_record(stored).is_none()
        });
        let inputs_changed = fills.last.as_ref().is_some_and(|last| match &last.error {
            Some(FillError::Withdrawn(refused)) => withdrawals.of_digest(&refused.digest).is_none(),
            Some(_) => last.inputs != self.filler.planner.order(image).inputs(),
            None => false,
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
            withdrawal: self.demand.withdrawal_of(image),
            tag_hold: ObservedHold::of(
                &self.demand,
                image,
                stored.as_ref().map(|stored| stored.record()),
            ),
            backend_error: self.store.backend_error(),
            hold_error,
            platforms: self.demand.platforms(),
            stage: fills.stage,
            outcome: fills.last,
            inputs_changed,
            forced_since: self.forced.since(&object_key, is_forced, now),
            overdue_since: self.overdue.since(&object_key, is_overdue, now),
            check: self.upstream_checks.last(image),
            pull_ahead: self.pull_aheads.progress(&entry.object, now),
            timing: self.timing,
        };
        decide::decide(&observed, now)
    }
}
