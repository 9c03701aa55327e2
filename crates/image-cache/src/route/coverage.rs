//! Counts the workloads that would outlive their registries, for the gauges.
//!
//! Each image is judged by the function that `kubectl kuik audit` uses. Unlike the audit, this leaves
//! out what has opted out of the cache, knows nothing of the failover's alternates, and judges a pod
//! on the node that it has.

use std::{collections::HashMap, sync::Arc};

use cache_client::route::{Cover, Scope, WebhookSelectors};
use controller_kit::watch::Key;
use image_usage::pods::Pod;
use jiff::Timestamp;
use kuik_core::rewrite::MANAGED_LABEL;

use super::{Observer, facts::Subject};
use crate::demand::Usage;

#[derive(Default)]
pub struct Census {
    pub cached: usize,
    pub on_nodes: usize,
    pub at_risk: usize,
    /// The recent pods that the webhook should have been called for, and was not.
    pub unadmitted_pods: usize,
}

impl Census {
    /// A pod is recent if it was created after `since`.
    pub fn take(observer: &Observer, templates: Vec<Arc<Usage>>, since: Timestamp) -> Self {
        let rules = observer.rules();
        let configuration = observer.configuration();
        let selectors = configuration.as_deref().and_then(WebhookSelectors::of);
        let mut census = Self::default();
        let mut worst = HashMap::new();
        for usage in observer.pods.values().into_iter().chain(templates) {
            let mut pod = Pod::default();
            pod.metadata.labels = Some(usage.provenance.labels());
            let namespace = rules
                .namespaces
                .get(&Key::global(&usage.identity.namespace));
            let selected =
                |scope: Scope| scope.selected_by(selectors.as_ref(), namespace.as_deref(), &pod);

            let cover = cover_of(observer, &usage, selected);
            let known = worst
                .entry(usage.provenance.workload)
                .or_insert(Cover::Served);
            if cover > *known {
                *known = cover;
            }

            let is_recent = usage.provenance.created.is_some_and(|time| time > since);
            let mut scopes = usage.images.iter().map(|used| selected(used.scope()));
            if is_recent
                && rules.settings.rewrite_images
                && pod.label(MANAGED_LABEL).is_none()
                && scopes.any(|scope| scope == Scope::Routed)
            {
                census.unadmitted_pods += 1;
            }
        }

        for cover in worst.into_values() {
            match cover {
                Cover::Served => census.cached += 1,
                Cover::ServedByPeers => census.on_nodes += 1,
                Cover::Unchecked(_) | Cover::NotServed(_) => census.at_risk += 1,
            }
        }
        census
    }
}

/// The worst cover among the images of a pod or a template.
fn cover_of(observer: &Observer, usage: &Usage, selected: impl Fn(Scope) -> Scope) -> Cover {
    if usage.failing.is_some() {
        return Cover::NotServed("it is failing to pull now".into());
    }
    let covers = usage.images.iter().map(|used| {
        let subject = Subject {
            image: &used.image,
            written: &used.written,
            pull_policy: used.pull_policy,
            scope: selected(used.scope()),
            identity: &usage.identity,
            node: usage.node.as_deref(),
        };
        observer.with_facts(subject, |facts| facts.cover(used.place))
    });
    covers.max().unwrap_or(Cover::Served)
}
