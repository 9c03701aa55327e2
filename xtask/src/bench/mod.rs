//! `cargo xtask bench`: each figure beside a peer's from the same run, or beside a fixed limit.
//!
//! Each group starts a cluster of its own, runs the release binaries, and adds rows to the [`Report`].

mod admission;
mod api_server;
mod bucket;
mod capacity;
mod filling;
mod fleet;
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
mod report;
mod row;
mod scale;
mod serving;
mod start;
mod tag_policy;
mod timing;
mod withdrawals;

use anyhow::Result;
use clap::ValueEnum;
use kuik_tests::Local;

pub use self::report::Format;
use self::report::Report;
use crate::{
    cargo::{self, Profile},
    tools,
};

#[derive(Clone, Copy, ValueEnum)]
pub enum Group {
    /// Pulls from a registry behind a slow link
    Start,
    ImageCache,
    /// The cache with its store on S3
    Bucket,
    /// The cache with 10,000 images
    Capacity,
    /// Nodes that serve each other
    Peers,
    /// The starts of pods, and containerd's pulls, on emulated nodes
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

/// Runs one group, or else all. Fails at the end if a target was missed.
pub async fn run(chosen: Option<Group>, format: Format) -> Result<()> {
    tools::ensure()?;
    tools::install(kuik_tests::tools::BENCH_TOOLS)?;
    let mut build = Profile::Release.build();
    // Each binary takes minutes to link, and these groups run only one.
    if let Some(
        Group::Start
        | Group::ImageCache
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
    let mut report = Report::begin(format);
    for group in groups {
        measure(group, &mut report).await?;
    }
    report.end()
}

async fn measure(group: Group, report: &mut Report) -> Result<()> {
    match group {
        Group::Start => start::run(report).await,
        Group::ImageCache => {
            on_own_cluster(async |local| image_cache::run(local, report).await).await
        }
        Group::Bucket => on_own_cluster(async |local| bucket::run(local, report).await).await,
        Group::Peers => on_own_cluster(async |local| peers::run(local, report).await).await,
        Group::TagPolicy => {
            on_own_cluster(async |local| tag_policy::run(local, report).await).await
        }
        Group::Capacity => {
            let small = on_own_cluster(async |local| capacity::run(local, 100).await).await?;
            let large = on_own_cluster(async |local| capacity::run(local, 10_000).await).await?;
            report.extend(capacity::compare(&small, &large));
            Ok(())
        }
        Group::Scale => {
            let small = scale::run(1000, report).await?;
            let large = scale::run(10_000, report).await?;
            report.extend(scale::compare(&small, &large));
            Ok(())
        }
        // The nodes are measured by an isolated task, which gives all its figures at its end.
        Group::RealNode => real_node::run().map(|rows| report.extend(rows)),
        Group::Withdrawals => withdrawals::run(report).await,
        Group::Repair => on_own_cluster(async |local| repair::run(local, report).await).await,
        Group::ImageFailover => {
            on_own_cluster(async |local| image_failover::run(local, report).await).await
        }
        Group::Mirror => on_own_cluster(async |local| mirror::run(local, report).await).await,
        Group::NodeEraser => {
            on_own_cluster(async |local| node_eraser::run(local, report).await).await
        }
        Group::RemoteSync => {
            on_own_cluster(async |local| remote_sync::run(local, report).await).await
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
