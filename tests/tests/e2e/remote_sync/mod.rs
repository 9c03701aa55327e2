//! The remote sync controller, with two more API servers as its targets.

mod applications;
mod deletions;
mod fields;
mod guide;
mod health;
mod logins;
mod marks;
mod packages;
mod rollbacks;
mod rollouts;
mod sources;
mod targets;
mod values;
mod waves;
mod withdrawals;

use std::fs;

use anyhow::Result;
use kuik_tests::{
    Local,
    api::{Api, items, text},
    control_plane::ControlPlane,
    controller::Controller,
    image::{Image, layer},
    objects::{object, secret, with},
};
use serde_json::{Value, json};

const SET: &str = "RemoteRootSyncSet";

#[derive(derive_more::Deref)]
struct World {
    controller: Controller,
    /// Their kubeconfigs are in the Secrets `east` and `west`. As a rule, only their API
    /// servers run.
    east: ControlPlane,
    west: ControlPlane,
    #[deref]
    local: Local,
}

fn map(name: &str, value: &str) -> Value {
    json!({
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "metadata": {"name": name},
        "data": {"value": value},
    })
}

fn annotated(object: Value, key: &str, value: &str) -> Value {
    with(object, "/metadata/annotations", json!({key: value}))
}

fn namespace(name: &str) -> Value {
    json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}})
}

async fn uid(api: &Api, kind: &str, name: &str) -> Result<String> {
    Ok(text(&api.get(kind, name).await?["metadata"]["uid"]).into())
}

fn is_ready_with(set: &Value, digest: &str) -> bool {
    set["status"]["digest"] == digest && summary(&set["status"]) == "True Applied, True Ready"
}

fn secrets(names: &[&str]) -> Value {
    names
        .iter()
        .map(|name| json!({"kind": "Secret", "name": name}))
        .collect()
}

/// A definition of the kind Widget, with the given versions.
fn widgets(versions: &[&str]) -> Value {
    let schema = json!({
        "openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true},
    });
    let served: Vec<_> = versions
        .iter()
        .map(|name| {
            json!({
                "name": name,
                "served": true,
                "storage": *name == versions[0],
                "schema": schema,
            })
        })
        .collect();
    let spec = json!({
        "group": "example.com",
        "scope": "Namespaced",
        "names": {"kind": "Widget", "plural": "widgets"},
        "versions": served,
    });
    object(
        "apiextensions.k8s.io/v1",
        "CustomResourceDefinition",
        "widgets.example.com",
        spec,
    )
}

/// A Widget. Under [`widget_health`] it is healthy unless `state` or its status says otherwise.
fn widget(state: &str) -> Value {
    object("example.com/v1", "Widget", "app", json!({"state": state}))
}

fn widget_health() -> Value {
    json!([{
        "apiVersion": "example.com/v1",
        "kind": "Widget",
        "failed": "spec.state.startsWith('broken')",
        "current": "!has(spec.sick)",
    }])
}

/// Makes a cluster's Widget unhealthy or healthy, as a controller would that has a field of its own.
async fn set_sick(plane: &ControlPlane, is_sick: bool) -> Result<()> {
    let patch = json!({"spec": {"sick": is_sick.then_some(true)}});
    patch_widget(plane, patch).await
}

async fn patch_widget(plane: &ControlPlane, patch: Value) -> Result<()> {
    let patch = format!("--patch={patch}");
    let args = [
        "patch",
        "widget/app",
        "--type=merge",
        "--field-manager=operator",
        &patch,
    ];
    plane.api.kubectl(&args).await.map(drop)
}

async fn widget_state(plane: &ControlPlane) -> Result<String> {
    let args = ["get", "widget/app", "-o=jsonpath={.spec.state}"];
    plane.api.kubectl(&args).await
}

/// East is the canary, and west follows.
fn two_waves() -> Value {
    json!([
        {"kind": "Secret", "name": "east"},
        {"kind": "Secret", "name": "west", "wave": 1},
    ])
}

/// The status of one target of a resource.
fn target<'a>(set: &'a Value, name: &str) -> &'a Value {
    items(&set["status"]["targets"])
        .iter()
        .find(|target| target["ref"]["name"] == name)
        .unwrap_or(&Value::Null)
}

/// The status and reason of each condition, in one line.
fn summary(holder: &Value) -> String {
    items(&holder["conditions"])
        .iter()
        .map(|condition| {
            format!(
                "{} {}",
                text(&condition["status"]),
                text(&condition["reason"])
            )
        })
        .collect::<Vec<_>>()
        .join(", ")
}

impl World {
    async fn prepare() -> Result<Self> {
        let local = Local::start().await?;
        let (east, west) = tokio::try_join!(
            ControlPlane::api_only(&local.sandbox),
            ControlPlane::api_only(&local.sandbox)
        )?;
        Self::with_targets(local, east, west).await
    }

    /// The targets run Kubernetes' own controllers too.
    async fn start_with_controllers() -> Result<Self> {
        let local = Local::start().await?;
        let (east, west) = tokio::try_join!(
            ControlPlane::start(&local.sandbox),
            ControlPlane::start(&local.sandbox)
        )?;
        let mut world = Self::with_targets(local, east, west).await?;
        world.controller.start().await?;
        Ok(world)
    }

    async fn with_targets(local: Local, east: ControlPlane, west: ControlPlane) -> Result<Self> {
        for (name, key, plane) in [("east", "value", &east), ("west", "kubeconfig", &west)] {
            local
                .api
                .create(secret(
                    name,
                    json!({key: serde_yaml::to_string(&plane.kubeconfig(&plane.token, "other"))?}),
                ))
                .await?;
        }
        let mut controller = local.prepare("remote-sync").await?;
        controller
            .command
            .args([&local.insecure_flag(), "--log-level=debug"]);
        Ok(Self {
            controller,
            east,
            west,
            local,
        })
    }

    async fn start() -> Result<Self> {
        let mut world = Self::prepare().await?;
        world.controller.start().await?;
        Ok(world)
    }

    /// Writes objects as a package that is not published, and returns its directory.
    fn write_package(&self, name: &str, objects: &[Value]) -> Result<String> {
        let directory = self.sandbox.path(name);
        fs::create_dir(&directory)?;
        let list = json!({"apiVersion": "v1", "kind": "List", "items": objects});
        fs::write(directory.join("all.json"), list.to_string())?;
        Ok(directory.display().to_string())
    }

    /// Pushes objects as `name:v1`, and gives the digest.
    async fn publish(&self, name: &str, objects: &[Value]) -> Result<String> {
        let text = objects
            .iter()
            .map(Value::to_string)
            .collect::<Vec<_>>()
            .join("\n---\n");
        self.publish_text(name, &text).await
    }

    async fn publish_text(&self, name: &str, text: &str) -> Result<String> {
        let image = Image::with_layers(vec![layer(&[("objects.yaml", text.as_bytes())])]);
        self.upstream.push(&format!("{name}:v1"), &image).await?;
        Ok(image.digest.to_string())
    }

    /// Creates a resource for the package of its own name, unless `settings` names another.
    async fn sync(&self, name: &str, clusters: Value, mut settings: Value) -> Result<()> {
        if settings["template"].is_null() {
            settings["template"]["oci"]["repository"] =
                format!("{}/{name}:v1", self.upstream.host).into();
        }
        if settings["interval"].is_null() {
            settings["interval"] = "1s".into();
        }
        let spec = with(settings, "/clusterRefs", clusters);
        self.api
            .create(object("config.porch.kpt.dev/v1alpha1", SET, name, spec))
            .await
            .map(drop)
    }

    /// Publishes a package, and waits until its resource is Ready with it.
    async fn roll_out(&self, name: &str, objects: &[Value]) -> Result<()> {
        let digest = self.publish(name, objects).await?;
        self.api
            .until(SET, name, |set| is_ready_with(set, &digest))
            .await
            .map(drop)
    }

    /// Runs `kubectl kuik release`, and gives what it has printed.
    async fn release(&self, args: &[&str]) -> Result<String> {
        let args = [&["release"], args].concat();
        self.api.kuik(&args).await?.success()
    }

    /// Waits until the message of a resource's Ready condition says all of `parts`.
    async fn says(&self, name: &str, parts: &[&str]) -> Result<Value> {
        self.api
            .until(SET, name, |set| {
                parts.iter().all(|part| {
                    text(&kuik_tests::api::condition(set, "Ready")["message"]).contains(part)
                })
            })
            .await
    }
}

/// The names of the ConfigMaps in a cluster's `default`.
async fn maps(plane: &ControlPlane) -> Result<Vec<String>> {
    Ok(plane
        .api
        .list("ConfigMap")
        .await?
        .iter()
        .map(|map| text(&map["metadata"]["name"]).into())
        .collect())
}
