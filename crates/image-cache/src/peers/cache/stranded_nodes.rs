//! Lifts the start-up taint of a node whose proxy has never come up.
//!
//! A proxy that runs does that itself. One whose image cannot be pulled would otherwise keep every
//! pod off its node for good.

use std::{collections::HashMap, time::Duration};

use controller_kit::{Process, describe, events::Event, watch::Key};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Node;
use kube::{Api, Resource};
use tokio::time::sleep;

use super::Directory;
use crate::peers::taint;

/// How many times in each deadline the nodes are looked at.
const LOOKS_PER_DEADLINE: u32 = 10;

pub struct StrandedNodes {
    pub process: Process,
    pub directory: Directory,
    /// How old a node may get with the taint.
    pub deadline: Duration,
}

impl StrandedNodes {
    /// Never returns.
    pub async fn run(&self) {
        // These are the nodes that were found without the taint, with the time of their creation.
        let mut cleared = HashMap::<Key, Timestamp>::new();
        loop {
            cleared.retain(|key, _| self.directory.nodes.get(key).is_some());
            for key in self.directory.nodes.keys() {
                let Some(node) = self.directory.nodes.get(&key) else {
                    continue;
                };
                if cleared.get(&key) == Some(&node.created)
                    || Timestamp::now() < node.created + self.deadline
                    || self.directory.has_ready_proxy(key.name())
                {
                    continue;
                }
                match self.clear(key.name()).await {
                    Ok(()) => {
                        cleared.insert(key, node.created);
                    }
                    Err(error) => {
                        tracing::warn!(node = %key, "cannot lift the taint: {}", describe(&error));
                    }
                }
            }
            sleep(self.deadline / LOOKS_PER_DEADLINE).await;
        }
    }

    async fn clear(&self, name: &str) -> kube::Result<()> {
        let api = Api::<Node>::all(self.process.client.clone());
        if let Some(node) = api.get_opt(name).await?
            && taint::is_on(&node)
        {
            taint::lift(&self.process, &node).await?;
            let message = "the start-up taint is lifted, although no kuik proxy is ready here";
            Event::warning("ProxyNotReady", message)
                .publish(&self.process, &node.object_ref(&()))
                .await;
        }
        Ok(())
    }
}
