//! Reads a package that is named on the command line.

use std::{
    fs::File,
    path::{Path, PathBuf},
};

use anyhow::{Context, Error, Result, anyhow, bail};
use kuik_core::{bounded::Limit, is_loopback_host};
use oci_registry::{Client, Keyring};
use registry_access::RegistryFlags;

use crate::package::{self, Files, Package};

const MAX_DOCKER_CONFIG: Limit = Limit::mebibytes(1);

/// `source` is a directory, or an image that is pulled with Docker's logins.
pub async fn package(source: &str, registries: &RegistryFlags) -> Result<Package> {
    let path = Path::new(source);
    if path.is_dir() {
        let files = Files::of_directory(path).map_err(Error::msg)?;
        return Package::parse(files).map_err(Error::msg);
    }
    if source.starts_with(['.', '/']) {
        bail!("{source} is not a directory");
    }

    let image = package::parse_reference(source)
        .map_err(|why| anyhow!("{source:?} is no directory, and no image: {why}"))?;
    let keyring = docker_keyring().context("cannot use Docker's config.json")?;
    let config = oci_registry::Config {
        allow_http: is_loopback_host(image.repo().registry()),
        ..registries.config()?
    };
    let remote = Client::new(config)?.remote(image.repo(), keyring.lookup(image.repo()));
    Ok(package::pull(&remote, &image.reference()).await?)
}

/// The logins in Docker's config.json. There may be no such file, or no logins in it.
fn docker_keyring() -> Result<Keyring> {
    let mut keyring = Keyring::default();
    if let Some(directory) = docker_directory()
        && let Ok(file) = File::open(directory.join("config.json"))
    {
        let config = MAX_DOCKER_CONFIG.read(file)?;
        if String::from_utf8_lossy(&config).contains("\"auths\"") {
            keyring.add(&config)?;
        }
    }
    Ok(keyring)
}

fn docker_directory() -> Option<PathBuf> {
    match std::env::var_os("DOCKER_CONFIG") {
        Some(directory) => Some(directory.into()),
        None => Some(std::env::home_dir()?.join(".docker")),
    }
}
