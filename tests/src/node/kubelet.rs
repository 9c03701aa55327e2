//! One pod's life on a node, reported as a kubelet reports it.

use std::{collections::HashMap, sync::Arc, time::Duration};

use serde_json::{Value, json};
use tokio::{sync::watch, time::Instant};

use super::{Node, agent, pull};
use crate::api::{Api, items, text};

/// How long a failure shows as `ErrImagePull`, and when the next pull follows. A kubelet takes ten times as long.
const FAILURE_SHOWN: Duration = Duration::from_secs(1);
const BACKOFF: Duration = Duration::from_secs(2);

struct Attempt {
    image: String,
    at: Instant,
    /// The image ID, or the runtime's error.
    outcome: Result<String, String>,
}

pub(super) async fn run(api: Api, node: Arc<Node>, mut updates: watch::Receiver<Value>) {
    let (mut attempts, mut reported) = (HashMap::new(), Value::Null);
    loop {
        let _ = node.paused.subscribe().wait_for(|paused| !paused).await;
        let pod = updates.borrow_and_update().clone();
        let name = format!("{}/{}", text(&pod["metadata"]["namespace"]), text(&pod["metadata"]["name"]));
        if !pod["metadata"]["deletionTimestamp"].is_null() {
            let options = json!({"gracePeriodSeconds": 0, "preconditions": {"uid": pod["metadata"]["uid"]}});
            let path = crate::api::path("Pod", &name).unwrap_or_default();
            let _ = api.request(http::Method::DELETE, &path, "application/json", &options).await;
        } else if !matches!(text(&pod["status"]["phase"]), "Succeeded" | "Failed") {
            let status = if pod["metadata"]["labels"]["eraser.sh/type"].is_string() {
                let deleted = updates.wait_for(|pod| !pod["metadata"]["deletionTimestamp"].is_null());
                tokio::select! {
                    status = agent::run(&api, &node, &name, &pod) => status,
                    Ok(()) = async { deleted.await.map(drop) } => continue,
                }
            } else {
                sync(&api, &node, &pod, &mut attempts).await
            };
            let patch = json!({"metadata": {"uid": pod["metadata"]["uid"]}, "status": status});
            if status != reported && api.patch("Pod", &format!("{name}/status"), patch).await.is_ok() {
                reported = status;
            }
        }
        if let Ok(Err(_)) = tokio::time::timeout(FAILURE_SHOWN / 2, updates.changed()).await {
            return;
        }
    }
}

/// Pulls what is due, and gives the pod's status.
async fn sync(api: &Api, node: &Node, pod: &Value, attempts: &mut HashMap<String, Attempt>) -> Value {
    let (mut status, mut initializing, mut ready) = (json!({}), false, true);
    let started = &pod["metadata"]["creationTimestamp"];
    for (list, statuses) in [
        ("initContainers", "initContainerStatuses"),
        ("containers", "containerStatuses"),
        ("ephemeralContainers", "ephemeralContainerStatuses"),
    ] {
        let mut reports = Vec::new();
        for container in items(&pod["spec"][list]) {
            let (name, image) = (text(&container["name"]), text(&container["image"]));
            let is_current =
                |last: &Attempt| last.image == image && (last.outcome.is_ok() || last.at.elapsed() < BACKOFF);
            if !initializing && !attempts.get(name).is_some_and(is_current) {
                let outcome = pull::pull(api, node, pod, container).await.map_err(|error| format!("{error:#}"));
                attempts.insert(name.into(), Attempt { image: image.into(), at: Instant::now(), outcome });
            }
            let attempt = attempts.get(name).filter(|_| !initializing);
            let runs_once = list == "initContainers" && container["restartPolicy"] != "Always";
            let waiting = |reason, message| json!({"waiting": {"reason": reason, "message": message}});
            let state = match attempt.map(|attempt| (&attempt.outcome, attempt.at.elapsed() < FAILURE_SHOWN)) {
                None => waiting("PodInitializing", String::new()),
                Some((Ok(_), _)) if runs_once => json!({"terminated": {"exitCode": 0, "reason": "Completed"}}),
                Some((Ok(_), _)) => json!({"running": {"startedAt": started}}),
                Some((Err(why), true)) => waiting("ErrImagePull", format!("failed to pull image {image:?}: {why}")),
                Some((Err(why), false)) => {
                    waiting("ImagePullBackOff", format!("Back-off pulling image {image:?}: ErrImagePull: {why}"))
                }
            };
            let id = attempt.and_then(|attempt| attempt.outcome.clone().ok());
            initializing |= list == "initContainers" && id.is_none();
            ready &= list == "ephemeralContainers" || id.is_some();
            let (up, id) = (id.is_some(), id.unwrap_or_default());
            reports.push(
                json!({"name": name, "image": image, "imageID": id, "ready": up, "restartCount": 0, "state": state}),
            );
        }
        status[statuses] = reports.into();
    }
    status["phase"] = (if ready { "Running" } else { "Pending" }).into();
    let holds = if ready { "True" } else { "False" };
    status["conditions"] = json!([{"type": "Ready", "status": holds, "lastTransitionTime": started}]);
    status
}
