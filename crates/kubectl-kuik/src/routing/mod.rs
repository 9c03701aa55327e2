//! How the image cache would route a pod.
//!
//! The plugin reads the same facts as the cache's webhook and its repair, and asks the same
//! function. The cache has them in watch caches, and the plugin lists them once.

pub mod dry_run;
mod flaws;
mod nodes;

use std::collections::{HashMap, HashSet};

use anyhow::Context;
use cache_client::{
    peers::{self, Holder},
    route::{
        CACHE_PODS_SELECTOR, Facts, ImageFacts, Labels, NodeOnly, Obstacle, Part, Proxies,
        ROUTER_LEASE, RegistryKey, Scope, Settings, WebhookSelectors,
    },
};
use controller_kit::{
    describe, has_code,
    watch::{list_if_installed, list_pages},
};
use image_usage::{images::Slot, pods::Pod};
use k8s_openapi::api::{
    admissionregistration::v1::MutatingWebhookConfiguration, core::v1::Namespace,
};
use kube::{Api, ResourceExt, api::ListParams, core::PartialObjectMeta};
use kuik_core::{
    ImageRef, Platform, Repo,
    api::{cache::CachedImage, peer::ImagePeer},
    rewrite,
    transfer::CACHE_NAME,
};

pub use self::{flaws::Flaw, nodes::Node};
use crate::{
    cluster::{Cluster, Leader},
    controllers::Controller,
};

/// What a caller is told who has the rights of a namespace alone.
pub const HIDDEN: &str = "you may not list CachedImages, so the cache was asked with a dry-run pod";

/// The image cache, as far as the caller may see it.
pub struct CacheView {
    /// The object of each image. Of two for one image, this has the one that is ready.
    pub objects: HashMap<ImageRef, CachedImage>,
    pub installation: Installation,
}

pub enum Installation {
    Absent,
    /// Its definitions are there, but without the webhook's configuration it routes no pod.
    NoWebhook,
    /// The caller may not list its objects, and can only ask its webhook.
    Hidden,
    /// Something could not be read. The text says what.
    Unknown(String),
    Routing(Box<Routing>),
}

/// All that routing goes by.
pub struct Routing {
    pub settings: Settings,
    pub configuration: MutatingWebhookConfiguration,
    pub nodes: Vec<Node>,
    /// The labels of each namespace.
    pub namespaces: HashMap<String, Labels>,
    /// Whether the Lease of the replica that repairs pods has run out.
    pub is_repair_down: bool,
    selectors: Option<WebhookSelectors>,
    ready_parts: HashSet<Part>,
    holders: Vec<Holder>,
    images: HashMap<ImageRef, ImageFacts>,
    registries: HashSet<RegistryKey>,
}

/// One image of a pod or a template.
#[derive(Clone, Copy)]
pub struct Subject<'a> {
    pub namespace: &'a str,
    pub pod: &'a Pod,
    pub slot: Slot<'a>,
    pub written: &'a str,
    pub image: &'a ImageRef,
}

impl Subject<'_> {
    /// Whether the pod now has the proxy's name for the image.
    pub fn is_rewritten(&self) -> bool {
        self.slot.image != self.written
    }
}

impl CacheView {
    pub async fn read(cluster: &Cluster) -> anyhow::Result<Self> {
        let api = cluster.everywhere::<CachedImage>();
        let listed = list_if_installed(&api, &ListParams::default(), Some).await;
        let without_objects = |installation| Self {
            objects: HashMap::new(),
            installation,
        };
        let mut listed = match listed {
            Ok(Some(listed)) => listed,
            Ok(None) => return Ok(without_objects(Installation::Absent)),
            Err(error) if has_code(&error, 403) => {
                let is_defined = Controller::ImageCache.is_defined(cluster).await?;
                return Ok(without_objects(if is_defined {
                    Installation::Hidden
                } else {
                    Installation::Absent
                }));
            }
            Err(error) => return Err(error).context("cannot list CachedImages"),
        };
        // Those that are ready come last, and so replace any other for their image.
        listed.sort_by_key(CachedImage::is_ready);
        let objects = listed
            .into_iter()
            .filter_map(|object| Some((object.image()?, object)))
            .collect();

        let installation = match Routing::read(cluster, &objects).await {
            Ok(Some(routing)) => Installation::Routing(Box::new(routing)),
            Ok(None) => Installation::NoWebhook,
            Err(why) => Installation::Unknown(why),
        };
        Ok(Self {
            objects,
            installation,
        })
    }

    pub fn has_ready(&self, image: &ImageRef) -> bool {
        self.objects.get(image).is_some_and(CachedImage::is_ready)
    }
}

fn unreadable(what: &str, error: &kube::Error) -> String {
    format!("{what} could not be read: {}", describe(error))
}

async fn read_ready_parts(cluster: &Cluster, namespace: &str) -> Result<HashSet<Part>, String> {
    let api: Api<Pod> = cluster.within(Some(namespace));
    let ours = ListParams::default().labels(CACHE_PODS_SELECTOR);
    let mut parts = HashSet::new();
    let (listed, leader) = tokio::join!(
        list_pages(&api, &ours, |pod| parts.extend(Part::shown_by(&pod))),
        cluster.leader(CACHE_NAME),
    );
    listed.map_err(|error| unreadable("the cache's pods", &error))?;
    // The pod of a node that has died stays Ready for a while, but its Lease runs out.
    if leader == Leader::Gone {
        parts.remove(&Part::Controller);
    }
    Ok(parts)
}

async fn read_nodes(cluster: &Cluster) -> Result<Vec<Node>, String> {
    let mut nodes = Vec::new();
    let keep = |node| nodes.extend(Node::of(node));
    let listed = list_pages(&cluster.everywhere(), &ListParams::default(), keep).await;
    listed.map_err(|error| unreadable("the nodes", &error))?;
    Ok(nodes)
}

/// A caller who may not list ImagePeers is told of no cover by other nodes.
async fn read_holders(cluster: &Cluster) -> Result<Vec<Holder>, String> {
    let keep = |peer: ImagePeer| Holder::of(&peer);
    match list_if_installed(&cluster.everywhere(), &ListParams::default(), keep).await {
        Ok(holders) => Ok(holders.unwrap_or_default()),
        Err(error) if has_code(&error, 403) => Ok(Vec::new()),
        Err(error) => Err(unreadable("the ImagePeers", &error)),
    }
}

async fn read_namespaces(cluster: &Cluster) -> Result<HashMap<String, Labels>, String> {
    let mut namespaces = HashMap::new();
    let keep = |namespace: PartialObjectMeta<Namespace>| {
        namespaces.insert(namespace.name_any(), namespace.labels().clone());
    };
    let listed = list_pages(&cluster.everywhere(), &ListParams::default(), keep).await;
    listed.map_err(|error| unreadable("the namespaces", &error))?;
    Ok(namespaces)
}

impl Routing {
    /// Gives `None` if the webhook's configuration does not exist. The error says what could not be
    /// checked.
    async fn read(
        cluster: &Cluster,
        objects: &HashMap<ImageRef, CachedImage>,
    ) -> Result<Option<Self>, String> {
        let api = cluster.everywhere::<MutatingWebhookConfiguration>();
        let configuration = match api.get_opt(CACHE_NAME).await {
            Ok(Some(configuration)) => configuration,
            Ok(None) => return Ok(None),
            Err(error) => return Err(unreadable("the cache's webhook", &error)),
        };
        let settings = Settings::published_on(&configuration).ok_or(
            "the cache has not published its settings: it has never run, or is version 0.1",
        )?;
        let (ready_parts, holders, nodes, namespaces, repairer) = tokio::join!(
            read_ready_parts(cluster, &settings.namespace),
            read_holders(cluster),
            read_nodes(cluster),
            read_namespaces(cluster),
            cluster.leader(ROUTER_LEASE),
        );

        let images: HashMap<_, _> = objects
            .values()
            .filter_map(ImageFacts::of)
            .map(|facts| (facts.image.clone(), facts))
            .collect();
        Ok(Some(Self {
            ready_parts: ready_parts?,
            holders: holders?,
            nodes: nodes?,
            namespaces: namespaces?,
            is_repair_down: repairer == Leader::Gone,
            selectors: WebhookSelectors::of(&configuration),
            registries: images
                .values()
                .flat_map(ImageFacts::registry_keys)
                .collect(),
            settings,
            configuration,
            images,
        }))
    }

    /// Whether the webhook is limited by expressions that only the API server can evaluate.
    pub fn has_match_conditions(&self) -> bool {
        let webhooks = self.configuration.webhooks.iter().flatten();
        webhooks
            .filter_map(|webhook| webhook.match_conditions.as_ref())
            .any(|conditions| !conditions.is_empty())
    }

    /// Whether any node serves others.
    pub fn has_peers(&self) -> bool {
        !self.holders.is_empty()
    }

    /// Whether only a node has said what an image's tag means.
    pub fn is_unconfirmed(&self, image: &ImageRef) -> bool {
        let facts = self.images.get(image);
        facts.is_some_and(|facts| facts.is_unconfirmed)
    }

    pub fn is_cache_ready(&self) -> bool {
        self.ready_parts.contains(&Part::Controller)
    }

    /// The names of those of `nodes` that have no proxy that is ready.
    pub fn without_proxy<'a>(&self, nodes: &[&'a Node]) -> Vec<&'a str> {
        let names = nodes.iter().map(|node| node.name.as_str());
        names.filter(|name| !self.has_proxy(name)).collect()
    }

    pub fn has_proxy(&self, node: &str) -> bool {
        self.ready_parts.contains(&Part::Proxy(node.into()))
    }

    pub fn has_any_proxy(&self) -> bool {
        self.ready_parts
            .iter()
            .any(|part| matches!(part, Part::Proxy(_)))
    }

    /// What is known of the proxies of all of `nodes`.
    pub fn proxies_of(&self, nodes: &[&Node]) -> Proxies {
        let shows = |part: fn(String) -> Part, node: &Node| {
            self.ready_parts.contains(&part(node.name.clone()))
        };
        let are_ready = self.has_any_proxy() && nodes.iter().all(|node| shows(Part::Proxy, node));
        let are_running = nodes.iter().all(|node| shows(Part::RunningProxy, node));
        Proxies {
            are_ready,
            are_running: are_ready || (are_running && !nodes.is_empty()),
            has_cri_o: nodes.iter().any(|node| shows(Part::CriO, node)),
        }
    }

    /// The Linux nodes that a pod may get, by its node selector and its tolerations.
    pub fn nodes_for(&self, pod: &Pod) -> Vec<&Node> {
        self.nodes.iter().filter(|node| node.may_run(pod)).collect()
    }

    pub fn pod_scope(&self, namespace: &str, pod: &Pod) -> Scope {
        let labels = self.namespaces.get(namespace);
        self.settings.pod_scope(namespace, labels, pod).selected_by(
            self.selectors.as_ref(),
            labels,
            pod,
        )
    }

    /// Calls `judge` with the facts of a container that runs on any of `nodes`. If there are no
    /// such nodes, the container is judged for one that is yet to be added.
    pub fn with_facts<T>(
        &self,
        subject: Subject,
        nodes: &[&Node],
        judge: impl FnOnce(&Facts) -> T,
    ) -> T {
        let Subject {
            namespace,
            pod,
            slot,
            written,
            image,
        } = subject;
        let identity = pod.spec.pull_identity(namespace);
        let mut platforms: Vec<Platform> = nodes.iter().map(|node| node.platform.clone()).collect();
        platforms.sort();
        platforms.dedup();
        let registry = image.repo().registry();
        let pull_policy = slot.pull_policy;
        let cached = self.images.get(image);
        // This looks at every node, so it is skipped where it cannot matter.
        let is_held_by_peers = cached.is_some_and(|cached| {
            !(self.is_cache_ready() && cached.is_ready)
                && peers::hold_for_all(&self.holders, cached, &platforms, |node| {
                    self.has_proxy(node)
                })
        });
        judge(&Facts {
            settings: &self.settings,
            scope: self.settings.container_scope(
                &self.pod_scope(namespace, pod),
                written,
                image,
                pull_policy,
            ),
            pull_policy,
            identity: &identity,
            platforms: &platforms,
            is_short_name: rewrite::is_short_name(written),
            proxies: self.proxies_of(nodes),
            is_cache_ready: self.is_cache_ready(),
            image: cached,
            is_held_by_peers,
            node_only: NodeOnly::of(registry, &identity, |key| self.registries.contains(key)),
            is_registry_failing: self
                .registries
                .contains(&RegistryKey::Failing(registry.into())),
        })
    }

    /// Whether a new pod on any of `nodes` would get the image from the cache in an outage.
    pub fn survives_outage(&self, subject: Subject, nodes: &[&Node]) -> Result<(), Obstacle> {
        self.with_facts(subject, nodes, |facts| {
            facts.survives_outage_at(subject.slot.place)
        })
    }

    /// Whether another cached image may have the same name through the proxy, so that only the
    /// webhook knows who gets it.
    pub fn shares_proxy_name(&self, subject: Subject) -> bool {
        let is_cached = |other: &Repo| {
            let key = RegistryKey::Cached(other.registry().into());
            self.registries.contains(&key)
        };
        !self
            .settings
            .proxy()
            .is_name_free(subject.written, is_cached)
    }
}
