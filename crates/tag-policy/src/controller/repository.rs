//! One pass over an ImageRepository: scan it if that is due, and report.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use controller_kit::{
    Process,
    metrics::{Counter, Labelled},
    queue::{Action, Queue},
    watch::{Cache, Key},
    write,
};
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kuik_core::{
    api::flux::{ImagePolicy, ImageRepository, ImageRepositoryStatus, ScanResult},
    failure::Failure,
    mirror_tags,
};
use tokio::time::timeout;

use super::{
    access::Connector,
    history::{ScanHistory, ScanRecord, Scanned},
    metrics::Durations,
    notify::Notifier,
    report::{self, Outcome},
    scan::{Scan, Scanner},
    settings::{self, SHORTEST_INTERVAL, Settings},
};

const KIND: &str = "ImageRepository";
/// After a restart, scans are spread over this much time for each repository, up to its interval.
const SPREAD_PER_REPOSITORY: Duration = Duration::from_millis(100);
/// The first scan of a new spec shows on the status as in progress once it has taken this long.
const SLOW_SCAN: Duration = Duration::from_secs(1);
const TAGS_ON_STATUS: usize = 10;

pub struct RepositoryReconciler {
    pub process: Process,
    pub repositories: Cache<ImageRepository>,
    /// Indexed by the repository that they refer to.
    pub policies: Cache<ImagePolicy, Key>,
    pub policy_queue: Queue<Key>,
    pub history: Arc<ScanHistory>,
    pub connector: Arc<Connector>,
    pub scanner: Scanner,
    pub notifier: Arc<Notifier>,
    pub durations: Durations,
    pub scans: Labelled<Counter, 1>,
}

impl RepositoryReconciler {
    pub async fn reconcile(&self, key: &Key) -> anyhow::Result<Action> {
        let Some(object) = self.repositories.get(key) else {
            self.history.remove(key);
            self.durations.forget(KIND, key);
            return Ok(Action::await_change());
        };
        if let Some(finalizers) = report::corrected_finalizers(&*object) {
            let api = report::api(&self.process, &*object);
            write::finalizers(&self.process, &api, &*object, finalizers).await?;
            return Ok(Action::await_change());
        }
        if object.spec.suspend || object.metadata.deletion_timestamp.is_some() {
            return Ok(Action::await_change());
        }

        let settings = Settings::new(&object.spec);
        let interval = settings
            .as_ref()
            .map_or(SHORTEST_INTERVAL, |settings| settings.interval);
        let old = object.status.clone().unwrap_or_default();
        let record = self
            .history
            .get_or_schedule(&object, self.first_delay(interval));
        // An edit or a request wants the tags as they are now.
        let since = if report::is_requested(&*object, &old.pass) {
            Timestamp::now()
        } else if record.due_in() == Some(Duration::ZERO) {
            oldest_usable_scan(record.scan_of(&object), interval)
        } else {
            return Ok(Action::requeue_if_some(record.due_in()));
        };

        let started = Instant::now();
        let mut stored = ImageRepository::clone(&object);
        let scanning = Box::pin(self.scan(&object, settings, since));
        let scanned = self.show_progress_if_slow(&mut stored, scanning).await?;
        let result = if scanned.is_ok() { "ok" } else { "error" };
        self.scans.get_or_create(&[("result", result.into())]).inc();

        let mut status = old.clone();
        let outcome: Outcome = match &scanned {
            Ok(scanned) => Ok(describe_scan(&mut status, &object, scanned)),
            Err(failure) => Err(failure.clone()),
        };
        status.pass = report::finished(&*object, &old.pass, &outcome);
        self.write_status(&mut stored, &status).await?;

        let action = self.remember(&object, record, scanned, interval);
        self.durations.observe(KIND, key, started.elapsed());
        if let Some(event) = report::event(&old.pass, &outcome) {
            self.notifier.publish(&*object, event).await;
        }
        Ok(action)
    }

    /// A random delay, so that a new leader does not ask the registries for everything at once.
    fn first_delay(&self, interval: Duration) -> Duration {
        let spread = SPREAD_PER_REPOSITORY * self.repositories.len() as u32;
        spread.min(interval).mul_f32(fastrand::f32())
    }

    /// Lists the tags, or takes them from another object's scan that began after `since`.
    async fn scan(
        &self,
        object: &ImageRepository,
        settings: Result<Settings, Failure>,
        since: Timestamp,
    ) -> Result<Scanned, Failure> {
        let Settings {
            repo,
            timeout: limit,
            ..
        } = settings?;
        let exclusions = settings::compile_exclusions(&object.spec)?;
        let failed = |why: String| {
            Failure::retrying(
                "ReadOperationFailed",
                format!("cannot list the tags of {repo}: {why}"),
            )
        };

        let listing = async {
            let connection = self.connector.connect(object, &repo).await?;
            let listed = self.scanner.scan(connection, since).await;
            listed.map_err(|error| failed(error.to_string()))
        };
        let Ok(listed) = timeout(limit, listing).await else {
            return Err(failed(format!(
                "it took longer than the timeout of {limit:?}"
            )));
        };
        let (mut scan, slot) = listed?;
        let is_excluded = |tag: &str| {
            mirror_tags::is_internal(tag) || exclusions.iter().any(|pattern| pattern.is_match(tag))
        };
        scan.tags = scan.tags.without(is_excluded);
        Ok(Scanned {
            repo,
            scan,
            _slot: slot,
        })
    }

    /// Waits for `scanning`. If that is slow and the spec is new, the status says so meanwhile.
    async fn show_progress_if_slow<T>(
        &self,
        object: &mut ImageRepository,
        mut scanning: impl Future<Output = T> + Unpin,
    ) -> kube::Result<T> {
        if let Ok(scanned) = timeout(SLOW_SCAN, &mut scanning).await {
            return Ok(scanned);
        }
        let mut status = object.status.clone().unwrap_or_default();
        if status.pass.observed_generation == object.metadata.generation {
            return Ok(scanning.await);
        }
        status.pass = report::in_progress(object, &status.pass, "scanning");
        let (written, scanned) = tokio::join!(self.write_status(object, &status), scanning);
        written?;
        Ok(scanned)
    }

    /// Writes the status, and brings `object` up to date for a further write.
    async fn write_status(
        &self,
        object: &mut ImageRepository,
        status: &ImageRepositoryStatus,
    ) -> kube::Result<()> {
        let api = report::api(&self.process, object);
        let old = object.status.as_ref();
        if let Some(written) = write::status(&self.process, &api, object, old, status).await? {
            self.repositories.wrote(written.clone(), |object| object);
            *object = written;
        }
        Ok(())
    }

    /// Records how the scan went, and tells the repository's policies if they have anything to
    /// learn.
    fn remember(
        &self,
        object: &ImageRepository,
        mut record: ScanRecord,
        scanned: Result<Scanned, Failure>,
        interval: Duration,
    ) -> Action {
        let tags_in = |record: &ScanRecord| Some(record.scan_of(object)?.tags.clone());
        let tags_before = tags_in(&record);
        match scanned {
            Ok(scanned) => record.succeeded(scanned, interval),
            Err(failure) => record.failed(&failure, interval),
        }
        // Policies that have no tags yet must hear of a failure too.
        let is_news = tags_before.is_none() || tags_before != tags_in(&record);
        let action = Action::requeue_if_some(record.due_in());

        let key = Key::of(object);
        self.history.set(key.clone(), record);
        if is_news {
            self.policy_queue.push_all(self.policies.find_keys(&key));
        }
        action
    }
}

/// Another object's scan will do if it began after our last one, and within the interval.
fn oldest_usable_scan(last: Option<&Scan>, interval: Duration) -> Timestamp {
    let interval_ago = Timestamp::now()
        .checked_sub(interval)
        .unwrap_or(Timestamp::MIN);
    match last {
        Some(last) => last.started.max(interval_ago),
        None => interval_ago,
    }
}

/// Puts a scan on the status, and gives the message for it.
fn describe_scan(
    status: &mut ImageRepositoryStatus,
    object: &ImageRepository,
    scanned: &Scanned,
) -> String {
    let Scanned { repo, scan, .. } = scanned;
    let count = scan.tags.iter().count();
    let revision = scan.tags.revision();
    let message = format!("successful scan: found {count} tags with checksum {revision}");

    // Flux spells Docker Hub's host as `index.docker.io`.
    let host_prefix = if repo.is_docker_hub() { "index." } else { "" };
    status.canonical_image_name = Some(format!("{host_prefix}{repo}"));
    status.observed_exclusion_list = settings::exclusions(&object.spec);
    status.last_scan_result = Some(ScanResult {
        tag_count: count as i64,
        scan_time: Some(Time(scan.started)),
        latest_tags: scan
            .tags
            .iter()
            .take(TAGS_ON_STATUS)
            .map(Into::into)
            .collect(),
        revision,
    });
    message
}
