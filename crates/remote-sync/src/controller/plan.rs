//! The plan pass: gives each target of a resource its order, and writes the resource's status.
//!
//! It never waits for a target or a registry, so the status stays current whatever they do.

use std::time::Duration;

use controller_kit::{
    Process,
    queue::{Action, Queue},
    watch::Key,
    write,
};
use jiff::Timestamp;
use kube::{Api, Resource, ResourceExt};
use kuik_core::api::sync::{FINALIZER, OLD_FINALIZER, RemoteRootSyncSet, SyncStatus};

use super::{
    assignments::Assignments,
    copies::{Copies, Restored},
    dependencies::Resources,
    resolution::{Resolution, Resolutions, SpecVersion},
    rollout::Rollout,
    status, verdicts,
    work::Work,
};
use crate::cluster::{Permissions, inventory::Inventories};

/// How soon a stored revision that could not be read is tried again.
const RESTORE_RETRY: Duration = Duration::from_secs(30);

pub struct Planner {
    pub process: Process,
    pub permissions: Permissions,
    pub resources: Resources,
    pub inventories: Inventories,
    pub resolutions: Resolutions,
    pub assignments: Assignments,
    pub copies: Copies,
    pub queue: Queue<Work>,
}

impl Planner {
    pub async fn reconcile(&self, key: &Key) -> anyhow::Result<Action> {
        match self.resources.get(key) {
            None => self.assignments.withdraw(key),
            Some(resource) if resource.metadata.deletion_timestamp.is_some() => {
                self.wind_down(key, &resource).await?
            }
            Some(resource) => self.roll_out(key, &resource).await?,
        }
        Ok(Action::await_change())
    }

    async fn roll_out(&self, key: &Key, resource: &RemoteRootSyncSet) -> kube::Result<()> {
        if resource.spec.suspend {
            self.assignments.withdraw(key);
        }
        // Nothing is applied before the finalizer is there. Its write prompts the next pass.
        if let Some(finalizers) = write::with_finalizer(resource, FINALIZER) {
            write::finalizers(&self.process, &self.api(key), resource, finalizers).await?;
            return Ok(());
        }

        let old = resource.status.clone().unwrap_or_default();
        let generation = resource.metadata.generation;
        if resource.spec.suspend {
            let new = status::suspended(&old, generation, Timestamp::now());
            return self.write_status(key, resource, &old, &new).await;
        }

        // Until this spec is resolved the status stays, and its observedGeneration shows that it is
        // behind. Only a rollback does not wait for that, since a registry may hang.
        let resolution = match self.resolutions.get(key) {
            Some(resolution) if resolution.spec_version == SpecVersion::of(resource) => resolution,
            _ if verdicts::is_rollback_due(resource) => Resolution::unfinished(resource),
            _ => return Ok(()),
        };

        // A failure is written down before anything follows from it, so that it cannot be forgotten.
        let now = Timestamp::now();
        let failed = verdicts::failures(resource, &resolution.releases, &self.assignments, now);
        if failed != old.failed {
            let new = SyncStatus {
                failed,
                ..old.clone()
            };
            self.queue.push(Work::Plan(key.clone()));
            return self.write_status(key, resource, &old, &new).await;
        }

        let advance = |restored: &Restored| {
            self.rollout(key, resource, &old, restored)
                .advance(&resolution)
        };
        let mut report = advance(&Restored::new());
        if !report.to_restore.is_empty() {
            let wanted = std::mem::take(&mut report.to_restore);
            let restored = Box::pin(self.copies.restore(key, wanted, &resolution.releases)).await;
            if restored.values().any(Result::is_err) {
                self.queue
                    .push_after(Work::Plan(key.clone()), RESTORE_RETRY);
            }
            report = advance(&restored);
        }
        let new = report.status(&old, generation, Timestamp::now());
        self.write_status(key, resource, &old, &new).await
    }

    /// Leaves every target of a deleted resource, and then lets the resource go.
    async fn wind_down(&self, key: &Key, resource: &RemoteRootSyncSet) -> kube::Result<()> {
        let old = resource.status.clone().unwrap_or_default();
        let report = self
            .rollout(key, resource, &old, &Restored::new())
            .leave_all();
        if report.targets.is_empty() {
            self.copies.discard(key).await?;
            let mut finalizers = resource.finalizers().to_vec();
            finalizers.retain(|name| name != FINALIZER && name != OLD_FINALIZER);
            write::finalizers(&self.process, &self.api(key), resource, finalizers).await?;
            return Ok(());
        }
        let new = report.status(&old, resource.metadata.generation, Timestamp::now());
        self.write_status(key, resource, &old, &new).await
    }

    fn rollout<'a>(
        &'a self,
        key: &'a Key,
        resource: &'a RemoteRootSyncSet,
        status: &'a SyncStatus,
        restored: &'a Restored,
    ) -> Rollout<'a> {
        Rollout {
            key,
            resource,
            status,
            permissions: &self.permissions,
            resources: &self.resources,
            inventories: &self.inventories,
            assignments: &self.assignments,
            queue: &self.queue,
            restored,
        }
    }

    fn api(&self, key: &Key) -> Api<RemoteRootSyncSet> {
        Api::namespaced(self.process.client.clone(), key.namespace())
    }

    async fn write_status(
        &self,
        key: &Key,
        resource: &RemoteRootSyncSet,
        old: &SyncStatus,
        new: &SyncStatus,
    ) -> kube::Result<()> {
        let api = self.api(key);
        let Some(written) = write::status(&self.process, &api, resource, Some(old), new).await?
        else {
            return Ok(());
        };
        self.resources.wrote(written, std::convert::identity);
        if let Some(event) = status::event(old, new) {
            event
                .publish(&self.process, &resource.object_ref(&()))
                .await;
        }
        Ok(())
    }
}
