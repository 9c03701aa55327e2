//! The project's own commands, run as `cargo xtask`.

mod bench;
mod cargo;
mod chaos;
mod charts;
mod controller;
mod demo;
mod e2e;
mod generate;
mod guest;
mod images;
mod isolation;
#[cfg(test)]
mod layers;
mod progress;
mod reference;
mod released;
mod supervisor;
mod test;
mod tools;
mod up;

use std::{path::PathBuf, process::ExitCode};

use clap::Parser;
use kuik_tests::real::scenarios::Extent;

use crate::{controller::Controller, up::Provider};

#[derive(Parser)]
#[command(name = "cargo xtask", about = "Builds, tries and tests kuik")]
enum Task {
    /// Finds each program that the tests need, or installs it under target/tools
    Tools,
    /// Shows pods starting while their registry is down, and then all five controllers together
    Demo,
    /// Runs every test, those against real servers included
    Test {
        /// Run only those with one of these in their names, or none after --skip
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        filters: Vec<String>,
    },
    /// Runs one controller's scenarios
    Scenarios { controller: Controller },
    /// Runs scenarios with all five controllers installed: on real nodes, also each kind of image
    /// in each outage
    E2e {
        #[arg(long, value_enum, default_value_t = Provider::Kind)]
        provider: Provider,
        /// With --provider vm, a directory with containerd, ctr and containerd-shim-runc-v2 for the
        /// guests to run, or with crio and pinns [default: Debian's containerd]
        #[arg(long, value_name = "DIR")]
        runtime_dir: Option<PathBuf>,
        #[command(flatten)]
        selection: e2e::Selection,
    },
    /// Plays those scenarios, from inside the vm provider's isolation
    #[command(hide = true)]
    PlayOnVm {
        #[command(flatten)]
        selection: e2e::Selection,
    },
    /// Builds an OCI image for each controller, in target/images
    Images {
        /// The controllers to build [default: all]
        controllers: Vec<Controller>,
        /// Also push each as REGISTRY/kuik-CONTROLLER:TAG, with crane's credentials
        #[arg(long, value_name = "REGISTRY")]
        push: Option<String>,
        /// The images' version
        #[arg(long, default_value = env!("CARGO_PKG_VERSION"))]
        tag: String,
    },
    /// Leaves a cluster running, to try things on
    Up {
        #[arg(long, value_enum, default_value_t = Provider::Local)]
        provider: Provider,
        /// The controllers to start [default: all]
        controllers: Vec<Controller>,
    },
    /// Runs a command that can reach that cluster, with its variables and tools
    Run {
        #[arg(required = true, trailing_var_arg = true, allow_hyphen_values = true)]
        command: Vec<String>,
    },
    /// Runs a shell script as root on a node of that cluster, if its provider is vm
    On { node: String, script: String },
    /// Stops the upstream registry of that cluster, or brings it back
    Outage { change: supervisor::Outage },
    /// Ends that cluster
    Down,
    /// Holds the processes of that cluster
    #[command(hide = true)]
    Supervise { controllers: Vec<Controller> },
    /// The same, from inside the vm provider's isolation
    #[command(hide = true)]
    SuperviseVm,
    /// Writes the files that are generated from the Rust types
    Generate,
    /// Injects crashes and partial outages while the cache pulls, fills, evicts and collects
    Chaos {
        /// The scenario to play [default: all]
        scenario: Option<chaos::Scenario>,
        /// Fixes the order of the faults
        #[arg(long, default_value_t = 1)]
        seed: u64,
        /// How many to inject [default: 250 crashes, and each of the 64 outages once]
        #[arg(long, value_parser = clap::value_parser!(u16).range(10..=10_000))]
        faults: Option<u16>,
    },
    /// Measures speed and memory beside peers, with a release build. Fails if a target is missed
    Bench {
        /// The group to run [default: all]
        group: Option<bench::Group>,
        /// Print one JSON object to a line
        #[arg(long)]
        json: bool,
    },
    /// Measures a real node's pulls, from inside the vm provider's isolation
    #[command(hide = true)]
    BenchOnVm,
}

#[tokio::main]
async fn main() -> ExitCode {
    // Dropping the task's future ends its processes and removes its files.
    let outcome = tokio::select! {
        outcome = run(Task::parse()) => outcome,
        _ = tokio::signal::ctrl_c() => Err(anyhow::anyhow!("interrupted")),
    };
    controller_kit::exit_code(outcome)
}

async fn run(task: Task) -> anyhow::Result<()> {
    match task {
        Task::Tools => {
            tools::ensure()?;
            tools::list()
        }
        Task::Demo => demo::run().await,
        Task::Test { filters } if filters.is_empty() => test::all(),
        Task::Test { filters } => test::named(&filters),
        Task::Scenarios { controller } => test::scenarios_of(controller),
        Task::E2e {
            provider,
            runtime_dir,
            selection,
        } => match provider {
            Provider::Vm => e2e::on_vm(selection.extent(), runtime_dir.as_deref()),
            _ if runtime_dir.is_some() => anyhow::bail!("--runtime-dir needs --provider vm"),
            Provider::Kind => e2e::on_kind(selection.extent()).await,
            Provider::Local if selection.extent() == Extent::Differential => {
                demo::compare_every_case().await
            }
            Provider::Local => demo::all_scenarios().await,
        },
        Task::PlayOnVm { selection } => e2e::play_on_vm(selection.extent()).await,
        Task::Images {
            controllers,
            push,
            tag,
        } => images::run(
            &Controller::chosen_or_all(&controllers),
            push.as_deref(),
            &tag,
        ),
        Task::Up {
            provider,
            controllers,
        } => up::up(provider, &controllers).await,
        Task::Run { command } => up::run(&command),
        Task::On { node, script } => up::on_node(node, script).await,
        Task::Outage { change } => up::outage(change).await,
        Task::Down => up::down().await,
        Task::Supervise { controllers } => supervisor::run_local(&controllers).await,
        Task::SuperviseVm => supervisor::run_vm().await,
        Task::Generate => generate::write().await,
        Task::Chaos {
            scenario,
            seed,
            faults,
        } => chaos::run(scenario, seed, faults.map(Into::into)).await,
        Task::BenchOnVm => bench::real_node::measure_inside().await,
        Task::Bench { group, json } => {
            let format = if json {
                bench::Format::JsonLines
            } else {
                bench::Format::Table
            };
            bench::run(group, format).await
        }
    }
}
