//! Why a job exists: for one generation of an ImageList, one run of the schedule, or some withdrawals.
//!
//! A job's name follows from its cause, so a leader that starts over cannot make a second one.

use std::sync::Arc;

use controller_kit::{
    has_code,
    watch::{Cache, Key},
};
use jiff::Timestamp;
use kube::{Api, Client, Resource, ResourceExt, api::PostParams};
use kuik_core::{
    Digest,
    api::eraser::{ImageJob, ImageJobSpec, ImageList, TYPE_LABEL},
    names::{MAX_LABEL_LEN, with_hash},
};

/// On a job: `schedule`, `withdrawals`, or the generation of the list that owns it.
const CAUSE_ANNOTATION: &str = "eraser.sh/cause";
const SCHEDULE: &str = "schedule";
const WITHDRAWALS: &str = "withdrawals";
/// On a job for withdrawals: their digests, with commas between them.
const DIGESTS_ANNOTATION: &str = "eraser.sh/withdrawn";

pub fn job_for_list(list: &ImageList) -> ImageJob {
    let generation = list.metadata.generation.unwrap_or_default().to_string();
    let identity = format!("{} {generation}", list.uid().unwrap_or_default());
    let name = with_hash(&list.name_any(), &identity, MAX_LABEL_LEN);
    let mut job = new_job(&name, "manual", generation);
    job.metadata.owner_references = Some(list.owner_ref(&()).into_iter().collect());
    job
}

/// The job that follows the scheduled run at `last`, under the configuration with this fingerprint.
pub fn job_for_schedule(last: Option<Timestamp>, fingerprint: &str) -> ImageJob {
    let name = with_hash(
        "collector",
        &format!("{last:?} {fingerprint}"),
        MAX_LABEL_LEN,
    );
    new_job(&name, "collector", SCHEDULE.into())
}

/// A job that removes withdrawn digests. A second one would do no harm, so its name is always new.
pub fn job_for_withdrawals(digests: &[Digest], now: Timestamp) -> ImageJob {
    let name = with_hash("withdrawn", &now.to_string(), MAX_LABEL_LEN);
    let mut job = new_job(&name, "manual", WITHDRAWALS.into());
    let digests: Vec<_> = digests.iter().map(Digest::as_str).collect();
    job.annotations_mut()
        .insert(DIGESTS_ANNOTATION.into(), digests.join(","));
    job
}

/// The digests that a job is to remove, if it is one for withdrawals.
pub fn withdrawn_digests(job: &ImageJob) -> Option<Vec<Digest>> {
    let digests = job.annotations().get(DIGESTS_ANNOTATION)?.split(',');
    Some(digests.filter_map(|digest| digest.parse().ok()).collect())
}

fn new_job(name: &str, job_type: &str, cause: String) -> ImageJob {
    let mut job = ImageJob::new(name, ImageJobSpec {});
    job.labels_mut().insert(TYPE_LABEL.into(), job_type.into());
    job.annotations_mut().insert(CAUSE_ANNOTATION.into(), cause);
    job
}

/// Creates the job, unless it exists.
pub async fn create(client: &Client, job: &ImageJob) -> kube::Result<()> {
    match Api::all(client.clone())
        .create(&PostParams::default(), job)
        .await
    {
        Err(error) if !has_code(&error, 409) => Err(error),
        _ => Ok(()),
    }
}

pub fn is_scheduled(job: &ImageJob) -> bool {
    job.annotations()
        .get(CAUSE_ANNOTATION)
        .is_some_and(|cause| cause == SCHEDULE)
}

/// The generation of the list that the job runs for.
pub fn generation(job: &ImageJob) -> Option<i64> {
    job.annotations().get(CAUSE_ANNOTATION)?.parse().ok()
}

pub fn list_key(job: &ImageJob) -> Option<Key> {
    let mut owners = job.owner_references().iter();
    let list = owners.find(|owner| owner.kind == "ImageList")?;
    Some(Key::global(&list.name))
}

/// Whether this very list owns the job, and not an earlier one of its name.
pub fn is_of_list(job: &ImageJob, list: &ImageList) -> bool {
    let mut owners = job.owner_references().iter();
    owners.any(|owner| Some(&owner.uid) == list.metadata.uid.as_ref())
}

pub fn list_of(lists: &Cache<ImageList>, job: &ImageJob) -> Option<Arc<ImageList>> {
    lists
        .get(&list_key(job)?)
        .filter(|list| is_of_list(job, list))
}
