//! A real docker-registry over plain HTTP.

use std::sync::Arc;

use anyhow::{Context, Result};
use bytes::Bytes;
use kuik_core::Digest;
use parking_lot::Mutex;
use serde_json::json;

use crate::{
    Power, eventually,
    image::{INDEX, Image, MANIFEST},
    sandbox::{self, Process, Sandbox},
};

/// A registry whose content outlives [`Registry::stop`].
pub struct Registry {
    /// `127.0.0.1:port`.
    pub host: String,
    /// Its storage directory.
    pub root: std::path::PathBuf,
    config: String,
    sandbox: Arc<Sandbox>,
    process: Mutex<Option<Process>>,
}

impl Registry {
    /// Starts an empty registry.
    pub async fn start(sandbox: &Arc<Sandbox>) -> Result<Self> {
        Self::with_settings(sandbox, json!({})).await
    }

    /// Starts one that is a pull-through cache of another.
    pub async fn pull_through(sandbox: &Arc<Sandbox>, upstream_host: &str) -> Result<Self> {
        let proxy = json!({"remoteurl": format!("http://{upstream_host}")});
        Self::with_settings(sandbox, json!({"proxy": proxy})).await
    }

    /// Starts one whose configuration has these changes, as a merge patch.
    pub async fn with_settings(sandbox: &Arc<Sandbox>, patch: serde_json::Value) -> Result<Self> {
        let host = sandbox.address()?;
        let root = sandbox.path("registry");
        let mut config = json!({
        "version": "0.1",
        "log": {"level": "error", "accesslog": {"disabled": true}},
        "storage": {"filesystem": {"rootdirectory": root}, "delete": {"enabled": true}},
        "http": {"addr": host, "secret": "local"},
        });
        json_patch::merge(&mut config, &patch);
        let config = sandbox.write("registry.yaml", config.to_string())?;
        let registry = Self {
            host,
            root,
            config,
            sandbox: sandbox.clone(),
            process: Mutex::default(),
        };
        registry.resume().await?;
        Ok(registry)
    }

    /// Kills it.
    pub fn stop(&self) {
        *self.process.lock() = None;
    }

    /// Starts it again, unless it is running.
    pub async fn resume(&self) -> Result<()> {
        if self.process.lock().is_none() {
            let mut command = self.sandbox.command("docker-registry")?;
            command
                .args(["serve", &self.config])
                .env("OTEL_TRACES_EXPORTER", "none");
            *self.process.lock() = Some(self.sandbox.spawn("registry", &mut command)?);
        }
        ready(&self.host).await
    }

    /// Kills it, or brings it back.
    pub async fn switch(&self, power: Power) -> Result<()> {
        match power {
            Power::On => self.resume().await?,
            Power::Off => self.stop(),
        }
        Ok(())
    }

    /// Its process ID.
    pub fn id(&self) -> Result<u32> {
        Ok(self
            .process
            .lock()
            .as_ref()
            .context("the registry is stopped")?
            .id())
    }

    /// Pushes an image as `path:tag`, and gives its full name.
    pub async fn push(&self, name: &str, image: &Image) -> Result<String> {
        push(&self.host, name, image).await?;
        Ok(format!("{}/{name}", self.host))
    }

    /// Gives an image that was pushed to `path` more tags.
    pub async fn tag(&self, path: &str, image: &Image, tags: &[&str]) -> Result<()> {
        let http = sandbox::http();
        for tag in tags {
            put_manifest(&http, &self.host, path, tag, image).await?;
        }
        Ok(())
    }

    /// Points a tag at an image that `path` has.
    pub async fn retag(&self, path: &str, digest: &Digest, tag: &str) -> Result<()> {
        let http = sandbox::http();
        let url = |reference: &str| format!("http://{}/v2/{path}/manifests/{reference}", self.host);
        let accepted = format!("{INDEX}, {MANIFEST}");
        let asking = http.get(url(digest.as_str())).header("accept", accepted);
        let stored = asking.send().await?.error_for_status()?;
        let media_type = stored.headers()["content-type"].clone();
        let manifest = stored.bytes().await?;
        let tagging = http.put(url(tag)).header("content-type", media_type);
        tagging.body(manifest).send().await?.error_for_status()?;
        Ok(())
    }

    /// The directory that has a directory for each repository.
    pub fn repositories(&self) -> std::path::PathBuf {
        self.root.join("docker/registry/v2/repositories")
    }

    /// Makes a repository exist, for a front that takes a push into no other.
    pub fn create_repository(&self, path: &str) -> Result<()> {
        Ok(std::fs::create_dir_all(self.repositories().join(path))?)
    }

    /// Adds tags to the list of a repository, which is far quicker than to push them. They stand for
    /// nothing.
    pub fn list_tags_without_content(&self, path: &str, tags: &[String]) -> Result<()> {
        let directory = self.repositories().join(path).join("_manifests/tags");
        for tag in tags {
            std::fs::create_dir_all(directory.join(tag))?;
        }
        Ok(())
    }

    /// Deletes an image, and so its tags.
    pub async fn delete(&self, path: &str, image: &Image) -> Result<()> {
        self.delete_digest(path, &image.digest).await
    }

    /// The same, by the image's digest.
    pub async fn delete_digest(&self, path: &str, digest: &Digest) -> Result<()> {
        let url = format!("http://{}/v2/{path}/manifests/{digest}", self.host);
        sandbox::http()
            .delete(url)
            .send()
            .await?
            .error_for_status()?;
        Ok(())
    }
}

/// Waits until a plain-HTTP registry answers.
pub async fn ready(host: &str) -> Result<()> {
    let http = sandbox::http();
    let url = format!("http://{host}/v2/");
    eventually("the registry", async || {
        let status = http.get(&url).send().await?.status();
        // A registry that speaks TLS answers plain HTTP with 400.
        Ok(status.is_success() || status == 400)
    })
    .await
    .map(drop)
}

/// Pushes an image as `path:tag` to a plain-HTTP registry.
pub async fn push(host: &str, name: &str, image: &Image) -> Result<()> {
    let (path, tag) = name.rsplit_once(':').context("a name needs a tag")?;
    let http = sandbox::http();
    let base = format!("http://{host}/v2/{path}");
    for blob in image.blobs() {
        let started = http
            .post(format!("{base}/blobs/uploads/"))
            .send()
            .await?
            .error_for_status()?;
        let location = started
            .headers()
            .get("location")
            .context("no upload location")?
            .to_str()?;
        http.put(format!("{location}&digest={}", Digest::of(&blob)))
            .body(blob)
            .send()
            .await?
            .error_for_status()?;
    }
    for child in image.descendants() {
        put_manifest(&http, host, path, child.digest.as_str(), child).await?;
    }
    put_manifest(&http, host, path, tag, image).await?;
    Ok(())
}

async fn put_manifest(
    http: &reqwest::Client,
    host: &str,
    path: &str,
    reference: &str,
    image: &Image,
) -> Result<()> {
    let request = http.put(format!("http://{host}/v2/{path}/manifests/{reference}"));
    let reply = request
        .header("content-type", image.media_type)
        .body(Bytes::clone(&image.manifest))
        .send()
        .await?;
    anyhow::ensure!(
        reply.status().is_success(),
        "the manifest was refused: {}",
        reply.text().await?
    );
    Ok(())
}
