//! What every resource wants on each of its targets, as far as the controller knows right now.
//!
//! A pass asks this before it deletes an object, or takes one from another resource.

use std::{collections::BTreeSet, sync::Arc};

use anyhow::{Result, bail};
use controller_kit::{explain, watch::Key};
use futures::{FutureExt, future::BoxFuture};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::Api;
use kuik_core::api::sync::{ClusterRef, RemoteRootSyncSet};

use super::{
    assignments::Assignments,
    dependencies::Resources,
    resolution::{Resolution, Resolutions, SpecVersion},
    target_state::TargetState,
    verdicts::Verdicts,
};
use crate::{
    cluster::{
        Claim, Claimants, Cluster, Connect, Evidence, OtherOwners, Wanted,
        inventory::{Inventories, Inventory, short_uid},
    },
    package::{Id, Release},
};

type Filter<'a> = &'a (dyn Fn(&Id) -> bool + Sync);

pub struct DesiredState {
    pub inventory_api: Api<ConfigMap>,
    pub connector: Arc<dyn Connect>,
    pub resources: Resources,
    pub inventories: Inventories,
    pub resolutions: Resolutions,
    pub assignments: Assignments,
}

impl DesiredState {
    pub async fn connect(&self, owner: &Key, target: &ClusterRef) -> Result<Cluster, String> {
        self.connector.connect(target, owner.namespace()).await
    }

    pub async fn inventory(&self, owner: &Key, target: &ClusterRef) -> Result<Inventory> {
        Inventory::load(self.inventory_api.clone(), owner, target).await
    }

    /// A resource that is being deleted wants nothing.
    fn live_resource(&self, key: &Key) -> Option<Arc<RemoteRootSyncSet>> {
        let resource = self.resources.get(key)?;
        resource
            .metadata
            .deletion_timestamp
            .is_none()
            .then_some(resource)
    }

    fn current_resolution(&self, key: &Key, resource: &RemoteRootSyncSet) -> Option<Resolution> {
        let resolution = self.resolutions.get(key)?;
        (resolution.spec_version == SpecVersion::of(resource)).then_some(resolution)
    }

    /// The targets that a resource names, or else those that it has been applied to.
    fn targets(&self, key: &Key, resolution: Option<&Resolution>) -> BTreeSet<ClusterRef> {
        if let Some(waves) = resolution.and_then(|resolution| resolution.targets.as_ref()) {
            return waves.keys().cloned().collect();
        }
        managed_targets(key, &self.inventories, &self.assignments)
    }

    async fn all_claims(&self, asker: &Key, is_at_risk: Filter<'_>) -> Result<Vec<Claim>> {
        let mut claims = Vec::new();
        for key in self.resources.keys() {
            let Some(resource) = self.live_resource(&key) else {
                continue;
            };
            let resolution = self.current_resolution(&key, &resource);
            // A resource of another namespace could otherwise hold up everyone's deletions.
            if resolution.is_none()
                && !resource.spec.suspend
                && key.namespace() == asker.namespace()
            {
                bail!("it is not known yet what {key} wants");
            }
            let targets = self.targets(&key, resolution.as_ref());
            if key == *asker {
                require_every_release(resolution.as_ref(), &targets)?;
            }
            for target in targets {
                let newest = newest_release(&resource, resolution.as_ref(), &target);
                claims.extend(self.claims_on(&key, target, newest, is_at_risk).await?);
            }
        }
        Ok(claims)
    }

    /// A target wants its newest release, and until it has been given that, also what it has.
    async fn claims_on(
        &self,
        owner: &Key,
        target: ClusterRef,
        newest: Option<&Arc<Release>>,
        is_at_risk: Filter<'_>,
    ) -> Result<Vec<Claim>> {
        let assignment = self.assignments.get(owner, &target);
        let earlier = match assignment
            .as_ref()
            .and_then(|assignment| assignment.release())
        {
            Some(given) if newest.is_some_and(|newest| newest.revision == given.revision) => {
                Vec::new()
            }
            Some(given) => objects_of(given, is_at_risk),
            None => self.listed_objects(owner, &target, is_at_risk).await?,
        };
        let claim = |objects, is_outdated| Claim {
            owner: owner.clone(),
            target: target.clone(),
            objects,
            is_outdated,
        };
        let mut claims = Vec::new();
        if let Some(newest) = newest {
            claims.push(claim(objects_of(newest, is_at_risk), false));
        }
        claims.push(claim(earlier, newest.is_some()));
        claims.retain(|claim| !claim.objects.is_empty());
        Ok(claims)
    }

    async fn listed_objects(
        &self,
        owner: &Key,
        target: &ClusterRef,
        is_at_risk: Filter<'_>,
    ) -> Result<Vec<Wanted>> {
        let entries = self.inventory(owner, target).await?.entries;
        let at_risk = entries.into_iter().filter(|(id, _)| is_at_risk(id));
        Ok(at_risk
            .map(|(id, entry)| Wanted {
                id,
                version: entry.version,
            })
            .collect())
    }

    async fn find_evidence(&self, claim: &Claim, object: &Wanted) -> Evidence {
        let listed_uid = match self.inventory(&claim.owner, &claim.target).await {
            Ok(mut inventory) => inventory.entries.remove(&object.id).map(|entry| entry.uid),
            Err(error) => {
                return Evidence {
                    seen_uid: Err(explain(&error)),
                    listed_uid: None,
                };
            }
        };
        let listed_uid = listed_uid.filter(|uid| !uid.is_empty());
        // A canary prunes while every later wave still has the old release. It must not have to
        // reach them all.
        let seen_uid = if claim.is_outdated {
            Ok(listed_uid.clone())
        } else {
            self.look_up(claim, object).await
        };
        Evidence {
            seen_uid,
            listed_uid,
        }
    }

    /// The short UID that an object has on a claim's target right now.
    async fn look_up(&self, claim: &Claim, object: &Wanted) -> Result<Option<String>, String> {
        // The target's own passes keep trying it, so this one need not wait for it too.
        let assignment = self.assignments.get(&claim.owner, &claim.target);
        if let Some(TargetState::Error(why)) =
            assignment.and_then(|assignment| assignment.progress.state)
        {
            return Err(why);
        }
        let mut cluster = self.connect(&claim.owner, &claim.target).await?;
        match cluster.find(&object.id, &object.version).await {
            Ok(found) => Ok(found.map(|(_, live)| short_uid(&live))),
            Err(error) => Err(controller_kit::describe(&error)),
        }
    }

    async fn is_applied_by(&self, owner: &Key, id: &Id, uid: &str) -> Result<bool> {
        let Some(resource) = self.live_resource(owner) else {
            return Ok(false);
        };
        let resolution = self.current_resolution(owner, &resource);
        let is_it = |other: &Id| id.is_written_as(other);
        for target in self.targets(owner, resolution.as_ref()) {
            let newest = newest_release(&resource, resolution.as_ref(), &target);
            if self
                .claims_on(owner, target.clone(), newest, &is_it)
                .await?
                .is_empty()
            {
                continue;
            }
            // An entry without a UID is for an object of this name that is just being applied.
            if let Some(entry) = self.inventory(owner, &target).await?.entries.get(id)
                && (entry.uid.is_empty() || entry.uid == uid)
            {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

/// The targets of a resource that have an inventory or an order.
pub fn managed_targets(
    key: &Key,
    inventories: &Inventories,
    assignments: &Assignments,
) -> BTreeSet<ClusterRef> {
    let subjects = inventories.find(key);
    let with_inventory = subjects.iter().map(|subject| subject.target.clone());
    // The watch may not have shown an inventory that was written a moment ago.
    with_inventory.chain(assignments.targets(key)).collect()
}

/// The release that a target is to get. One that has failed or been rolled back is not wanted.
fn newest_release<'a>(
    resource: &RemoteRootSyncSet,
    resolution: Option<&'a Resolution>,
    target: &ClusterRef,
) -> Option<&'a Arc<Release>> {
    let release = resolution?.release(target)?;
    let is_barred = Verdicts::of(resource, target).bars(&release.named_revision());
    (!is_barred).then_some(release)
}

/// A target whose release is not known may be a new name for the cluster that is asked about.
fn require_every_release(
    resolution: Option<&Resolution>,
    targets: &BTreeSet<ClusterRef>,
) -> Result<()> {
    let Some(resolution) = resolution.filter(|resolution| resolution.targets.is_some()) else {
        bail!("its targets are not known");
    };
    match targets
        .iter()
        .find(|target| resolution.release(target).is_none())
    {
        Some(target) => bail!("it is not known what {} is to have", target.label()),
        None => Ok(()),
    }
}

fn objects_of(release: &Release, is_at_risk: Filter<'_>) -> Vec<Wanted> {
    let mut objects = Vec::new();
    for object in release.objects() {
        let id = release.id(object);
        if is_at_risk(&id) {
            let version = object.version.clone();
            objects.push(Wanted { id, version });
        }
    }
    objects
}

impl Claimants for DesiredState {
    fn claims<'a>(
        &'a self,
        asker: &'a Key,
        is_at_risk: Filter<'a>,
    ) -> BoxFuture<'a, Result<Vec<Claim>>> {
        self.all_claims(asker, is_at_risk).boxed()
    }

    fn evidence<'a>(&'a self, claim: &'a Claim, object: &'a Wanted) -> BoxFuture<'a, Evidence> {
        self.find_evidence(claim, object).boxed()
    }
}

impl OtherOwners for DesiredState {
    fn still_applies<'a>(
        &'a self,
        owner: &'a Key,
        id: &'a Id,
        uid: &'a str,
    ) -> BoxFuture<'a, Result<bool>> {
        self.is_applied_by(owner, id, uid).boxed()
    }
}
