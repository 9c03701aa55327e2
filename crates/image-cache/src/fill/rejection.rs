//! What a fill leaves for the next attempt when it has paid for manifests, and cannot store their
//! image. While a HEAD shows the same digest, that attempt needs no metered request to fail alike.

use kuik_core::{Digest, record::Record};

use super::FillError;

#[derive(Debug)]
pub enum Rejection {
    /// No room would help, since the content itself is at fault.
    Unusable { root: Digest, error: FillError },
    /// The store or its namespaces had no room for this record, which may change.
    NoRoom(Box<Record>),
}

impl Rejection {
    /// What `error` says of the content below `root`, if anything.
    pub fn of_content(root: &Digest, error: &FillError) -> Option<Self> {
        let is_unusable = matches!(error, FillError::NoPlatform { .. } | FillError::TooLarge(_));
        is_unusable.then(|| Self::Unusable {
            root: root.clone(),
            error: error.clone(),
        })
    }

    /// What `error` says of the room for `record`, if anything.
    pub fn of_room(record: &Record, error: &FillError) -> Option<Self> {
        let is_full = matches!(
            error,
            FillError::OverLimit(_) | FillError::NamespaceLimit(_)
        );
        is_full.then(|| Self::NoRoom(Box::new(record.clone())))
    }

    pub fn root(&self) -> &Digest {
        match self {
            Self::Unusable { root, .. } => root,
            Self::NoRoom(record) => &record.root,
        }
    }
}
