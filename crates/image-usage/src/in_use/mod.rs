//! Which images a cluster needs.
//!
//! It needs those of its live pods, and those of every template that pods may yet come of. Of a
//! Deployment that is its current revision, and the one that `kubectl rollout undo` goes back to.
//!
//! Those who look once use [`list`], and those who keep a cache use a [`TemplateCache`] beside their
//! pods.

mod cache;
#[cfg(test)]
mod tests;

use std::collections::HashMap;

use controller_kit::watch::list_pages;
use kube::{Api, Client, api::ListParams};

pub use self::cache::{Indexed, TemplateCache};
use crate::{
    pods::Pod,
    resources::{self, Rules, Unread},
    workloads::{self, Template},
};

const KEPT_REVISIONS: usize = 2;

/// Passes every live pod to `each`, and the pod of every template that is needed. Gives the custom
/// resources that could not be read.
pub async fn list(
    client: &Client,
    rules: &Rules,
    namespace: Option<&str>,
    mut each: impl FnMut(&Pod),
) -> kube::Result<Vec<Unread>> {
    let all = ListParams::default();
    let mut templates = workloads::list(client, namespace, &all).await?;
    let custom = resources::list(client, rules, namespace, &all).await?;
    templates.extend(custom.templates);
    for template in needed(&templates) {
        each(&template.next_pod());
    }

    let api = match namespace {
        Some(namespace) => Api::namespaced(client.clone(), namespace),
        None => Api::all(client.clone()),
    };
    let if_live = |pod: Pod| {
        if pod.is_live() {
            each(&pod);
        }
    };
    list_pages(&api, &all, if_live).await?;
    Ok(custom.unread)
}

fn needed(templates: &[Template]) -> impl Iterator<Item = &Template> {
    let pending = || templates.iter().filter(|template| template.is_pending());
    let mut revisions = HashMap::<&str, Vec<u64>>::new();
    for (deployment, revision) in pending().filter_map(Template::revision) {
        revisions.entry(deployment).or_default().push(revision);
    }
    pending().filter(move |template| {
        template.revision().is_none_or(|(deployment, revision)| {
            is_recent_revision(revision, revisions[deployment].iter().copied())
        })
    })
}

/// Whether `revision` is among the last [`KEPT_REVISIONS`] of `all` that its Deployment has.
fn is_recent_revision(revision: u64, all: impl IntoIterator<Item = u64>) -> bool {
    let newer = all.into_iter().filter(|other| *other > revision);
    newer.count() < KEPT_REVISIONS
}
