//! Installs missing programs under `target/tools`. It needs no root.

use std::{collections::BTreeSet, fs, os::unix::fs::symlink, path::Path, process::Command};

use anyhow::{Context, Result};
use kuik_tests::tools::{self, Source, TOOLS};

pub fn ensure() -> Result<()> {
    install(TOOLS)
}

/// Installs one of the tools, unless some version of it is on `PATH`.
pub fn ensure_any_version(name: &str) -> Result<()> {
    if tools::find(name).is_ok() {
        return Ok(());
    }
    let tool = TOOLS.iter().find(|(known, _)| *known == name);
    install(&[*tool.with_context(|| format!("{name} is none of the tools"))?])
}

pub fn install(wanted: &[(&str, Source)]) -> Result<()> {
    let root = kuik_tests::target().join("tools");
    fs::create_dir_all(tools::bin())?;
    let lock = fs::File::create(root.join("lock"))?;
    lock.lock()?;
    let missing: Vec<_> = wanted
        .iter()
        .filter(|(name, source)| !is_usable(name, *source))
        .collect();
    let mut packages = BTreeSet::new();
    for (_, source) in &missing {
        if let Source::Conda(package) = source {
            packages.insert(*package);
        }
    }
    if !packages.is_empty() {
        install_conda(&root.join("conda"), &packages)?;
    }
    for (name, source) in missing {
        let program = match source {
            // The script of that name in `bin` does not work through a link.
            Source::Conda(_) if *name == "nginx" => format!("conda/sbin/{name}"),
            Source::Conda(_) => format!("conda/bin/{name}"),
            Source::OtherVersion { package, program } => {
                install_conda(&root.join(name), &[*package].into())?;
                format!("{name}/bin/{program}")
            }
            Source::Debian(packages) => {
                unpack_debian(&root, name, packages)?;
                format!("debian/usr/bin/{name}")
            }
        };
        // Only the programs that we name are linked: the packages hold others, such as a kubelet.
        let link = tools::bin().join(name);
        let _ = fs::remove_file(&link);
        symlink(Path::new("..").join(program), link)?;
        tools::find(name).with_context(|| format!("{source:?} does not hold {name}"))?;
    }
    Ok(())
}

/// Tests rely on the flags and the messages of the pinned versions, so a program from `PATH` must have
/// that version.
fn is_usable(name: &str, source: Source) -> bool {
    let Ok(path) = tools::find(name) else {
        return false;
    };
    let (Source::Conda(package) | Source::OtherVersion { package, .. }) = source else {
        return true;
    };
    if path.starts_with(tools::bin()) {
        return true;
    }
    let args: &[&str] = match name {
        "kubectl" => &["version", "--client"],
        "cosign" | "crane" | "helm" | "helm3" | "openssl" | "oras" | "weed" => &["version"],
        "nginx" => &["-v"],
        _ => &["--version"],
    };
    let printed = Command::new(path)
        .args(args)
        .env("KUBECONFIG", "/dev/null")
        .output();
    printed.is_ok_and(|printed| {
        let said = [printed.stdout, printed.stderr].concat();
        names_version_of(&String::from_utf8_lossy(&said), package)
    })
}

/// Whether `text` has the version of a package such as `etcd=3.4.16`, and not just the start of it.
fn names_version_of(text: &str, package: &str) -> bool {
    let mut numbers = text.split(|character: char| !character.is_ascii_digit() && character != '.');
    package
        .split_once('=')
        .is_some_and(|(_, pinned)| numbers.any(|number| number == pinned))
}

pub fn list() -> Result<()> {
    for (name, _) in TOOLS {
        println!("{name:<24} {}", tools::find(name)?.display());
    }
    Ok(())
}

pub fn install_conda(prefix: &Path, packages: &BTreeSet<&str>) -> Result<()> {
    let listed = kuik_core::text::some_of(packages, usize::MAX);
    eprintln!("Installing {listed} from conda-forge");
    let installer = ["micromamba", "mamba", "conda"]
        .into_iter()
        .find_map(tools::on_path);
    let installer = installer
        .with_context(|| format!("install micromamba, or put these on PATH yourself: {listed}"))?;
    let mut command = Command::new(installer);
    let prefix_exists = prefix.join("conda-meta").exists();
    command.arg(if prefix_exists { "install" } else { "create" });
    command
        .args([
            "--yes",
            "--quiet",
            "--override-channels",
            "--channel",
            "conda-forge",
            "--prefix",
        ])
        .arg(prefix)
        .args(packages);
    quietly(command.env(
        "MAMBA_ROOT_PREFIX",
        kuik_tests::target().join("tools/mamba"),
    ))
}

fn unpack_debian(root: &Path, name: &str, packages: &[&str]) -> Result<()> {
    eprintln!("Installing {name} from Debian");
    let apt = tools::on_path("apt-get")
        .with_context(|| format!("there is no apt-get, so put {name} on PATH yourself"))?;
    let scratch = tempfile::tempdir_in(root)?;
    fs::create_dir_all(scratch.path().join("lists/partial"))?;
    let apt_get = |args: &[&str]| {
        let mut command = Command::new(&apt);
        // It gets package lists of its own, since the system's may be absent and only root can
        // refresh them.
        for (option, directory) in [("Dir::State::Lists", "lists"), ("Dir::Cache", ".")] {
            command.arg(format!(
                "-o{option}={}",
                scratch.path().join(directory).display()
            ));
        }
        quietly(command.args(args).current_dir(scratch.path()))
    };
    // An unrelated source that cannot be reached fails the update. The download then tells whether
    // that matters.
    let updated = apt_get(&["update"]);
    let mut downloaded = Err(anyhow::anyhow!("no package is named"));
    for package in packages {
        downloaded = apt_get(&["download", package]);
        if downloaded.is_ok() {
            break;
        }
    }
    if downloaded.is_err() {
        updated?;
    }
    downloaded?;
    let mut files = fs::read_dir(scratch.path())?
        .flatten()
        .map(|entry| entry.path());
    let archive = files
        .find(|path| path.extension().is_some_and(|extension| extension == "deb"))
        .context("no package came")?;
    quietly(
        Command::new("dpkg-deb")
            .arg("--extract")
            .arg(archive)
            .arg(root.join("debian")),
    )
}

/// Runs a command behind a spinner, and shows what it printed only if it fails.
pub fn quietly(command: &mut Command) -> Result<()> {
    let _spinner = crate::progress::Progress::new();
    let output = command.output()?;
    let said = [output.stdout, output.stderr].concat();
    anyhow::ensure!(
        output.status.success(),
        "{command:?} failed:\n{}",
        String::from_utf8_lossy(&said)
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_pinned_version_will_do() {
        let says =
            |version| format!(r#"version.BuildInfo{{Version:"v{version}", GoVersion:"go1.25"}}"#);
        for (version, will_do) in [("4.2.0", true), ("3.19.0", false), ("14.2.0", false)] {
            let package = "kubernetes-helm=4.2.0";
            assert_eq!(names_version_of(&says(version), package), will_do);
        }
    }
}
