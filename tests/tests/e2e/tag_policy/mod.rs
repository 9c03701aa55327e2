//! The tag policy controller.

mod aging;
mod choosing;
mod eval;
mod flux_flags;
mod identities;
mod inspecting;
mod outages;
mod scanning;
mod withdrawals;

use anyhow::Result;
use kuik_tests::{Local, controller::Controller, front::Front, image::Image, objects::object};
use serde_json::{Value, json};

const REPOSITORY: &str = "ImageRepository";
const POLICY: &str = "ImagePolicy";

/// A cluster with the controller, and a front before the upstream registry.
#[derive(derive_more::Deref)]
struct World {
    controller: Controller,
    front: Front,
    #[deref]
    local: Local,
}

fn flux(kind: &str, name: &str, spec: Value) -> Value {
    object("image.toolkit.fluxcd.io/v1", kind, name, spec)
}

fn repository(name: &str, image: &str) -> Value {
    flux(REPOSITORY, name, json!({"image": image, "interval": "1h"}))
}

fn policy(name: &str, repository: &str, range: &str) -> Value {
    flux(
        POLICY,
        name,
        json!({"imageRepositoryRef": {"name": repository}, "policy": {"semver": {"range": range}}}),
    )
}

impl World {
    /// Publishes `app` with the given tags.
    async fn prepare(tags: &[&str]) -> Result<Self> {
        let local = Local::start().await?;
        let world = Self {
            controller: local.prepare("tag-policy").await?,
            front: Front::new(&local.sandbox, &local.upstream)?,
            local,
        };
        for tag in tags {
            world.publish(tag).await?;
        }
        Ok(world)
    }

    async fn start(tags: &[&str]) -> Result<Self> {
        let mut world = Self::prepare(tags).await?;
        world.controller.start().await?;
        Ok(world)
    }

    fn app(&self) -> String {
        format!("{}/app", self.front.host)
    }

    async fn publish(&self, tag: &str) -> Result<()> {
        self.upstream
            .push(&format!("app:{tag}"), &Image::new(tag))
            .await
            .map(drop)
    }

    /// Asks for a pass, and gives the object after it.
    async fn reconcile(&self, kind: &str, name: &str) -> Result<Value> {
        let token = fastrand::u64(..).to_string();
        self.api
            .patch(
                kind,
                name,
                json!({"metadata": {"annotations": {"reconcile.fluxcd.io/requestedAt": token}}}),
            )
            .await?;
        self.api
            .until(kind, name, |object| {
                object["status"]["lastHandledReconcileAt"] == token
            })
            .await
    }

    /// Waits until a policy has chosen `tag`, and gives its status.
    async fn chooses(&self, name: &str, tag: &str) -> Result<Value> {
        Ok(self
            .api
            .until(POLICY, name, |object| {
                object["status"]["latestRef"]["tag"] == tag
            })
            .await?["status"]
            .take())
    }
}
