//! Has nodes pull images ahead of their pods.
//!
//! The leader writes an order into the ImagePeer of a few nodes at a time, and each proxy answers
//! on that object's status. An order stays for as long as the image is wanted there. So the proxy
//! pulls again what the kubelet has collected, and the eraser knows what to keep.

mod plan;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use cache_client::peers::PeerEntry;
use controller_kit::{Process, if_found, queue::Action, watch::Key, write};
use jiff::Timestamp;
use kube::{Api, api::Patch};
use kuik_core::api::{
    cache::CachedImage,
    peer::{ImagePeer, PullOrder},
    pull_ahead::PullAheadStatus,
};
use serde_json::json;

use self::plan::NodeView;
use super::Directory;
use crate::demand::{Demand, Use};

const PEERS_OFF: &str = "the cache runs without --peers; install the component peers";

type Orders = BTreeMap<String, PullOrder>;

/// The reconciler of the orders on all ImagePeers.
pub struct PullAheads {
    pub process: Process,
    pub demand: Arc<Demand>,
    /// This is absent without `--peers`.
    pub directory: Option<Directory>,
}

impl PullAheads {
    /// How far each request on an object has come.
    pub fn progress(
        &self,
        object: &CachedImage,
        now: Timestamp,
    ) -> BTreeMap<String, PullAheadStatus> {
        match &self.directory {
            Some(directory) if !plan::requests(object).is_empty() => {
                plan::plan(object, &views(directory), now).progress
            }
            _ => plan::all_failed(object, PEERS_OFF),
        }
    }

    pub async fn reconcile(&self) -> anyhow::Result<Action> {
        let Some(directory) = &self.directory else {
            return Ok(Action::await_change());
        };
        let nodes = views(directory);
        let requested = self.demand.cached_images.find(&Use::PulledAhead);
        let mut wanted = HashMap::<String, Orders>::new();
        for entry in &requested {
            if let Some(image) = entry.image()
                && !entry.is_being_deleted()
            {
                for (node, order) in plan::plan(&entry.object, &nodes, Timestamp::now()).orders {
                    let orders = wanted.entry(node).or_default();
                    orders.insert(image.to_string(), order);
                }
            }
        }

        // One node whose object cannot be written must not keep the others from their orders.
        let mut outcome = Ok(());
        for view in &nodes {
            let orders = wanted.remove(&view.name).unwrap_or_default();
            if let Some(peer) = &view.peer
                && peer.orders != orders
            {
                let written = self.write(directory, &view.name, &peer.orders, &orders);
                outcome = outcome.and(written.await);
            }
        }
        outcome?;
        if requested.is_empty() {
            return Ok(Action::await_change());
        }
        // A node's pull also times out.
        Ok(Action::requeue(plan::PULL_TIMEOUT / 10))
    }

    async fn write(
        &self,
        directory: &Directory,
        node: &str,
        old: &Orders,
        new: &Orders,
    ) -> kube::Result<()> {
        let patch = json!({"spec": {"pulls": write::difference(&json!(old), json!(new))}});
        let api = Api::<ImagePeer>::all(self.process.client.clone());
        let params = write::params(&self.process);
        if let Some(written) = if_found(api.patch(node, &params, &Patch::Merge(patch)).await)? {
            directory.peers.wrote(written, PeerEntry::of);
        }
        Ok(())
    }
}

fn views(directory: &Directory) -> Vec<NodeView> {
    let view = |key: Key| {
        Some(NodeView {
            name: key.name().into(),
            node: directory.nodes.get(&key)?,
            peer: directory.peers.get(&key),
            has_ready_proxy: directory.has_ready_proxy(key.name()),
        })
    };
    let keys = directory.nodes.keys();
    keys.into_iter().filter_map(view).collect()
}
