//! Asks several sources in turn, without waiting long for any.

use std::{pin::pin, time::Duration};

use futures::{FutureExt, StreamExt, stream::FuturesUnordered};
use tokio::time::sleep;

/// How long a source has to answer before the next is asked too. It is what a dead node costs.
const HEAD_START: Duration = Duration::from_millis(500);

/// The first attempt that succeeds within `deadline`, with its position.
///
/// An attempt begins once the one before it has failed, or has had its head start. It goes on after
/// that, so a source that is only slow still counts if there is no better one.
pub async fn first_success<T>(
    attempts: Vec<impl Future<Output = Option<T>>>,
    deadline: Duration,
) -> Option<(usize, T)> {
    let mut waiting = attempts.into_iter().enumerate();
    let mut running = FuturesUnordered::new();
    let mut deadline = pin!(sleep(deadline));
    loop {
        if let Some((position, attempt)) = waiting.next() {
            running.push(attempt.map(move |outcome| (position, outcome)));
        }
        tokio::select! {
            biased;
            ended = running.next() => {
                if let (position, Some(value)) = ended? {
                    return Some((position, value));
                }
            }
            () = &mut deadline => return None,
            () = sleep(HEAD_START), if waiting.len() > 0 => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::Instant;

    use super::*;

    const NEVER: u64 = 3_600_000;

    /// Each attempt ends after so many milliseconds, and succeeds or not. Gives the winner, and
    /// when that was known.
    async fn race(attempts: &[(u64, bool)]) -> (Option<usize>, u128) {
        let started = Instant::now();
        let attempt = |&(milliseconds, succeeds): &(u64, bool)| async move {
            sleep(Duration::from_millis(milliseconds)).await;
            succeeds.then_some(())
        };
        let attempts = attempts.iter().map(attempt).collect();
        let winner = first_success(attempts, Duration::from_secs(10)).await;
        let position = winner.map(|(position, ())| position);
        (position, started.elapsed().as_millis())
    }

    #[tokio::test(start_paused = true)]
    async fn a_silent_source_costs_its_head_start_and_a_failing_one_nothing() {
        assert_eq!(race(&[(10, true), (1, true)]).await, (Some(0), 10));
        assert_eq!(race(&[(NEVER, true), (10, true)]).await, (Some(1), 510));
        assert_eq!(race(&[(10, false), (10, true)]).await, (Some(1), 20));
    }

    #[tokio::test(start_paused = true)]
    async fn a_slow_source_counts_until_the_deadline() {
        assert_eq!(race(&[(4000, true), (10, false)]).await, (Some(0), 4000));
        assert_eq!(race(&[(NEVER, true), (10, false)]).await, (None, 10_000));
        assert_eq!(race(&[(10, false), (10, false)]).await, (None, 20));
        assert_eq!(race(&[]).await, (None, 0));
    }
}
