//! `kubectl kuik uninstall`: removes controllers that were installed with kustomize.
//!
//! [`uninstall`] sees to the pods and the finalizers, as it does for Helm. This then
//! deletes the controller's own [`objects`].

mod objects;

use anyhow::{Context, ensure};
use k8s_openapi::api::apps::v1::Deployment;
use kube::{ResourceExt, api::ListParams};
use uninstall::{Uninstall, find_stranded};

use crate::{
    cluster::Cluster,
    controllers::Controller,
    flags::UninstallFlags,
    output::{self, Finding, printable},
};

const KEPT: &str = "The custom resources, their definitions, the namespaces and the cache's volume \
                    stay.";

struct Installed {
    controller: Controller,
    namespace: String,
}

pub async fn run(cluster: &Cluster, flags: &UninstallFlags) -> anyhow::Result<Finding> {
    let mut installed = Vec::new();
    for controller in Controller::all() {
        let is_named = flags.controllers.contains(&controller);
        if is_named || flags.controllers.is_empty() {
            let found = find(cluster, controller).await?;
            let name = controller.name();
            ensure!(found.is_some() || !is_named, "{name} is not installed");
            installed.extend(found);
        }
    }
    ensure!(!installed.is_empty(), "no controller of kuik is installed");

    for installed in &installed {
        if flags.yes {
            remove(cluster, installed, flags).await?;
        } else {
            describe(cluster, installed, flags).await?;
        }
    }
    say(KEPT);
    if !flags.yes {
        say("Nothing has been changed. Pass --yes to do it.");
    }
    Ok(Finding::Fine)
}

fn say(line: &str) {
    // An uninstall must not stop halfway because its output is closed.
    let _ = output::print(&(printable(line) + "\n"));
}

/// Only its Deployment shows a controller. Its definitions may be those of the tool that it replaces.
async fn find(cluster: &Cluster, controller: Controller) -> anyhow::Result<Option<Installed>> {
    let ours = ListParams::default().labels(&controller.selector());
    let listed = cluster.everywhere::<Deployment>().list(&ours).await;
    let listed = listed.context("cannot list kuik's own workloads")?;
    let Some(deployment) = listed.items.first() else {
        return Ok(None);
    };
    let annotations = deployment.annotations();
    if let Some(release) = annotations.get("meta.helm.sh/release-name")
        && let Some(namespace) = annotations.get("meta.helm.sh/release-namespace")
    {
        anyhow::bail!(
            "{} belongs to a Helm release: run helm uninstall {release} --namespace {namespace}",
            controller.name()
        );
    }
    Ok(Some(Installed {
        controller,
        namespace: deployment.namespace().unwrap_or_default(),
    }))
}

async fn describe(
    cluster: &Cluster,
    installed: &Installed,
    flags: &UninstallFlags,
) -> anyhow::Result<()> {
    let name = installed.controller.name();
    if installed.controller == Controller::ImageCache {
        let stranded = find_stranded(&cluster.client, flags.pods.restore).await;
        let stranded = stranded.context("cannot list pods")?;
        let restarted = stranded.iter().filter(|pod| pod.is_restarted()).count();
        say(&format!(
            "{name}: would give {} pods their own image names back, which restarts {restarted}",
            stranded.len()
        ));
    }
    let objects = objects::find(cluster, installed.controller, &installed.namespace).await?;
    say(&format!("{name}: would delete {} objects", objects.len()));
    Ok(())
}

async fn remove(
    cluster: &Cluster,
    installed: &Installed,
    flags: &UninstallFlags,
) -> anyhow::Result<()> {
    let name = installed.controller.name();
    // This comes first, so that a missing permission shows before anything is changed.
    let objects = objects::find(cluster, installed.controller, &installed.namespace).await?;
    let uninstall = Uninstall {
        client: &cluster.client,
        name: installed.controller.binary(),
        namespace: &installed.namespace,
        flags: &flags.pods,
        tell: &|done| say(&format!("{name}: {done}")),
    };
    uninstall.prepare().await?;
    for object in &objects {
        object.delete().await?;
    }
    say(&format!("{name}: deleted {} objects", objects.len()));
    Ok(())
}
