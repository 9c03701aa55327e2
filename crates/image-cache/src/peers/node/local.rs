//! What the parts of a proxy share about their own node.

use std::{collections::BTreeMap, path::PathBuf, sync::Arc};

use controller_kit::{
    Process,
    watch::{self, Cache, Key},
};
use image_usage::nodes::platform_of;
use k8s_openapi::api::core::v1::Node;
use kube::{Api, ResourceExt};
use kuik_core::{
    Digest, Platform,
    api::peer::{ImagePeer, PullResult, ZONE_LABEL},
};
use parking_lot::Mutex;
use tokio::sync::Notify;

/// Splits the nodes into groups. A node asks its own group first, so that not all ask the same few.
pub const GROUP_LABEL: &str = "kuik.enix.io/group";
/// The labels that an ImagePeer takes from its Node.
pub const PLATFORM_LABELS: [&str; 2] = ["kubernetes.io/os", "kubernetes.io/arch"];

pub struct LocalNode {
    pub name: Arc<str>,
    /// containerd's socket.
    pub socket: PathBuf,
    pub nodes: Cache<Node>,
    pub peers: Cache<ImagePeer>,
    /// How each order has ended. This is absent until all have been looked at once.
    pub pull_results: Mutex<Option<BTreeMap<String, PullResult>>>,
    /// Tells that the runtime's images may have changed.
    pub images_changed: Notify,
    /// Tells that the ImagePeer may be out of date.
    pub report_due: Notify,
}

impl LocalNode {
    pub fn watch(process: &Process, name: &str, socket: PathBuf) -> Arc<Self> {
        let local = Arc::new(Self {
            name: name.into(),
            socket,
            nodes: Cache::default(),
            peers: Cache::default(),
            pull_results: Mutex::default(),
            images_changed: Notify::new(),
            report_due: Notify::new(),
        });
        let this = local.clone();
        local
            .nodes
            .on_change(move |_, _, _| this.report_due.notify_one());
        let this = local.clone();
        local
            .peers
            .on_change(move |_, _, _| this.report_due.notify_one());

        let without_status = |node| {
            Some(Node {
                status: None,
                ..node
            })
        };
        let api = Api::all(process.client.clone());
        local
            .nodes
            .watch_only(process, api, watch::named(name), without_status);
        let api = Api::all(process.client.clone());
        local
            .peers
            .watch_only(process, api, watch::named(name), Some);
        local
    }

    pub fn node(&self) -> Option<Arc<Node>> {
        self.nodes.get(&Key::global(&self.name))
    }

    pub fn peer(&self) -> Option<Arc<ImagePeer>> {
        self.peers.get(&Key::global(&self.name))
    }

    pub fn label(&self, key: &str) -> Option<String> {
        self.node()?.labels().get(key).cloned()
    }

    pub fn zone(&self) -> Option<String> {
        self.label(ZONE_LABEL)
    }

    pub fn platform(&self) -> Option<Platform> {
        platform_of(self.node()?.labels())
    }

    /// One of sixteen.
    pub fn group(&self) -> String {
        Digest::of(&*self.name).hex()[..1].into()
    }
}
