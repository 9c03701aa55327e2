//! `kubectl kuik why`: the story of a pod's images.

mod advice;
mod cause;
mod story;
mod target;

use anyhow::Context;
use image_usage::{
    images::{self, NamedImage},
    pods::Pod,
};
use k8s_openapi::api::core::v1::Event;
use kube::{ResourceExt, api::ListParams};
use serde::Serialize;

use self::story::Story;
use crate::{
    cluster::Cluster,
    output::{self, Finding, printable},
    routing::{
        self, CacheView, Installation,
        dry_run::{self, Origin},
    },
    sources::Sources,
};

#[derive(Serialize)]
struct Report {
    /// `namespace/name`, or what stands for the pod of a workload that has none.
    pod: String,
    node: Option<String>,
    containers: Vec<Story>,
    /// What kuik's controllers have said of the pod, the oldest first.
    events: Vec<String>,
    /// What the caller may not read.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    unseen: Vec<String>,
}

/// What one of kuik's controllers has said of the pod.
pub struct PodEvent {
    reason: String,
    message: String,
}

pub async fn run(cluster: &Cluster, target: &str) -> anyhow::Result<Finding> {
    let (pod, cache, sources) = tokio::try_join!(
        target::find(cluster, target),
        CacheView::read(cluster),
        Sources::list(cluster)
    )?;
    let name = match &pod.metadata.name {
        Some(name) => name.clone(),
        None => format!("(the next of {target})"),
    };
    let mut unseen = sources.unseen.clone();
    let mut admitted = None;
    if let Installation::Hidden = cache.installation {
        unseen.insert(0, routing::HIDDEN.into());
        admitted = Some(dry_run::pod_of(cluster, &origin_of(cluster, &pod)).await);
    }
    let events = events(cluster, &pod).await?;
    let tell = |named: NamedImage| {
        let told = admitted
            .as_ref()
            .map(|admitted| dry_run::explained_cover(&cluster.namespace, admitted, &named.written));
        story::tell(&cache, &sources, &pod, &events, &named, told)
    };
    let report = Report {
        pod: format!("{}/{name}", cluster.namespace),
        node: pod.spec.node_name.clone(),
        containers: images::named_by(&pod).map(tell).collect(),
        events: events
            .iter()
            .map(|event| format!("{}: {}", event.reason, event.message))
            .collect(),
        unseen,
    };
    output::show(cluster.format, &report, |_| for_people(&report))?;
    Ok(Finding::Fine)
}

/// The pod itself or, if it does not exist yet, its workload.
fn origin_of(cluster: &Cluster, pod: &Pod) -> Origin {
    let (kind, name) = match (&pod.metadata.name, pod.owner_references().first()) {
        (None, Some(owner)) => (owner.kind.clone(), owner.name.clone()),
        _ => ("Pod".into(), pod.name_any()),
    };
    Origin {
        namespace: cluster.namespace.clone(),
        kind,
        name,
        custom_labels: None,
    }
}

async fn events(cluster: &Cluster, pod: &Pod) -> anyhow::Result<Vec<PodEvent>> {
    let Some(uid) = pod.uid() else {
        return Ok(Vec::new());
    };
    let api = cluster.within::<Event>(Some(&cluster.namespace));
    let about_pod = ListParams::default().fields(&format!("involvedObject.uid={uid}"));
    let mut events = api
        .list(&about_pod)
        .await
        .context("cannot list events")?
        .items;
    events.sort_by_key(|event| event.last_timestamp.clone());

    let mut ours = Vec::new();
    for event in events {
        let is_ours = event
            .reporting_component
            .is_some_and(|name| name.starts_with("kuik-"));
        if is_ours && let (Some(reason), Some(message)) = (event.reason, event.message) {
            ours.push(PodEvent { reason, message });
        }
    }
    Ok(ours)
}

fn for_people(report: &Report) -> String {
    let node = report.node.as_deref().unwrap_or("no node yet");
    let mut lines = vec![format!("Pod {} on {node}", report.pod)];
    for story in &report.containers {
        lines.push(String::new());
        lines.push(format!("{}: {}", story.name, story.image));
        lines.push(fact("state", &story.state));
        lines.push(fact("rewrite", &story.rewrite));
        lines.push(fact("cache", &story.cache));
        for switch in &story.switches {
            let text = format!(
                "{} from {} to {}",
                switch.time.0, switch.old_image, switch.new_image
            );
            lines.push(fact("switch", &text));
        }
        for alternate in &story.alternates {
            lines.push(fact("alternate", alternate));
        }
        lines.push(fact("next", &story.next));
    }
    if !report.events.is_empty() {
        lines.push(String::new());
        lines.push("Events:".into());
        lines.extend(report.events.iter().map(|event| format!("  {event}")));
    }
    if !report.unseen.is_empty() {
        lines.push(String::new());
        lines.extend(report.unseen.iter().map(|what| format!("Note: {what}")));
    }
    lines.iter().map(|line| printable(line) + "\n").collect()
}

fn fact(label: &str, text: &str) -> String {
    format!("  {label:<10} {text}")
}
