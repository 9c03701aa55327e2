//! Opens the store that `--store` names.

use std::{ffi::OsString, time::Duration};

use controller_kit::{Gate, Process};
use object_store::aws::AmazonS3Builder;
use tokio::time::sleep;

use crate::{
    flags::ControllerFlags,
    store::{Bucket, OpenError, Store},
};

/// The manifests put this before each key of the store's Secret. Without it, AWS's library would sign
/// the login at ECR with the bucket's keys, and send it to the bucket's endpoint.
const STORE_PREFIX: &str = "KUIK_S3_";

/// A lease in the bucket lasts this many times as long as the election's, since taking a living
/// replica for dead does more harm there.
const BUCKET_LEASE_FACTOR: u32 = 4;
const RETRY: Duration = Duration::from_secs(1);

/// While the backend cannot be reached, this waits, and the process is not ready.
pub async fn open_store(process: &Process, flags: &ControllerFlags) -> anyhow::Result<Store> {
    let gate = process.health.gate("store");
    let store = match flags.bucket() {
        Some(location) => Store::in_bucket(open_bucket(location, flags, &gate).await?),
        None => Store::on_disk(&flags.store)?,
    };
    while let Err(error) = store.verify_contents().await {
        gate.close(error.to_string());
        sleep(RETRY).await;
    }
    gate.open();
    Ok(store)
}

async fn open_bucket(
    location: &str,
    flags: &ControllerFlags,
    gate: &Gate,
) -> anyhow::Result<Bucket> {
    let authorities = flags.registries.config()?.tls.authorities;
    let lease_duration = flags.common.lease.lease_duration * BUCKET_LEASE_FACTOR;
    let bucket = Bucket::new(
        bucket_settings(std::env::vars_os()),
        location,
        &authorities,
        lease_duration,
    )?;
    loop {
        match bucket.check_format().await {
            Ok(()) => return Ok(bucket),
            Err(OpenError::Foreign(error)) => return Err(error),
            Err(OpenError::Unavailable(error)) => gate.close(error.to_string()),
        }
        sleep(RETRY).await;
    }
}

/// The usual `AWS_*` variables, and over them those with [`STORE_PREFIX`] before their names.
fn bucket_settings(variables: impl Iterator<Item = (OsString, OsString)>) -> AmazonS3Builder {
    let mut builder = AmazonS3Builder::from_env();
    for (name, value) in variables {
        let name = name
            .to_str()
            .and_then(|name| name.strip_prefix(STORE_PREFIX));
        if let Some(name) = name.filter(|name| name.starts_with("AWS_"))
            && let Ok(key) = name.to_ascii_lowercase().parse()
        {
            builder = builder.with_config(key, value.to_string_lossy());
        }
    }
    builder
}
