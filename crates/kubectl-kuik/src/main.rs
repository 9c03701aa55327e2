//! A kubectl plugin that says whether a cluster would survive a registry's outage.
//!
//! It runs with the caller's own rights, and reads the cluster once. It exits with 0 if all is
//! well, with 1 if something needs attention, and with 2 if it could not find out.

mod audit;
mod cache;
mod cluster;
mod complete;
mod controllers;
mod doctor;
mod flags;
mod output;
mod owners;
mod probe;
mod release;
mod routing;
mod sources;
mod status;
mod transfer;
mod uninstall;
mod why;
mod withdraw;

use std::process::ExitCode;

use clap::Parser;

use crate::{
    cluster::Cluster,
    flags::{Cli, Command},
    output::Finding,
};

const NAME: &str = "kubectl-kuik";

fn main() -> ExitCode {
    if complete::is_called_by_kubectl() {
        complete::answer_kubectl();
        return ExitCode::SUCCESS;
    }
    oci_registry::install_crypto_provider();
    match run(Cli::parse()) {
        Ok(Finding::Fine) => ExitCode::SUCCESS,
        Ok(Finding::NeedsAttention) => ExitCode::from(1),
        Err(error) => {
            eprintln!("error: {}", output::printable(&explain(&error)));
            ExitCode::from(2)
        }
    }
}

#[tokio::main(flavor = "current_thread")]
async fn run(cli: Cli) -> anyhow::Result<Finding> {
    let connect = async || Cluster::connect(&cli.shared).await;
    match &cli.command {
        Command::Audit(flags) => audit::run(&connect().await?, flags).await,
        Command::Status => status::run(&connect().await?).await,
        Command::Doctor(flags) => doctor::run(&connect().await?, flags).await,
        Command::Why { target } => why::run(&connect().await?, target).await,
        Command::Cache { command } => cache::run(&connect().await?, command).await,
        Command::Withdraw(flags) => withdraw::run(&connect().await?, flags).await,
        Command::Release { command } => release::run(&connect().await?, command).await,
        Command::Export(flags) => transfer::export(&connect().await?, flags).await,
        Command::Import(flags) => transfer::import(&connect().await?, flags).await,
        Command::Uninstall(flags) => uninstall::run(&connect().await?, flags).await,
        Command::Completion { shell } => complete::script(*shell),
    }
}

/// The causes of an error, down to the API server's own words.
fn explain(error: &anyhow::Error) -> String {
    let mut causes = Vec::new();
    for cause in error.chain() {
        if let Some(api_error) = cause.downcast_ref() {
            causes.push(controller_kit::describe(api_error));
            break;
        }
        causes.push(cause.to_string());
    }
    causes.join(": ")
}
