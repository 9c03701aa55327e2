//! `kubectl kuik why`: the story of a pod's images.

use anyhow::{Context, ensure};
use controller_kit::{
    cached,
    pods::{Container, Pod, PullPolicy},
};
use k8s_openapi::api::core::v1::Event;
use kube::{Api, ResourceExt, api::ListParams};
use kuik_core::{
    ImageRef,
    api::{
        cache::CachedImage,
        failover::{SWITCHES_ANNOTATION, Switch},
    },
    conditions::{self, READY},
    names::is_object_name,
    rewrite::{ContainerKind, Proxy, REWRITE_ANNOTATION},
};
use serde::Serialize;
use serde_json::Value;

use crate::{
    Finding,
    audit::uses::is_opted_out,
    cluster::Cluster,
    output::{self, printable},
    sources::Sources,
};

#[derive(Serialize)]
struct Report {
    pod: String,
    node: Option<String>,
    containers: Vec<Story>,
    /// What kuik's controllers have said of the pod, the oldest first.
    events: Vec<String>,
}

#[derive(Serialize)]
struct Story {
    name: String,
    /// As its author wrote it, or as the failover last did.
    image: String,
    state: String,
    rewrite: String,
    cache: String,
    switches: Vec<Switch>,
    alternates: Vec<String>,
    next: String,
}

/// What is known of one container.
struct Facts<'a> {
    pod: &'a Pod,
    container: &'a Container,
    written: &'a str,
    has_cache: bool,
    cached: Option<CachedImage>,
    has_alternates: bool,
}

pub async fn run(cluster: &Cluster, name: &str) -> anyhow::Result<Finding> {
    let name = name.strip_prefix("pod/").or_else(|| name.strip_prefix("pods/")).unwrap_or(name);
    ensure!(is_object_name(name), "{name:?} is not the name of a pod");
    let pod = Api::<Pod>::namespaced(cluster.client.clone(), &cluster.namespace).get(name).await?;
    let (sources, mut containers) = (Sources::list(cluster).await?, Vec::new());
    for (kind, _, container) in pod.spec.containers() {
        containers.push(tell(cluster, &sources, &pod, kind, container).await?);
    }

    let about = ListParams::default().fields(&format!("involvedObject.uid={}", pod.uid().unwrap_or_default()));
    let events = Api::<Event>::namespaced(cluster.client.clone(), &cluster.namespace).list(&about).await;
    let mut events = events.context("cannot list events")?.items;
    events.retain(|event| event.reporting_component.as_ref().is_some_and(|name| name.starts_with("kuik-")));
    events.sort_by_key(|event| event.last_timestamp.clone());
    let events =
        events.into_iter().filter_map(|event| Some(format!("{}: {}", event.reason?, event.message?))).collect();

    let report =
        Report { pod: format!("{}/{name}", cluster.namespace), node: pod.spec.node_name.clone(), containers, events };
    output::show(cluster.format, &report, |_| for_people(&report)).map(|()| Finding::Fine)
}

async fn tell(
    cluster: &Cluster,
    sources: &Sources,
    pod: &Pod,
    kind: ContainerKind,
    container: &Container,
) -> anyhow::Result<Story> {
    let written = pod.original(kind, container);
    let (mut listed, mut alternates) = (None, Vec::new());
    let image = written.parse().ok().map(|image: ImageRef| image.pulled());
    if let Some(image) = &image {
        listed = cached::of_repository(&cluster.client, image.repo()).await.context("cannot list CachedImages")?;
        alternates =
            sources.deciding(&cluster.namespace, image).map(|it| it.lists.alternates(image)).unwrap_or_default();
    }
    let facts = Facts {
        pod,
        container,
        written: &written,
        has_cache: listed.is_some(),
        cached: listed.into_iter().flatten().filter(|object| object.image() == image).max_by_key(CachedImage::is_ready),
        has_alternates: !alternates.is_empty(),
    };
    let mut journal: Value =
        pod.annotation(SWITCHES_ANNOTATION).and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default();
    let switches = journal
        .get_mut(&container.name)
        .and_then(|trail| serde_json::from_value(trail.get_mut("switches")?.take()).ok());
    Ok(Story {
        name: container.name.clone(),
        state: facts.state(),
        rewrite: facts.rewrite(),
        cache: facts.cache(),
        next: facts.next(),
        switches: switches.unwrap_or_default(),
        alternates: alternates.into_iter().map(|alternate| alternate.written).collect(),
        image: written.clone(),
    })
}

impl Facts<'_> {
    fn is_rewritten(&self) -> bool {
        self.written != self.container.image
    }

    fn is_opted_out(&self) -> bool {
        is_opted_out(&self.pod.namespace().unwrap_or_default(), self.pod)
    }

    fn failure(&self) -> Option<&str> {
        Some(&self.pod.status_of(&self.container.name)?.pull_failure()?.message)
    }

    fn state(&self) -> String {
        let pulled =
            self.pod.status_of(&self.container.name).map(|status| &status.image_id).filter(|id| !id.is_empty());
        match (self.failure(), pulled) {
            (Some(message), _) => format!("cannot pull: {message}"),
            (None, Some(id)) => format!("pulled as {}", id.rsplit('@').next().unwrap_or(id)),
            (None, None) => "not pulled yet".into(),
        }
    }

    fn rewrite(&self) -> String {
        let why = match self.pod.annotation(REWRITE_ANNOTATION) {
            _ if self.is_rewritten() => return format!("to {}", self.container.image),
            _ if !self.has_cache => "there is no image cache for it",
            _ if self.is_opted_out() => "the cache leaves this pod alone, by its namespace or its label",
            _ if self.container.image_pull_policy == PullPolicy::Never => "imagePullPolicy is Never",
            Some("false") => "it got its image back, since its node's proxy did not answer",
            Some(_) => "the cache's filters leave it out, or its name cannot be rewritten",
            None => "the cache is a mirror, or it was down or not installed when the pod was made",
        };
        format!("none: {why}")
    }

    fn cache(&self) -> String {
        let Some((object, status)) = self.cached.as_ref().and_then(|object| Some((object, object.status.as_ref()?)))
        else {
            return "not cached".into();
        };
        let mut parts = vec![format!("{} is {}", object.name_any(), status.phase.as_deref().unwrap_or_default())];
        parts.extend(status.private.then(|| "private".into()));
        parts.extend(status.filled_from.iter().map(|source| format!("filled from {source}")));
        let failed = [READY, "UpToDate"]
            .map(|kind| conditions::find(&status.conditions, kind).filter(|it| it.status == "False"));
        parts.extend(failed.into_iter().flatten().map(|condition| condition.message.clone()));
        parts.join("; ")
    }

    fn next(&self) -> String {
        let status = self.cached.as_ref().and_then(|object| object.status.as_ref());
        let reason =
            status.and_then(|status| conditions::find(&status.conditions, READY)).map_or("", |ready| &ready.reason);
        let is_ready = self.cached.as_ref().is_some_and(CachedImage::is_ready);
        let proxy_is_down =
            |message| Proxy::named_in(&self.container.image).is_some_and(|it| it.is_unreachable(message));
        let advice = match self.failure() {
            _ if self.written.parse::<ImageRef>().is_err() => "correct the image's name",
            Some(message) if proxy_is_down(message) => "look at the pod of kuik-image-cache-proxy on this node",
            Some(message) if message.contains("needs credentials") || reason == "Unauthorized" => {
                "give the pod or its ServiceAccount a pull secret that the registry accepts, and create the pod again"
            }
            Some(_) if is_ready && self.is_opted_out() => {
                "the image is cached: create the pod again where the cache takes it on"
            }
            Some(_) if is_ready && !self.is_rewritten() => {
                "the image is cached: delete the pod, and its successor pulls from the cache"
            }
            Some(_) if is_ready => "the image is cached: wait for the node's next try, or run kubectl kuik status",
            Some(_) if ["DiskFull", "StoreFull", "StoreUnavailable", "StoreFailed"].contains(&reason) => {
                "mend the cache's store"
            }
            Some(_) if self.has_alternates => "read the pod's events for what each alternate answered",
            Some(_) if reason == "NotFound" => "check the tag: the registry does not have it",
            Some(_) => {
                "list an equivalent repository in an AlternateImageSource, or bring the image with kubectl kuik import"
            }
            None if is_ready && !self.is_opted_out() => "nothing: the image is served with or without its registry",
            None if self.has_alternates => "run kubectl kuik audit, which checks its alternates",
            None if self.cached.is_some() && !self.is_opted_out() => {
                "wait until it is cached; until then it needs its registry"
            }
            None => "it needs its registry: have the image cache take it on, or list an alternate",
        };
        advice.into()
    }
}

fn for_people(report: &Report) -> String {
    let mut lines = vec![format!("Pod {} on {}", report.pod, report.node.as_deref().unwrap_or("no node yet"))];
    for story in &report.containers {
        lines.extend([String::new(), format!("{}: {}", story.name, story.image)]);
        let switches = story
            .switches
            .iter()
            .map(|it| ("switch", format!("{} from {} to {}", it.time.0, it.old_image, it.new_image)));
        let facts = [("state", &story.state), ("rewrite", &story.rewrite), ("cache", &story.cache)];
        let facts = facts.into_iter().map(|(label, text)| (label, text.clone())).chain(switches);
        let facts = facts
            .chain(story.alternates.iter().map(|it| ("alternate", it.clone())))
            .chain([("next", story.next.clone())]);
        lines.extend(facts.map(|(label, text)| format!("  {label:<10} {text}")));
    }
    if !report.events.is_empty() {
        lines.extend(
            [String::new(), "Events:".into()].into_iter().chain(report.events.iter().map(|it| format!("  {it}"))),
        );
    }
    lines.iter().map(|line| printable(line) + "\n").collect()
}
