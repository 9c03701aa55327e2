//! Decides where each node gets one blob from. Nothing here does I/O or reads the clock.
//!
//! The cache feeds the first few nodes. Each node that has finished then feeds a few more, so the
//! number of sources grows fivefold with each round.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

/// How many nodes the cache feeds at first, and at once whenever no node can.
const SEEDS: usize = 3;
/// How many nodes one node feeds at once.
pub const UPLOADS_AT_ONCE: usize = 4;

type Node = Arc<str>;

/// A node that wants the blob.
pub struct Requester {
    pub node: Node,
    pub zone: Option<Arc<str>>,
    /// Whether it will be able to feed others.
    pub keeps_layers: bool,
    /// The nodes that have failed it.
    pub avoids: Vec<Node>,
}

#[derive(Debug, PartialEq)]
pub enum Assignment {
    Cache,
    Wait,
    /// The first is its source. Any other is a spare, in case that does not answer.
    Peers(Vec<Node>),
}

/// The nodes that want one blob, or have just got it.
#[derive(Default)]
pub struct Distribution {
    sent_by_cache: usize,
    holders: HashMap<Node, Uploader>,
    transfers: HashMap<Node, Transfer>,
}

struct Uploader {
    zone: Option<Arc<str>>,
    uploads: usize,
}

struct Transfer {
    /// This is absent if the source is the cache.
    from: Option<Node>,
    makes_a_holder: bool,
    since: Instant,
}

impl Distribution {
    /// A transfer that has taken longer than `transfer_timeout` no longer makes others wait, since
    /// its node may have died.
    pub fn assign(
        &mut self,
        requester: &Requester,
        transfer_timeout: Duration,
        now: Instant,
    ) -> Assignment {
        self.end_transfer(&requester.node);
        self.holders.remove(&requester.node);
        self.end_overdue_transfers(transfer_timeout, now);

        let assignment = self.choose(requester);
        let from = match &assignment {
            Assignment::Wait => return assignment,
            Assignment::Cache => None,
            Assignment::Peers(nodes) => nodes.first().cloned(),
        };
        match from.as_ref().and_then(|node| self.holders.get_mut(node)) {
            Some(uploader) => uploader.uploads += 1,
            None => self.sent_by_cache += 1,
        }
        let transfer = Transfer {
            from,
            makes_a_holder: requester.keeps_layers,
            since: now,
        };
        self.transfers.insert(requester.node.clone(), transfer);
        assignment
    }

    fn choose(&self, requester: &Requester) -> Assignment {
        if self.sent_by_cache < SEEDS {
            return Assignment::Cache;
        }
        let usable = || {
            let holders = self.holders.iter();
            holders.filter(|(node, _)| !requester.avoids.contains(node))
        };
        let rank = |(_, uploader): &(&Node, &Uploader)| {
            (uploader.zone != requester.zone, uploader.uploads)
        };
        let free = usable().filter(|(_, uploader)| uploader.uploads < UPLOADS_AT_ONCE);
        if let Some((source, _)) = free.min_by_key(rank) {
            let others = usable().filter(|(node, _)| *node != source);
            let mut nodes = vec![source.clone()];
            nodes.extend(others.min_by_key(rank).map(|(spare, _)| spare.clone()));
            return Assignment::Peers(nodes);
        }

        // To wait is of use only if a source is about to become free.
        let transfers = self.transfers.values();
        let holders_to_come = transfers.filter(|transfer| transfer.makes_a_holder).count();
        if usable().next().is_some() || holders_to_come >= SEEDS {
            Assignment::Wait
        } else {
            Assignment::Cache
        }
    }

    /// Ends a node's transfer. The nodes that have failed it feed no one from now on.
    pub fn finish(&mut self, requester: &Requester, has_kept_it: bool) {
        self.end_transfer(&requester.node);
        for node in &requester.avoids {
            self.holders.remove(node);
        }
        if has_kept_it && requester.keeps_layers {
            let uploader = Uploader {
                zone: requester.zone.clone(),
                uploads: 0,
            };
            self.holders.insert(requester.node.clone(), uploader);
        }
    }

    /// Gives every transfer its whole time anew. While the blob is still coming from upstream, none
    /// can end.
    pub fn restart_clocks(&mut self, now: Instant) {
        for transfer in self.transfers.values_mut() {
            transfer.since = now;
        }
    }

    /// Forgets a holder that can no longer be reached.
    pub fn forget(&mut self, node: &Node) {
        self.holders.remove(node);
    }

    fn end_overdue_transfers(&mut self, transfer_timeout: Duration, now: Instant) {
        let mut overdue = Vec::new();
        for (node, transfer) in &self.transfers {
            if now.duration_since(transfer.since) >= transfer_timeout {
                overdue.push(node.clone());
            }
        }
        for node in &overdue {
            self.end_transfer(node);
        }
    }

    fn end_transfer(&mut self, node: &Node) {
        if let Some(transfer) = self.transfers.remove(node)
            && let Some(source) = transfer.from
            && let Some(uploader) = self.holders.get_mut(&source)
        {
            uploader.uploads = uploader.uploads.saturating_sub(1);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TIMEOUT: Duration = Duration::from_secs(15);

    fn requester(number: usize) -> Requester {
        Requester {
            node: format!("node-{number}").into(),
            zone: Some(format!("zone-{}", number % 3).into()),
            keeps_layers: true,
            avoids: Vec::new(),
        }
    }

    /// A distribution in which nodes 0 to 2 are being fed by the cache.
    fn seeded(now: Instant) -> Distribution {
        let mut distribution = Distribution::default();
        for number in 0..SEEDS {
            let assignment = distribution.assign(&requester(number), TIMEOUT, now);
            assert_eq!(assignment, Assignment::Cache);
        }
        distribution
    }

    /// docs/performance.md works with these figures.
    #[test]
    fn five_thousand_nodes_take_six_rounds_and_the_cache_feeds_three() {
        let now = Instant::now();
        let mut distribution = Distribution::default();
        let mut waiting: Vec<_> = (0..5000).map(requester).collect();
        let mut rounds = 0;
        while !waiting.is_empty() {
            let mut served = Vec::new();
            while let Some(next) = waiting.last()
                && distribution.assign(next, TIMEOUT, now) != Assignment::Wait
            {
                served.extend(waiting.pop());
            }
            for requester in &served {
                distribution.finish(requester, true);
            }
            rounds += 1;
        }
        assert_eq!(rounds, 6);
        assert_eq!(distribution.sent_by_cache, 3);
    }

    #[test]
    fn a_holder_of_the_same_zone_comes_first_unless_it_has_failed_the_asker() {
        let now = Instant::now();
        let mut distribution = seeded(now);
        for number in 0..SEEDS {
            distribution.finish(&requester(number), true);
        }
        let mut source_of =
            |requester: &Requester| match distribution.assign(requester, TIMEOUT, now) {
                Assignment::Peers(nodes) => nodes[0].clone(),
                other => panic!("{other:?}"),
            };
        assert_eq!(&*source_of(&requester(4)), "node-1");
        assert_eq!(&*source_of(&requester(7)), "node-1");
        let wary = Requester {
            avoids: vec!["node-1".into()],
            ..requester(10)
        };
        assert_ne!(&*source_of(&wary), "node-1");
    }

    #[test]
    fn nodes_that_die_while_they_are_fed_hold_the_rest_up_only_for_a_while() {
        let now = Instant::now();
        let mut distribution = seeded(now);
        assert_eq!(
            distribution.assign(&requester(3), TIMEOUT, now),
            Assignment::Wait
        );
        let later = now + TIMEOUT;
        assert_eq!(
            distribution.assign(&requester(3), TIMEOUT, later),
            Assignment::Cache
        );
    }

    #[test]
    fn nodes_that_discard_layers_never_wait_for_each_other() {
        let now = Instant::now();
        let mut distribution = Distribution::default();
        for number in 0..50 {
            let discarding = Requester {
                keeps_layers: false,
                ..requester(number)
            };
            assert_eq!(
                distribution.assign(&discarding, TIMEOUT, now),
                Assignment::Cache
            );
            if number % 2 == 0 {
                distribution.finish(&discarding, true);
            }
        }
    }
}
