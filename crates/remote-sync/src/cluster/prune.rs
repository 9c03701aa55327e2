//! Deletes the objects that a resource no longer wants on a target, one phase after another.
//!
//! A phase begins once the objects of those before it are gone. So an operator is still there to
//! clear the finalizers of its resources. An object that is no longer ours, or that must stay, is
//! let go: it leaves the inventory, and stays in the cluster.

use std::collections::{BTreeMap, BTreeSet};

use controller_kit::has_code;
use serde::de::IgnoredAny;

use super::{
    api::{Cluster, Place},
    claims::{Claim, Guard, PruneCandidate, Verdict},
    inventory::{Entries, InventoryEntry},
    ownership::is_prunable,
    refusal::describe_failure,
};
use crate::package::{Id, Stage, marks};

/// Those of Kubernetes' own groups whose names have a dot, less the ending `.k8s.io`. Some custom
/// groups have that ending too.
const BUILT_IN_GROUPS: [&str; 12] = [
    "admissionregistration",
    "apiregistration",
    "certificates",
    "coordination",
    "discovery",
    "flowcontrol.apiserver",
    "networking",
    "node",
    "rbac.authorization",
    "resource",
    "scheduling",
    "storage",
];

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Phase {
    CustomResources,
    /// A definition takes along the resources that others have made, which need the operator too.
    Definitions,
    Webhooks,
    Rest,
    Settings,
    Namespaces,
}

impl Phase {
    fn of(id: &Id) -> Self {
        let short_name = id.group.strip_suffix(".k8s.io");
        let is_built_in = !id.group.contains('.')
            || short_name.is_some_and(|name| BUILT_IN_GROUPS.contains(&name));
        match id.stage() {
            Stage::Definitions if id.is_namespace() => Self::Namespaces,
            Stage::Definitions => Self::Definitions,
            Stage::Webhooks => Self::Webhooks,
            Stage::Settings => Self::Settings,
            Stage::Rest if is_built_in => Self::Rest,
            Stage::Rest => Self::CustomResources,
        }
    }
}

/// What keeps pruning from being done, as a phrase for each object.
#[derive(Default)]
pub struct Pruned {
    pub failures: Vec<String>,
    pub waits: Vec<String>,
}

impl Pruned {
    pub fn is_done(&self) -> bool {
        self.failures.is_empty() && self.waits.is_empty()
    }
}

enum PruneOutcome {
    Gone,
    LetGo,
    /// It is let go because of a mark.
    Protected(Place),
    Waits(String),
}

/// Deletes `unwanted` as far as that can be done now, and takes what is gone out of `inventory`.
pub async fn prune(
    cluster: &mut Cluster,
    guard: &Guard<'_>,
    unwanted: &BTreeSet<Id>,
    inventory: &mut Entries,
) -> Pruned {
    let mut pruned = Pruned::default();
    let mut phases: BTreeMap<Phase, Vec<(Id, InventoryEntry)>> = BTreeMap::new();
    let mut staying = Vec::new();
    for (id, entry) in inventory.iter() {
        if unwanted.contains(id) {
            phases
                .entry(Phase::of(id))
                .or_default()
                .push((id.clone(), entry.clone()));
        } else {
            staying.push(id.clone());
        }
    }
    if phases.is_empty() {
        return pruned;
    }
    let risk = Risk::of(unwanted);
    let mut claims = match guard
        .claimants
        .claims(guard.owner, &|id| risk.covers(id))
        .await
    {
        Ok(claims) => claims,
        Err(why) => {
            pruned.waits.push(format!("nothing is deleted yet: {why}"));
            return pruned;
        }
    };

    for objects in phases.into_values() {
        for (id, entry) in objects {
            match delete(cluster, guard, &id, &entry, &staying, &mut claims).await {
                Ok(PruneOutcome::Gone) => drop(inventory.remove(&id)),
                Ok(PruneOutcome::LetGo) => staying.push(id),
                Ok(PruneOutcome::Protected(place)) => {
                    spare_holders(&place, inventory);
                    staying.push(id);
                }
                Ok(PruneOutcome::Waits(why)) => pruned.waits.push(format!("{id}: {why}")),
                Err(error) => pruned
                    .failures
                    .push(format!("cannot prune {}", describe_failure(&id, error))),
            }
        }
        // What was let go stays listed until the end, so that a later pass spares its Namespace.
        if !pruned.is_done() {
            return pruned;
        }
    }
    inventory.retain(|id, _| !unwanted.contains(id));
    pruned
}

/// Takes `unwanted` out of `inventory`, and leaves those objects in the cluster.
pub async fn forget(
    cluster: &mut Cluster,
    unwanted: &BTreeSet<Id>,
    inventory: &mut Entries,
) -> Pruned {
    let mut pruned = Pruned::default();
    let has_holders = inventory.keys().any(|id| id.stage() == Stage::Definitions);
    for id in unwanted {
        let Some(entry) = inventory.remove(id).filter(|_| has_holders) else {
            continue;
        };
        match cluster.find(id, &entry.version).await {
            Ok(Some((place, live))) if marks::forbids_deletion(&live) => {
                spare_holders(&place, inventory)
            }
            Err(error) if !has_code(&error, 403) => {
                pruned
                    .failures
                    .push(format!("cannot read {}", describe_failure(id, error)));
                inventory.insert(id.clone(), entry);
            }
            _ => {}
        }
    }
    pruned
}

/// A protected object is not in the inventory for good. Its Namespace or its definition may be deleted
/// much later, and must not take it along then.
pub(super) fn spare_holders(protected: &Place, inventory: &mut Entries) {
    let (_, plural) = protected.collection().rsplit_once('/').unwrap_or_default();
    let definition = format!("{plural}.{}", protected.id.group);
    for (id, entry) in inventory {
        let holds_it = id.is_namespace() && id.name == protected.id.namespace;
        let defines_it = id.defined_group().is_some() && id.name == definition;
        entry.is_spared |= holds_it || defines_it;
    }
}

async fn delete(
    cluster: &mut Cluster,
    guard: &Guard<'_>,
    id: &Id,
    entry: &InventoryEntry,
    staying: &[Id],
    claims: &mut Vec<Claim>,
) -> kube::Result<PruneOutcome> {
    let (place, live) = match cluster.find(id, &entry.version).await {
        Ok(Some(found)) => found,
        Ok(None) => return Ok(PruneOutcome::Gone),
        // No apply of it was ever accepted, and these credentials may not even look.
        Err(error) if has_code(&error, 403) && entry.uid.is_empty() => {
            return Ok(PruneOutcome::Gone);
        }
        Err(error) => return Err(error),
    };
    let candidate = PruneCandidate {
        id,
        version: &entry.version,
        live: &live,
    };
    if marks::forbids_deletion(&live) {
        return Ok(PruneOutcome::Protected(place));
    }
    if !is_prunable(&live, guard.owner)
        || entry.is_spared
        || staying.iter().any(|other| candidate.takes(other))
    {
        return Ok(PruneOutcome::LetGo);
    }

    if live["metadata"]["deletionTimestamp"].is_null() {
        match guard.judge(cluster, &candidate, claims).await? {
            Verdict::Delete => {}
            Verdict::HandOver => return Ok(PruneOutcome::LetGo),
            Verdict::Wait(why) => {
                return Ok(PruneOutcome::Waits(format!("it is not deleted yet: {why}")));
            }
        }
        match cluster.delete(&place, &live).await {
            Err(error) if has_code(&error, 409) => {
                return Ok(PruneOutcome::Waits("it keeps changing".into()));
            }
            outcome => outcome?,
        }
        if cluster.get::<IgnoredAny>(&place.path).await?.is_none() {
            return Ok(PruneOutcome::Gone);
        }
    }
    Ok(PruneOutcome::Waits(
        match live["metadata"]["finalizers"][0].as_str() {
            Some(finalizer) => format!("it is being deleted, and has the finalizer {finalizer}"),
            None => "it is being deleted".into(),
        },
    ))
}

/// A quick test for the objects that deleting some others may take along.
struct Risk<'a> {
    names: BTreeSet<(&'a str, &'a str)>,
    defined_groups: BTreeSet<&'a str>,
}

impl<'a> Risk<'a> {
    fn of(unwanted: &'a BTreeSet<Id>) -> Self {
        Self {
            names: unwanted.iter().map(|id| (&*id.kind, &*id.name)).collect(),
            defined_groups: unwanted.iter().filter_map(Id::defined_group).collect(),
        }
    }

    fn covers(&self, id: &Id) -> bool {
        self.names.contains(&(&id.kind, &id.name))
            || self.names.contains(&("Namespace", &id.namespace))
            || self.defined_groups.contains(&*id.group)
    }
}
