//! The pass over one target: carries out its order, under its own timeout and backoff.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use anyhow::{Error, Result};
use controller_kit::{
    PassLimit, explain,
    queue::{Action, Queue, backoff},
    watch::Key,
};
use jiff::Timestamp;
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
    trial::Look,
    work::{GATHER_DELAY, Work},
};
use crate::{
    cluster::{self, Guard, Known, Pruned, Purpose, Session, Unhealthy},
    package::Phase,
};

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
    pub pass_limit: PassLimit<ClusterRef>,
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
        let start = || self.carry_out(key, target);
        self.pass_limit.run(target.clone(), start).await
    }

    async fn carry_out(&self, key: &Key, target: &ClusterRef) -> Action {
        let Some(mut assignment) = self.assignments.get(key, target) else {
            return Action::await_change();
        };
        let before = assignment.progress.clone();
        let started = Timestamp::now();
        assignment.progress.has_found_fault = false;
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
        let state = judge_trial(&mut assignment, state, started);
        let interval = assignment.timing.interval;
        let mut delay = record_pass(&mut assignment.progress, state, interval, Instant::now());
        if let Some(next_look) = next_look(&assignment) {
            let next_apply = &mut assignment.progress.next_apply;
            *next_apply = (*next_apply).min(Instant::now() + next_look.min(interval));
            delay = delay.min(next_look);
        }
        let progress = &assignment.progress;
        let has_changed = progress.state != before.state
            || progress.trial != before.trial
            || progress.left_alone != before.left_alone;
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
            expressions: &order.expressions,
            occasion: order.occasion,
            known: Known {
                has_been_applied: progress.is_applied || !order.is_new,
                checked: BTreeSet::new(),
                in_step: progress.in_step.clone(),
            },
            requests_at_once: assignment.requests_at_once,
            discovery_deadline: None,
        };
        let mut is_due = Instant::now() >= progress.next_apply;
        if !is_due {
            progress.unhealthy = session.recheck(&progress.unhealthy).await?.into();
            is_due = progress.has_held_hooks && progress.unhealthy.is_empty();
        }
        if is_due {
            if let Some(unfinished) = apply(&mut session, progress).await? {
                return Ok(unfinished);
            }
            progress.next_apply = Instant::now() + assignment.timing.interval;
        }
        progress.has_found_fault = !progress.unhealthy.is_empty();

        let entries = &mut session.inventory.entries;
        let pruned = match order.pruning {
            Pruning::Delete => {
                let guard = self.guard(key, target, Purpose::Prune);
                cluster::prune(&mut session.cluster, &guard, &progress.leftovers, entries).await
            }
            Pruning::Forget => {
                cluster::forget(&mut session.cluster, &progress.leftovers, entries).await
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

/// Checks and applies the release. Gives a state only if that has not come to its end.
async fn apply(session: &mut Session<'_>, progress: &mut Progress) -> Result<Option<TargetState>> {
    let refused = session.check_if_new().await?;
    if !refused.is_empty() {
        let message = format!("the dry run has failed: {}", listed(&refused));
        return Ok(Some(TargetState::Partial(message)));
    }
    if let Some(trial) = &mut progress.trial {
        trial.note_change(Timestamp::now());
    }
    let applied = session.apply().await?;
    progress.in_step = Arc::new(applied.in_step);
    if !applied.failures.is_empty() {
        progress.has_found_fault = applied.is_refused;
        return Ok(Some(TargetState::Partial(listed(&applied.failures))));
    }
    if applied.held_phase.is_some_and(|phase| phase <= Phase::Main) {
        progress.has_found_fault = true;
        let message = format!(
            "it waits for a hook: {}",
            listed(&phrases(&applied.unhealthy))
        );
        if applied.unhealthy.iter().any(Unhealthy::is_failed_job) {
            return Ok(Some(TargetState::Partial(message)));
        }
        return Ok(Some(TargetState::Pending(message)));
    }

    let listed = session.inventory.entries.keys();
    let leftovers = listed.filter(|id| !applied.wanted.contains(id)).cloned();
    progress.leftovers = Arc::new(leftovers.collect());
    progress.unhealthy = applied.unhealthy.into();
    progress.has_held_hooks = applied.held_phase.is_some();
    progress.left_alone = applied.left_alone.into();
    progress.is_applied = true;
    Ok(None)
}

/// How a target stands once its trial, if it has one, has taken this pass into account.
fn judge_trial(assignment: &mut Assignment, state: TargetState, started: Timestamp) -> TargetState {
    let progress = &mut assignment.progress;
    let (Order::Apply(order), Some(trial)) = (&assignment.order, &mut progress.trial) else {
        return state;
    };
    let look = Look {
        state,
        has_found_fault: progress.has_found_fault,
        at: started,
    };
    let state = trial.judge(look, order.terms, Timestamp::now());
    if state.is_ready() {
        progress.trial = None;
    }
    state
}

fn next_look(assignment: &Assignment) -> Option<Duration> {
    let Order::Apply(order) = &assignment.order else {
        return None;
    };
    let trial = assignment.progress.trial.as_ref()?;
    trial.next_look(order.terms, Timestamp::now())
}

fn phrases(unhealthy: &[Unhealthy]) -> Vec<String> {
    let mut phrases: Vec<_> = unhealthy.iter().map(Unhealthy::phrase).collect();
    phrases.sort();
    phrases
}

/// How a target stands that has all of its release.
fn standing_after(progress: &Progress, pruned: Pruned) -> TargetState {
    if !pruned.failures.is_empty() {
        return TargetState::Partial(listed(&pruned.failures));
    }
    let mut reasons = phrases(&progress.unhealthy);
    reasons.extend(pruned.waits);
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
    if state.is_healthy() {
        progress.tries = 0;
    } else {
        progress.tries = progress.tries.saturating_add(1);
    }
    let until_apply = progress.next_apply.saturating_duration_since(now);
    let poll = || backoff(progress.tries, FIRST_POLL, LONGEST_POLL);
    let delay = match state {
        TargetState::Ready | TargetState::Soaking(_) => until_apply,
        TargetState::Waiting(_) => poll().min(until_apply),
        TargetState::Pending(_) | TargetState::Held(_) => poll(),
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
        let mut progress = Progress::new(None, None);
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
