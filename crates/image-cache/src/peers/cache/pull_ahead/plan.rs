//! Decides which nodes are asked for an image, and says how far that has come. Nothing here does
//! I/O or reads the clock.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::Duration,
};

use cache_client::{peers::PeerEntry, route::ImageFacts};
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kuik_core::{
    Reference,
    api::{
        cache::CachedImage,
        peer::PullOrder,
        pull_ahead::{OWN_REQUEST, PullAhead, PullAheadState, PullAheadStatus},
    },
    selector::Selector,
    text::{shorten, some_of},
};

use crate::{demand::identity_of, peers::cache::NodeEntry};

/// A node that has pulled for this long no longer makes the others wait.
pub const PULL_TIMEOUT: Duration = Duration::from_secs(600);
/// The cache feeds three nodes, and each of those four more.
const AUTOMATIC_NODES_AT_ONCE: usize = 15;
const MAX_NAMED_NODES: usize = 3;
const MAX_ERROR_LEN: usize = 200;

/// One Linux node.
pub struct NodeView {
    pub name: String,
    pub node: Arc<NodeEntry>,
    pub peer: Option<Arc<PeerEntry>>,
    pub has_ready_proxy: bool,
}

/// What is to be done about one CachedImage.
#[derive(Default)]
pub struct Plan {
    /// The order that each node should have, by the node's name.
    pub orders: HashMap<String, PullOrder>,
    /// How far each request has come.
    pub progress: BTreeMap<String, PullAheadStatus>,
}

/// The requests on an object, by their key in its status.
pub fn requests(object: &CachedImage) -> Vec<(&str, &PullAhead)> {
    let mut requests = Vec::new();
    requests.extend(
        object
            .spec
            .pull_ahead
            .iter()
            .map(|request| (OWN_REQUEST, request)),
    );
    for (requester, request) in &object.spec.requests {
        if let Some(pull_ahead) = &request.pull_ahead {
            requests.push((requester.as_str(), pull_ahead));
        }
    }
    requests
}

/// The progress of every request on an object, where none can be worked on.
pub fn all_failed(object: &CachedImage, why: &str) -> BTreeMap<String, PullAheadStatus> {
    let keys = requests(object).into_iter().map(|(key, _)| key.to_owned());
    keys.map(|key| (key, failed(why.into()))).collect()
}

pub fn plan(object: &CachedImage, nodes: &[NodeView], now: Timestamp) -> Plan {
    let mut plan = Plan::default();
    let Some(image) = ImageFacts::of(object) else {
        return plan;
    };
    for (key, request) in requests(object) {
        // A request must not put on nodes what its own credentials could not pull.
        let is_allowed = match object.spec.requests.get(key) {
            Some(request) if key != OWN_REQUEST => image.is_served_to(&identity_of(request)),
            _ => Some(true),
        };
        let progress = match request.node_selector.parse::<Selector>() {
            Err(why) => failed(format!("nodeSelector is invalid: {why}")),
            Ok(_) if is_allowed == Some(false) => {
                failed("the image is private, and is not served to this request".into())
            }
            Ok(selector) => {
                let mut chosen: Vec<_> = nodes.iter().collect();
                chosen.retain(|view| selector.matches(&view.node.labels));
                let round = Round {
                    image: &image,
                    name: image.image.to_string(),
                    size: size_of(object),
                    is_automatic: false,
                    may_order: image.is_ready && is_allowed == Some(true),
                    nodes_at_once: request.nodes_at_once(),
                    now,
                };
                round.advance(&chosen, &mut plan.orders)
            }
        };
        plan.progress.insert(key.into(), progress);
    }
    plan
}

/// The orders for an image that nobody has asked for, by the node's name, and what the nodes know
/// the image by.
///
/// That name is its digest. So a pod still asks the registry what its tag means and whether it may
/// pull, and only finds the layers in place.
pub fn automatic_orders(
    object: &CachedImage,
    chosen: &[&NodeView],
    now: Timestamp,
) -> Option<(String, HashMap<String, PullOrder>)> {
    let image = ImageFacts::of(object)?;
    let digest = Reference::Digest(image.served_digest.clone()?);
    let round = Round {
        image: &image,
        name: image.image.repo().image(digest).to_string(),
        size: size_of(object),
        is_automatic: true,
        may_order: image.is_ready && !image.is_unconfirmed,
        nodes_at_once: AUTOMATIC_NODES_AT_ONCE,
        now,
    };
    let mut orders = HashMap::new();
    round.advance(chosen, &mut orders);
    Some((round.name, orders))
}

fn size_of(object: &CachedImage) -> i64 {
    let status = object.own_status();
    status.and_then(|status| status.size).unwrap_or(0)
}

fn failed(message: String) -> PullAheadStatus {
    PullAheadStatus {
        state: PullAheadState::Failed,
        message,
        ..PullAheadStatus::default()
    }
}

/// One look at the nodes of one request.
struct Round<'a> {
    image: &'a ImageFacts,
    /// The key of its orders.
    name: String,
    size: i64,
    is_automatic: bool,
    /// If not, the orders that stand are only kept.
    may_order: bool,
    nodes_at_once: usize,
    now: Timestamp,
}

/// The chosen nodes, by how they stand.
#[derive(Default)]
struct Tally<'a> {
    done: usize,
    pulling: Vec<&'a str>,
    waiting: Vec<&'a str>,
    failures: Vec<String>,
    without_proxy: Vec<&'a str>,
}

impl Round<'_> {
    fn advance(
        &self,
        chosen: &[&NodeView],
        orders: &mut HashMap<String, PullOrder>,
    ) -> PullAheadStatus {
        let name = &self.name;
        let digest = self.image.served_digest.as_ref().map(ToString::to_string);
        let mut tally = Tally::default();
        let mut pulling = 0;
        for view in chosen {
            let peer = view.peer.as_deref();
            // An order for earlier content stays until the node's turn, and keeps that on the node.
            let existing = peer.and_then(|peer| peer.orders.get(name));
            let order = orders.get(&view.name).or(existing).cloned();
            orders.extend(order.clone().map(|order| (view.name.clone(), order)));

            let is_current = |order: &PullOrder| {
                Some(&order.digest) == digest.as_ref()
                    && order.unconfirmed == self.image.is_unconfirmed
                    && order.private == self.image.access.is_some()
                    && (self.is_automatic || !order.automatic)
            };
            let order = order.filter(is_current);
            let result = peer.and_then(|peer| peer.results.get(name));
            let result = result.filter(|result| Some(&result.digest) == digest.as_ref());
            match (order, result.map(|result| &result.error)) {
                (Some(_), Some(None)) => tally.done += 1,
                _ if peer.is_none() || !view.has_ready_proxy => {
                    tally.without_proxy.push(&view.name);
                }
                (Some(_), Some(Some(error))) => {
                    let error = shorten(error, MAX_ERROR_LEN);
                    tally.failures.push(format!("({}: {error})", view.name));
                }
                (Some(order), None) => {
                    tally.pulling.push(&view.name);
                    pulling += usize::from(self.now < order.since.0 + PULL_TIMEOUT);
                }
                (None, _) => tally.waiting.push(&view.name),
            }
        }

        if self.may_order
            && let Some(digest) = digest
        {
            let free_slots = self.nodes_at_once.saturating_sub(pulling);
            for node in tally.waiting.drain(..free_slots.min(tally.waiting.len())) {
                let order = PullOrder {
                    digest: digest.clone(),
                    unconfirmed: self.image.is_unconfirmed,
                    private: self.image.access.is_some(),
                    automatic: self.is_automatic,
                    size: self.size,
                    since: Time(self.now),
                };
                orders.insert(node.into(), order);
                tally.pulling.push(node);
            }
        }
        self.summarize(chosen.len(), &tally)
    }

    /// A node without a ready proxy holds nothing up, unless no other node has the image.
    fn summarize(&self, nodes: usize, tally: &Tally) -> PullAheadStatus {
        let named = |nodes: &[&str]| some_of(nodes, MAX_NAMED_NODES);
        let mut clauses = vec![format!("{} of {nodes} nodes have it", tally.done)];
        if !tally.failures.is_empty() {
            let failures = some_of(&tally.failures, MAX_NAMED_NODES);
            clauses.push(format!("it has failed on {failures}"));
        }
        if !tally.pulling.is_empty() {
            clauses.push(format!("pulling on {}", named(&tally.pulling)));
        }
        if !self.may_order && !tally.waiting.is_empty() {
            clauses.push("the rest wait until the cache serves it".into());
        }
        if !tally.without_proxy.is_empty() {
            let nodes = named(&tally.without_proxy);
            clauses.push(format!("no proxy with peers is ready on {nodes}"));
        }

        let is_under_way = !tally.pulling.is_empty() || !tally.waiting.is_empty();
        let state = if !tally.failures.is_empty() {
            PullAheadState::Failed
        } else if is_under_way || (tally.done == 0 && nodes > 0) {
            PullAheadState::Pulling
        } else {
            PullAheadState::Done
        };
        PullAheadStatus {
            state,
            nodes: nodes as u32,
            done: tally.done as u32,
            message: clauses.join("; "),
        }
    }
}
