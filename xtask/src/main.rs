//! The project's own commands, run as `cargo xtask`.

mod bench;
mod cargo;
mod demo;
mod generate;
mod progress;
mod tools;
mod up;

use clap::{Parser, ValueEnum};

#[derive(Parser)]
#[command(name = "cargo xtask", about = "Builds, tries and tests kuik")]
enum Task {
    /// Finds each program that the tests need, or installs it under target/tools
    Tools,
    /// Shows pods starting while their registry is down
    Demo,
    /// Runs every test, those against real servers included
    Test {
        /// Passed to the test binaries, such as a part of a test's name
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        args: Vec<String>,
    },
    /// Leaves a local cluster running, to try things on
    Up {
        /// The controllers to start [default: all]
        controllers: Vec<Controller>,
    },
    /// Stops the upstream registry of that cluster, or brings it back
    Outage { change: up::Outage },
    /// Ends that cluster
    Down,
    /// Holds the processes of that cluster
    #[command(hide = true)]
    Supervise { controllers: Vec<Controller> },
    /// Writes the files that are generated from the Rust types
    Generate,
    /// Measures speed and memory beside peers, with a release build
    Bench {
        /// The group to run [default: all]
        group: Option<Controller>,
        /// Print one JSON object to a line
        #[arg(long)]
        json: bool,
    },
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Controller {
    ImageCache,
    TagPolicy,
    ImageFailover,
    NodeEraser,
    RemoteSync,
}

impl Controller {
    fn name(self) -> String {
        self.to_possible_value().map(|value| value.get_name().into()).unwrap_or_default()
    }

    fn or_all(chosen: Vec<Self>) -> Vec<Self> {
        Self::value_variants().iter().copied().filter(|it| chosen.is_empty() || chosen.contains(it)).collect()
    }
}

#[tokio::main]
async fn main() -> std::process::ExitCode {
    let task = async {
        match Task::parse() {
            Task::Tools => tools::ensure().and_then(|()| tools::list()),
            Task::Demo => demo::run().await,
            Task::Test { args } => tools::ensure().and_then(|()| cargo::test(&args)),
            Task::Up { controllers } => up::up(&Controller::or_all(controllers)).await,
            Task::Outage { change } => up::outage(change).await,
            Task::Down => up::down().await,
            Task::Supervise { controllers } => up::supervise(&controllers).await,
            Task::Generate => generate::write(),
            Task::Bench { group, json } => bench::run(&Controller::or_all(group.into_iter().collect()), json).await,
        }
    };
    // Dropping the task ends its processes and removes its files.
    controller_kit::exit_code(tokio::select! {
        outcome = task => outcome,
        _ = tokio::signal::ctrl_c() => Err(anyhow::anyhow!("interrupted")),
    })
}
