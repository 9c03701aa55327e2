//! Keeps a cache in step with the custom resources.
//!
//! A controller works without any of them, so nothing here has a say in readiness. Whatever fails,
//! what was known stays.

use std::{collections::HashSet, hash::Hash, pin::pin, time::Duration};

use controller_kit::{
    Process, describe, has_code,
    watch::{Cache, Key},
};
use futures::{StreamExt, future::join_all};
use kube::{
    Api, Client, ResourceExt,
    runtime::watcher::{self, Event},
};
use parking_lot::Mutex;
use tokio::time::{sleep, timeout};

use super::{
    Rules,
    kinds::{self, Kind},
    object::Object,
};
use crate::workloads::Template;

/// How soon a new rule, a new kind or a new permission is noticed.
const POLL_INTERVAL: Duration = Duration::from_secs(20);
/// The cache counts as synced after this long, even if a kind has not answered.
const LONGEST_SYNC: Duration = Duration::from_secs(10);
const PAGE_SIZE: u32 = 100;

/// Feeds `cache` with what `keep` makes of each pod that a custom resource describes. It starts once
/// `prerequisite` has ended.
pub fn follow<V, I>(
    process: &Process,
    cache: &Cache<V, I>,
    prerequisite: impl Future<Output = ()> + Send + 'static,
    keep: impl Fn(Template) -> Option<V> + Send + Sync + 'static,
) where
    V: Send + Sync + 'static,
    I: Eq + Hash + Send + Sync + 'static,
{
    let follower = Follower {
        client: process.client.clone(),
        cache: cache.clone(),
        keep: Box::new(keep),
        unanswered: Mutex::default(),
    };
    process.spawn("custom resources", async move {
        prerequisite.await;
        let stop_waiting = async {
            let _ = timeout(LONGEST_SYNC, follower.cache.synced()).await;
            follower.cache.mark_synced();
        };
        tokio::join!(follower.run(), stop_waiting);
    });
}

/// What is watched.
#[derive(PartialEq)]
struct Plan {
    rules: Rules,
    kinds: Vec<Kind>,
}

struct Follower<V, I> {
    client: Client,
    /// A key's name is `<kind>/<object>/<number of the pod>`.
    cache: Cache<V, I>,
    keep: Box<dyn Fn(Template) -> Option<V> + Send + Sync>,
    /// The kinds whose first list has neither ended nor failed.
    unanswered: Mutex<HashSet<String>>,
}

impl<V: Send + Sync + 'static, I: Eq + Hash + Send + Sync + 'static> Follower<V, I> {
    async fn run(&self) {
        let mut plan = loop {
            if let Some(plan) = self.read_plan(&Rules::shipped()).await {
                break plan;
            }
            self.cache.mark_synced();
            sleep(POLL_INTERVAL).await;
        };
        loop {
            self.adopt(&plan);
            let watches = async {
                join_all(plan.kinds.iter().map(|kind| self.watch(&plan.rules, kind))).await;
                std::future::pending().await
            };
            let next = tokio::select! {
                next = self.next_plan(&plan) => Some(next),
                () = self.cache.relist_requested() => None,
                () = watches => None,
            };
            plan = next.unwrap_or(plan);
        }
    }

    async fn next_plan(&self, plan: &Plan) -> Plan {
        loop {
            sleep(POLL_INTERVAL).await;
            if let Some(next) = self.read_plan(&plan.rules).await
                && next != *plan
            {
                return next;
            }
        }
    }

    async fn read_plan(&self, earlier: &Rules) -> Option<Plan> {
        let reading = async {
            let mut rules = match Rules::read(&self.client).await {
                Err(error) if has_code(&error, 403) => earlier.clone(),
                outcome => outcome?,
            };
            rules.keep_while_invalid(earlier);
            let mut kinds = kinds::installed(&self.client, &rules).await?;
            kinds.retain(|kind| kind.is_namespaced);
            kube::Result::Ok(Plan { rules, kinds })
        };
        let log = |error: &kube::Error| {
            tracing::warn!("cannot look for custom resources: {}", describe(error));
        };
        reading.await.inspect_err(log).ok()
    }

    /// Forgets the kinds that `plan` lacks.
    fn adopt(&self, plan: &Plan) {
        for problem in plan.rules.problems() {
            tracing::warn!("a rule for images is invalid: {problem}");
        }
        let names: HashSet<String> = plan.kinds.iter().map(Kind::name).collect();
        for key in self.cache.keys() {
            if !names.contains(kind_in(&key)) {
                self.cache.remove(&key);
            }
        }
        if names.is_empty() {
            self.cache.mark_synced();
        }
        *self.unanswered.lock() = names;
    }

    async fn watch(&self, rules: &Rules, kind: &Kind) {
        let name = kind.name();
        let api = Api::<Object>::all_with(self.client.clone(), &kind.resource);
        let config = watcher::Config::default().page_size(PAGE_SIZE);
        let mut events = pin!(watcher::watcher(api, config));
        let mut unlisted = HashSet::new();
        let mut has_reported = false;
        while let Some(event) = events.next().await {
            match event {
                Ok(Event::Init) => {
                    unlisted = self.cache.keys().into_iter().collect();
                    unlisted.retain(|key| kind_in(key) == name);
                }
                Ok(Event::InitApply(object) | Event::Apply(object)) => {
                    for key in self.take_in(rules, kind, &object) {
                        unlisted.remove(&key);
                    }
                }
                Ok(Event::Delete(object)) => self.remove_from(kind, &object, 0),
                Ok(Event::InitDone) => {
                    for key in unlisted.drain() {
                        self.cache.remove(&key);
                    }
                    self.note_answer(&name);
                }
                // The watch has expired, which is routine. A new list follows.
                Err(watcher::Error::WatchError(status)) if status.code == 410 => {}
                Err(error) => {
                    if !has_reported {
                        let cause = kuik_core::text::root_cause(&error);
                        tracing::warn!("the images of {name} are not followed: {cause}");
                        has_reported = true;
                    }
                    self.note_answer(&name);
                    sleep(POLL_INTERVAL).await;
                }
            }
        }
    }

    /// Replaces what the cache has of an object, and gives the keys that it has now.
    fn take_in(&self, rules: &Rules, kind: &Kind, object: &Object) -> Vec<Key> {
        let templates = object
            .templates(rules, &kind.resource)
            .unwrap_or_else(|why| {
                tracing::warn!("skipping {} {}: {why}", kind.resource.kind, Key::of(object));
                Vec::new()
            });
        let mut keys = Vec::new();
        for value in templates.into_iter().filter_map(&self.keep) {
            let key = key_of(kind, object, keys.len());
            self.cache.insert(&key, value);
            keys.push(key);
        }
        self.remove_from(kind, object, keys.len());
        keys
    }

    /// Removes an object's pods, from the one with the number `first` on.
    fn remove_from(&self, kind: &Kind, object: &Object, first: usize) {
        for number in first.. {
            let key = key_of(kind, object, number);
            if self.cache.get(&key).is_none() {
                return;
            }
            self.cache.remove(&key);
        }
    }

    fn note_answer(&self, kind: &str) {
        let mut unanswered = self.unanswered.lock();
        unanswered.remove(kind);
        if unanswered.is_empty() {
            self.cache.mark_synced();
        }
    }
}

fn key_of(kind: &Kind, object: &Object, number: usize) -> Key {
    let name = format!("{}/{}/{number}", kind.name(), object.name_any());
    Key::new(&object.namespace().unwrap_or_default(), &name)
}

fn kind_in(key: &Key) -> &str {
    let (kind, _) = key.name().split_once('/').unwrap_or_default();
    kind
}
