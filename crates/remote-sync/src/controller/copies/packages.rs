//! The stored copy of a package: its packed bytes, over as many Secrets as they need.
//!
//! The key `objects.jsonl.gz` of each has its part. The first is written last. Its key `digest` says
//! which package it is, and `parts` how many there are, if more than one.

use std::sync::Arc;

use anyhow::{Context, Error, Result};
use controller_kit::{secrets, watch::Key};
use kuik_core::Digest;
use tokio::task::spawn_blocking;

use super::{Copies, MAX_SECRET_BYTES, name_of};
use crate::package::Package;

/// More would weigh on etcd, since a resource has copies of several revisions.
const MAX_PARTS: usize = 8;
const DIGEST_KEY: &str = "digest";
const PARTS_KEY: &str = "parts";
const OBJECTS_KEY: &str = "objects.jsonl.gz";

impl Copies {
    /// Tells whether the package was not stored before. One that is too large has no copy.
    pub(super) async fn store_package(
        &self,
        owner: &Key,
        digest: &Digest,
        package: &Arc<Package>,
    ) -> Result<bool> {
        let names = part_names(owner, digest.as_str());
        if self.api.get_metadata_opt(&names[0]).await?.is_some() {
            return Ok(false);
        }
        let package = package.clone();
        let pack = move || package.pack(MAX_PARTS * MAX_SECRET_BYTES);
        let Some(packed) = spawn_blocking(pack).await? else {
            tracing::warn!(resource = %owner, "the package is too large for a stored copy");
            return Ok(true);
        };

        let parts: Vec<_> = packed.chunks(MAX_SECRET_BYTES).collect();
        for (index, part) in parts.iter().enumerate().rev() {
            let mut data = vec![(OBJECTS_KEY, part.to_vec())];
            if index == 0 {
                data.push((DIGEST_KEY, digest.as_str().into()));
            }
            if index == 0 && parts.len() > 1 {
                data.push((PARTS_KEY, parts.len().to_string().into()));
            }
            self.write(owner, &names[index], data).await?;
        }
        Ok(true)
    }

    pub async fn load_package(&self, owner: &Key, digest: &Digest) -> Result<Option<Package>> {
        let names = part_names(owner, digest.as_str());
        let mut first = self.api.get_opt(&names[0]).await?;
        if first.is_none() {
            first = self.api.get_opt(&unlabelled_name(owner)).await?;
        }
        let expected = Some(digest.as_str().as_bytes());
        let Some(first) = first.filter(|first| secrets::value(first, DIGEST_KEY) == expected)
        else {
            return Ok(None);
        };
        let count = match secrets::value(&first, PARTS_KEY) {
            Some(count) => str::from_utf8(count)?.parse()?,
            None => 1,
        };

        let mut parts = vec![first];
        for name in names.iter().take(count).skip(1) {
            parts.push(self.api.get(name).await?);
        }
        let mut packed = Vec::new();
        for part in parts {
            packed.extend(secrets::value(&part, OBJECTS_KEY).context("it has no objects")?);
        }
        let unpack = move || Package::unpack(&packed).map_err(Error::msg);
        spawn_blocking(unpack).await?.map(Some)
    }
}

/// The names of all the Secrets that a package's copy may have.
pub fn part_names(owner: &Key, digest: &str) -> [String; MAX_PARTS] {
    std::array::from_fn(|index| name_of("package", owner, &format!(" {digest} {index}")))
}

/// Earlier releases of kuik stored one package for each resource, under this name. It is read until
/// the next package has been stored.
pub fn unlabelled_name(owner: &Key) -> String {
    name_of("package", owner, "")
}
