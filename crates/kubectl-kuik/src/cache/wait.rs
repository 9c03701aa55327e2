//! The end of a command that has changed CachedImages: `--wait`, and a line for each object.

use std::time::{Duration, Instant};

use kube::ResourceExt;
use kuik_core::{
    api::{
        cache::{CachedImage, FORCE_UPDATE_ANNOTATION, NAMESPACE_LIMIT, UP_TO_DATE},
        pull_ahead::{OWN_REQUEST, PullAheadState, PullAheadStatus},
    },
    conditions::{self, READY},
};
use serde::Serialize;
use serde_json::json;
use withdrawals::WITHDRAWN;

use crate::{
    cluster::Cluster,
    flags::Wait,
    output::{self, Finding, printable},
};

const POLL_INTERVAL: Duration = Duration::from_millis(250);

/// After a fill has failed for one of these reasons, its retries are not worth waiting for.
const LASTING_REASONS: [&str; 8] = [
    "NotFound",
    "Unauthorized",
    "NoPlatform",
    "InvalidImage",
    "TooLarge",
    "StoreFull",
    NAMESPACE_LIMIT,
    WITHDRAWN,
];

/// What `--wait` waits for.
#[derive(Clone, Copy, PartialEq)]
pub enum Goal {
    /// The cache has seen the edit.
    Observed,
    /// The image is ready, or has failed for a lasting reason.
    Cached,
    /// The image is ready. A failure is that of a fill before the import, and does not count.
    Imported,
    /// The chosen nodes have the image, or it has failed on one.
    Warmed,
    /// Upstream has been asked again.
    Refreshed,
}

/// How far the cache has come towards a goal.
enum Progress {
    AtWork,
    Done,
    Failed(String),
}

/// How one object has fared.
#[derive(Serialize)]
pub struct Outcome {
    name: String,
    image: String,
    result: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<String>,
}

impl Outcome {
    pub fn new(name: String, image: &str, result: &'static str) -> Self {
        Self {
            name,
            image: image.into(),
            result,
            error: None,
        }
    }

    pub fn fail(&mut self, why: String) {
        self.result = "failed";
        self.error = Some(why);
    }

    fn line(&self) -> String {
        let object = format!("cachedimage.kuik.enix.io/{}", self.name);
        match &self.error {
            Some(why) => format!("{object} {}: {}\n", self.result, printable(why)),
            None => format!("{object} {}\n", self.result),
        }
    }
}

/// Waits if that was asked for, and prints how each object has fared.
pub async fn finish(
    cluster: &Cluster,
    mut outcomes: Vec<Outcome>,
    goal: Goal,
    flags: &Wait,
) -> anyhow::Result<Finding> {
    if flags.wait {
        wait_for_all(cluster, &mut outcomes, goal, flags.timeout).await?;
    }
    let for_people = |_| outcomes.iter().map(Outcome::line).collect();
    output::show(cluster.format, &json!({"items": outcomes}), for_people)?;
    Ok(Finding::fine_if(
        outcomes.iter().all(|outcome| outcome.error.is_none()),
    ))
}

/// The timeout is for all objects together.
async fn wait_for_all(
    cluster: &Cluster,
    outcomes: &mut [Outcome],
    goal: Goal,
    timeout: Duration,
) -> kube::Result<()> {
    let api = cluster.everywhere::<CachedImage>();
    let started = Instant::now();
    let bar = output::count_progress("waiting for the cache", outcomes.len());
    for outcome in outcomes
        .iter_mut()
        .filter(|outcome| outcome.error.is_none())
    {
        loop {
            let object = api.get(&outcome.name).await?;
            match progress(&object, goal) {
                Progress::AtWork if started.elapsed() < timeout => {
                    tokio::time::sleep(POLL_INTERVAL).await;
                    continue;
                }
                Progress::AtWork => {
                    let pulling = own_request(&object).map(|request| request.message.as_str());
                    let why = object
                        .failure()
                        .or(pulling)
                        .unwrap_or("it is still at work");
                    outcome.fail(format!("not done in {timeout:?}: {why}"));
                }
                Progress::Failed(why) => outcome.fail(why),
                Progress::Done => {}
            }
            break;
        }
        bar.inc(1);
    }
    Ok(())
}

fn own_request(object: &CachedImage) -> Option<&PullAheadStatus> {
    object.status.as_ref()?.pull_ahead.get(OWN_REQUEST)
}

fn progress(object: &CachedImage, goal: Goal) -> Progress {
    let Some(status) = &object.status else {
        return Progress::AtWork;
    };
    if status.observed_generation != object.metadata.generation {
        return Progress::AtWork;
    }
    let not_ready = conditions::find_false(&status.conditions, READY);
    match goal {
        Goal::Observed => Progress::Done,
        Goal::Cached | Goal::Imported if object.is_ready() => Progress::Done,
        Goal::Imported => Progress::AtWork,
        Goal::Warmed if object.is_ready() => match own_request(object) {
            Some(request) if request.state == PullAheadState::Failed => {
                Progress::Failed(request.message.clone())
            }
            Some(request) if request.nodes == 0 => {
                Progress::Failed("no node matches --nodes yet".into())
            }
            Some(request) if request.state == PullAheadState::Done => Progress::Done,
            _ => Progress::AtWork,
        },
        Goal::Cached | Goal::Warmed => match not_ready {
            Some(failed) if LASTING_REASONS.contains(&failed.reason.as_str()) => {
                Progress::Failed(failed.message.clone())
            }
            _ => Progress::AtWork,
        },
        // The cache removes the annotation once it has asked upstream.
        Goal::Refreshed if object.annotations().contains_key(FORCE_UPDATE_ANNOTATION) => {
            Progress::AtWork
        }
        Goal::Refreshed => {
            match not_ready.or(conditions::find_false(&status.conditions, UP_TO_DATE)) {
                Some(failed) => Progress::Failed(failed.message.clone()),
                None => Progress::Done,
            }
        }
    }
}
