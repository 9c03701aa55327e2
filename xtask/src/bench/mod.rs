//! `cargo xtask bench`: each figure beside a peer's from the same run, or beside a fixed limit.

mod image_cache;
mod image_failover;
mod node_eraser;
mod remote_sync;
mod tag_policy;

use std::time::Instant;

use anyhow::Result;
use futures::{StreamExt, TryStreamExt};
use kuik_tests::Local;
use serde::Serialize;

use crate::{Controller, cargo, tools};

/// Timed runs of each side. The median counts.
const RUNS: usize = 7;

#[derive(Serialize)]
pub struct Row {
    name: String,
    ours: f64,
    peer: Option<f64>,
    unit: &'static str,
    target: String,
    met: bool,
}

impl Row {
    /// A rate that must reach `ratio` times the peer's.
    fn at_least(name: &str, (ours, peer): (f64, f64), unit: &'static str, ratio: f64) -> Self {
        Self {
            name: name.into(),
            ours,
            peer: Some(peer),
            unit,
            target: format!(">= {ratio}x peer"),
            met: ours >= peer * ratio,
        }
    }

    /// A cost that must stay within `ratio` times the peer's.
    fn at_most(name: &str, (ours, peer): (f64, f64), unit: &'static str, ratio: f64) -> Self {
        Self {
            name: name.into(),
            ours,
            peer: Some(peer),
            unit,
            target: format!("<= {ratio}x peer"),
            met: ours <= peer * ratio,
        }
    }

    /// A figure that must stay at or under a limit.
    fn limit(name: &str, ours: f64, unit: &'static str, limit: f64) -> Self {
        Self { name: name.into(), ours, peer: None, unit, target: format!("<= {limit}"), met: ours <= limit }
    }
}

pub async fn run(groups: &[Controller], json: bool) -> Result<()> {
    tools::ensure()?;
    cargo::run(&mut cargo::release())?;
    if !json {
        println!("{:<66} {:>9} {:>9} {:<7} {:<13} met", "name", "ours", "peer", "unit", "target");
    }
    for group in groups {
        let local = Local::start().await?;
        local.sandbox.use_binaries(kuik_tests::target().join("release"));
        let rows = match group {
            Controller::ImageCache => image_cache::run(&local).await?,
            Controller::TagPolicy => tag_policy::run(&local).await?,
            Controller::ImageFailover => image_failover::run(&local).await?,
            Controller::NodeEraser => node_eraser::run(&local).await?,
            Controller::RemoteSync => remote_sync::run(&local).await?,
        };
        local.sandbox.silence();
        for row in rows {
            if json {
                println!("{}", serde_json::to_string(&row)?);
            } else {
                let Row { name, ours, peer, unit, target, met } = row;
                let peer = peer.map_or("-".into(), |peer| format!("{peer:.1}"));
                println!("{name:<66} {ours:>9.1} {peer:>9} {unit:<7} {target:<13} {}", if met { "yes" } else { "NO" });
            }
        }
    }
    Ok(())
}

/// The median seconds of two sides, run in turns after a warm-up so that both meet the same drift of the machine.
async fn race<A, B>(
    mut ours: impl AsyncFnMut() -> Result<A>,
    mut peer: impl AsyncFnMut() -> Result<B>,
) -> Result<(f64, f64)> {
    let (mut our_times, mut peer_times) = (Vec::new(), Vec::new());
    for _ in 0..=RUNS {
        our_times.push(seconds(ours()).await?);
        peer_times.push(seconds(peer()).await?);
    }
    Ok((quantile(&mut our_times[1..], 0.5), quantile(&mut peer_times[1..], 0.5)))
}

async fn seconds<T>(work: impl Future<Output = Result<T>>) -> Result<f64> {
    let started = Instant::now();
    work.await.map(|_| started.elapsed().as_secs_f64())
}

/// Does `work` for each item, as many at once as a controller makes requests.
async fn each<I, T>(items: impl IntoIterator<Item = I>, work: impl AsyncFn(I) -> Result<T>) -> Result<()> {
    let items = futures::stream::iter(items).map(Ok);
    items.try_for_each_concurrent(controller_kit::API_REQUESTS_AT_ONCE, async |item| work(item).await.map(drop)).await
}

fn milliseconds((ours, peer): (f64, f64)) -> (f64, f64) {
    (ours * 1000.0, peer * 1000.0)
}

fn quantile(samples: &mut [f64], fraction: f64) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[((samples.len() as f64 * fraction).ceil() as usize).saturating_sub(1)]
}
