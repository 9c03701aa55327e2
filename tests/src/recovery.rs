//! The day of `docs/recovery.md`: a cluster is lost, and a new one starts its workloads from the old
//! store while every registry is down.

use anyhow::{Context, Result, ensure};
use kuik_core::{Digest, record::Attached};
use serde_json::{Value, json};

use crate::{
    Cluster,
    api::{Api, items, text},
    cache::object_name,
    cosign::{self, Format},
    eventually,
    objects::{pod, pod_spec, pull_secret, pulled_always, retained, with, workload},
    registry::Registry,
    story::Narrator,
};

/// A CachedImage that a person has made, and that nothing applies again.
const RETAINED: &str = "for-the-next-release";
const PULL_SECRET: &str = "login";

/// The same images as upstream has, behind a password.
pub struct PrivateRegistry<'a> {
    /// How pods know it.
    pub host: &'a str,
    /// What it asks for.
    pub password: &'a str,
}

/// An image in use.
pub struct Used {
    /// The name of its Deployment.
    pub name: &'static str,
    /// What that names.
    pub image: String,
    /// What that stood for before the loss.
    pub digest: Digest,
}

/// What the lost cluster had.
pub struct Lost {
    /// A public image, a private one, and a signed one.
    pub used: [Used; 3],
    /// The workloads and their pull secret, as someone keeps them outside the cluster.
    manifests: Vec<Value>,
    retained: Value,
}

/// Runs the workloads on a cluster with the image cache, and waits until their images are cached.
pub async fn prepare(
    cluster: &impl Cluster,
    upstream: &Registry,
    private: PrivateRegistry<'_>,
) -> Result<Lost> {
    let api = cluster.api();
    let push = async |name: &'static str| {
        let (image, digest) = cluster.push_runnable(&format!("shop/{name}:1")).await?;
        anyhow::Ok(Used {
            name,
            image,
            digest,
        })
    };
    let mut used = [
        push("public").await?,
        push("private").await?,
        push("signed").await?,
    ];
    used[1].image = format!("{}/shop/private:1", private.host);
    let signed = format!("{}/shop/signed@{}", upstream.host, used[2].digest);
    cosign::sign(&api.sandbox, &signed, Format::Tag).await?;

    let mut manifests = vec![pull_secret(PULL_SECRET, private.host, private.password)];
    for Used { name, image, .. } in &used {
        let spec = with(
            pod_spec(&[image]),
            "/imagePullSecrets",
            json!([{"name": PULL_SECRET}]),
        );
        manifests.push(workload("Deployment", name, spec));
    }
    api.apply(&manifests).await?;
    api.create(retained(RETAINED, &push("next").await?.image))
        .await?;
    for used in &used {
        until_running(api, used).await?;
        api.until_cached(&used.image).await?;
    }
    Ok(Lost {
        used,
        manifests,
        retained: api.phase("CachedImage", RETAINED, "Ready").await?,
    })
}

async fn until_running(api: &Api, used: &Used) -> Result<()> {
    let runs_it = async || {
        let pods = api.list("Pod").await?;
        let is_its = |pod: &&Value| pod["metadata"]["labels"]["app"] == used.name;
        let status = &pods.iter().find(is_its).context("it has no pod")?["status"];
        let image_id = text(&status["containerStatuses"][0]["imageID"]);
        ensure!(
            status["phase"] == "Running" && image_id.ends_with(used.digest.as_str()),
            "{status}"
        );
        Ok(())
    };
    eventually(&format!("{} to run {}", used.name, used.digest), runs_it).await
}

impl Lost {
    /// The tag of the signed image's signature.
    pub fn signature_tag(&self) -> String {
        Attached::tag(&self.used[2].digest, ".sig")
    }

    /// Applies the workloads to a new cluster, whose cache has the old store and its proxies at `proxy_port`.
    pub async fn recover(
        &self,
        cluster: &impl Cluster,
        proxy_port: u16,
        narrator: &impl Narrator,
    ) -> Result<()> {
        let api = cluster.api();
        narrator.step("Apply the same workloads and pull secret");
        api.apply(&self.manifests).await?;
        for used in &self.used {
            until_running(api, used).await?;
            narrator.show(&format!("{} runs {}", used.name, used.digest));
        }

        narrator.step("Have a tenant without the secret name the private image, on each node");
        api.namespace("tenant").await?;
        let proxy = kuik_core::rewrite::Proxy::new(proxy_port);
        let by_proxy = proxy
            .rewrite(&self.used[1].image)
            .context("it has no proxy's name")?;
        for node in cluster.nodes() {
            let stranger = pulled_always(pod(&node, &node, &[&by_proxy]));
            api.create(with(stranger, "/metadata/namespace", "tenant"))
                .await?;
            let has_tried = |pod: &Value| {
                let state = &pod["status"]["containerStatuses"][0]["state"];
                state["running"].is_object()
                    || text(&state["waiting"]["reason"]).contains("ImagePull")
            };
            let tried = api
                .until("Pod", &format!("tenant/{node}"), has_tried)
                .await?;
            ensure!(
                tried["status"]["phase"] == "Pending",
                "the tenant's pod runs"
            );
        }
        let access = &api
            .get("CachedImage", &object_name(&self.used[1].image))
            .await?["status"]["access"];
        ensure!(
            items(&access["accepted"]).contains(&json!("Secret default/login")),
            "{access}"
        );

        narrator.step("Wait for the CachedImage that a person had retained");
        let restored = api.phase("CachedImage", RETAINED, "Ready").await?;
        for path in ["/spec", "/status/digest", "/status/lastUsed"] {
            let (before, after) = (self.retained.pointer(path), restored.pointer(path));
            ensure!(
                before.is_some() && before == after,
                "{path} was {before:?}, and is {after:?}"
            );
        }
        narrator.show(&api.event(RETAINED, "Restored").await?);
        Ok(())
    }
}
