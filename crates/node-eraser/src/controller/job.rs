//! One pass over an ImageJob: collect results, start the nodes whose turn it is, and write the
//! results.

use std::{mem, sync::Arc, time::Duration};

use controller_kit::{
    Process, describe,
    events::Event,
    queue::Action,
    watch::{Cache, Key},
    write,
};
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::{Api, Resource, ResourceExt, api::DeleteParams};
use kuik_core::{
    api::eraser::{ImageJob, ImageJobStatus, ImageList, NodeReport, phase},
    conditions::{self, READY},
};

use super::{
    cause,
    config::Config,
    config_file::ConfigFile,
    launch::{Launch, Launcher},
    metrics::Counters,
    outcome::{AgentPod, PodObject, Progress, node_deleted, node_report},
    placement::Nodes,
    pod,
    results::{self, is_finished},
    template::{Template, Templates},
    withdrawn,
};

/// A job that is applied together with its PodTemplate may come first.
const TEMPLATE_GRACE: Duration = Duration::from_secs(5);
const RETRY: Duration = Duration::from_secs(2);

pub struct JobReconciler {
    pub process: Process,
    pub config: Arc<ConfigFile>,
    pub jobs: Cache<ImageJob>,
    pub lists: Cache<ImageList>,
    pub nodes: Nodes,
    pub pods: Cache<AgentPod>,
    pub templates: Templates,
    pub launcher: Launcher,
    pub counters: Counters,
}

impl JobReconciler {
    pub async fn reconcile(&self, key: &Key) -> anyhow::Result<Action> {
        let job = self.jobs.get(key);
        let Some(job) = job.filter(|job| job.metadata.deletion_timestamp.is_none()) else {
            // If another job waits for a permission, its next pass closes the gate again.
            self.templates.gate.open();
            return Ok(Action::await_change());
        };
        let now = Timestamp::now();
        if is_finished(&job) {
            return self.delete_when_due(&job, now).await;
        }
        let Some(config) = self.config.current() else {
            return Ok(Action::await_change());
        };

        let old = job.status.clone().unwrap_or_default();
        let mut pass = Pass {
            reconciler: self,
            job: &job,
            config: &config,
            now,
            status: old.clone(),
            next_pass: None,
            overdue_pods: Vec::new(),
        };
        if pass.advance().await? == Advance::AwaitsTemplate {
            return Ok(Action::requeue(RETRY));
        }

        let status = &pass.status;
        // This comes first, since a finished job may be deleted at once.
        withdrawn::report(&self.process, &self.templates.withdrawals, &job, status).await?;
        let api = Api::all(self.process.client.clone());
        if let Some(written) =
            write::status(&self.process, &api, &*job, job.status.as_ref(), status).await?
        {
            self.jobs.wrote(written, |job| job);
        }
        self.counters.count(&old, status, now);
        for name in &pass.overdue_pods {
            // If this fails, the kubelet has the same deadline, and the pod goes with its job at
            // the latest.
            if let Err(error) = self.pod_api().delete(name, &DeleteParams::default()).await {
                tracing::warn!("cannot stop the pod {name}: {}", describe(&error));
            }
        }
        if let Some(event) = final_event(status) {
            event.publish(&self.process, &job.object_ref(&())).await;
        }
        Ok(Action::requeue_if_some(pass.next_pass))
    }

    async fn delete_when_due(&self, job: &ImageJob, now: Timestamp) -> anyhow::Result<Action> {
        let status = job.status.as_ref();
        let Some(Time(due)) = status.and_then(|status| status.delete_after.clone()) else {
            return Ok(Action::await_change());
        };
        if due <= now && self.is_reported(job) {
            write::delete(&Api::all(self.process.client.clone()), job).await?;
        }
        Ok(Action::requeue_if_some(
            now.duration_until(due).try_into().ok(),
        ))
    }

    /// Whether a finished job can go without its list losing the result.
    fn is_reported(&self, job: &ImageJob) -> bool {
        let Some(list) = cause::list_of(&self.lists, job) else {
            return true;
        };
        let reported = list
            .status
            .as_ref()
            .and_then(|status| status.completed_generation);
        reported >= cause::generation(job)
    }

    fn pod_api(&self) -> Api<PodObject> {
        Api::namespaced(self.process.client.clone(), &self.process.namespace)
    }
}

fn final_event(status: &ImageJobStatus) -> Option<Event> {
    let message = &conditions::find(&status.conditions, READY)?.message;
    match status.phase.as_str() {
        phase::FAILED => Some(Event::warning("Failed", message)),
        phase::COMPLETED => Some(Event::normal("Completed", message)),
        _ => None,
    }
}

#[derive(PartialEq)]
enum Advance {
    Done,
    /// The job is so new that its PodTemplate may still come. Nothing is written yet.
    AwaitsTemplate,
}

struct Pass<'a> {
    reconciler: &'a JobReconciler,
    job: &'a ImageJob,
    config: &'a Config,
    now: Timestamp,
    status: ImageJobStatus,
    next_pass: Option<Duration>,
    /// The pods of nodes that have been given up on.
    overdue_pods: Vec<String>,
}

impl Pass<'_> {
    fn come_back_within(&mut self, delay: Duration) {
        self.next_pass = Some(self.next_pass.map_or(delay, |earlier| earlier.min(delay)));
    }

    async fn advance(&mut self) -> anyhow::Result<Advance> {
        let settings = &self.config.manager.image_job;
        let is_new = !results::has_started(self.job);
        if is_new {
            let nodes = self.reconciler.nodes.values();
            self.status = results::start(nodes.iter().map(|node| node.id()).collect(), self.now);
        }
        self.collect_results().await?;

        if is_new || !self.status.waiting.is_empty() {
            match self.reconciler.templates.of(self.job, self.config).await? {
                Template::Found(template) => self.launch(&template).await?,
                Template::Missing(_) if self.is_within_grace() => {
                    return Ok(Advance::AwaitsTemplate);
                }
                Template::Missing(why) => {
                    for id in mem::take(&mut self.status.waiting) {
                        self.settle(&id, node_report("NoTemplate", &why));
                    }
                    if is_new {
                        results::abandon(&mut self.status, &why, settings, self.now);
                        return Ok(Advance::Done);
                    }
                }
            }
        }
        results::conclude(&mut self.status, settings, self.now);
        Ok(Advance::Done)
    }

    fn is_within_grace(&self) -> bool {
        let created = self.job.creation_timestamp();
        created.is_some_and(|Time(created)| self.now < created + TEMPLATE_GRACE)
    }

    fn settle(&mut self, id: &str, report: NodeReport) {
        let node = self.reconciler.nodes.find(&id.into()).pop();
        let name = node.as_ref().map_or(id, |node| &node.name);
        results::settle(&mut self.status, name, report);
    }

    fn watched_pod(&self, id: &str) -> Option<Arc<AgentPod>> {
        let key = Key::new(&self.reconciler.process.namespace, &pod::name(self.job, id));
        self.reconciler.pods.get(&key)
    }

    /// A pod that the watch has not shown may be too new for it, so the API server is asked.
    async fn pod(&self, id: &str) -> kube::Result<Option<Arc<AgentPod>>> {
        if let Some(pod) = self.watched_pod(id) {
            return Ok(Some(pod));
        }
        let found = self
            .reconciler
            .pod_api()
            .get_opt(&pod::name(self.job, id))
            .await?;
        Ok(found.and_then(AgentPod::new).map(Arc::new))
    }

    async fn collect_results(&mut self) -> kube::Result<()> {
        let mut started = mem::take(&mut self.status.running);
        // A node that is listed as waiting has a pod if a leader stopped before it wrote the
        // results.
        for id in mem::take(&mut self.status.waiting) {
            match self.watched_pod(&id) {
                Some(_) => started.push(id),
                None => self.status.waiting.push(id),
            }
        }

        for id in started {
            let pod = self.pod(&id).await?;
            let report = match pod.as_ref().map(|pod| pod.progress(self.now)) {
                Some(Progress::Ended(report)) => *report,
                _ if !self.reconciler.nodes.contains(&id) => node_deleted(),
                None => node_report("PodDeleted", "its pod was deleted before it ended"),
                Some(Progress::Running { deadline }) => {
                    self.come_back_within(self.now.duration_until(deadline).unsigned_abs());
                    self.status.running.push(id);
                    continue;
                }
            };
            if pod.is_some_and(|pod| !pod.has_ended()) {
                self.overdue_pods.push(pod::name(self.job, &id));
            }
            self.settle(&id, report);
        }
        Ok(())
    }

    async fn launch(&mut self, template: &serde_json::Value) -> anyhow::Result<()> {
        let launcher = &self.reconciler.launcher;
        let launches = launcher
            .launch(self.job, &self.status, self.config, template)
            .await?;
        self.status.waiting.clear();
        for (id, launch) in launches {
            match launch {
                Launch::NotYet => self.status.waiting.push(id),
                Launch::Never(report) => self.settle(&id, *report),
                Launch::Started => {
                    self.status.running.push(id);
                    self.come_back_within(RETRY);
                }
                Launch::Failed => {
                    self.status.waiting.push(id);
                    self.come_back_within(RETRY);
                }
                Launch::Refused(why) => {
                    // Its slot is free for another node.
                    self.settle(&id, node_report("PodRefused", &why));
                    self.come_back_within(RETRY);
                }
            }
        }
        Ok(())
    }
}
