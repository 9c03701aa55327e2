//! Builds kuik's binaries before a scenario runs any, so that none is ever stale.

use std::{ffi::OsStr, path::PathBuf, process::Command, sync::LazyLock};

use anyhow::{Result, anyhow};

/// The directory of binaries that the parent process has just built. xtask sets this for the tests
/// that it starts, so that each need not ask Cargo again.
pub const BUILT_VARIABLE: &str = "KUIK_TEST_BINARIES";

static DIRECTORY: LazyLock<Result<PathBuf, String>> = LazyLock::new(|| {
    if let Some(directory) = std::env::var_os(BUILT_VARIABLE) {
        return Ok(directory.into());
    }
    match cargo().args(["build", "--workspace", "--locked"]).status() {
        Ok(status) if status.success() => Ok(crate::target().join("debug")),
        Ok(status) => Err(format!("cargo build ended with {status}")),
        Err(error) => Err(format!("cannot run cargo: {error}")),
    }
});

/// Where the binaries are. The first call in a process brings them up to date.
pub fn directory() -> Result<PathBuf> {
    DIRECTORY.clone().map_err(|why| anyhow!(why))
}

/// Cargo, in the root of the checkout.
pub fn cargo() -> Command {
    without_package_variables(std::env::var_os("CARGO").unwrap_or("cargo".into()))
}

/// A program that runs Cargo, in the root of the checkout.
pub fn without_package_variables(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    // Cargo describes the running package in these, and build scripts that watch them would all run
    // again.
    for (name, _) in std::env::vars_os() {
        let text = name.to_string_lossy();
        if text.starts_with("CARGO_PKG_") || text.starts_with("CARGO_MANIFEST_") {
            command.env_remove(name);
        }
    }
    command.current_dir(crate::workspace());
    command
}
