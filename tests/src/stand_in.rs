//! The pod that stands for one of the cache's processes. Routing goes by the readiness of such
//! pods.

use std::time::Duration;

use anyhow::Result;
use kuik_core::{rewrite::POLICY_LABEL, transfer::CACHE_NAME};
use serde_json::{Value, json};
use tokio_util::task::AbortOnDropHandle;

use crate::{
    api::{Api, condition, text},
    node::RUN_AS_PROCESS,
    objects::{pod, with},
    sandbox,
};

const IMAGE: &str = "localhost/process";
const PROBE_PERIOD: Duration = Duration::from_millis(250);
/// A probe that fails to connect counts at once, like a container that has ended. One that hangs
/// takes this long.
const PROBE_TIMEOUT: Duration = Duration::from_secs(6);

/// A pod whose Ready condition follows a process's `/readyz`.
pub struct StandIn {
    api: Api,
    /// `namespace/name`.
    name: String,
    _prober: AbortOnDropHandle<()>,
}

/// Creates a pod of `account` (`namespace/name`) on `node`, which that node leaves alone.
pub async fn create_pod(api: &Api, account: &str, node: &str, mut labels: Value) -> Result<Value> {
    let (namespace, name) = account.split_once('/').unwrap_or(("default", account));
    labels[RUN_AS_PROCESS] = json!("true");
    labels[POLICY_LABEL] = json!("ignore");
    let metadata =
        json!({"generateName": format!("{name}-"), "namespace": namespace, "labels": labels});
    let pod = with(pod("", node, &[IMAGE]), "/metadata", metadata);
    api.create(with(pod, "/spec/serviceAccountName", name))
        .await
}

impl StandIn {
    /// Stands for the `component` of the cache that serves its admin pages at `admin`.
    pub async fn create(api: &Api, component: &str, node: &str, admin: &str) -> Result<Self> {
        let labels =
            json!({"app.kubernetes.io/name": CACHE_NAME, "app.kubernetes.io/component": component});
        let pod = create_pod(api, &format!("{CACHE_NAME}/{CACHE_NAME}"), node, labels).await?;
        let name = format!("{CACHE_NAME}/{}", text(&pod["metadata"]["name"]));
        let prober = tokio::spawn(probe(
            api.clone(),
            name.clone(),
            component.into(),
            format!("http://{admin}/readyz"),
        ));
        Ok(Self {
            api: api.clone(),
            name,
            _prober: AbortOnDropHandle::new(prober),
        })
    }

    /// Waits until the API server shows the pod as ready.
    pub async fn until_ready(&self) -> Result<()> {
        self.api.until("Pod", &self.name, is_ready).await?;
        Ok(())
    }

    /// Waits until the API server shows the pod as not ready.
    pub async fn until_unready(&self) -> Result<()> {
        self.api
            .until("Pod", &self.name, |pod| !is_ready(pod))
            .await?;
        Ok(())
    }
}

fn is_ready(pod: &Value) -> bool {
    condition(pod, "Ready")["status"] == "True"
}

async fn probe(api: Api, name: String, container: String, url: String) {
    let http = sandbox::http();
    let mut reported = (false, false);
    loop {
        let reply = http.get(&url).timeout(PROBE_TIMEOUT).send().await;
        let is_running = reply.is_ok();
        let is_ready = reply.is_ok_and(|reply| reply.status().is_success());
        if (is_running, is_ready) != reported {
            let conditions =
                json!([{"type": "Ready", "status": if is_ready { "True" } else { "False" }}]);
            let state = if is_running { "running" } else { "waiting" };
            let container = json!({
                "name": container,
                "image": IMAGE,
                "imageID": "",
                "ready": is_ready,
                "restartCount": 0,
                "state": {state: {}},
            });
            let status = json!({
                "phase": "Running",
                "podIP": "127.0.0.1",
                "conditions": conditions,
                "containerStatuses": [container],
            });
            if api
                .patch("Pod", &format!("{name}/status"), json!({"status": status}))
                .await
                .is_ok()
            {
                reported = (is_running, is_ready);
            }
        }
        tokio::time::sleep(PROBE_PERIOD).await;
    }
}
