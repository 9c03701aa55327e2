//! Gathers the facts about a container from watch caches.

use std::{net::IpAddr, sync::Arc, time::Duration};

use cache_client::{
    peers,
    route::{
        CACHE_PODS_SELECTOR, Decision, Exclusion, Facts, ImageFacts, NodeOnly, Occasion, Outlook,
        Part, Proxies, RegistryKey, RewritePolicy, Scope, Settings, WebhookSelectors, decide,
    },
};
use controller_kit::{
    Process,
    watch::{self, Cache, Key},
};
use image_usage::{
    nodes::Platforms,
    pods::{Pod, PullPolicy},
};
use jiff::Timestamp;
use k8s_openapi::api::admissionregistration::v1::MutatingWebhookConfiguration;
use kube::{Api, runtime::watcher};
use kuik_core::{
    ImageRef, Platform, Repo, rewrite,
    transfer::{CACHE_NAME, LAST_WEBHOOK_NAME},
};
use parking_lot::RwLock;
use registry_access::pull_secrets::PullIdentity;

use crate::{
    certificate::configuration,
    demand::{Admitted, Pods, Rules, Selected, Use},
    peers::cache::PeerEntry,
};

/// A registry counts as failing for this long after a pod had to be rescued from it.
const RESCUE_MEMORY: Duration = Duration::from_secs(300);

/// What routing knows of the cluster.
pub struct Observer {
    /// A router replaces them when the controller publishes other settings.
    rules: RwLock<Arc<Rules>>,
    pub pods: Pods,
    pub admitted: Arc<Admitted>,
    nodes: Platforms,
    /// This is empty unless nodes serve each other.
    pub peers: Cache<PeerEntry>,
    pub images: Cache<ImageFacts, ImageKey>,
    /// The cache's own pods.
    pub parts: Cache<OwnPod, PartKey>,
    /// The webhook's configuration, if it exists.
    pub configurations: Cache<MutatingWebhookConfiguration>,
    /// That of the webhook which is called last, if it exists.
    last_configurations: Cache<MutatingWebhookConfiguration>,
}

/// A way to look up the facts of CachedImages.
#[derive(Clone, PartialEq, Eq, Hash)]
pub enum ImageKey {
    Image(ImageRef),
    Repo(Repo),
    Registry(RegistryKey),
}

/// One of the cache's own pods.
#[derive(PartialEq)]
pub struct OwnPod {
    parts: Vec<Part>,
    pub address: Option<IpAddr>,
}

impl OwnPod {
    fn of(pod: Pod) -> Option<Self> {
        let address = pod.status.pod_ip.as_deref();
        Some(Self {
            parts: Part::shown_by(&pod),
            address: address.and_then(|text| text.parse().ok()),
        })
    }

    fn keys(&self) -> Vec<PartKey> {
        let mut keys = Vec::new();
        for part in &self.parts {
            keys.push(PartKey::Exactly(part.clone()));
            match part {
                Part::Proxy(_) => keys.push(PartKey::AnyProxy),
                Part::RunningProxy(_) => keys.push(PartKey::AnyRunningProxy),
                Part::CriO(_) => keys.push(PartKey::AnyCriO),
                Part::Controller | Part::Router => {}
            }
        }
        keys
    }
}

/// A way to look up the cache's own pods.
#[derive(Clone, PartialEq, Eq, Hash)]
pub enum PartKey {
    Exactly(Part),
    AnyProxy,
    AnyRunningProxy,
    AnyCriO,
}

/// One image of a pod or a template.
pub struct Subject<'a> {
    /// The image as a registry sees it.
    pub image: &'a ImageRef,
    /// The image as the pod's author wrote it.
    pub written: &'a str,
    pub pull_policy: PullPolicy,
    pub scope: Scope,
    pub identity: &'a PullIdentity,
    pub node: Option<&'a str>,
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
        peers: Cache<PeerEntry>,
    ) -> Self {
        let images = Cache::indexed(|facts: &ImageFacts| {
            let mut keys = vec![
                ImageKey::Image(facts.image.clone()),
                ImageKey::Repo(facts.image.repo().clone()),
            ];
            keys.extend(facts.registry_keys().into_iter().map(ImageKey::Registry));
            keys
        });
        Self {
            rules: RwLock::new(rules),
            pods,
            admitted,
            nodes,
            peers,
            images,
            parts: Cache::indexed(OwnPod::keys),
            configurations: Cache::default(),
            last_configurations: Cache::default(),
        }
    }

    pub(super) fn watch(&self, process: &Process) {
        self.images.watch(process, |object| ImageFacts::of(&object));

        let own_namespace = Api::namespaced(process.client.clone(), &process.namespace);
        let ours = watcher::Config::default().labels(CACHE_PODS_SELECTOR);
        self.parts
            .watch_only(process, own_namespace, ours, OwnPod::of);

        let api = Api::all(process.client.clone());
        self.configurations
            .watch_only(process, api, watch::named(CACHE_NAME), Some);
        let api = Api::all(process.client.clone());
        self.last_configurations.watch_only_if_allowed(
            process,
            api,
            watch::named(LAST_WEBHOOK_NAME),
            Some,
        );
    }

    pub async fn synced(&self) {
        tokio::join!(
            self.pods.synced(),
            self.nodes.synced(),
            self.images.synced(),
            self.parts.synced(),
            self.configurations.synced()
        );
    }

    pub fn is_synced(&self) -> bool {
        self.pods.is_synced()
            && self.nodes.is_synced()
            && self.images.is_synced()
            && self.parts.is_synced()
            && self.configurations.is_synced()
    }

    pub fn rules(&self) -> Arc<Rules> {
        self.rules.read().clone()
    }

    /// Takes over the settings that the controller has published. Tells whether there are any.
    pub fn adopt_published_settings(&self) -> bool {
        let configuration = self.configuration();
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

    pub fn configuration(&self) -> Option<Arc<MutatingWebhookConfiguration>> {
        self.configurations.get(&Key::global(CACHE_NAME))
    }

    /// Whether the API server will call us once more, after all other webhooks.
    pub fn has_last_webhook(&self) -> bool {
        let last = self
            .last_configurations
            .get(&Key::global(LAST_WEBHOOK_NAME));
        let both = self.configuration().zip(last);
        both.is_some_and(|(first, last)| configuration::are_reached_alike(&first, &last))
    }

    /// Whether a pod or a CachedImage names any image of this one's repository.
    pub fn is_repo_in_demand(&self, image: &ImageRef) -> bool {
        self.images.contains(&ImageKey::Repo(image.repo().clone()))
            || self.has_pod_with(&Use::Repo(image.repo().clone()))
    }

    fn has_pod_with(&self, key: &Use) -> bool {
        self.pods.contains(key) || self.admitted.contains(key)
    }

    fn has_part(&self, part: Part) -> bool {
        self.parts.contains(&PartKey::Exactly(part))
    }

    pub fn is_cache_ready(&self) -> bool {
        self.has_part(Part::Controller)
    }

    /// How many Linux nodes have no ready proxy.
    pub fn nodes_without_proxy(&self) -> usize {
        let mut platforms = self.nodes.index_keys();
        platforms.retain(|platform| platform.os() == "linux");
        let nodes = platforms.iter().flat_map(|key| self.nodes.find_keys(key));
        nodes
            .filter(|node| !self.has_part(Part::Proxy(node.name().into())))
            .count()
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
        let subject = Subject {
            image: &selected.image.pulled(),
            written: &selected.written,
            pull_policy: selected.slot.pull_policy,
            scope: self.scope(&self.rules(), namespace, pod, selected, proxied),
            identity: &pod.spec.pull_identity(namespace),
            node: pod.spec.node_name.as_deref(),
        };
        self.with_facts(subject, judge)
    }

    /// Calls `judge` with all that is known of one image of one pod.
    pub fn with_facts<T>(&self, subject: Subject, judge: impl FnOnce(&Facts) -> T) -> T {
        let rules = self.rules();
        let registry = subject.image.repo().registry();
        // Of two objects for one image, the better one counts.
        let objects = self.images.find(&ImageKey::Image(subject.image.clone()));
        let image = objects.iter().max_by_key(|facts| facts.is_ready);
        let any_image_shows =
            |key: &RegistryKey| self.images.contains(&ImageKey::Registry(key.clone()));
        let (platforms, proxies) = self.nodes_of(subject.node);
        let is_cache_ready = self.is_cache_ready();
        // This looks at every node, so it is skipped where it cannot matter.
        let is_held_by_peers = image.is_some_and(|image| {
            !(is_cache_ready && image.is_ready) && self.is_held_by_peers(image, &platforms)
        });

        judge(&Facts {
            settings: &rules.settings,
            scope: subject.scope,
            pull_policy: subject.pull_policy,
            identity: subject.identity,
            platforms: &platforms,
            is_short_name: rewrite::is_short_name(subject.written),
            proxies,
            is_cache_ready,
            is_held_by_peers,
            image: image.map(Arc::as_ref),
            node_only: NodeOnly::of(registry, subject.identity, any_image_shows),
            is_registry_failing: rules.settings.rewrite_policy == RewritePolicy::OnFailure
                && (any_image_shows(&RegistryKey::Failing(registry.into()))
                    || self.has_recent_rescue(registry)),
        })
    }

    fn is_held_by_peers(&self, image: &ImageFacts, platforms: &[Platform]) -> bool {
        let entries = self.peers.values();
        let holders = entries.iter().filter_map(|entry| entry.holder.as_ref());
        let has_proxy = |node: &str| self.has_part(Part::Proxy(node.into()));
        peers::hold_for_all(holders, image, platforms, has_proxy)
    }

    /// The platforms that a pod may run on, and the proxies that it would find there. Before it has
    /// a node, any proxy counts.
    fn nodes_of(&self, bound_to: Option<&str>) -> (Vec<Platform>, Proxies) {
        if let Some(node) = bound_to
            && let Some(platform) = self.nodes.get(&Key::global(node))
        {
            let proxies = Proxies {
                are_ready: self.has_part(Part::Proxy(node.into())),
                are_running: self.has_part(Part::RunningProxy(node.into())),
                has_cri_o: self.has_part(Part::CriO(node.into())),
            };
            return (vec![Platform::clone(&platform)], proxies);
        }
        let mut platforms = self.nodes.index_keys();
        platforms.retain(|platform| platform.os() == "linux");
        let proxies = Proxies {
            are_ready: self.parts.contains(&PartKey::AnyProxy),
            are_running: self.parts.contains(&PartKey::AnyRunningProxy),
            has_cri_o: self.parts.contains(&PartKey::AnyCriO),
        };
        (platforms, proxies)
    }

    fn scope(
        &self,
        rules: &Rules,
        namespace: &str,
        pod: &Pod,
        selected: &Selected,
        proxied: &[Repo],
    ) -> Scope {
        let selectors = self
            .configuration()
            .and_then(|configuration| WebhookSelectors::of(&configuration));
        let labels = rules.namespaces.get(&Key::global(namespace));
        let scope = selected
            .scope
            .clone()
            .selected_by(selectors.as_ref(), labels.as_deref(), pod);
        let is_proxied =
            |repo: &Repo| proxied.contains(repo) || self.has_pod_with(&Use::Proxied(repo.clone()));
        if rules.proxy.is_name_free(&selected.written, is_proxied) {
            scope
        } else {
            scope.without_rewrite(Exclusion::NameTaken)
        }
    }

    fn has_recent_rescue(&self, registry: &str) -> bool {
        let now = Timestamp::now();
        let is_recent = |time: Timestamp| time <= now && now < time + RESCUE_MEMORY;
        let pods = self.pods.find(&Use::RescuedFrom(registry.into()));
        let mut images = pods.iter().flat_map(|usage| &usage.images);
        images.any(|used| {
            used.image.repo().registry() == registry && used.rescued_at.is_some_and(is_recent)
        })
    }
}
