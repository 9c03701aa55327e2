//! A scratch directory, free ports, and processes that cannot outlive their owner.

use std::{
    fs::{self, File},
    net::Ipv4Addr,
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU32, Ordering},
    },
};

use crate::{binaries, eventually, tools};
use anyhow::{Context, Result, bail, ensure};
use parking_lot::Mutex;
pub use rustix::process::Signal;
use rustix::process::{Pid, kill_process};
use tempfile::TempDir;
use tokio::net::TcpSocket;

/// Below the range that the kernel takes outgoing ports from.
const PORTS: std::ops::Range<u16> = 20_000..32_000;

/// Owns the files and processes of one scenario.
pub struct Sandbox {
    /// Leads the process group of every child, and kills that group when its stdin closes, even
    /// after our `kill -9`.
    reaper: Child,
    directory: TempDir,
    port_locks: Mutex<Vec<File>>,
    dead_port: u16,
    files: AtomicU32,
    quiet: AtomicBool,
    /// The directory of another build than the usual one.
    binaries: Mutex<Option<PathBuf>>,
}

/// What a finished command printed.
#[derive(Debug)]
pub struct Output {
    /// Its exit code, or -1 after a signal.
    pub code: i32,
    /// Its standard output.
    pub stdout: String,
    /// Its standard error.
    pub stderr: String,
}

impl Sandbox {
    /// A sandbox that prints the end of each log when dropped, which the test runner shows on
    /// failure.
    pub fn new() -> Result<Arc<Self>> {
        oci_registry::install_crypto_provider();
        let reaper = Command::new("sh")
            .args(["-c", "read line; kill -9 0"])
            .stdin(Stdio::piped())
            .process_group(0)
            .spawn()?;
        let mut sandbox = Self {
            reaper,
            directory: tempfile::Builder::new().prefix("kuik-").tempdir()?,
            port_locks: Mutex::default(),
            dead_port: 0,
            files: AtomicU32::new(0),
            quiet: AtomicBool::new(false),
            binaries: Mutex::default(),
        };
        sandbox.dead_port = sandbox.port()?;
        Ok(Arc::new(sandbox))
    }

    /// Prints no logs when dropped.
    pub fn silence(&self) {
        self.quiet.store(true, Ordering::Relaxed);
    }

    /// Takes kuik's binaries from another build, such as the release one.
    pub fn use_binaries(&self, directory: PathBuf) {
        *self.binaries.lock() = Some(directory);
    }

    /// The scratch directory.
    pub fn directory(&self) -> &Path {
        self.directory.path()
    }

    /// A path in the scratch directory that has not been given out before.
    pub fn path(&self, name: &str) -> PathBuf {
        self.directory().join(format!(
            "{:03}-{name}",
            self.files.fetch_add(1, Ordering::Relaxed)
        ))
    }

    /// Writes a new file, and gives its path.
    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> Result<String> {
        let path = self.path(name);
        fs::write(&path, content)?;
        Ok(path.display().to_string())
    }

    /// A loopback port that stays ours, also against other sandboxes, while nothing listens on it.
    pub fn port(&self) -> Result<u16> {
        (0..1000)
            .find_map(|_| self.claim(fastrand::u16(PORTS)).ok())
            .context("found no free port")
    }

    /// `127.0.0.1:port`, with a port from [`Self::port`].
    pub fn address(&self) -> Result<String> {
        Ok(format!("127.0.0.1:{}", self.port()?))
    }

    /// Claims one port, if it is free.
    pub fn claim(&self, port: u16) -> Result<u16> {
        let directory =
            std::env::temp_dir().join(format!("kuik-ports-{}", rustix::process::getuid().as_raw()));
        fs::create_dir_all(&directory)?;
        let lock = File::create(directory.join(port.to_string()))?;
        lock.try_lock()?;
        // The probe must not listen. A child that another test forks right now would hold it open
        // until its exec, and the port would then be in use.
        let probe = TcpSocket::new_v4()?;
        probe.set_reuseaddr(true)?;
        probe.bind((Ipv4Addr::LOCALHOST, port).into())?;
        self.port_locks.lock().push(lock);
        Ok(port)
    }

    /// A command for a tool or one of kuik's binaries, with none of the user's settings or
    /// credentials.
    ///
    /// Its proxy is a closed loopback port, so a mistaken request for any other host fails without
    /// leaving the machine.
    pub fn command(&self, program: &str) -> Result<Command> {
        let path = if program.contains("kuik") {
            self.binary(program)?
        } else {
            tools::find(program)?
        };
        let mut command = Command::new(path);
        let proxy = format!("http://127.0.0.1:{}", self.dead_port);
        let inherited = |name| Some((name, std::env::var_os(name)?));
        command
            .env_clear()
            .envs(["PATH", "GOMAXPROCS"].into_iter().filter_map(inherited))
            .env("HOME", self.directory());
        command.envs([
            ("HTTPS_PROXY", &*proxy),
            ("HTTP_PROXY", &proxy),
            ("NO_PROXY", "127.0.0.1,localhost,::1"),
        ]);
        self.adopt(&mut command)?;
        Ok(command)
    }

    /// Makes any command one that ends with the sandbox.
    pub fn adopt(&self, command: &mut Command) -> Result<()> {
        command
            .stdin(Stdio::null())
            .process_group(self.reaper.id().try_into()?);
        Ok(())
    }

    /// The path of one of kuik's binaries.
    pub fn binary(&self, name: &str) -> Result<PathBuf> {
        let chosen = self.binaries.lock().clone();
        let path = chosen.map_or_else(binaries::directory, Ok)?.join(name);
        ensure!(path.is_file(), "{} has not been built", path.display());
        Ok(path)
    }

    /// Runs a program to its end, and gives its standard output if it succeeded.
    pub async fn run(&self, program: &str, args: &[&str]) -> Result<String> {
        let mut command = self.command(program)?;
        command.args(args);
        output(command)
            .await?
            .success()
            .with_context(|| format!("{program} {}", args.join(" ")))
    }

    /// Starts a server whose output goes to a log.
    pub fn spawn(&self, name: &str, command: &mut Command) -> Result<Process> {
        let log = self.path(&format!("{name}.log"));
        let file = File::create(&log)?;
        let child = command
            .stdout(file.try_clone()?)
            .stderr(file)
            .spawn()
            .with_context(|| format!("cannot start {name}"))?;
        Ok(Process { child, log })
    }
}

/// Runs a command to its end, which must come within five minutes.
pub async fn output(command: Command) -> Result<Output> {
    let mut command = tokio::process::Command::from(command);
    let output = tokio::time::timeout(
        std::time::Duration::from_secs(300),
        command.kill_on_drop(true).output(),
    )
    .await??;
    let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
    Ok(Output {
        code: output.status.code().unwrap_or(-1),
        stdout: text(&output.stdout),
        stderr: text(&output.stderr),
    })
}

impl Output {
    /// The standard output without its last newline, or the standard error as an error.
    pub fn success(self) -> Result<String> {
        if self.code != 0 {
            bail!("{}", self.stderr.trim());
        }
        Ok(self.stdout.trim_end().into())
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        // Waiting closes the reaper's stdin.
        let _ = self.reaper.wait();
        if !self.quiet.load(Ordering::Relaxed)
            && let Err(error) = print_logs(self.directory())
        {
            eprintln!("cannot print the logs: {error}");
        }
    }
}

/// Prints the last lines of each log: many for kuik's own processes, and few for the others.
fn print_logs(directory: &Path) -> std::io::Result<()> {
    let mut logs = Vec::new();
    for entry in fs::read_dir(directory)? {
        let path = entry?.path();
        if path.extension().is_some_and(|extension| extension == "log") {
            logs.push(path);
        }
    }
    logs.sort();
    for log in logs {
        let name = log.file_name().unwrap_or_default().to_string_lossy();
        let content = fs::read(&log)?;
        let text = String::from_utf8_lossy(&content);
        let lines: Vec<_> = text.lines().collect();
        let shown = if name.contains("kuik") { 30 } else { 2 };
        eprintln!("--- {name}");
        for line in &lines[lines.len().saturating_sub(shown)..] {
            eprintln!("{}", kuik_core::text::shorten(line, 400));
        }
    }
    Ok(())
}

/// A running server. Dropping it is `kill -9`.
pub struct Process {
    child: Child,
    log: PathBuf,
}

impl Process {
    /// Sends a signal.
    pub fn signal(&self, signal: Signal) -> Result<()> {
        Ok(kill_process(Pid::from_child(&self.child), signal)?)
    }

    /// Sends SIGTERM, and fails unless the process then ends well.
    pub async fn terminate(&mut self) -> Result<()> {
        self.signal(Signal::TERM)?;
        eventually("the process to end", async || {
            Ok(self.child.try_wait()?.is_some())
        })
        .await?;
        let status = self.child.wait()?;
        ensure!(status.success(), "it ended with {status}");
        Ok(())
    }

    /// Awaits `waiting`, but fails at once if the process ends first.
    pub async fn unless_it_ends<T>(
        &mut self,
        waiting: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let ended = async {
            while matches!(self.child.try_wait(), Ok(None)) {
                tokio::time::sleep(std::time::Duration::from_millis(200)).await;
            }
        };
        tokio::select! {
            outcome = waiting => outcome,
            () = ended => {
                let log = self.log();
                bail!("the process ended: {}", log.lines().last().unwrap_or_default())
            }
        }
    }

    /// Everything that it has printed.
    pub fn log(&self) -> String {
        fs::read_to_string(&self.log).unwrap_or_default()
    }

    /// The most memory that it has had resident, in MiB. Linux only.
    pub fn peak_mib(&self) -> Result<f64> {
        memory_mib(self.id(), "VmHWM:")
    }

    /// The memory that it has resident now, in MiB. Linux only.
    pub fn resident_mib(&self) -> Result<f64> {
        memory_mib(self.id(), "VmRSS:")
    }

    /// Its process ID.
    pub fn id(&self) -> u32 {
        self.child.id()
    }
}

/// A field of a process's status that is an amount of memory, in MiB.
pub fn memory_mib(process: u32, field: &str) -> Result<f64> {
    let status = fs::read_to_string(format!("/proc/{process}/status"))?;
    let line = status
        .lines()
        .find_map(|line| line.strip_prefix(field))
        .context("the process has ended")?;
    Ok(line.trim().trim_end_matches(" kB").parse::<f64>()? / 1024.0)
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// An HTTP client that ignores proxy variables and follows no redirect.
pub fn http() -> reqwest::Client {
    let builder = reqwest::Client::builder()
        .no_proxy()
        .tls_certs_only([])
        .redirect(reqwest::redirect::Policy::none());
    builder.build().expect("these settings are valid")
}
