//! Bounds how many passes are at work, without letting slow ones keep the others out.
//!
//! Each pass takes memory, so a burst of them must wait. But a pass can wait for minutes on a
//! server that hangs. So it gives up its permit after a few seconds, and goes on without one.

use std::{hash::Hash, time::Duration};

use tokio::time::timeout;

use crate::KeyedSemaphore;

const LONGEST_HOLD: Duration = Duration::from_secs(3);

/// A limit for each key, such as the server that a pass talks to.
pub struct PassLimit<K> {
    free: KeyedSemaphore<K>,
}

impl<K: Eq + Hash> PassLimit<K> {
    /// This many passes are at work under each key.
    pub fn new(at_work: usize) -> Self {
        Self {
            free: KeyedSemaphore::new(at_work),
        }
    }

    /// Calls `start` once a permit is free, and runs that pass to its end.
    pub async fn run<F: Future>(&self, key: K, start: impl FnOnce() -> F) -> F::Output {
        let permit = self.free.acquire(key).await;
        // This is boxed, so that it takes no memory while it waits.
        let mut pass = Box::pin(start());
        if let Ok(outcome) = timeout(LONGEST_HOLD, &mut pass).await {
            return outcome;
        }
        drop(permit);
        pass.await
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::Instant;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_pass_waits_for_a_permit_but_not_for_the_end_of_those_that_hang() {
        let permits = PassLimit::new(4);
        let hanging = (0..4).map(|_| Box::pin(permits.run((), std::future::pending::<()>)));
        let started = Instant::now();
        let late = async {
            // The others take their permits first.
            tokio::time::sleep(LONGEST_HOLD / 2).await;
            permits.run((), async || started.elapsed()).await
        };
        tokio::select! {
            _ = futures::future::join_all(hanging) => panic!("they never end"),
            waited = late => assert_eq!(waited, LONGEST_HOLD),
        }
    }
}
