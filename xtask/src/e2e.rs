//! `cargo xtask e2e` on real nodes: builds what they need, and plays the scenarios.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
    time::Instant,
};

use anyhow::{Context, Result};
use kuik_tests::{
    real::{
        self, Machines, Real,
        kind::{self, Kind},
        recovery,
        scenarios::{self, Extent, NEXT_LAYOUT},
        vm::{self, Vm},
    },
    sandbox::Sandbox,
    story::Narrator,
};

use crate::{
    cargo::{self, Profile},
    controller::Controller,
    guest, images, isolation,
    progress::Progress,
    released, tools,
};

/// Which scenarios are played on real nodes. The default is all.
#[derive(clap::Args)]
#[group(multiple = false)]
pub struct Selection {
    /// On real nodes, run only the scenarios that CI has time for
    #[arg(long)]
    core: bool,
    /// On real nodes, run only the outages in each mode, and what the other controllers do
    #[arg(long)]
    outages: bool,
    /// On real nodes, run only the scenarios of the component peers
    #[arg(long)]
    peers: bool,
    /// On real nodes, run only the scenario of a withdrawn image
    #[arg(long)]
    withdrawal: bool,
    /// Run only the comparisons with pods that opt out: on real nodes a selection, and with
    /// --provider local every case in every mode
    #[arg(long)]
    differential: bool,
    /// On real nodes, instead upgrade from the first release, follow the first-run guide, and
    /// uninstall. It builds that release from the repository's history
    #[arg(long)]
    lifecycle: bool,
    /// On real nodes, instead destroy the cluster, and start its workloads on a new one from the old
    /// volume
    #[arg(long)]
    recovery: bool,
    /// On real nodes, instead start pods in an outage with CRI-O, which --runtime-dir must have
    #[arg(long)]
    cri_o: bool,
}

impl Selection {
    pub fn extent(&self) -> Extent {
        if self.core {
            Extent::Core
        } else if self.outages {
            Extent::Outages
        } else if self.peers {
            Extent::Peers
        } else if self.withdrawal {
            Extent::Withdrawal
        } else if self.differential {
            Extent::Differential
        } else if self.lifecycle {
            Extent::Lifecycle
        } else if self.recovery {
            Extent::Recovery
        } else if self.cri_o {
            Extent::CriO
        } else {
            Extent::Full
        }
    }
}

pub fn logs() -> PathBuf {
    real::inputs().join("logs")
}

/// Builds everything that [`real::inputs`] stands for.
pub fn build_inputs() -> Result<()> {
    tools::ensure()?;
    cargo::run(&mut Profile::E2e.build())?;
    let inputs = real::inputs();
    isolation::share(&logs())?;
    isolation::share(&vm::runtime_directory())?;
    fs::copy(guest::busybox()?, inputs.join("busybox"))?;

    let layouts = inputs.join("images");
    images::build(Controller::all(), Profile::E2e, real::TAG, &layouts)?;
    let binary = fs::read(Profile::E2e.directory().join("kuik-tag-policy"))?;
    images::write_layout(
        &layouts.join(NEXT_LAYOUT),
        "kuik-tag-policy",
        "next",
        &binary,
        Profile::E2e,
    )?;

    // An isolated task sees nothing of the checkout but the target directory.
    let shipped = inputs.join("shipped");
    isolation::share(&shipped)?;
    cargo::run(
        Command::new("cp")
            .args(["-r", "charts", "deploy", "docs", "kustomize"])
            .arg(shipped)
            .current_dir(kuik_tests::workspace()),
    )
}

pub async fn on_kind(extent: Extent) -> Result<()> {
    anyhow::ensure!(
        !matches!(extent, Extent::Lifecycle | Extent::Recovery | Extent::CriO),
        "--lifecycle, --recovery and --cri-o need --provider vm"
    );
    kind::engine()?;
    build_inputs()?;
    play::<Kind>(extent).await
}

/// Prepares the guests, and has this program play the scenarios in their isolation.
pub fn on_vm(extent: Extent, runtime: Option<&Path>) -> Result<()> {
    let has = |program| runtime.is_some_and(|directory| directory.join(program).is_file());
    anyhow::ensure!(
        has("crio") == (extent == Extent::CriO),
        "--cri-o goes with a --runtime-dir that has crio and pinns"
    );
    anyhow::ensure!(
        runtime.is_none() || has("containerd") || has("crio"),
        "--runtime-dir has neither containerd nor crio"
    );
    guest::ensure()?;
    build_inputs()?;
    if let Some(directory) = runtime {
        for program in fs::read_dir(directory)? {
            let program = program?;
            fs::copy(
                program.path(),
                vm::runtime_directory().join(program.file_name()),
            )?;
        }
    }
    if extent == Extent::Lifecycle {
        released::build()?;
    }
    let mut isolated = isolation::xtask()?;
    isolated.arg("play-on-vm");
    isolated.args(match extent {
        Extent::Core => Some("--core"),
        Extent::Outages => Some("--outages"),
        Extent::Peers => Some("--peers"),
        Extent::Withdrawal => Some("--withdrawal"),
        Extent::Differential => Some("--differential"),
        Extent::Lifecycle => Some("--lifecycle"),
        Extent::Recovery => Some("--recovery"),
        Extent::CriO => Some("--cri-o"),
        Extent::Full => None,
    });
    let status = isolated.status()?;
    anyhow::ensure!(
        status.success(),
        "the scenarios failed. If the cluster came up, its logs are in {}",
        logs().display()
    );
    Ok(())
}

pub async fn play_on_vm(extent: Extent) -> Result<()> {
    play::<Vm>(extent).await
}

async fn play<M: Machines>(extent: Extent) -> Result<()> {
    let started = Instant::now();
    let sandbox = Sandbox::new()?;
    let progress = Progress::new();
    progress.step("Start the cluster and its registries");
    let mut real = Real::<M>::start(&sandbox).await?;
    progress.show(&real.runtimes().await?);

    if extent != Extent::Lifecycle {
        progress.step("Install all five controllers from their images and prod overlays");
        let outcome = real.install().await;
        with_logs_on_failure(&real, outcome).await?;
    }
    let outcome = match extent {
        Extent::Lifecycle => real::lifecycle::play(&real, &progress).await,
        Extent::Recovery => {
            let remains = recovery::before_the_loss(&real, &progress).await;
            let remains = with_logs_on_failure(&real, remains).await?;
            progress.step("Destroy the cluster, and start a new one");
            real = real.with_new_machines().await?;
            recovery::after_the_loss(&mut real, remains, &progress).await
        }
        _ => scenarios::play(&real, extent, &progress).await,
    };
    with_logs_on_failure(&real, outcome).await?;
    progress.step(&format!(
        "Every scenario held, in {} s",
        started.elapsed().as_secs()
    ));
    sandbox.silence();
    Ok(())
}

async fn with_logs_on_failure<M: Machines, T>(real: &Real<M>, outcome: Result<T>) -> Result<T> {
    if let Err(error) = &outcome {
        let saving = real.save_logs(&logs()).await;
        saving.with_context(|| format!("cannot save the logs after: {error:#}"))?;
    }
    outcome
}
