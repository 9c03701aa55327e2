//! Which images a namespace uses. A CachedImage lists only some of its users, so pods and workloads
//! are read.

use std::collections::BTreeSet;

use anyhow::Context;
use controller_kit::watch::list_pages;
use image_usage::{images::named_by, pods::Pod, resources, workloads};
use kube::api::ListParams;
use kuik_core::ImageRef;

use crate::cluster::Cluster;

/// Gives `None` without `-n`.
pub async fn used_in_named_namespace(
    cluster: &Cluster,
) -> anyhow::Result<Option<BTreeSet<ImageRef>>> {
    let Some(namespace) = cluster.named_scope() else {
        return Ok(None);
    };
    let all = ListParams::default();
    let mut images = BTreeSet::new();
    let mut add = |pod: Pod| {
        if pod.is_live() {
            let pulled = named_by(&pod).filter(|named| named.may_be_pulled());
            images.extend(pulled.filter_map(|named| named.parse().ok()));
        }
    };

    let templates = workloads::list(&cluster.client, Some(namespace), &all).await;
    let mut templates = templates.context("cannot list workloads")?;
    let rules = cluster.image_rules().await?;
    let custom = resources::list(&cluster.client, &rules, Some(namespace), &all).await;
    let custom = custom.context("cannot list custom resources")?;
    for unread in custom.unread {
        eprintln!("warning: this leaves out the images of {unread}");
    }
    templates.extend(custom.templates);
    for template in workloads::recent(templates) {
        add(template.pod);
    }
    let listed = list_pages(&cluster.within(Some(namespace)), &all, add).await;
    listed.context("cannot list pods")?;
    Ok(Some(images))
}
