//! Finds the pod that `why` is asked about.

use anyhow::{Context, bail, ensure};
use controller_kit::watch::list_pages;
use image_usage::{pods::Pod, workloads};
use kube::api::ListParams;
use kuik_core::names::is_object_name;

use crate::{
    cluster::Cluster,
    owners::{ListedOwners, Workload},
};

/// Each kind with its short name.
const KINDS: [(&str, &str); 7] = [
    ("Pod", "po"),
    ("Deployment", "deploy"),
    ("StatefulSet", "sts"),
    ("DaemonSet", "ds"),
    ("ReplicaSet", "rs"),
    ("CronJob", "cj"),
    ("Job", "job"),
];

/// Reads `NAME` or `KIND/NAME` as kubectl does.
fn parse(target: &str) -> anyhow::Result<(&'static str, &str)> {
    let (word, name) = target.split_once('/').unwrap_or(("pod", target));
    // The kind may come with its group, as in `deployments.apps`.
    let word = word.split('.').next().unwrap_or_default().to_lowercase();
    let spelled = KINDS.iter().find(|(kind, short_name)| {
        let singular = kind.to_lowercase();
        word == *short_name || word == singular || word == singular + "s"
    });
    let Some((kind, _)) = spelled else {
        bail!(
            "{target:?} names no pod, Deployment, StatefulSet, DaemonSet, ReplicaSet, CronJob or \
             Job"
        );
    };
    ensure!(is_object_name(name), "{name:?} is not the name of a {kind}");
    Ok((kind, name))
}

/// The pod that was named. Of a workload, it gives the pod that tells the most: one that lacks an
/// image, or else the newest, or else the one that the workload would create.
pub async fn find(cluster: &Cluster, target: &str) -> anyhow::Result<Pod> {
    let (kind, name) = parse(target)?;
    let namespace = cluster.namespace.as_str();
    let api = cluster.within::<Pod>(Some(namespace));
    if kind == "Pod" {
        return Ok(api.get(name).await?);
    }

    let all = ListParams::default();
    let templates = workloads::list(&cluster.client, Some(namespace), &all)
        .await
        .context("cannot list workloads")?;
    let template = templates
        .iter()
        .find(|template| template.kind == kind && template.metadata.name.as_deref() == Some(name))
        .with_context(|| format!("{kind} {name:?} was not found in {namespace}"))?;

    let workload = Workload {
        kind: kind.into(),
        name: name.into(),
    };
    let owners = ListedOwners::of(&templates);
    let mut pods = Vec::new();
    let keep_own = |pod: Pod| {
        if pod.is_live() && owners.chain("Pod", &pod.metadata).contains(&workload) {
            pods.push(pod);
        }
    };
    list_pages(&api, &all, keep_own)
        .await
        .context("cannot list pods")?;

    pods.sort_by_key(|pod| (lacks_an_image(pod), pod.metadata.creation_timestamp.clone()));
    Ok(pods.pop().unwrap_or_else(|| template.next_pod()))
}

fn lacks_an_image(pod: &Pod) -> bool {
    pod.spec
        .containers()
        .filter_map(|(_, _, container)| pod.status_of(&container.name))
        .any(|status| status.lacks_image())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn kinds_are_spelled_as_kubectl_takes_them() {
        for target in [
            "deployment/web",
            "deploy/web",
            "deployments.apps/web",
            "Deployment/web",
        ] {
            assert_eq!(parse(target).unwrap(), ("Deployment", "web"), "{target}");
        }
        assert_eq!(parse("web").unwrap(), ("Pod", "web"));
        assert!(parse("service/web").is_err());
        assert!(parse("pod/../x").is_err());
    }
}
