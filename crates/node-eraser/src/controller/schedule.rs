//! Starts a job at each interval, and for each new configuration if that says so.

use std::{collections::BTreeMap, sync::Arc};

use controller_kit::{Process, queue::Action, watch::Cache};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::{Api, api::PostParams};
use kuik_core::api::eraser::ImageJob;

use super::{cause, config_file::ConfigFile, results::is_finished};

/// The ConfigMap that remembers the last scheduled run, for the next leader too.
const RECORD_NAME: &str = "kuik-node-eraser-schedule";
const LAST_RUN: &str = "last";
const FINGERPRINT: &str = "configuration";

pub struct Scheduler {
    pub process: Process,
    pub config: Arc<ConfigFile>,
    pub jobs: Cache<ImageJob>,
}

impl Scheduler {
    pub async fn reconcile(&self) -> anyhow::Result<Action> {
        let Some(config) = self.config.current() else {
            return Ok(Action::await_change());
        };
        if !config.components.collector.is_enabled() || self.has_running_job() {
            return Ok(Action::await_change());
        }

        let now = Timestamp::now();
        let stored = self.api().get_opt(RECORD_NAME).await?;
        let field = |key: &str| stored.as_ref()?.data.as_ref()?.get(key);
        let last_run: Option<Timestamp> = field(LAST_RUN).and_then(|time| time.parse().ok());
        let fingerprint = config.fingerprint.clone().unwrap_or_default();
        let scheduling = &config.manager.scheduling;
        let next_after = |run: Timestamp| run.checked_add(scheduling.repeat_interval.0).ok();

        let is_due = last_run.and_then(next_after).is_some_and(|due| due <= now);
        let is_new_config = field(FINGERPRINT) != Some(&fingerprint);
        let last_run = if is_due || (is_new_config && scheduling.begin_immediately) {
            let job = cause::job_for_schedule(last_run, &fingerprint);
            cause::create(&self.process.client, &job).await?;
            now
        } else {
            // If there has been no run, the first interval starts now.
            last_run.unwrap_or(now)
        };

        self.save(stored, last_run, fingerprint).await?;
        let delay = next_after(last_run).map(|due| now.duration_until(due).unsigned_abs());
        Ok(Action::requeue_if_some(delay))
    }

    fn has_running_job(&self) -> bool {
        let jobs = self.jobs.values();
        jobs.iter()
            .any(|job| cause::is_scheduled(job) && !is_finished(job))
    }

    fn api(&self) -> Api<ConfigMap> {
        Api::namespaced(self.process.client.clone(), &self.process.namespace)
    }

    async fn save(
        &self,
        stored: Option<ConfigMap>,
        last_run: Timestamp,
        fingerprint: String,
    ) -> kube::Result<()> {
        let mut record = stored.clone().unwrap_or_default();
        record.metadata.name = Some(RECORD_NAME.into());
        record.data = Some(BTreeMap::from([
            (LAST_RUN.into(), last_run.to_string()),
            (FINGERPRINT.into(), fingerprint),
        ]));
        let params = PostParams::default();
        if stored.is_none() {
            self.api().create(&params, &record).await?;
        } else if stored.as_ref() != Some(&record) {
            self.api().replace(RECORD_NAME, &params, &record).await?;
        }
        Ok(())
    }
}
