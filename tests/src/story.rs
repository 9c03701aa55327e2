//! The scenarios that run on every provider. The demo narrates them.

use anyhow::{Context, Result, ensure};
use serde_json::json;

use crate::{
    Cluster,
    api::text,
    cache::object_name,
    eventually,
    image::Image,
    objects::{pod, pod_spec, with, workload},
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

/// With the image cache installed, a pod starts on a node that never had its image, after the registry has died.
pub async fn survive_an_outage(cluster: &impl Cluster, narrator: &impl Narrator) -> Result<()> {
    let (api, nodes) = (cluster.api(), cluster.nodes());
    let [first, second, ..] = &nodes[..] else { anyhow::bail!("the scenario needs two nodes") };

    narrator.step("Push an image to the upstream registry");
    let content = Image::multi_platform("web");
    let image = cluster.push("shop/web:1.0", &content).await?;
    narrator.show(&format!("{image} is {}", content.digest));

    narrator.step(&format!("Create a Deployment that runs it on {first}"));
    let spec = with(pod_spec(&[&image]), "/nodeSelector", json!({"kubernetes.io/hostname": first}));
    api.create(workload("Deployment", "web", spec)).await?;
    let running = eventually("the Deployment's pod to run", async || {
        let runs =
            |pod: &serde_json::Value| pod["metadata"]["labels"]["app"] == "web" && pod["status"]["phase"] == "Running";
        api.list("Pod").await?.into_iter().find(runs).context("none does")
    });
    let running = running.await?;
    let rewritten = text(&running["spec"]["containers"][0]["image"]);
    ensure!(rewritten.starts_with("localhost:"), "the pod was not rewritten: its image is {rewritten}");
    narrator.show(&format!("its pod was rewritten to {rewritten}"));

    narrator.step("Wait for the cache to hold the image");
    api.phase("CachedImage", &object_name(&image), "Ready").await?;
    narrator.show(&format!("$ kubectl get cachedimages\n{}", api.kubectl(&["get", "cachedimages"]).await?));

    narrator.step("Kill the upstream registry");
    cluster.set_outage(true).await?;
    let ignored = json!({kuik_core::rewrite::POLICY_LABEL: "ignore"});
    api.create(with(pod("without-kuik", second, &[&image]), "/metadata/labels", ignored)).await?;
    let reason =
        |pod: &serde_json::Value| text(&pod["status"]["containerStatuses"][0]["state"]["waiting"]["reason"]).to_owned();
    let stuck = api.until("Pod", "without-kuik", |pod| reason(pod).contains("ImagePull")).await?;
    narrator.show(&format!("a pod that opts out of the cache is stuck in {}", reason(&stuck)));
    api.delete("Pod", "without-kuik").await?;

    narrator.step(&format!("Start a new pod on {second}, which has never had the image"));
    api.create(pod("with-kuik", second, &[&image])).await?;
    let started = api.phase("Pod", "with-kuik", "Running").await?;
    let pulled = text(&started["status"]["containerStatuses"][0]["imageID"]).rsplit('@').next().unwrap_or_default();
    ensure!(pulled == content.digest.as_str(), "the node pulled {pulled}, and upstream had {}", content.digest);
    narrator.show(&format!("it is Running, with upstream's digest {pulled}"));
    Ok(())
}
