//! The scenarios that run on every provider, one for each controller. The demo narrates the first.

use anyhow::{Context, Result, ensure};
use kuik_core::ImageRef;
use serde_json::{Value, json};

use crate::{
    Cluster, Power,
    api::text,
    eventually,
    image::{Image, layer},
    objects::{object, opted_out, pod, pod_spec, source, with, workload},
};

/// Hears what a scenario does.
pub trait Narrator {
    /// A step begins.
    fn step(&self, what: &str);
    /// Something was seen to hold.
    fn show(&self, text: &str);
}

/// Says nothing but to the test runner's captured output.
pub struct Plain;

impl Narrator for Plain {
    fn step(&self, what: &str) {
        println!("{what}");
    }

    fn show(&self, text: &str) {
        println!("{text}");
    }
}

/// Every scenario, on a cluster with all five controllers.
pub async fn all(cluster: &impl Cluster, narrator: &impl Narrator) -> Result<()> {
    survive_an_outage(cluster, narrator).await?;
    cluster.switch_upstream(Power::On).await?;
    choose_a_tag(cluster, narrator).await?;
    fail_over(cluster, narrator).await?;
    erase(cluster, narrator).await?;
    sync(cluster, narrator).await
}

/// With the image cache installed, a pod starts on a node that never had its image, after the
/// registry has died.
pub async fn survive_an_outage(cluster: &impl Cluster, narrator: &impl Narrator) -> Result<()> {
    let api = cluster.api();
    let nodes = cluster.nodes();
    let [first, second, ..] = &nodes[..] else {
        anyhow::bail!("the scenario needs two nodes")
    };

    narrator.step("Push an image to the upstream registry");
    let (image, digest) = cluster.push_runnable("shop/web:1.0").await?;
    narrator.show(&format!("{image} is {digest}"));

    narrator.step(&format!("Create a Deployment that runs it on {first}"));
    let spec = with(
        pod_spec(&[&image]),
        "/nodeSelector",
        json!({"kubernetes.io/hostname": first}),
    );
    api.create(workload("Deployment", "web", spec)).await?;
    let running = eventually("the Deployment's pod to run", async || {
        let runs = |pod: &Value| {
            pod["metadata"]["labels"]["app"] == "web" && pod["status"]["phase"] == "Running"
        };
        api.list("Pod")
            .await?
            .into_iter()
            .find(runs)
            .context("none does")
    });
    let running = running.await?;
    let name = text(&running["spec"]["containers"][0]["image"]);
    ensure!(name == image, "the pod was rewritten to {name}");
    narrator.show("its pod keeps the image's name, and its node pulls from the registry");

    narrator.step("Wait for the cache to hold the image");
    api.until_cached(&image).await?;
    narrator.show(&format!(
        "$ kubectl get cachedimages\n{}",
        api.kubectl(&["get", "cachedimages"]).await?
    ));

    narrator.step("Kill the upstream registry");
    cluster.switch_upstream(Power::Off).await?;
    api.create(opted_out(pod("without-kuik", second, &[&image])))
        .await?;
    let reason = |pod: &Value| {
        text(&pod["status"]["containerStatuses"][0]["state"]["waiting"]["reason"]).to_owned()
    };
    let stuck = api
        .until("Pod", "without-kuik", |pod| {
            reason(pod).contains("ImagePull")
        })
        .await?;
    narrator.show(&format!(
        "a pod that opts out of the cache is stuck in {}",
        reason(&stuck)
    ));
    api.delete("Pod", "without-kuik").await?;

    narrator.step(&format!(
        "Start a new pod on {second}, which has never had the image"
    ));
    api.create(pod("with-kuik", second, &[&image])).await?;
    let started = api.phase("Pod", "with-kuik", "Running").await?;
    let pulled = text(&started["status"]["containerStatuses"][0]["imageID"])
        .rsplit('@')
        .next()
        .unwrap_or_default();
    ensure!(
        pulled == digest.as_str(),
        "the node pulled {pulled}, and upstream had {digest}"
    );
    let name = text(&started["spec"]["containers"][0]["image"]);
    narrator.show(&format!("it is Running as {name}, with upstream's digest"));
    narrator.show(&api.event("with-kuik", "ServedLastKnown").await?);
    Ok(())
}

/// Pushes three releases, and waits until the ImagePolicy `api`, with these settings, has chosen
/// the newest 1.x.
pub(crate) async fn publish_releases(cluster: &impl Cluster, settings: Value) -> Result<()> {
    let api = cluster.api();
    let mut image = String::new();
    for tag in ["1.9.0", "1.10.0", "2.0.0"] {
        image = cluster
            .push(&format!("shop/api:{tag}"), &Image::new(tag))
            .await?;
    }
    let flux = |kind, spec| object("image.toolkit.fluxcd.io/v1", kind, "api", spec);
    api.create(flux(
        "ImageRepository",
        json!({"image": ImageRef::split(&image).0, "interval": "1h"}),
    ))
    .await?;
    let spec = with(
        with(settings, "/imageRepositoryRef/name", "api"),
        "/policy/semver/range",
        "1.x",
    );
    api.create(flux("ImagePolicy", spec)).await?;
    api.until("ImagePolicy", "api", |policy| {
        policy["status"]["latestRef"]["tag"] == "1.10.0"
    })
    .await
    .map(drop)
}

async fn choose_a_tag(cluster: &impl Cluster, narrator: &impl Narrator) -> Result<()> {
    narrator.step("Choose the newest 1.x of three releases");
    publish_releases(cluster, json!({})).await?;
    narrator.show(
        &cluster
            .api()
            .reason("ImagePolicy", "api", "Succeeded")
            .await?,
    );
    Ok(())
}

async fn fail_over(cluster: &impl Cluster, narrator: &impl Narrator) -> Result<()> {
    narrator.step("Move a pod whose repository is gone");
    let api = cluster.api();
    let (alternate, _) = cluster.push_runnable("copy/worker:1").await?;
    let gone = alternate.replace("/copy/", "/gone/");
    api.create(source(
        "AlternateImageSource",
        "worker",
        [&gone, &alternate],
    ))
    .await?;
    api.create(opted_out(pod("moved", &cluster.nodes()[0], &[&gone])))
        .await?;
    api.phase("Pod", "moved", "Running").await?;
    narrator.show(&api.event("moved", "ImageSwitched").await?);
    Ok(())
}

async fn erase(cluster: &impl Cluster, narrator: &impl Narrator) -> Result<()> {
    narrator.step("Remove that pod's image from its node, but only once the pod is gone");
    let api = cluster.api();
    let image = api.get("Pod", "moved").await?["spec"]["containers"][0]["image"].take();
    let removed = async |name: &str| {
        api.create(object(
            "eraser.sh/v1",
            "ImageList",
            name,
            json!({"images": [image]}),
        ))
        .await?;
        narrator.show(&api.reason("ImageList", name, "Completed").await?);
        anyhow::Ok(api.get("ImageList", name).await?["status"]["report"]["imagesRemoved"] == 1)
    };
    ensure!(!removed("in-use").await?, "an image in use was removed");
    api.kubectl(&["delete", "pod", "moved"]).await?;
    // A kubelet removes the exited container a little after the pod.
    let mut tries = 0..;
    eventually("the image to go", async || {
        removed(&format!("unused-{}", tries.next().unwrap_or_default())).await
    })
    .await
    .map(drop)
}

async fn sync(cluster: &impl Cluster, narrator: &impl Narrator) -> Result<()> {
    narrator.step("Apply a package as a ServiceAccount");
    let api = cluster.api();
    let manifest = b"{apiVersion: v1, kind: ConfigMap, metadata: {name: synced}}";
    let package = cluster
        .push(
            "packages/settings:v1",
            &Image::with_layers(vec![layer(&[("map.yaml", manifest)])]),
        )
        .await?;
    api.kubectl(&[
        "create",
        "role",
        "maps",
        "--verb=get,create,patch",
        "--resource=configmaps",
    ])
    .await?;
    api.kubectl(&[
        "create",
        "rolebinding",
        "maps",
        "--role=maps",
        "--serviceaccount=default:default",
    ])
    .await?;
    let spec = json!({
        "clusterRefs": [{"kind": "ServiceAccount", "name": "default"}],
        "template": {"oci": {"repository": package}},
    });
    api.create(object(
        "config.porch.kpt.dev/v1alpha1",
        "RemoteRootSyncSet",
        "settings",
        spec,
    ))
    .await?;
    narrator.show(&api.reason("RemoteRootSyncSet", "settings", "Ready").await?);
    api.get("ConfigMap", "synced").await.map(drop)
}
