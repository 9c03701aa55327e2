//! Keeps a cache in step with the custom resources.
//!
//! Users choose the kinds, so one that may not be listed has no effect on readiness. Whatever fails,
//! what was known stays.

use std::{
    collections::HashMap,
    hash::Hash,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use controller_kit::{
    Gate, Process, describe, has_code,
    watch::{Cache, Key},
};
use futures::future::join_all;
use kube::Client;
use tokio::time::{sleep, timeout};

use super::{
    Rules,
    kinds::{self, Kind},
    object::Object,
};
use crate::workloads::Template;

/// How soon a new rule or a new kind is noticed.
const POLL_INTERVAL: Duration = Duration::from_secs(20);
/// The cache counts as synced after this long, even if a kind has not answered.
const LONGEST_SYNC: Duration = Duration::from_secs(10);

/// Feeds `cache` with what `keep` makes of the pods that each custom resource describes. It starts
/// once `prerequisite` has ended.
pub fn follow<V, I>(
    process: &Process,
    cache: &Cache<V, I>,
    prerequisite: impl Future<Output = ()> + Send + 'static,
    keep: impl Fn(&[Template]) -> Option<V> + Send + Sync + 'static,
) where
    V: Clone + Send + Sync + 'static,
    I: Eq + Hash + Send + Sync + 'static,
{
    let mut follower = Follower {
        client: process.client.clone(),
        gate: process.health.gate("rules for images"),
        was_refused: AtomicBool::new(false),
        cache: cache.clone(),
        by_kind: HashMap::new(),
        keep: Arc::new(keep),
    };
    follower.gate.open();
    let cache = cache.clone();
    process.spawn("custom resources", async move {
        prerequisite.await;
        let stop_waiting = async {
            if timeout(LONGEST_SYNC, cache.synced()).await.is_err() {
                tracing::warn!("going on before every kind of custom resource has been listed");
                cache.mark_synced();
            }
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

type Keep<V> = dyn Fn(&[Template]) -> Option<V> + Send + Sync;

struct Follower<V, I> {
    client: Client,
    /// This is closed while the process may not read the rules.
    gate: Gate,
    /// Whether the last read of the rules was refused.
    was_refused: AtomicBool,
    /// The values of all kinds. A key's name is `<kind>/<object>`.
    cache: Cache<V, I>,
    /// The cache that each kind's watch feeds, and whose changes are copied to `cache`.
    by_kind: HashMap<String, Cache<V>>,
    keep: Arc<Keep<V>>,
}

impl<V: Clone + Send + Sync + 'static, I: Eq + Hash + Send + Sync + 'static> Follower<V, I> {
    async fn run(&mut self) {
        let mut plan = loop {
            if let Some(plan) = self.read_plan(&Rules::shipped()).await {
                break plan;
            }
            self.cache.mark_synced();
            sleep(POLL_INTERVAL).await;
        };
        loop {
            self.adopt(&plan);
            let next = tokio::select! {
                next = self.next_plan(&plan) => Some(next),
                () = self.cache.relist_requested() => None,
                () = self.watch(&plan) => None,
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
            let mut rules = Rules::read(&self.client).await?;
            rules.keep_while_invalid(earlier);
            let mut kinds = kinds::installed(&self.client, &rules).await?;
            kinds.retain(|kind| kind.is_namespaced);
            kube::Result::Ok(Plan { rules, kinds })
        };
        let outcome = reading.await;
        let is_refused = outcome.as_ref().is_err_and(|error| has_code(error, 403));
        let was_refused = self.was_refused.swap(is_refused, Ordering::Relaxed);
        match &outcome {
            Ok(_) => self.gate.open(),
            // An API server that has just started refuses for a moment what it will serve.
            Err(error) if is_refused && was_refused => {
                self.gate
                    .close(format!("no permission: {}", describe(error)));
            }
            Err(error) => tracing::warn!("cannot look for custom resources: {}", describe(error)),
        }
        outcome.ok()
    }

    /// Adds a cache for each new kind, and forgets the kinds that `plan` lacks.
    fn adopt(&mut self, plan: &Plan) {
        for problem in plan.rules.problems() {
            tracing::warn!("a rule for images is invalid: {problem}");
        }
        let mut earlier = std::mem::take(&mut self.by_kind);
        for name in plan.kinds.iter().map(Kind::name) {
            let cache = earlier.remove(&name);
            let cache = cache.unwrap_or_else(|| self.cache_for(name.clone()));
            self.by_kind.insert(name, cache);
        }
        for cache in earlier.values() {
            for key in cache.keys() {
                cache.remove(&key);
            }
        }
    }

    fn cache_for(&self, kind: String) -> Cache<V> {
        let all_kinds = self.cache.clone();
        let cache = Cache::default();
        cache.on_change(move |key, _, new: Option<&V>| {
            let key = Key::new(key.namespace(), &format!("{kind}/{}", key.name()));
            match new {
                Some(value) => all_kinds.insert(&key, value.clone()),
                None => all_kinds.remove(&key),
            }
        });
        cache
    }

    /// Never returns.
    async fn watch(&self, plan: &Plan) {
        let watch_kind = |kind: &Kind| {
            let resource = kind.resource.clone();
            let keep = move |object: Object| match object.templates(&plan.rules, &resource) {
                Ok(templates) => (self.keep)(&templates),
                Err(why) => {
                    tracing::warn!("skipping {} {}: {why}", resource.kind, Key::of(&object));
                    None
                }
            };
            let cache = self.by_kind[&kind.name()].clone();
            cache.watching_if_allowed(self.client.clone(), kind.resource.clone(), keep)
        };
        let watches: Vec<_> = plan.kinds.iter().map(watch_kind).collect();
        let sync = async {
            for cache in self.by_kind.values() {
                cache.synced().await;
            }
            self.cache.mark_synced();
            std::future::pending::<()>().await;
        };
        tokio::join!(join_all(watches), sync);
    }
}
