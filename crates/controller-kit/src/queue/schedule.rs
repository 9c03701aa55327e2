//! Which key is due when. This is the queue without its clock and its tasks.

use std::{
    collections::{BTreeMap, HashMap},
    hash::Hash,
    time::Duration,
};

use tokio::time::Instant;

use super::action::Action;

/// Longer waits are cut to this, which keeps arithmetic on instants from overflowing.
const LONGEST_DELAY: Duration = Duration::from_secs(365 * 24 * 3600);
const FIRST_RETRY: Duration = Duration::from_millis(100);
const LONGEST_RETRY: Duration = Duration::from_secs(60);
const MAX_DOUBLINGS: u32 = 20;

/// The pause after `failures` failures in a row. It starts at `first` and doubles up to `longest`,
/// less up to a fifth as jitter.
pub fn backoff(failures: u32, first: Duration, longest: Duration) -> Duration {
    let doublings = failures.saturating_sub(1).min(MAX_DOUBLINGS);
    let pause = first.saturating_mul(1 << doublings).min(longest);
    pause.mul_f32(1.0 - fastrand::f32() / 5.0)
}

/// How a pass has ended.
pub(super) enum PassOutcome {
    Succeeded(Action),
    Failed,
}

/// When a key is due. Keys that are due together keep their order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct QueuePosition {
    due_at: Instant,
    /// This keeps requests for the same time in order.
    sequence: u64,
}

/// What is known of a key that is running, or is queued.
#[derive(Default)]
struct KeyRecord {
    position: Option<QueuePosition>,
    is_running: bool,
    failures: u32,
}

pub(super) struct Schedule<K> {
    is_open: bool,
    keys: HashMap<K, KeyRecord>,
    /// The keys that are queued and are not running.
    waiting: BTreeMap<QueuePosition, K>,
    last_sequence: u64,
}

impl<K> Default for Schedule<K> {
    fn default() -> Self {
        Self {
            is_open: false,
            keys: HashMap::new(),
            waiting: BTreeMap::new(),
            last_sequence: 0,
        }
    }
}

impl<K> Schedule<K> {
    /// Starts to take requests.
    pub fn open(&mut self) {
        self.is_open = true;
    }

    pub fn next_due(&self) -> Option<Instant> {
        self.waiting
            .first_key_value()
            .map(|(position, _)| position.due_at)
    }
}

impl<K: Clone + Eq + Hash> Schedule<K> {
    /// Queues the key for after `delay`, unless it is due earlier.
    pub fn request(&mut self, key: K, now: Instant, delay: Duration) {
        if !self.is_open {
            return;
        }
        let due_at = now + delay.min(LONGEST_DELAY);
        let record = self.keys.entry(key.clone()).or_default();
        if let Some(position) = record.position {
            if position.due_at <= due_at {
                return;
            }
            self.waiting.remove(&position);
        }
        self.last_sequence += 1;
        let position = QueuePosition {
            due_at,
            sequence: self.last_sequence,
        };
        record.position = Some(position);
        if !record.is_running {
            self.waiting.insert(position, key);
        }
    }

    /// Takes the key that has been due the longest, and marks it as running.
    pub fn start(&mut self, now: Instant) -> Option<K> {
        if self.next_due()? > now {
            return None;
        }
        let (_, key) = self.waiting.pop_first()?;
        let record = self.keys.get_mut(&key)?;
        record.position = None;
        record.is_running = true;
        Some(key)
    }

    pub fn finish(&mut self, key: K, ending: PassOutcome, now: Instant) {
        let Some(record) = self.keys.get_mut(&key) else {
            return;
        };
        record.is_running = false;
        let delay = match ending {
            PassOutcome::Succeeded(action) => {
                record.failures = 0;
                action.delay()
            }
            PassOutcome::Failed => {
                record.failures = record.failures.saturating_add(1);
                Some(backoff(record.failures, FIRST_RETRY, LONGEST_RETRY))
            }
        };
        // A request that came during the pass gets in line now.
        if let Some(position) = record.position {
            self.waiting.insert(position, key.clone());
        } else if delay.is_none() {
            self.keys.remove(&key);
        }
        if let Some(delay) = delay {
            self.request(key, now, delay);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    fn open_schedule() -> Schedule<char> {
        let mut schedule = Schedule::default();
        schedule.open();
        schedule
    }

    #[test]
    fn requests_merge_into_the_earliest_and_a_key_at_rest_is_forgotten() {
        let mut schedule = open_schedule();
        let now = Instant::now();
        for seconds in [5, 1, 9] {
            schedule.request('a', now, SECOND * seconds);
        }
        assert_eq!(schedule.start(now), None);
        assert_eq!(schedule.start(now + SECOND), Some('a'));
        schedule.finish('a', PassOutcome::Succeeded(Action::await_change()), now);
        assert!(schedule.keys.is_empty() && schedule.waiting.is_empty());
    }

    #[test]
    fn a_request_during_a_pass_waits_for_it() {
        let mut schedule = open_schedule();
        let now = Instant::now();
        schedule.request('a', now, Duration::ZERO);
        assert_eq!(schedule.start(now), Some('a'));

        schedule.request('a', now, Duration::ZERO);
        schedule.request('b', now, Duration::ZERO);
        assert_eq!(schedule.start(now), Some('b'));
        assert_eq!(schedule.start(now), None);

        schedule.finish(
            'a',
            PassOutcome::Succeeded(Action::requeue(SECOND * 60)),
            now,
        );
        assert_eq!(schedule.start(now), Some('a'));
    }

    #[test]
    fn no_count_of_failures_passes_the_longest_pause() {
        assert!(backoff(u32::MAX, SECOND, SECOND * 60) <= SECOND * 60);
    }
}
