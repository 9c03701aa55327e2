//! Runs a task of this program as an unprivileged user, in a network namespace that has only
//! loopback.

use std::{fs, os::unix::fs::chown, path::Path, process::Command};

use anyhow::{Context, Result};
use kuik_tests::{binaries::BUILT_VARIABLE, tools};

use crate::cargo::Profile;

/// The user that root becomes.
const NOBODY: u32 = 65534;
/// Where the task finds the target directory. Its own path may lie under a home that the user
/// cannot enter.
const TARGET_INSIDE: &str = "/mnt";

fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

fn util_linux(program: &str) -> Result<Command> {
    let path = tools::on_path(program)
        .with_context(|| format!("{program} is missing: install util-linux"))?;
    Ok(Command::new(path))
}

/// The command for `cargo xtask` in the isolation. The caller adds the task and its arguments.
pub fn xtask() -> Result<Command> {
    let mut command = util_linux("unshare")?;
    if !is_root() {
        command.args(["--user", "--map-current-user", "--keep-caps"]);
    }
    let set_up = format!(
        r#""$0" ip link set lo up && "$0" mount --bind "$1" {TARGET_INSIDE} && shift && exec "$@""#
    );
    command
        .args(["--net", "--mount", "sh", "-c", &set_up])
        .arg(crate::guest::busybox()?)
        .arg(kuik_tests::target());

    command.args([
        "setpriv",
        "--no-new-privs",
        "--inh-caps=-all",
        "--ambient-caps=-all",
    ]);
    if is_root() {
        command.args([
            format!("--reuid={NOBODY}"),
            format!("--regid={NOBODY}"),
            "--clear-groups".into(),
        ]);
        command.env_remove("TMPDIR");
    }
    command.arg(format!("{TARGET_INSIDE}/debug/xtask"));
    command
        .env("CARGO_TARGET_DIR", TARGET_INSIDE)
        .env(
            BUILT_VARIABLE,
            Profile::E2e.directory_under(Path::new(TARGET_INSIDE)),
        )
        .current_dir("/");
    Ok(command)
}

/// Makes an empty directory that the isolated task can write to.
pub fn share(directory: &Path) -> Result<()> {
    if directory.exists() {
        fs::remove_dir_all(directory)?;
    }
    fs::create_dir_all(directory)?;
    if is_root() {
        chown(directory, Some(NOBODY), Some(NOBODY))?;
    }
    Ok(())
}

/// The command that runs a program in the network namespace of an isolated task. The caller adds
/// the program.
pub fn enter(process: &str) -> Result<Command> {
    let mut command = util_linux("nsenter")?;
    if !is_root() {
        command.args(["--user", "--preserve-credentials"]);
    }
    command.args(["--net", "--target", process, "--"]);
    Ok(command)
}
