//! Has nodes pull images ahead of their pods.
//!
//! The leader writes an order into the ImagePeer of a few nodes at a time, and each proxy answers
//! on that object's status. An order stays for as long as the image is wanted there. So the proxy
//! pulls again what the kubelet has collected, and the eraser knows what to keep.

mod automatic;
mod plan;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, HashMap},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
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

pub use self::automatic::Forecast;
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
    /// This is absent without `--auto-pull-ahead`.
    pub forecast: Option<Arc<Forecast>>,
    /// Whether the last pass has found nodes that are about to need an image.
    pub has_needs: Arc<AtomicBool>,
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

        if let Some(forecast) = &self.forecast {
            self.add_automatic_orders(forecast, &nodes, &mut wanted);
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
        if requested.is_empty() && !self.has_needs.load(Relaxed) {
            return Ok(Action::await_change());
        }
        // A node's pull also times out.
        Ok(Action::requeue(plan::PULL_TIMEOUT / 10))
    }

    /// An order that someone has asked for stands.
    fn add_automatic_orders(
        &self,
        forecast: &Forecast,
        nodes: &[NodeView],
        wanted: &mut HashMap<String, Orders>,
    ) {
        let now = Timestamp::now();
        let needs = forecast.needs(nodes, now);
        self.has_needs.store(!needs.is_empty(), Relaxed);
        for (image, names) in forecast.allowed(needs) {
            let mut chosen: Vec<_> = nodes.iter().collect();
            chosen.retain(|view| names.contains(view.name.as_str()));
            let entries = self.demand.cached_images_of(&image);
            let planned = entries
                .first()
                .and_then(|entry| plan::automatic_orders(&entry.object, &chosen, now));
            let Some((name, orders)) = planned else {
                continue;
            };
            for (node, order) in orders {
                let orders = wanted.entry(node).or_default();
                orders.entry(name.clone()).or_insert(order);
            }
        }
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
