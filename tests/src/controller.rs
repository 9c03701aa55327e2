//! kuik's binaries as processes, under the RBAC that they ship with.

use std::{ffi::OsString, process::Command, sync::Arc};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{
    api::{Api, condition, items, text},
    control_plane::ControlPlane,
    eventually,
    sandbox::{self, Process, Sandbox},
    stand_in::StandIn,
};

/// The objects that `kubectl kustomize` builds from a directory of the checkout.
pub async fn kustomize(sandbox: &Sandbox, directory: &str) -> Result<Vec<Value>> {
    let yaml = sandbox
        .run(
            "kubectl",
            &[
                "kustomize",
                &crate::workspace().join(directory).to_string_lossy(),
            ],
        )
        .await?;
    documents(&yaml)
}

/// The objects of a user's kustomization, in which `shipped` is the checkout's `kustomize`.
pub async fn kustomize_own(sandbox: &Sandbox, kustomization: &Value) -> Result<Vec<Value>> {
    let directory = sandbox.path("kustomization");
    std::fs::create_dir(&directory)?;
    let shipped = crate::workspace().join("kustomize");
    std::os::unix::fs::symlink(shipped, directory.join("shipped"))?;
    std::fs::write(
        directory.join("kustomization.yaml"),
        kustomization.to_string(),
    )?;
    kustomize(sandbox, &directory.to_string_lossy()).await
}

/// Applies the ClusterRoles that a shipped component gives to a shipped base or overlay.
pub async fn apply_roles_with(api: &Api, base: &str, component: &str) -> Result<()> {
    let kustomization = json!({
        "resources": [format!("shipped/{base}")],
        "components": [format!("shipped/components/{component}")],
    });
    let mut objects = kustomize_own(&api.sandbox, &kustomization).await?;
    objects.retain(|object| object["kind"] == "ClusterRole");
    api.apply(&objects).await
}

/// Takes each rule that names `word` out of a ClusterRole. Gives the patch that puts them back.
pub async fn withhold(api: &Api, role: &str, word: &str) -> Result<Value> {
    let rules = api.get("ClusterRole", role).await?["rules"].take();
    let mut fewer = items(&rules).to_vec();
    fewer.retain(|rule| !rule.to_string().contains(word));
    ensure!(fewer.len() < items(&rules).len(), "no rule names {word}");
    api.patch("ClusterRole", role, json!({"rules": fewer}))
        .await?;
    Ok(json!({"rules": rules}))
}

/// The documents of a YAML file, less the empty ones.
pub fn documents(yaml: &str) -> Result<Vec<Value>> {
    let documents = serde_yaml::Deserializer::from_str(yaml).map(Value::deserialize);
    let mut documents = documents.collect::<Result<Vec<_>, _>>()?;
    documents.retain(|document| !document.is_null());
    Ok(documents)
}

/// Applies a controller's base without what only a real node could run. A webhook is registered at
/// `webhook_url`.
pub async fn install(api: &Api, controller: &str, webhook_url: Option<&str>) -> Result<()> {
    let mut objects = kustomize(&api.sandbox, &format!("kustomize/base/{controller}")).await?;
    objects.retain(|object| {
        !matches!(
            text(&object["kind"]),
            "Deployment" | "DaemonSet" | "PersistentVolumeClaim" | "Service"
        )
    });
    for webhook in objects
        .iter_mut()
        .filter_map(|object| object.get_mut("webhooks")?.as_array_mut())
        .flatten()
    {
        let path = text(&webhook["clientConfig"]["service"]["path"]);
        let origin = webhook_url.context("the base has a webhook")?;
        webhook["clientConfig"] = json!({"url": format!("{origin}{path}")});
    }
    api.apply(&objects).await?;
    for definition in objects
        .iter()
        .filter(|object| object["kind"] == "CustomResourceDefinition")
    {
        establish(api, text(&definition["metadata"]["name"])).await?;
    }
    Ok(())
}

/// Waits until a CustomResourceDefinition is established, and dates that back.
///
/// The API server holds each create for two seconds while the definition is new. On a fast machine
/// that would fall into the test, and delay the first CachedImage past the moment at which routing
/// looks for it.
pub async fn establish(api: &Api, name: &str) -> Result<()> {
    const KIND: &str = "CustomResourceDefinition";
    eventually(&format!("{name} to be established"), async || {
        let definition = api.get(KIND, name).await?;
        ensure!(condition(&definition, "Established")["status"] == "True");
        let mut conditions = items(&definition["status"]["conditions"]).to_vec();
        for condition in &mut conditions {
            condition["lastTransitionTime"] = json!("2020-01-01T00:00:00Z");
        }
        api.patch(
            KIND,
            &format!("{name}/status"),
            json!({"status": {"conditions": conditions}}),
        )
        .await?;
        Ok(())
    })
    .await
}

/// A reply of a process's admin server.
#[derive(Debug)]
pub struct Page {
    /// The HTTP status.
    pub status: u16,
    /// The body, as text.
    pub body: String,
}

/// One process of kuik, which can be killed and started again with the same flags.
pub struct Controller {
    /// How it is started. Add flags and variables before [`Controller::start`].
    pub command: Command,
    name: String,
    admin: String,
    sandbox: Arc<Sandbox>,
    process: Option<Process>,
    stand_in: Option<StandIn>,
}

impl Controller {
    /// Prepares `kuik-<controller> controller` as its own ServiceAccount.
    pub async fn new(plane: &ControlPlane, controller: &str) -> Result<Self> {
        let mut controller =
            Self::of(plane, &format!("kuik-{controller}"), "controller", "").await?;
        controller.command.arg("--lease-duration=4s");
        Ok(controller)
    }

    /// Prepares any subcommand, as the ServiceAccount named like the binary with `suffix`.
    pub async fn of(
        plane: &ControlPlane,
        binary: &str,
        subcommand: &str,
        suffix: &str,
    ) -> Result<Self> {
        let sandbox = plane.api.sandbox.clone();
        let name = format!("{binary}{suffix}");
        let admin = sandbox.address()?;
        let mut command = sandbox.command(binary)?;
        command
            .arg(subcommand)
            .env("KUIK_ADMIN_ADDR", &admin)
            .env("KUBECONFIG", plane.kubeconfig_of(binary, &name).await?);
        Ok(Self {
            command,
            name,
            admin,
            sandbox,
            process: None,
            stand_in: None,
        })
    }

    /// Has it started with `args` alone, in place of its subcommand and its flags.
    pub fn replace_args(&mut self, args: &[&str]) -> Result<()> {
        let program = self.command.get_program().to_owned();
        self.rebuild(Command::new(program), args.iter().map(Into::into).collect())
    }

    /// Makes `command` the one that is started, with `args` and the environment so far.
    fn rebuild(&mut self, mut command: Command, args: Vec<OsString>) -> Result<()> {
        let variables = self.command.get_envs();
        let variables = variables.filter_map(|(name, value)| Some((name, value?)));
        command.args(args).env_clear().envs(variables);
        self.sandbox.adopt(&mut command)?;
        self.command = command;
        Ok(())
    }

    /// Has it started by another program, which gets `args` and then the command so far.
    pub fn run_under(&mut self, program: &str, args: &[&str]) -> Result<()> {
        let outer =
            crate::tools::on_path(program).with_context(|| format!("{program} is missing"))?;
        let mut all_args: Vec<OsString> = args.iter().map(Into::into).collect();
        all_args.push(self.command.get_program().into());
        all_args.extend(self.command.get_args().map(Into::into));
        self.rebuild(Command::new(outer), all_args)
    }

    /// Gives it a pod on `node` that is ready while it is, as the cache's `component`.
    pub async fn stand_in_as(&mut self, api: &Api, component: &str, node: &str) -> Result<()> {
        self.stand_in = Some(StandIn::create(api, component, node, &self.admin).await?);
        Ok(())
    }

    /// Starts it without waiting. One that is running is killed first.
    pub fn spawn(&mut self) -> Result<()> {
        self.kill();
        self.process = Some(self.sandbox.spawn(&self.name, &mut self.command)?);
        Ok(())
    }

    /// Starts it, and waits until it is ready.
    pub async fn start(&mut self) -> Result<()> {
        self.spawn()?;
        let mut process = self.process.take().context("it is not running")?;
        let outcome = process.unless_it_ends(self.ready()).await;
        self.process = Some(process);
        outcome
    }

    /// Waits until it is ready.
    pub async fn ready(&self) -> Result<()> {
        eventually(&format!("{} to be ready", self.name), async || {
            let page = self.admin("/readyz").await?;
            ensure!(page.status == 200, "{}", page.body);
            Ok(())
        })
        .await?;
        if let Some(pod) = &self.stand_in {
            pod.until_ready().await?;
        }
        Ok(())
    }

    /// Waits until `/readyz` fails for want of a permission on `resource`.
    pub async fn unready_for(&self, resource: &str) -> Result<()> {
        eventually(&format!("/readyz to name {resource}"), async || {
            let Page { status, body } = self.admin("/readyz").await?;
            let names_it = |line: &str| line.contains("no permission") && line.contains(resource);
            ensure!(
                status == 503 && body.lines().any(names_it),
                "{status} {body}"
            );
            Ok(())
        })
        .await
    }

    /// Kills it with SIGKILL, and then waits until its pod shows that.
    pub async fn stop(&mut self) -> Result<()> {
        self.kill();
        if let Some(pod) = &self.stand_in {
            pod.until_unready().await?;
        }
        Ok(())
    }

    /// Ends it as a rollout would, and starts it again.
    pub async fn restart(&mut self) -> Result<()> {
        self.process()?.terminate().await?;
        self.start().await
    }

    /// Kills it with SIGKILL.
    pub fn kill(&mut self) {
        self.process = None;
    }

    /// The running process.
    pub fn process(&mut self) -> Result<&mut Process> {
        self.process.as_mut().context("it is not running")
    }

    /// `127.0.0.1:port` of its admin server.
    pub fn admin_address(&self) -> &str {
        &self.admin
    }

    /// Reads a page of its admin server.
    pub async fn admin(&self, path: &str) -> Result<Page> {
        let reply = sandbox::http()
            .get(format!("http://{}{path}", self.admin))
            .send()
            .await?;
        Ok(Page {
            status: reply.status().as_u16(),
            body: reply.text().await?,
        })
    }

    /// The sum of the series called `name` whose labels contain `labels`, which must exist.
    pub async fn metric(&self, name: &str, labels: &str) -> Result<f64> {
        let page = self.admin("/metrics").await?;
        let series = page
            .body
            .lines()
            .filter_map(|line| line.strip_prefix(name))
            .filter(|rest| rest.starts_with(['{', ' ']));
        let values = series
            .filter(|rest| rest.contains(labels))
            .filter_map(|rest| rest.rsplit(' ').next()?.parse::<f64>().ok());
        values
            .reduce(|sum, value| sum + value)
            .with_context(|| format!("there is no series {name} with {labels:?}"))
    }
}
