//! The start and the orderly end of a long-running process.

use std::{process::ExitCode, time::Duration};

use anyhow::Context;
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

use crate::{Process, admin, flags::ProcessFlags, kubeconfig, server, telemetry};

/// How many requests a process has in flight at the API server, each on a connection of its own.
/// A watch counts only until its reply begins.
pub const API_REQUESTS_AT_ONCE: usize = 32;
/// This is shorter than the 30 seconds that a pod has by default between SIGTERM and SIGKILL.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(20);
/// Controllers wait far more than they compute, and each thread costs memory.
const MAX_WORKER_THREADS: usize = 4;
const MAX_BLOCKING_THREADS: usize = 32;

/// Sets up telemetry, the API client and the admin server, and then runs `main`, which should
/// return after shutdown.
///
/// The caller must have installed a crypto provider for rustls.
///
/// The process is not ready before `main` first waits, so it should add its gates before that.
pub fn run(
    name: &'static str,
    flags: &ProcessFlags,
    main: impl AsyncFnOnce(Process) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    let _telemetry = telemetry::init(name, flags)?;
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(cores.min(MAX_WORKER_THREADS))
        .max_blocking_threads(MAX_BLOCKING_THREADS)
        .enable_all()
        .build()?;
    let outcome = runtime.block_on(run_until_drained(name, flags, main));
    runtime.shutdown_timeout(Duration::from_secs(1));
    outcome
}

async fn run_until_drained(
    name: &'static str,
    flags: &ProcessFlags,
    main: impl AsyncFnOnce(Process) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    // The handlers come first, so that a signal during the start is not fatal.
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let process = start(name, flags).await?;

    let work = async {
        main(process.clone()).await?;
        process.finish().await;
        anyhow::Ok(())
    };
    let drain_deadline = async {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
            () = process.shutdown.cancelled() => {}
        }
        tracing::info!("draining");
        process.shutdown.cancel();
        tokio::time::sleep(DRAIN_TIMEOUT).await;
    };
    tokio::select! {
        outcome = work => outcome?,
        () = drain_deadline => {}
    }
    process.outcome()
}

async fn start(name: &'static str, flags: &ProcessFlags) -> anyhow::Result<Process> {
    let config =
        kubeconfig::load_config(flags.kubeconfig.as_deref(), flags.context.as_deref()).await?;
    let client = kubeconfig::client_with_deadline(config.clone(), API_REQUESTS_AT_ONCE)
        .context("cannot build a client for the API server")?;
    let namespace = match &flags.namespace {
        Some(namespace) => namespace.clone(),
        None => config.default_namespace.clone(),
    };
    let process = Process::new(name, client, config, namespace);

    // The admin server outlives the drain, so that the liveness probe does not cut the drain short.
    let listener = server::bind(flags.admin_addr).context("cannot listen on --admin-addr")?;
    let never = CancellationToken::new();
    let admin_server = server::serve(listener, admin::router(&process), None, never);
    process.spawn("admin server", admin_server);

    tracing::info!(
        version = env!("CARGO_PKG_VERSION"),
        namespace = process.namespace,
        "{name} is starting"
    );
    Ok(process)
}

/// Prints an error with its causes on one line of stderr, and gives the exit code for `main`.
pub fn exit_code(outcome: anyhow::Result<()>) -> ExitCode {
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
