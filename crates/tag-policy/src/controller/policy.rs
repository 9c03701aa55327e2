//! One pass over an ImagePolicy: choose a tag from the last scan, and report it.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::{Duration, Instant},
};

use controller_kit::{
    KeyedSemaphore, Process,
    queue::{Action, Queue, backoff},
    watch::{Cache, Key},
    write,
};
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kuik_core::{
    api::flux::{Caching, Chosen, ImagePolicy, ImagePolicyStatus, ImageRepository},
    duration,
    failure::{Failure, Remedy},
    text::some_of,
};
use parking_lot::Mutex;
use withdrawals::Withdrawals;

use super::{
    access::Connector,
    build_times::{self, Progress},
    caching::CacheLink,
    choose::{self, Shortlist, WithoutTags},
    history::ScanHistory,
    lookup::Lookup,
    metrics::Durations,
    notify::Notifier,
    report::{self, FIRST_RETRY, LONGEST_RETRY},
    scope::Scope,
    settings::{SHORTEST_INTERVAL, Settings},
};
use crate::{
    policy::{Policy, age::Sightings, dropped::Step},
    tags::Tags,
};

const KIND: &str = "ImagePolicy";

pub struct PolicyReconciler {
    pub process: Process,
    pub scope: Scope,
    pub no_cross_namespace_refs: bool,
    /// Indexed by the repository that they refer to.
    pub policies: Cache<ImagePolicy, Key>,
    pub repositories: Cache<ImageRepository>,
    pub namespace_labels: Cache<BTreeMap<String, String>>,
    pub repository_queue: Queue<Key>,
    pub history: Arc<ScanHistory>,
    pub connector: Arc<Connector>,
    pub per_registry: KeyedSemaphore<String>,
    pub cache: CacheLink,
    pub withdrawals: Withdrawals,
    pub notifier: Arc<Notifier>,
    pub durations: Durations,
    /// How often in a row each policy's requests to its registry have failed.
    pub failed_lookups: Mutex<HashMap<Key, u32>>,
}

impl PolicyReconciler {
    pub async fn reconcile(&self, key: &Key) -> anyhow::Result<Action> {
        let Some(object) = self.policies.get(key) else {
            self.failed_lookups.lock().remove(key);
            self.durations.forget(KIND, key);
            if self.cache.requested.contains(key) && self.scope.is_gone(key).await? {
                self.cache.release_all_but(key, &[]).await?;
            }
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

        let started = Instant::now();
        let old = object.status.clone().unwrap_or_default();
        let mut pass = Evaluation {
            reconciler: self,
            key,
            object: &object,
            status: old.clone(),
            next_pass: None,
            awaited: None,
        };
        let Some(outcome) = pass.evaluate().await.transpose() else {
            return Ok(Action::await_change());
        };
        let Evaluation {
            mut status,
            next_pass,
            awaited,
            ..
        } = pass;

        status.pass = report::finished(&*object, &old.pass, &outcome);
        let api = report::api(&self.process, &*object);
        if let Some(written) =
            write::status(&self.process, &api, &object, Some(&old), &status).await?
        {
            self.policies.wrote(written, |object| object);
        }
        self.durations.observe(KIND, key, started.elapsed());
        if let Some(event) = report::event(&old.pass, &outcome) {
            self.notifier.publish(&*object, event).await;
        }

        // What is announced stays cached while its successor is awaited.
        let kept: Vec<&Chosen> = match object.spec.cache {
            Caching::Never => Vec::new(),
            Caching::Prefetch | Caching::BeforeAnnouncing => {
                status.latest_ref.iter().chain(&awaited).collect()
            }
        };
        self.cache.release_all_but(key, &kept).await?;
        Ok(Action::requeue_if_some(next_pass))
    }

    /// Counts a failed lookup, and gives the delay before the next.
    fn retry_delay(&self, key: &Key) -> Duration {
        let mut failed_lookups = self.failed_lookups.lock();
        let failures = failed_lookups.entry(key.clone()).or_default();
        *failures += 1;
        backoff(*failures, FIRST_RETRY, LONGEST_RETRY)
    }
}

/// What one pass has found out so far. It is kept whether or not the pass ends in a choice.
struct Evaluation<'a> {
    reconciler: &'a PolicyReconciler,
    key: &'a Key,
    object: &'a ImagePolicy,
    status: ImagePolicyStatus,
    next_pass: Option<Duration>,
    /// A choice that is not announced until it is cached.
    awaited: Option<Chosen>,
}

impl Evaluation<'_> {
    fn come_back_within(&mut self, delay: Duration) {
        self.next_pass = Some(self.next_pass.map_or(delay, |earlier| earlier.min(delay)));
    }

    /// Gives the Ready message, or `None` if the status should stay as it is until there are tags.
    async fn evaluate(&mut self) -> Result<Option<String>, Failure> {
        self.status.held_back = None;
        self.retract_if_digest_is_withdrawn();
        let mut policy = Policy::new(&self.object.spec)
            .map_err(|why| Failure::stalled("InvalidPolicy", why.to_string()))?;
        let digest_interval = self.digest_interval()?;
        let repository = self.repository()?;
        let settings = Settings::new(&repository.spec)?;
        let Some(tags) = self.tags(&repository)? else {
            return Ok(None);
        };

        let current = self.current_choice(&repository);
        let lookup = Lookup {
            client: &self.reconciler.process.client,
            connector: &self.reconciler.connector,
            per_registry: &self.reconciler.per_registry,
            policy: self.object,
            repository: &repository,
            settings: &settings,
            current: current.as_ref(),
            withdrawals: &self.reconciler.withdrawals,
        };
        Box::pin(self.date_tags(&mut policy, &tags, &lookup)).await?;
        let mut shortlist = self.shortlist(&mut policy, &tags, current.as_ref());
        if let Some(interval) = digest_interval {
            self.come_back_within(interval);
        }

        Box::pin(lookup.watch_young_tags(&mut shortlist)).await;
        let picked = Box::pin(lookup.pick(&mut shortlist, &policy.platforms)).await;
        self.record_findings(&mut shortlist);
        // Whatever else comes of the pass, a choice that is known to be withdrawn does not stand.
        let is_withdrawn = |chosen: &Chosen| shortlist.withdrawn.contains(&chosen.tag.as_str());
        if current.as_ref().is_some_and(is_withdrawn) {
            choose::retract(&mut self.status);
        }
        let picked = self.retry_if_failed(picked)?;
        self.reconciler.failed_lookups.lock().remove(self.key);
        // A release can gain its last platform or a signature, and a tag can move to other content,
        // with no change to the list of tags.
        let may_change = |step| shortlist.dropped.count(step) > 0;
        if may_change(Step::LacksPlatform)
            || may_change(Step::Unsigned)
            || may_change(Step::Unreadable)
            || may_change(Step::TooYoung)
            || !self.reconciler.withdrawals.is_empty()
        {
            self.come_back_within(settings.interval);
        }
        let held_back = self
            .status
            .held_back
            .as_ref()
            .map(choose::describe_held_back);
        let Some(chosen) = picked else {
            let mut sentences = vec![policy.failure(&shortlist.dropped)];
            sentences.extend(held_back);
            sentences.extend(choose::describe_unreadable(&self.status));
            return Err(Failure::retrying("Failure", sentences.join("; ")));
        };

        let cache_note = Box::pin(self.have_cached(&repository, &chosen)).await?;
        let mut sentences = vec![choose::record(&mut self.status, chosen)];
        sentences.extend(held_back);
        if !shortlist.withdrawn.is_empty() {
            sentences.push(format!("withdrawn: {}", some_of(&shortlist.withdrawn, 3)));
        }
        sentences.extend(choose::describe_unreadable(&self.status));
        sentences.extend(policy.warning());
        sentences.extend(cache_note);
        Ok(Some(sentences.join("; ")))
    }

    /// This needs neither the tags nor the registry.
    fn retract_if_digest_is_withdrawn(&mut self) {
        let chosen = self.status.latest_ref.as_ref();
        let digest = chosen.and_then(|chosen| chosen.digest.as_ref()?.parse().ok());
        if digest.is_some_and(|digest| self.reconciler.withdrawals.of_digest(&digest).is_some()) {
            choose::retract(&mut self.status);
        }
    }

    fn is_retracted(&self) -> bool {
        let old = self.object.status.as_ref();
        old.is_some_and(|old| old.latest_ref.is_some()) && self.status.latest_ref.is_none()
    }

    fn retry_if_failed<T>(&mut self, outcome: Result<T, Failure>) -> Result<T, Failure> {
        if let Err(failure) = &outcome
            && failure.remedy != Remedy::Edit
        {
            self.come_back_within(self.reconciler.retry_delay(self.key));
        }
        outcome
    }

    /// Gives a policy that ranks by build time the time of each tag. Until all are known, any
    /// choice could be a step back, so there is none.
    async fn date_tags(
        &mut self,
        policy: &mut Policy,
        tags: &Tags,
        lookup: &Lookup<'_>,
    ) -> Result<(), Failure> {
        let Some(candidates) = policy.tags_to_date(tags.iter()) else {
            self.status.build_times.clear();
            return Ok(());
        };
        let progress = build_times::complete(&mut self.status, &candidates, lookup).await;
        if let Progress::Lacks(count) = self.retry_if_failed(progress)? {
            self.come_back_within(build_times::PAUSE);
            let message = format!("the build times of {count} tags are still to be read");
            return Err(Failure::waiting("ReadingBuildTimes", message));
        }
        let ranked = build_times::require_a_ranking(&self.status.build_times, lookup).await;
        self.retry_if_failed(ranked)?;
        policy.set_build_times(self.status.build_times.clone());
        Ok(())
    }

    /// How often the chosen tag's digest is looked up again.
    fn digest_interval(&self) -> Result<Option<Duration>, Failure> {
        let Some(text) = &self.object.spec.interval else {
            return Ok(None);
        };
        let interval = duration::parse(text)
            .map_err(|why| Failure::stalled("InvalidPolicy", format!("spec.interval: {why}")))?;
        Ok(Some(interval.max(SHORTEST_INTERVAL)))
    }

    fn repository(&self) -> Result<Arc<ImageRepository>, Failure> {
        let reconciler = self.reconciler;
        let namespace = self.key.namespace();
        let key = choose::repository_key(self.object);
        let denied = |why: &str| {
            Failure::retrying(
                "AccessDenied",
                format!("ImageRepository {key} cannot be used from here: {why}"),
            )
        };

        let is_foreign = key.namespace() != namespace;
        if is_foreign && reconciler.no_cross_namespace_refs {
            return Err(denied("the controller runs with --no-cross-namespace-refs"));
        }
        let Some(repository) = reconciler.repositories.get(&key) else {
            return Err(not_ready(&key, "does not exist"));
        };
        let labels = reconciler
            .namespace_labels
            .get(&Key::global(namespace))
            .unwrap_or_default();
        if is_foreign && !choose::grants_access(&repository, &labels) {
            return Err(denied(&format!(
                "its spec.accessFrom does not select the namespace {namespace}"
            )));
        }
        Ok(repository)
    }

    /// The tags of the repository's last scan, or `None` if a scan is worth waiting for.
    fn tags(&self, repository: &ImageRepository) -> Result<Option<Tags>, Failure> {
        let key = Key::of(repository);
        let record = self.reconciler.history.get(&key);
        if let Some(scan) = record
            .as_ref()
            .and_then(|record| record.scan_of(repository))
        {
            if scan.tags.is_empty() {
                return Err(not_ready(&key, "has no tags"));
            }
            return Ok(Some(scan.tags.clone()));
        }

        match choose::without_tags(self.object, repository, record.as_ref()) {
            WithoutTags::Wait if self.is_retracted() => Err(not_ready(
                &key,
                "has not been scanned, and the last choice is withdrawn",
            )),
            WithoutTags::Wait => Ok(None),
            WithoutTags::ScanNow => {
                self.reconciler.history.bring_forward(repository);
                self.reconciler.repository_queue.push(key);
                Ok(None)
            }
            WithoutTags::Fail(why) => Err(not_ready(&key, why)),
        }
    }

    /// The choice that stands, unless the repository has been pointed at another image since.
    fn current_choice(&mut self, repository: &ImageRepository) -> Option<Chosen> {
        let current = self.status.latest_ref.clone()?;
        if current.name != repository.spec.image {
            self.status.first_seen.clear();
            self.status.seen_digests.clear();
            self.status.build_times.clear();
            return None;
        }
        Some(current)
    }

    fn shortlist<'t>(
        &mut self,
        policy: &mut Policy,
        tags: &'t Tags,
        current: Option<&Chosen>,
    ) -> Shortlist<'t> {
        let mut sightings = Sightings {
            first_seen: self.status.first_seen.clone(),
            digests: self.status.seen_digests.clone(),
        };
        if let Some(current) = current
            && let Some(digest) = &current.digest
        {
            let seen = sightings.digests.entry(current.tag.clone());
            seen.or_insert_with(|| digest.clone());
        }
        let current_tag = current.map(|current| current.tag.as_str());
        let has_withdrawals = !self.reconciler.withdrawals.is_empty();
        let now = Timestamp::now();
        choose::shortlist(policy, tags, current_tag, sightings, has_withdrawals, now)
    }

    /// What has been seen of the tags is kept, whether or not the pass ends in a choice.
    fn record_findings(&mut self, shortlist: &mut Shortlist<'_>) {
        let status = &mut self.status;
        let sightings = std::mem::take(&mut shortlist.sightings);
        status.first_seen = sightings.first_seen;
        status.seen_digests = sightings.digests;
        status.held_back = shortlist.held_back.take();
        // A tag's build time is read once, so the reason why that has failed stays.
        let is_undated = |time: &Time| time.0 == Timestamp::UNIX_EPOCH;
        status
            .unreadable
            .retain(|tag, _| status.build_times.get(tag).is_some_and(is_undated));
        status.unreadable.append(&mut shortlist.unreadable);

        if let Some(time) = shortlist.changes_at {
            let delay = Timestamp::now().duration_until(time);
            self.come_back_within(delay.try_into().unwrap_or_default());
        }
    }

    /// Asks the image cache for the choice, and gives what the Ready message should say of that. An
    /// error holds the choice back.
    async fn have_cached(
        &mut self,
        repository: &ImageRepository,
        chosen: &Chosen,
    ) -> Result<Option<String>, Failure> {
        let cache = &self.reconciler.cache;
        let caching = self.object.spec.cache;
        let pull_ahead = self.object.spec.pull_ahead.clone();
        if caching == Caching::Never {
            if pull_ahead.is_some() {
                let why = "spec.pullAhead needs spec.cache: Prefetch or BeforeAnnouncing";
                return Err(Failure::stalled("InvalidPolicy", why));
            }
            return Ok(None);
        }
        if !cache.requested.is_installed() {
            return Ok(Some(
                "the image cache is not installed, so spec.cache does nothing".into(),
            ));
        }
        let Err(failure) = cache
            .request(self.key, repository, chosen, pull_ahead)
            .await
        else {
            return Ok(Some("it is cached".into()));
        };

        // A request that could not be written brings no event from the watch.
        if failure.remedy == Remedy::Retry {
            self.come_back_within(LONGEST_RETRY);
        }
        let is_announced = self.status.latest_ref.as_ref() == Some(chosen);
        if caching == Caching::BeforeAnnouncing && !is_announced {
            self.awaited = Some(chosen.clone());
            return Err(failure);
        }
        Ok(Some(failure.message))
    }
}

fn not_ready(repository: &Key, why: &str) -> Failure {
    Failure::retrying(
        "DependencyNotReady",
        format!("ImageRepository {repository} {why}"),
    )
}
