//! `kubectl kuik cache list`: each image with its size, its use and its state.

use anyhow::Context;
use bytesize::ByteSize;
use controller_kit::watch::list_if_installed;
use kube::ResourceExt;
use kuik_core::{
    ImageRef,
    api::cache::{CachedImage, CachedImageStatus},
    conditions::{self, READY},
};
use serde::Serialize;
use serde_json::json;

use super::usage::used_in_named_namespace;
use crate::{
    cluster::Cluster,
    output::{self, Finding, Table, Width, printable},
};

#[derive(Serialize)]
struct Item {
    /// The name of its CachedImage.
    name: String,
    image: String,
    #[serde(skip)]
    pulled: Option<ImageRef>,
    size: Option<u64>,
    pods: i64,
    workloads: Vec<String>,
    retained: bool,
    requests: Vec<String>,
    state: String,
    digest: Option<String>,
}

pub async fn run(cluster: &Cluster) -> anyhow::Result<Finding> {
    let keep = |object| Some(Item::of(&object));
    let mut items = list_if_installed(&cluster.everywhere(), &cluster.selected, keep)
        .await
        .context("cannot list CachedImages")?
        .context("the image cache is not installed in this cluster")?;
    if let Some(used) = used_in_named_namespace(cluster).await? {
        items.retain(|item| {
            item.pulled
                .as_ref()
                .is_some_and(|image| used.contains(image))
        });
    }
    items.sort_by(|a, b| a.image.cmp(&b.image));
    output::show(cluster.format, &json!({"items": items}), |width| {
        for_people(&items, width)
    })?;
    Ok(Finding::Fine)
}

impl Item {
    fn of(object: &CachedImage) -> Self {
        let status = object.status.clone().unwrap_or_default();
        let used_by = status.used_by.clone().unwrap_or_default();
        let served = status.served().and_then(|served| served.root());
        let digest = served.or(object.upstream_digest());
        Self {
            name: object.name_any(),
            image: object.spec.source_image.clone(),
            pulled: object.image(),
            size: status.size.and_then(|size| size.try_into().ok()),
            pods: used_by.count,
            workloads: used_by.workloads,
            retained: object.spec.is_retained(),
            requests: object.spec.requests.keys().cloned().collect(),
            state: state(object, &status),
            digest: digest.map(|digest| digest.to_string()),
        }
    }

    /// What keeps the image in the cache.
    fn use_in_words(&self) -> String {
        let counts = [
            (self.pods as usize, "pod"),
            (self.workloads.len(), "workload"),
            (self.requests.len(), "request"),
        ];
        let mut uses = Vec::new();
        for (count, noun) in counts {
            match count {
                0 => {}
                1 => uses.push(format!("1 {noun}")),
                _ => uses.push(format!("{count} {noun}s")),
            }
        }
        if self.retained {
            uses.push("retained".into());
        }
        if uses.is_empty() {
            return "unused".into();
        }
        uses.join(", ")
    }
}

fn state(object: &CachedImage, status: &CachedImageStatus) -> String {
    if !object.is_ready() {
        let not_ready = conditions::find_false(&status.conditions, READY);
        return not_ready.map_or("Pending", |ready| &ready.reason).into();
    }
    match status.upstream_state.as_deref() {
        Some("Moved") => "Ready, tag moved",
        Some("Lost") => "Ready, last copy",
        _ => "Ready",
    }
    .into()
}

fn for_people(items: &[Item], width: Width) -> String {
    if items.is_empty() {
        return "No cached images found\n".into();
    }
    let mut table = Table::new(["IMAGE", "SIZE", "USE", "STATE", "DIGEST"]);
    if width == Width::Normal {
        table.hide(&["DIGEST"]);
    }
    for item in items {
        table.push([
            printable(&item.image),
            item.size
                .map_or("-".into(), |size| ByteSize(size).to_string()),
            item.use_in_words(),
            printable(&item.state),
            item.digest.clone().unwrap_or("-".into()),
        ]);
    }
    table.to_text()
}
