//! Reads and writes `status.copies`, for one repository.
//!
//! Each write is a merge patch of one entry. So the passes of different repositories need no
//! condition, and never conflict.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use controller_kit::{Process, describe, write};
use kuik_core::{ImageRef, Repo, api::failover::ImageCopy};
use serde_json::{Value, json};

use super::{
    error::FillError,
    ownership::{self, MAX_RECORDS},
};
use crate::source::{Source, Sources};

pub struct Records<'a> {
    process: &'a Process,
    sources: &'a Sources,
    /// The source as it was when the pass began.
    pub source: &'a Source,
    pub repo: &'a Repo,
}

/// The repositories in which a source has written something.
pub fn repositories_of(source: &Source) -> BTreeSet<Repo> {
    let names = source.status.copies.keys();
    names
        .filter_map(|name| Some(name.parse::<ImageRef>().ok()?.repo().clone()))
        .collect()
}

impl<'a> Records<'a> {
    pub fn new(
        process: &'a Process,
        sources: &'a Sources,
        source: &'a Source,
        repo: &'a Repo,
    ) -> Self {
        Self {
            process,
            sources,
            source,
            repo,
        }
    }

    /// The source with every write so far, unless it has been deleted.
    fn latest(&self) -> Option<Arc<Source>> {
        let latest = self.sources.get(&self.source.key)?;
        (latest.metadata.uid == self.source.metadata.uid).then_some(latest)
    }

    /// Whether the source has been neither edited nor deleted since the pass began.
    pub fn is_spec_current(&self) -> bool {
        self.latest()
            .is_some_and(|latest| latest.version() == self.source.version())
    }

    pub fn get(&self, name: &ImageRef) -> Option<ImageCopy> {
        self.latest()?.status.copies.get(&name.to_string()).cloned()
    }

    /// Those of this repository.
    pub fn all(&self) -> BTreeMap<ImageRef, ImageCopy> {
        let Some(source) = self.latest() else {
            return BTreeMap::new();
        };
        let mut records = BTreeMap::new();
        for (name, record) in &source.status.copies {
            if name.starts_with(self.repo.as_str())
                && let Ok(name) = name.parse::<ImageRef>()
                && name.repo() == self.repo
            {
                records.insert(name, record.clone());
            }
        }
        records
    }

    /// Stores a record, unless it is stored already. At the limit, an unused one makes room.
    pub async fn set(&self, name: &ImageRef, record: &ImageCopy) -> Result<(), FillError> {
        let gone = || FillError::Status("the source has been deleted".into());
        let source = self.latest().ok_or_else(gone)?;
        let stored = &source.status.copies;
        let name = name.to_string();
        let old = json!(stored.get(&name));
        let new = json!(record);
        if old == new {
            return Ok(());
        }

        let mut changes = json!({name: write::difference(&old, new)});
        if old.is_null() && stored.len() >= MAX_RECORDS {
            let Some(unused) = ownership::least_needed(stored) else {
                return Err(FillError::Limit(format!(
                    "the source has {MAX_RECORDS} copies in use, which is the limit; split its lists"
                )));
            };
            changes[unused] = Value::Null;
        }
        self.patch(changes).await
    }

    pub async fn forget(&self, name: &ImageRef) -> Result<(), FillError> {
        self.patch(json!({name.to_string(): null})).await
    }

    async fn patch(&self, changes: Value) -> Result<(), FillError> {
        // With the UID, the patch cannot reach a new source of the same name.
        let patch = json!({
            "metadata": {"uid": self.source.metadata.uid},
            "status": {"copies": changes},
        });
        let patching = self
            .sources
            .patch_status(self.process, &self.source.key, patch);
        patching
            .await
            .map_err(|error| FillError::Status(describe(&error)))
    }
}
