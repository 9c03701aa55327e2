//! Fills: bringing an image from upstream into the store.
//!
//! An image has one fill at a time, which the leader's reconciler and nodes' pulls share. A fill is
//! a task of its own, so it goes on when whoever asked for it has left. It has two stages:
//!
//! 1. It *resolves* the image: it fetches the manifests, reserves room, and stores them.
//! 2. It *downloads* the blobs, makes room, and commits the image.
//!
//! Nodes are served from the end of the first stage, by following the downloads as they run.

mod attached;
mod background;
mod capacity;
mod download;
mod equivalences;
mod error;
mod jobs;
mod manifests;
mod namespace_shares;
mod order;
mod quota_shares;
mod rejection;
mod resolve;
mod steps;
mod store_usage;
mod tag_hold;
#[cfg(test)]
pub mod testing;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use controller_kit::Process;
use jiff::Timestamp;
use kuik_core::ImageRef;
use parking_lot::RwLock;
use tracing::Instrument;

pub use self::{
    background::Background,
    capacity::{Capacity, Fullness},
    download::{Downloads, Origin},
    equivalences::Equivalences,
    error::FillError,
    jobs::{Job, Jobs, Outcome, Stage},
    namespace_shares::Excess,
    order::{NodeAccess, Planner},
    tag_hold::TagHold,
};
use self::{
    jobs::{Ending, JobControl, Slot},
    order::Order,
    quota_shares::QuotaShares,
    steps::Fill,
};
use crate::{
    credentials::{Credentials, Login},
    metrics::Counters,
    store::{PinnedImage, Store, scrub::Verifier},
};

/// How much a fill is needed, the least first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Priority {
    /// It waits for one of its registry's slots, and is put off while the registry's quota is low.
    Routine,
    /// Like `Routine`, but someone has asked for it, so it may use the last of the quota. It
    /// also checks the stored copy.
    Requested,
    /// A node is waiting for the image, so it starts at once.
    Urgent,
}

/// What a fill has achieved.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Progress {
    /// The manifests can be served, and the blobs are on their way.
    Resolved,
    /// It has ended, and has put a new record in the store.
    Stored,
    /// It has ended without that, because it failed or because the stored copy is current.
    NothingStored,
}

type Listener = Box<dyn Fn(&ImageRef, Progress) + Send + Sync>;

/// A fill whose manifests can be served.
pub struct Servable {
    pub job: Job,
    pub image: Arc<PinnedImage>,
    /// A fill that was joined may have asked upstream long before the caller came.
    pub origin: Origin,
}

/// Starts and runs fills.
pub struct Filler {
    pub planner: Planner,
    pub jobs: Jobs,
    pub downloads: Downloads,
    pub verifier: Arc<Verifier>,
    process: Process,
    store: Arc<Store>,
    credentials: Arc<Credentials>,
    capacity: Arc<Capacity>,
    background: Arc<Background>,
    quota_shares: QuotaShares,
    counters: Counters,
    listeners: RwLock<Vec<Listener>>,
}

impl Filler {
    /// At most `slots_per_registry` background fills of one registry run at once for one namespace.
    pub fn new(
        process: Process,
        planner: Planner,
        credentials: Arc<Credentials>,
        capacity: Arc<Capacity>,
        background: Background,
        counters: Counters,
        slots_per_registry: usize,
    ) -> Arc<Self> {
        let store = planner.store.clone();
        let background = Arc::new(background);
        Arc::new(Self {
            planner,
            verifier: Verifier::new(store.clone(), counters.clone()),
            jobs: Jobs::new(slots_per_registry),
            downloads: Downloads::new(
                process.clone(),
                store.clone(),
                background.clone(),
                counters.upstream_bytes.clone(),
            ),
            process,
            store,
            credentials,
            capacity,
            background,
            quota_shares: QuotaShares::default(),
            counters,
            listeners: RwLock::default(),
        })
    }

    /// Calls `listener` whenever a fill has got further.
    pub fn on_progress(&self, listener: impl Fn(&ImageRef, Progress) + Send + Sync + 'static) {
        self.listeners.write().push(Box::new(listener));
    }

    fn report(&self, image: &ImageRef, progress: Progress) {
        for listener in self.listeners.read().iter() {
            listener(image, progress);
        }
    }

    /// Starts a fill of `image`, or joins the one that is running.
    pub fn start(self: &Arc<Self>, image: &ImageRef, priority: Priority) -> Job {
        let (job, _) = self.start_with(image, priority, None);
        job
    }

    /// Waits until the manifests of an image can be served to a node that is pulling it.
    ///
    /// `login` is the one that the node has shown. This fill tries it first, and nothing keeps it.
    pub async fn resolve_for_pull(
        self: &Arc<Self>,
        image: &ImageRef,
        login: Option<Login>,
    ) -> Result<Servable, FillError> {
        let (mut job, mut origin) = self.start_with(image, Priority::Urgent, login.clone());
        // A fill that was running already had neither this login nor the right to the whole quota.
        if origin == Origin::Joined
            && let Err(error) = job.clone().resolved().await
            && (login.is_some() || matches!(error, FillError::QuotaLow(_)))
        {
            job.ended().await;
            (job, origin) = self.start_with(image, Priority::Urgent, login);
        }
        let image = job.clone().resolved().await?;
        Ok(Servable { job, image, origin })
    }

    fn start_with(
        self: &Arc<Self>,
        image: &ImageRef,
        priority: Priority,
        login: Option<Login>,
    ) -> (Job, Origin) {
        let (job, control) = self.jobs.join_or_add(image);
        job.raise_priority_to(priority);
        let Some(control) = control else {
            return (job, Origin::Joined);
        };
        let order = Box::new(Order {
            shown_login: login,
            checks_content: priority == Priority::Requested,
            ..self.planner.order(image)
        });
        let span = tracing::info_span!("fill", %image);
        let fill = self.clone().run_in_turn(order, control);
        self.process.spawn("fill", fill.instrument(span));
        (job, Origin::Started)
    }

    /// Thousands of fills may wait here, so what only a running one needs is boxed.
    async fn run_in_turn(self: Arc<Self>, order: Box<Order>, control: JobControl) {
        let slot = self
            .jobs
            .wait_for_slot(&order.image, &order.namespaces, &control)
            .await;
        Box::pin(self.run(&order, &control, slot)).await;
    }

    async fn run(&self, order: &Order, control: &JobControl, slot: Option<Slot>) {
        let started = Timestamp::now();
        let running_digests = self.planner.demand.running_digests(&order.image);
        let mut fill = Fill::new(self, order, control);
        let fetched = control.unless_cancelled(fill.fetch()).await;
        drop(slot);
        let finding = fill.finding.take();
        let rejection = fill.rejection.take().filter(|_| fetched.is_err());
        // The commit is not cancelled, so that whoever cancels finds it done or not begun.
        let (progress, error) = fill.finish(fetched).await;

        let image = &order.image;
        if !error.as_ref().is_some_and(FillError::is_unwanted_content) {
            let result = error.as_ref().map_or(Ok(()), Err);
            self.counters.count_fill(image, result);
        }
        if progress == Progress::Stored {
            self.counters.stored_images.inc();
        }
        let ending = Ending {
            started,
            finding,
            error,
            rejection,
            inputs: order.inputs(),
            running_digests,
        };
        self.jobs.finish(image, ending, Timestamp::now());
        self.report(image, progress);
    }
}
