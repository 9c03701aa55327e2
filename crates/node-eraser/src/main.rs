//! Removes unused and vulnerable images from every node, and never one in use.
//!
//! The [`controller`] turns an ImageList, or the schedule, into an ImageJob, and runs a pod for it
//! on each node. The [`agent`] in that pod gets its [`task`] in an environment variable, and leaves
//! its result as the pod's termination message. So the agent needs no right to write anything.

mod agent;
mod controller;
mod names;
mod task;

use std::process::ExitCode;

use clap::Parser;

const NAME: &str = "kuik-node-eraser";

/// Removes unused and vulnerable images from every node
#[derive(Parser)]
#[command(name = NAME, version)]
enum Command {
    /// Starts jobs for ImageLists and on the schedule, and runs a pod on each node for each job
    Controller(Box<controller::Flags>),
    /// Removes images from the node that it runs on
    Agent(agent::Flags),
    /// Stops the controller and removes its finalizers, so that it can be deleted. The chart's hook
    /// runs this
    Uninstall(uninstall::UninstallFlags),
}

fn main() -> ExitCode {
    oci_registry::install_crypto_provider();
    let outcome = match controller_kit::flags::parse() {
        Command::Controller(flags) => {
            let start = async |process| controller::Eraser::start(process, &flags).await;
            controller_kit::run_controller(NAME, &flags.common, start)
        }
        Command::Agent(flags) => agent::main(&flags),
        Command::Uninstall(flags) => uninstall::run_hook(NAME, &flags),
    };
    controller_kit::exit_code(outcome)
}
