//! What the webhook changes in a pod.

use std::collections::BTreeMap;

use cache_client::route::{Decision, Name, Scope};
use image_usage::{
    images::{self, IMAGES_ANNOTATION, Place, Slot},
    pods::Pod,
};
use kuik_core::{
    Digest, ImageRef, Repo,
    rewrite::{MANAGED_LABEL, PENDING_ANNOTATION, REWRITE_ANNOTATION},
};
use serde_json::{Value, json};

use crate::demand::{Rules, Selected, proxied_repos};

/// The webhook's answer for one pod.
#[derive(Default)]
pub struct Mutation<'a> {
    /// JSON Patch operations.
    pub patch: Vec<Value>,
    /// The images that are new to the pod, as they will be after the patch.
    pub arriving: Vec<Selected<'a>>,
    /// The images that the patch points at the proxy.
    pub rewritten: Vec<ImageRef>,
    /// Shown by kubectl to whoever sent the pod.
    pub warnings: Vec<String>,
}

/// Which of the webhook's registrations is being called.
#[derive(Clone, Copy, PartialEq)]
pub enum Stage {
    /// The first, which leaves rewriting to the last.
    First,
    Last,
    /// The first, where there is no other.
    Only,
}

/// A pod that is created, or updated from `old`.
pub struct Request<'a> {
    pub namespace: &'a str,
    pub pod: &'a Pod,
    pub old: Option<&'a Pod>,
    pub stage: Stage,
}

impl Request<'_> {
    /// A new image restarts a container, so an update rewrites only what the update itself changes.
    fn is_arriving(&self, slot: Slot) -> bool {
        let is_same = |was: Slot| was.name == slot.name && was.image == slot.image;
        self.old.is_none_or(|old| !images::slots(old).any(is_same))
    }
}

/// `pinned_digest` tells what a held tag is pinned to. `decide` chooses the name of one image, given
/// the repositories that the pod pulls through the proxy so far.
pub fn mutate<'a>(
    rules: &Rules,
    request: &Request<'a>,
    is_repo_in_demand: impl Fn(&ImageRef) -> bool,
    pinned_digest: impl Fn(&ImageRef) -> Option<Digest>,
    decide: impl Fn(&Selected, &[Repo]) -> Decision,
) -> Mutation<'a> {
    let Request {
        namespace,
        pod,
        old,
        stage,
    } = *request;
    let scope = rules.pod_scope(namespace, pod);
    let mut mutation = Mutation::default();
    if stage != Stage::Last && !matches!(scope, Scope::Ignored(_)) {
        mutation.warnings = invalid_images(request);
    }
    let selected = rules.select(namespace, pod, is_repo_in_demand);
    let proxied = proxied_repos(&selected);
    mutation.arriving = selected
        .into_iter()
        .filter(|selected| request.is_arriving(selected.slot))
        .collect();

    // This holds for every pod, since opting out must not be a way to keep the proxy's name.
    for selected in &mut mutation.arriving {
        if selected.is_proxied
            && decide(selected, &proxied) == Decision::Use(Name::Original)
            && let Some(path) = selected.slot.place.pointer()
        {
            mutation.patch.push(replace(&path, &selected.written));
            selected.is_proxied = false;
        }
    }

    let mut annotations = pin_held_tags(&mut mutation, pod, pinned_digest);
    let is_pending = pod.annotation(PENDING_ANNOTATION).is_some();
    if stage == Stage::Last && is_pending {
        let path = entry_path("annotations", PENDING_ANNOTATION);
        mutation.patch.push(json!({"op": "remove", "path": path}));
    }
    // A running pod is rewritten only if it was at its creation, and has not been moved back since.
    let takes_rewrites = old.is_none() || pod.annotation(REWRITE_ANNOTATION) == Some("true");
    if (stage != Stage::Last || is_pending)
        && rules.settings.rewrite_images
        && scope == Scope::Routed
        && takes_rewrites
    {
        annotations.extend(rewrite_and_mark(
            &mut mutation,
            rules,
            request,
            proxied,
            decide,
        ));
    }
    if !annotations.is_empty() {
        let existing = pod.metadata.annotations.as_ref();
        mutation
            .patch
            .extend(add_entries("annotations", existing, annotations));
    }
    mutation
}

/// Adds the known digest to each held tag, so that no way of pulling gives other content. Gives the
/// annotation by which the pod still counts as a user of the tag, which must not expire.
fn pin_held_tags(
    mutation: &mut Mutation,
    pod: &Pod,
    pinned_digest: impl Fn(&ImageRef) -> Option<Digest>,
) -> BTreeMap<String, String> {
    let mut tags = Vec::new();
    for selected in &mut mutation.arriving {
        if selected.scope == Scope::Routed
            && !selected.is_proxied
            && selected.image.digest().is_none()
            && let Some(path) = selected.slot.place.pointer()
            && let Some(digest) = pinned_digest(&selected.image)
            && let Ok(image) = format!("{}@{digest}", selected.written).parse()
        {
            tags.push(selected.written.clone());
            selected.written = format!("{}@{digest}", selected.written);
            selected.image = image;
            mutation.patch.push(replace(&path, &selected.written));
        }
    }
    let is_listed = |tag: &String| {
        images::slots(pod).any(|slot| slot.place == Place::Annotation && slot.image == tag)
    };
    tags.retain(|tag| !is_listed(tag));
    if tags.is_empty() {
        return BTreeMap::new();
    }
    tags.dedup();
    tags.splice(..0, pod.annotation(IMAGES_ANNOTATION).map(String::from));
    BTreeMap::from([(IMAGES_ANNOTATION.into(), tags.join(","))])
}

fn invalid_images(request: &Request) -> Vec<String> {
    let mut warnings = Vec::new();
    for slot in images::slots(request.pod) {
        if request.is_arriving(slot)
            && let Err(why) = slot.image.parse::<ImageRef>()
        {
            warnings.push(format!("kuik does not cache the image of {slot}: {why}"));
        }
    }
    warnings
}

/// Gives the annotations that the pod is to have.
fn rewrite_and_mark(
    mutation: &mut Mutation,
    rules: &Rules,
    request: &Request,
    mut proxied: Vec<Repo>,
    decide: impl Fn(&Selected, &[Repo]) -> Decision,
) -> BTreeMap<String, String> {
    let mut annotations = BTreeMap::from([(REWRITE_ANNOTATION.to_owned(), "true".to_owned())]);
    for selected in &mut mutation.arriving {
        // An image that only an annotation lists is cached, and has no name to rewrite.
        let (Some(path), Some(original_key)) =
            (selected.slot.place.pointer(), selected.slot.original_key())
        else {
            continue;
        };
        if !selected.is_proxied {
            if decide(selected, &proxied) != Decision::Use(Name::Proxy) {
                continue;
            }
            if request.stage == Stage::First {
                annotations.insert(PENDING_ANNOTATION.into(), "true".into());
                continue;
            }
            let Some(rewritten) = rules.proxy.rewrite(&selected.written) else {
                continue;
            };
            mutation.patch.push(replace(&path, &rewritten));
            mutation.rewritten.push(selected.image.pulled());
            proxied.push(selected.image.repo().clone());
            selected.is_proxied = true;
        }
        annotations.insert(original_key, selected.written.clone());
    }
    let existing = request.pod.metadata.labels.as_ref();
    let labels = BTreeMap::from([(MANAGED_LABEL.to_owned(), "true".to_owned())]);
    mutation
        .patch
        .extend(add_entries("labels", existing, labels));
    annotations
}

fn replace(path: &str, image: &str) -> Value {
    json!({"op": "replace", "path": path, "value": image})
}

/// The JSON Pointer to one of the pod's labels or annotations.
pub fn entry_path(field: &str, key: &str) -> String {
    // These are the two escapes of a JSON Pointer.
    let key = key.replace('~', "~0").replace('/', "~1");
    format!("/metadata/{field}/{key}")
}

/// The operations that give the pod's labels or annotations the `wanted` entries.
fn add_entries(
    field: &str,
    existing: Option<&BTreeMap<String, String>>,
    wanted: BTreeMap<String, String>,
) -> Vec<Value> {
    let Some(existing) = existing else {
        return vec![json!({"op": "add", "path": format!("/metadata/{field}"), "value": wanted})];
    };
    let mut operations = Vec::new();
    for (key, value) in wanted {
        if existing.get(&key) != Some(&value) {
            let path = entry_path(field, &key);
            operations.push(json!({"op": "add", "path": path, "value": value}));
        }
    }
    operations
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rules() -> Rules {
        Rules::new(Default::default(), Default::default())
    }

    fn pod(images: &[&str]) -> Value {
        let containers = images
            .iter()
            .enumerate()
            .map(|(n, image)| json!({"name": format!("c{n}"), "image": image}));
        json!({"metadata": {}, "spec": {"containers": containers.collect::<Vec<_>>()}})
    }

    /// Takes a pod through both registrations, with every image to be rewritten.
    fn admit(pod: Value, old: Option<&Value>) -> Value {
        let rewrite = |_: &Selected| Decision::Use(Name::Proxy);
        let marked = review(pod.clone(), old, Stage::First, rewrite);
        assert_eq!(
            marked["spec"], pod["spec"],
            "other webhooks see the original names"
        );
        let admitted = review(marked, old, Stage::Last, rewrite);
        assert_eq!(admitted, review(pod, old, Stage::Only, rewrite));
        admitted
    }

    fn review(
        mut pod: Value,
        old: Option<&Value>,
        stage: Stage,
        decide: impl Fn(&Selected) -> Decision,
    ) -> Value {
        let parse = |pod: &Value| serde_json::from_value::<Pod>(pod.clone()).unwrap();
        let new = parse(&pod);
        let old = old.map(parse);
        let request = Request {
            namespace: "shop",
            pod: &new,
            old: old.as_ref(),
            stage,
        };
        let patch = mutate(
            &rules(),
            &request,
            |_| false,
            |image| (image.tag() == Some("held")).then(|| Digest::of("known")),
            |selected, _| decide(selected),
        )
        .patch;
        json_patch::patch(
            &mut pod,
            &serde_json::from_value::<json_patch::Patch>(patch.into()).unwrap(),
        )
        .unwrap();
        pod
    }

    fn images(pod: &Value) -> Vec<&str> {
        pod["spec"]["containers"]
            .as_array()
            .unwrap()
            .iter()
            .map(|container| container["image"].as_str().unwrap())
            .collect()
    }

    #[test]
    fn a_new_pod_is_rewritten_and_marked_once() {
        let admitted = admit(pod(&["nginx:1.27"]), None);
        assert_eq!(images(&admitted), ["localhost:7439/nginx:1.27"]);
        let annotations = json!({REWRITE_ANNOTATION: "true", "original-image-c0": "nginx:1.27"});
        assert_eq!(
            admitted["metadata"],
            json!({"labels": {MANAGED_LABEL: "true"}, "annotations": annotations})
        );
        assert_eq!(admit(admitted.clone(), None), admitted);
    }

    #[test]
    fn a_volume_is_rewritten_only_when_its_pod_is_created_and_an_annotation_never() {
        let mut written = pod(&["a:1"]);
        written["metadata"]["annotations"] = json!({images::IMAGES_ANNOTATION: "listed:1"});
        written["spec"]["volumes"] =
            json!([{"name": "tmp"}, {"name": "c0", "image": {"reference": "model:1"}}]);
        let admitted = admit(written.clone(), None);
        assert_eq!(
            admitted["spec"]["volumes"][1]["image"]["reference"],
            "localhost:7439/model:1"
        );
        let annotations = &admitted["metadata"]["annotations"];
        assert_eq!(annotations["original-image-c0"], "a:1");
        assert_eq!(annotations["original-volume-image-c0"], "model:1");
        assert_eq!(annotations[images::IMAGES_ANNOTATION], "listed:1");

        // The API server would refuse an update that changes a volume.
        let mut running = admitted;
        running["spec"]["volumes"] = written["spec"]["volumes"].take();
        assert_eq!(admit(running.clone(), Some(&running)), running);
    }

    #[test]
    fn a_pod_that_opts_out_still_loses_a_name_that_it_may_not_have() {
        let mut by_hand = pod(&["localhost:7439/r.example/private:1"]);
        by_hand["metadata"]["labels"] = json!({kuik_core::rewrite::POLICY_LABEL: "ignore"});
        let admitted = review(by_hand.clone(), None, Stage::Last, |_| {
            Decision::Use(Name::Original)
        });
        assert_eq!(images(&admitted), ["r.example/private:1"]);
        assert_eq!(admitted["metadata"], by_hand["metadata"]);
    }

    #[test]
    fn a_held_tag_is_pinned_once_under_either_name_and_stays_among_the_images_of_its_pod() {
        let pinned = format!("a:held@{}", Digest::of("known"));
        let mut written = pod(&["a:held", "b:1"]);
        written["metadata"]["annotations"] = json!({IMAGES_ANNOTATION: "listed:1"});
        let kept = review(written.clone(), None, Stage::First, |_| Decision::Keep);
        assert_eq!(images(&kept), [&pinned, "b:1"]);
        assert_eq!(
            kept["metadata"]["annotations"][IMAGES_ANNOTATION],
            "listed:1,a:held"
        );

        // An update that sets the tag again, as `kubectl apply` does, changes nothing.
        let mut applied = kept.clone();
        applied["spec"] = written["spec"].take();
        assert_eq!(
            review(applied, Some(&kept), Stage::First, |_| Decision::Keep),
            kept
        );

        let rewritten = review(pod(&["a:held"]), None, Stage::Only, |_| {
            Decision::Use(Name::Proxy)
        });
        assert_eq!(images(&rewritten), [format!("localhost:7439/{pinned}")]);
        let annotations = &rewritten["metadata"]["annotations"];
        assert_eq!(annotations["original-image-c0"], pinned);
        assert_eq!(annotations[IMAGES_ANNOTATION], "a:held");
    }

    #[test]
    fn a_copy_without_annotations_gets_them_back() {
        assert_eq!(
            admit(pod(&["localhost:7439/r.example-5000/app"]), None),
            admit(pod(&["r.example:5000/app"]), None)
        );
    }

    #[test]
    fn an_update_rewrites_only_the_changed_images_of_a_rewritten_pod() {
        let older_than_install = pod(&["a:1"]);
        assert_eq!(
            admit(pod(&["a:2"]), Some(&older_than_install)),
            pod(&["a:2"])
        );

        let mut old = pod(&["a:1", "localhost:7439/b:1"]);
        old["metadata"]["annotations"] =
            json!({REWRITE_ANNOTATION: "true", "original-image-c1": "b:1"});
        let mut edited = old.clone();
        edited["spec"]["containers"][1]["image"] = "b:2".into();
        let admitted = admit(edited, Some(&old));
        assert_eq!(images(&admitted), ["a:1", "localhost:7439/b:2"]);
        assert_eq!(
            admitted["metadata"]["annotations"]["original-image-c1"],
            "b:2"
        );
    }

    #[test]
    fn each_container_is_decided_with_the_rewrites_before_it_in_view() {
        let pod = serde_json::from_value(pod(&["a:1", "b:1"])).unwrap();
        let request = Request {
            namespace: "shop",
            pod: &pod,
            old: None,
            stage: Stage::Only,
        };
        let mutation = mutate(
            &rules(),
            &request,
            |_| false,
            |_| None,
            |_, proxied| match proxied {
                [] => Decision::Use(Name::Proxy),
                _ => Decision::Keep,
            },
        );
        let proxied: Vec<_> = mutation
            .arriving
            .iter()
            .map(|selected| selected.is_proxied)
            .collect();
        assert_eq!(proxied, [true, false]);
    }
}
