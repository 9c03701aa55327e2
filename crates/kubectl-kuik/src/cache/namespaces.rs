//! `kubectl kuik cache usage`: each namespace's part of the store.

use std::cmp::Reverse;

use anyhow::Context;
use bytesize::ByteSize;
use cache_client::transfer::Link;
use kuik_core::transfer::{EXPORTER, USAGE_PATH, UsageReport};

use crate::{
    cluster::Cluster,
    output::{self, Finding, Table, printable},
};

pub async fn run(cluster: &Cluster) -> anyhow::Result<Finding> {
    let link = Link::open(&cluster.client, &cluster.config, EXPORTER).await?;
    let json = link.get(USAGE_PATH, &[]).await?.bytes().await?;
    let mut report: UsageReport =
        serde_json::from_slice(&json).context("the cache's report is unreadable")?;
    if let Some(named) = cluster.named_scope() {
        report
            .namespaces
            .retain(|namespace| namespace.name == named);
    }
    report
        .namespaces
        .sort_by_key(|namespace| Reverse(namespace.bytes));
    output::show(cluster.format, &report, |_| for_people(&report))?;
    let mut namespaces = report.namespaces.iter();
    Ok(Finding::fine_if(namespaces.all(|namespace| {
        namespace.refused_images == 0 && namespace.problem.is_none()
    })))
}

fn for_people(report: &UsageReport) -> String {
    let mut table = Table::new(["NAMESPACE", "SIZE", "LIMIT", "IMAGES REFUSED"]);
    let mut problems = String::new();
    for namespace in &report.namespaces {
        let limit = match namespace.limit {
            Some(limit) if namespace.is_limit_set => ByteSize(limit).to_string(),
            Some(limit) => format!("{} for now", ByteSize(limit)),
            None => "-".into(),
        };
        table.push([
            printable(&namespace.name),
            ByteSize(namespace.bytes).to_string(),
            limit,
            namespace.refused_images.to_string(),
        ]);
        if let Some(problem) = &namespace.problem {
            problems += &(printable(&format!("{}: {problem}", namespace.name)) + "\n");
        }
    }
    let of_capacity = match report.capacity_bytes {
        Some(capacity) => format!(" of {}", ByteSize(capacity)),
        None => String::new(),
    };
    format!(
        "{}\nThe store holds {}{of_capacity}, with the images that no namespace uses.\n{problems}",
        table.to_text(),
        ByteSize(report.stored_bytes)
    )
}
