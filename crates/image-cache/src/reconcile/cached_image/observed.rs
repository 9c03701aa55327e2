//! The input of a pass over a CachedImage, from which its plan and its status both follow.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use controller_kit::watch::Key;
use jiff::Timestamp;
use kuik_core::{
    Digest, ImageRef, Platform,
    api::{
        cache::{Access, CachedImage, Repository, Request},
        pull_ahead::PullAheadStatus,
    },
    record::Record,
};
use withdrawals::Withdrawal;

use super::tag_hold::ObservedHold;
use crate::{
    fill::{Outcome, Stage},
    reconcile::{Timing, upstream_check::Observation},
};

/// All that a pass knows of one CachedImage.
pub struct Observed<'a> {
    pub object: &'a CachedImage,
    pub image: &'a ImageRef,
    pub pods: Vec<Key>,
    /// The workloads whose templates name it.
    pub workloads: Vec<String>,
    /// The digests that those pods run.
    pub running_digests: BTreeSet<Digest>,
    /// Whether the webhook has let in a pod for it, which the watch may not show yet.
    pub just_admitted: bool,
    /// Its Repository, unless that is being deleted.
    pub owner: Option<&'a Repository>,
    pub update_interval: Option<Duration>,
    /// The stored copy, unless it is withdrawn or some of its content is lost.
    pub stored: Option<&'a Record>,
    /// Which pods a private image is served to, once this process has worked that out.
    pub access: Option<Access>,
    /// The withdrawal of what its name was last known to stand for.
    pub withdrawal: Option<Arc<Withdrawal>>,
    /// This is present for a tag that is held when it moves.
    pub tag_hold: Option<ObservedHold>,
    /// Why the store can serve nothing.
    pub backend_error: Option<String>,
    /// Why this pass could not record the object in the store.
    pub hold_error: Option<&'a str>,
    pub platforms: Vec<Platform>,
    /// What the running fill is doing.
    pub stage: Option<Stage>,
    /// How the last fill has ended.
    pub outcome: Option<Outcome>,
    /// Whether the credentials, platforms or nodes differ from those that the last fill failed with.
    pub inputs_changed: bool,
    /// When `forceUpdate` was first seen.
    pub forced_since: Option<Timestamp>,
    /// When this process first saw that `expiresAt` has passed.
    pub overdue_since: Option<Timestamp>,
    /// The last check of upstream by HEAD that this process has made.
    pub check: Option<Observation>,
    /// How far each request to pull ahead has come.
    pub pull_ahead: BTreeMap<String, PullAheadStatus>,
    pub timing: Timing,
}

impl Observed<'_> {
    /// What the last fill and the last check have seen of upstream, the later one last.
    pub fn observations(&self) -> Vec<Observation> {
        let mut observations: Vec<_> = self.check.iter().cloned().collect();
        if let Some(last) = &self.outcome
            && last.finding.is_some()
        {
            observations.push(Observation {
                at: last.finished,
                finding: last.finding.clone(),
            });
        }
        observations.sort_by_key(|observation| observation.at);
        observations
    }

    /// Whether the image is kept whatever its date.
    pub fn is_wanted(&self, now: Timestamp) -> bool {
        self.object.spec.is_retained() || self.has_users(now)
    }

    /// Whether a pod, a workload or another controller's request needs the image.
    pub fn has_users(&self, now: Timestamp) -> bool {
        let mut requests = self.object.spec.requests.values();
        !self.pods.is_empty()
            || !self.workloads.is_empty()
            || requests.any(|request| !has_lapsed(request, now))
    }
}

pub fn has_lapsed(request: &Request, now: Timestamp) -> bool {
    request.until.as_ref().is_some_and(|until| until.0 <= now)
}
