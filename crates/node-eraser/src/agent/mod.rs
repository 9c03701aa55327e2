//! `kuik-node-eraser agent`: list, choose, scan, remove and report, on one node.

mod cluster;
mod keep;
mod report;
mod scanner;
mod sweep;
mod withdrawn;

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::Args;
use kuik_core::names::is_object_name;
use node_runtime::cri::Runtime;

use self::{
    cluster::NodePods,
    keep::Guards,
    report::{Failure, FiledUnder, Report},
    scanner::Scanner,
    sweep::{API_FAILED, RUNTIME_FAILED, Removal, Sweep},
};
use crate::{names::Names, task::Task};

const INVALID_TASK: &str = "InvalidTask";

#[derive(Args)]
pub struct Flags {
    /// What to do, as JSON, such as {"images": ["*"], "dryRun": true}
    #[arg(long, value_name = "JSON")]
    task: String,
    /// The node that this runs on
    #[arg(long, value_name = "NAME")]
    node_name: String,
    /// The runtime's CRI socket
    #[arg(long, value_name = "PATH", default_value = "/run/cri/cri.sock")]
    runtime_socket: PathBuf,
    /// Where Trivy reads images from: containerd, docker or podman
    #[arg(long, value_name = "NAME", default_value = "containerd")]
    image_source: String,
    /// The Trivy program
    #[arg(long, value_name = "PATH", default_value = "trivy")]
    trivy: PathBuf,
    /// Where the result is written for the controller
    #[arg(long, value_name = "FILE", default_value = "/dev/termination-log")]
    report_file: PathBuf,
}

pub fn main(flags: &Flags) -> Result<()> {
    oci_registry::install_crypto_provider();
    let executor = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let mut report = Report::new();
    let outcome = executor.block_on(run(flags, &mut report));
    if let Err(failure) = &outcome {
        report.failed(failure);
    }
    std::fs::write(&flags.report_file, report.encode()).context("cannot write --report-file")?;
    outcome.map_err(|failure| failure.error)
}

async fn run(flags: &Flags, report: &mut Report) -> Result<(), Failure> {
    let task = read_task(flags).filed_under(INVALID_TASK)?;
    let asked = Names::parse("images", &task.images).filed_under(INVALID_TASK)?;
    let last_copies = Names::parse("lastCopies", &task.last_copies).filed_under(INVALID_TASK)?;
    if task.dry_run {
        report.mark_dry_run();
    }
    if task.withdrawn {
        let runtime = Runtime::connect(&flags.runtime_socket).await;
        let runtime = runtime.filed_under(RUNTIME_FAILED)?;
        return withdrawn::remove(runtime, &asked, task.dry_run, report).await;
    }

    let config = controller_kit::load_config(None, None)
        .await
        .filed_under(API_FAILED)?;
    let namespace = config.default_namespace.clone();
    let client = kube::Client::try_from(config).filed_under(API_FAILED)?;
    let excluded = cluster::exclusions(&client, &namespace)
        .await
        .context("an exclusion list cannot be read")
        .filed_under("BadExclusions")?;

    let mut runtime = Runtime::connect(&flags.runtime_socket)
        .await
        .filed_under(RUNTIME_FAILED)?;
    let images = runtime.images().await.filed_under(RUNTIME_FAILED)?;
    let settings = runtime.settings().await.filed_under(RUNTIME_FAILED)?;
    let mut guards = Guards::new(excluded, settings.sandbox_image, &images);
    guards.last_copies = last_copies;
    guards.pulled_ahead = cluster::pulled_ahead(&client, &flags.node_name)
        .await
        .context("the images that were pulled ahead cannot be read")
        .filed_under(API_FAILED)?;
    guards.proxy_port = task.proxy_port;

    let mut sweep = Sweep {
        runtime,
        pods: NodePods::watch(&client, &flags.node_name),
        guards,
        is_dry_run: task.dry_run,
        report,
    };
    sweep.report_unmatched(&task.images, &images);
    let uses = sweep.uses().await?;
    let mut candidates = sweep.candidates(&images, &asked, &uses);
    if task.keep_newest > 0 {
        sweep
            .spare_newest(&mut candidates, &images, task.keep_newest as usize)
            .await?;
    }
    if candidates.is_empty() {
        return Ok(());
    }

    if let Some(config) = &task.scanner {
        let scanner = Scanner {
            program: &flags.trivy,
            config,
            source: &flags.image_source,
            socket: &flags.runtime_socket,
            runtime_discards_layers: settings.discards_layers,
        };
        let control = images
            .iter()
            .find(|image| uses.containers.covers(&sweep.aliases(image)));
        sweep.remove_rejected(&scanner, &candidates, control).await
    } else {
        let why = if task.images == ["*"] {
            "Unused"
        } else {
            "Listed"
        };
        let removals = candidates.into_iter().map(|image| Removal { image, why });
        sweep.remove(removals.collect()).await
    }
}

fn read_task(flags: &Flags) -> Result<Task> {
    ensure!(
        is_object_name(&flags.node_name),
        "--node-name is not the name of a node"
    );
    serde_json::from_str(&flags.task).context("--task")
}
