//! Mirror mode: the proxy is containerd's first host for every registry, for as long as it runs.

mod hosts;

use std::{
    collections::HashSet,
    fs,
    io::{self, ErrorKind, Write},
    os::unix::fs::PermissionsExt,
    path::Path,
    time::Duration,
};

use anyhow::Context;
use controller_kit::Process;

use crate::store::blocking;

/// What containerd reads for a registry without a directory of its own.
const DEFAULT: &str = "_default";
const MAX_FILE_BYTES: u64 = 64 << 10;
/// How soon a directory or a file that someone adds gets the mirror too.
const RESCAN: Duration = Duration::from_secs(10);

/// Runs until shutdown, and then takes the mirror out again.
pub async fn keep_configured(process: &Process, root: &Path, port: u16) -> anyhow::Result<()> {
    let configure = async |port| {
        let directory = root.to_owned();
        blocking(move || configure(&directory, port))
            .await
            .with_context(|| format!("cannot write to {}", root.display()))
    };
    let (gate, mut told) = (process.health.gate("containerd's hosts"), HashSet::new());
    while !process.shutdown.is_cancelled() {
        match configure(Some(port)).await {
            Ok(problems) => {
                problems.difference(&told).for_each(|problem| tracing::warn!("{problem}"));
                told = problems;
                gate.open();
            }
            Err(error) => gate.close(format!("{error:#}")),
        }
        process.shutdown.run_until_cancelled(tokio::time::sleep(RESCAN)).await;
    }
    configure(None).await?.iter().for_each(|problem| tracing::warn!("{problem}"));
    Ok(())
}

/// Puts the mirror into every registry's file, or without a port takes it out. Tells of the files that it left alone.
fn configure(root: &Path, port: Option<u16>) -> io::Result<HashSet<String>> {
    fs::create_dir_all(root.join(DEFAULT))?;
    let mut problems = HashSet::new();
    for directory in fs::read_dir(root)? {
        let directory = directory?.path();
        if let Some(Err(error)) = directory.is_dir().then(|| configure_one(&directory, port)) {
            problems.insert(format!("{} is left as it is: {error}", directory.join("hosts.toml").display()));
        }
    }
    // This fails unless it is empty, and then containerd makes nothing of it.
    let _ = fs::remove_dir(root.join(DEFAULT));
    Ok(problems)
}

fn configure_one(directory: &Path, port: Option<u16>) -> io::Result<()> {
    let named = directory.join("hosts.toml");
    let (path, before, mode) = match fs::metadata(&named) {
        Ok(metadata) if metadata.len() > MAX_FILE_BYTES => return Err(io::Error::other("it is larger than 64 KiB")),
        Ok(metadata) => (named.canonicalize()?, Some(fs::read_to_string(&named)?), metadata.permissions().mode()),
        Err(error) if error.kind() == ErrorKind::NotFound => (named, None, 0o644),
        Err(error) => return Err(error),
    };
    let after = match port {
        Some(port) => {
            let mut files: Vec<_> =
                fs::read_dir(directory)?.flatten().flat_map(|it| it.file_name().into_string()).collect();
            files.sort();
            Some(hosts::with_mirror(before.as_deref(), port, &files).map_err(io::Error::other)?)
        }
        None => before.as_deref().and_then(hosts::without_mirror),
    };
    match after {
        _ if after == before => Ok(()),
        None => fs::remove_file(path),
        Some(text) => {
            let mut file =
                tempfile::NamedTempFile::new_in(path.parent().unwrap_or(directory)).map_err(|error| error.kind())?;
            file.write_all(text.as_bytes())?;
            file.as_file().set_permissions(fs::Permissions::from_mode(mode))?;
            file.as_file().sync_all()?;
            file.persist(path).map(drop).map_err(|failure| failure.error)
        }
    }
}
