//! Gives a switched workload its original image again, once that has been available for as long as
//! `switchBackAfter` says.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use controller_kit::queue::Action;
use jiff::Timestamp;
use kuik_core::{ImageRef, api::failover::Strategy};
use parking_lot::Mutex;

use super::{
    backoff,
    workload::{SwitchedWorkloads, Templates},
};
use crate::{
    history::{self, ContainerHistory},
    probe::Prober,
    source::{Source, Sources},
    status::switch_log::SwitchLog,
    usage::workload_key::WorkloadKey,
};

/// By container: since when its original image has answered every probe.
type AvailableSince = HashMap<String, Instant>;

pub struct SwitchBack {
    pub first_backoff: Duration,
    pub workloads: SwitchedWorkloads,
    pub sources: Sources,
    pub prober: Arc<Prober>,
    pub templates: Templates,
    pub switch_log: Arc<SwitchLog>,
    /// A restart begins anew, and so does a pass that fails.
    pub available_since: Mutex<HashMap<WorkloadKey, AvailableSince>>,
}

/// A source that asks for a container to be switched back.
struct SwitchBackRequest {
    source: Arc<Source>,
    original: ImageRef,
    after: Duration,
}

impl SwitchBack {
    pub async fn reconcile(&self, key: &WorkloadKey) -> anyhow::Result<Action> {
        let namespace = key.key.namespace();
        let mut available_since = self.available_since.lock().remove(key).unwrap_or_default();
        let Some(switched) = self.workloads.get(key) else {
            return Ok(Action::await_change());
        };
        let mut histories = switched.journal.containers.values();
        if !histories.any(|history| self.request_for(namespace, history).is_some()) {
            return Ok(Action::await_change());
        }
        let owner = key.owner(&switched.uid);
        let Some(workload) = self.templates.read(&owner, namespace).await? else {
            return Ok(Action::await_change());
        };

        // A write changes the workload's version, so a pass makes one at most.
        let identity = Some(Arc::new(workload.template.pull_identity(namespace)));
        for (container, history) in workload.journal().containers {
            let Some(request) = self.request_for(namespace, &history) else {
                continue;
            };
            let remaining = workload.journal().without(&container);
            let is_ours = |image: &&str| *image != history.original && history.ends_at(image);
            let Some(image) = workload.image_of(&container).filter(is_ours) else {
                // Someone has changed the image since, and it is theirs now.
                self.templates.set_journal(&workload, &remaining).await?;
                break;
            };

            let max_age = self.prober.interval / 2;
            let check = self
                .prober
                .check_pullable(&request.original, None, &identity, max_age);
            if let Err(refusal) = check.await {
                tracing::debug!("{} is not back yet: {refusal}", request.original);
                available_since.remove(&container);
                continue;
            }
            let since = available_since
                .entry(container.clone())
                .or_insert_with(Instant::now);
            let now = Timestamp::now();
            let target = history::target(&owner, namespace, &container);
            let switches = self.switch_log.switches_of(&request.source, &target);
            let is_cooling = backoff::next_switch(&switches, self.first_backoff) > Some(now);
            if since.elapsed() < request.after || is_cooling {
                continue;
            }

            let switch = history::switch(target, image, &history.original, now);
            self.templates
                .switch(&workload, &switch, &remaining)
                .await?;
            self.switch_log.record(&request.source, &switch);
            available_since.remove(&container);
            break;
        }
        self.available_since
            .lock()
            .insert(key.clone(), available_since);
        Ok(Action::requeue(self.prober.interval))
    }

    fn request_for(
        &self,
        namespace: &str,
        history: &ContainerHistory,
    ) -> Option<SwitchBackRequest> {
        let original: ImageRef = history.original.parse().ok()?;
        let source = self.sources.deciding(namespace, original.repo())?;
        if source.spec.strategy != Strategy::Workload {
            return None;
        }
        Some(SwitchBackRequest {
            after: source.switch_back_after?,
            original,
            source,
        })
    }
}
