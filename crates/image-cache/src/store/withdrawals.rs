//! The files by which a withdrawal outlives its cluster. [`crate::holds`] says what is in them.

use std::{collections::HashMap, io};

use kuik_core::{Digest, record::Record};
use serde::{Serialize, de::DeserializeOwned};

use super::{
    Store,
    layout::{WITHDRAWALS, blob_key, short_hex},
};

/// The file of one cluster's withdrawal of one digest.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct WithdrawalKey {
    pub name: String,
}

impl WithdrawalKey {
    pub fn new(cluster: &str, digest: &Digest) -> Self {
        Self {
            name: format!("{}-{cluster}", short_hex(digest)),
        }
    }

    pub fn cluster(&self) -> &str {
        self.name.split_once('-').unwrap_or_default().1
    }

    fn path(&self) -> String {
        format!("{WITHDRAWALS}/{}", self.name)
    }
}

impl Store {
    /// Each file, with a version that changes whenever it is written.
    pub async fn withdrawals(&self) -> io::Result<HashMap<WithdrawalKey, String>> {
        let listed = self.backend.list(WITHDRAWALS).await?.into_iter();
        let versions = listed.map(|file| (WithdrawalKey { name: file.name }, file.version));
        Ok(versions.collect())
    }

    pub async fn read_withdrawal<T: DeserializeOwned>(
        &self,
        key: &WithdrawalKey,
    ) -> io::Result<Option<T>> {
        self.read_json(&key.path()).await
    }

    pub async fn write_withdrawal(
        &self,
        key: &WithdrawalKey,
        content: &impl Serialize,
    ) -> io::Result<()> {
        let json = serde_json::to_vec(content)?;
        self.backend.write(&key.path(), json.into()).await
    }

    pub async fn delete_withdrawal(&self, key: &WithdrawalKey) -> io::Result<()> {
        self.backend.delete(&key.path()).await
    }

    /// Whether the backend has a file for this digest, whatever the records say.
    pub async fn has_content(&self, digest: &Digest) -> io::Result<bool> {
        Ok(self.backend.size(&blob_key(digest)).await?.is_some())
    }

    /// Deletes now what was kept of those replaced images and failed fills that are `is_unwanted`.
    pub async fn drop_retired(&self, is_unwanted: impl Fn(&Record) -> bool) -> io::Result<()> {
        let content = self.end_grace_periods(|retired| is_unwanted(retired.record));
        self.sweep(content).await
    }
}
