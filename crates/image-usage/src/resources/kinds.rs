//! Finds out which of the rules' kinds a cluster has.

use controller_kit::if_found;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::APIGroup;
use kube::{
    Client,
    api::{ApiResource, GroupVersionKind},
};

use super::Rules;

/// A kind that a rule names, and that the API server serves.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Kind {
    pub resource: ApiResource,
    pub is_namespaced: bool,
}

impl Kind {
    /// The kind as RBAC and kubectl spell it, such as `rollouts.argoproj.io`.
    pub fn name(&self) -> String {
        format!("{}.{}", self.resource.plural, self.resource.group)
    }
}

/// Without any of the rules' groups in the cluster, this takes one request.
pub(super) async fn installed(client: &Client, rules: &Rules) -> kube::Result<Vec<Kind>> {
    let mut kinds = Vec::new();
    for group in client.list_api_groups().await?.groups {
        if rules.rules.iter().any(|rule| rule.group == group.name) {
            kinds.extend(of_group(client, rules, &group).await?);
        }
    }
    kinds.sort_by_key(Kind::name);
    Ok(kinds)
}

/// Each kind in the first version that has it. The API server lists the preferred version first.
async fn of_group(client: &Client, rules: &Rules, group: &APIGroup) -> kube::Result<Vec<Kind>> {
    let mut kinds = Vec::<Kind>::new();
    for version in &group.versions {
        let listed = client.list_api_group_resources(&version.group_version);
        for served in if_found(listed.await)?.unwrap_or_default().resources {
            let is_subresource = served.name.contains('/');
            let is_new = kinds.iter().all(|kind| kind.resource.kind != served.kind);
            if !is_subresource && is_new && rules.knows(&group.name, &served.kind) {
                let kind = GroupVersionKind::gvk(&group.name, &version.version, &served.kind);
                kinds.push(Kind {
                    resource: ApiResource::from_gvk_with_plural(&kind, &served.name),
                    is_namespaced: served.namespaced,
                });
            }
        }
    }
    Ok(kinds)
}
