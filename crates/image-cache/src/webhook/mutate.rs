//! What the webhook changes in a pod.

use std::collections::BTreeMap;

use controller_kit::pods::{Container, Pod};
use kuik_core::{
    ImageRef, Repo,
    rewrite::{self, MANAGED_LABEL, REWRITE_ANNOTATION},
};
use serde_json::{Value, json};

use crate::{
    selection::{Rules, Selected},
    usage::Use,
};

#[derive(Default)]
pub struct Mutation<'a> {
    /// JSON Patch operations.
    pub patch: Vec<Value>,
    /// The containers that are new or have a new image, as they will be after the patch.
    pub arriving: Vec<Selected<'a>>,
    /// Shown by kubectl to whoever sent the pod.
    pub warnings: Vec<String>,
}

pub fn mutate<'a>(
    rules: &Rules,
    namespace: &str,
    pod: &'a Pod,
    old: Option<&Pod>,
    is_used: impl Fn(&Use) -> bool,
) -> Mutation<'a> {
    let mut mutation = Mutation::default();
    if !rules.covers(namespace, pod) {
        return mutation;
    }
    // A new image restarts a container, so an update rewrites only what the update itself changes.
    let is_arriving = |container: &Container| {
        old.is_none_or(|old| {
            !old.spec.containers().any(|(_, _, was)| was.name == container.name && was.image == container.image)
        })
    };
    for (_, _, container) in pod.spec.containers().filter(|(_, _, container)| is_arriving(container)) {
        if let Err(why) = container.image.parse::<ImageRef>() {
            mutation.warnings.push(format!("kuik does not cache the image of container {:?}: {why}", container.name));
        }
    }
    let selected = rules.select(namespace, pod, |image| is_used(&Use::Repo(image.repo().clone())));
    let mut taken: Vec<Repo> = selected.iter().filter(|it| it.proxied).map(|it| it.image.repo().clone()).collect();
    mutation.arriving = selected.into_iter().filter(|selected| is_arriving(selected.container)).collect();
    if !rules.rewrite || (old.is_some() && pod.annotation(REWRITE_ANNOTATION) != Some("true")) {
        return mutation;
    }

    let mut annotations = BTreeMap::from([(REWRITE_ANNOTATION.to_owned(), "true".to_owned())]);
    for selected in &mut mutation.arriving {
        let repo = selected.image.repo();
        // `registry:5000/app` and Docker Hub's `registry-5000/app` rewrite alike. The second to come stays as it is.
        let is_free = |rewritten: &String| {
            let readings = rewrite::repositories(ImageRef::split(rules.proxy.strip(rewritten).unwrap_or_default()).0);
            let is_taken =
                |other: &Repo| other != repo && (taken.contains(other) || is_used(&Use::Proxied(other.clone())));
            readings.contains(repo) && !readings.iter().any(is_taken)
        };
        if !selected.proxied {
            let Some(rewritten) = rules.proxy.rewrite(&selected.written).filter(is_free) else { continue };
            let path = format!("/spec/{}/{}/image", selected.kind.field(), selected.index);
            mutation.patch.push(json!({"op": "replace", "path": path, "value": rewritten}));
            taken.push(repo.clone());
            selected.proxied = true;
        }
        annotations.insert(selected.kind.original_key(&selected.container.name), selected.written.clone());
    }
    let labels = BTreeMap::from([(MANAGED_LABEL.to_owned(), "true".to_owned())]);
    mutation.patch.extend(add_entries("labels", pod.metadata.labels.as_ref(), labels));
    mutation.patch.extend(add_entries("annotations", pod.metadata.annotations.as_ref(), annotations));
    mutation
}

fn add_entries(field: &str, held: Option<&BTreeMap<String, String>>, wanted: BTreeMap<String, String>) -> Vec<Value> {
    let Some(held) = held else {
        return vec![json!({"op": "add", "path": format!("/metadata/{field}"), "value": wanted})];
    };
    let missing = wanted.into_iter().filter(|(key, value)| held.get(key) != Some(value));
    let path = |key: String| format!("/metadata/{field}/{}", key.replace('~', "~0").replace('/', "~1"));
    missing.map(|(key, value)| json!({"op": "add", "path": path(key), "value": value})).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pod(images: &[&str]) -> Value {
        let containers = images.iter().enumerate().map(|(n, image)| json!({"name": format!("c{n}"), "image": image}));
        json!({"metadata": {}, "spec": {"containers": containers.collect::<Vec<_>>()}})
    }

    fn admit(mut pod: Value, old: Option<&Value>) -> Value {
        let parse = |pod: &Value| serde_json::from_value::<Pod>(pod.clone()).unwrap();
        let patch =
            mutate(&Rules::new(7439, "kuik", &[]), "shop", &parse(&pod), old.map(parse).as_ref(), |_| false).patch;
        json_patch::patch(&mut pod, &serde_json::from_value::<json_patch::Patch>(patch.into()).unwrap()).unwrap();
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
        assert_eq!(admitted["metadata"], json!({"labels": {MANAGED_LABEL: "true"}, "annotations": annotations}));
        assert_eq!(admit(admitted.clone(), None), admitted);
    }

    #[test]
    fn a_copy_without_annotations_gets_them_back() {
        assert_eq!(admit(pod(&["localhost:7439/r.example-5000/app"]), None), admit(pod(&["r.example:5000/app"]), None));
    }

    #[test]
    fn an_update_rewrites_only_the_changed_images_of_a_rewritten_pod() {
        let older_than_install = pod(&["a:1"]);
        assert_eq!(admit(pod(&["a:2"]), Some(&older_than_install)), pod(&["a:2"]));

        let mut old = pod(&["a:1", "localhost:7439/b:1"]);
        old["metadata"]["annotations"] = json!({REWRITE_ANNOTATION: "true", "original-image-c1": "b:1"});
        let mut edited = old.clone();
        edited["spec"]["containers"][1]["image"] = "b:2".into();
        let admitted = admit(edited, Some(&old));
        assert_eq!(images(&admitted), ["a:1", "localhost:7439/b:2"]);
        assert_eq!(admitted["metadata"]["annotations"]["original-image-c1"], "b:2");
    }

    #[test]
    fn two_images_never_share_a_rewritten_name() {
        let admitted = admit(pod(&["registry:5000/app:1", "registry-5000/app:1"]), None);
        assert_eq!(images(&admitted), ["localhost:7439/registry-5000/app:1", "registry-5000/app:1"]);
    }
}
