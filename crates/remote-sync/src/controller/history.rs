//! Records on a target's status which revisions it has had, and which it is trying. Nothing here does
//! I/O.

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kuik_core::api::{
    rollout::Attempt,
    sync::{AppliedRevision, TargetStatus},
};

use super::assignments::Assignment;
use crate::package::NamedRevision;

/// With this many, the status of 500 targets fits in one object.
const REVISIONS_KEPT: usize = 3;

pub fn record(status: &mut TargetStatus, assignment: &Assignment, now: Timestamp) {
    let Some(release) = assignment.release() else {
        return;
    };
    let named = release.named_revision();
    let trial = assignment.progress.trial.as_ref();
    if assignment.progress.is_applied {
        record_revision(status, &named, trial.is_none(), now);
    }
    // An order that goes back leaves the attempt, whose objects are on the target until it is done.
    if trial.is_some() || assignment.progress.is_applied {
        status.attempt = trial.map(|trial| Attempt {
            revision: named.name,
            digest: named.revision.digest.to_string(),
            values: named.revision.values,
            changed_at: trial.changed_at.map(Time),
            healthy_since: trial.healthy_since.map(Time),
        });
    }
}

fn record_revision(
    status: &mut TargetStatus,
    named: &NamedRevision,
    is_good: bool,
    now: Timestamp,
) {
    let digest = named.revision.digest.to_string();
    let values = &named.revision.values;
    let is_same = |entry: &AppliedRevision| entry.digest == digest && entry.values == *values;
    let history = &mut status.history;
    if !history.first().is_some_and(is_same) {
        history.retain(|entry| !is_same(entry));
        let applied = AppliedRevision {
            revision: None,
            good: false,
            digest: digest.clone(),
            values: values.clone(),
            // The API server keeps whole seconds.
            applied_at: Time(kuik_core::duration::whole_second(now)),
        };
        history.insert(0, applied);
    }
    history[0]
        .revision
        .get_or_insert_with(|| named.name.clone());
    history[0].good |= is_good;

    // The last good revision before this one stays, however many have failed since.
    let last_good = history.iter().skip(1).position(|entry| entry.good);
    if let Some(position) = last_good.map(|position| position + 1)
        && position >= REVISIONS_KEPT
    {
        history.swap(REVISIONS_KEPT - 1, position);
    }
    history.truncate(REVISIONS_KEPT);
    status.digest = Some(digest);
}

#[cfg(test)]
mod tests {
    use kuik_core::Digest;

    use super::*;
    use crate::package::Revision;

    #[test]
    fn the_history_has_the_last_changes_and_always_the_last_good_one() {
        let mut status = TargetStatus::default();
        let mut record = |package: &str, values: &str, is_good| {
            let named = NamedRevision {
                name: format!("{package}{values}"),
                revision: Revision {
                    digest: Digest::of(package),
                    values: Some(values.into()),
                },
            };
            record_revision(&mut status, &named, is_good, Timestamp::UNIX_EPOCH);
            assert_eq!(status.digest, Some(Digest::of(package).to_string()));
            let names = status.history.iter().flat_map(|past| past.revision.clone());
            names.collect::<Vec<_>>()
        };
        record("a", "", true);
        record("b", "", false);
        record("b", "1", false);
        assert_eq!(record("b", "1", false), ["b1", "b", "a"]);
        assert_eq!(record("c", "1", false), ["c1", "b1", "a"]);
        assert_eq!(record("a", "", true), ["a", "c1", "b1"]);
    }
}
