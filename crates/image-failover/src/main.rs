//! Moves pods that cannot pull their image to an equivalent repository.

mod backoff;
mod check;
mod controller;
mod history;
mod owner;
mod pods;
mod probe;
mod source;
mod status;
mod switch;
mod workload;

use std::{process::ExitCode, time::Duration};

use clap::{Args, Parser};
use controller_kit::{
    flags::{ProcessFlags, RegistryFlags, at_least_a_second},
    lease::LeaseFlags,
};

const NAME: &str = "kuik-image-failover";

/// Moves pods that cannot pull their image to an equivalent repository
#[derive(Parser)]
#[command(name = NAME, version)]
enum Command {
    /// Watches pods and AlternateImageSources
    Controller(Flags),
}

#[derive(Args)]
struct Flags {
    /// The least time between two switches of one container of one target. It doubles with each switch
    #[arg(long, value_name = "DURATION", default_value = "60s", value_parser = at_least_a_second)]
    switch_backoff: Duration,
    /// How often a repository that failed a probe is asked again. A good answer is reused three times as long
    #[arg(long, value_name = "DURATION", default_value = "10s", value_parser = at_least_a_second)]
    probe_interval: Duration,
    /// How long a repository has to answer a probe
    #[arg(long, value_name = "DURATION", default_value = "5s", value_parser = at_least_a_second)]
    probe_timeout: Duration,
    #[command(flatten)]
    registries: RegistryFlags,
    #[command(flatten)]
    process: ProcessFlags,
    #[command(flatten)]
    lease: LeaseFlags,
}

fn main() -> ExitCode {
    let Command::Controller(flags) = controller_kit::flags::parse();
    controller_kit::exit_code(controller_kit::run(NAME, &flags.process, async |process| {
        controller::run(process, &flags).await
    }))
}
