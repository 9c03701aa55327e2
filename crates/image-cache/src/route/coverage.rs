//! Counts the workloads that would outlive their registries, for the gauges.
//!
//! Each image is judged by the function that `kubectl kuik audit` uses. Unlike the audit, this leaves
//! out what has opted out of the cache, knows nothing of the failover's alternates, and judges a pod
//! on the node that it has.

use std::collections::HashMap;

use cache_client::route::{Cover, Scope, Subject};
use image_usage::{owners::Owners, pods::Pod};
use jiff::Timestamp;
use kuik_core::rewrite::MANAGED_LABEL;

use super::Observer;
use crate::demand::{Templates, Usage};

#[derive(Default)]
pub struct Coverage {
    pub cached: usize,
    pub on_nodes: usize,
    pub at_risk: usize,
    /// The recent pods that the webhook should have been called for, and was not.
    pub unadmitted_pods: usize,
}

impl Coverage {
    /// A pod is recent if it was created after `since`.
    pub fn take(observer: &Observer, templates: &Templates, since: Timestamp) -> Self {
        let rules = observer.rules();
        let mut usages = observer.pods.values();
        usages.extend(templates.current().iter().map(|next| next.usage.clone()));
        let mut coverage = Self::default();
        let mut worst = HashMap::new();
        for usage in usages {
            let mut pod = Pod::default();
            pod.metadata.labels = Some(usage.metadata.labels());
            let namespace = &usage.identity.namespace;
            let selected = |scope: Scope| observer.observed.selected(scope, namespace, &pod);

            let own_uid = &usage.metadata.workload_uid;
            let top_owner = templates.above(own_uid).last();
            let top_uid = top_owner.map_or_else(|| own_uid.clone(), |owner| owner.uid);
            let cover = cover_of(observer, &usage, &pod);
            let known = worst.entry(top_uid).or_insert(Cover::Served);
            if cover > *known {
                *known = cover;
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

        for cover in worst.into_values() {
            match cover {
                Cover::Served => coverage.cached += 1,
                Cover::ServedByPeers => coverage.on_nodes += 1,
                Cover::Unchecked(_) | Cover::NotServed(_) => coverage.at_risk += 1,
            }
        }
        coverage
    }
}

/// The worst cover among the images of a pod or a template.
fn cover_of(observer: &Observer, usage: &Usage, pod: &Pod) -> Cover {
    if usage.failing.is_some() {
        return Cover::NotServed("it is failing to pull now".into());
    }
    let node = usage.node.as_deref();
    let covers = usage.images.iter().map(|used| {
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
    });
    covers.max().unwrap_or(Cover::Served)
}
