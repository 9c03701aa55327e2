//! The whole images that the node holds, and the layers that it has just pulled.

use std::{
    collections::{BTreeSet, HashMap},
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant},
};

use kuik_core::{
    Digest, ImageRef, Reference, Repo,
    api::peer::NameHash,
    expiring::ExpiringMap,
    rewrite::{self, Proxy},
};
use node_runtime::containerd::content_file;
use parking_lot::{Mutex, RwLock};
use withdrawals::Withdrawals;

use crate::peers::protocol::Sharing;

/// By then the layer's image is whole, or its pull has failed.
const FRESH_FOR: Duration = Duration::from_secs(600);

pub struct Holdings {
    /// containerd's content store.
    pub directory: PathBuf,
    /// What these cover is offered to nobody.
    pub withdrawals: Withdrawals,
    /// This is absent until the runtime has been asked once.
    inventory: RwLock<Option<Arc<Inventory>>>,
    /// The layers of a rollout. Their image may not be whole yet, nor its CachedImage ready.
    fresh: Mutex<ExpiringMap<(Repo, Digest), Sharing>>,
}

/// One image of which every file is there, for this node's platform.
pub struct HeldImage {
    pub root: Digest,
    /// Its manifests and blobs.
    pub content: Box<[Digest]>,
}

/// The node's images as of one look.
#[derive(Default)]
pub struct Inventory {
    pub images: HashMap<Digest, Arc<HeldImage>>,
    /// Why the node cannot offer what it pulls.
    pub problem: Option<Problem>,
    by_repo: HashMap<Repo, Vec<Arc<HeldImage>>>,
    tags: HashMap<ImageRef, Digest>,
}

#[derive(Clone, PartialEq)]
pub struct Problem {
    pub reason: &'static str,
    pub message: String,
}

impl Holdings {
    pub fn new(directory: PathBuf) -> Self {
        Self {
            directory,
            withdrawals: Withdrawals::default(),
            inventory: RwLock::default(),
            fresh: Mutex::default(),
        }
    }

    pub fn file(&self, digest: &Digest) -> PathBuf {
        content_file(&self.directory, digest)
    }

    pub fn inventory(&self) -> Option<Arc<Inventory>> {
        self.inventory.read().clone()
    }

    /// Whether the node can offer what it pulls.
    pub fn keeps_layers(&self) -> bool {
        let inventory = self.inventory();
        inventory.is_some_and(|inventory| inventory.problem.is_none())
    }

    pub fn replace(&self, inventory: Inventory) {
        *self.inventory.write() = Some(Arc::new(inventory));
    }

    pub fn add_fresh(&self, repo: Repo, digest: Digest, sharing: Sharing) {
        let mut fresh = self.fresh.lock();
        fresh.insert((repo, digest), sharing, Instant::now(), FRESH_FOR);
    }

    /// Nothing tells which image such a layer is of, so a withdrawal ends the sharing of them all.
    pub fn forget_fresh(&self) {
        *self.fresh.lock() = ExpiringMap::default();
    }

    /// Whom a layer may be passed on to, if it has just been pulled.
    pub fn sharing_of(&self, repo: &Repo, digest: &Digest) -> Option<Sharing> {
        let key = (repo.clone(), digest.clone());
        self.fresh.lock().get(&key, Instant::now()).cloned()
    }

    /// The roots of the whole images of `repo` that have this manifest or blob.
    pub fn roots_with(&self, repo: &Repo, digest: &Digest) -> Vec<Digest> {
        let inventory = self.inventory().unwrap_or_default();
        let images = inventory.by_repo.get(repo).into_iter().flatten();
        images
            .filter(|image| image.content.contains(digest) && !self.is_withdrawn(image))
            .map(|image| image.root.clone())
            .collect()
    }

    fn is_withdrawn(&self, image: &HeldImage) -> bool {
        let mut content = image.content.iter();
        self.withdrawals.of_digest(&image.root).is_some()
            || content.any(|digest| self.withdrawals.of_child(digest).is_some())
    }

    pub fn digest_of_tag(&self, image: &ImageRef) -> Option<Digest> {
        self.inventory()?.tags.get(image).cloned()
    }
}

impl Inventory {
    /// `names` are the runtime's, with what each stands for. Those of an image that is not among
    /// `images` are left out.
    pub fn new(
        images: HashMap<Digest, Arc<HeldImage>>,
        names: &[(String, Digest)],
        proxy: &Proxy,
    ) -> Self {
        let mut inventory = Self::default();
        for (name, root) in names {
            let Some(held) = images.get(root) else {
                continue;
            };
            for image in meanings(name, proxy) {
                let of_repo = inventory.by_repo.entry(image.repo().clone()).or_default();
                if !of_repo.iter().any(|other| other.root == *root) {
                    of_repo.push(held.clone());
                }
                // What the node has pulled itself comes before what the cache has told it.
                let is_own_pull = proxy.strip(name).is_none();
                if image.digest().is_none() && (is_own_pull || !inventory.tags.contains_key(&image))
                {
                    inventory.tags.insert(image, root.clone());
                }
            }
        }
        Self {
            images,
            ..inventory
        }
    }

    /// Every name under which the node offers an image.
    pub fn names(&self) -> BTreeSet<NameHash> {
        let mut names: BTreeSet<_> = self.tags.keys().map(NameHash::of).collect();
        for (repo, images) in &self.by_repo {
            for image in images {
                let pinned = repo.image(Reference::Digest(image.root.clone()));
                names.insert(NameHash::of(&pinned));
            }
        }
        names
    }
}

/// The images that one of the runtime's names can stand for.
pub fn meanings(name: &str, proxy: &Proxy) -> Vec<ImageRef> {
    let Ok(image) = name.parse::<ImageRef>() else {
        return Vec::new();
    };
    if proxy.strip(name).is_none() {
        return vec![image.pulled()];
    }
    let repos = rewrite::repositories(image.repo().path());
    let in_repo = |repo: &Repo| repo.image(image.reference());
    repos.iter().map(in_repo).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rewritten_name_is_offered_as_its_original_unless_the_node_has_pulled_that_too() {
        let held = |seed: &str| {
            let root = Digest::of(seed);
            let content = [root.clone()].into();
            (root.clone(), Arc::new(HeldImage { root, content }))
        };
        let names = [
            ("r.example/app:1".into(), Digest::of("own")),
            (
                "localhost:7439/r.example/app:1".into(),
                Digest::of("cached"),
            ),
            ("localhost:7439/nginx:1".into(), Digest::of("cached")),
            ("r.example/app:2".into(), Digest::of("incomplete")),
        ];
        let images = [held("own"), held("cached")].into();
        let holdings = Holdings::new(PathBuf::new());
        holdings.replace(Inventory::new(images, &names, &Proxy::new(7439)));

        let digest_of = |image: &str| holdings.digest_of_tag(&image.parse().unwrap());
        assert_eq!(digest_of("r.example/app:1"), Some(Digest::of("own")));
        assert_eq!(digest_of("nginx:1"), Some(Digest::of("cached")));
        assert_eq!(digest_of("r.example/app:2"), None);
        // There are two tags, and three pairs of a repository and a digest.
        assert_eq!(holdings.inventory().unwrap().names().len(), 5);
    }
}
