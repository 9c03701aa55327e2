//! The switches of each source: those on its status, and those that are not written there yet.

use std::collections::HashMap;

use controller_kit::{queue::Queue, watch::Key};
use jiff::Timestamp;
use kuik_core::api::failover::{Switch, Target};
use parking_lot::Mutex;

use crate::{
    history::{self, Journal},
    source::{Source, Sources},
    work::{GATHER, Work},
};

/// A longer switch in an annotation is not ours, and could make a status too large to write.
const MAX_SWITCH_BYTES: usize = 2048;

pub struct SwitchLog {
    queue: Queue<Work>,
    /// By source: the switches that its status may not have yet.
    recorded: Mutex<HashMap<Key, Vec<Switch>>>,
}

impl SwitchLog {
    pub fn new(queue: Queue<Work>) -> Self {
        Self {
            queue,
            recorded: Mutex::default(),
        }
    }

    /// The recent switches of a source, the oldest first.
    pub fn switches(&self, source: &Source) -> Vec<Switch> {
        let recorded = self.recorded.lock();
        let unwritten = recorded.get(&source.key).into_iter().flatten();
        history::recent(
            source.status.switches.iter().chain(unwritten),
            Timestamp::now(),
        )
    }

    pub fn switches_of(&self, source: &Source, target: &Target) -> Vec<Switch> {
        let mut switches = self.switches(source);
        switches.retain(|switch| history::is_same_target(&switch.target, target));
        switches
    }

    /// Records a switch that has happened.
    pub fn record(&self, source: &Source, switch: &Switch) {
        let mut recorded = self.recorded.lock();
        self.add(
            recorded.entry(source.key.clone()).or_default(),
            source,
            switch,
        );
    }

    /// Records a switch unless it only follows an earlier one, as each further pod of a workload
    /// does.
    pub fn record_once(&self, source: &Source, switch: &Switch) {
        let mut recorded = self.recorded.lock();
        let unwritten = recorded.entry(source.key.clone()).or_default();
        let known = history::recent(
            source.status.switches.iter().chain(&*unwritten),
            Timestamp::now(),
        );
        if !known
            .iter()
            .any(|other| history::is_same_move(other, switch))
        {
            self.add(unwritten, source, switch);
        }
    }

    fn add(&self, unwritten: &mut Vec<Switch>, source: &Source, switch: &Switch) {
        *unwritten = history::recent(unwritten.iter().chain([switch]), Timestamp::now());
        self.queue
            .push_after(Work::Status(source.key.clone()), GATHER);
    }

    /// Records what an earlier leader switched in an object, and had no time to put on a status.
    ///
    /// Whoever can edit the object can write its journal. So that speaks for the object's own
    /// `namespace` only.
    pub fn recover(&self, sources: &Sources, namespace: &str, journal: &Journal) {
        for history in journal.containers.values() {
            let (scope, name) = history
                .source
                .split_once('/')
                .unwrap_or(("", &history.source));
            if !scope.is_empty() && scope != namespace {
                continue;
            }
            let Some(source) = sources.get(&Key::new(scope, name)) else {
                continue;
            };
            for switch in &history.switches {
                let size = serde_json::json!(switch).to_string().len();
                if switch.target.namespace == namespace && size < MAX_SWITCH_BYTES {
                    self.record_once(&source, switch);
                }
            }
        }
    }

    pub fn forget(&self, source: &Key) {
        self.recorded.lock().remove(source);
    }
}

#[cfg(test)]
mod tests {
    use kuik_core::api::failover::AlternateImageSource;

    use super::*;

    fn source_in(namespace: &str) -> Source {
        let mut object = AlternateImageSource::new("mirrors", Default::default());
        object.metadata.namespace = Some(namespace.into());
        Source::namespaced(object)
    }

    fn switch_in(namespace: &str) -> Switch {
        let target = Target {
            namespace: namespace.into(),
            ..Target::default()
        };
        history::switch(target, "a:1", "b:1", Timestamp::now())
    }

    #[test]
    fn a_journal_is_believed_only_about_its_own_namespace() {
        let sources = Sources::default();
        let shop = source_in("shop");
        sources
            .namespaced
            .preload([(shop.key.clone(), source_in("shop"))]);
        let recovered = |namespace: &str, switch: Switch| {
            let switch_log = SwitchLog::new(Queue::default());
            let journal = Journal::default().with("shop/mirrors".into(), &switch);
            switch_log.recover(&sources, namespace, &journal);
            switch_log.switches(&shop).len()
        };

        assert_eq!(recovered("shop", switch_in("shop")), 1);
        assert_eq!(recovered("blog", switch_in("blog")), 0);
        assert_eq!(recovered("shop", switch_in("blog")), 0);
    }
}
