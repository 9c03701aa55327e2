//! Which name a pod pulls: admission, and repair after a failed pull.
//!
//! This part holds no data, and reads all that it knows from the Kubernetes API. So it runs in
//! every replica of the controller, and also alone as a router, which
//! keeps working while the store's pod is away. Every replica admits pods. One of them, by a Lease
//! of its own, repairs them.
//!
//! The decision itself is [`cache_client::route::decide`], which the plugin shares. This module
//! gathers its facts.

pub mod admission;
mod coverage;
mod explain;
mod facts;
pub mod forward;
mod mutate;
mod publish;
mod repair;

use std::sync::Arc;

use cache_client::route::ROUTER_LEASE;
use controller_kit::{
    Process,
    lease::{self, LeaseFlags},
    metrics::{Counter, Labelled},
    queue::{Passes, Queue},
    watch::Key,
};

pub use self::{coverage::Coverage, facts::Observer, publish::Publisher};
use crate::{demand::Use, serve::LoginJudge};

/// A pass makes two requests and waits for nothing else, so many can run at once.
const PASSES: Passes = Passes {
    queue: "repair",
    at_once: 32,
};

/// Admits and repairs pods.
pub struct Router {
    process: Process,
    pub observer: Observer,
    /// Asks registries. This is absent in a router, which has a controller ask them.
    judge: Option<LoginJudge>,
    /// The pods that fail to pull.
    queue: Queue<Key>,
    moves: Labelled<Counter, 1>,
    admissions: Counter,
}

impl Router {
    /// Starts the watches that only routing needs. The caller feeds those that `observer` was made
    /// with.
    pub fn start(process: &Process, observer: Observer, judge: Option<LoginJudge>) -> Arc<Self> {
        let moves = process.metrics.add(
            "kuik_image_cache_moves",
            "Containers moved after a failed pull, by new name",
        );
        let router = Arc::new(Self {
            process: process.clone(),
            observer,
            judge,
            queue: Queue::default(),
            moves,
            admissions: process.metrics.add(
                "kuik_image_cache_admissions",
                "Pods that the API server has shown to the webhook",
            ),
        });
        router.wake_on_changes();
        router.observer.watch(process);

        let gate = process.health.gate("routing");
        let this = router.clone();
        process.spawn("routing", async move {
            this.observer.synced().await;
            gate.open();
        });
        router
    }

    /// A failing pod is looked at again whenever a fact about it changes.
    fn wake_on_changes(self: &Arc<Self>) {
        let this = self.clone();
        self.observer.pods.on_change(move |key, _, new| {
            if new.is_some_and(|usage| usage.failing.is_some()) {
                this.queue.push(key.clone());
            }
        });
        let this = self.clone();
        self.observer.observed.images.on_change(move |_, old, new| {
            if let Some(facts) = new.or(old)
                && old != new
            {
                this.wake(&Use::FailingOn(facts.image.clone()));
            }
        });
        let this = self.clone();
        self.observer.observed.parts.on_change(move |_, old, new| {
            if old != new {
                this.wake(&Use::Failing);
            }
        });
        let this = self.clone();
        self.observer.observed.peers.on_change(move |_, old, new| {
            if old.map(|old| &old.holder) != new.map(|new| &new.holder) {
                this.wake(&Use::Failing);
            }
        });
        let this = self.clone();
        self.observer
            .observed
            .webhooks
            .on_change(move |_, _, _| this.wake(&Use::Failing));
        let this = self.clone();
        let withdrawals = &self.observer.observed.withdrawals;
        withdrawals.on_change(move || this.wake(&Use::Failing));
        let this = self.clone();
        self.observer
            .rules()
            .namespaces
            .on_change(move |_, old, new| {
                if old.is_some() && old != new {
                    this.wake(&Use::Failing);
                }
            });
    }

    fn wake(&self, pods: &Use) {
        self.queue.push_all(self.observer.pods.find_keys(pods));
    }

    /// Repairs pods whenever this replica holds the routers' Lease, until shutdown.
    pub async fn repair(self: &Arc<Self>, flags: &LeaseFlags) {
        // This election is apart from the store's, so it has a Lease and a gauge of its own.
        let mut candidate = self.process.clone();
        candidate.name = ROUTER_LEASE;
        candidate.metrics.leader = self.process.metrics.add(
            "kuik_image_cache_router_leader",
            "1 while this replica repairs pods",
        );

        let failing = || self.observer.pods.find_keys(&Use::Failing);
        let pass = |key| {
            let router = self.clone();
            async move { repair::reconcile(&router, &key).await }
        };
        let act = async || self.queue.work(&self.process, PASSES, failing, pass).await;
        lease::lead(&candidate, flags, self.observer.synced(), act).await;
    }
}
