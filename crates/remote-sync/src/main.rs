//! Applies one OCI package to a fleet of clusters.
//!
//! `package` turns an artifact into objects, and `cluster` brings one cluster to those objects.
//! `inputs` reads what a resource refers to, and `controller` decides which cluster gets which
//! package, and when. `commands` has what people run by hand.

mod cluster;
mod commands;
mod controller;
mod inputs;
mod package;

use std::process::ExitCode;

use clap::Parser;

use self::commands::{diff, render};

const NAME: &str = "kuik-remote-sync";

/// Applies one OCI package to a fleet of clusters
#[derive(Parser)]
#[command(name = NAME, version)]
enum Command {
    /// Reconciles RemoteRootSyncSets
    Controller(controller::Flags),
    /// Prints the objects that a package would apply, in order
    Render(render::Flags),
    /// Shows what a package would change on a target. Exits with 1 if anything, and 2 on an error
    Diff(diff::Flags),
    /// Stops the controller and removes its finalizers, so that it can be deleted. The chart's hook
    /// runs this
    Uninstall(uninstall::UninstallFlags),
}

fn main() -> ExitCode {
    oci_registry::install_crypto_provider();
    let outcome = match controller_kit::flags::parse() {
        Command::Controller(flags) => {
            let start = async |process| controller::RemoteSync::start(process, &flags);
            controller_kit::run_controller(NAME, &flags.common, start)
        }
        Command::Render(flags) => render::run(&flags),
        Command::Diff(flags) => return diff::run(&flags),
        Command::Uninstall(flags) => uninstall::run_hook(NAME, &flags),
    };
    controller_kit::exit_code(outcome)
}
