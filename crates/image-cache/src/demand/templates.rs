//! Images that a workload will need although no pod may use them now.

use std::sync::Arc;

use image_usage::{
    in_use::{Indexed, TemplateCache},
    placement::NodeConstraints,
    workloads,
};
use k8s_openapi::api::core::v1::ObjectReference;

use super::{Rules, Usage, Use};

pub type Templates = TemplateCache<Template>;

/// What is kept of a workload's template.
#[derive(PartialEq)]
pub struct Template {
    /// Such as `CronJob shop/report`.
    pub name: Box<str>,
    pub usage: Arc<Usage>,
    /// Which nodes get a pod, if it is a DaemonSet.
    pub daemon_nodes: Option<Box<NodeConstraints>>,
}

impl Template {
    pub(super) fn of(rules: &Rules, template: &workloads::Template) -> Option<Self> {
        let namespace = template.metadata.namespace.as_deref()?;
        let name = template.metadata.name.as_deref()?;
        let mut usage = Usage::of(rules, namespace, &template.pod, |_| false)?;
        usage.metadata.workload_uid = template.metadata.uid.as_deref()?.into();
        Some(Self {
            name: format!("{} {namespace}/{name}", template.kind).into(),
            usage: Arc::new(usage),
            daemon_nodes: (template.kind == "DaemonSet")
                .then(|| template.pod.spec.node_constraints().into()),
        })
    }

    /// The workload, for an event. kubectl finds those by kind, name and UID.
    pub fn reference(&self) -> ObjectReference {
        let (kind, key) = self.name.split_once(' ').unwrap_or_default();
        let (namespace, name) = key.split_once('/').unwrap_or_default();
        ObjectReference {
            kind: Some(kind.into()),
            namespace: Some(namespace.into()),
            name: Some(name.into()),
            uid: Some(self.usage.metadata.workload_uid.to_string()),
            ..ObjectReference::default()
        }
    }
}

impl Indexed for Template {
    type Key = Use;

    fn keys(&self) -> Vec<Use> {
        let mut keys = self.usage.keys();
        keys.retain(|key| matches!(key, Use::Image(_) | Use::Repo(_)));
        keys
    }
}
