//! Moves pods that cannot pull their image to an equivalent repository.
//!
//! There is one queue, with four kinds of [`work`]:
//!
//! - [`switch`] moves a pod that fails to pull.
//! - [`check`] looks, before any outage, for images in use that have no working alternate.
//! - [`switch_back`] gives a workload its original image again.
//! - [`status`] sums up on each source what the other three have done.
//!
//! [`fill`] copies the images in use to their alternates. Copies take long, so they have a queue of
//! their own.

mod backoff;
mod check;
mod content;
mod controller;
mod fill;
mod flags;
mod history;
mod ledger;
mod metrics;
mod owner;
mod pods;
mod probe;
mod report;
mod running;
mod source;
mod status;
mod switch;
mod switch_back;
mod templates;
mod uses;
mod work;
mod workload;

use std::process::ExitCode;

use clap::Parser;

const NAME: &str = "kuik-image-failover";

/// Moves pods that cannot pull their image to an equivalent repository
#[derive(Parser)]
#[command(name = NAME, version)]
enum Command {
    /// Watches pods and AlternateImageSources
    Controller(Box<flags::Flags>),
    /// Stops the controller and removes its finalizers, so that it can be deleted. The chart's hook
    /// runs this
    Uninstall(controller_kit::uninstall::UninstallFlags),
}

fn main() -> ExitCode {
    let outcome = match controller_kit::flags::parse_with_controller_as_default() {
        Command::Controller(flags) => {
            let start = async |process| controller::Failover::start(process, &flags);
            controller_kit::run_controller(NAME, &flags.common, start)
        }
        Command::Uninstall(flags) => controller_kit::uninstall::run_hook(NAME, &flags),
    };
    controller_kit::exit_code(outcome)
}
