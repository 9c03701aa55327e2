//! How often, and after what pause, a request is repeated.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};

use crate::Error;

/// How a request is repeated after a passing failure.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Retry {
    /// How many times.
    pub times: usize,
    /// The first pause. Each later one doubles, with jitter.
    pub first_delay: Duration,
    /// The longest `Retry-After` that is waited out. A longer one is the caller's, through
    /// [`Error::retry_after`].
    pub longest_wait: Duration,
}

impl Retry {
    /// One attempt only, for callers with a deadline.
    pub const NEVER: Self = Self {
        times: 0,
        first_delay: Duration::ZERO,
        longest_wait: Duration::ZERO,
    };

    /// One more attempt after a short pause, which is enough for a connection that has gone stale.
    pub const ONCE: Self = Self {
        times: 1,
        first_delay: Duration::from_millis(100),
        longest_wait: Duration::ZERO,
    };

    pub(crate) fn start(self) -> Pauses {
        let delays = ExponentialBuilder::new()
            .with_min_delay(self.first_delay)
            .with_max_times(self.times)
            .with_jitter();
        Pauses {
            delays: delays.build(),
            longest_wait: self.longest_wait,
        }
    }
}

impl Default for Retry {
    fn default() -> Self {
        Self {
            times: 3,
            first_delay: Duration::from_millis(100),
            longest_wait: Duration::from_secs(10),
        }
    }
}

/// The pauses left to one request.
pub(crate) struct Pauses {
    delays: ExponentialBackoff,
    longest_wait: Duration,
}

impl Pauses {
    /// Waits until the next attempt, or gives `error` back if there is to be none.
    pub(crate) async fn after(&mut self, error: Error) -> Result<(), Error> {
        let asked_for = error.retry_after().unwrap_or_default();
        if !error.is_transient() || asked_for > self.longest_wait {
            return Err(error);
        }
        let Some(delay) = self.delays.next() else {
            return Err(error);
        };
        tracing::debug!(%error, "retrying");
        tokio::time::sleep(delay.max(asked_for)).await;
        Ok(())
    }
}
