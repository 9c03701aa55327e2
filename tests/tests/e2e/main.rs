//! End-to-end scenarios. Each has servers of its own, and prints their logs when it fails.

mod air_gap;
mod alerts;
mod audit;
mod charts;
mod clouds;
mod custom_resources;
mod differential;
mod image_cache;
mod image_failover;
mod image_volumes;
mod kit;
mod kubeconfigs;
mod links;
mod manual;
mod node_eraser;
mod plugin;
mod registry_client;
mod registry_push;
mod remote_sync;
mod shipping;
mod situations;
mod tag_policy;
mod tenants;
mod uninstall;

/// Fails unless `text` contains every one of `parts`.
#[track_caller]
fn assert_mentions(text: impl ToString, parts: &[&str]) {
    let text = text.to_string();
    for part in parts {
        assert!(text.contains(part), "{part:?} is not in: {text}");
    }
}
