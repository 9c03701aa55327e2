//! Finds out which whole images the node holds.
//!
//! A name in the runtime is not enough. containerd may discard each layer once it is unpacked, so
//! every file of an image is looked for at every scan.

use std::{collections::HashMap, io, sync::Arc, time::Duration};

use kuik_core::api::peer::KEEP_LAYERS;
use kuik_core::{Digest, ImageRef, Platform, rewrite::Proxy};
use node_runtime::cri::{self, Runtime};
use oci_serve::file::blocking;
use tokio::time::{sleep, timeout};

use super::{
    Holdings,
    content::read_manifest,
    holdings::{HeldImage, Inventory, Problem, meanings},
};
use crate::peers::{describe, node::LocalNode};

const INTERVAL: Duration = Duration::from_secs(10);
/// However often something changes, scans are at least this far apart.
const LEAST_PAUSE: Duration = Duration::from_secs(1);
/// Each takes a few labels on the ImagePeer.
const MAX_IMAGES: usize = 2000;

pub struct Scanner {
    pub local: Arc<LocalNode>,
    pub holdings: Arc<Holdings>,
    pub proxy: Proxy,
}

/// What the runtime has said.
#[derive(Default)]
struct Listing {
    /// Whether the names are those that the last inventory was made from.
    is_indexed: bool,
    names: Vec<(String, Digest)>,
    discards_layers: bool,
}

impl Scanner {
    /// Never returns.
    pub async fn run(self) {
        // While the runtime is away its files can still be served, so its last answer stands.
        let mut listing = Listing::default();
        loop {
            if let Some(platform) = self.local.platform() {
                let mut failure = None;
                match self.list().await {
                    Ok(latest) if latest.names == listing.names => {
                        listing.discards_layers = latest.discards_layers;
                    }
                    Ok(latest) => listing = latest,
                    Err(error) => failure = Some(error),
                }
                match self.scan(&listing, failure, &platform).await {
                    Ok(()) => listing.is_indexed = true,
                    Err(error) => tracing::warn!(%error, "cannot look at containerd's content"),
                }
                // Either a change or the time begins the next scan.
                let _ = timeout(INTERVAL, self.local.images_changed.notified()).await;
            }
            sleep(LEAST_PAUSE).await;
        }
    }

    async fn list(&self) -> Result<Listing, cri::Error> {
        let mut runtime = Runtime::connect(&self.local.socket).await?;
        Ok(Listing {
            is_indexed: false,
            names: runtime.names().await?,
            discards_layers: runtime.settings().await?.discards_layers,
        })
    }

    async fn scan(
        &self,
        listing: &Listing,
        failure: Option<cri::Error>,
        platform: &Platform,
    ) -> io::Result<()> {
        let earlier = self.holdings.inventory().unwrap_or_default();
        let mut described = HashMap::new();
        for (name, root) in &listing.names {
            if described.len() < MAX_IMAGES
                && !described.contains_key(root)
                && let Some(image) = meanings(name, &self.proxy).first()
            {
                let held = match earlier.images.get(root) {
                    Some(held) => Some(held.clone()),
                    None => self.describe(image, root, platform).await,
                };
                described.insert(root.clone(), held);
            }
        }

        let listed = described.len();
        let holdings = self.holdings.clone();
        let whole = blocking(move || {
            let is_whole = |held: &Arc<HeldImage>| {
                let mut files = held.content.iter().map(|digest| holdings.file(digest));
                files.all(|file| file.is_file())
            };
            let whole = described.into_values().flatten().filter(is_whole);
            Ok(whole.map(|held| (held.root.clone(), held)).collect())
        });
        let images: HashMap<_, _> = whole.await?;
        let lacking = listed - images.len();
        let problem = match failure {
            Some(error) => Some(Problem {
                reason: "RuntimeFailed",
                message: error.to_string(),
            }),
            None => self.problem(listing, lacking, listed),
        };
        if let Some(problem) = &problem
            && earlier.problem.as_ref() != Some(problem)
        {
            tracing::warn!("{}", problem.message);
        }

        // Most scans find nothing new, and a second inventory would double the memory for it.
        let is_unchanged = listing.is_indexed
            && problem == earlier.problem
            && images.len() == earlier.images.len()
            && images.keys().all(|root| earlier.images.contains_key(root));
        if !is_unchanged {
            let mut inventory = Inventory::new(images, &listing.names, &self.proxy);
            inventory.problem = problem;
            self.holdings.replace(inventory);
        }
        self.local.report_due.notify_one();
        Ok(())
    }

    async fn describe(
        &self,
        image: &ImageRef,
        root: &Digest,
        platform: &Platform,
    ) -> Option<Arc<HeldImage>> {
        let read = |digest: Digest| async move { read_manifest(&self.holdings, &digest).await };
        let manifest = read(root.clone()).await?;
        let platforms = std::slice::from_ref(platform);
        let log = |error: &_| tracing::debug!(%error, "{image} is not offered");
        let described = describe(image, manifest, platforms, read).await;
        let record = described.inspect_err(log).ok()?.record;
        if record.blobs.is_empty() {
            return None;
        }
        Some(Arc::new(HeldImage {
            root: root.clone(),
            content: record.content().map(|(digest, _)| digest.clone()).collect(),
        }))
    }

    /// containerd 2 does not tell its setting, so it is also inferred from the images.
    fn problem(&self, listing: &Listing, lacking: usize, listed: usize) -> Option<Problem> {
        let message = if listing.discards_layers {
            format!(
                "containerd discards layers, so this node cannot offer what it pulls; {KEEP_LAYERS}"
            )
        } else if lacking * 2 > listed {
            format!(
                "most of this node's images lack files in {}; {KEEP_LAYERS}, or correct \
                 --containerd-content-dir",
                self.holdings.directory.display()
            )
        } else {
            return None;
        };
        Some(Problem {
            reason: "LayersDiscarded",
            message,
        })
    }
}
