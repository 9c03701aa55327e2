//! A local cluster that stays up. One supervisor owns its processes, and takes orders on a Unix socket.

use std::{
    fs,
    os::unix::process::CommandExt,
    path::PathBuf,
    process::{Command, Stdio},
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use clap::ValueEnum;
use kuik_tests::{Cluster, Local, story::Narrator};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{UnixListener, UnixStream},
};

use crate::{Controller, cargo, demo, progress::Progress, tools};

/// Relative to [`enter_directory`], since a socket's path may be only about a hundred bytes long.
const SOCKET: &str = "control.sock";

#[derive(Clone, Copy, ValueEnum)]
pub enum Outage {
    Start,
    End,
}

fn enter_directory() -> Result<PathBuf> {
    let directory = kuik_tests::target().join("local");
    fs::create_dir_all(&directory)?;
    std::env::set_current_dir(&directory)?;
    Ok(directory)
}

async fn order(word: &str) -> Result<()> {
    let mut socket = UnixStream::connect(SOCKET).await.context("no cluster is up: run `cargo xtask up`")?;
    socket.write_all(word.as_bytes()).await?;
    socket.shutdown().await?;
    let mut reply = String::new();
    socket.read_to_string(&mut reply).await?;
    ensure!(reply == "ok", "the supervisor answered {reply:?}");
    Ok(())
}

pub async fn up(controllers: &[Controller]) -> Result<()> {
    let directory = enter_directory()?;
    ensure!(order("ping").await.is_err(), "a cluster is already up: run `cargo xtask down` first");
    tools::ensure()?;
    cargo::build()?;
    let progress = Progress::new();
    progress.step("Start the local cluster");
    let log = fs::File::create("supervisor.log")?;
    let mut command = Command::new(kuik_tests::target().join("debug/xtask"));
    command.arg("supervise").args(controllers.iter().map(|controller| controller.name()));
    let mut supervisor = command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log).process_group(0).spawn()?;
    while order("ping").await.is_err() {
        if supervisor.try_wait()?.is_some() {
            bail!("the cluster did not start:\n{}", fs::read_to_string("supervisor.log")?);
        }
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    progress.show(&format!("It is up. Run `source {0}/env` to use it. The logs are in {0}/files", directory.display()));
    Ok(())
}

pub async fn outage(change: Outage) -> Result<()> {
    enter_directory()?;
    let (word, done) = match change {
        Outage::Start => ("outage", "The upstream registry is down."),
        Outage::End => ("recovery", "The upstream registry is back."),
    };
    order(word).await.map(|()| println!("{done}"))
}

pub async fn down() -> Result<()> {
    enter_directory()?;
    if order("ping").await.is_err() {
        println!("No cluster is up.");
        return Ok(());
    }
    order("down").await.map(|()| println!("The cluster is gone."))
}

pub async fn supervise(controllers: &[Controller]) -> Result<()> {
    enter_directory()?;
    let local = Local::start().await?;
    let mut env = vec![
        ("KUBECONFIG", local.api.kubeconfig.clone()),
        ("KUIK_UPSTREAM", local.upstream.host.clone()),
        ("KUIK_MIRROR", local.mirror.host.clone()),
    ];
    let names: Vec<_> = controllers.iter().map(|controller| controller.name()).collect();
    let (running, proxy) = local.install(&names, demo::proxy_port(&local)?).await?;
    env.extend(proxy.map(|proxy| ("KUIK_PROXY", proxy)));
    let quote = |text: &str| format!("'{}'", text.replace('\'', r"'\''"));
    let mut script: String = env.iter().map(|(name, value)| format!("export {name}={}\n", quote(value))).collect();
    let ours = std::env::join_paths([kuik_tests::tools::bin(), kuik_tests::target().join("debug")])?;
    script += &format!("export PATH={}:\"$PATH\"\n", quote(&ours.to_string_lossy()));
    remove_files();
    fs::write("env", script)?;
    std::os::unix::fs::symlink(local.sandbox.directory(), "files")?;

    let mut last = obey(&local, UnixListener::bind(SOCKET)?).await?;
    local.sandbox.silence();
    remove_files();
    let directory = local.sandbox.directory().to_owned();
    drop((running, local));
    // The nodes' tasks let go of the sandbox as they are cancelled.
    kuik_tests::eventually("the processes to end", async || Ok(!directory.exists())).await?;
    Ok(last.write_all(b"ok").await?)
}

fn remove_files() {
    for file in [SOCKET, "env", "files"] {
        let _ = fs::remove_file(file);
    }
}

/// Carries out orders until the one to end, and gives that one's connection.
async fn obey(local: &Local, listener: UnixListener) -> Result<UnixStream> {
    loop {
        let (mut socket, mut word) = (listener.accept().await?.0, String::new());
        let outcome = match socket.read_to_string(&mut word).await.map(|_| word.as_str()) {
            Ok("down") => return Ok(socket),
            Ok(word @ ("outage" | "recovery")) => local.set_outage(word == "outage").await,
            _ => Ok(()),
        };
        let reply = outcome.map_or_else(|error| format!("{error:#}"), |()| "ok".into());
        let _ = socket.write_all(reply.as_bytes()).await;
    }
}
