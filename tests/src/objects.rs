//! Small builders of the objects that scenarios create.

use kuik_core::{ImageRef, rewrite::POLICY_LABEL};
use serde_json::{Value, json};

/// A pod spec with a container `c0`, `c1`… for each image.
pub fn pod_spec(images: &[&str]) -> Value {
    let mut containers = Vec::new();
    for (index, image) in images.iter().enumerate() {
        let name = format!("c{index}");
        containers.push(json!({"name": name, "image": image, "imagePullPolicy": "IfNotPresent"}));
    }
    json!({"containers": containers})
}

/// A pod on `node`. No node of the harness runs one that is bound to another name, such as
/// `elsewhere`.
pub fn pod(name: &str, node: &str, images: &[&str]) -> Value {
    with(
        object("v1", "Pod", name, pod_spec(images)),
        "/spec/nodeName",
        node,
    )
}

/// A pod with one pull secret.
pub fn with_secret(pod: Value, secret: &str) -> Value {
    with(pod, "/spec/imagePullSecrets", json!([{"name": secret}]))
}

/// A pod whose first container is pulled on every start.
pub fn pulled_always(pod: Value) -> Value {
    with(pod, "/spec/containers/0/imagePullPolicy", "Always")
}

/// A pod whose first container mounts an image.
pub fn with_image_volume(pod: Value, image: &str) -> Value {
    let volumes = json!([{"name": "content", "image": {"reference": image}}]);
    let mounts = json!([{"name": "content", "mountPath": "/content"}]);
    let pod = with(pod, "/spec/volumes", volumes);
    with(pod, "/spec/containers/0/volumeMounts", mounts)
}

/// A Deployment, StatefulSet or DaemonSet whose pods are labelled `app: name`.
pub fn workload(kind: &str, name: &str, pod_spec: Value) -> Value {
    let template = json!({"metadata": {"labels": {"app": name}}, "spec": pod_spec});
    object(
        "apps/v1",
        kind,
        name,
        json!({"selector": {"matchLabels": {"app": name}}, "template": template}),
    )
}

/// An AlternateImageSource or a ClusterAlternateImageSource that lists the repositories of two
/// images as equivalent.
pub fn source(kind: &str, name: &str, images: [&str; 2]) -> Value {
    let group = if kind.starts_with("Cluster") {
        "failover.kuik.dev"
    } else {
        "saffire.fairwinds.com"
    };
    let list = json!({"equivalentRepositories": images.map(|image| ImageRef::split(image).0)});
    object(
        &format!("{group}/v1alpha1"),
        kind,
        name,
        json!({"imageSourceReplacements": [list]}),
    )
}

/// A CachedImage that is kept while nothing uses it.
pub fn retained(name: &str, image: &str) -> Value {
    object(
        "kuik.enix.io/v1alpha1",
        "CachedImage",
        name,
        json!({"sourceImage": image, "retain": true}),
    )
}

/// A CachedImage that may be evicted.
pub fn unused(name: &str, image: &str) -> Value {
    with(retained(name, image), "/spec/retain", false)
}

/// Any object with a spec.
pub fn object(api_version: &str, kind: &str, name: &str, spec: Value) -> Value {
    json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": name}, "spec": spec})
}

/// A Secret with text values.
pub fn secret(name: &str, data: Value) -> Value {
    json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "stringData": data})
}

/// A pull secret for the user `user` of one registry.
pub fn pull_secret(name: &str, registry: &str, password: &str) -> Value {
    let config = json!({"auths": {registry: {"username": "user", "password": password}}});
    with(
        secret(name, json!({".dockerconfigjson": config.to_string()})),
        "/type",
        "kubernetes.io/dockerconfigjson",
    )
}

/// `object` with a value set at a path such as `/spec/containers/0/image`, whose parents are made
/// as needed.
pub fn with(mut object: Value, path: &str, value: impl Into<Value>) -> Value {
    let mut place = &mut object;
    for key in path.split('/').skip(1) {
        place = match key.parse::<usize>() {
            Ok(index) => &mut place[index],
            Err(_) => &mut place[key],
        };
    }
    *place = value.into();
    object
}

/// The same pod, which the image cache leaves alone.
pub fn opted_out(pod: Value) -> Value {
    with(pod, "/metadata/labels", json!({POLICY_LABEL: "ignore"}))
}
