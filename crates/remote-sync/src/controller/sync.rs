//! The pass over one target: carries out its order, under its own timeout and backoff.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use anyhow::{Error, Result};
use controller_kit::{
    explain,
    queue::{Action, Queue, backoff},
    watch::Key,
};
use kuik_core::{
    api::sync::{ClusterRef, DeletionPolicy},
    text::some_of,
};
use tokio::time::Instant;

use super::{
    assignments::{ApplyOrder, Assignment, Assignments, Order, Progress, Pruning},
    desired_state::DesiredState,
    metrics::TargetPasses,
    preflight::Preflight,
    status::MAX_TARGET_MESSAGE_LEN,
    target_state::TargetState,
    work::{GATHER_DELAY, Work},
};
use crate::cluster::{self, Guard, Pruned, Purpose, Session};

const FIRST_RETRY: Duration = Duration::from_secs(1);
const FIRST_POLL: Duration = Duration::from_millis(500);
const LONGEST_POLL: Duration = Duration::from_secs(10);
const HOW_TO_GIVE_UP: &str = "to give up on it, set spec.deletionPolicy to Orphan";

pub struct Syncer {
    pub desired: DesiredState,
    pub preflight: Arc<Preflight>,
    pub assignments: Assignments,
    pub queue: Queue<Work>,
    pub passes: TargetPasses,
}

/// How a pass has ended.
enum Outcome {
    /// The order still holds, and the target stands like this.
    Stands(TargetState),
    /// The target has been left, and its inventory is gone.
    Left,
}

impl Syncer {
    pub async fn reconcile(&self, key: &Key, target: &ClusterRef) -> Action {
        let Some(mut assignment) = self.assignments.get(key, target) else {
            return Action::await_change();
        };
        let cancel = assignment.cancel.clone();
        let pass = self.execute_in_time(key, target, &mut assignment);
        let Some(outcome) = cancel.run_until_cancelled(pass).await else {
            return Action::await_change();
        };

        // A single target has no other results to wait for.
        let plan_delay = match self.assignments.count(key) {
            1 => Duration::ZERO,
            _ => GATHER_DELAY,
        };
        let Outcome::Stands(state) = outcome else {
            self.passes.count_success();
            self.assignments.finish(key, target, &assignment);
            self.queue.push_after(Work::Plan(key.clone()), plan_delay);
            return Action::await_change();
        };

        if state.has_failed() {
            self.passes.count_failure();
        } else {
            self.passes.count_success();
        }
        let has_changed = assignment.progress.state.as_ref() != Some(&state);
        let interval = assignment.timing.interval;
        let delay = record_pass(&mut assignment.progress, state, interval, Instant::now());
        self.assignments.update(key, target, assignment);
        if has_changed {
            self.queue.push_after(Work::Plan(key.clone()), plan_delay);
        }
        Action::requeue(delay)
    }

    async fn execute_in_time(
        &self,
        key: &Key,
        target: &ClusterRef,
        assignment: &mut Assignment,
    ) -> Outcome {
        let timeout = assignment.timing.timeout;
        // The future is large, and is boxed so that a pass which finds no order allocates little.
        let pass = Box::pin(self.execute(key, target, assignment));
        let mut cause = match tokio::time::timeout(timeout, pass).await {
            Ok(Ok(outcome)) => return outcome,
            Ok(Err(error)) => explain(&error),
            Err(_) => format!("it took longer than the timeout of {timeout:?}"),
        };
        if let Order::Leave(_) = assignment.order {
            cause = format!("{cause}; {HOW_TO_GIVE_UP}");
        }
        Outcome::Stands(TargetState::Error(cause))
    }

    async fn execute(
        &self,
        key: &Key,
        target: &ClusterRef,
        assignment: &mut Assignment,
    ) -> Result<Outcome> {
        match assignment.order.clone() {
            Order::Leave(policy) => self.leave(key, target, policy).await,
            Order::Apply(order) => {
                let state = self.keep_in_step(key, target, &order, assignment).await?;
                Ok(Outcome::Stands(state))
            }
        }
    }

    async fn keep_in_step(
        &self,
        key: &Key,
        target: &ClusterRef,
        order: &ApplyOrder,
        assignment: &mut Assignment,
    ) -> Result<TargetState> {
        let cluster = self
            .desired
            .connect(key, target)
            .await
            .map_err(Error::msg)?;
        let progress = &mut assignment.progress;
        if let Some(checks) = &progress.preflight {
            let rules = self.preflight.rules().await.map_err(Error::msg)?;
            let images = order.release.images(&rules).map_err(Error::msg)?;
            let held_back = self
                .preflight
                .hold_back(key, checks, target, &cluster, images);
            if let Some(state) = held_back.await? {
                return Ok(state);
            }
            progress.preflight = None;
        }

        let mut session = Session {
            cluster,
            inventory: self.desired.inventory(key, target).await?,
            owner: key,
            other_owners: &self.desired,
            release: &order.release,
            options: &order.options,
            requests_at_once: assignment.requests_at_once,
            discovery_deadline: None,
        };
        if Instant::now() < progress.next_apply {
            progress.unhealthy = session.recheck(&progress.unhealthy).await?.into();
        } else if let Some(failed) = apply(&mut session, progress).await? {
            return Ok(failed);
        } else {
            progress.next_apply = Instant::now() + assignment.timing.interval;
        }

        let entries = &mut session.inventory.entries;
        let pruned = match order.pruning {
            Pruning::Delete => {
                let guard = self.guard(key, target, Purpose::Prune);
                cluster::prune(&mut session.cluster, &guard, &progress.leftovers, entries).await
            }
            Pruning::Forget => {
                entries.retain(|id, _| !progress.leftovers.contains(id));
                Pruned::default()
            }
        };
        session.inventory.save().await?;
        Ok(standing_after(progress, pruned))
    }

    async fn leave(
        &self,
        key: &Key,
        target: &ClusterRef,
        policy: DeletionPolicy,
    ) -> Result<Outcome> {
        let mut inventory = self.desired.inventory(key, target).await?;
        if policy == DeletionPolicy::Delete && !inventory.entries.is_empty() {
            let mut cluster = self
                .desired
                .connect(key, target)
                .await
                .map_err(Error::msg)?;
            let guard = self.guard(key, target, Purpose::Leave);
            let everything = inventory.entries.keys().cloned().collect();
            let pruned =
                cluster::prune(&mut cluster, &guard, &everything, &mut inventory.entries).await;
            if !pruned.is_done() {
                inventory.save().await?;
                let state = if pruned.failures.is_empty() {
                    TargetState::Pending(format!("{}; {HOW_TO_GIVE_UP}", listed(&pruned.waits)))
                } else {
                    TargetState::Partial(format!("{}; {HOW_TO_GIVE_UP}", listed(&pruned.failures)))
                };
                return Ok(Outcome::Stands(state));
            }
        }
        inventory.delete().await?;
        Ok(Outcome::Left)
    }

    fn guard<'a>(&'a self, owner: &'a Key, target: &'a ClusterRef, purpose: Purpose) -> Guard<'a> {
        Guard {
            owner,
            target,
            purpose,
            claimants: &self.desired,
        }
    }
}

/// Checks and applies the release. Gives a state only if that has failed.
async fn apply(session: &mut Session<'_>, progress: &mut Progress) -> Result<Option<TargetState>> {
    let refused = session.check_if_new().await?;
    if !refused.is_empty() {
        let message = format!("the dry run has failed: {}", listed(&refused));
        return Ok(Some(TargetState::Partial(message)));
    }
    let applied = session.apply().await?;
    if !applied.failures.is_empty() {
        return Ok(Some(TargetState::Partial(listed(&applied.failures))));
    }
    let listed = session.inventory.entries.keys();
    let leftovers = listed.filter(|id| !applied.wanted.contains(id)).cloned();
    progress.leftovers = Arc::new(leftovers.collect());
    progress.unhealthy = applied.unhealthy.into();
    progress.applied = Some(session.release.revision.clone());
    Ok(None)
}

/// How a target stands that has all of its release.
fn standing_after(progress: &Progress, pruned: Pruned) -> TargetState {
    if !pruned.failures.is_empty() {
        return TargetState::Partial(listed(&pruned.failures));
    }
    let unhealthy: BTreeSet<_> = progress
        .unhealthy
        .iter()
        .map(|object| format!("{}: {}", object.place.id, object.why))
        .collect();
    let reasons: Vec<_> = unhealthy.into_iter().chain(pruned.waits).collect();
    if reasons.is_empty() {
        TargetState::Ready
    } else {
        TargetState::Waiting(listed(&reasons))
    }
}

/// As many phrases as fit whole in a target's message, beside a few words of the caller's.
fn listed(phrases: &[String]) -> String {
    let first = |count| some_of(phrases.iter().map(|phrase| format!("({phrase})")), count);
    let fits = |text: &String| text.len() + HOW_TO_GIVE_UP.len() + 2 <= MAX_TARGET_MESSAGE_LEN;
    [3, 2]
        .into_iter()
        .map(first)
        .find(fits)
        .unwrap_or_else(|| first(1))
}

/// Notes how a pass has ended, and gives the delay until the next one.
fn record_pass(
    progress: &mut Progress,
    state: TargetState,
    interval: Duration,
    now: Instant,
) -> Duration {
    if state.is_ready() {
        progress.tries = 0;
    } else {
        progress.tries = progress.tries.saturating_add(1);
    }
    let until_apply = progress.next_apply.saturating_duration_since(now);
    let poll = || backoff(progress.tries, FIRST_POLL, LONGEST_POLL);
    let delay = match state {
        TargetState::Ready => until_apply,
        TargetState::Waiting(_) => poll().min(until_apply),
        TargetState::Pending(_) => poll(),
        TargetState::Error(_) | TargetState::Partial(_) => {
            // After a failure, the next pass applies everything again.
            progress.next_apply = now;
            backoff(progress.tries, FIRST_RETRY, interval)
        }
    };
    progress.state = Some(state);
    delay
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_ready_target_rests_until_its_interval_and_one_that_fails_is_applied_again_soon() {
        let interval = Duration::from_secs(60);
        let now = Instant::now();
        let mut progress = Progress::new(None);
        progress.next_apply = now + interval;
        assert_eq!(
            record_pass(&mut progress, TargetState::Ready, interval, now),
            interval
        );

        let unreachable = TargetState::Error("cannot reach it".into());
        assert!(record_pass(&mut progress, unreachable, interval, now) < FIRST_RETRY * 2);
        assert_eq!(progress.next_apply, now);
    }
}
