//! How the image cache would route a pod.
//!
//! The plugin gathers the facts with the cache's own code. The cache feeds that from watches, and the
//! plugin from lists.

pub mod dry_run;
mod flaws;
mod nodes;

use std::collections::HashMap;

use anyhow::Context;
use cache_client::{
    peers::PeerEntry,
    route::{
        self, Facts, ImageFacts, Labels, ListedPods, Observed, Obstacle, OwnPod, Part, Placement,
        ROUTER_LEASE, Scope, Settings, Webhook,
    },
};
use controller_kit::{
    describe, has_code, if_found,
    watch::{Cache, Key, list_if_installed, list_pages},
};
use image_usage::{images::Slot, nodes::empty_platforms, pods::Pod};
use jiff::Timestamp;
use k8s_openapi::api::{
    admissionregistration::v1::MutatingWebhookConfiguration, core::v1::Namespace,
};
use kube::{ResourceExt, api::ListParams, core::PartialObjectMeta};
use kuik_core::{
    ImageRef,
    api::{cache::CachedImage, peer::ImagePeer},
    transfer::CACHE_NAME,
};
use withdrawals::Withdrawals;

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
    /// There are none for a caller who may not list them. The CachedImages then tell of most.
    pub withdrawals: Withdrawals,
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
    /// Whether the Lease of the replica that repairs pods has run out.
    pub is_repair_down: bool,
    pub observed: Observed,
    pods: ListedPods,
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
        let withdrawals = cluster.withdrawals_if_allowed().await?;
        let api = cluster.everywhere::<CachedImage>();
        let listed = list_if_installed(&api, &ListParams::default(), Some).await;
        let without_objects = |installation| Self {
            objects: HashMap::new(),
            withdrawals: withdrawals.clone(),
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
        let keyed_facts = |object: &CachedImage| Some((Key::of(object), ImageFacts::of(object)?));
        let images = listed.iter().filter_map(keyed_facts).collect();
        // Those that are ready come last, and so replace any other for their image.
        listed.sort_by_key(CachedImage::is_ready);
        let objects = listed
            .into_iter()
            .filter_map(|object| Some((object.image()?, object)))
            .collect();

        let installation = match Routing::read(cluster, images).await {
            Ok(Some(mut routing)) => {
                routing.observed.withdrawals = withdrawals.clone();
                Installation::Routing(Box::new(routing))
            }
            Ok(None) => Installation::NoWebhook,
            Err(why) => Installation::Unknown(why),
        };
        Ok(Self {
            objects,
            installation,
            withdrawals,
        })
    }

    pub fn has_ready(&self, image: &ImageRef) -> bool {
        self.objects.get(image).is_some_and(CachedImage::is_ready)
    }
}

fn unreadable(what: &str, error: &kube::Error) -> String {
    format!("{what} could not be read: {}", describe(error))
}

/// The cache's own pods, and what all other pods show.
async fn read_pods(
    cluster: &Cluster,
    settings: &Settings,
    observed: &Observed,
) -> Result<ListedPods, String> {
    // The pod of a node that has died stays Ready for a while, but its Lease runs out.
    let is_leader_gone = cluster.leader(CACHE_NAME).await == Leader::Gone;
    let mut pods = ListedPods::default();
    let add = |pod: Pod| {
        pods.add(settings, &pod);
        let key = Key::of(&pod);
        let is_dead = is_leader_gone && Part::shown_by(&pod).contains(&Part::Controller);
        if key.namespace() == settings.namespace && !is_dead {
            observed.parts.insert(&key, OwnPod::of(&pod));
        }
    };
    let listed = list_pages(&cluster.everywhere(), &ListParams::default(), add).await;
    listed.map_err(|error| unreadable("the pods", &error))?;
    Ok(pods)
}

async fn read_nodes(cluster: &Cluster) -> Result<Vec<Node>, String> {
    let mut nodes = Vec::new();
    let keep = |node| nodes.extend(Node::of(node));
    let listed = list_pages(&cluster.everywhere(), &ListParams::default(), keep).await;
    listed.map_err(|error| unreadable("the nodes", &error))?;
    Ok(nodes)
}

/// A caller who may not list ImagePeers is told of no cover by other nodes.
async fn read_peers(cluster: &Cluster, peers: &Cache<PeerEntry>) -> Result<(), String> {
    let add = |peer: ImagePeer| peers.insert(&Key::of(&peer), PeerEntry::of(peer));
    match if_found(list_pages(&cluster.everywhere(), &ListParams::default(), add).await) {
        Err(error) if !has_code(&error, 403) => Err(unreadable("the ImagePeers", &error)),
        Ok(_) | Err(_) => Ok(()),
    }
}

async fn read_namespaces(cluster: &Cluster, namespaces: &Cache<Labels>) -> Result<(), String> {
    let add = |namespace: PartialObjectMeta<Namespace>| {
        namespaces.insert(&Key::of(&namespace), namespace.labels().clone());
    };
    let listed = list_pages(&cluster.everywhere(), &ListParams::default(), add).await;
    listed.map_err(|error| unreadable("the namespaces", &error))
}

impl Routing {
    /// Gives `None` if the webhook's configuration does not exist. The error says what could not be
    /// checked.
    async fn read(
        cluster: &Cluster,
        images: Vec<(Key, ImageFacts)>,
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
        let observed = Observed::new(empty_platforms(), Cache::default());
        let (pods, nodes, (), (), repairer) = tokio::try_join!(
            read_pods(cluster, &settings, &observed),
            read_nodes(cluster),
            read_peers(cluster, &observed.peers),
            read_namespaces(cluster, &observed.namespaces),
            async { Ok(cluster.leader(ROUTER_LEASE).await) },
        )?;
        observed.images.preload(images);
        let webhook = Webhook::of(configuration.clone());
        observed.webhooks.insert(&Key::global(CACHE_NAME), webhook);
        for node in &nodes {
            let key = Key::global(&node.name);
            observed.nodes.insert(&key, node.platform.clone());
        }
        Ok(Some(Self {
            settings,
            configuration,
            nodes,
            is_repair_down: repairer == Leader::Gone,
            observed,
            pods,
        }))
    }

    /// Whether the webhook is limited by expressions that only the API server can evaluate.
    pub fn has_match_conditions(&self) -> bool {
        let webhooks = self.configuration.webhooks.iter().flatten();
        webhooks
            .filter_map(|webhook| webhook.match_conditions.as_ref())
            .any(|conditions| !conditions.is_empty())
    }

    /// Whether only a node has said what an image's tag means.
    pub fn is_unconfirmed(&self, image: &ImageRef) -> bool {
        let facts = self.observed.image(image);
        facts.is_some_and(|facts| facts.is_unconfirmed)
    }

    /// Those of `nodes` that have no proxy that is ready.
    pub fn without_proxy<'a>(&self, nodes: &[&'a str]) -> Vec<&'a str> {
        let names = nodes.iter().copied();
        names
            .filter(|name| !self.observed.has_proxy(name))
            .collect()
    }

    pub fn has_any_proxy(&self) -> bool {
        self.observed.proxies_of(Placement::AnyNode).are_ready
    }

    /// The Linux nodes that a pod may get, by its node selector and its tolerations.
    pub fn nodes_for(&self, pod: &Pod) -> Vec<&str> {
        let constraints = pod.spec.node_constraints();
        let nodes = self.nodes.iter().filter(|node| node.meets(&constraints));
        nodes.map(|node| node.name.as_str()).collect()
    }

    pub fn pod_scope(&self, namespace: &str, pod: &Pod) -> Scope {
        let scope = self.scope_by_settings(namespace, pod);
        self.observed.selected(scope, namespace, pod)
    }

    fn scope_by_settings(&self, namespace: &str, pod: &Pod) -> Scope {
        let labels = self.observed.namespaces.get(&Key::global(namespace));
        self.settings.pod_scope(namespace, labels.as_deref(), pod)
    }

    /// Calls `judge` with the facts of a container that runs on any of `nodes`.
    pub fn with_facts<T>(
        &self,
        subject: Subject,
        nodes: &[&str],
        judge: impl FnOnce(&Facts) -> T,
    ) -> T {
        let Subject {
            namespace,
            pod,
            slot,
            written,
            image,
        } = subject;
        let settings = &self.settings;
        let pod_scope = self.scope_by_settings(namespace, pod);
        let subject = route::Subject {
            pod,
            image,
            written,
            pull_policy: slot.pull_policy,
            scope: settings.container_scope(&pod_scope, written, image, slot.pull_policy),
            identity: &pod.spec.pull_identity(namespace),
            placement: Placement::EachOf(nodes),
            proxied_beside: &[],
        };
        self.observed
            .with_facts(settings, &self.pods, subject, Timestamp::now(), judge)
    }

    /// Whether a new pod on any of `nodes` would get the image from the cache in an outage.
    pub fn survives_outage(&self, subject: Subject, nodes: &[&str]) -> Result<(), Obstacle> {
        self.with_facts(subject, nodes, |facts| {
            facts.survives_outage_at(subject.slot.place)
        })
    }
}
