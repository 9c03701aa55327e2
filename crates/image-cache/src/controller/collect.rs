//! Garbage collection, which runs on every replica while it serves.

use std::{collections::HashSet, sync::Arc, time::Duration};

use kuik_core::ImageRef;

use super::State;
use crate::{store::blocking, usage::Use};

/// Removes images that nothing has named for a whole interval, and then content that no image needs.
///
/// Such images are left when a finalizer is removed by hand, `sourceImage` is edited, or a client asks for a platform
/// that is not cached.
pub async fn periodically(state: Arc<State>, interval: Duration) {
    let mut suspects = HashSet::new();
    state.synced().await;
    loop {
        tokio::time::sleep(interval).await;
        let is_named = |image: &ImageRef| state.is_used(&Use::Image(image.clone()));
        state.filler.retain(is_named);
        let unnamed: HashSet<_> = state.store.images().into_iter().filter(|image| !is_named(image)).collect();
        let doomed: Vec<_> = unnamed.intersection(&suspects).cloned().collect();
        suspects = unnamed;

        let (store, removed) = (state.store.clone(), state.counters.removed.clone());
        let collect = move || {
            for image in &doomed {
                removed.inc_by(store.remove(image)?.into());
            }
            store.collect(interval)
        };
        if let Err(error) = blocking(collect).await {
            tracing::warn!(%error, "garbage collection failed");
        }
    }
}
