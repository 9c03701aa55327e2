//! `spec.dependsOn`: which resource waits for which. All of it follows from specs and statuses.

use std::collections::{BTreeMap, VecDeque};

use controller_kit::watch::{Cache, Key};
use kube::ResourceExt;
use kuik_core::{
    api::sync::{ClusterRef, DeletionPolicy, RemoteRootSyncSet},
    conditions::{self, READY},
    failure::Failure,
    names::is_object_name,
    text::shorten,
};

use super::status::has_failed_as_a_whole;
use crate::cluster::Permissions;

const MAX_DEPENDENCIES: usize = 32;

/// Every RemoteRootSyncSet, indexed by those that it depends on.
pub type Resources = Cache<RemoteRootSyncSet, Key>;

pub fn cache() -> Resources {
    Cache::indexed(named_by)
}

/// The resources that one depends on.
pub fn named_by(resource: &RemoteRootSyncSet) -> Vec<Key> {
    let own_namespace = resource.namespace().unwrap_or_default();
    let dependencies = resource.spec.depends_on.iter().take(MAX_DEPENDENCIES);
    dependencies
        .map(|dependency| {
            Key::new(
                dependency.namespace.as_ref().unwrap_or(&own_namespace),
                &dependency.name,
            )
        })
        .collect()
}

/// Refuses dependencies that no wait could ever satisfy.
pub fn check(
    resources: &Resources,
    permissions: &Permissions,
    key: &Key,
    resource: &RemoteRootSyncSet,
) -> Result<(), Failure> {
    if resource.spec.depends_on.len() > MAX_DEPENDENCIES {
        return Err(Failure::invalid_spec(format!(
            "spec.dependsOn passes the limit of {MAX_DEPENDENCIES}"
        )));
    }
    for (index, dependency) in resource.spec.depends_on.iter().enumerate() {
        let namespace = dependency.namespace.as_deref().unwrap_or(key.namespace());
        let why = if !is_object_name(namespace) || !is_object_name(&dependency.name) {
            "its name or namespace is invalid"
        } else if namespace != key.namespace() && !permissions.allow_cross_namespace_refs {
            "it is in another namespace, which needs --allow-cross-namespace-refs"
        } else {
            continue;
        };
        return Err(Failure::invalid_spec(format!(
            "spec.dependsOn[{index}]: {why}"
        )));
    }
    let Some(cycle) = cycle_through(resources, key) else {
        return Ok(());
    };
    let names: Vec<_> = cycle.iter().map(Key::to_string).collect();
    let message = format!("spec.dependsOn has a cycle: {}", names.join(" needs "));
    Err(Failure::stalled("DependencyCycle", shorten(&message, 2000)))
}

/// The shortest way from a resource back to itself, with that resource at both ends.
fn cycle_through(resources: &Resources, start: &Key) -> Option<Vec<Key>> {
    let mut needed_by: BTreeMap<Key, Key> = BTreeMap::new();
    let mut unvisited = VecDeque::from([start.clone()]);
    while !needed_by.contains_key(start) {
        let key = unvisited.pop_front()?;
        for dependency in resources
            .get(&key)
            .as_deref()
            .map(named_by)
            .unwrap_or_default()
        {
            if !needed_by.contains_key(&dependency) {
                needed_by.insert(dependency.clone(), key.clone());
                unvisited.push_back(dependency);
            }
        }
    }

    let mut cycle = vec![start.clone()];
    loop {
        let dependent = needed_by.get(cycle.last()?)?;
        cycle.push(dependent.clone());
        if dependent == start {
            cycle.reverse();
            return Some(cycle);
        }
    }
}

/// Why a target may not have a new revision of `resource` yet, if it may not.
pub fn why_wait(
    resources: &Resources,
    resource: &RemoteRootSyncSet,
    target: &ClusterRef,
) -> Option<String> {
    named_by(resource).into_iter().find_map(|key| {
        let why = check_ready(resources.get(&key).as_deref(), target).err()?;
        Some(format!("waiting for {key}, which {why}"))
    })
}

fn check_ready(
    dependency: Option<&RemoteRootSyncSet>,
    target: &ClusterRef,
) -> Result<(), &'static str> {
    const NOT_READY: &str = "is not Ready on this target";

    let dependency = dependency.ok_or("does not exist")?;
    if dependency.metadata.deletion_timestamp.is_some() {
        return Err("is being deleted");
    }
    let status = dependency.status.as_ref().ok_or(NOT_READY)?;
    if status.observed_generation != dependency.metadata.generation {
        return Err(NOT_READY);
    }
    if has_failed_as_a_whole(status) {
        return Err("has failed");
    }
    let there = status.target(target).ok_or("does not have this target")?;
    if !conditions::is_true(&there.conditions, READY) {
        return Err(NOT_READY);
    }
    Ok(())
}

/// A dependent whose objects must go before those of `resource`, when both are being deleted.
///
/// An operator is then still there to clear the finalizers of its resources.
pub fn leaving_first(
    resources: &Resources,
    key: &Key,
    resource: &RemoteRootSyncSet,
) -> Option<Key> {
    let is_deleting = |resource: &RemoteRootSyncSet| {
        resource.metadata.deletion_timestamp.is_some()
            && resource.spec.deletion_policy == DeletionPolicy::Delete
    };
    if !is_deleting(resource) || cycle_through(resources, key).is_some() {
        return None;
    }
    // Otherwise anyone could hold up the deletion by naming this resource.
    let mut dependents = resources.find_keys(key);
    dependents.retain(|dependent| dependent.namespace() == key.namespace());
    dependents.into_iter().find(|dependent| {
        resources
            .get(dependent)
            .is_some_and(|found| is_deleting(&found))
    })
}

#[cfg(test)]
mod tests {
    use kuik_core::api::sync::{Dependency, SyncSpec};

    use super::*;

    fn message_of(name: &str, graph: &[(&str, &[&str])]) -> Option<String> {
        let resources = cache();
        resources.preload(graph.iter().map(|(name, needed)| {
            let dependency = |name: &&str| Dependency {
                name: name.to_string(),
                namespace: None,
            };
            let spec = SyncSpec {
                depends_on: needed.iter().map(dependency).collect(),
                ..SyncSpec::default()
            };
            let mut resource = RemoteRootSyncSet::new(name, spec);
            resource.metadata.namespace = Some("n".into());
            (Key::of(&resource), resource)
        }));
        let key = Key::new("n", name);
        let checked = check(
            &resources,
            &Permissions::default(),
            &key,
            &resources.get(&key).unwrap(),
        );
        Some(checked.err()?.message)
    }

    #[test]
    fn only_the_members_of_a_cycle_report_it() {
        let graph: &[(&str, &[&str])] = &[
            ("a", &["absent", "b"]),
            ("b", &["c"]),
            ("c", &["a"]),
            ("outside", &["a", "b"]),
            ("self", &["self"]),
        ];
        assert_eq!(
            message_of("b", graph).unwrap(),
            "spec.dependsOn has a cycle: n/b needs n/c needs n/a needs n/b"
        );
        assert!(
            message_of("self", graph)
                .unwrap()
                .ends_with(": n/self needs n/self")
        );
        assert_eq!(message_of("outside", graph), None);
    }
}
