//! Builds a [`Demand`] that no watch feeds.

use std::sync::Arc;

use cache_client::route::Settings;
use controller_kit::watch::{Cache, Key};
use image_usage::pods::Pod;
use kuik_core::api::cache::CachedImage;
use serde_json::{Value, json};

use super::{CachedImageEntry, Defaults, Demand, Usage};

/// The namespace of the pods that [`add_pod`] adds.
const NAMESPACE: &str = "shop";

/// The demand of an empty cluster, whose caches are complete.
pub fn demand(settings: Settings) -> Arc<Demand> {
    let nodes = Cache::indexed(|_| Vec::new());
    let defaults = Defaults {
        platforms: vec!["amd64".parse().unwrap()],
        ..Defaults::default()
    };
    let demand = Demand::new(settings, nodes, defaults);
    demand.nodes.preload([]);
    demand.pods.preload([]);
    demand.cached_images.preload([]);
    demand.repositories.preload([]);
    demand.withdrawals.declared.preload([]);
    demand.templates.mark_synced();
    demand
}

pub fn add_pod(demand: &Demand, name: &str, spec: Value) {
    let pod = json!({"metadata": {"namespace": NAMESPACE, "name": name}, "spec": spec});
    let pod: Pod = serde_json::from_value(pod).unwrap();
    let usage = Usage::of_pod(&demand.rules, &pod, None, |_| false).unwrap();
    demand.pods.preload([(Key::of(&pod), usage)]);
}

pub fn add_cached_image(demand: &Demand, spec: Value) {
    let name = format!("image-{}", demand.cached_images.len());
    add_object(
        demand,
        CachedImage::new(&name, serde_json::from_value(spec).unwrap()),
    );
}

pub fn add_object(demand: &Demand, object: CachedImage) {
    let key = Key::of(&object);
    demand
        .cached_images
        .preload([(key, CachedImageEntry::new(object))]);
}
