//! A cache under the events of a watch, and under a watch that fails, on paused time.

use std::{sync::Arc, time::Duration};

use k8s_openapi::api::core::v1::ConfigMap;
use kube::{core::DeserializeGuard, runtime::watcher::Event};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::time::sleep;

use super::{
    Cache, Key,
    feed::{Feed, Need},
};
use crate::{
    Health, Process,
    testing::{self, Reply},
};

const MINUTE: Duration = Duration::from_secs(60);

fn map(name: &str, version: u64, colour: Value) -> Value {
    let metadata = json!({"name": name, "resourceVersion": version.to_string()});
    json!({"metadata": metadata, "data": {"colour": colour}})
}

fn object(name: &str, version: u64, colour: Value) -> DeserializeGuard<ConfigMap> {
    serde_json::from_value(map(name, version, colour)).unwrap()
}

fn colour(map: ConfigMap) -> Option<String> {
    map.data?.remove("colour")
}

fn colours() -> Cache<String, String> {
    Cache::indexed(|colour: &String| vec![colour.clone()])
}

fn feed(cache: &Cache<String, String>, events: Vec<Event<DeserializeGuard<ConfigMap>>>) {
    let mut feed = Feed::new::<ConfigMap>(cache.clone(), &(), &Health::default(), Need::Required);
    for event in events {
        feed.apply(event, &colour);
    }
}

#[test]
fn a_new_list_drops_what_was_deleted_in_between_and_skips_what_cannot_be_read() {
    let cache = colours();
    let events = vec![
        Event::Apply(object("gone", 1, "red".into())),
        Event::Apply(object("kept", 9, "red".into())),
        Event::Init,
        Event::InitApply(object("broken", 3, json!([]))),
        Event::InitApply(object("kept", 2, "blue".into())),
        Event::InitDone,
    ];
    feed(&cache, events);
    assert_eq!(cache.index_keys(), ["blue"]);
    assert_eq!(cache.keys(), [Key::global("kept")]);
}

#[test]
fn our_own_write_is_not_undone_by_an_older_event_and_revives_nothing() {
    let cache = colours();
    feed(&cache, vec![Event::Apply(object("a", 1, "red".into()))]);
    for name in ["a", "deleted"] {
        let written = object(name, 3, "blue".into()).0.unwrap();
        cache.wrote(written, |map| colour(map).unwrap());
    }
    feed(&cache, vec![Event::Apply(object("a", 2, "green".into()))]);
    assert_eq!(cache.values(), [Arc::new("blue".to_owned())]);
}

/// A cache on an API server that lists one red ConfigMap, and fails as the test says.
struct Watched {
    process: Process,
    cache: Cache<String, String>,
    server: Arc<Mutex<ApiServer>>,
}

#[derive(Default)]
struct ApiServer {
    /// The status that every request gets, if any.
    failure: Option<u16>,
    requests: u32,
}

fn start_watch(cache: &Cache<String, String>, process: &Process, need: Need) {
    match need {
        Need::Required => cache.watch(process, colour),
        Need::IfInstalled => cache.watch_if_installed(process, colour),
        Need::IfAllowed => {
            let client = process.client.clone();
            process.spawn(
                "watch",
                cache.clone().watching_if_allowed(client, (), colour),
            );
        }
    }
}

impl Watched {
    async fn start(need: Need, failure: Option<u16>) -> Self {
        let server = Arc::new(Mutex::new(ApiServer {
            failure,
            requests: 0,
        }));
        let shared = server.clone();
        let process = testing::process(move |request| {
            let mut server = shared.lock();
            server.requests += 1;
            match server.failure {
                Some(code) => Reply::Status(code),
                None if request.is_watch => Reply::Hang,
                None => {
                    let items = [map("a", 1, "red".into())];
                    Reply::Object(json!({"metadata": {"resourceVersion": "1"}, "items": items}))
                }
            }
        });
        let cache = colours();
        start_watch(&cache, &process, need);
        sleep(MINUTE).await;
        Self {
            process,
            cache,
            server,
        }
    }

    /// Changes how the API server answers, ends the watch that is open, and waits.
    async fn answer_for(&self, time: Duration, failure: Option<u16>) {
        self.server.lock().failure = failure;
        self.cache.relist();
        sleep(time).await;
    }

    fn problems(&self) -> Vec<String> {
        self.process.health.problems()
    }
}

#[tokio::test(start_paused = true)]
async fn a_first_list_that_fails_is_named_retried_gently_and_recovered_from() {
    for (code, problem) in [
        (404, "its CustomResourceDefinition is not installed"),
        (403, "no permission: the API server answered 403"),
        (500, "the API server answered 500"),
    ] {
        let watched = Watched::start(Need::Required, Some(code)).await;
        assert_eq!(watched.problems(), [format!("configmaps: {problem}")]);
        assert!(!watched.cache.is_synced());
        assert!(watched.server.lock().requests < 15);

        watched.server.lock().failure = None;
        sleep(Duration::from_secs(11)).await;
        assert!(watched.problems().is_empty());
        assert_eq!(watched.cache.index_keys(), ["red"]);
    }
}

#[tokio::test(start_paused = true)]
async fn an_outage_leaves_the_cache_whole_and_the_process_ready() {
    for need in [Need::Required, Need::IfInstalled] {
        let watched = Watched::start(need, None).await;
        watched.answer_for(MINUTE * 60, Some(500)).await;
        assert!(watched.problems().is_empty());
        assert_eq!(watched.cache.index_keys(), ["red"]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_lost_permission_shows_only_once_it_lasts() {
    let watched = Watched::start(Need::Required, None).await;
    watched.answer_for(Duration::from_secs(2), Some(403)).await;
    assert!(watched.problems().is_empty());

    sleep(MINUTE).await;
    assert_eq!(watched.problems().len(), 1);
    assert_eq!(watched.cache.index_keys(), ["red"]);
}

#[tokio::test(start_paused = true)]
async fn an_optional_kind_may_come_and_go_and_one_refusal_does_not_remove_it() {
    let watched = Watched::start(Need::IfInstalled, Some(404)).await;
    assert!(watched.cache.is_synced() && !watched.cache.is_installed());
    assert!(watched.problems().is_empty());

    watched.answer_for(MINUTE, None).await;
    watched.answer_for(Duration::from_secs(2), Some(404)).await;
    assert!(watched.cache.is_installed());
    assert_eq!(watched.cache.len(), 1);

    sleep(MINUTE).await;
    assert!(!watched.cache.is_installed());
    assert_eq!(watched.cache.len(), 0);
}

/// A cache whose list always works, and whose watches fail with these statuses and then stay
/// silent.
async fn after_failed_watches(need: Need, codes: Vec<u16>) -> (Process, Cache<String, String>) {
    let codes = Mutex::new(codes.into_iter());
    let process = testing::process(move |request| {
        if request.is_watch {
            return codes.lock().next().map_or(Reply::Hang, Reply::Status);
        }
        let items = [map("a", 1, "red".into())];
        Reply::Object(json!({"metadata": {"resourceVersion": "1"}, "items": items}))
    });
    let cache = colours();
    cache.on_change(|_, _, new| assert!(new.is_some(), "the cache was emptied"));
    start_watch(&cache, &process, need);
    sleep(MINUTE * 5).await;
    (process, cache)
}

#[tokio::test(start_paused = true)]
async fn a_restart_of_the_api_server_leaves_the_process_ready_and_the_kind_installed() {
    let errors_and_then_a_refusal = vec![500, 500, 500, 500, 500, 403];
    for codes in [errors_and_then_a_refusal, vec![403; 10]] {
        for need in [Need::Required, Need::IfInstalled] {
            let (process, cache) = after_failed_watches(need, codes.clone()).await;
            assert_eq!(process.health.problems(), Vec::<String>::new());
            assert!(cache.is_installed() && !process.shutdown.is_cancelled());
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_lasting_refusal_does_not_remove_an_optional_kind() {
    let watched = Watched::start(Need::IfInstalled, None).await;
    watched.answer_for(MINUTE * 60, Some(403)).await;
    assert!(watched.cache.is_installed());
    assert_eq!(watched.cache.index_keys(), ["red"]);
}

#[tokio::test(start_paused = true)]
async fn a_missing_permission_is_named_unless_the_role_need_not_have_it() {
    let watched = Watched::start(Need::IfInstalled, Some(403)).await;
    let problem = "configmaps: no permission: the API server answered 403";
    assert_eq!(watched.problems(), [problem]);
    assert!(!watched.cache.is_synced());

    let watched = Watched::start(Need::IfAllowed, Some(403)).await;
    watched.process.health.gate("another part").open();
    assert_eq!(watched.problems(), Vec::<String>::new());
    assert!(watched.cache.is_synced() && !watched.cache.is_installed());
}
