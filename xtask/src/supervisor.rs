//! The process behind `cargo xtask up`. It owns the cluster's processes, and takes orders on a Unix
//! socket.
//!
//! Its files are in [`directory`]: the socket, `env` with the cluster's variables, and `files`,
//! which links to the logs.

use std::{fs, os::unix::fs::symlink, path::PathBuf, sync::Arc};

use anyhow::{Context, Error, Result, bail};
use clap::ValueEnum;
use kuik_tests::{
    Cluster, Local, Power, eventually,
    real::{Machines, Real, vm::Vm},
    sandbox::Sandbox,
    situations::Breakable,
};
use serde::{Deserialize, Serialize};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{UnixListener, UnixStream},
};

use crate::{controller::Controller, demo};

/// This is relative to [`directory`], since a socket's path may be only about a hundred bytes long.
const SOCKET: &str = "control.sock";
/// This file holds the supervisor's process ID while that is in a network namespace of its own.
pub const ISOLATED: &str = "isolated";

#[derive(Clone, Copy, PartialEq, ValueEnum, Serialize, Deserialize)]
pub enum Outage {
    Start,
    End,
}

#[derive(Serialize, Deserialize)]
pub enum Order {
    Ping,
    Outage(Outage),
    Shell { node: String, script: String },
    Down,
}

/// What was printed, or why the order failed.
type Reply = Result<String, String>;

pub fn directory() -> PathBuf {
    kuik_tests::target().join("local")
}

pub fn enter_directory() -> Result<()> {
    fs::create_dir_all(directory())?;
    Ok(std::env::set_current_dir(directory())?)
}

/// The directories with the tools and kuik's binaries, for `PATH`.
pub fn search_path() -> Result<String> {
    let directories = [kuik_tests::tools::bin(), kuik_tests::binaries::directory()?];
    Ok(std::env::join_paths(directories)?
        .to_string_lossy()
        .into_owned())
}

/// Has the running supervisor carry out an order, and gives what it printed.
pub async fn send(order: Order) -> Result<String> {
    enter_directory()?;
    let mut socket = UnixStream::connect(SOCKET)
        .await
        .context("no cluster is up: run `cargo xtask up`")?;
    socket.write_all(&serde_json::to_vec(&order)?).await?;
    socket.shutdown().await?;
    let mut reply = Vec::new();
    socket.read_to_end(&mut reply).await?;
    serde_json::from_slice::<Reply>(&reply)?.map_err(Error::msg)
}

pub async fn is_running() -> bool {
    send(Order::Ping).await.is_ok()
}

pub async fn run_local(controllers: &[Controller]) -> Result<()> {
    enter_directory()?;
    remove_files();
    let local = Local::start().await?;
    let names: Vec<_> = controllers
        .iter()
        .map(|controller| controller.name())
        .collect();
    let proxy_port = demo::proxy_port(&local)?;
    let installed = local.install(&names, proxy_port).await?;

    let mut env = export("KUBECONFIG", &local.api.kubeconfig);
    env += &export("KUIK_UPSTREAM", &local.upstream.host);
    env += &export("KUIK_MIRROR", &local.mirror.host);
    if controllers.contains(&Controller::ImageCache) {
        env += &export("KUIK_PROXY", &format!("localhost:{proxy_port}"));
    }
    env += &format!("export PATH={}:\"$PATH\"\n", quote(&search_path()?));
    fs::write("env", env)?;

    let no_shell = async |_: &str, _: &str| {
        bail!("the local cluster's nodes are simulated, and have no shell")
    };
    let asked_to_end = serve_orders(&local, no_shell).await?;
    let sandbox = local.sandbox.clone();
    drop(installed);
    drop(local);
    finish(sandbox, asked_to_end).await
}

pub async fn run_vm() -> Result<()> {
    enter_directory()?;
    let sandbox = Sandbox::new()?;
    let mut real = Real::<Vm>::start(&sandbox).await?;
    real.install().await?;
    let (example, _digest) = real.push_runnable("example/app:1").await?;

    let mut env = export("KUBECONFIG", &real.api().kubeconfig);
    env += &export("KUIK_UPSTREAM", &real.hosts().public);
    env += &export("KUIK_UPSTREAM_PUSH", &real.upstream().host);
    env += &export("KUIK_EXAMPLE", &example);
    fs::write("env", env)?;
    fs::write(ISOLATED, std::process::id().to_string())?;

    let shell = async |node: &str, script: &str| real.machines.shell(node, script).await;
    let asked_to_end = serve_orders(&real, shell).await?;
    drop(real);
    finish(sandbox, asked_to_end).await
}

fn export(name: &str, value: &str) -> String {
    format!("export {name}={}\n", quote(value))
}

/// Text as one word of a shell.
fn quote(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}

fn remove_files() {
    for file in [SOCKET, ISOLATED, "env", "files"] {
        let _ = fs::remove_file(file);
    }
}

/// Carries out orders until the one to end, and gives that one's connection.
async fn serve_orders(
    cluster: &impl Cluster,
    shell: impl AsyncFn(&str, &str) -> Result<String>,
) -> Result<UnixStream> {
    symlink(cluster.api().sandbox.directory(), "files")?;
    let listener = UnixListener::bind(SOCKET)?;
    let switch_upstream = async |power| {
        cluster.switch_upstream(power).await?;
        Ok(String::new())
    };
    loop {
        let (mut socket, _) = listener.accept().await?;
        let mut message = Vec::new();
        if socket.read_to_end(&mut message).await.is_err() {
            continue;
        }
        let outcome = match serde_json::from_slice(&message) {
            Ok(Order::Down) => return Ok(socket),
            Ok(Order::Ping) => Ok(String::new()),
            Ok(Order::Outage(Outage::Start)) => switch_upstream(Power::Off).await,
            Ok(Order::Outage(Outage::End)) => switch_upstream(Power::On).await,
            Ok(Order::Shell { node, script }) => shell(&node, &script).await,
            Err(error) => Err(error.into()),
        };
        let reply: Reply = outcome.map_err(|error| format!("{error:#}"));
        // A client that has gone away needs no reply.
        let _ = socket.write_all(&serde_json::to_vec(&reply)?).await;
    }
}

/// Answers the order to end once every process has ended.
async fn finish(sandbox: Arc<Sandbox>, mut asked_to_end: UnixStream) -> Result<()> {
    sandbox.silence();
    remove_files();
    let files = sandbox.directory().to_owned();
    drop(sandbox);
    // The nodes' tasks let go of the sandbox as they are cancelled.
    eventually("the processes to end", async || Ok(!files.exists())).await?;
    let reply: Reply = Ok(String::new());
    Ok(asked_to_end.write_all(&serde_json::to_vec(&reply)?).await?)
}
