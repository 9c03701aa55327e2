//! Listing tags, once for all ImageRepositories that would see the same.

use std::sync::Arc;

use controller_kit::{KeyedSemaphore, WeakMap};
use jiff::Timestamp;

use super::{
    AT_ONCE_PER_REGISTRY,
    access::{Access, Connection},
};
use crate::tags::{Builder, Tags};

#[derive(Clone)]
pub struct Scan {
    pub started: Timestamp,
    pub tags: Tags,
}

/// The last scan under one [`Access`]. It is locked while the next one runs, and lives as long as
/// someone holds it.
pub type Slot = Arc<tokio::sync::Mutex<Option<Scan>>>;

pub struct Scanner {
    slots: WeakMap<Access, tokio::sync::Mutex<Option<Scan>>>,
    per_registry: KeyedSemaphore<String>,
}

impl Default for Scanner {
    fn default() -> Self {
        Self {
            slots: WeakMap::default(),
            per_registry: KeyedSemaphore::new(AT_ONCE_PER_REGISTRY),
        }
    }
}

impl Scanner {
    /// A scan that began after `since`: someone else's if there is one, or else a new one.
    pub async fn scan(
        &self,
        connection: Connection,
        since: Timestamp,
    ) -> Result<(Scan, Slot), oci_registry::Error> {
        let Connection { access, remote } = connection;
        let slot = self.slots.get_or_make(access, Default::default);
        let mut last = slot.lock().await;
        if let Some(scan) = &*last
            && scan.started > since
        {
            return Ok((scan.clone(), slot.clone()));
        }

        let _permit = self
            .per_registry
            .acquire(remote.repo().registry().into())
            .await;
        let started = Timestamp::now();
        let mut builder = Builder::default();
        // This is boxed, so that the many scans which wait for their turn stay small.
        Box::pin(remote.tags(|tag| builder.push(tag))).await?;
        let mut tags = builder.finish();
        // An unchanged list keeps its allocation, which others still share.
        if let Some(previous) = last.take()
            && previous.tags == tags
        {
            tags = previous.tags;
        }
        let scan = Scan { started, tags };
        *last = Some(scan.clone());
        Ok((scan, slot.clone()))
    }
}
