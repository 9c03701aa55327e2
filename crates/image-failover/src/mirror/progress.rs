//! What each source wants, and how each of its copies went.
//!
//! This is kept in memory, for one term of a leader. The next leader goes through every copy once.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::Duration,
};

use controller_kit::{
    metrics::{Gauge, Metrics},
    queue::{Queue, backoff},
    watch::Key,
};
use kuik_core::{ImageRef, Repo, api::failover::Unfilled, text::shorten};
use parking_lot::Mutex;
use tokio::time::Instant;

use super::{
    copy::{Outcome, Seen},
    desired::{DesiredCopies, DesiredCopy},
    error::FillError,
};
use crate::{
    source::{Source, Sources, Version},
    work::{GATHER, Work},
};

const FIRST_RETRY: Duration = Duration::from_secs(2);
const LONGEST_RETRY: Duration = Duration::from_secs(300);

/// The last try at one copy.
#[derive(Clone)]
pub struct Attempt {
    desired: Arc<DesiredCopy>,
    seen: Option<Seen>,
    error: Option<FillError>,
    /// How many tries in a row have not shown the copy to be current.
    setbacks: u32,
    next_due: Instant,
}

impl Attempt {
    pub fn after(
        earlier: Option<Self>,
        desired: Arc<DesiredCopy>,
        outcome: Outcome,
        interval: Duration,
        now: Instant,
    ) -> Self {
        let mut attempt = earlier.unwrap_or(Self {
            desired: desired.clone(),
            seen: None,
            error: None,
            setbacks: 0,
            next_due: now,
        });
        attempt.desired = desired;
        attempt.setbacks += 1;
        let mut pause = backoff(attempt.setbacks, FIRST_RETRY, LONGEST_RETRY).min(interval);
        match outcome {
            Outcome::Current(seen) => {
                attempt.seen = Some(seen);
                attempt.error = None;
                attempt.setbacks = 0;
                pause = interval;
            }
            // The mirror has answered and has the copy, so only a lack of signatures still stands.
            Outcome::Unsettled => {
                attempt
                    .error
                    .take_if(|error| !matches!(error, FillError::Signatures(_)));
            }
            Outcome::Failed(error) => {
                attempt.seen = None;
                attempt.error = Some(error);
            }
        }
        attempt.next_due = now + pause;
        attempt
    }

    pub fn seen(&self) -> Option<&Seen> {
        self.seen.as_ref()
    }

    /// A pod that runs new content is a sign that the tag has moved, and a new pull secret may mend
    /// a failure.
    fn is_due_for(&self, desired: &DesiredCopy, now: Instant) -> bool {
        let has_new_secrets = !desired.identities.is_subset(&self.desired.identities);
        now >= self.next_due
            || desired.origin != self.desired.origin
            || !desired.running.is_subset(&self.desired.running)
            || (has_new_secrets && self.error.is_some())
    }
}

/// How a source's copies stand.
#[derive(Default)]
pub struct Summary {
    pub copies: usize,
    /// How many have not been tried yet.
    pub pending: usize,
    pub failed: Vec<Unfilled>,
    pub clean_up_failures: Vec<String>,
}

struct CleanUpFailure {
    message: String,
    retry_at: Instant,
}

/// What is known of one source, as its spec is now.
#[derive(Default)]
struct OfSource {
    version: Version,
    desired_copies: DesiredCopies,
    attempts: HashMap<ImageRef, Attempt>,
    clean_up_failures: BTreeMap<Repo, CleanUpFailure>,
}

pub struct Progress {
    /// The queue that writes statuses.
    queue: Queue<Work>,
    by_source: Mutex<HashMap<Key, OfSource>>,
}

/// Empties the progress when it is dropped.
pub struct TermGuard<'a> {
    progress: &'a Progress,
}

impl Drop for TermGuard<'_> {
    fn drop(&mut self) {
        self.progress.by_source.lock().clear();
    }
}

impl Progress {
    pub fn new(queue: Queue<Work>) -> Self {
        Self {
            queue,
            by_source: Mutex::default(),
        }
    }

    pub(super) fn for_one_term(&self) -> TermGuard<'_> {
        TermGuard { progress: self }
    }

    /// Gives `None` unless the source has been planned as it is now.
    fn with<T>(&self, source: &Source, visit: impl FnOnce(&mut OfSource) -> T) -> Option<T> {
        let mut by_source = self.by_source.lock();
        let known = by_source.get_mut(&source.key)?;
        (known.version == source.version()).then(|| visit(known))
    }

    fn report_soon(&self, source: &Source) {
        self.queue
            .push_after(Work::Status(source.key.clone()), GATHER);
    }

    pub(super) fn forget(&self, source: &Key) {
        self.by_source.lock().remove(source);
    }

    pub(super) fn set_desired(&self, source: &Source, desired_copies: DesiredCopies) {
        let version = source.version();
        let mut by_source = self.by_source.lock();
        let known = by_source.entry(source.key.clone()).or_default();
        if known.version != version {
            *known = OfSource {
                version,
                ..OfSource::default()
            };
        }
        known.attempts.retain(|target, _| {
            let mut of_repo = desired_copies.get(target.repo()).into_iter().flatten();
            of_repo.any(|desired| desired.target == *target)
        });
        known.desired_copies = desired_copies;
        self.report_soon(source);
    }

    /// The copies in `repo` that are to be tried now.
    pub(super) fn due(&self, source: &Source, repo: &Repo, now: Instant) -> Vec<Arc<DesiredCopy>> {
        let due = self.with(source, |known| {
            let mut desired_copies = known.desired_copies.get(repo).cloned().unwrap_or_default();
            desired_copies.retain(|desired| {
                let attempt = known.attempts.get(&desired.target);
                attempt.is_none_or(|attempt| attempt.is_due_for(desired, now))
            });
            desired_copies
        });
        due.unwrap_or_default()
    }

    pub(super) fn next_due(&self, source: &Source, repo: &Repo, now: Instant) -> Option<Duration> {
        let next = self.with(source, |known| {
            let desired_copies = known.desired_copies.get(repo)?.iter();
            let attempts = desired_copies.filter_map(|desired| known.attempts.get(&desired.target));
            attempts.map(|attempt| attempt.next_due).min()
        });
        Some(next??.saturating_duration_since(now))
    }

    pub(super) fn last_attempt(&self, source: &Source, target: &ImageRef) -> Option<Attempt> {
        self.with(source, |known| known.attempts.get(target).cloned())?
    }

    pub(super) fn set_attempt(&self, source: &Source, attempt: Attempt) {
        let target = attempt.desired.target.clone();
        self.with(source, |known| known.attempts.insert(target, attempt));
        self.report_soon(source);
    }

    /// What is left of the pause after a clean-up that has failed.
    pub(super) fn clean_up_pause(
        &self,
        source: &Source,
        repo: &Repo,
        now: Instant,
    ) -> Option<Duration> {
        let retry_at = self.with(source, |known| {
            Some(known.clean_up_failures.get(repo)?.retry_at)
        })??;
        (now < retry_at).then(|| retry_at - now)
    }

    pub(super) fn set_clean_up(
        &self,
        source: &Source,
        repo: &Repo,
        failure: Option<String>,
        retry_at: Instant,
    ) {
        self.with(source, |known| match failure {
            Some(message) => known
                .clean_up_failures
                .insert(repo.clone(), CleanUpFailure { message, retry_at }),
            None => known.clean_up_failures.remove(repo),
        });
        self.report_soon(source);
    }

    pub fn summary(&self, source: &Source) -> Option<Summary> {
        self.with(source, |known| known.summary(source))
    }

    pub(super) fn count_on_scrape(self: &Arc<Self>, metrics: &Metrics, sources: Sources) {
        let unfilled: Gauge = metrics.add(
            "kuik_image_failover_unfilled_images",
            "Copies to an alternate that have failed, or are incomplete",
        );
        let this = self.clone();
        metrics.before_scrape(move || {
            let sources = sources
                .keys()
                .into_iter()
                .filter_map(|key| sources.get(&key));
            let summaries = sources.filter_map(|source| this.summary(&source));
            unfilled.set(summaries.map(|summary| summary.failed.len() as i64).sum());
        });
    }
}

impl OfSource {
    fn summary(&self, source: &Source) -> Summary {
        let mut summary = Summary::default();
        for desired in self.desired_copies.values().flatten() {
            summary.copies += 1;
            let image = desired.target.to_string();
            let shared = desired.rival.clone().map(|second| FillError::NameShared {
                first: desired.origin.repo().clone(),
                second,
            });
            let Some(attempt) = self.attempts.get(&desired.target) else {
                // What an earlier leader has copied counts until it is looked at again.
                let record = source.status.copies.get(&image);
                let was_copied =
                    record.is_some_and(|record| record.pending.is_none() && !record.partial);
                let had_failed = source
                    .status
                    .unfilled
                    .iter()
                    .find(|last| last.image == image);
                match had_failed {
                    Some(last) => summary.failed.push(last.clone()),
                    None => summary.pending += usize::from(!was_copied),
                }
                continue;
            };
            if let Some(error) = attempt.error.as_ref().or(shared.as_ref()) {
                let message = shorten(&error.to_string(), 1024).into();
                summary.failed.push(Unfilled { image, message });
            }
        }
        let failures = self.clean_up_failures.values();
        summary.clean_up_failures = failures.map(|failure| failure.message.clone()).collect();
        summary
    }
}
