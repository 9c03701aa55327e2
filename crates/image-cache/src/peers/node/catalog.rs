//! What the cache has written down of a repository's images: which digest each name stands for, and
//! who may have it. This outlives the cache, since it is on the CachedImages.

use std::{sync::Arc, time::Duration};

use cache_client::{cached_images, route::ImageFacts};
use controller_kit::{describe, memo::Memo};
use kuik_core::Repo;
use tokio::time::timeout;

pub const API_DEADLINE: Duration = Duration::from_secs(5);
/// This spares a list for each layer of a pull, and keeps no new image from being served for long.
const REUSE: Duration = Duration::from_secs(1);

/// The images that the cache serves or last did. This is absent if they could not be listed.
type Listing = Option<Arc<[ImageFacts]>>;

pub struct Catalog {
    client: kube::Client,
    listings: Memo<Repo, Listing>,
}

impl Catalog {
    pub fn new(client: kube::Client) -> Self {
        Self {
            client,
            listings: Memo::new(REUSE),
        }
    }

    pub async fn images_of(&self, repo: &Repo) -> Listing {
        let list = |_last| Box::pin(self.list(repo));
        self.listings.get(repo.clone(), |_| REUSE, list).await
    }

    async fn list(&self, repo: &Repo) -> Listing {
        let listing = cached_images::of_repository(&self.client, repo);
        // Without the list nothing is served to or from other nodes, and upstream is asked.
        let objects = match timeout(API_DEADLINE, listing).await {
            Ok(Ok(objects)) => objects?,
            Ok(Err(error)) => {
                tracing::warn!(%repo, "cannot list CachedImages: {}", describe(&error));
                return None;
            }
            Err(_) => {
                tracing::warn!(%repo, "cannot list CachedImages: the API server is too slow");
                return None;
            }
        };
        let images = objects.iter().filter_map(ImageFacts::of);
        let is_served =
            |facts: &ImageFacts| facts.image.repo() == repo && facts.served_digest.is_some();
        Some(images.filter(is_served).collect())
    }
}
