//! Builds a filler without a cluster. Its store is a temporary directory, and its upstream serves
//! [`Sample`] on the loopback.

use std::sync::Arc;

use cache_client::route::Settings;
use controller_kit::testing::{Reply, Request};
use http::Method;
use kuik_core::ImageRef;
use oci_serve::testing::{Sample, Served};
use serde_json::json;
use tempfile::TempDir;

use super::{Background, Capacity, Equivalences, Filler, Planner, Priority};
use crate::{
    credentials::{Credentials, Grants, PullSecrets},
    demand::{self, Demand},
    holds::Holds,
    metrics::Counters,
    store::Store,
};

pub struct Fixture {
    pub demand: Arc<Demand>,
    pub store: Arc<Store>,
    pub credentials: Arc<Credentials>,
    pub capacity: Arc<Capacity>,
    pub holds: Arc<Holds>,
    pub filler: Arc<Filler>,
    pub counters: Counters,
    /// The sample's name upstream.
    pub image: ImageRef,
    upstream: Option<Served>,
    _directory: TempDir,
}

/// An API server that has `kube-system`, and deletes whatever it is asked to.
fn answer(request: Request) -> Reply {
    if request.path == "/api/v1/namespaces" {
        let items = json!([{"metadata": {"uid": "this-cluster"}}]);
        Reply::Object(json!({"metadata": {}, "items": items}))
    } else if request.method == Method::DELETE {
        Reply::Object(json!({"kind": "Status", "status": "Success"}))
    } else {
        Reply::Status(404)
    }
}

impl Fixture {
    pub async fn new() -> Self {
        Self::with_limit(None).await
    }

    pub async fn with_limit(limit: Option<u64>) -> Self {
        let upstream = Served::start(Sample::default()).await;
        let insecure_registries = vec![upstream.host.clone()];
        let process = controller_kit::testing::process(answer);
        let directory = TempDir::new().unwrap();
        let store = Arc::new(Store::on_disk(directory.path()).unwrap());
        let demand = demand::testing::demand(Settings {
            insecure_registries: insecure_registries.clone(),
            ..Settings::default()
        });
        let registry = oci_registry::Client::new(oci_registry::Config {
            insecure_registries,
            retry: oci_registry::Retry::NEVER,
            ..Default::default()
        });
        let credentials = Arc::new(Credentials {
            secrets: PullSecrets::new(process.client.clone()),
            registry: registry.unwrap(),
            providers: Default::default(),
            clouds: Default::default(),
            demand: demand.clone(),
            grants: Grants::new(store.clone()),
        });
        let counters = Counters::new(&process.metrics);
        let holds = Holds::new(
            process.clone(),
            demand.clone(),
            store.clone(),
            counters.clone(),
        );
        let capacity = Capacity::new(
            process.clone(),
            demand.clone(),
            store.clone(),
            holds.clone(),
            counters.clone(),
            limit,
        );
        let capacity = Arc::new(capacity);
        let planner = Planner {
            demand: demand.clone(),
            store: store.clone(),
            secrets: credentials.secrets.clone(),
            equivalences: Equivalences::default(),
            nodes: None,
        };
        let filler = Filler::new(
            process,
            planner,
            credentials.clone(),
            capacity.clone(),
            Background::new(demand.clone(), 0),
            counters.clone(),
            1,
        );
        Self {
            demand,
            store,
            credentials,
            capacity,
            holds,
            filler,
            counters,
            image: format!("{}/app:1", upstream.host).parse().unwrap(),
            upstream: Some(upstream),
            _directory: directory,
        }
    }

    /// Adds a pod on `node-a` that uses the sample.
    pub fn add_pod(&self) {
        let containers = json!([{"name": "c", "image": self.image}]);
        let spec = json!({"nodeName": "node-a", "containers": containers});
        demand::testing::add_pod(&self.demand, "web", spec);
    }

    /// Fills the sample for a pod, and waits for the end of that.
    pub async fn fill(&self) {
        if !self.demand.has_image(&self.image) {
            self.add_pod();
        }
        self.filler
            .start(&self.image, Priority::Requested)
            .ended()
            .await;
    }

    pub async fn stop_upstream(&mut self) {
        self.upstream = None;
        // The server's tasks end when they are next polled.
        tokio::task::yield_now().await;
    }
}
