//! Reads and writes a source's [copies](crate::copies), for one repository.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use kuik_core::{ImageRef, Repo, api::failover::ImageCopy};

use super::{
    Progress,
    error::FillError,
    ownership::{self, MAX_RECORDS},
};
use crate::{
    copies::CopyRecords,
    source::{Source, Sources},
};

pub struct Records<'a> {
    pub sources: &'a Sources,
    pub progress: &'a Progress,
    /// The source as it was when the pass began.
    pub source: &'a Source,
    pub repo: &'a Repo,
}

/// The repositories in which a source has written something.
pub fn repositories_of(records: &CopyRecords) -> BTreeSet<Repo> {
    records
        .keys()
        .filter_map(|name| Some(name.parse::<ImageRef>().ok()?.repo().clone()))
        .collect()
}

impl Records<'_> {
    /// The source as it is now, unless it has been deleted.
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
        self.progress.copies.get(self.source, name)
    }

    /// Those of this repository.
    pub fn all(&self) -> BTreeMap<ImageRef, ImageCopy> {
        self.progress.copies.read(self.source, |all| {
            let mut records = BTreeMap::new();
            for (name, record) in all {
                if name.starts_with(self.repo.as_str())
                    && let Ok(name) = name.parse::<ImageRef>()
                    && name.repo() == self.repo
                {
                    records.insert(name, record.clone());
                }
            }
            records
        })
    }

    /// Stores a record. At the limit, an unused one makes room.
    pub fn set(&self, name: &ImageRef, record: &ImageCopy) -> Result<(), FillError> {
        if self.get(name).as_ref() == Some(record) {
            return Ok(());
        }
        self.change(|records| {
            let name = name.to_string();
            if !records.contains_key(&name) && records.len() >= MAX_RECORDS {
                let Some(unused) = ownership::least_needed(records).cloned() else {
                    return Err(FillError::Limit(format!(
                        "the source has {MAX_RECORDS} copies in use, which is the limit; split its lists"
                    )));
                };
                records.remove(&unused);
            }
            records.insert(name, record.clone());
            Ok(())
        })?
    }

    pub fn forget(&self, name: &ImageRef) -> Result<(), FillError> {
        self.change(|records| drop(records.remove(&name.to_string())))
    }

    fn change<T>(&self, change: impl FnOnce(&mut CopyRecords) -> T) -> Result<T, FillError> {
        let source = self.latest().ok_or(FillError::SourceDeleted)?;
        let outcome = self.progress.copies.change(&source, change);
        self.progress.report_soon(&source);
        Ok(outcome)
    }
}
