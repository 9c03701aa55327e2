//! The node eraser: its real controller and agent, against the harness's CRI sockets.

mod guards;
mod images;
mod jobs;
mod reports;
mod scanning;
mod withdrawals;

use std::sync::Arc;

use anyhow::Result;
use kuik_tests::{
    Local,
    api::items,
    controller::Controller,
    eraser, eventually,
    node::Node,
    objects::{object, with},
};
use serde_json::{Value, json};

const NAMESPACE: &str = "kuik-node-eraser";

#[derive(derive_more::Deref)]
struct World {
    controller: Controller,
    config: String,
    a: Arc<Node>,
    b: Arc<Node>,
    #[deref]
    local: Local,
}

/// The report of one node in the status of a list or a job.
fn report<'a>(status: &'a Value, node: &str) -> &'a Value {
    items(&status["report"]["nodes"])
        .iter()
        .find(|report| report["name"] == node)
        .unwrap_or(&Value::Null)
}

impl World {
    /// With `node-a`, `node-b` and the nodes named, and no configuration yet.
    async fn prepare(more: &[&str]) -> Result<Self> {
        let local = Local::start().await?;
        for name in more {
            local.nodes.add(name, "amd64").await?;
        }
        let mut controller = eraser::prepare(&local).await?;
        let config = local.sandbox.path("config.yaml").display().to_string();
        controller.command.args(["--config", &config]);
        Ok(Self {
            controller,
            config,
            a: local.nodes.get("node-a")?,
            b: local.nodes.get("node-b")?,
            local,
        })
    }

    /// Starts with the schedule off.
    async fn start(more: &[&str], manager: Value) -> Result<Self> {
        let mut world = Self::prepare(more).await?;
        world.configure(manager, json!({"collector": {"enabled": false}}))?;
        world.controller.start().await?;
        Ok(world)
    }

    fn configure(&self, manager: Value, components: Value) -> Result<()> {
        let config = json!({
            "apiVersion": "eraser.sh/v1alpha3",
            "kind": "EraserConfig",
            "manager": manager,
            "components": components,
        });
        Ok(std::fs::rename(
            self.sandbox
                .write("next.yaml", serde_yaml::to_string(&config)?)?,
            &self.config,
        )?)
    }

    async fn list(&self, name: &str, spec: Value) -> Result<()> {
        self.api
            .create(object("eraser.sh/v1", "ImageList", name, spec))
            .await
            .map(drop)
    }

    /// Waits until a list's job for its current generation has ended, and gives the list's status.
    async fn outcome(&self, name: &str) -> Result<Value> {
        let is_done =
            |list: &Value| list["status"]["completedGeneration"] == list["metadata"]["generation"];
        Ok(self.api.until("ImageList", name, is_done).await?["status"].take())
    }

    async fn erase(&self, name: &str, spec: Value) -> Result<Value> {
        self.list(name, spec).await?;
        self.outcome(name).await
    }

    async fn exclude(&self, name: &str, data: Value) -> Result<()> {
        let metadata = json!({
            "name": name,
            "namespace": NAMESPACE,
            "labels": {"eraser.sh/exclude.list": "true"},
        });
        self.api
            .create(with(
                json!({"apiVersion": "v1", "kind": "ConfigMap", "data": data}),
                "/metadata",
                metadata,
            ))
            .await
            .map(drop)
    }

    /// Waits until there are `count` pods of jobs, and gives them.
    async fn pods(&self, count: usize) -> Result<Vec<Value>> {
        eventually(&format!("{count} pods"), async || {
            let pods = self.pods_now().await?;
            anyhow::ensure!(pods.len() == count, "there are {}", pods.len());
            Ok(pods)
        })
        .await
    }

    async fn pods_now(&self) -> Result<Vec<Value>> {
        let list = self.api.get("Pod", &format!("{NAMESPACE}/")).await?;
        Ok(items(&list["items"]).into())
    }
}
