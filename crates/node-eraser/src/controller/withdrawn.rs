//! Starts jobs for as long as a node may hold withdrawn content, and tells each withdrawal what they
//! have found.
//!
//! One job serves all the withdrawals that are due, and one runs at a time.

use std::{collections::HashMap, time::Duration};

use controller_kit::{Process, describe, queue::backoff, watch::Cache};
use jiff::Timestamp;
use kube::ResourceExt;
use kuik_core::{
    api::{
        eraser::{ImageJob, ImageJobStatus, NodeReport},
        withdrawal::{ImageWithdrawalStatus, Listed, REMOVED_FROM_NODES},
    },
    conditions,
    text::some_of,
};
use tokio::{
    sync::watch,
    time::{Instant, sleep},
};
use withdrawals::{Withdrawal, Withdrawals, set_condition, survey};

use super::{
    cause,
    results::{FILTERED, is_finished},
};
use crate::task::SUCCEEDED;

/// How often the statuses in memory are looked at.
const POLL: Duration = Duration::from_secs(1);
/// The first pause outlasts the ten seconds in which a kubelet still lists a removed image.
const FIRST_RETRY: Duration = Duration::from_secs(60);
const LONGEST_RETRY: Duration = Duration::from_secs(3600);
/// So many SHA-512 digests fit in a task.
const MAX_DIGESTS: usize = 800;

pub struct WithdrawalJobs {
    process: Process,
    withdrawals: Withdrawals,
    changes: watch::Receiver<()>,
    jobs: Cache<ImageJob>,
}

/// The jobs that this leader has started for one withdrawal.
struct Attempts {
    count: u32,
    next_at: Instant,
    /// Whether pods have run it since the last job began.
    had_pods: bool,
}

fn count(listed: Option<&Listed>) -> usize {
    listed.map_or(0, |listed| listed.count)
}

fn has_pods(status: &ImageWithdrawalStatus) -> bool {
    count(status.pods.as_ref()) > 0
}

fn may_be_on_nodes(status: &ImageWithdrawalStatus) -> bool {
    !conditions::is_true(&status.conditions, REMOVED_FROM_NODES) || count(status.nodes.as_ref()) > 0
}

/// The end of the last pod brings a job at once.
fn is_due(status: &ImageWithdrawalStatus, attempts: Option<&Attempts>, now: Instant) -> bool {
    let is_time =
        |attempts: &Attempts| now >= attempts.next_at || (attempts.had_pods && !has_pods(status));
    may_be_on_nodes(status) && attempts.is_none_or(is_time)
}

impl WithdrawalJobs {
    pub fn new(process: Process, withdrawals: Withdrawals, jobs: Cache<ImageJob>) -> Self {
        Self {
            process,
            changes: withdrawals.changes(),
            withdrawals,
            jobs,
        }
    }

    /// Never returns.
    pub async fn lead(&self) {
        let starting = async {
            let mut attempts = HashMap::new();
            loop {
                sleep(POLL).await;
                if let Err(error) = self.start_if_due(&mut attempts).await {
                    tracing::warn!("cannot start a job for withdrawals: {}", describe(&error));
                }
            }
        };
        let changes = self.changes.clone();
        let surveying = survey::keep_reporting(&self.process, &self.withdrawals, changes);
        tokio::join!(starting, surveying);
    }

    async fn start_if_due(&self, attempts: &mut HashMap<String, Attempts>) -> kube::Result<()> {
        let now = Instant::now();
        let mut earlier = std::mem::take(attempts);
        let mut due = Vec::new();
        let mut digests = Vec::new();
        for withdrawal in self.withdrawals.declared.values() {
            let key = withdrawal.object.uid().unwrap_or_default();
            let status = withdrawal.object.status.clone().unwrap_or_default();
            if let Some(mut last) = earlier.remove(&key)
                && (may_be_on_nodes(&status) || now < last.next_at)
            {
                last.had_pods |= has_pods(&status);
                attempts.insert(key.clone(), last);
            }
            let own = withdrawal.digests();
            let fits = digests.len() + own.len() <= MAX_DIGESTS;
            if fits && is_due(&status, attempts.get(&key), now) {
                digests.extend(own);
                due.push((key, has_pods(&status)));
            }
        }
        if due.is_empty() || self.has_running_job() {
            return Ok(());
        }

        let job = cause::job_for_withdrawals(&digests, Timestamp::now());
        cause::create(&self.process.client, &job).await?;
        for (key, had_pods) in due {
            let count = attempts.get(&key).map_or(0, |last| last.count) + 1;
            let next_at = now + backoff(count, FIRST_RETRY, LONGEST_RETRY);
            attempts.insert(
                key,
                Attempts {
                    count,
                    next_at,
                    had_pods,
                },
            );
        }
        Ok(())
    }

    fn has_running_job(&self) -> bool {
        let jobs = self.jobs.values();
        jobs.iter()
            .any(|job| !is_finished(job) && cause::withdrawn_digests(job).is_some())
    }
}

/// Tells each of a job's withdrawals how it has ended, if it has, and if it has any.
pub async fn report(
    process: &Process,
    withdrawals: &Withdrawals,
    job: &ImageJob,
    results: &ImageJobStatus,
) -> kube::Result<()> {
    if !results.waiting.is_empty() || !results.running.is_empty() {
        return Ok(());
    }
    for digest in cause::withdrawn_digests(job).unwrap_or_default() {
        let mut naming = withdrawals.declared.find(&digest);
        naming.retain(|withdrawal| withdrawal.digest == digest);
        for withdrawal in naming {
            let describe = |status: &mut _| describe_results(&withdrawal, results, status);
            withdrawals
                .update_status(process, &withdrawal, describe)
                .await?;
        }
    }
    Ok(())
}

fn describe_results(
    withdrawal: &Withdrawal,
    results: &ImageJobStatus,
    status: &mut ImageWithdrawalStatus,
) {
    let holders = status.nodes.clone().unwrap_or_default().names;
    let left: Vec<_> = results
        .report
        .nodes
        .iter()
        .filter_map(|node| {
            let why = why_it_may_hold(node, withdrawal, &holders)?;
            Some(format!("{} ({why})", node.name))
        })
        .collect();
    // A report that was cut to size may have lost a node which has kept it.
    let is_cut = results.report.nodes_omitted > 0 && !results.report.tally.images_kept.is_empty();
    let (is_removed, reason, message) = if !left.is_empty() {
        let message = format!("it may still be on {}", some_of(left, 10));
        (false, "NodesLeft", message)
    } else if is_cut {
        let message = "its job has more nodes than it can list, and some have kept an image";
        (false, "NodesLeft", message.into())
    } else {
        let message = format!(
            "it is on none of {} nodes, and the node filter has left out {}",
            results.succeeded, results.skipped
        );
        (true, "Removed", message)
    };
    set_condition(status, REMOVED_FROM_NODES, is_removed, reason, &message);
}

/// `holders` are the nodes that say themselves that they have it.
fn why_it_may_hold<'a>(
    node: &'a NodeReport,
    withdrawal: &Withdrawal,
    holders: &[String],
) -> Option<&'a str> {
    match node.reason.as_str() {
        SUCCEEDED => {}
        FILTERED => return holders.contains(&node.name).then_some(FILTERED),
        failure => return Some(failure),
    }
    let digests = withdrawal.digests();
    let why = digests
        .iter()
        .find_map(|digest| node.kept.get(digest.as_str()));
    let kept: i64 = node.tally.images_kept.values().sum();
    let has_lost_names = kept > node.kept.len() as i64;
    why.map(String::as_str)
        .or(has_lost_names.then_some("NotListed"))
}

#[cfg(test)]
mod tests {
    use kuik_core::Digest;
    use serde_json::json;

    use super::*;

    #[test]
    fn a_job_comes_at_once_when_the_last_pod_has_gone_and_else_after_a_pause() {
        let now = Instant::now();
        let status =
            |pods: usize| serde_json::from_value(json!({"pods": {"count": pods}})).unwrap();
        let attempts = Attempts {
            count: 1,
            next_at: now + FIRST_RETRY,
            had_pods: true,
        };
        assert!(is_due(&status(2), None, now));
        assert!(!is_due(&status(1), Some(&attempts), now));
        assert!(is_due(&status(0), Some(&attempts), now));
        assert!(is_due(&status(1), Some(&attempts), now + FIRST_RETRY));

        let mut removed = status(0);
        set_condition(&mut removed, REMOVED_FROM_NODES, true, "Removed", "");
        assert!(!is_due(&removed, None, now));
        removed.nodes = Some(Listed {
            count: 1,
            names: vec!["node-a".into()],
        });
        assert!(is_due(&removed, None, now));
    }

    #[test]
    fn it_is_removed_only_if_no_node_has_failed_kept_it_or_lost_count() {
        let digest = Digest::of("bad");
        let withdrawals = Withdrawals::default();
        withdrawals.add(&digest, "it mines");
        let withdrawal = withdrawals.of_digest(&digest).unwrap();
        let why = |node| {
            let node = serde_json::from_value(node).unwrap();
            why_it_may_hold(&node, &withdrawal, &["holder".into()]).map(str::to_owned)
        };
        let keeping = |digest: &Digest, count: i64| {
            let kept = json!({digest.as_str(): "InUse"});
            json!({"reason": SUCCEEDED, "kept": kept, "imagesKept": {"InUse": count}})
        };
        assert_eq!(why(json!({"reason": SUCCEEDED})), None);
        assert_eq!(why(keeping(&Digest::of("other"), 1)), None);
        assert_eq!(why(json!({"reason": FILTERED, "name": "idle"})), None);
        assert_eq!(why(keeping(&digest, 1)).unwrap(), "InUse");
        assert_eq!(why(keeping(&Digest::of("other"), 2)).unwrap(), "NotListed");
        assert_eq!(why(json!({"reason": "NotReady"})).unwrap(), "NotReady");
        assert_eq!(
            why(json!({"reason": FILTERED, "name": "holder"})).unwrap(),
            FILTERED
        );
    }
}
