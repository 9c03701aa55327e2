//! Each source's record of the tags that it has written.
//!
//! The leader keeps this in memory, and [`crate::status`] writes it to `status.copies` from time to
//! time. A record that is lost in between is recognised from the mirror.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use controller_kit::watch::Key;
use kuik_core::{ImageRef, api::failover::ImageCopy};
use parking_lot::Mutex;

use crate::source::Source;

/// One source's records, by the full name of the copy.
pub type CopyRecords = BTreeMap<String, ImageCopy>;

/// The records that this leader has changed. Clones share them.
#[derive(Clone, Default)]
pub struct Copies {
    by_source: Arc<Mutex<HashMap<Key, Changed>>>,
}

struct Changed {
    /// A new source of the same name starts without records.
    source_uid: Option<String>,
    records: CopyRecords,
}

impl Copies {
    /// Calls `read` with a source's latest records.
    pub fn read<T>(&self, source: &Source, read: impl FnOnce(&CopyRecords) -> T) -> T {
        match self.by_source.lock().get(&source.key) {
            Some(changed) if changed.source_uid == source.metadata.uid => read(&changed.records),
            _ => read(&source.status.copies),
        }
    }

    pub fn get(&self, source: &Source, name: &ImageRef) -> Option<ImageCopy> {
        self.read(source, |records| records.get(&name.to_string()).cloned())
    }

    pub fn change<T>(&self, source: &Source, change: impl FnOnce(&mut CopyRecords) -> T) -> T {
        let from_status = || Changed {
            source_uid: source.metadata.uid.clone(),
            records: source.status.copies.clone(),
        };
        let mut by_source = self.by_source.lock();
        let changed = by_source
            .entry(source.key.clone())
            .or_insert_with(from_status);
        if changed.source_uid != source.metadata.uid {
            *changed = from_status();
        }
        change(&mut changed.records)
    }

    pub fn forget(&self, source: &Key) {
        self.by_source.lock().remove(source);
    }

    /// The next leader starts from the statuses.
    pub fn clear(&self) {
        self.by_source.lock().clear();
    }
}
