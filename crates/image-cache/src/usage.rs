//! What is kept of each pod: the images that it uses, and whose credentials pull them.

use std::sync::Arc;

use controller_kit::{
    pods::{Pod, PullPolicy},
    secrets::PullIdentity,
    watch::Cache,
};
use kuik_core::{ImageRef, Repo};

use crate::selection::{Rules, Selected};

pub type Pods = Cache<Usage, Use>;

#[derive(PartialEq)]
pub struct Usage {
    pub images: Box<[UsedImage]>,
    pub identity: Arc<PullIdentity>,
    pub node: Option<Arc<str>>,
    /// Whether the node reports that nothing listens on the proxy's port.
    pub proxy_refused: bool,
}

#[derive(PartialEq)]
pub struct UsedImage {
    pub written: Box<str>,
    /// Without the tag where there is a digest, as everywhere in the cache.
    pub image: ImageRef,
    always: bool,
    proxied: bool,
}

/// A way to look up pods, workloads, CachedImages and recent admissions.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Use {
    Image(ImageRef),
    Repo(Repo),
    /// A repository that is pulled under its rewritten name.
    Proxied(Repo),
    /// A tag that is pulled on every start.
    Always(ImageRef),
    /// The pods that are bound to a node.
    Node(Arc<str>),
    /// The ReplicaSets of the Deployment with this UID.
    Revisions(Arc<str>),
}

impl Usage {
    pub fn of(rules: &Rules, namespace: &str, pod: &Pod, is_known: impl Fn(&ImageRef) -> bool) -> Option<Self> {
        Self::from_selected(rules, namespace, pod, &rules.select(namespace, pod, is_known))
    }

    pub fn from_selected(rules: &Rules, namespace: &str, pod: &Pod, selected: &[Selected]) -> Option<Self> {
        let used = |selected: &Selected| UsedImage {
            written: selected.written.as_str().into(),
            image: selected.image.pulled(),
            always: selected.container.image_pull_policy == PullPolicy::Always,
            proxied: selected.proxied,
        };
        let refused = |selected: &Selected| {
            let failure = pod.status_of(&selected.container.name).and_then(|status| status.pull_failure());
            selected.proxied && failure.is_some_and(|failure| rules.proxy.is_unreachable(&failure.message))
        };
        (pod.is_live() && !selected.is_empty()).then(|| Self {
            images: selected.iter().map(used).collect(),
            identity: Arc::new(pod.spec.pull_identity(namespace)),
            node: pod.spec.node_name.as_deref().map(Into::into),
            proxy_refused: selected.iter().any(refused),
        })
    }

    pub fn keys(&self) -> Vec<Use> {
        let mut keys: Vec<_> = self.node.clone().map(Use::Node).into_iter().collect();
        for UsedImage { image, always, proxied, .. } in &self.images {
            keys.extend([Use::Image(image.clone()), Use::Repo(image.repo().clone())]);
            keys.extend(proxied.then(|| Use::Proxied(image.repo().clone())));
            keys.extend(always.then(|| Use::Always(image.clone())));
        }
        keys
    }
}

/// Which reading of a request's path is meant: one that a pod pulls under that very name, or else one that is known.
pub fn meant(readings: &[Repo], is_used: impl Fn(&Use) -> bool) -> Option<&Repo> {
    [Use::Proxied, Use::Repo].into_iter().find_map(|key| readings.iter().find(|repo| is_used(&key((*repo).clone()))))
}
