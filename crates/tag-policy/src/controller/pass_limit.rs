//! Bounds how many passes are at work, without letting slow ones keep the others out.
//!
//! Each pass takes memory, so a burst of them must wait. But a pass can wait for minutes on a
//! registry that hangs. So it gives up its permit after a few seconds, and goes on without one.

use std::time::Duration;

use tokio::{sync::Semaphore, time::timeout};

const PASSES_AT_WORK: usize = 256;
const LONGEST_HOLD: Duration = Duration::from_secs(3);

pub struct PassLimit {
    free: Semaphore,
}

impl Default for PassLimit {
    fn default() -> Self {
        Self {
            free: Semaphore::new(PASSES_AT_WORK),
        }
    }
}

impl PassLimit {
    /// Calls `start` once a permit is free, and runs that pass to its end.
    pub async fn run<F: Future>(&self, start: impl FnOnce() -> F) -> F::Output {
        let permit = self.free.acquire().await;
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
        let permits = PassLimit::default();
        let hanging =
            (0..PASSES_AT_WORK).map(|_| Box::pin(permits.run(std::future::pending::<()>)));
        let started = Instant::now();
        let late = async {
            // The others take their permits first.
            tokio::time::sleep(LONGEST_HOLD / 2).await;
            permits.run(async || started.elapsed()).await
        };
        tokio::select! {
            _ = futures::future::join_all(hanging) => panic!("they never end"),
            waited = late => assert_eq!(waited, LONGEST_HOLD),
        }
    }
}
