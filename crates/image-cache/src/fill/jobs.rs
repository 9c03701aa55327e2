//! The fills that are running, and how the last fill of each image has ended.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
    time::Duration,
};

use controller_kit::{KeyedSemaphore, Permit, queue::backoff};
use futures::future::select_all;
use jiff::Timestamp;
use kuik_core::{Digest, ImageRef, Repo, record::Record};
use oci_registry::{Finding, Remote};
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::{FillError, Priority, rejection::Rejection};
use crate::store::PinnedImage;

const FIRST_RETRY: Duration = Duration::from_secs(2);
const LONGEST_RETRY: Duration = Duration::from_secs(300);

/// The table of fills.
pub struct Jobs {
    tables: Mutex<Tables>,
    /// Each registry has slots of its own, so that one that hangs holds up no other.
    slots: KeyedSemaphore<String>,
    /// One namespace gets all but one of them. The images that none uses count as one more namespace.
    namespace_slots: KeyedSemaphore<(String, Option<Arc<str>>)>,
}

/// A fill's turn, among those of its namespace and those of its registry.
pub type Slot = [Permit; 2];

#[derive(Default)]
struct Tables {
    running: HashMap<ImageRef, Job>,
    outcomes: HashMap<ImageRef, Box<Outcome>>,
}

/// What a running fill is doing.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stage {
    Resolving,
    Downloading,
}

/// The fills of one image, as of one moment.
pub struct FillStatus {
    /// The stage of the one that is running.
    pub stage: Option<Stage>,
    /// The last one that has ended.
    pub last: Option<Outcome>,
}

/// How a fill has ended.
#[derive(Clone, Debug)]
pub struct Outcome {
    pub started: Timestamp,
    pub finished: Timestamp,
    /// What the image's own repository said of the image, if the fill got that far.
    pub finding: Option<Finding<Digest>>,
    pub error: Option<FillError>,
    pub rejection: Option<Arc<Rejection>>,
    /// When the back-off after `error` is over.
    pub retry_at: Timestamp,
    /// The fingerprint of the fill's [order](super::order::Order::inputs).
    pub inputs: u64,
    /// The digests that pods ran under the image's name when the fill began.
    pub running_digests: BTreeSet<Digest>,
    /// How many fills in a row have failed.
    pub failures: u32,
}

/// The part of an [`Outcome`] that the fill itself knows.
pub struct Ending {
    pub started: Timestamp,
    pub finding: Option<Finding<Digest>>,
    pub error: Option<FillError>,
    pub rejection: Option<Arc<Rejection>>,
    pub inputs: u64,
    pub running_digests: BTreeSet<Digest>,
}

/// How a fill's first stage has gone.
#[derive(Clone)]
pub enum Resolution {
    Pending,
    /// The manifests are stored, and the blobs come from `remote`.
    Resolved {
        pinned: Arc<PinnedImage>,
        remote: Remote,
    },
    Failed(FillError),
}

/// A running fill, as those who wait for it see it.
#[derive(Clone)]
pub struct Job {
    resolution: watch::Receiver<Resolution>,
    priority: watch::Sender<Priority>,
    cancelled: CancellationToken,
}

/// A running fill, as its own task sees it. Dropping this tells the others that it has ended.
pub struct JobControl {
    resolution: watch::Sender<Resolution>,
    priority: watch::Receiver<Priority>,
    cancelled: CancellationToken,
}

impl Job {
    /// Waits until the image's manifests can be served.
    pub async fn resolved(mut self) -> Result<Arc<PinnedImage>, FillError> {
        let is_settled = |resolution: &Resolution| !matches!(resolution, Resolution::Pending);
        match self.resolution.wait_for(is_settled).await.as_deref() {
            Ok(Resolution::Resolved { pinned, .. }) => Ok(pinned.clone()),
            Ok(Resolution::Failed(error)) => Err(error.clone()),
            Ok(Resolution::Pending) | Err(_) => Err(FillError::Cancelled),
        }
    }

    /// Waits until the fill has ended, and its outcome is in the table.
    pub async fn ended(mut self) {
        while self.resolution.changed().await.is_ok() {}
    }

    /// A fill has the highest priority of all who have asked for it.
    pub(super) fn raise_priority_to(&self, least: Priority) {
        self.priority
            .send_modify(|priority| *priority = least.max(*priority));
    }

    fn stage(&self) -> Stage {
        match *self.resolution.borrow() {
            Resolution::Pending => Stage::Resolving,
            Resolution::Resolved { .. } | Resolution::Failed(_) => Stage::Downloading,
        }
    }
}

impl JobControl {
    /// Gives up on `waiting` once a node waits for the fill.
    pub async fn unless_urgent<T>(&self, waiting: impl Future<Output = T>) -> Option<T> {
        let mut priority = self.priority.clone();
        tokio::select! {
            biased;
            _ = priority.wait_for(|priority| *priority == Priority::Urgent) => None,
            outcome = waiting => Some(outcome),
        }
    }

    pub fn priority(&self) -> Priority {
        *self.priority.borrow()
    }

    pub async fn unless_cancelled<T>(
        &self,
        work: impl Future<Output = Result<T, FillError>>,
    ) -> Result<T, FillError> {
        let outcome = self.cancelled.run_until_cancelled(work).await;
        outcome.unwrap_or(Err(FillError::Cancelled))
    }

    pub fn publish(&self, resolution: Resolution) {
        self.resolution.send_replace(resolution);
    }
}

impl Jobs {
    pub(super) fn new(slots_per_namespace: usize) -> Self {
        Self {
            tables: Mutex::default(),
            slots: KeyedSemaphore::new(slots_per_namespace + 1),
            namespace_slots: KeyedSemaphore::new(slots_per_namespace),
        }
    }

    /// Waits for a slot at the image's registry, on behalf of whichever of its namespaces first may
    /// have one. It goes on without one once the fill is urgent or cancelled.
    pub async fn wait_for_slot(
        &self,
        image: &ImageRef,
        namespaces: &BTreeSet<Arc<str>>,
        control: &JobControl,
    ) -> Option<Slot> {
        let registry = image.repo().registry();
        let mut users: Vec<_> = namespaces.iter().cloned().map(Some).collect();
        if users.is_empty() {
            users.push(None);
        }
        let wait_as = |user| Box::pin(self.namespace_slots.acquire((registry.into(), user)));
        let slots = async {
            let (of_namespace, _, others) = select_all(users.into_iter().map(wait_as)).await;
            drop(others);
            [of_namespace, self.slots.acquire(registry.into()).await]
        };
        let waiting = control.unless_urgent(slots);
        control.cancelled.run_until_cancelled(waiting).await?
    }

    pub fn status(&self, image: &ImageRef) -> FillStatus {
        let tables = self.tables.lock();
        FillStatus {
            stage: tables.running.get(image).map(Job::stage),
            last: tables.outcomes.get(image).map(Box::as_ref).cloned(),
        }
    }

    /// Raises the priority of an image's fill, if one is running.
    pub fn raise_priority(&self, image: &ImageRef, least: Priority) {
        if let Some(job) = self.tables.lock().running.get(image) {
            job.raise_priority_to(least);
        }
    }

    /// The connection that a running fill uses for `repo`, which spares reading the pull secrets
    /// again.
    pub fn remote(&self, repo: &Repo) -> Option<Remote> {
        for job in self.tables.lock().running.values() {
            if let Resolution::Resolved { remote, .. } = &*job.resolution.borrow()
                && remote.repo() == repo
            {
                return Some(remote.clone());
            }
        }
        None
    }

    /// The job of an image. If it is new, the caller also gets its control, and must run it.
    pub(super) fn join_or_add(&self, image: &ImageRef) -> (Job, Option<JobControl>) {
        let mut tables = self.tables.lock();
        if let Some(job) = tables.running.get(image) {
            return (job.clone(), None);
        }
        let (resolution_sender, resolution_receiver) = watch::channel(Resolution::Pending);
        let (priority_sender, priority_receiver) = watch::channel(Priority::Routine);
        let control = JobControl {
            resolution: resolution_sender,
            priority: priority_receiver,
            cancelled: CancellationToken::new(),
        };
        let job = Job {
            resolution: resolution_receiver,
            priority: priority_sender,
            cancelled: control.cancelled.clone(),
        };
        tables.running.insert(image.clone(), job.clone());
        (job, Some(control))
    }

    /// Replaces a running job with its outcome, in one step.
    pub(super) fn finish(&self, image: &ImageRef, ending: Ending, now: Timestamp) {
        let mut tables = self.tables.lock();
        let mut failures = 0;
        let mut pause = Duration::ZERO;
        if let Some(error) = &ending.error {
            let earlier = tables.outcomes.get(image).map_or(0, |last| last.failures);
            failures = earlier.saturating_add(1);
            pause = backoff(failures, FIRST_RETRY, LONGEST_RETRY).max(error.retry_after());
        }
        let outcome = Outcome {
            started: ending.started,
            finished: now,
            finding: ending.finding,
            error: ending.error,
            rejection: ending.rejection,
            retry_at: now + pause,
            inputs: ending.inputs,
            running_digests: ending.running_digests,
            failures,
        };
        tables.outcomes.insert(image.clone(), Box::new(outcome));
        tables.running.remove(image);
    }

    /// Stops the fill of an image, waits for its end, and forgets how the last one went.
    pub async fn cancel(&self, image: &ImageRef) {
        let job = self.tables.lock().running.get(image).cloned();
        if let Some(job) = job {
            job.cancelled.cancel();
            job.ended().await;
        }
        self.tables.lock().outcomes.remove(image);
    }

    /// Stops the fills whose content has turned out to be `is_unwanted`, and does not wait for them.
    pub fn cancel_those(&self, is_unwanted: impl Fn(&Record) -> bool) {
        for job in self.tables.lock().running.values() {
            if let Resolution::Resolved { pinned, .. } = &*job.resolution.borrow()
                && is_unwanted(pinned)
            {
                job.cancelled.cancel();
            }
        }
    }

    /// Forgets the outcomes of all images but those to `keep`.
    pub fn retain(&self, keep: impl Fn(&ImageRef) -> bool) {
        let mut tables = self.tables.lock();
        tables.outcomes.retain(|image, _| keep(image));
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    fn add(jobs: &Jobs, image: &str) -> (Job, JobControl) {
        let (job, control) = jobs.join_or_add(&image.parse().unwrap());
        (job, control.unwrap())
    }

    #[tokio::test]
    async fn a_busy_namespace_holds_up_only_its_own_background_fills_from_that_registry() {
        let jobs = Jobs::new(1);
        let (_first, first) = add(&jobs, "busy.example/a:1");
        let (second_job, second) = add(&jobs, "busy.example/b:1");
        let (_other, other) = add(&jobs, "idle.example/a:1");
        let [busy, idle] = ["busy.example/a", "idle.example/a"].map(|name| name.parse().unwrap());
        let [shop, blog] = ["shop", "blog"].map(|name| BTreeSet::from([Arc::from(name)]));
        let _taken = jobs.wait_for_slot(&busy, &shop, &first).await;
        let gets_slot = |image, namespaces, control| {
            let waiting = jobs.wait_for_slot(image, namespaces, control);
            waiting.now_or_never().is_some()
        };

        assert!(!gets_slot(&busy, &shop, &second));
        assert!(gets_slot(&idle, &shop, &other));
        assert!(gets_slot(&busy, &blog, &second));
        let both = &shop | &blog;
        assert!(gets_slot(&busy, &both, &second));
        second_job.raise_priority_to(Priority::Urgent);
        assert!(gets_slot(&busy, &shop, &second));
    }

    #[test]
    fn failures_are_counted_until_a_fill_succeeds() {
        let jobs = Jobs::new(1);
        let image = "a:1".parse().unwrap();
        let now = Timestamp::UNIX_EPOCH;
        let finish = |error: Option<FillError>| {
            let ending = Ending {
                running_digests: BTreeSet::new(),
                started: now,
                finding: None,
                error,
                rejection: None,
                inputs: 0,
            };
            jobs.finish(&image, ending, now);
            jobs.status(&image).last.unwrap()
        };
        finish(Some(FillError::Cancelled));
        let failed = finish(Some(FillError::Cancelled));
        assert!(failed.failures == 2 && failed.retry_at > now);
        let succeeded = finish(None);
        assert_eq!((succeeded.failures, succeeded.retry_at), (0, now));
    }
}
