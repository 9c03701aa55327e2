//! Answers a dry-run pod that asks whether its images would outlive their registries.

use std::collections::BTreeMap;

use cache_client::route::{Cover, EXPLAIN_ANNOTATION, Explanation};
use image_usage::{images, pods::Pod};
use kuik_core::ImageRef;
use serde_json::{Value, json};

use super::{Router, mutate::entry_path};
use crate::demand::{Selected, Use};

/// The JSON Patch operation with the answer.
pub fn answer(router: &Router, namespace: &str, pod: &Pod) -> Value {
    let observer = &router.observer;
    let explanation = Explanation {
        images: covers(router, namespace, pod),
        is_cache_ready: observer.observed.is_cache_ready(),
        nodes_without_proxy: observer.nodes_without_proxy().len(),
    };
    json!({
        "op": "add",
        "path": entry_path("annotations", EXPLAIN_ANNOTATION),
        "value": json!(explanation).to_string(),
    })
}

/// A router knows only the pods, and so asks a controller first.
fn is_used_in(router: &Router, namespace: &str, image: &ImageRef) -> bool {
    let key = Use::Image(image.clone());
    let usages = match &router.judge {
        Some(judge) => judge.credentials.demand.usages(&key),
        None => router.observer.pods.find(&key),
    };
    usages
        .iter()
        .any(|usage| *usage.identity.namespace == *namespace)
}

fn covers(router: &Router, namespace: &str, pod: &Pod) -> BTreeMap<String, Cover> {
    let observer = &router.observer;
    let rules = observer.rules();
    let pod_scope = rules.pod_scope(namespace, pod);
    let mut covers = BTreeMap::new();
    for named in images::named_by(pod).filter(|named| named.may_be_pulled()) {
        let Ok(image) = named.parse() else {
            continue;
        };
        let slot = named.slot;
        let settings = &rules.settings;
        let selected = Selected {
            scope: settings.container_scope(&pod_scope, &named.written, &image, slot.pull_policy),
            is_proxied: named.written != slot.image,
            written: named.written,
            slot,
            image,
        };
        let is_used = is_used_in(router, namespace, &selected.image);
        let cover = observer.with_facts_in_pod(namespace, pod, &selected, &[], |facts| {
            facts.cover_for_tenant(slot.place, is_used)
        });
        // An image that stands in several places is as safe as in the worst of them.
        let known = covers.entry(selected.written).or_insert(Cover::Served);
        if cover > *known {
            *known = cover;
        }
    }
    covers
}
