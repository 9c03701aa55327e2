//! `kubectl kuik uninstall`.

use anyhow::{Result, ensure};
use kuik_tests::{
    Cluster, Local, Power,
    api::{Api, items, text},
    cache::{ImageCache, REWRITE_ALWAYS, object_name, refresh},
    controller::kustomize_own,
    eventually,
    image::Image,
    objects::{pod, pod_spec, with, workload},
};
use serde_json::{Value, json};

use crate::assert_mentions;

const KEPT_KINDS: [&str; 3] = [
    "CustomResourceDefinition",
    "Namespace",
    "PersistentVolumeClaim",
];

/// Waits until the pods of the Deployment `always` run with this image.
async fn until_running(api: &Api, image: &str) -> Result<()> {
    eventually(&format!("three pods of {image}"), async || {
        let mut pods = api.list("Pod").await?;
        pods.retain(|pod| {
            let status = &pod["status"]["containerStatuses"][0];
            pod["metadata"]["labels"]["app"] == "always"
                && pod["spec"]["containers"][0]["image"] == image
                && status["image"] == image
                && status["ready"] == true
        });
        Ok(pods.len() == 3)
    })
    .await
    .map(drop)
}

/// Applies all that can be installed, and gives it. The cache's process has its webhook already.
async fn apply_everything(local: &Local) -> Result<Vec<Value>> {
    let components = ["mirror", "peers", "presets/openshift"];
    let components = components.map(|name| format!("shipped/components/{name}"));
    let kustomization = json!({"resources": ["shipped/overlays/all"], "components": components});
    let shipped = kustomize_own(&local.sandbox, &kustomization).await?;
    let mut objects = shipped.clone();
    objects.retain(|object| object["kind"] != "MutatingWebhookConfiguration");
    local.api.apply(&objects).await?;
    Ok(shipped)
}

#[tokio::test]
async fn it_strands_no_pod_and_no_finalizer_and_backs_out_if_a_pod_needs_the_cache() -> Result<()> {
    let local = Local::start().await?;
    let api = &local.api;
    let mut cache = ImageCache::start(&local, &[], &[REWRITE_ALWAYS]).await?;
    let image = local.upstream.push("web:1", &Image::new("web")).await?;
    let proxied = cache.proxied(&image);
    let always = with(
        pod_spec(&[&image]),
        "/containers/0/imagePullPolicy",
        "Always",
    );
    let always = workload("Deployment", "always", always);
    api.create(with(always, "/spec/replicas", 3)).await?;
    api.create(pod("settled", "node-a", &[&image])).await?;
    until_running(api, &proxied).await?;
    api.phase("Pod", "settled", "Running").await?;
    api.until_cached(&image).await?;
    let mut shipped = apply_everything(&local).await?;
    api.kubectl(&[
        "create",
        "clusterrolebinding",
        "kuik-image-cache-theirs",
        "--clusterrole=view",
    ])
    .await?;

    let plan = api.kuik(&["uninstall"]).await?.success()?;
    assert_mentions(
        plan,
        &["give 3 pods", "restarts 3", "Nothing has been changed"],
    );

    local.switch_upstream(Power::Off).await?;
    let refusal = api.kuik(&["uninstall", "--yes"]).await?;
    assert_eq!(refusal.code, 2, "{refusal:?}");
    assert_mentions(refusal.stderr, &["stays installed", &image]);
    until_running(api, &proxied).await?;
    eventually("the webhook", async || ImageCache::check_webhook(api).await).await?;
    let pods = api.list("Pod").await?;
    let restarts = pods
        .iter()
        .map(|pod| &pod["status"]["containerStatuses"][0]["restartCount"]);
    assert_eq!(restarts.filter(|count| **count != 0).count(), 1);

    local.switch_upstream(Power::On).await?;
    refresh(api, &object_name(&image)).await?;
    api.create(pod("waiting", "elsewhere", &[&image])).await?;
    // This does to the cache's process what a kubelet would do to its pod.
    let stop_when_told = async {
        let is_stopped = |deployment: &Value| deployment["spec"]["replicas"] == 0;
        api.until(
            "Deployment",
            "kuik-image-cache/kuik-image-cache",
            is_stopped,
        )
        .await?;
        cache.controller.kill();
        api.kubectl(&[
            "delete",
            "pods",
            "--all",
            "--force",
            "--namespace=kuik-image-cache",
        ])
        .await
    };
    let uninstall = async { api.kuik(&["uninstall", "--yes"]).await?.success() };
    tokio::try_join!(stop_when_told, uninstall)?;

    until_running(api, &image).await?;
    let waiting = api.get("Pod", "waiting").await?;
    assert_eq!(waiting["spec"]["containers"][0]["image"], image);
    let settled = api.get("Pod", "settled").await?;
    assert_eq!(settled["spec"]["containers"][0]["image"], proxied);
    for kind in ["CachedImage", "Repository"] {
        let objects = api.list(kind).await?;
        assert_eq!(objects.len(), 1);
        assert!(objects[0]["metadata"]["finalizers"].is_null());
    }

    let list = json!({"apiVersion": "v1", "kind": "List", "items": shipped});
    let list = local.sandbox.write("shipped.json", list.to_string())?;
    let get = ["get", "--ignore-not-found", "-o=json", "-f", &list];
    let left: Value = serde_json::from_str(&api.kubectl(&get).await?)?;
    shipped.retain(|object| KEPT_KINDS.contains(&text(&object["kind"])));
    let names = |objects: &[Value]| -> Vec<String> {
        let name = |object: &Value| format!("{} {}", object["kind"], object["metadata"]["name"]);
        objects.iter().map(name).collect()
    };
    assert_eq!(names(items(&left["items"])), names(&shipped));
    api.get("ClusterRoleBinding", "kuik-image-cache-theirs")
        .await?;
    let status = api.kuik(&["status"]).await?.success()?;
    ensure!(status.matches("not-installed").count() == 5, "{status}");
    Ok(())
}
