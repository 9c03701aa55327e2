//! Has the connections of one download give way to pods, unless a node waits for it.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use bytes::Bytes;
use kuik_core::ImageRef;
use oci_registry::{BlobBytes, Error};
use tokio::time::sleep;

use crate::fill::Background;

/// How often a paused download looks whether it may go on.
const PAUSE_POLL: Duration = Duration::from_millis(50);

pub struct Pacer {
    background: Arc<Background>,
    /// The image that the download was started for.
    image: ImageRef,
    /// Whether a node has asked for the blob, or for another of its image.
    is_urgent: AtomicBool,
}

impl Pacer {
    pub fn new(background: Arc<Background>, image: ImageRef) -> Self {
        Self {
            background,
            image,
            is_urgent: AtomicBool::new(false),
        }
    }

    pub fn make_urgent(&self) {
        self.is_urgent.store(true, Relaxed);
    }

    pub fn is_urgent(&self) -> bool {
        self.is_urgent.load(Relaxed)
    }

    /// Whether the download may take more of the link than one connection does.
    pub fn may_add_connections(&self) -> bool {
        self.is_urgent() || self.background.has_link_to_spare(&self.image)
    }

    /// Waits for as long as the download is to leave the link to pods.
    pub async fn pause(&self) {
        while self.must_pause() {
            sleep(PAUSE_POLL).await;
        }
    }

    /// The next chunk of one of the download's connections.
    pub async fn chunk(&self, bytes: &mut BlobBytes) -> Result<Option<Bytes>, Error> {
        if self.must_pause() {
            bytes.pause_for(self.pause()).await?;
        }
        let Some(chunk) = bytes.chunk().await? else {
            return Ok(None);
        };
        if self.is_urgent() {
            self.background.note_urgent_chunk();
        } else {
            let length = chunk.len() as u64;
            self.background.keep_to_limit(&self.image, length).await;
        }
        Ok(Some(chunk))
    }

    fn must_pause(&self) -> bool {
        !self.is_urgent() && self.background.must_pause(&self.image)
    }
}
