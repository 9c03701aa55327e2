//! Gathers the [`Facts`] about a container. The cache feeds [`Observed`] from watches, and the
//! plugin from lists.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use controller_kit::watch::{Cache, Key};
use image_usage::{
    images,
    nodes::Platforms,
    pods::{Pod, PullPolicy},
};
use jiff::Timestamp;
use k8s_openapi::api::admissionregistration::v1::MutatingWebhookConfiguration;
use kuik_core::{
    Digest, ImageRef, Platform, Reference, Repo, api::peer::NameHash, rewrite, transfer::CACHE_NAME,
};
use registry_access::pull_secrets::PullIdentity;
use withdrawals::Withdrawals;

use super::{
    Exclusion, Facts, ImageFacts, Labels, Moves, NodeOnly, OwnPod, Part, PartKey, Proxies,
    RegistryKey, RewritePolicy, Scope, Settings, WebhookSelectors,
};
use crate::peers::PeerEntry;

/// A registry counts as failing for this long after a pod had to be rescued from it.
const RESCUE_MEMORY: Duration = Duration::from_secs(300);

/// The objects that routing goes by.
pub struct Observed {
    /// The platform of each node.
    pub nodes: Platforms,
    /// The labels of each namespace.
    pub namespaces: Cache<Labels>,
    /// The ImagePeers. This is empty unless nodes serve each other.
    pub peers: Cache<PeerEntry>,
    /// The CachedImages.
    pub images: Cache<ImageFacts, ImageKey>,
    /// The cache's own pods.
    pub parts: Cache<OwnPod, PartKey>,
    /// The cache's webhook, if it exists.
    pub webhooks: Cache<Webhook>,
    /// The ImageWithdrawals.
    pub withdrawals: Withdrawals,
}

/// A way to look up the facts of CachedImages.
#[derive(Clone, PartialEq, Eq, Hash)]
pub enum ImageKey {
    /// Those of one image.
    Image(ImageRef),
    /// Those of a repository.
    Repo(Repo),
    /// Those that show this of their registry.
    Registry(RegistryKey),
}

/// The configuration of the cache's webhook.
pub struct Webhook {
    /// The whole object.
    pub configuration: Arc<MutatingWebhookConfiguration>,
    selectors: Option<WebhookSelectors>,
}

impl Webhook {
    /// Parses its selectors.
    pub fn of(configuration: MutatingWebhookConfiguration) -> Self {
        Self {
            selectors: WebhookSelectors::of(&configuration),
            configuration: Arc::new(configuration),
        }
    }
}

/// What the cluster's live pods show. The cache has its own index of those.
pub trait OtherPods {
    /// Whether any pulls from this repository under the proxy's name.
    fn is_proxied(&self, repo: &Repo) -> bool;

    /// When each container was moved to the cache because this registry failed.
    fn rescues_from(&self, registry: &str) -> Vec<Timestamp>;
}

/// [`OtherPods`] for those who list the pods once.
#[derive(Default)]
pub struct ListedPods {
    proxied: HashSet<Repo>,
    rescues: HashMap<String, Vec<Timestamp>>,
}

impl ListedPods {
    /// Takes in one pod of the list.
    pub fn add(&mut self, settings: &Settings, pod: &Pod) {
        let proxy = settings.proxy();
        let moves = Moves::of(pod);
        for named in images::named_by(pod).filter(|_| pod.is_live()) {
            let Ok(image) = named.parse() else {
                continue;
            };
            if proxy.strip(named.slot.image).is_some() {
                self.proxied.insert(image.repo().clone());
            }
            if let Some(container) = named.slot.container_name()
                && let Some(time) = moves.rescued_at(container, &named.written)
            {
                let registry = image.repo().registry().into();
                self.rescues.entry(registry).or_default().push(time);
            }
        }
    }
}

impl OtherPods for ListedPods {
    fn is_proxied(&self, repo: &Repo) -> bool {
        self.proxied.contains(repo)
    }

    fn rescues_from(&self, registry: &str) -> Vec<Timestamp> {
        self.rescues.get(registry).cloned().unwrap_or_default()
    }
}

/// Which nodes a pod is judged for.
#[derive(Clone, Copy)]
pub enum Placement<'a> {
    /// It must work on each of these. With none, it is judged for a node that is yet to be added.
    EachOf(&'a [&'a str]),
    /// It has no node yet, and any proxy counts. If its node turns out to have none, it is moved
    /// back to its own name.
    AnyNode,
}

/// One image of a pod or a template.
pub struct Subject<'a> {
    /// The pod, of which only the labels are read.
    pub pod: &'a Pod,
    /// The image as a registry sees it.
    pub image: &'a ImageRef,
    /// The image as the pod's author wrote it.
    pub written: &'a str,
    /// When its node pulls.
    pub pull_policy: PullPolicy,
    /// Its scope by the cache's settings alone.
    pub scope: Scope,
    /// Whose credentials it is pulled with.
    pub identity: &'a PullIdentity,
    /// Where it runs.
    pub placement: Placement<'a>,
    /// The repositories that the pod's other containers are about to pull through the proxy.
    pub proxied_beside: &'a [Repo],
}

impl Observed {
    /// The other caches are empty until the caller feeds them.
    pub fn new(nodes: Platforms, namespaces: Cache<Labels>) -> Self {
        let images = Cache::indexed(|facts: &ImageFacts| {
            let mut keys = vec![
                ImageKey::Image(facts.image.clone()),
                ImageKey::Repo(facts.image.repo().clone()),
            ];
            keys.extend(facts.registry_keys().into_iter().map(ImageKey::Registry));
            keys
        });
        Self {
            nodes,
            namespaces,
            peers: Cache::default(),
            images,
            parts: OwnPod::empty_cache(),
            webhooks: Cache::default(),
            withdrawals: Withdrawals::default(),
        }
    }

    /// Calls `judge` with all that is known of one image of one pod.
    pub fn with_facts<T>(
        &self,
        settings: &Settings,
        other_pods: &impl OtherPods,
        subject: Subject,
        now: Timestamp,
        judge: impl FnOnce(&Facts) -> T,
    ) -> T {
        let registry = subject.image.repo().registry();
        let image = self.image(subject.image);
        let any_image_shows =
            |key: &RegistryKey| self.images.contains(&ImageKey::Registry(key.clone()));
        let has_recent_rescue = || {
            let mut rescues = other_pods.rescues_from(registry).into_iter();
            rescues.any(|time| time <= now && now < time + RESCUE_MEMORY)
        };
        let platforms = self.platforms_of(subject.placement);
        let is_cache_ready = self.is_cache_ready();
        // This looks at every node, so it is skipped where it cannot matter.
        let is_held_by_peers = image.as_ref().is_some_and(|image| {
            !(is_cache_ready && image.is_ready) && self.is_held_by_peers(image, &platforms)
        });

        let mut scope = self.selected(subject.scope, &subject.identity.namespace, subject.pod);
        let is_proxied =
            |repo: &Repo| subject.proxied_beside.contains(repo) || other_pods.is_proxied(repo);
        if !settings.proxy().is_name_free(subject.written, is_proxied) {
            scope = scope.without_rewrite(Exclusion::NameTaken);
        }

        judge(&Facts {
            settings,
            scope,
            pull_policy: subject.pull_policy,
            identity: subject.identity,
            platforms: &platforms,
            is_short_name: rewrite::is_short_name(subject.written),
            proxies: self.proxies_of(subject.placement),
            is_cache_ready,
            is_held_by_peers,
            is_withdrawn: self.is_withdrawn(subject.image, image.as_deref()),
            image: image.as_deref(),
            node_only: NodeOnly::of(registry, subject.identity, any_image_shows),
            is_registry_failing: settings.rewrite_policy == RewritePolicy::OnFailure
                && (any_image_shows(&RegistryKey::Failing(registry.into())) || has_recent_rescue()),
        })
    }

    /// The digest that a new pod gets for a tag which is held when it moves.
    pub fn pinned_digest(&self, image: &ImageRef) -> Option<Digest> {
        let facts = self.image(image).filter(|facts| facts.is_pinned)?;
        let digest = facts.served_digest.clone()?;
        self.withdrawals
            .of_digest(&digest)
            .is_none()
            .then_some(digest)
    }

    /// A status may be older than a withdrawal, as while the cache is down.
    fn is_withdrawn(&self, name: &ImageRef, facts: Option<&ImageFacts>) -> bool {
        let served = facts.and_then(|facts| facts.served_digest.as_ref());
        let mut digests = name.digest().into_iter().chain(served);
        facts.is_some_and(ImageFacts::is_withdrawn)
            || digests.any(|digest| self.withdrawals.of_digest(digest).is_some())
    }

    /// What the cache says of an image. Of two objects for it, the one that is ready counts.
    pub fn image(&self, image: &ImageRef) -> Option<Arc<ImageFacts>> {
        let objects = self.images.find(&ImageKey::Image(image.clone()));
        objects.into_iter().max_by_key(|facts| facts.is_ready)
    }

    /// The configuration of the cache's webhook, if it exists.
    pub fn configuration(&self) -> Option<Arc<MutatingWebhookConfiguration>> {
        let webhook = self.webhooks.get(&Key::global(CACHE_NAME))?;
        Some(webhook.configuration.clone())
    }

    /// Narrows a scope to what the webhook's selectors take.
    pub fn selected(&self, scope: Scope, namespace: &str, pod: &Pod) -> Scope {
        let webhook = self.webhooks.get(&Key::global(CACHE_NAME));
        let selectors = webhook.as_ref().and_then(|hook| hook.selectors.as_ref());
        let labels = self.namespaces.get(&Key::global(namespace));
        scope.selected_by(selectors, labels.as_deref(), pod)
    }

    /// Whether a replica with the store is ready.
    pub fn is_cache_ready(&self) -> bool {
        self.has_part(Part::Controller)
    }

    /// Whether a node has a proxy that is ready.
    pub fn has_proxy(&self, node: &str) -> bool {
        self.has_part(Part::Proxy(node.into()))
    }

    fn has_part(&self, part: Part) -> bool {
        self.parts.contains(&PartKey::Exactly(part))
    }

    /// What is known of the proxies that a pod would find.
    pub fn proxies_of(&self, placement: Placement) -> Proxies {
        let of_any_node = Proxies {
            are_ready: self.parts.contains(&PartKey::AnyProxy),
            are_running: self.parts.contains(&PartKey::AnyRunningProxy),
            has_cri_o: self.parts.contains(&PartKey::AnyCriO),
        };
        let Placement::EachOf(nodes @ [_, ..]) = placement else {
            return of_any_node;
        };
        let shows = |part: fn(String) -> Part, node: &str| self.has_part(part(node.into()));
        Proxies {
            are_ready: nodes.iter().all(|node| shows(Part::Proxy, node)),
            are_running: nodes.iter().all(|node| shows(Part::RunningProxy, node)),
            has_cri_o: nodes.iter().any(|node| shows(Part::CriO, node)),
        }
    }

    /// The platforms of the Linux nodes that a pod may get.
    pub fn platforms_of(&self, placement: Placement) -> Vec<Platform> {
        let mut platforms = match placement {
            Placement::AnyNode => self.nodes.index_keys(),
            Placement::EachOf(nodes) => nodes
                .iter()
                .filter_map(|node| self.nodes.get(&Key::global(node)))
                .map(Arc::unwrap_or_clone)
                .collect(),
        };
        platforms.retain(|platform| platform.os() == "linux");
        platforms.sort();
        platforms.dedup();
        platforms
    }

    /// Whether, for each of `platforms`, a node with a ready proxy has what the cache last served.
    fn is_held_by_peers(&self, image: &ImageFacts, platforms: &[Platform]) -> bool {
        let Some(digest) = &image.served_digest else {
            return false;
        };
        let name = NameHash::of(&image.image.repo().image(Reference::Digest(digest.clone())));
        let mut missing: Vec<&Platform> = platforms.iter().collect();
        let peers = self.peers.values();
        for holder in peers.iter().filter_map(|entry| entry.holder.as_ref()) {
            if holder.holds(name) && self.has_proxy(&holder.contact.node) {
                missing.retain(|platform| *platform != holder.platform());
                if missing.is_empty() {
                    return true;
                }
            }
        }
        false
    }
}
