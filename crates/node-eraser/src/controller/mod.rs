//! `kuik-node-eraser controller`: its parts, and which change asks for which pass.
//!
//! A [`list`], the [`schedule`] or what is [`withdrawn`] creates a job, and marks it with its
//! [`cause`]. Passes over the [`job`] then [`launch`] a pod on each node, and keep the [`results`] of
//! how each has ended.

mod cause;
mod config;
mod config_file;
mod config_versions;
mod inherited;
mod job;
mod last_copy;
mod launch;
mod list;
mod metrics;
mod outcome;
mod placement;
mod pod;
mod quantity;
mod results;
mod room;
mod schedule;
mod template;
mod withdrawn;

use std::{path::PathBuf, sync::Arc, time::Duration};

use anyhow::Context;
use clap::Args;
use controller_kit::{
    Controller, Process,
    flags::ControllerFlags,
    queue::{Passes, Queue},
    watch::{Cache, Key, is_edited},
};
use kube::{Api, runtime::watcher};
use registry_access::{
    RegistryFlags,
    clouds::{CloudFlags, Clouds},
};
use withdrawals::Withdrawals;

use self::{
    config_file::ConfigFile,
    inherited::Inherited,
    job::JobReconciler,
    last_copy::LastCopies,
    launch::Launcher,
    list::ListReconciler,
    metrics::Counters,
    outcome::AgentPod,
    placement::Node,
    results::is_finished,
    schedule::Scheduler,
    template::{Agents, Templates},
    withdrawn::WithdrawalJobs,
};

/// Results are gathered for this long, which bounds the rate of status writes.
const GATHER: Duration = Duration::from_millis(500);
/// The name of the schedule's queue, and its only key.
const SCHEDULE: &str = "schedule";

#[derive(Args)]
pub struct Flags {
    /// An EraserConfig file, read again when it changes. While there is none, the schedule is a dry
    /// run
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// The image of the agent's pods [default: that of the pod --pod-name]
    #[arg(long, value_name = "IMAGE", required_unless_present = "pod_name")]
    agent_image: Option<String>,
    /// The pod that this controller runs in. The agents get its pull secrets, its proxy and its volume
    /// called authorities
    #[arg(long, value_name = "NAME")]
    pod_name: Option<String>,
    /// The image that Trivy is copied from, unless the configuration names one
    #[arg(
        long,
        value_name = "IMAGE",
        default_value = "ghcr.io/aquasecurity/trivy:0.70.0"
    )]
    trivy_image: String,
    /// The SELinux type of the agents' containers, unless the configuration has seLinuxOptions
    #[arg(long = "agent-selinux-type", value_name = "TYPE")]
    agent_se_linux_type: Option<String>,
    #[command(flatten)]
    pub clouds: CloudFlags,
    #[command(flatten)]
    pub registries: RegistryFlags,
    #[command(flatten)]
    pub common: ControllerFlags,
}

pub struct Eraser {
    process: Process,
    lists: ListReconciler,
    jobs: JobReconciler,
    scheduler: Scheduler,
    withdrawal_jobs: WithdrawalJobs,
    list_queue: Queue<Key>,
    job_queue: Queue<Key>,
    schedule_queue: Queue<&'static str>,
}

impl Eraser {
    pub async fn start(process: Process, flags: &Flags) -> anyhow::Result<Arc<Self>> {
        let config = Arc::new(ConfigFile::open(flags.config.clone()).context("invalid --config")?);
        let lists = Cache::default();
        let jobs = Cache::default();
        let nodes = Cache::indexed(|node: &Node| vec![node.id()]);
        let job_queue = Queue::default();
        let withdrawals = Withdrawals::default();
        let gate = process.health.gate("jobs");
        gate.open();
        let templates = Templates {
            gate,
            process: process.clone(),
            agents: Agents {
                inherited: Inherited::read(
                    &process,
                    flags.pod_name.as_deref(),
                    flags.agent_image.as_deref(),
                )
                .await?,
                trivy_image: flags.trivy_image.clone(),
                se_linux_type: flags.agent_se_linux_type.clone(),
            },
            lists: lists.clone(),
            withdrawals: withdrawals.clone(),
            last_copies: LastCopies {
                client: process.client.clone(),
                registry: flags.registries.client_with_metrics(&process.metrics)?,
                clouds: Clouds::new(&flags.clouds),
            },
        };

        let controller = Arc::new(Self {
            lists: ListReconciler {
                process: process.clone(),
                lists: lists.clone(),
                jobs: jobs.clone(),
                job_queue: job_queue.clone(),
            },
            scheduler: Scheduler {
                process: process.clone(),
                config: config.clone(),
                jobs: jobs.clone(),
            },
            withdrawal_jobs: WithdrawalJobs::new(process.clone(), withdrawals, jobs.clone()),
            jobs: JobReconciler {
                process: process.clone(),
                config,
                launcher: Launcher::new(process.clone(), jobs.clone(), nodes.clone()),
                jobs,
                lists,
                nodes,
                pods: Cache::default(),
                templates,
                counters: Counters::new(&process.metrics),
            },
            list_queue: Queue::default(),
            job_queue,
            schedule_queue: Queue::default(),
            process,
        });
        controller.follow_changes();
        controller.follow_the_configuration();
        controller.watch();
        Ok(controller)
    }

    fn follow_changes(self: &Arc<Self>) {
        let queue = self.list_queue.clone();
        self.lists.lists.on_change(move |key, old, new| {
            if is_edited(old, new) {
                queue.push(key.clone());
            }
        });

        let this = self.clone();
        self.jobs.jobs.on_change(move |key, old, new| {
            if is_edited(old, new) || old.map(is_finished) != new.map(is_finished) {
                this.job_queue.push(key.clone());
                this.list_queue
                    .push_all(old.or(new).and_then(cause::list_key));
                this.schedule_queue.push(SCHEDULE);
            }
            // The job may have freed nodes that others wait for.
            let others = this.running_jobs().filter(|other| other != key);
            this.look_soon_at(others);
        });

        let this = self.clone();
        self.jobs.pods.on_change(move |_, old, new| {
            let is_just_started = old.is_none() && new.is_some_and(|new| !new.has_ended());
            let has_news = old != new || new.is_some_and(AgentPod::has_ended);
            if has_news && !is_just_started {
                this.look_soon_at(this.running_jobs());
            }
        });

        let this = self.clone();
        self.jobs.nodes.on_change(move |_, _, new| {
            if new.is_none() {
                this.look_soon_at(this.running_jobs());
            }
        });
    }

    fn follow_the_configuration(self: &Arc<Self>) {
        let this = self.clone();
        let gate = self.process.health.gate("configuration");
        self.process
            .spawn("following the configuration", async move {
                let on_change = || {
                    this.schedule_queue.push(SCHEDULE);
                    this.look_soon_at(this.running_jobs());
                };
                this.jobs.config.follow(gate, on_change).await;
            });
    }

    fn watch(&self) {
        let process = &self.process;
        self.lists.lists.watch(process, Some);
        self.jobs.jobs.watch(process, Some);
        self.jobs.templates.withdrawals.watch(process);
        self.jobs.nodes.watch(process, |node| Some(Node::new(node)));
        let ours = Api::namespaced(process.client.clone(), &process.namespace);
        let labelled = watcher::Config::default().labels(crate::task::JOB_LABEL);
        self.jobs
            .pods
            .watch_only(process, ours, labelled, AgentPod::new);
    }

    fn running_jobs(&self) -> impl Iterator<Item = Key> {
        let jobs = self.jobs.jobs.values().into_iter();
        jobs.filter(|job| !is_finished(job))
            .map(|job| Key::of(&*job))
    }

    fn look_soon_at(&self, jobs: impl Iterator<Item = Key>) {
        for job in jobs {
            self.job_queue.push_after(job, GATHER);
        }
    }
}

impl Controller for Eraser {
    async fn synced(&self) {
        self.lists.lists.synced().await;
        self.jobs.jobs.synced().await;
        self.jobs.nodes.synced().await;
        self.jobs.pods.synced().await;
        self.jobs.templates.withdrawals.declared.synced().await;
    }

    async fn lead(self: &Arc<Self>) {
        let lists = self.list_queue.work(
            &self.process,
            Passes {
                queue: "image-list",
                at_once: 8,
            },
            || self.lists.lists.keys(),
            |key| {
                let this = self.clone();
                async move { this.lists.reconcile(&key).await }
            },
        );
        // Passes over jobs never overlap, so each sees which nodes the others have at work.
        let jobs = self.job_queue.work(
            &self.process,
            Passes {
                queue: "image-job",
                at_once: 1,
            },
            || self.jobs.jobs.keys(),
            |key| {
                let this = self.clone();
                async move { this.jobs.reconcile(&key).await }
            },
        );
        let schedule = self.schedule_queue.work(
            &self.process,
            Passes {
                queue: SCHEDULE,
                at_once: 1,
            },
            || [SCHEDULE],
            |_| {
                let this = self.clone();
                async move { this.scheduler.reconcile().await }
            },
        );
        let withdrawals = self.withdrawal_jobs.lead();
        let withdrawals = self.process.shutdown.run_until_cancelled(withdrawals);
        tokio::join!(lists, jobs, schedule, withdrawals);
    }
}
