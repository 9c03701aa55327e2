//! Which images a namespace uses. A CachedImage lists only some of its users, so pods and workloads
//! are read.

use std::collections::BTreeSet;

use anyhow::Context;
use image_usage::{images::named_by, in_use, pods::Pod};
use kuik_core::ImageRef;

use crate::cluster::Cluster;

/// Gives `None` without `-n`.
pub async fn used_in_named_namespace(
    cluster: &Cluster,
) -> anyhow::Result<Option<BTreeSet<ImageRef>>> {
    let Some(namespace) = cluster.named_scope() else {
        return Ok(None);
    };
    let mut images = BTreeSet::new();
    let add = |pod: &Pod| {
        let pulled = named_by(pod).filter(|named| named.may_be_pulled());
        images.extend(pulled.filter_map(|named| named.parse().ok()));
    };
    let rules = cluster.image_rules().await?;
    let listed = in_use::list(&cluster.client, &rules, Some(namespace), add).await;
    for unread in listed.context("cannot list the pods and the workloads")? {
        eprintln!("warning: this leaves out the images of {unread}");
    }
    Ok(Some(images))
}
