//! `cargo xtask bench`: each figure beside a peer's from the same run, or beside a fixed limit.
//!
//! Each group starts a cluster of its own, runs the release binaries, and gives [`Row`]s.

mod admission;
mod api_server;
mod bucket;
mod capacity;
mod filling;
mod image_cache;
mod image_failover;
mod load;
mod meter;
mod mirror;
mod node_eraser;
mod peers;
pub mod real_node;
mod registry_load;
mod remote_sync;
mod repair;
mod row;
mod scale;
mod serving;
mod tag_policy;
mod timing;
mod withdrawals;

use anyhow::{Result, ensure};
use clap::ValueEnum;
use kuik_tests::Local;

use self::row::Row;
use crate::{
    cargo::{self, Profile},
    tools,
};

#[derive(Clone, Copy, ValueEnum)]
pub enum Group {
    ImageCache,
    /// The cache with its store on S3
    Bucket,
    /// The cache with 10,000 images
    Capacity,
    /// Nodes that serve each other
    Peers,
    /// containerd's pulls on an emulated node
    RealNode,
    Repair,
    /// Pulls beside 1,000 withdrawals
    Withdrawals,
    TagPolicy,
    ImageFailover,
    /// The image failover's copies
    Mirror,
    NodeEraser,
    RemoteSync,
    Scale,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Format {
    Table,
    JsonLines,
}

/// Runs one group, or else all. Fails at the end if a target was missed.
pub async fn run(chosen: Option<Group>, format: Format) -> Result<()> {
    tools::ensure()?;
    tools::install(kuik_tests::tools::BENCH_TOOLS)?;
    let mut build = Profile::Release.build();
    // Each binary takes minutes to link, and these groups run only one.
    if let Some(
        Group::ImageCache
        | Group::Bucket
        | Group::Capacity
        | Group::Peers
        | Group::Repair
        | Group::Withdrawals,
    ) = chosen
    {
        build.arg("--bin=kuik-image-cache");
    }
    if let Some(Group::RemoteSync) = chosen {
        build.arg("--bin=kuik-remote-sync");
    }
    if let Some(Group::ImageFailover | Group::Mirror) = chosen {
        build.arg("--bin=kuik-image-failover");
    }
    // A real node runs images, which are built for it.
    if !matches!(chosen, Some(Group::RealNode)) {
        cargo::run(&mut build)?;
    }

    let groups = match chosen {
        Some(group) => vec![group],
        None => Group::value_variants().to_vec(),
    };
    if format == Format::Table {
        println!("{}", Row::header());
    }
    let mut misses = 0;
    for group in groups {
        for row in measure(group).await? {
            misses += usize::from(!row.is_met());
            match format {
                Format::Table => println!("{row}"),
                Format::JsonLines => println!("{}", serde_json::to_string(&row)?),
            }
        }
    }
    ensure!(misses == 0, "{misses} of the figures missed their targets");
    Ok(())
}

async fn measure(group: Group) -> Result<Vec<Row>> {
    match group {
        Group::ImageCache => on_own_cluster(image_cache::run).await,
        Group::Bucket => on_own_cluster(bucket::run).await,
        Group::Capacity => {
            let small = on_own_cluster(async |local| capacity::run(local, 100).await).await?;
            let large = on_own_cluster(async |local| capacity::run(local, 10_000).await).await?;
            Ok(capacity::compare(&small, &large))
        }
        Group::Peers => on_own_cluster(peers::run).await,
        Group::RealNode => real_node::run(),
        Group::Repair => on_own_cluster(repair::run).await,
        Group::Withdrawals => withdrawals::run().await,
        Group::TagPolicy => on_own_cluster(tag_policy::run).await,
        Group::ImageFailover => on_own_cluster(image_failover::run).await,
        Group::Mirror => on_own_cluster(mirror::run).await,
        Group::NodeEraser => on_own_cluster(node_eraser::run).await,
        Group::RemoteSync => on_own_cluster(remote_sync::run).await,
        Group::Scale => {
            let small = scale::run(1000).await?;
            let large = scale::run(10_000).await?;
            Ok(scale::compare(small, large))
        }
    }
}

/// The cluster's logs are printed only if `work` fails.
async fn on_own_cluster<T>(work: impl AsyncFnOnce(&Local) -> Result<T>) -> Result<T> {
    let local = Local::start().await?;
    local.sandbox.use_binaries(Profile::Release.directory());
    let outcome = work(&local).await?;
    local.sandbox.silence();
    Ok(outcome)
}
