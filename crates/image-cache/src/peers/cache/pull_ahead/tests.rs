use std::{collections::BTreeMap, sync::Arc};

use cache_client::peers::PeerEntry;
use jiff::Timestamp;
use kuik_core::{
    Digest,
    api::{
        cache::CachedImage,
        peer::PullResult,
        pull_ahead::{PullAheadState, PullAheadStatus},
    },
};
use serde_json::{Value, json};

use super::plan::{NodeView, PULL_TIMEOUT, plan};
use crate::peers::cache::NodeEntry;

const IMAGE: &str = "r.example/app:1";

/// Fifty nodes, of which every second is in the pool `gpu`, and one CachedImage.
struct World {
    object: CachedImage,
    nodes: Vec<NodeView>,
    now: Timestamp,
}

impl World {
    fn new(mut spec: Value, mut status: Value) -> Self {
        spec["sourceImage"] = json!(IMAGE);
        status["phase"] = json!("Ready");
        status["digest"] = json!(Digest::of("first").hex());
        let object = json!({"metadata": {}, "spec": spec, "status": status});
        let node = |number: usize| NodeView {
            name: format!("node-{number:02}"),
            node: Arc::new(NodeEntry {
                labels: [("pool".into(), ["gpu", "web"][number % 2].into())].into(),
                taints: Vec::new(),
                created: Timestamp::UNIX_EPOCH,
            }),
            peer: Some(Arc::new(PeerEntry {
                holder: None,
                orders: BTreeMap::new(),
                results: BTreeMap::new(),
            })),
            has_ready_proxy: true,
        };
        Self {
            object: serde_json::from_value(object).unwrap(),
            nodes: (0..50).map(node).collect(),
            now: Timestamp::UNIX_EPOCH,
        }
    }

    fn of_pool() -> Self {
        let spec = json!({"pullAhead": {"nodeSelector": "pool=gpu"}});
        Self::new(spec, json!({}))
    }

    fn peer(&mut self, position: usize) -> &mut PeerEntry {
        Arc::get_mut(self.nodes[position].peer.as_mut().unwrap()).unwrap()
    }

    /// Writes the orders, and gives the progress of the first request.
    fn pass(&mut self) -> PullAheadStatus {
        let mut plan = plan(&self.object, &self.nodes, self.now);
        for position in 0..self.nodes.len() {
            let order = plan.orders.remove(&self.nodes[position].name);
            self.peer(position).orders = order
                .map(|order| (IMAGE.into(), order))
                .into_iter()
                .collect();
        }
        plan.progress.into_values().next().unwrap()
    }

    fn ordered(&self) -> usize {
        let peers = self.nodes.iter().filter_map(|view| view.peer.as_ref());
        peers.filter(|peer| !peer.orders.is_empty()).count()
    }

    /// Has every node that is still pulling end with `error`.
    fn finish(&mut self, error: Option<&str>) {
        for position in 0..self.nodes.len() {
            let peer = self.peer(position);
            if let Some(order) = peer.orders.get(IMAGE)
                && peer.results.get(IMAGE).map(|result| &result.digest) != Some(&order.digest)
            {
                let result = PullResult {
                    digest: order.digest.clone(),
                    error: error.map(Into::into),
                };
                peer.results.insert(IMAGE.into(), result);
            }
        }
    }

    fn rounds_until_done(&mut self) -> usize {
        for round in 0..100 {
            if self.pass().state == PullAheadState::Done {
                return round;
            }
            self.finish(None);
        }
        panic!("it never ends");
    }
}

#[test]
fn the_chosen_nodes_pull_three_at_a_time_and_again_when_the_tag_has_moved() {
    let mut world = World::of_pool();
    let first = world.pass();
    assert_eq!(
        first.message,
        "0 of 25 nodes have it; pulling on node-00, node-02, node-04"
    );
    assert_eq!(world.pass(), first);
    assert_eq!(world.rounds_until_done(), 9);
    assert_eq!(world.ordered(), 25);

    world.object.status.as_mut().unwrap().digest = Some(Digest::of("second").hex().into());
    assert_eq!(world.pass().done, 0);
    assert_eq!(world.ordered(), 25, "the earlier content is kept meanwhile");
    assert_eq!(world.rounds_until_done(), 9);
}

#[test]
fn a_node_that_fails_or_hangs_gives_up_its_turn() {
    let mut world = World::of_pool();
    world.pass();
    world.finish(Some("no space left"));
    let progress = world.pass();
    assert_eq!(progress.state, PullAheadState::Failed);
    assert!(progress.message.contains("(node-00: no space left)"));
    assert_eq!(world.ordered(), 6);

    world.now += PULL_TIMEOUT;
    world.pass();
    assert_eq!(world.ordered(), 9);
}

#[test]
fn a_node_without_a_proxy_is_named_and_is_waited_for_only_if_no_other_has_the_image() {
    let mut world = World::of_pool();
    world.nodes[0].has_ready_proxy = false;
    world.rounds_until_done();
    assert_eq!(
        world.pass().message,
        "24 of 25 nodes have it; no proxy with peers is ready on node-00"
    );

    let mut world = World::of_pool();
    for node in &mut world.nodes {
        node.has_ready_proxy = false;
    }
    assert_eq!(world.pass().state, PullAheadState::Pulling);
}

#[test]
fn a_request_brings_no_private_image_to_nodes_that_its_own_login_may_not_have() {
    let ordered_and_state = |access: Value| {
        let request = json!({"namespace": "shop", "pullSecretNames": ["a"], "pullAhead": {}});
        let spec = json!({"requests": {"ImagePolicy shop/web": request}});
        let mut world = World::new(spec, json!({"private": true, "access": access}));
        let state = world.pass().state;
        (world.ordered(), state)
    };
    let accepted = json!({"accepted": ["Secret shop/a"]});
    assert_eq!(ordered_and_state(accepted), (3, PullAheadState::Pulling));
    let unchecked = json!({"accepted": ["Secret other/a"]});
    assert_eq!(ordered_and_state(unchecked), (0, PullAheadState::Pulling));
    let refused = json!({"refused": ["Secret shop/a"]});
    assert_eq!(ordered_and_state(refused), (0, PullAheadState::Failed));
}

#[test]
fn an_invalid_selector_chooses_no_node() {
    let mut world = World::new(json!({"pullAhead": {"nodeSelector": "a b"}}), json!({}));
    assert!(world.pass().message.starts_with("nodeSelector is invalid"));
    assert_eq!(world.ordered(), 0);
}
