//! Finds what the shipped overlays and components have made for one controller.
//!
//! Not all of that has a label, so it is known by its name. Whatever has another name is somebody
//! else's.

use anyhow::Context;
use controller_kit::if_found;
use kube::{
    Api, ResourceExt,
    api::{ApiResource, DeleteParams, DynamicObject, GroupVersionKind, ListParams},
};
use kuik_core::transfer::LAST_WEBHOOK_NAME;

use crate::{cluster::Cluster, controllers::Controller};

/// What follows the controller's name in those of its objects.
const SUFFIXES: [&str; 13] = [
    "",
    "-agent",
    "-export",
    "-import",
    "-mirror",
    "-own-node",
    "-peers",
    "-peers-proxy",
    "-proxy",
    "-router",
    "-scc",
    "-startup-taint",
    "-view",
];

const ADMISSION: &str = "admissionregistration.k8s.io";
const RBAC: &str = "rbac.authorization.k8s.io";

#[derive(Clone, Copy)]
enum Scope {
    Cluster,
    Namespace,
}

/// Each group and kind, in the order of deletion. The proxies lose their rights before the policies
/// that confine those go. Deployments come last, since another attempt finds the controller by them.
const KINDS: [(&str, &str, Scope); 17] = [
    (ADMISSION, "MutatingWebhookConfiguration", Scope::Cluster),
    ("apps", "DaemonSet", Scope::Namespace),
    ("", "Service", Scope::Namespace),
    ("", "ResourceQuota", Scope::Namespace),
    ("networking.k8s.io", "NetworkPolicy", Scope::Namespace),
    ("policy", "PodDisruptionBudget", Scope::Namespace),
    ("cert-manager.io", "Certificate", Scope::Namespace),
    ("cert-manager.io", "Issuer", Scope::Namespace),
    (RBAC, "ClusterRoleBinding", Scope::Cluster),
    (RBAC, "ClusterRole", Scope::Cluster),
    (RBAC, "RoleBinding", Scope::Namespace),
    (RBAC, "Role", Scope::Namespace),
    ("", "ServiceAccount", Scope::Namespace),
    (
        ADMISSION,
        "ValidatingAdmissionPolicyBinding",
        Scope::Cluster,
    ),
    (ADMISSION, "ValidatingAdmissionPolicy", Scope::Cluster),
    ("scheduling.k8s.io", "PriorityClass", Scope::Cluster),
    ("apps", "Deployment", Scope::Namespace),
];

pub struct Object {
    api: Api<DynamicObject>,
    kind: &'static str,
    name: String,
}

impl Object {
    pub async fn delete(&self) -> anyhow::Result<()> {
        let Self { api, kind, name } = self;
        let deleted = api.delete(name, &DeleteParams::background()).await;
        if_found(deleted).with_context(|| format!("cannot delete the {kind} {name}"))?;
        Ok(())
    }
}

pub async fn find(
    cluster: &Cluster,
    controller: Controller,
    namespace: &str,
) -> anyhow::Result<Vec<Object>> {
    let mut objects = Vec::new();
    for (group, kind, scope) in KINDS {
        let resource = ApiResource::from_gvk(&GroupVersionKind::gvk(group, "v1", kind));
        let client = cluster.client.clone();
        let api = match scope {
            Scope::Cluster => Api::all_with(client, &resource),
            Scope::Namespace => Api::namespaced_with(client, namespace, &resource),
        };
        let listed = if_found(api.list(&ListParams::default()).await);
        let listed = listed.with_context(|| format!("cannot list {}", resource.plural))?;
        for object in listed.into_iter().flatten() {
            let name = DynamicObject::name_any(&object);
            let suffix = name.strip_prefix(controller.binary());
            let is_last_webhook = controller == Controller::ImageCache && name == LAST_WEBHOOK_NAME;
            if is_last_webhook || suffix.is_some_and(|suffix| SUFFIXES.contains(&suffix)) {
                let api = api.clone();
                objects.push(Object { api, kind, name });
            }
        }
    }
    Ok(objects)
}
