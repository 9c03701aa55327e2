//! The image cache.

mod admission;
mod damage;
mod doctor;
mod faults;
mod good_day;
mod guides;
mod held_tags;
mod last_copies;
mod lifecycle;
mod mirror;
mod names;
mod namespaces;
mod outages;
mod peers;
mod private;
mod pulls;
mod recovery;
mod refusals;
mod registry_load;
mod replicas;
mod resuming;
mod routing;
mod signatures;
mod speed;
mod upkeep;
mod upstream_checks;
mod withdrawals;

use anyhow::{Context, Result, ensure};
use futures::{StreamExt, TryStreamExt};
use kuik_core::Digest;
use kuik_tests::{
    Local,
    api::{items, text},
    cache::{ImageCache, object_name},
    eventually,
    front::Front,
    image::Image,
    objects::{pod, pull_secret, retained, with},
    sandbox,
};
use serde_json::Value;

/// A cluster with the cache, and a front before the upstream registry.
#[derive(derive_more::Deref)]
struct World {
    cache: ImageCache,
    front: Front,
    #[deref]
    local: Local,
}

fn pod_in(namespace: &str, name: &str, node: &str, image: &str) -> Value {
    with(pod(name, node, &[image]), "/metadata/namespace", namespace)
}

impl World {
    /// Most scenarios are about pulls through the proxy, so every pod is rewritten here unless a
    /// flag says otherwise.
    async fn prepare() -> Result<Self> {
        let mut world = Self::prepare_as_shipped().await?;
        let command = &mut world.cache.controller.command;
        command.env("KUIK_REWRITE_POLICY", "Always");
        Ok(world)
    }

    async fn prepare_as_shipped() -> Result<Self> {
        let local = Local::start().await?;
        let front = Front::new(&local.sandbox, &local.upstream)?;
        let insecure = format!("--insecure-registries={}", front.host);
        let cache = ImageCache::prepare(&local, local.sandbox.port()?, &[&insecure]).await?;
        Ok(Self {
            cache,
            front,
            local,
        })
    }

    async fn start(flags: &[&str]) -> Result<Self> {
        let mut world = Self::prepare().await?;
        world.cache.controller.command.args(flags);
        world.launch().await?;
        Ok(world)
    }

    async fn launch(&mut self) -> Result<()> {
        self.cache.launch(&self.local).await
    }

    /// Pushes an image, and gives its name through the front.
    async fn publish(&self, name: &str, image: &Image) -> Result<String> {
        self.upstream.push(name, image).await?;
        Ok(format!("{}/{name}", self.front.host))
    }

    /// Uses an image in a pod that no node runs, and waits for its CachedImage to be in `phase`.
    async fn use_image(&self, pod_name: &str, image: &str, phase: &str) -> Result<Value> {
        self.api
            .create(pod(pod_name, "elsewhere", &[image]))
            .await?;
        self.api
            .phase("CachedImage", &object_name(image), phase)
            .await
    }

    /// Makes a CachedImage by hand.
    async fn retain(&self, name: &str, image: &str) -> Result<()> {
        self.api.create(retained(name, image)).await.map(drop)
    }

    /// Asks for a refresh, and gives the CachedImage once that is done.
    async fn force_update(&self, name: &str) -> Result<Value> {
        kuik_tests::cache::refresh(&self.api, name).await
    }

    /// Runs a pod, and waits until its first image is cached. Gives the name of that CachedImage.
    async fn run_pod(&self, pod: Value) -> Result<String> {
        let name = object_name(text(&pod["spec"]["containers"][0]["image"]));
        let created = self.api.create(pod).await?;
        self.api
            .phase("Pod", text(&created["metadata"]["name"]), "Running")
            .await?;
        self.api.phase("CachedImage", &name, "Ready").await?;
        Ok(name)
    }

    /// Creates a pod, waits until it runs, and gives the digest that it runs.
    async fn digest_run_by(&self, pod: Value) -> Result<String> {
        let created = self.api.create(pod).await?["metadata"].take();
        let name = format!("{}/{}", text(&created["namespace"]), text(&created["name"]));
        let running = self.api.phase("Pod", &name, "Running").await?;
        let image_id = text(&running["status"]["containerStatuses"][0]["imageID"]);
        Ok(image_id.rsplit('@').next().unwrap_or_default().into())
    }

    /// Gives the Secret `name` a password for the front, whether or not it exists.
    async fn set_password(&self, name: &str, password: &str) -> Result<()> {
        self.api
            .apply(&[pull_secret(name, &self.front.host, password)])
            .await
    }

    /// The status that a node's proxy answers with.
    async fn status_on(&self, node: &str, image: &str, rest: &str) -> Result<u16> {
        let url = self.cache.url_on(&self.local, node, image, rest)?;
        Ok(sandbox::http().get(url).send().await?.status().as_u16())
    }

    /// Runs the doctor until its problems are these, each given as the start of `topic: message`.
    async fn doctor_finds(&self, expected: &[&str]) -> Result<()> {
        eventually(&format!("the doctor to find {expected:?}"), async || {
            let output = self.api.kuik(&["doctor", "-o=json"]).await?;
            let report: Value = serde_json::from_str(&output.stdout).context(output.stderr)?;
            let mut found = Vec::new();
            for check in items(&report["checks"]) {
                assert_eq!(check["outcome"] == "ok", check["remedy"].is_null());
                if check["outcome"] == "problem" {
                    found.push(format!(
                        "{}: {}",
                        text(&check["topic"]),
                        text(&check["message"])
                    ));
                }
            }
            let mut pairs = found.iter().zip(expected);
            let are_alike = pairs.all(|(found, expected)| found.starts_with(expected));
            ensure!(are_alike && found.len() == expected.len(), "{found:#?}");
            ensure!(output.code == i32::from(!expected.is_empty()), "{report:#}");
            Ok(())
        })
        .await
    }

    /// Waits until the store has so many grants.
    async fn grants(&self, count: usize) -> Result<()> {
        let stored = async || {
            let mut logins = 0;
            for entry in std::fs::read_dir(self.cache.store.join("grants"))? {
                // A name with a third part records a digest that the login was shown.
                let parts = entry?.file_name().to_string_lossy().split('-').count();
                logins += usize::from(parts == 2);
            }
            Ok(logins == count)
        };
        eventually(&format!("{count} grants"), stored)
            .await
            .map(drop)
    }

    /// Lets the controller's writes fail past a few megabytes, as on a disk that fills up.
    fn limit_file_size(&mut self) -> Result<()> {
        let script = r#"trap "" XFSZ; ulimit -f 4096; exec "$0" "$@""#;
        self.cache.controller.run_under("sh", &["-c", script])
    }

    /// Pulls a whole image through the proxy with crane, and gives its digest.
    async fn pull(&self, image: &str) -> Result<String> {
        let name = self.cache.proxied(image);
        let layout = self.sandbox.path("layout");
        let platform = format!("--platform=linux/{}", kuik_tests::image::host_arch());
        self.sandbox
            .run(
                "crane",
                &[
                    "pull",
                    "--format=oci",
                    &platform,
                    &name,
                    &layout.to_string_lossy(),
                ],
            )
            .await?;
        self.sandbox.run("crane", &["digest", &name]).await
    }

    /// Gets a layer from a node's proxy as containerd does with `concurrent_layer_fetch_buffer`. It
    /// asks for all the rest from the start of each chunk, reads the chunk, and hangs up.
    async fn get_in_chunks(&self, node: &str, image: &str, layer: &[u8]) -> Result<Vec<u8>> {
        const CHUNK: usize = 1 << 20;

        let path = format!("blobs/{}", Digest::of(layer));
        let url = self.cache.url_on(&self.local, node, image, &path)?;
        let chunk_at = async |start: usize| {
            let request = sandbox::http().get(&url);
            let mut reply = request
                .header("range", format!("bytes={start}-"))
                .send()
                .await?;
            ensure!(reply.status() == 206, "{start} got {}", reply.status());
            let mut chunk = Vec::new();
            while chunk.len() < CHUNK
                && let Some(bytes) = reply.chunk().await?
            {
                chunk.extend(bytes);
            }
            chunk.truncate(CHUNK);
            Ok(chunk)
        };
        let starts = futures::stream::iter((0..layer.len()).step_by(CHUNK));
        starts.map(chunk_at).buffered(3).try_concat().await
    }

    /// Requests `/v2/<repository>/<rest>` from the proxy.
    async fn get(&self, image: &str, rest: &str) -> Result<reqwest::Response> {
        Ok(sandbox::http()
            .get(self.cache.url(image, rest))
            .send()
            .await?)
    }
}
