//! Names the workload that a listed object belongs to.

use std::collections::HashMap;

use image_usage::{
    owners::{Owner, Owners},
    workloads::Template,
};
use kube::core::ObjectMeta;

/// An object of a namespace that is known from the context.
#[derive(Clone, Default, PartialEq)]
pub struct Workload {
    pub kind: String,
    pub name: String,
}

/// The owner of each listed workload that has one.
pub struct ListedOwners {
    by_owned_uid: HashMap<String, Owner>,
}

impl ListedOwners {
    pub fn of<'a>(templates: impl IntoIterator<Item = &'a Template>) -> Self {
        let owned = |template: &Template| {
            let uid = template.metadata.uid.clone()?;
            Some((uid, Owner::of(&template.metadata)?))
        };
        Self {
            by_owned_uid: templates.into_iter().filter_map(owned).collect(),
        }
    }

    /// The object itself, then its owner, and so on to the top.
    pub fn chain(&self, kind: &str, metadata: &ObjectMeta) -> Vec<Workload> {
        let mut chain = vec![Workload {
            kind: kind.into(),
            name: metadata.name.clone().unwrap_or_default(),
        }];
        if let Some(first) = Owner::of(metadata) {
            let above = self.by_owned_uid.above(&first.uid);
            for owner in [first.clone()].into_iter().chain(above) {
                chain.push(Workload {
                    kind: owner.kind.into(),
                    name: owner.name.into(),
                });
            }
        }
        chain
    }

    /// The last of [`Self::chain`].
    pub fn top(&self, kind: &str, metadata: &ObjectMeta) -> Workload {
        self.chain(kind, metadata).pop().unwrap_or_default()
    }
}
