//! `cargo xtask chaos`: plays each scenario of faults on a cluster of its own.

use anyhow::Result;
use clap::ValueEnum;
use kuik_tests::chaos::{
    crashes,
    outages::{self, Backend},
};

use crate::{demo, progress::Progress};

const USUAL_CRASHES: usize = 130;
const USUAL_OUTAGES: usize = 64;

#[derive(Clone, Copy, ValueEnum)]
pub enum Scenario {
    /// Kills and freezes two replicas, their bucket, a proxy, upstream and the API server, adds a second
    /// cluster, and loses the first
    Crashes,
    /// Fails each kind of request to a registry in each way, beside a full store in a directory
    OutagesOnDisk,
    /// The same beside a full store on S3
    OutagesOnS3,
}

pub async fn run(chosen: Option<Scenario>, seed: u64, faults: Option<usize>) -> Result<()> {
    let scenarios = match chosen {
        Some(scenario) => vec![scenario],
        None => Scenario::value_variants().to_vec(),
    };
    for scenario in scenarios {
        let mut local = demo::prepare().await?;
        let progress = Progress::new();
        let outages = faults.unwrap_or(USUAL_OUTAGES);
        match scenario {
            Scenario::Crashes => {
                crashes::run(&mut local, seed, faults.unwrap_or(USUAL_CRASHES), &progress).await?
            }
            Scenario::OutagesOnDisk => {
                outages::run(&local, Backend::Disk, seed, outages, &progress).await?
            }
            Scenario::OutagesOnS3 => {
                outages::run(&local, Backend::S3, seed, outages, &progress).await?
            }
        }
        local.sandbox.silence();
    }
    Ok(())
}
