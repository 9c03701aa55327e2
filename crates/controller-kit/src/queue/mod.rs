//! A work queue. A key has one pass at a time, and a key whose pass fails backs off alone.
//!
//! Keys need not be objects, as they are for kube's `Controller`. So a controller can reconcile an
//! image or a node, from caches that keep only a few fields.
//!
//! ```
//! use std::time::Duration;
//!
//! use controller_kit::queue::{Action, Passes, Queue};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() {
//! # let process = controller_kit::testing::offline_process();
//! let queue = Queue::default();
//! let passes = Passes { queue: "images", at_once: 8 };
//! let refresh = |image: &'static str| {
//!     let shutdown = process.shutdown.clone();
//!     async move {
//!         println!("refreshing {image}");
//!         shutdown.cancel();
//!         Ok(Action::requeue(Duration::from_secs(3600)))
//!     }
//! };
//! queue.work(&process, passes, || ["nginx:1.27"], refresh).await;
//! # }
//! ```

mod action;
mod schedule;
#[cfg(test)]
mod tests;

use std::{fmt::Display, hash::Hash, panic::AssertUnwindSafe, sync::Arc, time::Duration};

use futures::FutureExt;
use parking_lot::Mutex;
use tokio::{
    sync::Notify,
    task::JoinSet,
    time::{Instant, sleep_until, timeout},
};
use tracing::Instrument;

use self::schedule::{PassOutcome, Schedule};
pub use self::{action::Action, schedule::backoff};
use crate::{Process, explain, has_code, metrics::Metrics};

/// How long passes may go on after shutdown. Whatever is cut off, the next leader does again.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(5);

/// How the passes of one queue are run.
#[derive(Clone, Copy, Debug)]
pub struct Passes {
    /// The queue's name in logs and metrics.
    pub queue: &'static str,
    /// How many passes may run at the same time.
    pub at_once: usize,
}

/// The keys that are due for a pass. Clones share them.
pub struct Queue<K> {
    schedule: Arc<Mutex<Schedule<K>>>,
    pushed: Arc<Notify>,
}

impl<K> Clone for Queue<K> {
    fn clone(&self) -> Self {
        Self {
            schedule: self.schedule.clone(),
            pushed: self.pushed.clone(),
        }
    }
}

impl<K> Default for Queue<K> {
    fn default() -> Self {
        Self {
            schedule: Arc::default(),
            pushed: Arc::default(),
        }
    }
}

impl<K: Clone + Eq + Hash + Display + Send + 'static> Queue<K> {
    /// Asks for a pass as soon as possible.
    pub fn push(&self, key: K) {
        self.push_after(key, Duration::ZERO);
    }

    /// Asks for a pass of each key as soon as possible.
    pub fn push_all(&self, keys: impl IntoIterator<Item = K>) {
        for key in keys {
            self.push(key);
        }
    }

    /// Asks for a pass within `delay`. Requests for one key merge into the earliest.
    pub fn push_after(&self, key: K, delay: Duration) {
        self.schedule.lock().request(key, Instant::now(), delay);
        self.pushed.notify_one();
    }

    /// Runs `pass` for the keys that `initial` gives and for those pushed later, until shutdown.
    ///
    /// Outside of this call pushes are dropped, so a replica that does not lead collects nothing.
    /// `initial` is called once pushes are taken, so that no change can fall between the two.
    pub async fn work<F, I>(
        &self,
        process: &Process,
        passes: Passes,
        initial: impl FnOnce() -> I,
        pass: impl Fn(K) -> F,
    ) where
        F: Future<Output = anyhow::Result<Action>> + Send + 'static,
        I: IntoIterator<Item = K>,
    {
        let _open = OpenGuard::new(&self.schedule);
        self.push_all(initial());

        let mut running = JoinSet::new();
        loop {
            while running.len() < passes.at_once
                && let Some(key) = self.start_next()
            {
                let span = tracing::info_span!(
                    parent: None,
                    "reconcile",
                    queue = passes.queue,
                    object = %key,
                );
                let measured = measure(process.metrics.clone(), passes.queue, pass(key.clone()));
                running.spawn(measured.instrument(span).map(|ending| (key, ending)));
            }
            let has_room = running.len() < passes.at_once;
            tokio::select! {
                () = process.shutdown.cancelled() => break,
                Some(Ok((key, ending))) = running.join_next() => {
                    self.schedule.lock().finish(key, ending, Instant::now());
                }
                () = self.pushed.notified() => {}
                () = self.next_is_due(), if has_room => {}
            }
        }
        if timeout(DRAIN_TIMEOUT, running.join_all()).await.is_err() {
            tracing::debug!(queue = passes.queue, "passes were cut off by the shutdown");
        }
    }

    fn start_next(&self) -> Option<K> {
        self.schedule.lock().start(Instant::now())
    }

    async fn next_is_due(&self) {
        let next_due = self.schedule.lock().next_due();
        match next_due {
            Some(time) => sleep_until(time).await,
            None => std::future::pending().await,
        }
    }
}

/// Runs one pass, and then logs and counts how it ended. A panic counts as a failure of that pass.
async fn measure(
    metrics: Metrics,
    queue: &'static str,
    pass: impl Future<Output = anyhow::Result<Action>>,
) -> PassOutcome {
    let started = Instant::now();
    let outcome = match AssertUnwindSafe(pass).catch_unwind().await {
        Ok(outcome) => outcome,
        Err(_) => Err(anyhow::anyhow!("it panicked")),
    };
    let (ending, result) = match outcome {
        Ok(action) if action.has_failed() => (PassOutcome::Succeeded(action), "error"),
        Ok(action) => (PassOutcome::Succeeded(action), "ok"),
        Err(error) if is_conflict(&error) => (PassOutcome::Failed, "conflict"),
        Err(error) => {
            tracing::warn!("the pass failed: {}", explain(&error));
            (PassOutcome::Failed, "error")
        }
    };
    metrics.reconciled(queue, result, started.elapsed());
    ending
}

/// Whether the object changed or went away during the pass. That is routine: the next pass sees it.
fn is_conflict(error: &anyhow::Error) -> bool {
    error
        .downcast_ref()
        .is_some_and(|error| has_code(error, 409) || has_code(error, 404))
}

/// Keeps a schedule open to requests, and empties it when dropped.
struct OpenGuard<'a, K> {
    schedule: &'a Mutex<Schedule<K>>,
}

impl<'a, K> OpenGuard<'a, K> {
    fn new(schedule: &'a Mutex<Schedule<K>>) -> Self {
        schedule.lock().open();
        Self { schedule }
    }
}

impl<K> Drop for OpenGuard<'_, K> {
    fn drop(&mut self) {
        *self.schedule.lock() = Schedule::default();
    }
}
