//! The tasks that play a scenario on the local cluster.

use anyhow::Result;
use kuik_core::rewrite::DEFAULT_PROXY_PORT;
use kuik_tests::{
    CONTROLLERS, Local, Mode,
    differential::{self, Case},
    story::{self, Narrator},
    together,
};

use crate::{cargo, progress::Progress, tools};

pub async fn run() -> Result<()> {
    tools::ensure()?;
    cargo::build()?;
    let progress = Progress::new();

    progress.step("Start Kubernetes and a registry on loopback");
    let local = Local::start().await?;
    progress.show(
        "etcd, kube-apiserver, the controller manager, the scheduler and the registry are real",
    );
    progress.show("the two nodes are simulated: they pull with crane, and run nothing");

    progress.step("Install the image cache, under the RBAC that it ships with");
    let _cache = local.install(&["image-cache"], proxy_port(&local)?).await?;
    story::survive_an_outage(&local, &progress).await?;

    progress.step("Install the other four. The cache keeps running");
    let _others = local.install(&CONTROLLERS[1..], 0).await?;
    together::cover_for_each_other(&local, &progress).await?;

    progress.step("Every step held. Stopping all processes");
    local.sandbox.silence();
    Ok(())
}

/// Plays every scenario of the story, for `cargo xtask e2e --provider local`.
pub async fn all_scenarios() -> Result<()> {
    let local = prepare().await?;
    let _processes = local.install(&CONTROLLERS, local.sandbox.port()?).await?;
    story::all(&local, &Progress::new()).await?;
    local.sandbox.silence();
    Ok(())
}

/// Plays every case of the differential test on every day, in each mode.
pub async fn compare_every_case() -> Result<()> {
    tools::ensure()?;
    cargo::build()?;
    let progress = Progress::new();
    for mode in Mode::ALL {
        differential::simulate(mode, |_| Case::all(), &progress).await?;
    }
    Ok(())
}

/// Builds the binaries, and starts a local cluster for them.
pub async fn prepare() -> Result<Local> {
    tools::ensure()?;
    cargo::build()?;
    Local::start().await
}

/// The proxy's usual port, if that is free.
pub fn proxy_port(local: &Local) -> Result<u16> {
    local
        .sandbox
        .claim(DEFAULT_PROXY_PORT)
        .or_else(|_| local.sandbox.port())
}
