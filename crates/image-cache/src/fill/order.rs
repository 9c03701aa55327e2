//! Works out what a fill is to do, from what the cluster wants now.

use std::{
    collections::BTreeSet,
    hash::{DefaultHasher, Hash, Hasher},
    sync::Arc,
};

use jiff::Timestamp;
use kuik_core::{Digest, ImageRef, Platform};

use super::{
    equivalences::{Equivalences, Equivalent},
    tag_hold::TagHold,
};
use crate::{
    credentials::{self, Login, PullSecrets},
    demand::{Demand, Use},
    peers::{
        cache::{
            Directory,
            fill_plan::{self, Candidate, Known},
        },
        tls::ClientIdentity,
    },
    store::Store,
};

/// Writes the orders for fills.
pub struct Planner {
    pub demand: Arc<Demand>,
    pub store: Arc<Store>,
    pub secrets: Arc<PullSecrets>,
    pub equivalences: Equivalences,
    /// This is absent without `--peers`.
    pub nodes: Option<NodeAccess>,
}

/// How the cache finds nodes, and proves itself to them.
pub struct NodeAccess {
    pub directory: Directory,
    pub identity: ClientIdentity,
}

/// What a fill may take from nodes, should upstream fail.
pub struct NodeOrder {
    pub known: Known,
    pub candidates: Vec<Candidate>,
    pub identity: ClientIdentity,
}

/// What one fill is to do.
pub struct Order {
    pub image: ImageRef,
    pub platforms: Vec<Platform>,
    /// These are tried in turn while the image's own repository is down.
    pub equivalents: Vec<Equivalent>,
    pub nodes: Option<Box<NodeOrder>>,
    /// The login that a node has shown for its pull of the image.
    pub shown_login: Option<Login>,
    /// Whether the stored copy is checked against its digests first.
    pub checks_content: bool,
    /// Whether the platforms of the stored copy are wanted too, since another cluster may need them.
    pub keeps_platforms: bool,
    /// The namespaces that it is for.
    pub(super) namespaces: BTreeSet<Arc<str>>,
    /// A hash of their limits.
    pub(super) limits: u64,
    /// This is present for a tag that may not simply follow upstream.
    pub(super) tag_hold: Option<TagHold>,
    /// Whether the name was last known to stand for content that a fill refuses.
    pub(super) may_be_refused: bool,
    /// A hash of whose credentials were at hand when the order was written, and of their versions.
    pub(super) logins: u64,
}

impl Order {
    /// A fingerprint that changes when a failed fill might go another way, because there are other
    /// secrets, platforms, limits, released digests, equivalents or nodes.
    pub fn inputs(&self) -> u64 {
        let mut hasher = DefaultHasher::new();
        self.logins.hash(&mut hasher);
        self.platforms.hash(&mut hasher);
        self.limits.hash(&mut hasher);
        let released = self.tag_hold.as_ref().map(|hold| &hold.released);
        released.hash(&mut hasher);
        for equivalent in &self.equivalents {
            equivalent.repo.hash(&mut hasher);
        }
        if let Some(nodes) = &self.nodes {
            nodes.known.hash(&mut hasher);
            for candidate in &nodes.candidates {
                candidate.contact.certificate.hash(&mut hasher);
                candidate.runs_it.hash(&mut hasher);
            }
        }
        hasher.finish()
    }
}

impl Planner {
    pub fn order(&self, image: &ImageRef) -> Order {
        let identities = credentials::identities(&self.demand, image);
        let uses_image = |namespace: &str| {
            let mut namespaces = identities.iter().map(|identity| &*identity.namespace);
            namespaces.any(|user| user == namespace)
        };
        let known_digest = self.known_digest(image);
        let mut equivalents = self
            .equivalences
            .of(image, known_digest.as_ref(), uses_image);
        equivalents.retain(|equivalent| self.demand.rules.can_reach(&equivalent.repo));
        let mut logins = DefaultHasher::new();
        for identity in &identities {
            identity.hash(&mut logins);
            self.secrets.stamp(identity).hash(&mut logins);
        }
        let namespaces = self.demand.namespaces_of(image);
        let mut limits = DefaultHasher::new();
        for namespace in &namespaces {
            self.demand.namespace_limits.of(namespace).hash(&mut limits);
        }
        let tag_hold = TagHold::of(&self.demand, &self.store, image, Timestamp::now());
        Order {
            image: image.clone(),
            platforms: self.demand.platforms(),
            equivalents,
            nodes: self.node_order(image).map(Box::new),
            shown_login: None,
            checks_content: false,
            keeps_platforms: self.store.is_held_elsewhere(image),
            may_be_refused: tag_hold.is_some() || self.demand.withdrawal_of(image).is_some(),
            tag_hold,
            namespaces,
            limits: limits.finish(),
            logins: logins.finish(),
        }
    }

    /// Gives `None` if no node can help, or if upstream has supplied the stored copy.
    fn node_order(&self, image: &ImageRef) -> Option<NodeOrder> {
        let access = self.nodes.as_ref()?;
        if self.store.has_registrys_copy(image) {
            return None;
        }

        let stored = self.store.image(image);
        let stored = stored.as_ref().map(|stored| stored.record());
        let entries = self.demand.cached_images_of(image);
        let mut known = Known::of(image, stored, entries.iter().map(|entry| &entry.object));
        let mut running_on = BTreeSet::new();
        for pod in self.demand.pods.find(&Use::Image(image.clone())) {
            let mut images = pod.images.iter();
            if images.any(|used| used.image == *image && used.has_started) {
                running_on.extend(pod.node.clone());
                known.namespaces.insert(pod.identity.namespace.to_string());
            }
        }

        let peers = access.directory.holders_of(&known.names(image));
        let holders = peers.iter().filter_map(|peer| peer.holder.as_ref());
        let candidates = fill_plan::candidates(holders.collect(), &running_on);
        if candidates.is_empty() && stored.is_none() {
            return None;
        }
        Some(NodeOrder {
            known,
            candidates,
            identity: access.identity.clone(),
        })
    }

    /// The digest that the image last had, in the store or else on a status.
    fn known_digest(&self, image: &ImageRef) -> Option<Digest> {
        if let Some(stored) = self.store.image(image)
            && !stored.is_unconfirmed()
        {
            return Some(stored.root.clone());
        }
        let cached_images = self.demand.cached_images_of(image);
        cached_images
            .iter()
            .find_map(|entry| entry.object.known_digest())
    }
}
