//! Keeps the node's ImagePeer true to what the proxy knows.

use std::{collections::BTreeMap, net::SocketAddr, sync::Arc, time::Duration};

use controller_kit::{Process, describe, has_code, write};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Node;
use kube::{Api, Resource, ResourceExt, api::PostParams};
use kuik_core::{
    api::peer::{ImagePeer, ImagePeerSpec, ImagePeerStatus, NameHash, ZONE_LABEL},
    conditions::{Conditions, READY},
};
use serde_json::{Map, Value, json};
use tokio::time::{Instant, sleep};

use super::{
    Holdings,
    holdings::{Inventory, Problem},
};
use crate::{
    peers::node::{
        LocalNode,
        local::{GROUP_LABEL, PLATFORM_LABELS},
    },
    proxy::Origins,
};

/// Changes are gathered for this long.
const PAUSE: Duration = Duration::from_millis(250);
const RETRY: Duration = Duration::from_secs(5);
/// The byte counts alone cause a write at most this often.
const COUNTS_INTERVAL: Duration = Duration::from_secs(45);

pub struct Reporter {
    pub process: Process,
    pub local: Arc<LocalNode>,
    pub holdings: Arc<Holdings>,
    pub origins: Origins,
    /// Where other nodes are served, or why they cannot be.
    pub address: Result<SocketAddr, String>,
    pub certificate: String,
}

impl Reporter {
    /// Never returns.
    pub async fn run(self) {
        self.local.peers.synced().await;
        let mut status_written_at = Instant::now();
        loop {
            match self.report(&mut status_written_at).await {
                Ok(()) => self.local.report_due.notified().await,
                // The watch is about to show what has changed.
                Err(error) if has_code(&error, 409) => {}
                Err(error) => {
                    tracing::warn!("cannot write this node's ImagePeer: {}", describe(&error));
                    sleep(RETRY).await;
                }
            }
            sleep(PAUSE).await;
        }
    }

    async fn report(&self, status_written_at: &mut Instant) -> kube::Result<()> {
        let (Some(node), Some(inventory)) = (self.local.node(), self.holdings.inventory()) else {
            return Ok(());
        };
        let api = Api::<ImagePeer>::all(self.process.client.clone());
        let mut object = match self.local.peer() {
            Some(object) => object,
            None => {
                let mut new = ImagePeer::new(&self.local.name, ImagePeerSpec::default());
                // The object goes when its Node does. Some API servers let an owner be added later
                // only by whoever may delete the object.
                new.owner_references_mut().extend(node.owner_ref(&()));
                self.remember(api.create(&PostParams::default(), &new).await?)
            }
        };

        // The status goes first, so that whoever finds the node by a label can reach it.
        let old = object.status.as_ref();
        let mut status = self.status(&object, &inventory);
        if old != Some(&status) || status_written_at.elapsed() >= COUNTS_INTERVAL {
            status.bytes = self.origins.totals();
        }
        if let Some(written) = write::status(&self.process, &api, &*object, old, &status).await? {
            *status_written_at = Instant::now();
            object = self.remember(written);
        }
        if let Some(patch) = self.metadata_patch(&object, &node, &inventory) {
            self.remember(write::merge(&self.process, &api, &*object, patch).await?);
        }
        Ok(())
    }

    fn remember(&self, written: ImagePeer) -> Arc<ImagePeer> {
        self.local.peers.wrote(written.clone(), |peer| peer);
        Arc::new(written)
    }

    /// The status as it should be, with the byte counts that it has.
    fn status(&self, object: &ImagePeer, inventory: &Inventory) -> ImagePeerStatus {
        let old = object.status.clone().unwrap_or_default();
        let generation = object.metadata.generation;
        let conditions = Conditions::after(&old.conditions, generation, Timestamp::now());
        let conditions = match (&self.address, &inventory.problem) {
            (Err(why), _) => conditions.with(READY, false, "CannotListen", why),
            (Ok(_), Some(Problem { reason, message })) => {
                conditions.with(READY, false, reason, message)
            }
            (Ok(_), None) => conditions.ready("Serving", "the node offers what it pulls"),
        };
        let pull_results = self.local.pull_results.lock().clone();
        ImagePeerStatus {
            address: self.address.as_ref().ok().map(ToString::to_string),
            certificate: Some(self.certificate.clone()),
            images: inventory.images.len() as i64,
            conditions: conditions.build(),
            pulls: pull_results.unwrap_or(old.pulls),
            bytes: old.bytes,
            observed_generation: generation,
        }
    }

    fn metadata_patch(
        &self,
        object: &ImagePeer,
        node: &Node,
        inventory: &Inventory,
    ) -> Option<Value> {
        let mut wanted = BTreeMap::from([(GROUP_LABEL.to_owned(), self.local.group())]);
        for key in PLATFORM_LABELS.into_iter().chain([ZONE_LABEL]) {
            wanted.extend(
                node.labels()
                    .get(key)
                    .map(|value| (key.into(), value.clone())),
            );
        }

        let mut changes = Map::new();
        let mut unlabelled = inventory.names();
        for key in object.labels().keys() {
            if NameHash::from_label(key).is_some_and(|name| !unlabelled.remove(&name)) {
                changes.insert(key.clone(), Value::Null);
            }
        }
        for name in unlabelled {
            changes.insert(name.label(), "".into());
        }
        for (key, value) in wanted {
            if object.labels().get(&key) != Some(&value) {
                changes.insert(key, value.into());
            }
        }
        if changes.is_empty() {
            return None;
        }
        // An empty entry stops the tracking of field managers, which would list each label again.
        let mut patch = json!({"metadata": {"managedFields": [{}]}});
        patch["metadata"]["labels"] = changes.into();
        Some(patch)
    }
}
