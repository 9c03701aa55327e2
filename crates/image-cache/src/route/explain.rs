//! Answers a dry-run pod that asks whether its images would outlive their registries.

use std::collections::BTreeMap;

use cache_client::route::{Cover, EXPLAIN_ANNOTATION, Explanation};
use image_usage::{images, pods::Pod};
use serde_json::{Value, json};

use super::{Observer, mutate::entry_path};
use crate::demand::Selected;

/// The JSON Patch operation with the answer, if the pod asks for one.
pub fn answer(observer: &Observer, namespace: &str, pod: &Pod) -> Option<Value> {
    pod.annotation(EXPLAIN_ANNOTATION)?;
    let explanation = Explanation {
        images: covers(observer, namespace, pod),
        is_cache_ready: observer.observed.is_cache_ready(),
        nodes_without_proxy: observer.nodes_without_proxy(),
    };
    Some(json!({
        "op": "add",
        "path": entry_path("annotations", EXPLAIN_ANNOTATION),
        "value": json!(explanation).to_string(),
    }))
}

fn covers(observer: &Observer, namespace: &str, pod: &Pod) -> BTreeMap<String, Cover> {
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
        let cover = observer.with_facts_in_pod(namespace, pod, &selected, &[], |facts| {
            facts.cover(slot.place)
        });
        // An image that stands in several places is as safe as in the worst of them.
        let known = covers.entry(selected.written).or_insert(Cover::Served);
        if cover > *known {
            *known = cover;
        }
    }
    covers
}
