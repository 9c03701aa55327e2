//! `kubectl kuik cache accept`: releases the new digest of a held tag.

use anyhow::{Context, ensure};
use kube::api::ListParams;
use kuik_core::{
    ImageRef, Reference,
    api::cache::{CachedImage, FORCE_UPDATE_ANNOTATION},
};
use serde_json::json;

use super::{CachedImages, Outcome};
use crate::cluster::Cluster;

/// It is one digest that is accepted, so a tag that moves again meanwhile is held again.
pub async fn run(cluster: &Cluster, written: &ImageRef) -> anyhow::Result<Vec<Outcome>> {
    let tag = written.tag().context("name the tag that is held")?;
    let image = written.repo().image(Reference::Tag(tag.into()));
    let objects = CachedImages::list(cluster, &ListParams::default()).await?;
    let names = objects.names_of(&image);
    ensure!(!names.is_empty(), "{image} has no CachedImage");

    let mut outcomes = Vec::new();
    for name in names {
        let object = cluster.everywhere::<CachedImage>().get(&name).await?;
        let digest = written.digest().cloned().or(object.held_back_digest());
        let digest = digest.with_context(|| format!("no new digest of {image} is held back"))?;
        let patch = json!({
            "metadata": {"annotations": {FORCE_UPDATE_ANNOTATION: "true"}},
            "spec": {"acceptedDigest": digest},
        });
        objects.patch(&name, &patch).await?;
        eprintln!("{image} may now stand for {digest}");
        outcomes.push(Outcome::new(name, &format!("{image}@{digest}"), "accepted"));
    }
    Ok(outcomes)
}
