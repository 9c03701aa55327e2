//! Readiness. Each part that must work has a gate, and the process is ready while all are open.

use std::{collections::BTreeSet, sync::Arc};

use parking_lot::Mutex;

const STARTING: &str = "starting";

/// The gates of one process. Clones share them.
///
/// ```
/// let health = controller_kit::Health::default();
/// let store = health.gate("store");
/// store.close("the disk is full".into());
/// assert_eq!(health.problems(), ["store: the disk is full"]);
/// store.open();
/// assert!(health.problems().is_empty());
/// ```
#[derive(Clone, Default)]
pub struct Health {
    /// For each gate that is closed, the line that `/readyz` shows for it.
    lines: Arc<Mutex<Vec<Option<String>>>>,
}

/// Keeps the process unready while one of its parts does not work.
#[derive(Clone)]
pub struct Gate {
    health: Health,
    index: usize,
    name: String,
}

impl Health {
    /// Adds a gate, which starts out closed. Two gates are independent even if they share a name.
    pub fn gate(&self, name: impl Into<String>) -> Gate {
        let name = name.into();
        let mut lines = self.lines.lock();
        lines.push(Some(format!("{name}: {STARTING}")));
        Gate {
            health: self.clone(),
            index: lines.len() - 1,
            name,
        }
    }

    /// What stands in the way of readiness, a line for each problem.
    pub fn problems(&self) -> Vec<String> {
        let lines = self.lines.lock();
        if lines.is_empty() {
            return vec![STARTING.into()];
        }
        let distinct: BTreeSet<&String> = lines.iter().flatten().collect();
        distinct.into_iter().cloned().collect()
    }
}

impl Gate {
    /// Says that the part works.
    pub fn open(&self) {
        self.health.lines.lock()[self.index] = None;
    }

    /// Says that the part does not work. Each new problem is logged once.
    pub fn close(&self, problem: String) {
        let line = format!("{}: {problem}", self.name);
        let mut lines = self.health.lines.lock();
        if !lines.iter().flatten().any(|known| *known == line) {
            tracing::error!("not ready: {line}");
        }
        lines[self.index] = Some(line);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_watch_of_a_kind_does_not_open_the_gate_of_another() {
        let health = Health::default();
        let all_pods = health.gate("pods");
        let own_pods = health.gate("pods");
        all_pods.close("no permission".into());
        own_pods.open();
        assert_eq!(health.problems(), ["pods: no permission"]);
    }

    #[test]
    fn a_problem_that_two_gates_have_is_shown_once() {
        let health = Health::default();
        for gate in [health.gate("pods"), health.gate("pods")] {
            gate.close("no permission".into());
        }
        assert_eq!(health.problems(), ["pods: no permission"]);
    }
}
