//! Copies the images in use to the alternates that a source has chosen.
//!
//! A source's pass works out its [`desired`] copies. Each repository that it writes to then has passes of
//! its own, so that no two writes to one tag can cross.
//!
//! | module | job |
//! |---|---|
//! | [`copy`] | brings one name up to date, from its [`origin`] |
//! | [`omitted`] | cuts from an index what the copy goes without |
//! | [`attached`] | finds an image's signatures and attestations |
//! | [`destination`] | pushes content, and then the tag |
//! | [`marks`] | recognises a copy from the mirror alone |
//! | [`records`] | keeps which tags are the source's own, by the rules of [`ownership`] |
//! | [`clean_up`] | deletes those that nothing has used for long |
//! | [`withdrawn`] | deletes those whose content is withdrawn, and reports the ones that are left |
//! | [`progress`] | remembers how each copy went, for the status and for the next pass |

mod attached;
mod clean_up;
mod copy;
mod desired;
mod destination;
mod error;
mod fetched;
mod marks;
mod omitted;
mod origin;
mod ownership;
mod progress;
mod records;
mod shared;
mod withdrawn;

use std::{sync::Arc, time::Duration};

use controller_kit::{
    queue::{Action, Passes, Queue},
    watch::Key,
};
use derive_more::Display;
use futures::{StreamExt, stream};
use kuik_core::{Repo, text::shorten};
use tokio::time::Instant;

use self::{
    copy::{Copier, Outcome},
    desired::DesiredCopy,
    destination::Mirror,
    error::FillError,
    progress::Attempt,
    records::Records,
    withdrawn::Remover,
};
pub use self::{
    progress::{Progress, Summary},
    shared::Shared,
};
use crate::{probe::originals::Originals, source::FillSettings, usage::Uses, work::GATHER};

/// A pass that waits for its turn at a registry is cheap, and must hold up no other registry's.
const PASSES_AT_ONCE: usize = 1024;
/// How many images of one repository are copied at once.
const IMAGES_AT_ONCE: usize = 4;
/// Each try at a clean-up reads every tag, so a registry that cannot delete is seldom asked again.
const PAUSE_WITHOUT_DELETION: Duration = Duration::from_secs(24 * 3600);

#[derive(Clone, PartialEq, Eq, Hash, Display)]
enum FillWork {
    #[display("source {_0}")]
    Plan(Key),
    #[display("{_1} of source {_0}")]
    Repository(Key, Repo),
}

type WriteListener = Box<dyn Fn(&Key, &Repo) + Send + Sync>;

pub struct Filler {
    shared: Shared,
    queue: Queue<FillWork>,
    uses: Uses,
    originals: Originals,
    progress: Arc<Progress>,
    on_write: WriteListener,
    remover: Remover,
}

impl Filler {
    /// `on_write` is called when a source has changed one of its repositories.
    pub fn new(
        shared: Shared,
        uses: Uses,
        originals: Originals,
        progress: Arc<Progress>,
        on_write: impl Fn(&Key, &Repo) + Send + Sync + 'static,
    ) -> Self {
        let process = shared.process.clone();
        progress.count_on_scrape(&process.metrics, uses.sources.clone());
        Self {
            shared,
            queue: Queue::default(),
            remover: Remover::new(process, &uses, progress.copies.clone()),
            uses,
            originals,
            progress,
            on_write: Box::new(on_write),
        }
    }

    pub fn plan_soon(&self, source: Key) {
        self.queue.push_after(FillWork::Plan(source), GATHER);
    }

    pub async fn lead(self: &Arc<Self>) {
        let _term = self.progress.for_one_term();
        let passes = Passes {
            queue: "image-failover-fill",
            at_once: PASSES_AT_ONCE,
        };
        let initial = || self.uses.sources.keys().into_iter().map(FillWork::Plan);
        let pass = |work| self.clone().pass(work);
        let filling = self.queue.work(&self.shared.process, passes, initial, pass);
        tokio::select! {
            // The queue takes no work until it is polled.
            biased;
            () = filling => {}
            () = self.remover.keep_reporting() => {}
        }
    }

    async fn pass(self: Arc<Self>, work: FillWork) -> anyhow::Result<Action> {
        match work {
            FillWork::Plan(key) => {
                self.plan(&key);
                Ok(Action::await_change())
            }
            FillWork::Repository(key, repo) => Box::pin(self.sync_repository(&key, &repo)).await,
        }
    }

    fn plan(&self, key: &Key) {
        let source = self.uses.sources.get(key);
        let Some(source) = source.filter(|source| source.fill.is_some()) else {
            return self.progress.forget(key);
        };
        let records = self.progress.copies.read(&source, Clone::clone);
        let last_known = |image: &_| self.originals.get(&source, image);
        let desired_copies =
            desired::of(&source, &records, self.uses.decided_by(&source), last_known);
        let mut repos = records::repositories_of(&records);
        repos.extend(desired_copies.keys().cloned());
        self.progress.set_desired(&source, desired_copies);
        for repo in repos {
            self.queue.push(FillWork::Repository(key.clone(), repo));
        }
    }

    /// Makes the copies that are due in one repository, and then cleans it up. With nothing due,
    /// it sends no request.
    async fn sync_repository(&self, key: &Key, repo: &Repo) -> anyhow::Result<Action> {
        let Some(source) = self.uses.sources.get(key) else {
            return Ok(Action::await_change());
        };
        let Some(fill) = &source.fill else {
            return Ok(Action::await_change());
        };
        let records = Records {
            sources: &self.uses.sources,
            progress: &self.progress,
            source: &source,
            repo,
        };
        let mirror = Mirror::new(&self.shared, &source, &records);

        let next_removal = Box::pin(self.remover.remove_from(&mirror)).await;
        let due = self.progress.due(&source, repo, Instant::now());
        let copies: Vec<_> = due
            .into_iter()
            .map(|desired| Box::pin(self.copy(&mirror, fill, desired)))
            .collect();
        stream::iter(copies)
            .buffer_unordered(IMAGES_AT_ONCE)
            .count()
            .await;

        let next_deletion = self.clean_up(&mirror, fill).await?;
        let next_copy = self.progress.next_due(&source, repo, Instant::now());
        Ok(Action::requeue_if_some(
            [next_copy, next_deletion, next_removal]
                .into_iter()
                .flatten()
                .min(),
        ))
    }

    async fn copy(&self, mirror: &Mirror<'_>, fill: &FillSettings, desired: Arc<DesiredCopy>) {
        let source = mirror.source;
        let _permit = self
            .shared
            .permit_to_copy(desired.origin.repo(), desired.target.repo())
            .await;
        // The wait may have been long, and a source that is gone or edited must stop writing.
        if !mirror.records.is_spec_current() {
            return;
        }
        let earlier = self.progress.last_attempt(source, &desired.target);
        let earlier = earlier.unwrap_or_else(|| Attempt::none_yet(desired.clone(), Instant::now()));
        let copier = Copier {
            shared: &self.shared,
            mirror,
            fill,
            desired: &desired,
            withdrawals: &self.uses.withdrawals,
            fetched: earlier.fetched.clone(),
        };
        let outcome = copier.run(earlier.seen()).await;
        if matches!(outcome, Outcome::Recognised) {
            self.plan_soon(source.key.clone());
        }
        if mirror.take_has_written() {
            (self.on_write)(&source.key, desired.target.repo());
        }
        let attempt = earlier.next(desired, outcome, fill.interval, Instant::now());
        self.progress.set_attempt(source, attempt);
    }

    /// Gives the time until a copy is next due for deletion.
    async fn clean_up(
        &self,
        mirror: &Mirror<'_>,
        fill: &FillSettings,
    ) -> anyhow::Result<Option<Duration>> {
        let source = mirror.source;
        let repo = mirror.records.repo;
        clean_up::note_uses(mirror.records, &self.uses)?;
        let is_chosen = source.targets_for(repo).contains(repo);
        let Some(retention) = fill.retention.filter(|_| is_chosen) else {
            return Ok(None);
        };
        if let Some(pause) = self.progress.clean_up_pause(source, repo, Instant::now()) {
            return Ok(Some(pause));
        }

        let outcome = clean_up::delete_expired(mirror, &self.uses, retention).await;
        let (pause, advice) = match outcome {
            Err(FillError::CannotDelete(_)) => (
                fill.interval.max(PAUSE_WITHOUT_DELETION),
                "; remove spec.fill.deleteUnusedAfter, and use the registry's own rules of retention",
            ),
            _ => (fill.interval, ""),
        };
        let describe =
            |error: &FillError| shorten(&format!("{repo}: {error}{advice}"), 1024).into();
        let failure = outcome.as_ref().err().map(describe);
        self.progress
            .set_clean_up(source, repo, failure, Instant::now() + pause);
        Ok(outcome.unwrap_or(Some(pause)))
    }
}
