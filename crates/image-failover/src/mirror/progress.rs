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
    fetched::Fetched,
};
use crate::{
    copies::{Copies, CopyRecords},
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
    is_private: bool,
    /// What the tries have read, for as long as they fail.
    pub fetched: Fetched,
    /// How many tries in a row have not shown the copy to be current.
    setbacks: u32,
    next_due: Instant,
}

impl Attempt {
    /// What stands in for the last try before there is one.
    pub fn none_yet(desired: Arc<DesiredCopy>, now: Instant) -> Self {
        Self {
            desired,
            seen: None,
            error: None,
            is_private: false,
            fetched: Fetched::default(),
            setbacks: 0,
            next_due: now,
        }
    }

    /// The try that follows this one.
    pub fn next(
        self,
        desired: Arc<DesiredCopy>,
        outcome: Outcome,
        interval: Duration,
        now: Instant,
    ) -> Self {
        let mut attempt = self;
        attempt.desired = desired;
        attempt.setbacks += 1;
        let mut pause = backoff(attempt.setbacks, FIRST_RETRY, LONGEST_RETRY).min(interval);
        match outcome {
            Outcome::Current(seen) => {
                attempt = Self::none_yet(attempt.desired, now);
                attempt.seen = Some(seen);
                pause = interval;
            }
            Outcome::Private | Outcome::Foreign | Outcome::Recognised => {
                attempt = Self::none_yet(attempt.desired, now);
                attempt.is_private = matches!(outcome, Outcome::Private);
                pause = interval;
            }
            // An outage does not make it any less private.
            Outcome::Failed(FillError::Read(_) | FillError::NoOrigin { .. })
                if attempt.is_private => {}
            // The mirror has answered and has the copy, so only a lack of signatures still stands.
            Outcome::Unsettled => {
                attempt
                    .error
                    .take_if(|error| !matches!(error, FillError::Signatures(_)));
            }
            Outcome::Failed(error) => {
                attempt.is_private &= !matches!(error, FillError::Withdrawn(_));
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

    /// What the copy lacks on purpose.
    fn left_out(&self) -> Option<String> {
        if self.is_private {
            return Some("the image is private; set spec.fill.includePrivate to copy it".into());
        }
        self.seen.as_ref()?.omitted.message()
    }

    /// A pod or a check that shows new content is a sign that the tag has moved, and a new pull secret
    /// may mend a failure.
    fn is_due_for(&self, desired: &DesiredCopy, now: Instant) -> bool {
        let has_new_secrets = !desired.identities.is_subset(&self.desired.identities);
        let has_moved = desired.last_known != self.desired.last_known
            && desired
                .last_known
                .as_ref()
                .zip(self.seen())
                .is_some_and(|(known, seen)| *known != seen.digest);
        now >= self.next_due
            || has_moved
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
    pub left_out: Vec<Unfilled>,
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
    pub copies: Copies,
    by_source: Mutex<HashMap<Key, OfSource>>,
}

/// Empties the progress when it is dropped.
pub struct TermGuard<'a> {
    progress: &'a Progress,
}

impl Drop for TermGuard<'_> {
    fn drop(&mut self) {
        self.progress.by_source.lock().clear();
        self.progress.copies.clear();
    }
}

impl Progress {
    pub fn new(queue: Queue<Work>, copies: Copies) -> Self {
        Self {
            queue,
            copies,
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

    pub(super) fn report_soon(&self, source: &Source) {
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

    /// Has a copy tried at once.
    pub(super) fn forget_attempt(&self, source: &Source, target: &ImageRef) {
        self.with(source, |known| known.attempts.remove(target));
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
        self.with(source, |known| {
            self.copies
                .read(source, |records| known.summary(source, records))
        })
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
    fn summary(&self, source: &Source, records: &CopyRecords) -> Summary {
        let mut summary = Summary::default();
        for desired in self.desired_copies.values().flatten() {
            let attempt = self.attempts.get(&desired.target);
            if desired.is_origin_unknown {
                summary.pending += usize::from(attempt.is_none());
                summary.copies += usize::from(attempt.is_none());
                continue;
            }
            summary.copies += usize::from(attempt.is_none_or(|attempt| !attempt.is_private));
            let image = desired.target.to_string();
            let shared = desired.rival.clone().map(|second| FillError::NameShared {
                first: desired.origin.repo().clone(),
                second,
            });
            let Some(attempt) = attempt.filter(|attempt| !attempt.desired.is_origin_unknown) else {
                // What an earlier leader has copied counts until it is looked at again.
                let record = records.get(&image);
                let was_copied =
                    record.is_some_and(|record| record.pending.is_none() && !record.partial);
                let listed =
                    |list: &[Unfilled]| list.iter().find(|last| last.image == image).cloned();
                match (
                    listed(&source.status.unfilled),
                    listed(&source.status.left_out),
                ) {
                    (Some(last), _) => summary.failed.push(last),
                    (None, Some(last)) => summary.left_out.push(last),
                    (None, None) => summary.pending += usize::from(!was_copied),
                }
                continue;
            };
            if let Some(FillError::Withdrawn(why)) = &attempt.error {
                let message = why.to_string();
                summary.copies -= 1;
                summary.left_out.push(Unfilled { image, message });
            } else if let Some(error) = attempt.error.as_ref().or(shared.as_ref()) {
                let message = shorten(&error.to_string(), 1024).into();
                summary.failed.push(Unfilled { image, message });
            } else if let Some(message) = attempt.left_out() {
                summary.left_out.push(Unfilled { image, message });
            }
        }
        let failures = self.clean_up_failures.values();
        summary.clean_up_failures = failures.map(|failure| failure.message.clone()).collect();
        summary
    }
}
