//! API servers in memory, with just enough of server-side apply to tell who owns an object.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use controller_kit::{
    Process,
    testing::{self, Reply, Request},
    watch::Key,
};
use futures::{FutureExt, future::BoxFuture};
use http::Method;
use kuik_core::api::sync::ClusterRef;
use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::cluster::{
    Cluster, Connect,
    inventory::{Inventories, Subject},
};

pub const REFERENCES: [&str; 3] = ["east", "east-renamed", "west"];

pub fn cluster_behind(reference: &str) -> usize {
    usize::from(reference == "west")
}

/// Clones share everything.
#[derive(Clone, Default)]
pub struct Fake {
    state: Arc<Mutex<FakeState>>,
}

#[derive(Default)]
struct FakeState {
    /// The objects of each cluster, by `namespace/name` or by a Namespace's name.
    clusters: [BTreeMap<String, Value>; 2],
    inventories: BTreeMap<String, Value>,
    unreachable: BTreeSet<String>,
    /// After this many requests, one is carried out and its answer is lost.
    requests_until_failure: Option<usize>,
    deletions: Vec<(usize, String)>,
    objects_made: u64,
}

impl Fake {
    /// The cluster that has the inventories.
    pub fn hub(&self) -> Process {
        self.serve(FakeState::answer_as_hub)
    }

    fn serve(
        &self,
        answer: impl Fn(&mut FakeState, Request) -> Reply + Send + Sync + 'static,
    ) -> Process {
        let state = self.state.clone();
        testing::process(move |request| {
            let mut state = state.lock();
            let reply = answer(&mut state, request);
            let countdown = state.requests_until_failure;
            state.requests_until_failure = countdown.and_then(|left| left.checked_sub(1));
            if countdown == Some(0) {
                Reply::Status(500)
            } else {
                reply
            }
        })
    }

    pub fn inventories(&self) -> Inventories {
        let inventories = Subject::cache();
        for (name, map) in &self.state.lock().inventories {
            let metadata = serde_json::from_value(map["metadata"].clone()).unwrap();
            inventories.preload([(Key::global(name), Subject::of(&metadata).unwrap())]);
        }
        inventories
    }

    pub fn set_reachable(&self, reference: &str, is_reachable: bool) {
        let unreachable = &mut self.state.lock().unreachable;
        if is_reachable {
            unreachable.remove(reference);
        } else {
            unreachable.insert(reference.into());
        }
    }

    pub fn fail_after(&self, requests: usize) {
        self.state.lock().requests_until_failure = Some(requests);
    }

    pub fn mend(&self) {
        let mut state = self.state.lock();
        state.unreachable.clear();
        state.requests_until_failure = None;
    }

    /// The cluster and the name of each object that has gone since the last call.
    pub fn take_deletions(&self) -> Vec<(usize, String)> {
        std::mem::take(&mut self.state.lock().deletions)
    }

    pub fn objects_in(&self, cluster: usize) -> BTreeSet<String> {
        self.state.lock().clusters[cluster]
            .keys()
            .cloned()
            .collect()
    }
}

impl Connect for Fake {
    fn connect<'a>(
        &'a self,
        target: &'a ClusterRef,
        _: &'a str,
    ) -> BoxFuture<'a, Result<Cluster, String>> {
        let connect = async {
            if self.state.lock().unreachable.contains(&target.name) {
                return Err("cannot reach it".into());
            }
            let cluster = cluster_behind(&target.name);
            let server = self.serve(move |state, request| state.answer_as_target(cluster, request));
            Cluster::reach(server.client.into())
                .await
                .map_err(|error| error.to_string())
        };
        connect.boxed()
    }
}

fn found(object: Option<Value>) -> Reply {
    object.map_or(Reply::Status(404), Reply::Object)
}

impl FakeState {
    fn answer_as_hub(&mut self, request: Request) -> Reply {
        let name = request.path.rsplit('/').next().unwrap();
        match request.method {
            Method::GET => found(self.inventories.get(name).cloned()),
            Method::DELETE => found(self.inventories.remove(name)),
            _ => {
                let mut map = request.body;
                map["metadata"]["resourceVersion"] = "1".into();
                let name = map["metadata"]["name"].as_str().unwrap();
                self.inventories.insert(name.into(), map.clone());
                Reply::Object(map)
            }
        }
    }

    fn answer_as_target(&mut self, cluster: usize, request: Request) -> Reply {
        let Some(path) = request.path.strip_prefix("/api/v1/namespaces/") else {
            let resources = json!([
                {"name": "namespaces", "singularName": "", "kind": "Namespace", "namespaced": false, "verbs": []},
                {"name": "configmaps", "singularName": "", "kind": "ConfigMap", "namespaced": true, "verbs": []},
            ]);
            return Reply::Object(json!({"groupVersion": "v1", "resources": resources}));
        };
        let name = path.replace("/configmaps", "");
        match request.method {
            Method::GET => found(self.clusters[cluster].get(&name).cloned()),
            Method::DELETE => {
                let is_taken = |other: &String, _: &mut Value| {
                    *other == name || other.starts_with(&format!("{name}/"))
                };
                for (gone, _) in self.clusters[cluster].extract_if(.., is_taken) {
                    self.deletions.push((cluster, gone));
                }
                Reply::Object(json!({}))
            }
            _ => self.apply(cluster, name, request),
        }
    }

    fn apply(&mut self, cluster: usize, name: String, request: Request) -> Reply {
        let query: BTreeMap<_, _> = form_urlencoded::parse(request.query.as_bytes()).collect();
        let objects = &mut self.clusters[cluster];
        if name.starts_with("shared/") && !objects.contains_key("shared") {
            return Reply::Status(404);
        }
        let mut object = request.body;
        let metadata = &mut object["metadata"];
        match objects.get(&name).map(|live| &live["metadata"]) {
            Some(live)
                if live["annotations"] != metadata["annotations"] && query["force"] == "false" =>
            {
                return Reply::Status(409);
            }
            Some(live) => metadata["uid"] = live["uid"].clone(),
            None => {
                self.objects_made += 1;
                metadata["uid"] = self.objects_made.to_string().into();
            }
        }
        metadata["managedFields"] =
            json!([{"manager": query["fieldManager"], "operation": "Apply"}]);
        if !query.contains_key("dryRun") {
            objects.insert(name, object.clone());
        }
        Reply::Object(object)
    }
}
