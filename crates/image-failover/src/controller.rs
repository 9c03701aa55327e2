//! The controller's parts, and which change asks for which pass.

use std::sync::Arc;

use controller_kit::{
    Controller, Process,
    queue::{Action, Passes, Queue},
    watch::{Cache, Key},
};
use image_usage::nodes;
use kuik_core::{Digest, ImageRef, Repo};
use registry_access::clouds::Clouds;
use tokio::sync::watch;
use withdrawals::{Withdrawals, survey};

use crate::{
    copies::Copies,
    flags::Flags,
    mirror::{Filler, Progress, Shared},
    probe::{Prober, check::Checker, originals::Originals},
    source::{Source, Sources},
    status::{StatusWriter, report::Reports, switch_log::SwitchLog},
    switch::{
        Switcher,
        back::SwitchBack,
        metrics::SwitchCounter,
        running::Running,
        workload::{SwitchedWorkloads, Templates},
    },
    usage::{
        Uses,
        pods::{Index, PodEntry, Pods},
        templates::{TemplateEntry, TemplateImages},
    },
    work::{GATHER, Work},
};

/// Passes that wait for one dead registry all wait on one probe. So many are cheap, and they hold
/// up no other.
const PASSES_AT_ONCE: usize = 1024;

pub struct Failover {
    process: Process,
    queue: Queue<Work>,
    pods: Pods,
    sources: Sources,
    workloads: SwitchedWorkloads,
    switch_log: Arc<SwitchLog>,
    switcher: Switcher,
    checker: Checker,
    switch_back: SwitchBack,
    status: StatusWriter,
    filler: Arc<Filler>,
    withdrawals: Withdrawals,
    withdrawal_changes: watch::Receiver<()>,
}

impl Failover {
    pub fn start(process: Process, flags: &Flags) -> anyhow::Result<Arc<Self>> {
        let admin_addr = flags.common.process.admin_addr;
        flags.extra_admin.serve(&process, admin_addr)?;

        let queue = Queue::default();
        let pods = Cache::indexed(PodEntry::index_keys);
        let sources = Sources::default();
        let platforms = nodes::watch_platforms(&process, nodes::Counted::All);
        let workloads = SwitchedWorkloads::watch(&process);
        let registry = flags.registries.client_with_metrics(&process.metrics)?;
        let clouds = Clouds::new(&flags.clouds);
        let copies = Copies::default();
        let originals = Originals::default();
        let withdrawals = Withdrawals::default();
        let prober = Prober::new(
            &process,
            flags,
            registry.clone(),
            clouds.clone(),
            platforms.clone(),
            copies.clone(),
            withdrawals.clone(),
        );
        let prober = Arc::new(prober);
        let template_images = TemplateImages::default();
        let switch_log = Arc::new(SwitchLog::new(queue.clone()));
        let reports = Arc::new(Reports::new(queue.clone()));
        let counter = SwitchCounter::new(&process.metrics);
        let templates = Templates {
            process: process.clone(),
            counter: counter.clone(),
        };
        crate::status::report::count_on_scrape(&process.metrics, reports.clone(), sources.clone());

        let switcher = Switcher {
            process: process.clone(),
            first_backoff: flags.switch_backoff,
            pods: pods.clone(),
            sources: sources.clone(),
            platforms: platforms.clone(),
            running: Running::watch(
                &process,
                pods.clone(),
                template_images.clone(),
                originals.clone(),
            ),
            owners: template_images.clone(),
            prober: prober.clone(),
            templates: templates.clone(),
            switch_log: switch_log.clone(),
            reports: reports.clone(),
            counter,
        };
        let uses = Uses {
            pods: pods.clone(),
            templates: template_images,
            sources: sources.clone(),
            platforms,
            withdrawals: withdrawals.clone(),
        };
        let progress = Arc::new(Progress::new(queue.clone(), copies));
        let on_write = {
            let prober = prober.clone();
            let queue = queue.clone();
            move |source: &Key, repo: &Repo| {
                prober.forget(repo);
                queue.push_after(Work::Check(source.clone()), GATHER);
            }
        };
        let filler = Filler::new(
            Shared::new(&process, flags, registry, clouds)?,
            uses.clone(),
            originals.clone(),
            progress.clone(),
            on_write,
        );
        let filler = Arc::new(filler);
        let planner = filler.clone();
        let checker = Checker {
            originals,
            on_moved_tag: Box::new(move |source| planner.plan_soon(source.clone())),
            uses,
            prober: prober.clone(),
            reports: reports.clone(),
        };
        let switch_back = SwitchBack {
            first_backoff: flags.switch_backoff,
            workloads: workloads.clone(),
            sources: sources.clone(),
            prober,
            templates,
            switch_log: switch_log.clone(),
            available_since: Default::default(),
        };
        let status = StatusWriter {
            process: process.clone(),
            sources: sources.clone(),
            switch_log: switch_log.clone(),
            reports,
            progress,
            paused_until: Default::default(),
        };

        let controller = Arc::new(Self {
            process,
            queue,
            pods,
            sources,
            workloads,
            switch_log,
            switcher,
            checker,
            switch_back,
            status,
            filler,
            withdrawal_changes: withdrawals.changes(),
            withdrawals,
        });
        controller.watch();
        Ok(controller)
    }

    fn watch(self: &Arc<Self>) {
        let this = self.clone();
        self.pods
            .on_change(move |key, old, new| this.pod_changed(key, old, new));

        for sources in [&self.sources.namespaced, &self.sources.cluster_wide] {
            let this = self.clone();
            sources.on_change(move |key, old, new| {
                if old.map(Source::version) != new.map(Source::version) {
                    this.source_changed(key);
                }
            });
        }

        let this = self.clone();
        self.withdrawals.on_change(move || {
            let failing = this.pods.find_keys(&Index::Failing);
            this.queue.push_all(failing.into_iter().map(Work::Pod));
            for source in this.sources.keys() {
                this.filler.plan_soon(source.clone());
                this.queue.push_after(Work::Check(source), GATHER);
            }
        });
        self.withdrawals.watch(&self.process);

        let queue = self.queue.clone();
        self.workloads
            .on_change(move |workload| queue.push(Work::SwitchBack(workload)));

        let this = self.clone();
        let templates = &self.checker.uses.templates;
        templates.on_change(move |old, new| {
            for template in old.iter().chain(new) {
                for image in &template.images {
                    this.check_soon(&template.identity.namespace, image);
                }
            }
        });
        templates.watch_after(&self.process, std::future::ready(()), TemplateEntry::of);

        let pods = self.pods.clone();
        self.pods.watch(&self.process, move |pod| {
            let earlier = pods.get(&Key::of(&pod));
            PodEntry::of(&pod, earlier.as_deref())
        });
        self.sources.watch(&self.process);
    }

    fn pod_changed(&self, key: &Key, old: Option<&PodEntry>, new: Option<&PodEntry>) {
        let has_changed = old.map(|pod| &pod.containers) != new.map(|pod| &pod.containers);
        let is_failing =
            old.is_some_and(PodEntry::is_failing) || new.is_some_and(PodEntry::is_failing);
        if has_changed && is_failing {
            self.queue.push(Work::Pod(key.clone()));
        }

        let before = images_in_use(old);
        let after = images_in_use(new);
        if before == after {
            return;
        }
        for (image, _) in before.into_iter().chain(after) {
            self.check_soon(key.namespace(), image);
        }
    }

    fn check_soon(&self, namespace: &str, image: &ImageRef) {
        if let Some(source) = self.sources.deciding(namespace, image.repo()) {
            self.queue
                .push_after(Work::Check(source.key.clone()), GATHER);
        }
        // A source must also hear of a use that it does not decide for, which keeps its copy.
        for source in self.sources.filling(image.repo()) {
            self.filler.plan_soon(source);
        }
    }

    /// A source can take repositories from others, or leave them to others. So everything within
    /// its scope is looked at again.
    fn source_changed(&self, source: &Key) {
        let shares_scope = |other: &Key| {
            source.namespace().is_empty()
                || other.namespace().is_empty()
                || source.namespace() == other.namespace()
        };
        for pod in self.pods.find_keys(&Index::Failing) {
            if shares_scope(&pod) {
                self.queue.push(Work::Pod(pod));
            }
        }
        for other in self.sources.keys() {
            if shares_scope(&other) {
                self.filler.plan_soon(other.clone());
                self.queue.push_after(Work::Check(other), GATHER);
            }
        }
        for workload in self.workloads.keys() {
            if shares_scope(&workload.key) {
                self.queue.push(Work::SwitchBack(workload));
            }
        }
        self.filler.plan_soon(source.clone());
        self.queue.push(Work::Status(source.clone()));
    }

    /// Reads back what an earlier leader has switched, and gives all that a new one must look at.
    fn take_over(&self) -> Vec<Work> {
        for pod in self.pods.values() {
            self.switch_log
                .recover(&self.sources, pod.key.namespace(), &pod.journal);
        }
        let failing = self.pods.find_keys(&Index::Failing);
        let mut work: Vec<Work> = failing.into_iter().map(Work::Pod).collect();
        for workload in self.workloads.keys() {
            if let Some(switched) = self.workloads.get(&workload) {
                self.switch_log
                    .recover(&self.sources, workload.key.namespace(), &switched.journal);
            }
            work.push(Work::SwitchBack(workload));
        }
        for source in self.sources.keys() {
            work.push(Work::Status(source.clone()));
            work.push(Work::Check(source));
        }
        work
    }

    /// Each pass is boxed, so that the many that wait take no more memory than their own kind
    /// needs.
    async fn pass(self: Arc<Self>, work: Work) -> anyhow::Result<Action> {
        match work {
            Work::Pod(key) => Box::pin(self.switcher.reconcile(&key)).await,
            Work::Status(key) => Box::pin(self.status.reconcile(&key)).await,
            Work::Check(key) => Ok(Box::pin(self.checker.reconcile(&key)).await),
            Work::SwitchBack(key) => Box::pin(self.switch_back.reconcile(&key)).await,
        }
    }
}

fn images_in_use(pod: Option<&PodEntry>) -> Vec<(&ImageRef, Option<&Digest>)> {
    pod.into_iter().flat_map(PodEntry::images).collect()
}

impl Controller for Failover {
    async fn synced(&self) {
        self.pods.synced().await;
        self.sources.synced().await;
        self.workloads.synced().await;
        self.withdrawals.declared.synced().await;
        self.checker.uses.templates.synced().await;
        self.switcher.platforms.synced().await;
        self.switcher.running.synced().await;
    }

    async fn lead(self: &Arc<Self>) {
        let _term = self.status.reports.for_one_term();
        self.checker.originals.clear();
        let passes = Passes {
            queue: "image-failover",
            at_once: PASSES_AT_ONCE,
        };
        let pass = |work| self.clone().pass(work);
        let changes = self.withdrawal_changes.clone();
        let surveying = survey::keep_reporting(&self.process, &self.withdrawals, changes);
        tokio::join!(
            self.queue
                .work(&self.process, passes, || self.take_over(), pass),
            self.filler.lead(),
            self.process.shutdown.run_until_cancelled(surveying),
        );
    }
}
