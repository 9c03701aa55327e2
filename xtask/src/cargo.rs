//! Runs Cargo for the builds and the tests that xtask's commands need.

use std::{path::PathBuf, process::Command};

use anyhow::{Result, ensure};

/// Each end-to-end test has a control plane of its own, and spends much of its time waiting.
const TESTS_PER_CORE: usize = 2;
const MAX_TESTS_AT_ONCE: usize = 8;

pub fn command() -> Command {
    let mut command = Command::new(std::env::var_os("CARGO").unwrap_or("cargo".into()));
    // `cargo run` describes xtask in these, and build scripts that watch them would all run again.
    for (name, _) in std::env::vars_os() {
        let text = name.to_string_lossy();
        if text.starts_with("CARGO_PKG_") || text.starts_with("CARGO_MANIFEST_") {
            command.env_remove(name);
        }
    }
    command.current_dir(kuik_tests::workspace());
    command
}

pub fn run(command: &mut Command) -> Result<()> {
    let status = command.status()?;
    ensure!(status.success(), "{command:?} ended with {status}");
    Ok(())
}

pub fn build() -> Result<()> {
    run(command().args(["build", "--workspace", "--locked"]))
}

fn cargo_home() -> PathBuf {
    match std::env::var_os("CARGO_HOME") {
        Some(home) => home.into(),
        None => std::env::home_dir().unwrap_or_default().join(".cargo"),
    }
}

fn triple() -> String {
    format!("{}-unknown-linux-gnu", std::env::consts::ARCH)
}

/// A static build, as images hold it.
#[derive(Clone, Copy)]
pub enum Profile {
    Release,
    /// This is optimized too, but quick to link.
    E2e,
}

impl Profile {
    fn name(self) -> &'static str {
        match self {
            Self::Release => "release",
            Self::E2e => "e2e",
        }
    }

    /// Features are resolved over all the products, so each binary is the same whichever are built.
    pub fn build(self) -> Command {
        let rustflags = [
            "-Ctarget-feature=+crt-static".into(),
            // Paths end up in panic messages, and would make the digest depend on the machine.
            format!("--remap-path-prefix={}=/cargo", cargo_home().display()),
            format!(
                "--remap-path-prefix={}=/target",
                kuik_tests::target().display()
            ),
        ];
        let mut command = command();
        command.args([
            "build",
            "--locked",
            "--workspace",
            "--exclude=xtask",
            "--exclude=kuik-tests",
        ]);
        command.args(["--profile", self.name(), "--target", &triple()]);
        command.env("CARGO_ENCODED_RUSTFLAGS", rustflags.join("\x1f"));
        command
    }

    /// Where [`Self::build`] leaves its binaries.
    pub fn directory(self) -> PathBuf {
        kuik_tests::target().join(triple()).join(self.name())
    }
}

/// The scenarios come last, so that the others fail early and a log ends with why a scenario failed.
pub fn test(args: &[String]) -> Result<()> {
    build()?;
    let threads =
        (std::thread::available_parallelism()?.get() * TESTS_PER_CORE).min(MAX_TESTS_AT_ONCE);
    for targets in [&["--lib", "--bins"][..], &["--doc"], &["--test=*"]] {
        let mut command = command();
        if std::env::var_os("RUST_TEST_THREADS").is_none() {
            command.env("RUST_TEST_THREADS", threads.to_string());
        }
        command.args(["test", "--workspace", "--locked", "--no-fail-fast"]);
        run(command.args(targets).arg("--").args(args))?;
    }
    Ok(())
}
