//! Applies the events of a watch to a cache, and decides what a failure of that watch means.

use std::{collections::HashSet, hash::Hash, time::Duration};

use futures::{Stream, StreamExt};
use kube::{
    Resource,
    core::DeserializeGuard,
    runtime::watcher::{self, Event},
};
use tokio::time::Instant;

use super::{
    cache::{Cache, Condition, version_of},
    key::Key,
};
use crate::{Gate, Health, describe, queue::backoff};

const FIRST_RETRY: Duration = Duration::from_millis(200);
const LONGEST_RETRY: Duration = Duration::from_secs(10);
/// An API server that has just started refuses for a moment what it will serve. So what was listed
/// is given up only after this many refusals of one kind in a row.
const TOLERATED_REFUSALS: u32 = 5;

/// When the process can do without a kind.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Need {
    Required,
    /// While it is not installed.
    IfInstalled,
    /// Also while it may not be listed. Such a watch has no effect on readiness.
    IfAllowed,
}

/// Why a list or a watch has failed.
enum Failure {
    NotInstalled,
    Forbidden(String),
    Other(String),
}

pub(super) struct Feed<V, I> {
    cache: Cache<V, I>,
    need: Need,
    /// The resource as kubectl spells it, such as `pods` or `cachedimages.kuik.enix.io`.
    resource: String,
    kind: String,
    gate: Gate,
    /// During a list, the keys that it has not shown yet.
    unlisted: HashSet<Key>,
    /// The failures in a row, which set the pause before the next attempt.
    failures: u32,
    /// How many of the last failures were a 403, and how many a 404. At least one of them is 0.
    forbidden: u32,
    not_found: u32,
    /// When the last list ended, unless something has failed since.
    listed_at: Option<Instant>,
}

impl<V: Send + Sync + 'static, I: Eq + Hash + Send + Sync + 'static> Feed<V, I> {
    /// `health` gets a gate for the watch.
    pub fn new<K: Resource>(
        cache: Cache<V, I>,
        kind: &K::DynamicType,
        health: &Health,
        need: Need,
    ) -> Self {
        let resource = match &*K::group(kind) {
            "" => K::plural(kind).into_owned(),
            group => format!("{}.{group}", K::plural(kind)),
        };
        Self {
            cache,
            need,
            gate: health.gate(&resource),
            resource,
            kind: K::kind(kind).into(),
            unlisted: HashSet::new(),
            failures: 0,
            forbidden: 0,
            not_found: 0,
            listed_at: None,
        }
    }

    /// `list_and_watch` starts a stream that begins with a list.
    pub async fn run<K: Resource, S>(
        mut self,
        list_and_watch: impl Fn() -> S,
        keep: impl Fn(K) -> Option<V>,
    ) where
        S: Stream<Item = watcher::Result<Event<DeserializeGuard<K>>>> + Unpin,
    {
        let mut events = list_and_watch();
        loop {
            let event = tokio::select! {
                biased;
                () = self.cache.relist_requested() => {
                    events = list_and_watch();
                    continue;
                }
                event = events.next() => event,
            };
            match event {
                Some(Ok(event)) => self.apply(event, &keep),
                Some(Err(error)) => {
                    let failure = Failure::of(&error);
                    // A watch that resumes may stay silent, so only a list shows that a refusal is
                    // over.
                    if !matches!(failure, Failure::Other(_)) {
                        events = list_and_watch();
                    }
                    self.count(&failure);
                    self.report(failure);
                    tokio::time::sleep(backoff(self.failures, FIRST_RETRY, LONGEST_RETRY)).await;
                }
                None => return,
            }
        }
    }

    pub fn apply<K: Resource>(
        &mut self,
        event: Event<DeserializeGuard<K>>,
        keep: &impl Fn(K) -> Option<V>,
    ) {
        match event {
            Event::Init => self.unlisted = self.cache.keys().into_iter().collect(),
            // A list is always believed, since a cluster that was restored has lower versions.
            Event::InitApply(object) => self.take_in(object, keep, Condition::Always),
            Event::InitDone => {
                for key in std::mem::take(&mut self.unlisted) {
                    self.cache.remove(&key);
                }
                self.cache.set_installed(true);
                self.cache.mark_synced();
                self.gate.open();
                self.listed_at = Some(Instant::now());
            }
            Event::Apply(object) => {
                self.take_in(object, keep, Condition::UnlessOutdated);
                self.note_success();
            }
            Event::Delete(object) => {
                self.cache.remove(&Key::of(&object));
                self.note_success();
            }
        }
    }

    fn take_in<K: Resource>(
        &mut self,
        guarded: DeserializeGuard<K>,
        keep: &impl Fn(K) -> Option<V>,
        condition: Condition,
    ) {
        let key = Key::of(&guarded);
        let version = version_of(&guarded);
        self.unlisted.remove(&key);
        let value = match guarded.0 {
            Ok(mut object) => {
                object.meta_mut().managed_fields = None;
                keep(object)
            }
            Err(error) => {
                tracing::warn!("skipping {} {key}: {error}", self.kind);
                None
            }
        };
        self.cache.set(&key, version, value, condition);
    }

    fn note_success(&mut self) {
        self.failures = 0;
        self.forbidden = 0;
        self.not_found = 0;
        self.gate.open();
    }

    fn count(&mut self, failure: &Failure) {
        // A list alone is no success, since a role may allow it and refuse the watch that follows.
        let listed_at = self.listed_at.take();
        if listed_at.is_some_and(|time| time.elapsed() > LONGEST_RETRY) {
            self.note_success();
        }

        self.failures += 1;
        match failure {
            Failure::Forbidden(_) => self.forbidden += 1,
            _ => self.forbidden = 0,
        }
        match failure {
            Failure::NotInstalled => self.not_found += 1,
            _ => self.not_found = 0,
        }
    }

    fn report(&self, failure: Failure) {
        let may_be_forbidden = self.need == Need::IfAllowed;
        let is_synced = self.cache.is_synced();
        let was_listed = self.cache.is_installed();
        let is_forbidden_for_good = self.forbidden > TOLERATED_REFUSALS;

        match failure {
            Failure::NotInstalled if self.need == Need::Required => {
                let problem = "its CustomResourceDefinition is not installed";
                self.gate.close(problem.into());
            }
            Failure::NotInstalled => {
                if !was_listed || self.not_found > TOLERATED_REFUSALS {
                    self.go_without();
                }
            }
            // A refusal does not say that a kind is gone, so one that was listed is kept.
            Failure::Forbidden(cause) if may_be_forbidden && !was_listed => {
                if self.forbidden == TOLERATED_REFUSALS {
                    tracing::warn!("going without {}: {cause}", self.resource);
                }
                self.go_without();
            }
            Failure::Forbidden(cause)
                if !may_be_forbidden && (!is_synced || is_forbidden_for_good) =>
            {
                self.gate.close(format!("no permission: {cause}"));
            }
            Failure::Other(cause) if !is_synced => self.gate.close(cause),
            // Once synced, the process stays ready, and goes on serving while the API server is
            // away.
            Failure::Forbidden(cause) | Failure::Other(cause) => {
                // A single failure is routine, so only the second is logged.
                if self.failures == 2 {
                    tracing::warn!("the watch on {} is retrying: {cause}", self.resource);
                }
            }
        }
    }

    fn go_without(&self) {
        for key in self.cache.keys() {
            self.cache.remove(&key);
        }
        self.cache.set_installed(false);
        self.cache.mark_synced();
        self.gate.open();
    }
}

impl Failure {
    fn of(error: &watcher::Error) -> Self {
        use watcher::Error::{InitialListFailed, WatchError, WatchFailed, WatchStartFailed};
        match error {
            InitialListFailed(error) | WatchStartFailed(error) | WatchFailed(error) => {
                match error {
                    kube::Error::Api(status) => Self::with_code(status.code, describe(error)),
                    _ => Self::Other(describe(error)),
                }
            }
            WatchError(status) => Self::with_code(status.code, status.message.clone()),
            other => Self::Other(other.to_string()),
        }
    }

    fn with_code(code: u16, cause: String) -> Self {
        match code {
            404 => Self::NotInstalled,
            403 => Self::Forbidden(cause),
            _ => Self::Other(cause),
        }
    }
}
