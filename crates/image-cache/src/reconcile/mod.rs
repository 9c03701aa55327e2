//! The leader's work: keeping CachedImages and Repositories true to the cluster and the store.
//!
//! One queue holds every kind of [`Work`]. [`triggers`] says which change asks for which pass. No
//! pass waits for a download, since fills run beside the passes and trigger one when they end.

mod adopt;
mod cached_image;
mod private_image;
mod repository;
mod triggers;
mod upstream_check;
mod work;

use std::{sync::Arc, time::Duration};

use controller_kit::{
    Process,
    events::Event,
    queue::{Action, Passes},
};

use self::{
    adopt::Adoptions,
    cached_image::CachedImages,
    private_image::{Audiences, PrivateImages},
    triggers::Triggers,
    upstream_check::UpstreamChecks,
    work::Work,
};
use crate::{
    credentials::Credentials,
    demand::{Demand, Use},
    fill::Filler,
    holds::{Clusters, Holds},
    peers::cache::{
        Directory,
        pull_ahead::{Forecast, PullAheads},
    },
    store::Store,
};

const PASSES: Passes = Passes {
    queue: "image-cache",
    at_once: 32,
};

/// How long a pass waits for the store, so that one which hangs holds up no status.
const STORE_DEADLINE: Duration = Duration::from_secs(5);

/// What the reconcilers are built from.
pub struct Parts {
    pub process: Process,
    pub demand: Arc<Demand>,
    pub store: Arc<Store>,
    pub credentials: Arc<Credentials>,
    pub filler: Arc<Filler>,
    pub holds: Arc<Holds>,
    /// This is absent without `--peers`.
    pub directory: Option<Directory>,
    pub auto_pull_ahead: bool,
}

/// The flags that say when something is due for a CachedImage.
#[derive(Clone, Copy)]
pub struct Timing {
    /// How long an unused image is kept.
    pub expiry_delay: Duration,
    /// How often upstream is asked about each cached image, if at all.
    pub check_interval: Option<Duration>,
}

/// Runs each kind of pass.
pub struct Reconciler {
    process: Process,
    demand: Arc<Demand>,
    adoptions: Adoptions,
    triggers: Triggers,
    cached_images: CachedImages,
    private_images: PrivateImages,
    pull_aheads: Arc<PullAheads>,
    upstream_checks: Arc<UpstreamChecks>,
    timing: Timing,
}

impl Reconciler {
    /// Listens for changes from now on.
    pub fn new(parts: Parts, timing: Timing) -> Arc<Self> {
        let triggers = Triggers::listen(&parts.process, &parts.demand, &parts.store, &parts.filler);
        let audiences = Audiences::default();
        let upstream_checks = UpstreamChecks::new(&parts, triggers.clone());
        if let Some(directory) = &parts.directory {
            triggers.listen_to_nodes(directory);
        }
        let pull_aheads = Arc::new(PullAheads {
            process: parts.process.clone(),
            demand: parts.demand.clone(),
            directory: parts.directory.clone(),
            forecast: parts
                .auto_pull_ahead
                .then(|| Forecast::listen(&parts.demand)),
            has_needs: Arc::default(),
        });
        if parts.auto_pull_ahead {
            triggers.listen_to_rollouts(pull_aheads.has_needs.clone());
        }
        Arc::new(Self {
            adoptions: Adoptions {
                process: parts.process.clone(),
                demand: parts.demand.clone(),
                store: parts.store.clone(),
                holds: parts.holds.clone(),
            },
            cached_images: CachedImages::new(
                &parts,
                audiences.clone(),
                upstream_checks.clone(),
                pull_aheads.clone(),
                timing,
            ),
            private_images: PrivateImages::new(&parts, audiences, triggers.clone()),
            pull_aheads,
            upstream_checks,
            timing,
            triggers,
            process: parts.process,
            demand: parts.demand,
        })
    }

    /// Reconciles until shutdown. Every private image's logins are checked again each
    /// `recheck_interval`.
    pub async fn lead(self: &Arc<Self>, clusters: &Clusters, recheck_interval: Duration) {
        let pass = |work| self.clone().pass(work);
        let everything = || self.triggers.everything();
        let on_inherited = |image| self.triggers.queue.push(Work::Adopt(image));
        tokio::select! {
            // The queue takes no work until it is polled.
            biased;
            () = self.triggers.queue.work(&self.process, PASSES, everything, pass) => {}
            () = clusters.lead(on_inherited, |round| self.triggers.review_store(round)) => {}
            () = self.triggers.recheck_logins_every(recheck_interval) => {}
            () = self.upstream_checks.follow_health(), if self.timing.check_interval.is_some() => {}
        }
    }

    async fn pass(self: Arc<Self>, work: Work) -> anyhow::Result<Action> {
        match work {
            Work::Adopt(image) => self.adoptions.reconcile(&image).await,
            Work::CachedImage(key) => self.cached_images.reconcile(&key).await,
            Work::Repository(key) => repository::reconcile(&self.process, &self.demand, &key).await,
            Work::CheckLogins(image, recheck) => self.private_images.check(&image, recheck).await,
            Work::CheckIfAwaited(image) => {
                self.upstream_checks.request_if_awaited(&image);
                Ok(Action::await_change())
            }
            Work::PullAhead => {
                let outcome = self.pull_aheads.reconcile().await;
                self.triggers.review_images_with(&Use::PulledAhead);
                outcome
            }
            Work::HoldersChanged => {
                self.triggers.review_failed_images();
                Ok(Action::await_change())
            }
            Work::LimitChanged(namespace) => {
                let namespace = namespace.name();
                if let Some(problem) = self.demand.namespace_limits.problem_of(namespace) {
                    let event = Event::warning("InvalidCacheLimit", problem);
                    event
                        .publish_on_namespace_named(&self.process, namespace)
                        .await;
                }
                self.triggers.review_failed_images();
                Ok(Action::await_change())
            }
            Work::PullSecretsChanged => {
                self.triggers.review_logins();
                Ok(Action::await_change())
            }
        }
    }

    /// Frees what is remembered of images that have left the store.
    pub fn forget_removed_images(&self) {
        self.private_images.forget_removed();
        self.upstream_checks.forget_removed();
    }
}
