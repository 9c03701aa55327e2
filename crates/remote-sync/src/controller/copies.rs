//! A stored copy of the package that each resource rolls out.
//!
//! With it, drift is still corrected when the controller restarts while the registry is down. It is
//! a Secret in the controller's namespace, since a package may hold Secrets. Its key `digest` says
//! which package it is, and `objects.jsonl.gz` is that package, packed.

use std::sync::Arc;

use anyhow::{Context, Error, Result};
use controller_kit::{Process, if_found, secrets, watch::Key};
use k8s_openapi::{ByteString, api::core::v1::Secret};
use kube::{
    Api,
    api::{DeleteParams, ObjectMeta, PostParams},
};
use kuik_core::{Digest, api::sync::OWNER_ANNOTATION, names};
use tokio::task::spawn_blocking;

use crate::package::Package;

/// A Secret holds at most 1 MiB.
const MAX_PACKED_BYTES: usize = 1_000_000;
const DIGEST_KEY: &str = "digest";
const OBJECTS_KEY: &str = "objects.jsonl.gz";

#[derive(Clone)]
pub struct Copies {
    api: Api<Secret>,
}

impl Copies {
    pub fn new(process: &Process) -> Self {
        Self {
            api: Api::namespaced(process.client.clone(), &process.namespace),
        }
    }

    /// Replaces a resource's copy, unless that has this digest already. A package that is too large
    /// has none.
    pub async fn store(&self, owner: &Key, digest: &Digest, package: Arc<Package>) -> Result<()> {
        let name = secret_name(owner);
        let stored = self.api.get_opt(&name).await?;
        if stored
            .as_ref()
            .is_some_and(|stored| is_copy_of(stored, digest))
        {
            return Ok(());
        }
        let Some(packed) = spawn_blocking(move || package.pack(MAX_PACKED_BYTES)).await? else {
            tracing::warn!(resource = %owner, "the package is too large for a stored copy");
            return Ok(self.discard(owner).await?);
        };

        let data = [
            (DIGEST_KEY.into(), ByteString(digest.as_str().into())),
            (OBJECTS_KEY.into(), ByteString(packed)),
        ];
        let secret = Secret {
            metadata: ObjectMeta {
                name: Some(name.clone()),
                annotations: Some([(OWNER_ANNOTATION.into(), owner.to_string())].into()),
                ..ObjectMeta::default()
            },
            data: Some(data.into()),
            ..Secret::default()
        };
        match stored {
            Some(_) => {
                self.api
                    .replace(&name, &PostParams::default(), &secret)
                    .await?
            }
            None => self.api.create(&PostParams::default(), &secret).await?,
        };
        Ok(())
    }

    pub async fn load(&self, owner: &Key, digest: &Digest) -> Result<Option<Package>> {
        let stored = self.api.get_opt(&secret_name(owner)).await?;
        let Some(stored) = stored.filter(|stored| is_copy_of(stored, digest)) else {
            return Ok(None);
        };
        let unpack = move || {
            let packed = secrets::value(&stored, OBJECTS_KEY).context("it has no objects")?;
            Package::unpack(packed).map_err(Error::msg)
        };
        spawn_blocking(unpack).await?.map(Some)
    }

    pub async fn discard(&self, owner: &Key) -> kube::Result<()> {
        let name = secret_name(owner);
        if_found(self.api.delete(&name, &DeleteParams::default()).await)?;
        Ok(())
    }
}

fn secret_name(owner: &Key) -> String {
    let prefix = format!("package-{}", owner.name());
    names::with_hash(&prefix, &owner.to_string(), names::MAX_LABEL_LEN)
}

fn is_copy_of(secret: &Secret, digest: &Digest) -> bool {
    secrets::value(secret, DIGEST_KEY) == Some(digest.as_str().as_bytes())
}
