//! What manifests have been found to say, by their digests.
//!
//! A manifest never changes, and registries meter its GET. So work that looks at the same images
//! again and again asks by HEAD, and reads each manifest once.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use kuik_core::{Digest, Reference, Repo, content::ImageContent, expiring::ExpiringMap};
use parking_lot::Mutex;

use crate::{Error, Remote};

/// A summary that has not been asked for in this long is forgotten. This outlasts a weekly schedule.
const LIFETIME: Duration = Duration::from_secs(8 * 24 * 3600);

/// What is kept of one manifest.
pub struct Summary {
    /// Its digest and its platforms.
    pub content: ImageContent,
    /// The size of each of its own blobs.
    pub(crate) blob_sizes: BTreeMap<Digest, u64>,
}

/// A summary is kept for its repository alone, since any registry can announce any digest.
pub(crate) type Summaries = Mutex<ExpiringMap<(Repo, Digest), Arc<Summary>>>;

impl Remote {
    /// What `reference` stands for now. Only the first look at a digest sends a GET.
    pub async fn summary(&self, reference: &Reference) -> Result<Arc<Summary>, Error> {
        let summaries = &self.client.summaries;
        let key = (self.repo.clone(), self.digest(reference).await?);
        let known = summaries.lock().get(&key, Instant::now()).cloned();
        let summary = match known {
            Some(known) => known,
            None => {
                let manifest = self.manifest(&Reference::Digest(key.1.clone())).await?;
                Arc::new(Summary {
                    blob_sizes: manifest.blob_sizes(),
                    content: self.content(manifest).await?,
                })
            }
        };
        summaries
            .lock()
            .insert(key, summary.clone(), Instant::now(), LIFETIME);
        Ok(summary)
    }
}
