//! `kuik-tag-policy controller`: its parts, and which change asks for which pass.
//!
//! There are two queues. A pass over an ImageRepository scans it, and leaves the tags in the
//! [`history`]. A pass over an ImagePolicy chooses from those tags. The tags are kept in memory
//! only, so a new leader scans everything again, spread over time.

mod access;
mod build_times;
mod caching;
mod choose;
mod cloud;
mod flags;
mod history;
mod lookup;
mod metrics;
mod notify;
mod policy;
mod report;
mod repository;
mod scan;
mod scope;
mod settings;

use std::{sync::Arc, time::Duration};

use controller_kit::{
    Controller, KeyedSemaphore, PassLimit, Process,
    queue::{Passes, Queue},
    watch::{Cache, Key, is_edited},
};
use k8s_openapi::api::core::v1::Namespace;
use kube::core::PartialObjectMeta;
use kuik_core::api::flux::Caching;
use withdrawals::Withdrawals;

pub use self::flags::Flags;
use self::{
    access::Connector, caching::CacheLink, cloud::CloudAccess, history::ScanHistory,
    notify::Notifier, policy::PolicyReconciler, repository::RepositoryReconciler, scope::Scope,
};

/// The queue's own limit would let a registry that hangs hold up all others. So passes are bounded
/// by a [`PassLimit`] instead, and by a semaphore for each registry.
const PASSES_AT_ONCE: usize = usize::MAX;
const PASSES_AT_WORK: usize = 256;
/// Scans have this many permits at each registry, and so have the look-ups of policies.
const AT_ONCE_PER_REGISTRY: usize = 16;
/// Withdrawals from Git come together, and each pass after one asks a registry.
const GATHER_WITHDRAWALS: Duration = Duration::from_millis(500);

pub struct TagPolicy {
    process: Process,
    scanning: RepositoryReconciler,
    choosing: PolicyReconciler,
    repository_queue: Queue<Key>,
    policy_queue: Queue<Key>,
    scan_limit: PassLimit<()>,
    choice_limit: PassLimit<()>,
}

impl TagPolicy {
    pub fn start(process: Process, flags: &Flags) -> anyhow::Result<Arc<Self>> {
        flags.warn_of_unused();
        let admin_addr = flags.common.process.admin_addr;
        flags.extra_admin.serve(&process, admin_addr)?;

        let repositories = Cache::default();
        let policies = Cache::indexed(|policy| vec![choose::repository_key(policy)]);
        let repository_queue = Queue::default();
        let policy_queue = Queue::default();
        let history = Arc::new(ScanHistory::default());
        let connector = Arc::new(Connector::new(
            process.client.clone(),
            CloudAccess::new(process.client.clone(), flags)?,
            flags.registries.config()?,
            flags.registries.client_with_metrics(&process.metrics)?,
        ));
        let notifier = Arc::new(Notifier::new(
            process.clone(),
            flags.events_addr.as_deref(),
        )?);

        let durations = metrics::Durations::new(&process.metrics, flags.per_object_metrics);
        let scanning = RepositoryReconciler {
            durations: durations.clone(),
            process: process.clone(),
            repositories: repositories.clone(),
            policies: policies.clone(),
            policy_queue: policy_queue.clone(),
            history: history.clone(),
            connector: connector.clone(),
            scanner: Default::default(),
            notifier: notifier.clone(),
            scans: metrics::scans(&process.metrics),
        };
        metrics::count_objects(&process.metrics, repositories.clone(), policies.clone());
        metrics::count_stale_scans(&process.metrics, repositories.clone());
        let choosing = PolicyReconciler {
            process: process.clone(),
            scope: Scope::new(&process, flags),
            durations,
            per_registry: KeyedSemaphore::new(AT_ONCE_PER_REGISTRY),
            no_cross_namespace_refs: flags.no_cross_namespace_refs,
            policies,
            repositories,
            namespace_labels: Cache::default(),
            repository_queue: repository_queue.clone(),
            history,
            connector,
            cache: CacheLink::new(process.clone()),
            withdrawals: Withdrawals::default(),
            notifier,
            failed_lookups: Default::default(),
        };

        let controller = Arc::new(Self {
            process,
            scanning,
            choosing,
            repository_queue,
            policy_queue,
            scan_limit: PassLimit::new(PASSES_AT_WORK),
            choice_limit: PassLimit::new(PASSES_AT_WORK),
        });
        controller.follow_changes();
        controller.follow_the_image_cache();
        controller.watch();
        Ok(controller)
    }

    fn follow_changes(self: &Arc<Self>) {
        let this = self.clone();
        self.scanning.repositories.on_change(move |key, old, new| {
            if is_edited(old, new) {
                this.repository_queue.push(key.clone());
                this.policy_queue
                    .push_all(this.choosing.policies.find_keys(key));
            }
        });

        let queue = self.policy_queue.clone();
        self.choosing.policies.on_change(move |key, old, new| {
            if is_edited(old, new) {
                queue.push(key.clone());
            }
        });

        let this = self.clone();
        self.choosing.withdrawals.on_change(move || {
            for policy in this.choosing.policies.keys() {
                this.policy_queue.push_after(policy, GATHER_WITHDRAWALS);
            }
        });

        // A namespace's labels decide which repositories its policies may use.
        let this = self.clone();
        self.choosing
            .namespace_labels
            .on_change(move |namespace, old, new| {
                if old != new {
                    let mut policies = this.choosing.policies.keys();
                    policies.retain(|policy| policy.namespace() == namespace.name());
                    this.policy_queue.push_all(policies);
                }
            });
    }

    fn follow_the_image_cache(self: &Arc<Self>) {
        let queue = self.policy_queue.clone();
        self.choosing.cache.requested.on_change(move |_, old, new| {
            if old != new {
                queue.push_all(old.into_iter().chain(new).flat_map(caching::requesters));
            }
        });

        let this = self.clone();
        self.process.spawn("following the image cache", async move {
            loop {
                this.choosing.cache.requested.installation_changed().await;
                for policy in this.choosing.policies.values() {
                    if policy.spec.cache != Caching::Never {
                        this.policy_queue.push(Key::of(&*policy));
                    }
                }
            }
        });
    }

    fn watch(&self) {
        let labels = |namespace: PartialObjectMeta<Namespace>| namespace.metadata.labels;
        self.choosing.namespace_labels.watch(&self.process, labels);
        self.choosing.scope.watch(&self.choosing.policies);
        self.choosing.cache.watch();
        self.choosing.withdrawals.watch_if_allowed(&self.process);
        self.choosing.scope.watch(&self.scanning.repositories);
    }

    /// The policies that exist, and those that are gone and still have an image kept in the cache.
    fn policies_to_look_at(&self) -> Vec<Key> {
        let mut keys = self.choosing.policies.keys();
        keys.extend(self.choosing.cache.requested.index_keys());
        keys
    }
}

impl Controller for TagPolicy {
    async fn synced(&self) {
        self.scanning.repositories.synced().await;
        self.choosing.policies.synced().await;
        self.choosing.namespace_labels.synced().await;
        self.choosing.cache.requested.synced().await;
        self.choosing.withdrawals.declared.synced().await;
    }

    async fn lead(self: &Arc<Self>) {
        // Tags from an earlier term are older than what another leader has chosen from since.
        self.scanning.history.clear();

        let scanning = self.repository_queue.work(
            &self.process,
            Passes {
                queue: "image-repository",
                at_once: PASSES_AT_ONCE,
            },
            || self.scanning.repositories.keys(),
            |key| {
                let this = self.clone();
                async move {
                    let start = || this.scanning.reconcile(&key);
                    this.scan_limit.run((), start).await
                }
            },
        );
        let choosing = self.policy_queue.work(
            &self.process,
            Passes {
                queue: "image-policy",
                at_once: PASSES_AT_ONCE,
            },
            || self.policies_to_look_at(),
            |key| {
                let this = self.clone();
                async move {
                    let start = || this.choosing.reconcile(&key);
                    this.choice_limit.run((), start).await
                }
            },
        );
        tokio::join!(scanning, choosing);
    }
}
