//! Feeds the objects that routing goes by from watches.

use std::sync::Arc;

use cache_client::route::{
    CACHE_PODS_SELECTOR, Decision, Facts, ImageFacts, ImageKey, Observed, Occasion, OtherPods,
    Outlook, OwnPod, Placement, Settings, Subject, decide,
};
use controller_kit::{Process, watch::Key};
use image_usage::{nodes::Platforms, pods::Pod};
use jiff::Timestamp;
use kube::{Api, runtime::watcher};
use kuik_core::{ImageRef, Repo};
use parking_lot::RwLock;
use withdrawals::Withdrawals;

use crate::{
    certificate::configuration::Configurations,
    demand::{Admitted, Pods, Rules, Selected, Use},
    peers::cache::Directory,
};

/// What routing knows of the cluster.
pub struct Observer {
    /// A router replaces them when the controller publishes other settings.
    rules: RwLock<Arc<Rules>>,
    pub pods: Pods,
    pub admitted: Arc<Admitted>,
    pub observed: Observed,
    pub configurations: Configurations,
}

/// A decision, with the outlook that explains it.
pub struct Judgement {
    pub decision: Decision,
    pub outlook: Outlook,
}

impl Observer {
    pub fn new(
        rules: Arc<Rules>,
        pods: Pods,
        admitted: Arc<Admitted>,
        nodes: Platforms,
        directory: Directory,
        configurations: Configurations,
        withdrawals: Withdrawals,
    ) -> Self {
        Self {
            observed: Observed {
                peers: directory.peers,
                parts: directory.own_pods,
                webhooks: configurations.first.clone(),
                withdrawals,
                ..Observed::new(nodes, rules.namespaces.clone())
            },
            rules: RwLock::new(rules),
            pods,
            admitted,
            configurations,
        }
    }

    pub(super) fn watch(&self, process: &Process) {
        let Observed { images, parts, .. } = &self.observed;
        images.watch(process, |object| ImageFacts::of(&object));

        let own_namespace = Api::namespaced(process.client.clone(), &process.namespace);
        let ours = watcher::Config::default().labels(CACHE_PODS_SELECTOR);
        parts.watch_only(process, own_namespace, ours, |pod| Some(OwnPod::of(&pod)));
    }

    pub async fn synced(&self) {
        tokio::join!(
            self.pods.synced(),
            self.observed.nodes.synced(),
            self.observed.images.synced(),
            self.observed.parts.synced(),
            self.observed.withdrawals.declared.synced(),
            self.observed.webhooks.synced()
        );
    }

    pub fn is_synced(&self) -> bool {
        self.pods.is_synced()
            && self.observed.nodes.is_synced()
            && self.observed.images.is_synced()
            && self.observed.parts.is_synced()
            && self.observed.withdrawals.declared.is_synced()
            && self.observed.webhooks.is_synced()
    }

    pub fn rules(&self) -> Arc<Rules> {
        self.rules.read().clone()
    }

    /// Takes over the settings that the controller has published. Tells whether there are any.
    pub fn adopt_published_settings(&self) -> bool {
        let configuration = self.observed.configuration();
        let Some(settings) = configuration.as_deref().and_then(Settings::published_on) else {
            return false;
        };
        let rules = self.rules();
        if rules.settings != settings {
            *self.rules.write() = Arc::new(Rules::new(settings, rules.namespaces.clone()));
            self.pods.relist();
        }
        true
    }

    /// Whether a pod or a CachedImage names any image of this one's repository.
    pub fn is_repo_in_demand(&self, image: &ImageRef) -> bool {
        self.observed
            .images
            .contains(&ImageKey::Repo(image.repo().clone()))
            || self.has_pod_with(&Use::Repo(image.repo().clone()))
    }

    fn has_pod_with(&self, key: &Use) -> bool {
        self.pods.contains(key) || self.admitted.contains(key)
    }

    /// The Linux nodes that have no ready proxy.
    pub fn nodes_without_proxy(&self) -> Vec<controller_kit::watch::Key> {
        let observed = &self.observed;
        let platforms = observed.platforms_of(Placement::AnyNode);
        let nodes = platforms
            .iter()
            .flat_map(|key| observed.nodes.find_keys(key));
        nodes
            .filter(|node| !observed.has_proxy(node.name()))
            .collect()
    }

    /// Decides for one container of `pod`. `proxied` are the repositories that its other containers
    /// pull by proxy.
    pub fn judge(
        &self,
        namespace: &str,
        pod: &Pod,
        selected: &Selected,
        proxied: &[Repo],
        occasion: Occasion,
    ) -> Judgement {
        self.with_facts_in_pod(namespace, pod, selected, proxied, |facts| Judgement {
            decision: decide(facts, occasion),
            outlook: facts.outlook(),
        })
    }

    /// Like [`Self::with_facts`], for a pod that is at hand.
    pub fn with_facts_in_pod<T>(
        &self,
        namespace: &str,
        pod: &Pod,
        selected: &Selected,
        proxied: &[Repo],
        judge: impl FnOnce(&Facts) -> T,
    ) -> T {
        let node = pod.spec.node_name.as_deref();
        let subject = Subject {
            pod,
            image: &selected.image.pulled(),
            written: &selected.written,
            pull_policy: selected.slot.pull_policy,
            scope: selected.scope.clone(),
            identity: &pod.spec.pull_identity(namespace),
            placement: self.placement(&node),
            proxied_beside: proxied,
        };
        self.with_facts(subject, judge)
    }

    /// Calls `judge` with all that is known of one image of one pod.
    pub fn with_facts<T>(&self, subject: Subject, judge: impl FnOnce(&Facts) -> T) -> T {
        let settings = &self.rules().settings;
        self.observed
            .with_facts(settings, self, subject, Timestamp::now(), judge)
    }

    /// The node that a pod is bound to, once the watch has shown that node.
    pub fn placement<'a>(&self, bound_to: &'a Option<&'a str>) -> Placement<'a> {
        match bound_to {
            Some(node) if self.observed.nodes.get(&Key::global(node)).is_some() => {
                Placement::EachOf(bound_to.as_slice())
            }
            _ => Placement::AnyNode,
        }
    }
}

impl OtherPods for Observer {
    fn is_proxied(&self, repo: &Repo) -> bool {
        self.has_pod_with(&Use::Proxied(repo.clone()))
    }

    fn rescues_from(&self, registry: &str) -> Vec<Timestamp> {
        let pods = self.pods.find(&Use::RescuedFrom(registry.into()));
        let images = pods.iter().flat_map(|usage| &usage.images);
        images
            .filter(|used| used.image.repo().registry() == registry)
            .filter_map(|used| used.rescued_at)
            .collect()
    }
}
