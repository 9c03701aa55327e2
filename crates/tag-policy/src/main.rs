//! Picks the newest tag of a repository by rule, for Flux's ImageRepository and ImagePolicy
//! resources.

mod controller;
mod eval;
mod policy;
mod tags;

use std::process::ExitCode;

use clap::Parser;

const NAME: &str = "kuik-tag-policy";

/// Picks the newest tag of a repository by rule
#[derive(Parser)]
#[command(name = NAME, version)]
enum Command {
    /// Scans ImageRepositories and evaluates ImagePolicies
    Controller(Box<controller::Flags>),
    /// Prints the tag that a policy chooses from a list, without a cluster or a registry
    Eval(eval::Flags),
    /// Stops the controller and removes its finalizers, so that it can be deleted. The chart's hook
    /// runs this
    Uninstall(uninstall::UninstallFlags),
}

fn main() -> ExitCode {
    oci_registry::install_crypto_provider();
    let outcome = match controller_kit::flags::parse_with_controller_as_default() {
        Command::Controller(flags) => {
            let start = async |process| controller::TagPolicy::start(process, &flags);
            controller_kit::run_controller(flags.process_name(), &flags.common, start)
        }
        Command::Eval(flags) => eval::run(&flags),
        Command::Uninstall(flags) => uninstall::run_hook(NAME, &flags),
    };
    controller_kit::exit_code(outcome)
}
