//! Fills: bringing one image from upstream into the store, once at a time, for the reconciler and for pulls alike.

mod download;
mod error;
mod resolve;

use std::{collections::HashMap, sync::Arc, time::Duration};

use controller_kit::queue::backoff;
pub use download::Downloads;
pub use error::FillError;
use futures::{StreamExt, TryStreamExt, future::BoxFuture};
use jiff::Timestamp;
use kuik_core::{Digest, ImageRef, Platform, Repo};
use oci_registry::Remote;
use parking_lot::Mutex;
use tokio::sync::{Semaphore, watch};
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use crate::store::{Held, Store, blocking};

const BLOBS_AT_ONCE: usize = 4;
const FIRST_RETRY: Duration = Duration::from_secs(2);
const LONGEST_RETRY: Duration = Duration::from_secs(300);

/// A repository with the credentials found for it.
#[derive(Clone)]
pub struct Access {
    pub remote: Remote,
    pub secret_problems: Vec<String>,
}

pub struct Order {
    pub image: ImageRef,
    pub platforms: Vec<Platform>,
    /// Awaited when the fill's turn comes.
    pub access: BoxFuture<'static, Access>,
    /// A fingerprint of the platforms and of whose credentials are tried.
    pub inputs: u64,
    /// Whether a node is waiting, in which case the fill does not queue.
    pub urgent: bool,
}

/// What a running fill is doing.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stage {
    Resolving,
    Downloading,
}

/// How the last fill of an image ended.
#[derive(Clone, Debug)]
pub struct Outcome {
    pub started: Timestamp,
    pub finished: Timestamp,
    /// What upstream said the image is, if it got that far.
    pub upstream: Option<Digest>,
    pub error: Option<FillError>,
    pub retry_at: Timestamp,
    pub inputs: u64,
    pub failures: u32,
}

/// A view of a running fill.
#[derive(Clone)]
pub struct Job {
    resolved: watch::Receiver<Resolved>,
    urgent: CancellationToken,
    cancelled: CancellationToken,
}

impl Job {
    /// Waits until the image's manifests can be served.
    pub async fn resolved(mut self) -> Result<Arc<Held>, FillError> {
        let resolved = self.resolved.wait_for(Option::is_some).await.ok().and_then(|resolved| resolved.clone());
        resolved.unwrap_or(Err(FillError::Cancelled)).map(|(held, _)| held)
    }
}

/// What the filler tells its owner.
pub enum Change<'a> {
    Resolved,
    Finished { outcome: &'a Outcome, stored: bool },
}

type Listener = Box<dyn Fn(&ImageRef, Change) + Send + Sync>;

pub struct Filler {
    pub downloads: Downloads,
    store: Arc<Store>,
    state: Mutex<State>,
    per_registry: usize,
    listener: Listener,
}

#[derive(Default)]
struct State {
    jobs: HashMap<ImageRef, Job>,
    outcomes: HashMap<ImageRef, Outcome>,
    /// Turns are taken per registry, so that one that hangs holds up no other.
    turns: HashMap<String, Arc<Semaphore>>,
}

impl Filler {
    pub fn new(store: Arc<Store>, per_registry: usize, listener: Listener) -> Self {
        Self { downloads: Downloads::new(store.clone()), store, state: Mutex::default(), per_registry, listener }
    }

    /// The running fill of an image and the last finished one, as of one moment.
    pub fn observe(&self, image: &ImageRef) -> (Option<Stage>, Option<Outcome>) {
        let state = self.state.lock();
        let stage = |job: &Job| if job.resolved.borrow().is_some() { Stage::Downloading } else { Stage::Resolving };
        (state.jobs.get(image).map(stage), state.outcomes.get(image).cloned())
    }

    /// The connection that a running fill uses for `repo`, which spares reading the pull secrets again.
    pub fn remote(&self, repo: &Repo) -> Option<Remote> {
        let state = self.state.lock();
        let mut jobs = state.jobs.iter().filter(|(image, _)| image.repo() == repo);
        jobs.find_map(|(_, job)| Some(job.resolved.borrow().as_ref()?.as_ref().ok()?.1.clone()))
    }

    /// Starts a fill, or joins the one that is running.
    pub fn start(self: &Arc<Self>, order: Order) -> Job {
        let (urgent, mut state) = (order.urgent, self.state.lock());
        let State { jobs, turns, .. } = &mut *state;
        let job = jobs.entry(order.image.clone()).or_insert_with(|| {
            let (sender, resolved) = watch::channel(None);
            let job = Job { resolved, urgent: CancellationToken::new(), cancelled: CancellationToken::new() };
            let turn = turns.entry(order.image.repo().registry().into());
            let turn = turn.or_insert_with(|| Arc::new(Semaphore::new(self.per_registry))).clone();
            let span = tracing::info_span!("fill", image = %order.image);
            tokio::spawn(self.clone().run(order, job.clone(), turn, sender).instrument(span));
            job
        });
        if urgent {
            job.urgent.cancel();
        }
        job.clone()
    }

    /// Stops the fill of an image, waits for its end, and forgets how the last one went.
    pub async fn cancel(&self, image: &ImageRef) {
        let job = self.state.lock().jobs.get(image).cloned();
        if let Some(mut job) = job {
            job.cancelled.cancel();
            while job.resolved.changed().await.is_ok() {}
        }
        self.state.lock().outcomes.remove(image);
    }

    /// Forgets the outcomes of images that are no longer of interest.
    pub fn retain(&self, keep: impl Fn(&ImageRef) -> bool) {
        let mut state = self.state.lock();
        state.outcomes.retain(|image, _| keep(image));
        state.turns.retain(|_, turn| Arc::strong_count(turn) > 1);
    }

    async fn run(self: Arc<Self>, order: Order, job: Job, turn: Arc<Semaphore>, sender: Resolution) {
        let Order { image, platforms, access, inputs, .. } = order;
        let mut started = Timestamp::now();
        let fetch = async {
            let _turn = job.urgent.run_until_cancelled(turn.acquire()).await;
            started = Timestamp::now();
            let Access { remote, secret_problems } = access.await;
            self.fetch(&image, &platforms, &remote, &sender).await.map_err(|error| error.advise(&secret_problems))
        };
        let fetched = job.cancelled.run_until_cancelled(fetch).await.unwrap_or(Err(FillError::Cancelled));
        // The commit is not cancelled: whoever waits in `cancel` must find it done or not begun.
        let result = match fetched {
            Ok(held) if self.store.image(&image).is_some_and(|stored| Arc::ptr_eq(&stored, &held)) => Ok(false),
            Ok(held) => {
                let store = self.store.clone();
                blocking(move || store.commit(&held)).await.map(|()| true).map_err(FillError::from)
            }
            Err(error) => Err(error),
        };

        let held = sender.borrow().clone().and_then(Result::ok).map(|(held, _)| held);
        let upstream = held.as_ref().map(|held| held.root.clone());
        if let Err(error) = &result {
            held.into_iter().for_each(|held| self.store.linger(held));
            sender.send_replace(Some(Err(error.clone())));
        }
        let outcome = {
            let mut state = self.state.lock();
            let earlier = state.outcomes.get(&image).map_or(0, |earlier| earlier.failures);
            let failures = if result.is_ok() { 0 } else { earlier.saturating_add(1) };
            let (error, finished) = (result.clone().err(), Timestamp::now());
            let pause =
                error.as_ref().map(|error| backoff(failures, FIRST_RETRY, LONGEST_RETRY).max(error.retry_after()));
            let retry_at = finished + pause.unwrap_or_default();
            let outcome = Outcome { started, finished, upstream, error, retry_at, inputs, failures };
            state.outcomes.insert(image.clone(), outcome.clone());
            state.jobs.remove(&image);
            outcome
        };
        (self.listener)(&image, Change::Finished { outcome: &outcome, stored: result == Ok(true) });
    }

    /// Stores all content of the image as upstream has it now.
    async fn fetch(
        &self,
        image: &ImageRef,
        platforms: &[Platform],
        remote: &Remote,
        sender: &Resolution,
    ) -> Result<Arc<Held>, FillError> {
        let stored = self.store.image(image).filter(|stored| stored.covers(platforms) && self.store.is_whole(stored));
        let held = match stored {
            Some(stored) if remote.digest(&image.reference()).await? == stored.root => stored,
            _ => {
                let resolve::Resolved { record, manifests } = resolve::resolve(remote, image, platforms).await?;
                let (held, store) = (self.store.hold(record), self.store.clone());
                blocking(move || manifests.iter().try_for_each(|(digest, bytes)| store.disk.put(digest, bytes)))
                    .await?;
                held
            }
        };
        sender.send_replace(Some(Ok((held.clone(), remote.clone()))));
        (self.listener)(image, Change::Resolved);

        let blobs = futures::stream::iter(held.blobs.clone()).map(Ok);
        let ensure = |(digest, size)| async move { self.downloads.ensure(remote, &digest, size).await };
        blobs.try_for_each_concurrent(BLOBS_AT_ONCE, ensure).await?;
        Ok(held)
    }
}

/// Nothing until a fill's manifests are stored, or it has failed.
type Resolved = Option<Result<(Arc<Held>, Remote), FillError>>;
type Resolution = watch::Sender<Resolved>;
