//! Builds the first release from the repository's history, for the test of an upgrade.

use std::{fs, process::Command};

use anyhow::{Result, ensure};
use kuik_tests::real::{self, Version};

use crate::{
    cargo::{self, Profile},
    controller::Controller,
    images,
};

const COMMIT: &str = "45bd7b2";

/// That release has no profile for emulated nodes, so it is given today's.
const PROFILE: [&str; 3] = [
    "--config=profile.e2e.inherits='release'",
    "--config=profile.e2e.codegen-units=16",
    "--config=profile.e2e.lto='off'",
];

/// Leaves its checkout and its images where [`Version::Released`] expects them.
pub fn build() -> Result<()> {
    let version = Version::Released;
    let source = version.checkout();
    if !source.exists() {
        let mut git = Command::new("git");
        git.args(["archive", COMMIT]);
        let archive = git.current_dir(kuik_tests::workspace()).output()?;
        ensure!(
            archive.status.success(),
            "this clone lacks the commit {COMMIT}: run git fetch --unshallow"
        );
        tar::Archive::new(&archive.stdout[..]).unpack(&source)?;
    }

    // Its crates have another version than today's, so the two builds can share their dependencies.
    let mut build = Profile::E2e.build();
    build.args(PROFILE).current_dir(&source);
    build.env("CARGO_TARGET_DIR", kuik_tests::target());
    for controller in Controller::all() {
        build.arg(format!("--bin={}", controller.binary()));
    }
    cargo::run(&mut build)?;

    let binaries = Profile::E2e.directory();
    for controller in Controller::all() {
        let name = controller.binary();
        let layout = version.layout(controller.name());
        let layout = real::inputs().join("images").join(layout);
        let binary = fs::read(binaries.join(&name))?;
        images::write_layout(&layout, &name, version.tag(), &binary, Profile::E2e)?;
    }
    Ok(())
}
