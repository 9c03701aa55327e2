//! Reads the custom resources, and keeps track of what an audit could not see.

use std::collections::BTreeSet;

use anyhow::Context;
use image_usage::{
    resources::{self, Rules},
    workloads::Template,
};
use kube::{api::ListParams, core::ObjectMeta};
use serde::Serialize;

use crate::cluster::{Cluster, rules_are_hidden};

/// Where images may be named that the audit has not judged. Each entry is a sentence.
#[derive(Default, Serialize)]
pub struct Unseen {
    /// What a rule names, and was not read. The audit cannot pass with any of these.
    pub unread: BTreeSet<String>,
    /// What no rule that the audit knows of names.
    pub caveats: BTreeSet<String>,
}

pub struct CustomResources {
    pub templates: Vec<Template>,
    pub unseen: Unseen,
    rules: Rules,
}

pub async fn list_custom_resources(
    cluster: &Cluster,
    namespace: Option<&str>,
    selected: &ListParams,
) -> anyhow::Result<CustomResources> {
    let mut unseen = Unseen::default();
    let rules = cluster.image_rules_if_allowed().await?.unwrap_or_else(|| {
        unseen.caveats.insert(rules_are_hidden());
        Rules::shipped()
    });
    unseen.unread.extend(rules.problems().iter().cloned());

    let listing = resources::list(&cluster.client, &rules, namespace, selected).await;
    let listing = listing.context("cannot list custom resources")?;
    unseen
        .unread
        .extend(listing.unread.iter().map(ToString::to_string));
    Ok(CustomResources {
        templates: listing.templates,
        unseen,
        rules,
    })
}

impl CustomResources {
    /// A custom resource that owns a pod or a workload may name more images than that has.
    pub fn note_owner_of(&mut self, owned: &ObjectMeta) {
        for owner in owned.owner_references.iter().flatten() {
            let (group, _version) = owner.api_version.split_once('/').unwrap_or_default();
            // The eraser's jobs name no image but that of their pods.
            let is_custom = group.contains('.') && group != "eraser.sh";
            if is_custom && !self.rules.knows(group, &owner.kind) {
                self.unseen.caveats.insert(format!(
                    "{}.{group} makes pods, and has no rule: only the images of its present pods \
                     and workloads were seen",
                    owner.kind
                ));
            }
        }
    }
}
