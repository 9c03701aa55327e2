//! Runs Cargo for the builds that xtask's commands need.

use std::{
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Result, ensure};
use kuik_tests::binaries;

pub fn run(command: &mut Command) -> Result<()> {
    let status = command.status()?;
    ensure!(status.success(), "{command:?} ended with {status}");
    Ok(())
}

/// Builds the debug binaries now, so that no scenario stops to do that.
pub fn build() -> Result<()> {
    binaries::directory().map(drop)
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

    /// Features are resolved over all the products, whichever are built. A binary's bytes still depend on
    /// which others are built with it.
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
        let mut command = binaries::cargo();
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
        self.directory_under(&kuik_tests::target())
    }

    /// The same, where the target directory has another path.
    pub fn directory_under(self, target: &Path) -> PathBuf {
        target.join(triple()).join(self.name())
    }
}
