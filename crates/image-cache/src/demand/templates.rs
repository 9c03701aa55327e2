//! Images that a workload will need although no pod may use them now.

use std::sync::Arc;

use image_usage::{
    in_use::{Indexed, TemplateCache},
    workloads,
};

use super::{Rules, Usage, Use};

pub type Templates = TemplateCache<Template>;

/// What is kept of a workload's template.
#[derive(PartialEq)]
pub struct Template {
    /// Such as `CronJob shop/report`.
    pub name: Box<str>,
    pub usage: Arc<Usage>,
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
        })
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
