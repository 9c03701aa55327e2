//! Runs the tests with cargo-nextest, whose settings are in `.config/nextest.toml`.

use std::path::Path;

use anyhow::Result;
use kuik_tests::{binaries, tools::find};

use crate::{
    cargo::{self, Profile},
    controller::Controller,
    tools,
};

/// A scenario has a control plane of its own, and spends much of its time waiting.
const TESTS_PER_CORE: usize = 3;
const MAX_TESTS_AT_ONCE: usize = 12;

/// The scenarios run the binaries that the images hold. Those must be built for the test of the
/// images anyway, so the debug ones need not be.
pub fn all() -> Result<()> {
    tools::ensure()?;
    cargo::run(binaries::cargo().args(["test", "--workspace", "--locked", "--doc"]))?;
    cargo::run(&mut Profile::E2e.build())?;
    nextest(&Profile::E2e.directory(), &[])
}

/// Runs the tests whose names contain one of `filters`, with debug binaries.
pub fn named(filters: &[String]) -> Result<()> {
    tools::ensure()?;
    let args = [&["--".to_owned()], filters].concat();
    nextest(&binaries::directory()?, &args)
}

/// Runs the scenarios in one controller's folder, with debug binaries.
pub fn scenarios_of(controller: Controller) -> Result<()> {
    tools::ensure()?;
    let module = controller.name().replace('-', "_");
    let filter = format!("--filterset=binary(e2e) & test(/^{module}::/)");
    nextest(&binaries::directory()?, &[filter])
}

fn nextest(built: &Path, args: &[String]) -> Result<()> {
    let cores = std::thread::available_parallelism()?.get();
    let threads = (cores * TESTS_PER_CORE).min(MAX_TESTS_AT_ONCE);
    let mut command = binaries::without_package_variables(find("cargo-nextest")?);
    if std::env::var_os("NEXTEST_TEST_THREADS").is_none() {
        command.env("NEXTEST_TEST_THREADS", threads.to_string());
    }
    // The tests fill every core already, and Go spends a fifth of its time looking for work on more.
    command.env("GOMAXPROCS", "1");
    // The tests that need a tool are marked as ignored, so that `cargo unit` leaves them out.
    command.args([
        "nextest",
        "run",
        "--workspace",
        "--locked",
        "--run-ignored=all",
    ]);
    cargo::run(command.args(args).env(binaries::BUILT_VARIABLE, built))
}
