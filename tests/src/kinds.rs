//! The kinds that scenarios use, and where the API server serves each.

use anyhow::{Result, bail};

/// The kinds whose objects have no namespace.
const CLUSTER_SCOPED: [&str; 13] = [
    "Namespace",
    "Node",
    "ClusterRole",
    "ClusterRoleBinding",
    "CustomResourceDefinition",
    "MutatingWebhookConfiguration",
    "ClusterAlternateImageSource",
    "ImageJob",
    "ImageList",
    "CachedImage",
    "ImagePeer",
    "ImageWithdrawal",
    "Repository",
];

/// The API path of an object. An empty name gives the collection, and a name may end in
/// `/subresource`.
pub fn path(kind: &str, name: &str) -> Result<String> {
    let prefix = group_path(kind)?;
    let plural = plural(kind);
    let path = if CLUSTER_SCOPED.contains(&kind) {
        format!("/{prefix}/{plural}/{name}")
    } else {
        let (namespace, name) = name.split_once('/').unwrap_or(("default", name));
        format!("/{prefix}/namespaces/{namespace}/{plural}/{name}")
    };
    Ok(path.trim_end_matches('/').into())
}

fn group_path(kind: &str) -> Result<&'static str> {
    let path = match kind {
        "ConfigMap"
        | "Event"
        | "Namespace"
        | "Node"
        | "PersistentVolumeClaim"
        | "Pod"
        | "PodTemplate"
        | "ResourceQuota"
        | "Secret"
        | "Service"
        | "ServiceAccount" => "api/v1",
        "DaemonSet" | "Deployment" | "ReplicaSet" | "StatefulSet" => "apis/apps/v1",
        "CronJob" | "Job" => "apis/batch/v1",
        "Lease" => "apis/coordination.k8s.io/v1",
        "ClusterRole" | "ClusterRoleBinding" => "apis/rbac.authorization.k8s.io/v1",
        "CustomResourceDefinition" => "apis/apiextensions.k8s.io/v1",
        "MutatingWebhookConfiguration" => "apis/admissionregistration.k8s.io/v1",
        "ImagePolicy" | "ImageRepository" => "apis/image.toolkit.fluxcd.io/v1",
        "AlternateImageSource" => "apis/saffire.fairwinds.com/v1alpha1",
        "ClusterAlternateImageSource" => "apis/failover.kuik.dev/v1alpha1",
        "ImageJob" | "ImageList" => "apis/eraser.sh/v1",
        "RemoteRootSyncSet" => "apis/config.porch.kpt.dev/v1alpha1",
        "CachedImage" | "ImagePeer" | "Repository" => "apis/kuik.enix.io/v1alpha1",
        "ImageWithdrawal" => "apis/kuik.dev/v1alpha1",
        _ => bail!("the harness does not know the kind {kind}"),
    };
    Ok(path)
}

fn plural(kind: &str) -> String {
    let singular = kind.to_lowercase();
    match singular.strip_suffix('y') {
        Some(stem) => format!("{stem}ies"),
        None => format!("{singular}s"),
    }
}
