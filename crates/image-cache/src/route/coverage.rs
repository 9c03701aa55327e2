//! Counts the workloads that would outlive their registries, for the gauges.
//!
//! Each image is judged by the function that `kubectl kuik audit` uses. Unlike the audit, this leaves
//! out what has opted out of the cache, knows nothing of the failover's alternates, and judges a pod
//! on the node that it has.

use std::collections::{BTreeMap, HashMap};

use cache_client::route::{Cover, Scope, Subject};
use image_usage::{owners::Owners, pods::Pod};
use jiff::Timestamp;
use kuik_core::{ImageRef, rewrite::MANAGED_LABEL};

use super::Observer;
use crate::demand::{Templates, Usage, UsedImage};

#[derive(Default)]
pub struct Coverage {
    pub cached: usize,
    pub on_nodes: usize,
    pub at_risk: usize,
    /// The recent pods that the webhook should have been called for, and was not.
    pub unadmitted_pods: usize,
    pub by_registry: BTreeMap<String, RegistryCoverage>,
}

/// The workloads that have an image of one registry.
#[derive(Clone, Default)]
pub struct RegistryCoverage {
    pub covered: usize,
    /// Each of the others, with one image that it would lack.
    pub at_risk: Vec<String>,
}

/// A top owner, or a pod without one.
struct Workload {
    /// Such as `CronJob shop/report`.
    name: String,
    /// For each registry, the image with the worst cover.
    worst: BTreeMap<String, (Cover, ImageRef)>,
}

impl Coverage {
    /// A pod is recent if it was created after `since`.
    pub fn take(observer: &Observer, templates: &Templates, since: Timestamp) -> Self {
        let rules = observer.rules();
        // Templates come first, since only they know the name of a workload that has no owner.
        let mut usages = Vec::new();
        for template in templates.current() {
            usages.push((template.name.to_string(), template.usage.clone()));
        }
        for key in observer.pods.keys() {
            usages.extend(
                observer
                    .pods
                    .get(&key)
                    .map(|usage| (format!("Pod {key}"), usage)),
            );
        }

        let mut coverage = Self::default();
        let mut workloads = HashMap::new();
        for (own_name, usage) in usages {
            let mut pod = Pod::default();
            pod.metadata.labels = Some(usage.metadata.labels());
            let namespace = &usage.identity.namespace;
            let selected = |scope: Scope| observer.observed.selected(scope, namespace, &pod);

            let own_uid = &usage.metadata.workload_uid;
            let (uid, name) = match templates.above(own_uid).last() {
                Some(top) => (top.uid, format!("{} {namespace}/{}", top.kind, top.name)),
                None => (own_uid.clone(), own_name),
            };
            let workload = workloads.entry(uid).or_insert(Workload {
                name,
                worst: BTreeMap::new(),
            });
            for used in &usage.images {
                workload.add(&used.image, cover_of(observer, &usage, used, &pod));
            }

            let is_recent = usage.metadata.created.is_some_and(|time| time > since);
            let mut scopes = usage.images.iter().map(|used| selected(used.scope()));
            if is_recent
                && rules.settings.rewrite_images
                && pod.label(MANAGED_LABEL).is_none()
                && scopes.any(|scope| scope == Scope::Routed)
            {
                coverage.unadmitted_pods += 1;
            }
        }
        for workload in workloads.into_values() {
            coverage.count(workload);
        }
        coverage
    }

    fn count(&mut self, workload: Workload) {
        match workload.worst.values().map(|(cover, _)| cover).max() {
            Some(Cover::Served) | None => self.cached += 1,
            Some(Cover::ServedByPeers) => self.on_nodes += 1,
            Some(Cover::Unchecked(_) | Cover::NotServed(_)) => self.at_risk += 1,
        }
        for (registry, (cover, image)) in workload.worst {
            let of_registry = self.by_registry.entry(registry).or_default();
            match cover {
                Cover::Served | Cover::ServedByPeers => of_registry.covered += 1,
                Cover::Unchecked(_) | Cover::NotServed(_) => {
                    of_registry
                        .at_risk
                        .push(format!("{} ({image})", workload.name));
                }
            }
        }
    }
}

impl Workload {
    fn add(&mut self, image: &ImageRef, cover: Cover) {
        let registry = image.repo().registry();
        if self
            .worst
            .get(registry)
            .is_none_or(|(known, _)| cover > *known)
        {
            self.worst.insert(registry.into(), (cover, image.clone()));
        }
    }
}

fn cover_of(observer: &Observer, usage: &Usage, used: &UsedImage, pod: &Pod) -> Cover {
    if usage.failing.is_some() && !used.has_started {
        return Cover::NotServed("it is failing to pull now".into());
    }
    let node = usage.node.as_deref();
    let subject = Subject {
        pod,
        image: &used.image,
        written: &used.written,
        pull_policy: used.pull_policy,
        scope: used.scope(),
        identity: &usage.identity,
        placement: observer.placement(&node),
        proxied_beside: &[],
    };
    observer.with_facts(subject, |facts| facts.cover(used.place))
}
