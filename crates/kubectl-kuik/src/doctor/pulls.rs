//! Proves that each node's runtime pulls through its proxy.
//!
//! A pod on each node names the empty image of [`kuik_core::probe`], which only the cache has. The
//! image has no program, so nothing runs. The pod is deleted as soon as its node has reported.

use std::time::Duration;

use anyhow::{Context, bail};
use cache_client::route::Settings;
use controller_kit::{describe, if_found};
use futures::{StreamExt, stream};
use image_usage::pods::{ContainerStatus, Pod};
use k8s_openapi::api::core::v1 as core;
use kube::{
    Api, ResourceExt,
    api::{DeleteParams, ListParams, PostParams},
};
use kuik_core::{probe, rewrite::POLICY_LABEL, selector::Selector, text::some_of};
use serde_json::json;
use tokio::time::{Instant, sleep};

use super::{
    check::{Check, Topic},
    survey::{Node, Survey},
};
use crate::{cluster::Cluster, flags::DoctorFlags, output};

const TOPIC: Topic = Topic("pulls");
/// Its value tells one run's pods from another's.
const RUN_LABEL: &str = "kuik.enix.io/doctor";
const NODES_AT_ONCE: usize = 16;
const POLL: Duration = Duration::from_secs(1);

/// The container that has the proxy's address in its image.
const BY_NAME: &str = "by-name";
/// The container that only a runtime which uses the mirror can pull for.
const BY_MIRROR: &str = "by-mirror";

/// What came of one node's pod. Each text is the cause, in the words of the node or the API server.
enum Outcome {
    Pulled,
    Failed(String),
    MirrorIgnored(String),
    Untried(String),
}

struct Prober<'a> {
    cluster: &'a Cluster,
    settings: &'a Settings,
    timeout: Duration,
    run: String,
}

pub async fn prove(
    cluster: &Cluster,
    flags: &DoctorFlags,
    survey: &Survey,
    settings: &Settings,
) -> anyhow::Result<Vec<Check>> {
    let selector: Selector = flags.nodes.as_deref().unwrap_or_default().parse()?;
    let mut nodes: Vec<_> = survey.linux_nodes().collect();
    nodes.retain(|node| node.is_ready && selector.matches(&node.labels));
    if nodes.is_empty() {
        let remedy = "check --nodes, and that the nodes are Ready";
        return Ok(vec![TOPIC.unknown("there is no node to try", remedy)]);
    }

    let prober = Prober {
        cluster,
        settings,
        timeout: flags.timeout,
        run: jiff::Timestamp::now().as_nanosecond().to_string(),
    };
    let bar = output::count_progress("pulling on each node", nodes.len());
    let outcomes = stream::iter(nodes)
        .map(async |node| {
            let outcome = prober.try_node(node).await;
            bar.inc(1);
            let untried = |error| Outcome::Untried(controller_kit::explain(&error));
            (node.name.as_str(), outcome.unwrap_or_else(untried))
        })
        .buffered(NODES_AT_ONCE)
        .collect::<Vec<_>>();
    let outcomes = tokio::select! {
        outcomes = outcomes => Some(outcomes),
        _ = tokio::signal::ctrl_c() => None,
    };

    let mut checks = Vec::new();
    if let Err(error) = prober.clean_up().await {
        checks.push(TOPIC.unknown(
            format!("pods of this check may be left: {}", describe(&error)),
            format!(
                "delete the pods labelled {RUN_LABEL} in {}",
                settings.namespace
            ),
        ));
    }
    let Some(outcomes) = outcomes else {
        bail!("interrupted");
    };
    checks.extend(sum_up(&outcomes, settings));
    Ok(checks)
}

impl Prober<'_> {
    fn pods(&self) -> Api<Pod> {
        self.cluster.within(Some(&self.settings.namespace))
    }

    async fn try_node(&self, node: &Node) -> anyhow::Result<Outcome> {
        let creator = self.cluster.within(Some(&self.settings.namespace));
        let pod = self.pod_for(node)?;
        let name = creator
            .create(&PostParams::default(), &pod)
            .await?
            .name_any();

        let deadline = Instant::now() + self.timeout;
        let outcome = loop {
            sleep(POLL).await;
            if let Some(outcome) = self.outcome_of(&self.pods().get(&name).await?) {
                break outcome;
            }
            if Instant::now() >= deadline {
                break Outcome::Untried(format!("it reported no pull within {:?}", self.timeout));
            }
        };
        if_found(self.pods().delete(&name, &DeleteParams::default()).await)?;
        Ok(outcome)
    }

    /// Deletes what is left of this run's pods, and those of a run that was killed.
    async fn clean_up(&self) -> kube::Result<()> {
        let own = ListParams::default().labels(&format!("{RUN_LABEL}={}", self.run));
        let expired = ListParams::default().labels(RUN_LABEL);
        let expired = expired.fields("status.phase=Failed");
        for pods in [own, expired] {
            let params = DeleteParams::default();
            self.pods().delete_collection(&params, &pods).await?;
        }
        Ok(())
    }

    fn pod_for(&self, node: &Node) -> anyhow::Result<core::Pod> {
        let image = probe::image(&node.info.architecture);
        let proxied = self.settings.proxy().rewrite(&image);
        let proxied = proxied.context("it reports no valid architecture")?;
        // The image would run as root, so the kubelet goes no further than the pull.
        let container = |name: &str, image: &str| {
            json!({
                "name": name,
                "image": image,
                "imagePullPolicy": "Always",
                "securityContext": {
                    "runAsNonRoot": true,
                    "allowPrivilegeEscalation": false,
                    "capabilities": {"drop": ["ALL"]},
                },
            })
        };
        let mut containers = vec![container(BY_NAME, &proxied)];
        if self.settings.has_mirror() {
            containers.push(container(BY_MIRROR, &image));
        }
        Ok(serde_json::from_value(json!({
            "metadata": {
                "generateName": "kuik-doctor-",
                "labels": {RUN_LABEL: self.run, POLICY_LABEL: "ignore"},
            },
            "spec": {
                "nodeName": node.name,
                "tolerations": [{"operator": "Exists"}],
                // It then takes no address, and needs no network plugin.
                "hostNetwork": true,
                "automountServiceAccountToken": false,
                "enableServiceLinks": false,
                "restartPolicy": "Never",
                "terminationGracePeriodSeconds": 0,
                "activeDeadlineSeconds": self.timeout.as_secs().saturating_mul(2),
                "containers": containers,
            },
        }))?)
    }

    /// Gives `None` while the node has not reported on every pull.
    fn outcome_of(&self, pod: &Pod) -> Option<Outcome> {
        let pull = |container| pod.status_of(container).and_then(result_of_pull);
        let Some(by_name) = pull(BY_NAME) else {
            let refused = Outcome::Untried("it has no room for one more pod".into());
            return (pod.status.phase == "Failed").then_some(refused);
        };
        if let Err(cause) = by_name {
            return Some(Outcome::Failed(cause));
        }
        if self.settings.has_mirror()
            && let Err(cause) = pull(BY_MIRROR)?
        {
            return Some(Outcome::MirrorIgnored(cause));
        }
        Some(Outcome::Pulled)
    }
}

/// Gives `None` until the pull has ended.
fn result_of_pull(status: &ContainerStatus) -> Option<Result<(), String>> {
    if let Some(failure) = status.pull_failure() {
        return Some(Err(failure.message.clone()));
    }
    // The kubelet tries to create a container only once it has the image.
    let has_tried_to_create = status
        .waiting()
        .is_some_and(|waiting| waiting.reason.starts_with("CreateContainer"));
    (has_tried_to_create || !status.image_id.is_empty()).then_some(Ok(()))
}

fn sum_up(outcomes: &[(&str, Outcome)], settings: &Settings) -> Vec<Check> {
    let mut failed = Vec::new();
    let mut ignoring = Vec::new();
    let mut untried = Vec::new();
    for (node, outcome) in outcomes {
        match outcome {
            Outcome::Pulled => {}
            Outcome::Failed(cause) => failed.push((node, cause)),
            Outcome::MirrorIgnored(cause) => ignoring.push((node, cause)),
            Outcome::Untried(cause) => untried.push((node, cause)),
        }
    }
    let message = |what: &str, nodes: &[(&&str, &String)]| {
        let (first, cause) = nodes.first()?;
        let names = some_of(nodes.iter().map(|(node, _)| node), 5);
        Some(format!("{what} on {names}. {first}: {cause}"))
    };

    let mut checks = Vec::new();
    if let Some(message) = message("the runtime cannot pull through the proxy", &failed) {
        let remedy = format!(
            "check that a proxy runs there, that it reaches the cache's Service, and that the \
             runtime allows plain HTTP to localhost:{}",
            settings.proxy_port
        );
        checks.push(TOPIC.problem(message, remedy));
    }
    if let Some(message) = message("the runtime ignores the mirror", &ignoring) {
        let remedy = "set containerd's registry.config_path to the directory that the proxy \
                      writes to, and no other, and restart containerd";
        checks.push(TOPIC.problem(message, remedy));
    }
    if let Some(message) = message("no pull was tried", &untried) {
        let remedy = format!(
            "look at the events in {}, and run this again with a longer --timeout",
            settings.namespace
        );
        checks.push(TOPIC.unknown(message, remedy));
    }
    if checks.is_empty() {
        let count = outcomes.len();
        let message = format!("each of {count} nodes has pulled from the cache through its proxy");
        checks.push(TOPIC.ok(message));
    }
    checks
}
