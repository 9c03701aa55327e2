//! Starts the pods of the waiting nodes whose turn it is, and that have room for one.

use std::{
    collections::HashSet,
    sync::Arc,
    time::{Duration, Instant},
};

use controller_kit::{API_REQUESTS_AT_ONCE, Process, describe, has_code, watch::Cache};
use futures::{StreamExt, stream};
use kube::{api::PostParams, core::Request};
use kuik_core::api::eraser::{ImageJob, ImageJobStatus, NodeReport};
use parking_lot::Mutex;
use serde::de::IgnoredAny;
use serde_json::Value;

use super::{
    config::Config,
    outcome::{node_deleted, node_report},
    placement::{Access, Node, Nodes},
    pod,
    results::{self, FILTERED},
    room::{self, Demand, Requested},
};

/// How long a running job goes on with one listing of what other pods have requested.
const REQUESTED_REUSE: Duration = Duration::from_secs(60);

pub struct Launcher {
    process: Process,
    jobs: Cache<ImageJob>,
    nodes: Nodes,
    last_listing: Mutex<Option<Listing>>,
}

struct Listing {
    made_at: Instant,
    requested: Arc<Requested>,
}

/// What has become of a waiting node.
pub enum Launch {
    /// It is not its turn.
    NotYet,
    /// It gets no pod, and this is its result.
    Never(Box<NodeReport>),
    Started,
    /// Its pod could not be created, but a retry may work.
    Failed,
    /// The API server has refused its pod, with these words.
    Refused(String),
}

/// A node whose pod is about to be created.
struct Start {
    id: String,
    node: Arc<Node>,
    access: Access,
}

impl Launcher {
    pub fn new(process: Process, jobs: Cache<ImageJob>, nodes: Nodes) -> Self {
        Self {
            process,
            jobs,
            nodes,
            last_listing: Mutex::default(),
        }
    }

    /// Tells what has become of each node that `status` lists as waiting.
    pub async fn launch(
        &self,
        job: &ImageJob,
        status: &ImageJobStatus,
        config: &Config,
        template: &Value,
    ) -> anyhow::Result<Vec<(String, Launch)>> {
        let busy = self.busy_in_other_jobs(job);
        let free_slots = match config.manager.image_job.max_concurrent_nodes {
            0 => usize::MAX,
            limit => limit.saturating_sub(busy.len() + status.running.len()),
        };
        let demand = serde_json::from_value::<Demand>(template["spec"].clone())?.total();
        let requested = self.requested(job).await?;

        let mut launches = Vec::new();
        let mut starts = Vec::new();
        for id in status.waiting.iter().cloned() {
            let (node, access) = match self.reachable(&id, config) {
                Ok(reachable) => reachable,
                Err(report) => {
                    launches.push((id, Launch::Never(report)));
                    continue;
                }
            };
            let taken = requested.get(&node.name).copied().unwrap_or_default();
            if busy.contains(&id) || starts.len() >= free_slots {
                launches.push((id, Launch::NotYet));
            } else if let Some(resource) = demand.shortage(taken, node.allocatable) {
                let message = format!("the node has too little left of: {resource}");
                launches.push((
                    id,
                    Launch::Never(node_report("DoesNotFit", &message).into()),
                ));
            } else {
                starts.push(Start { id, node, access });
            }
        }

        let creations = stream::iter(starts).map(|Start { id, node, access }| async move {
            let pod = pod::for_node(template, job, &node, &access, config);
            let launch = self.create(&id, pod).await;
            (id, launch)
        });
        let created: Vec<_> = creations
            .buffer_unordered(API_REQUESTS_AT_ONCE)
            .collect()
            .await;
        launches.extend(created);
        Ok(launches)
    }

    fn busy_in_other_jobs(&self, job: &ImageJob) -> HashSet<String> {
        let mut busy = HashSet::new();
        for other in self.jobs.values() {
            if other.metadata.uid != job.metadata.uid
                && let Some(status) = &other.status
            {
                busy.extend(status.running.iter().cloned());
            }
        }
        busy
    }

    /// The node and how its runtime is reached, or else the result of a node that gets no pod.
    fn reachable(
        &self,
        id: &String,
        config: &Config,
    ) -> Result<(Arc<Node>, Access), Box<NodeReport>> {
        let node = self.nodes.find(id).pop().ok_or_else(node_deleted)?;
        if !node.is_selected(config) {
            return Err(node_report(FILTERED, "").into());
        }
        match node.access(config) {
            Ok(access) => Ok((node, access)),
            Err(why) => Err(node_report(why.reason, &why.message).into()),
        }
    }

    /// What other pods have requested. Each new job lists that anew.
    async fn requested(&self, job: &ImageJob) -> kube::Result<Arc<Requested>> {
        if results::has_started(job)
            && let Some(listing) = &*self.last_listing.lock()
            && listing.made_at.elapsed() < REQUESTED_REUSE
        {
            return Ok(listing.requested.clone());
        }
        let requested = Arc::new(room::requested(&self.process.client).await?);
        *self.last_listing.lock() = Some(Listing {
            made_at: Instant::now(),
            requested: requested.clone(),
        });
        Ok(requested)
    }

    async fn create(&self, id: &str, pod: Value) -> Launch {
        match self.post(pod).await {
            Ok(_) => Launch::Started,
            // An earlier pass has created it.
            Err(error) if has_code(&error, 409) => Launch::Started,
            Err(error) if [400, 403, 422].iter().any(|code| has_code(&error, *code)) => {
                Launch::Refused(describe(&error))
            }
            Err(error) => {
                tracing::warn!("cannot create the pod for {id}: {}", describe(&error));
                Launch::Failed
            }
        }
    }

    /// Sends the pod as JSON, so that no field of a user's template is lost on the way.
    async fn post(&self, pod: Value) -> kube::Result<IgnoredAny> {
        let url = format!("/api/v1/namespaces/{}/pods", self.process.namespace);
        let request = Request::new(url)
            .create(&PostParams::default(), pod.to_string().into_bytes())
            .map_err(kube::Error::BuildRequest)?;
        self.process.client.request(request).await
    }
}
