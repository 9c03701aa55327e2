//! The kind provider: real nodes, kuik's own images, and the shipped overlays. It has never been run.

use std::{
    fs,
    process::{Command, Stdio},
};

use anyhow::{Context, Result, ensure};
use kuik_core::Digest;
use kuik_tests::{
    Cluster,
    api::{Api, items, text},
    eventually,
    image::Image,
    registry,
    sandbox::Sandbox,
    story::{self, Narrator},
    tools,
};
use serde_json::{Value, json};

use crate::{Controller, images, progress::Progress};

const NAME: &str = "kuik-e2e";
const REGISTRY: &str = "kuik-e2e-registry";
const WORKERS: [&str; 2] = ["kuik-e2e-worker", "kuik-e2e-worker2"];
/// An image that runs until it is stopped.
const RUNNABLE: &str = "registry.k8s.io/pause:3.10";

struct Kind {
    api: Api,
    engine: &'static str,
    /// The registry as this machine reaches it, and as the cluster does.
    outside: String,
    inside: String,
}

/// Runs a command with the user's own environment.
fn shell(words: &[&str]) -> Result<String> {
    let output = Command::new(words[0])
        .args(&words[1..])
        .stderr(Stdio::inherit())
        .output()
        .with_context(|| format!("cannot run {}", words[0]))?;
    ensure!(output.status.success(), "{} ended with {}", words.join(" "), output.status);
    Ok(String::from_utf8_lossy(&output.stdout).trim().into())
}

fn engine(works: impl Fn(&str) -> bool) -> Result<&'static str> {
    ["docker", "podman"]
        .into_iter()
        .find(|engine| works(engine))
        .context("kind needs Docker or Podman, and neither answers; run `cargo xtask e2e --provider local`")
}

fn cluster_config() -> Value {
    json!({
        "kind": "Cluster",
        "apiVersion": "kind.x-k8s.io/v1alpha4",
        "nodes": [{"role": "control-plane"}, {"role": "worker"}, {"role": "worker"}],
        "containerdConfigPatches": ["[plugins.\"io.containerd.grpc.v1.cri\".registry]\n  config_path = \"/etc/containerd/certs.d\""],
    })
}

/// Writes the kustomization of every `dev` overlay with the images and the registry of this run, and gives its directory.
fn write_overlay(registry: &str) -> Result<String> {
    let directory = kuik_tests::target().join("e2e/overlay");
    fs::create_dir_all(&directory)?;
    // kustomize takes no absolute path.
    let _ = fs::remove_file(directory.join("shipped"));
    std::os::unix::fs::symlink(kuik_tests::workspace().join("kustomize"), directory.join("shipped"))?;
    let names: Vec<_> = Controller::or_all(Vec::new()).into_iter().map(Controller::name).collect();
    let flag = json!([{"op": "add", "path": "/spec/template/spec/containers/0/args/-", "value": format!("--insecure-registries={registry}")}]);
    let kustomization = json!({
        "resources": names.iter().map(|name| format!("shipped/overlays/{name}/dev")).collect::<Vec<_>>(),
        "images": names.iter().map(|name| json!({"name": format!("kuik-{name}"), "newName": format!("{registry}/kuik-{name}"), "newTag": "e2e"})).collect::<Vec<_>>(),
        "patches": [{"target": {"kind": "Deployment|DaemonSet", "labelSelector": "app.kubernetes.io/name!=kuik-node-eraser"}, "patch": flag.to_string()}],
    });
    fs::write(directory.join("kustomization.yaml"), serde_yaml::to_string(&kustomization)?)?;
    Ok(directory.display().to_string())
}

/// Removes the cluster and the registry however the run ends.
struct Cleanup(&'static str);

impl Drop for Cleanup {
    fn drop(&mut self) {
        let _ = shell(&["kind", "delete", "cluster", "--name", NAME]);
        let _ = shell(&[self.0, "rm", "--force", "--volumes", REGISTRY]);
    }
}

pub async fn run() -> Result<()> {
    let answers = |engine: &str| Command::new(engine).arg("info").output().is_ok_and(|output| output.status.success());
    let engine = engine(answers)?;
    tools::on_path("kind").context("kind is not on PATH: install it, or run `cargo xtask e2e --provider local`")?;
    ensure!(
        !shell(&["kind", "get", "clusters"])?.lines().any(|name| name == NAME),
        "a kind cluster called {NAME} exists: delete it first"
    );
    crate::tools::ensure()?;
    let built = images::build(&Controller::or_all(Vec::new()), "e2e")?;
    let _cleanup = Cleanup(engine);
    let outcome = scenarios(engine, &built).await;
    if outcome.is_err() {
        let _ = shell(&[
            "kind",
            "export",
            "logs",
            "--name",
            NAME,
            &kuik_tests::target().join("e2e/logs").to_string_lossy(),
        ]);
    }
    outcome.context("the logs are in target/e2e/logs")
}

async fn scenarios(engine: &'static str, built: &[images::Built]) -> Result<()> {
    let (sandbox, progress) = (Sandbox::new()?, Progress::new());
    progress.step("Create the cluster and a registry");
    let (kubeconfig, config) =
        (sandbox.path("kubeconfig").display().to_string(), sandbox.write("kind.json", cluster_config().to_string())?);
    shell(&[
        "kind",
        "create",
        "cluster",
        "--name",
        NAME,
        "--config",
        &config,
        "--kubeconfig",
        &kubeconfig,
        "--wait",
        "5m",
    ])?;
    let outside = format!("127.0.0.1:{}", sandbox.port()?);
    shell(&[
        engine,
        "run",
        "--detach",
        "--name",
        REGISTRY,
        "--network",
        "kind",
        "--publish",
        &format!("{outside}:5000"),
        "docker.io/library/registry:2",
    ])?;
    let inside =
        shell(&[engine, "inspect", "--format", "{{.NetworkSettings.Networks.kind.IPAddress}}:5000", REGISTRY])?;
    let hosts = format!(
        "d='/etc/containerd/certs.d/{inside}'; mkdir -p \"$d\"; echo '[host.\"http://{inside}\"]' > \"$d/hosts.toml\""
    );
    for node in shell(&["kind", "get", "nodes", "--name", NAME])?.lines() {
        shell(&[engine, "exec", node, "sh", "-c", &hosts])?;
    }
    let kind = Kind { api: Api::connect(&sandbox, kubeconfig).await?, engine, outside, inside };
    kind.set_outage(false).await?;

    progress.step("Push the images and apply the overlays");
    built.iter().try_for_each(|image| images::push(image, &kind.outside, "e2e"))?;
    kind.api.kubectl(&["apply", "--server-side", "-k", &write_overlay(&kind.inside)?]).await?;
    for name in built.iter().map(|image| &image.name) {
        kind.rolled_out(name, &format!("deployment/{name}")).await?;
    }
    kind.rolled_out("kuik-image-cache", "daemonset/kuik-image-cache-proxy").await?;
    eventually("the webhook", async || kuik_tests::cache::ImageCache::check_webhook(&kind.api).await).await?;
    story::all(&kind, &progress).await?;

    progress.step("Roll one controller to a new image");
    let before = kind.pods_of_others("kuik-tag-policy").await?;
    images::push(&images::build(&[Controller::TagPolicy], "next")?[0], &kind.outside, "next")?;
    let image = format!("controller={}/kuik-tag-policy:next", kind.inside);
    kind.api.kubectl(&["--namespace=kuik-tag-policy", "set", "image", "deployment/kuik-tag-policy", &image]).await?;
    kind.rolled_out("kuik-tag-policy", "deployment/kuik-tag-policy").await?;
    ensure!(kind.pods_of_others("kuik-tag-policy").await? == before, "the pods of another controller changed");
    Ok(())
}

impl Kind {
    async fn rolled_out(&self, namespace: &str, workload: &str) -> Result<()> {
        self.api.kubectl(&["--namespace", namespace, "rollout", "status", "--timeout=4m", workload]).await.map(drop)
    }

    async fn pods_of_others(&self, name: &str) -> Result<Vec<String>> {
        let selector = format!("--selector=app.kubernetes.io/part-of=kuik,app.kubernetes.io/name!={name}");
        let pods: Value = serde_json::from_str(
            &self.api.kubectl(&["get", "pods", "--all-namespaces", &selector, "--output=json"]).await?,
        )?;
        Ok(items(&pods["items"]).iter().map(|pod| text(&pod["metadata"]["uid"]).into()).collect())
    }
}

impl Cluster for Kind {
    fn api(&self) -> &Api {
        &self.api
    }

    fn nodes(&self) -> Vec<String> {
        WORKERS.map(Into::into).into()
    }

    async fn push(&self, name: &str, image: &Image) -> Result<String> {
        registry::push(&self.outside, name, image).await.map(|()| format!("{}/{name}", self.inside))
    }

    async fn push_runnable(&self, name: &str) -> Result<(String, Digest)> {
        let (crane, copy) = (tools::find("crane")?.display().to_string(), format!("{}/{name}", self.outside));
        // The label makes it an image that no node has.
        shell(&[
            &crane,
            "mutate",
            RUNNABLE,
            "--platform",
            &format!("linux/{}", kuik_tests::image::host_arch()),
            "--label",
            &format!("name={name}"),
            "--tag",
            &copy,
        ])?;
        Ok((format!("{}/{name}", self.inside), shell(&[&crane, "digest", &copy])?.parse()?))
    }

    async fn set_outage(&self, down: bool) -> Result<()> {
        shell(&[self.engine, if down { "kill" } else { "start" }, REGISTRY])?;
        if down { Ok(()) } else { registry::ready(&self.outside).await }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn without_an_engine_it_points_to_the_local_provider() {
        assert!(engine(|_| false).unwrap_err().to_string().contains("--provider local"));
        assert_eq!(engine(|engine| engine == "podman").unwrap(), "podman");
    }

    #[tokio::test]
    async fn its_overlay_names_the_registry_in_every_workload() -> Result<()> {
        let objects =
            kuik_tests::controller::kustomize(&*Sandbox::new()?, &write_overlay("registry.example:5000")?).await?;
        let containers: Vec<_> =
            objects.iter().flat_map(|object| items(&object["spec"]["template"]["spec"]["containers"])).collect();
        assert_eq!(containers.len(), 6);
        for container in containers {
            assert!(text(&container["image"]).starts_with("registry.example:5000/kuik-"));
            let has_flag = container["args"].to_string().contains("--insecure-registries=registry.example:5000");
            assert_eq!(has_flag, !text(&container["image"]).contains("eraser"));
        }
        Ok(())
    }
}
