//! What the agent needs of the API server: the exclusion lists, and its node's pods and orders.

use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use controller_kit::{describe, has_code, watch};
use futures::{FutureExt, StreamExt, stream::BoxStream};
use image_usage::{images, pods::Pod};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::{
    Api, Client, ResourceExt,
    api::ListParams,
    runtime::{reflector, watcher},
};
use kuik_core::{
    api::{eraser::EXCLUSION_LABEL, peer::ImagePeer},
    text,
};
use serde::Deserialize;

use crate::names::Names;

const API_TIMEOUT: Duration = Duration::from_secs(60);

/// The images that must never be removed. One list that cannot be read is an error, since it may be
/// the one that matters.
pub async fn exclusions(client: &Client, namespace: &str) -> Result<Names> {
    let api = Api::<ConfigMap>::namespaced(client.clone(), namespace);
    let labelled = ListParams::default().labels(&format!("{EXCLUSION_LABEL}=true"));
    let maps = tokio::time::timeout(API_TIMEOUT, api.list(&labelled))
        .await?
        .map_err(|error| anyhow!(describe(&error)))?;
    let mut names = Names::default();
    for map in maps {
        let name = map.name_any();
        let files = json_files(&map);
        anyhow::ensure!(
            !files.is_empty(),
            "ConfigMap {name} has no key that ends in .json"
        );
        for (key, bytes) in files {
            add(&mut names, bytes).with_context(|| format!("ConfigMap {name}, key {key}"))?;
        }
    }
    Ok(names)
}

/// The images that the cache has had this node pull ahead.
pub async fn pulled_ahead(client: &Client, node: &str) -> Result<Names> {
    let api = Api::<ImagePeer>::all(client.clone());
    match tokio::time::timeout(API_TIMEOUT, api.get(node)).await? {
        Ok(peer) => Ok(Names::in_use(peer.spec.pulls.into_keys())),
        Err(error) if has_code(&error, 404) => Ok(Names::default()),
        Err(error) => Err(anyhow!(describe(&error))),
    }
}

fn json_files(map: &ConfigMap) -> Vec<(&String, &[u8])> {
    let mut files = Vec::new();
    for (key, text) in map.data.iter().flatten() {
        files.push((key, text.as_bytes()));
    }
    for (key, bytes) in map.binary_data.iter().flatten() {
        files.push((key, &bytes.0));
    }
    files.retain(|(key, _)| key.to_lowercase().ends_with(".json"));
    files
}

fn add(names: &mut Names, bytes: &[u8]) -> Result<()> {
    #[derive(Deserialize)]
    struct List {
        excluded: Vec<String>,
    }

    let List { excluded } = serde_json::from_str(&text::decode(bytes)?)?;
    for entry in excluded {
        names.add(entry.trim())?;
    }
    Ok(())
}

/// The pods that are bound to one node, kept current by a watch.
pub struct NodePods {
    store: reflector::Store<Pod>,
    events: BoxStream<'static, watcher::Result<watcher::Event<Pod>>>,
    is_synced: bool,
}

impl NodePods {
    pub fn watch(client: &Client, node: &str) -> Self {
        let (store, writer) = reflector::store();
        let events = watcher(Api::all(client.clone()), watch::on_node(node));
        Self {
            store,
            events: reflector(writer, events).boxed(),
            is_synced: false,
        }
    }

    /// Every image that they name, after all that the watch has delivered. A broken watch is an
    /// error.
    pub async fn images(&mut self) -> Result<Names> {
        while let Some(event) = self.next_event().await? {
            match event {
                watcher::Event::Init => self.is_synced = false,
                watcher::Event::InitDone => self.is_synced = true,
                _ => {}
            }
        }
        // The node knows an image by the name that it was pulled by, which may be a rewritten one.
        let pods = self.store.state();
        let slots = pods.iter().flat_map(|pod| images::slots(pod));
        Ok(Names::in_use(slots.map(|slot| slot.image)))
    }

    /// Waits while a list is under way. After that, it gives only what has already arrived.
    async fn next_event(&mut self) -> Result<Option<watcher::Event<Pod>>> {
        let next = self.events.next();
        let event = if self.is_synced {
            // Tokio's scheduling budget must not make an event that has arrived look absent.
            tokio::task::unconstrained(next).now_or_never().flatten()
        } else {
            let waited = tokio::time::timeout(API_TIMEOUT, next).await;
            waited.context("the API server does not answer")?
        };
        event
            .transpose()
            .map_err(|error| anyhow!("cannot watch the node's pods: {}", text::root_cause(&error)))
    }
}
