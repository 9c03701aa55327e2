//! What has happened to one container's image. Nothing here does I/O.

use cache_client::{
    registries::RegistryState,
    route::{Cover, Exclusion, Moves, RewritePolicy},
};
use image_usage::{
    images::{NamedImage, Place, Slot},
    pods::Pod,
};
use kube::ResourceExt;
use kuik_core::{
    api::{
        cache::{CachedImage, UP_TO_DATE},
        failover::{SWITCHES_ANNOTATION, Switch},
    },
    conditions::{self, READY},
    rewrite::REWRITE_ANNOTATION,
};
use serde::Serialize;
use serde_json::Value;

use super::{PodEvent, advice::Situation};
use crate::{
    routing::{CacheView, Installation, Subject},
    sources::Sources,
};

#[derive(Serialize)]
pub struct Story {
    /// The name of the container or the volume, or the annotation's key.
    pub name: String,
    /// The image as its author wrote it, or as the failover last did.
    pub image: String,
    pub state: String,
    pub rewrite: String,
    pub cache: String,
    pub switches: Vec<Switch>,
    pub alternates: Vec<String>,
    /// What to try next.
    pub next: String,
}

/// `told` is the webhook's answer to a caller who may not read the cache's objects.
pub fn tell(
    cache: &CacheView,
    sources: &Sources,
    pod: &Pod,
    events: &[PodEvent],
    named: &NamedImage,
    told: Option<Cover>,
) -> Story {
    let slot = named.slot;
    let mut story = Story {
        name: slot.name.into(),
        image: named.written.clone(),
        state: pull_state(pod, slot),
        rewrite: "none: it is not the name of an image".into(),
        cache: "not cached".into(),
        switches: switches(pod, slot).unwrap_or_default(),
        alternates: Vec::new(),
        next: "correct the image's name".into(),
    };
    let Ok(image) = named.parse() else {
        return story;
    };

    let namespace = pod.namespace().unwrap_or_default();
    if let Some(source) = sources.deciding(&namespace, &image) {
        let alternates = source.lists.alternates(&image).into_iter();
        story.alternates = alternates.map(|alternate| alternate.written).collect();
    }
    let object = cache.objects.get(&image);
    if let Some(description) = object.and_then(describe_cached) {
        story.cache = description;
    }
    if let Some(cover) = &told {
        story.cache = describe_cover(cover);
    }

    let subject = Subject {
        namespace: &namespace,
        pod,
        slot,
        written: &named.written,
        image: &image,
    };
    story.rewrite = describe_rewrite(subject, &cache.installation);
    let registries = RegistryState::of_each(cache.objects.values());
    let registry = registries.get(image.repo().registry());
    let situation = Situation {
        events,
        is_registry_down: registry.and_then(RegistryState::down).is_some(),
        subject,
        installation: &cache.installation,
        object,
        told,
        has_alternates: !story.alternates.is_empty(),
    };
    story.next = situation.advice();
    story
}

fn switches(pod: &Pod, slot: Slot) -> Option<Vec<Switch>> {
    let journal: Value = serde_json::from_str(pod.annotation(SWITCHES_ANNOTATION)?).ok()?;
    serde_json::from_value(journal[slot.container_name()?]["switches"].clone()).ok()
}

fn pull_state(pod: &Pod, slot: Slot) -> String {
    let Some(status) = slot.status(pod) else {
        let state = match slot.place {
            Place::Container { .. } => "not pulled yet",
            Place::Volume { .. } => "a volume; a failed pull shows on the container that mounts it",
            Place::Annotation => "only listed; this pod does not pull it",
        };
        return state.into();
    };
    if let Some(failure) = status.pull_failure() {
        return format!("cannot pull: {}", failure.message);
    }
    if status.image_id.is_empty() {
        return "not pulled yet".into();
    }
    let digest = status.image_id.rsplit('@').next().unwrap_or_default();
    format!("pulled as {digest}")
}

fn describe_cached(object: &CachedImage) -> Option<String> {
    let status = object.status.as_ref()?;
    let phase = status.phase.as_deref().unwrap_or_default();
    let mut parts = vec![format!("{} is {phase}", object.name_any())];
    if status.private {
        parts.push("private".into());
    }
    if let Some(source) = &status.filled_from {
        parts.push(format!("filled from {source}"));
    }
    if let Some(node) = &status.filled_from_node {
        parts.push(format!("filled from the node {node}"));
    }
    for type_ in [READY, UP_TO_DATE] {
        if let Some(failed) = conditions::find_false(&status.conditions, type_) {
            parts.push(failed.message.clone());
        }
    }
    Some(parts.join("; "))
}

fn describe_cover(cover: &Cover) -> String {
    match cover {
        Cover::Served => "served by the cache".into(),
        Cover::ServedByPeers => "served by the nodes that hold it".into(),
        Cover::Unchecked(why) => format!("unknown: {why}"),
        Cover::NotServed(why) => format!("not served: {why}"),
    }
}

fn describe_rewrite(subject: Subject, installation: &Installation) -> String {
    let moves = Moves::of(subject.pod);
    let container = subject.slot.container_name();
    let last_move = container.and_then(|name| moves.last(name, subject.written));
    let current = subject.slot.image;
    match last_move {
        Some(last) if subject.is_rewritten() => format!("to {current}, since {}", last.cause),
        None if subject.is_rewritten() => format!("to {current}"),
        Some(last) => format!("none: it got its own name back, since {}", last.cause),
        None => format!("none: {}", why_never_rewritten(subject, installation)),
    }
}

fn why_never_rewritten(subject: Subject, installation: &Installation) -> String {
    let routing = match installation {
        Installation::Absent => return "there is no image cache for it".into(),
        Installation::NoWebhook => return Exclusion::NoWebhook.to_string(),
        Installation::Hidden => return "you may not see the cache's settings".into(),
        Installation::Unknown(why) => return format!("the reason is unknown, since {why}"),
        Installation::Routing(routing) => routing,
    };
    let nodes = routing.nodes_for(subject.pod);
    let exclusion = routing.with_facts(subject, &nodes, |facts| {
        facts.rename_obstacle().or(facts.scope.exclusion().cloned())
    });
    if let Some(exclusion) = exclusion {
        return exclusion.to_string();
    }

    let created = &subject.pod.metadata.creation_timestamp;
    let was_seen_by_webhook = subject.pod.annotation(REWRITE_ANNOTATION).is_some();
    let why = if !routing.settings.rewrite_images {
        "the cache runs with --rewrite-images=false"
    } else if subject.slot.place == Place::Annotation {
        "the pods that pull it are rewritten, and this one does not"
    } else if created.is_none() {
        "the pod does not exist yet"
    } else if routing.is_unconfirmed(subject.image) {
        "its cached copy came from a node, so a pod gets that only after its own pull has failed"
    } else if routing.settings.rewrite_policy == RewritePolicy::OnFailure {
        "a pod keeps its name unless its pull fails and the cache can serve it"
    } else if was_seen_by_webhook && subject.slot.place.editable_list().is_none() {
        "it cannot be changed later, and was not yet served by the cache"
    } else if was_seen_by_webhook {
        "when the pod was created, a pull through the proxy was not known to be allowed, or was known to fail"
    } else if *created <= routing.configuration.metadata.creation_timestamp {
        "the pod is older than the cache"
    } else {
        "the cache's webhook did not rewrite pods when this one was created"
    };
    why.into()
}
