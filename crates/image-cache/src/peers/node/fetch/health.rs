//! Remembers which nodes have failed this one, so that each costs its delay only once.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use cache_client::peers::Contact;
use controller_kit::metrics::{Counter, Labelled, Metrics};
use kuik_core::expiring::ExpiringMap;
use parking_lot::Mutex;

const SLOW_MEMORY: Duration = Duration::from_secs(30);
const WRONG_MEMORY: Duration = Duration::from_secs(600);

#[derive(Clone, Copy, PartialEq)]
pub enum Fault {
    /// It did not answer in time, refused, or broke off. It is asked last.
    Slow,
    /// It sent other bytes than the digest stands for. It is not asked.
    Wrong,
}

pub struct PeerHealth {
    faults: Mutex<ExpiringMap<Arc<str>, NodeFault>>,
    counter: Labelled<Counter, 1>,
}

struct NodeFault {
    node: Arc<str>,
    fault: Fault,
}

impl PeerHealth {
    pub fn new(metrics: &Metrics) -> Self {
        Self {
            faults: Mutex::default(),
            counter: metrics.add(
                "kuik_image_cache_peer_faults",
                "Times that another node was passed over, by fault: slow or wrong",
            ),
        }
    }

    pub fn note(&self, node: &Arc<str>, fault: Fault) {
        let (label, memory) = match fault {
            Fault::Slow => ("slow", SLOW_MEMORY),
            Fault::Wrong => ("wrong", WRONG_MEMORY),
        };
        self.counter.get_or_create(&[("fault", label.into())]).inc();
        if self.fault_of(node) != Some(Fault::Wrong) {
            let mut faults = self.faults.lock();
            let noted = NodeFault {
                node: node.clone(),
                fault,
            };
            faults.insert(node.clone(), noted, Instant::now(), memory);
        }
    }

    pub fn fault_of(&self, node: &str) -> Option<Fault> {
        let faults = self.faults.lock();
        faults.get(node, Instant::now()).map(|noted| noted.fault)
    }

    pub fn rank(&self, contacts: &[Contact]) -> Vec<Contact> {
        let mut ranked = contacts.to_vec();
        ranked.retain(|contact| self.fault_of(&contact.node) != Some(Fault::Wrong));
        ranked.sort_by_cached_key(|contact| self.fault_of(&contact.node).is_some());
        ranked
    }

    /// Up to `limit` of the nodes that have any fault.
    pub fn faulty(&self, limit: usize) -> Vec<Arc<str>> {
        let faults = self.faults.lock();
        let nodes = faults
            .values(Instant::now())
            .map(|noted| noted.node.clone());
        nodes.take(limit).collect()
    }
}
