//! One pass over an ImageList: start a job for its generation, and report how the last one went.

use std::sync::Arc;

use anyhow::ensure;
use controller_kit::{
    Process,
    events::Event,
    queue::{Action, Queue},
    watch::{Cache, Key},
    write,
};
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::{Api, Resource, ResourceExt, api::ListParams};
use kuik_core::{
    api::eraser::{ImageJob, ImageList, ImageListSpec, ImageListStatus, Tally, phase},
    conditions::{self, Conditions, READY},
};

use super::{cause, results::is_finished};
use crate::{names::Names, task};

const MAX_LIST_BYTES: usize = 100 << 10;
const INVALID_SPEC: &str = "InvalidSpec";
const CANCELLED: &str = "Cancelled";

pub struct ListReconciler {
    pub process: Process,
    pub lists: Cache<ImageList>,
    pub jobs: Cache<ImageJob>,
    pub job_queue: Queue<Key>,
}

struct Plan {
    status: ImageListStatus,
    starts_job: bool,
}

impl ListReconciler {
    pub async fn reconcile(&self, key: &Key) -> anyhow::Result<Action> {
        let process = &self.process;
        let list = self.lists.get(key);
        let Some(list) = list.filter(|list| list.metadata.deletion_timestamp.is_none()) else {
            return Ok(Action::await_change());
        };
        let mut jobs = self.jobs.values();
        jobs.retain(|job| cause::is_of_list(job, &list));
        if has_lost_its_job(&list, &jobs) {
            // The watch may not yet have shown a job that was just created.
            jobs.extend(self.current_job(&list).await?);
        }

        let Plan { status, starts_job } = plan(&list, &jobs, Timestamp::now());
        if starts_job {
            cause::create(&process.client, &cause::job_for_list(&list)).await?;
        }
        let api = Api::all(process.client.clone());
        if let Some(written) =
            write::status(process, &api, &*list, list.status.as_ref(), &status).await?
        {
            self.lists.wrote(written, |list| list);
            if let Some(ready) = conditions::find(&status.conditions, READY)
                && ready.reason == INVALID_SPEC
            {
                let event = Event::warning(INVALID_SPEC, &ready.message);
                event.publish(process, &list.object_ref(&())).await;
            }
        }

        // A finished job is not deleted before the list has its result, which it has now.
        for job in jobs.iter().filter(|job| is_finished(job)) {
            self.job_queue.push(Key::of(&**job));
        }
        Ok(Action::await_change())
    }

    /// The job for the list's generation, as the API server has it.
    async fn current_job(&self, list: &ImageList) -> kube::Result<Option<Arc<ImageJob>>> {
        let name = cause::job_for_list(list).name_any();
        // The controller may list jobs, but not get one.
        let named = ListParams::default().fields(&format!("metadata.name={name}"));
        let mut found = Api::<ImageJob>::all(self.process.client.clone())
            .list(&named)
            .await?;
        Ok(found.items.pop().map(Arc::new))
    }
}

fn has_current_job(list: &ImageList, jobs: &[Arc<ImageJob>]) -> bool {
    jobs.iter()
        .any(|job| cause::generation(job) == list.metadata.generation)
}

/// Whether the list's generation was given a job, which is gone without a result.
fn has_lost_its_job(list: &ImageList, jobs: &[Arc<ImageJob>]) -> bool {
    let generation = list.metadata.generation;
    let Some(status) = &list.status else {
        return false;
    };
    status.started_generation == generation
        && status.completed_generation != generation
        && !has_current_job(list, jobs)
}

fn removed_in_words(tally: &Tally) -> String {
    if tally.dry_run {
        format!("would remove {}", tally.images_removed)
    } else {
        tally.images_removed.to_string()
    }
}

fn validate(spec: &ImageListSpec) -> anyhow::Result<()> {
    ensure!(
        task::json_len(&spec.images) <= MAX_LIST_BYTES,
        "spec.images passes the limit of {} KiB; split the list",
        MAX_LIST_BYTES >> 10
    );
    Names::parse("spec.images", &spec.images)?;
    Ok(())
}

fn plan(list: &ImageList, jobs: &[Arc<ImageJob>], now: Timestamp) -> Plan {
    let old = list.status.clone().unwrap_or_default();
    let generation = list.metadata.generation;
    let mut status = ImageListStatus {
        observed_generation: generation,
        ..old.clone()
    };

    let unreported = jobs
        .iter()
        .filter(|job| is_finished(job) && cause::generation(job) > old.completed_generation);
    let newest = unreported.max_by_key(|job| cause::generation(job));
    let ended = newest.and_then(|job| job.status.as_ref());
    if let (Some(job), Some(ended)) = (newest, ended) {
        status.success = ended.succeeded;
        status.failed = ended.failed;
        status.skipped = ended.skipped;
        status.timestamp = Some(Time(now));
        status.report = ended.report.clone();
        status.removed = removed_in_words(&ended.report.tally);
        status.completed_generation = cause::generation(job);
    }

    let conditions = Conditions::after(&old.conditions, generation, now);
    let mut starts_job = false;
    if let Err(why) = validate(&list.spec) {
        status.conditions = conditions.stalled(INVALID_SPEC, &why.to_string()).build();
    } else if has_lost_its_job(list, jobs) {
        let message = "its job was deleted before it ended; edit the list to run it again";
        status = ImageListStatus {
            timestamp: Some(Time(now)),
            observed_generation: generation,
            started_generation: generation,
            completed_generation: generation,
            conditions: conditions.stalled(CANCELLED, message).build(),
            ..ImageListStatus::default()
        };
    } else if status.completed_generation != generation {
        status.conditions = conditions
            .progressing(phase::RUNNING, "a job is running")
            .build();
        starts_job = jobs.iter().all(|job| is_finished(job));
        if starts_job || has_current_job(list, jobs) {
            status.started_generation = generation;
        }
    } else if let Some(ended) = ended {
        let message = conditions::find(&ended.conditions, READY).map_or("", |ready| &ready.message);
        status.conditions = if ended.phase == phase::COMPLETED {
            conditions.ready(phase::COMPLETED, message).build()
        } else {
            conditions.stalled(phase::FAILED, message).build()
        };
    }
    Plan { status, starts_job }
}
