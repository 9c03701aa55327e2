//! Logins that callers share. A good one is reused for a while. A failure is too, for a pause that
//! grows, since a cloud's library can take long to find that the process has no identity.

use std::{hash::Hash, sync::Arc, time::Duration};

use anyhow::Context;
use kuik_core::{
    expiring::ExpiringMap,
    text::{root_cause, shorten},
};
use parking_lot::Mutex;
use tokio::time::{Instant, timeout};
use tracing::{instrument::WithSubscriber, subscriber::NoSubscriber};

/// This is shorter than what is left of any token that the clouds' libraries hand out.
const REUSE: Duration = Duration::from_secs(180);
const DEADLINE: Duration = Duration::from_secs(30);
/// How long a first failure stands. Each further one doubles that, up to [`REUSE`].
const FIRST_PAUSE: Duration = Duration::from_secs(1);
/// A login that nobody has asked for in this long is forgotten, with its failures.
const MEMORY: Duration = Duration::from_secs(600);

/// This is locked during a login, so that callers who come meanwhile wait for that one.
type Slot<V> = Arc<tokio::sync::Mutex<Option<Outcome<V>>>>;

struct Outcome<V> {
    login: Result<V, String>,
    at: Instant,
    lifetime: Duration,
}

pub struct RecentLogins<K, V> {
    slots: Mutex<ExpiringMap<K, Slot<V>>>,
}

impl<K, V> Default for RecentLogins<K, V> {
    fn default() -> Self {
        Self {
            slots: Mutex::default(),
        }
    }
}

impl<K: Eq + Hash, V: Clone> RecentLogins<K, V> {
    /// The recent outcome for `key`, or else that of `login`. An error is fit for a status.
    pub async fn reuse_or(
        &self,
        key: K,
        login: impl Future<Output = anyhow::Result<V>>,
    ) -> Result<V, String> {
        let slot = self.slot(key);
        let mut last = slot.lock().await;
        let mut pause = FIRST_PAUSE;
        match &*last {
            Some(last) if last.at.elapsed() < last.lifetime => return last.login.clone(),
            Some(last) if last.login.is_err() => pause = REUSE.min(last.lifetime * 2),
            _ => {}
        }
        // A caller may give up before the deadline. The login then counts as failed all the same, or
        // each caller in turn would wait for it.
        *last = Some(Outcome {
            login: Err("it did not answer in time".into()),
            at: Instant::now(),
            lifetime: pause,
        });
        let login = quietly_and_in_time(login)
            .await
            .map_err(|error| describe(&error));
        *last = Some(Outcome {
            login: login.clone(),
            at: Instant::now(),
            lifetime: if login.is_ok() { REUSE } else { pause },
        });
        login
    }

    fn slot(&self, key: K) -> Slot<V> {
        let now = Instant::now().into_std();
        let mut slots = self.slots.lock();
        let slot = slots.get(&key, now).cloned().unwrap_or_default();
        slots.insert(key, slot.clone(), now, MEMORY);
        slot
    }
}

/// At debug level, the clouds' libraries log requests with their keys.
pub async fn quietly_and_in_time<T>(
    work: impl Future<Output = anyhow::Result<T>>,
) -> anyhow::Result<T> {
    let unlogged = Box::pin(work).with_subscriber(NoSubscriber::new());
    timeout(DEADLINE, unlogged).await.context("it timed out")?
}

/// What has failed, and its innermost cause. The causes in between say little.
pub fn describe(error: &anyhow::Error) -> String {
    let what = error.to_string();
    let cause = root_cause(error.as_ref());
    if what == cause {
        return what;
    }
    format!("{what}: {}", shorten(&cause, 300))
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use futures::future::join_all;
    use tokio::time::sleep;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_failure_is_shared_for_a_pause_that_grows() {
        let logins = RecentLogins::<(), ()>::default();
        let tries = Cell::new(0);
        let fail = || {
            logins.reuse_or((), async {
                tries.set(tries.get() + 1);
                sleep(Duration::from_secs(20)).await;
                anyhow::bail!("no identity")
            })
        };
        let outcomes = join_all((0..50).map(|_| fail())).await;
        assert!(
            outcomes
                .iter()
                .all(|outcome| *outcome == Err("no identity".into()))
        );
        assert_eq!(tries.get(), 1);

        for (wait, tries_by_then) in [(1, 2), (1, 2), (1, 3), (3, 3), (1, 4)] {
            sleep(Duration::from_secs(wait)).await;
            fail().await.unwrap_err();
            assert_eq!(tries.get(), tries_by_then);
        }
        sleep(REUSE).await;
        assert_eq!(logins.reuse_or((), async { Ok(()) }).await, Ok(()));
        assert_eq!(fail().await, Ok(()));
    }
}
