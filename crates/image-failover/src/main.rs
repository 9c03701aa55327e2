//! Moves pods that cannot pull their image to an equivalent repository.
//!
//! A part uses only those listed before it.
//!
//! | part | job |
//! |---|---|
//! | [`source`] | the sources, with their specs parsed |
//! | [`usage`] | which images are in use |
//! | [`mirror`] | copies those to their alternates |
//! | [`status`] | sums up on each source what the other parts have done |
//! | [`probe`] | asks alternates, and looks before any outage for images that have none |
//! | [`switch`] | moves a pod that fails to pull, and gives a workload its own image back |
//!
//! One queue holds every kind of [`work`] but the copies, which take long and have their own.

mod controller;
mod copies;
mod flags;
mod history;
mod mirror;
mod probe;
mod source;
mod status;
mod switch;
mod usage;
mod work;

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
    Uninstall(uninstall::UninstallFlags),
}

fn main() -> ExitCode {
    oci_registry::install_crypto_provider();
    let outcome = match controller_kit::flags::parse_with_controller_as_default() {
        Command::Controller(flags) => {
            let start = async |process| controller::Failover::start(process, &flags);
            controller_kit::run_controller(NAME, &flags.common, start)
        }
        Command::Uninstall(flags) => uninstall::run_hook(NAME, &flags),
    };
    controller_kit::exit_code(outcome)
}
