//! Waiting for a condition, with a deadline.

use std::{
    sync::atomic::{AtomicU64, Ordering},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};

/// How often a condition is checked within the usual deadline. Where that is long, the cluster is
/// slow, and needs the processor more than the checks do.
const POLLS_PER_DEADLINE: u32 = 1200;

/// The deadline of [`eventually`].
static DEADLINE_SECONDS: AtomicU64 = AtomicU64::new(60);

tokio::task_local! {
    /// This is set while the check of [`consistently`] runs.
    static INVARIANT: ();
}

/// Changes the usual deadline, in a process that has only one cluster.
pub(crate) fn set_usual_deadline(limit: Duration) {
    DEADLINE_SECONDS.store(limit.as_secs(), Ordering::Relaxed);
}

pub(crate) fn usual_deadline() -> Duration {
    Duration::from_secs(DEADLINE_SECONDS.load(Ordering::Relaxed))
}

fn poll_interval() -> Duration {
    usual_deadline() / POLLS_PER_DEADLINE
}

/// What a check gives: a value or nothing when it holds, or just whether it holds.
pub trait Verdict {
    /// Whether the check holds, given that it ran without an error.
    fn holds(&self) -> bool {
        true
    }
}

impl Verdict for bool {
    fn holds(&self) -> bool {
        *self
    }
}
impl Verdict for () {}
impl Verdict for String {}
impl Verdict for serde_json::Value {}
impl Verdict for std::process::ExitStatus {
    fn holds(&self) -> bool {
        self.success()
    }
}

impl<T> Verdict for Vec<T> {
    fn holds(&self) -> bool {
        !self.is_empty()
    }
}

fn judged<T: Verdict>(outcome: Result<T>) -> Result<T> {
    outcome.and_then(|value| {
        if value.holds() {
            Ok(value)
        } else {
            anyhow::bail!("it does not hold")
        }
    })
}

/// Repeats `check` until it holds. After the usual deadline, its last error is the result.
pub async fn eventually<T: Verdict>(
    what: &str,
    check: impl AsyncFnMut() -> Result<T>,
) -> Result<T> {
    eventually_within(usual_deadline(), what, check).await
}

/// [`eventually`] with another deadline.
pub async fn eventually_within<T: Verdict>(
    limit: Duration,
    what: &str,
    mut check: impl AsyncFnMut() -> Result<T>,
) -> Result<T> {
    ensure!(
        INVARIANT.try_get().is_err(),
        "an invariant must not wait for {what}, or it could break and mend unseen"
    );
    let started = Instant::now();
    loop {
        match judged(check().await) {
            Err(_) if started.elapsed() < limit => {
                tokio::time::sleep(poll_interval().max(started.elapsed() / 50)).await
            }
            outcome => return outcome.with_context(|| format!("waited {limit:?} for {what}")),
        }
    }
}

/// Fails if `check` fails at any time during `seconds`, or if it waits for anything itself.
pub async fn consistently<T: Verdict>(
    seconds: u64,
    what: &str,
    mut check: impl AsyncFnMut() -> Result<T>,
) -> Result<()> {
    let started = Instant::now();
    while started.elapsed() < Duration::from_secs(seconds) {
        let outcome = INVARIANT.scope((), check()).await;
        judged(outcome).with_context(|| format!("expected that {what}"))?;
        tokio::time::sleep(poll_interval() * 4).await;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn an_invariant_that_waits_is_refused() {
        let waits = async || eventually("anything", async || Ok(true)).await;
        let error = consistently(1, "it holds", waits).await.unwrap_err();
        assert!(format!("{error:#}").contains("must not wait"), "{error:#}");
    }
}
