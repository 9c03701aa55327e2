//! Which images need each digest, and which of them have shown that they may have it.
//!
//! Anyone can write a manifest that names the digest of someone else's layer. So an image gives
//! access to a blob only once it has *proven* that blob: its own upstream has sent it, or is
//! trusted to have it.

use std::{
    collections::{HashMap, HashSet},
    hash::Hash,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicI64, Ordering::Relaxed},
    },
};

use derive_more::Deref;
use jiff::Timestamp;
use kuik_core::{
    Digest, ImageRef, Repo,
    record::{Record, Visibility},
};
use parking_lot::RwLock;

/// The pinned images, by each digest that they name. Clones share the index.
#[derive(Clone, Default)]
pub struct DigestIndex {
    tables: Arc<RwLock<Tables>>,
}

#[derive(Default)]
struct Tables {
    /// Each list has the oldest image first.
    by_digest: HashMap<Digest, Vec<Arc<IndexedImage>>>,
    /// One name can have a stored image, a fill, and images in their grace period.
    by_name: HashMap<ImageRef, Vec<Arc<IndexedImage>>>,
    images_per_repo: HashMap<Repo, usize>,
    /// The names whose room must be counted again.
    changed: HashSet<ImageRef>,
}

impl Tables {
    fn images_with(&self, digest: &Digest) -> std::slice::Iter<'_, Arc<IndexedImage>> {
        self.by_digest
            .get(digest)
            .map_or(&[][..], Vec::as_slice)
            .iter()
    }
}

/// An image's record, with what has happened to it in this process.
#[derive(Deref)]
pub struct IndexedImage {
    #[deref]
    record: Record,
    proven: RwLock<Proven>,
    /// Whether room is kept for the blobs that are still to come.
    has_room_reserved: AtomicBool,
    /// When this replica last served it, in milliseconds since 1970.
    pulled_at: AtomicI64,
    /// Whether this replica has served it since its content was last checked.
    is_pulled_since_check: AtomicBool,
}

/// The blobs that an image has proven.
enum Proven {
    Only(HashSet<Digest>),
    All,
}

/// Keeps an image in the index until it is dropped. Meanwhile its repository serves it, and this
/// process does not collect its content.
#[derive(Deref)]
pub struct PinnedImage {
    #[deref]
    indexed: Arc<IndexedImage>,
    index: DigestIndex,
}

/// What a digest is to an image.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Manifest,
    Blob,
    /// The manifest of a platform that is not cached.
    Skipped,
}

/// Whether bytes that came for one image may be given to another. The surest answer is the least.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Trust {
    Yes,
    /// Only if the other's repository has them too, which their registry must be asked.
    IfListed,
    No,
}

impl IndexedImage {
    fn has(&self, role: Role, digest: &Digest) -> bool {
        match role {
            Role::Manifest => self.manifests.contains_key(digest),
            Role::Blob => self.blobs.contains_key(digest),
            Role::Skipped => self.skipped.contains_key(digest),
        }
    }

    /// Whether the digest is one of its blobs or manifests.
    pub fn needs(&self, digest: &Digest) -> bool {
        self.size_of(digest).is_some()
    }

    /// The size of one of its blobs or manifests.
    pub fn size_of(&self, digest: &Digest) -> Option<u64> {
        match self.blobs.get(digest) {
            Some(size) => Some(*size),
            None => Some(self.manifests.get(digest)?.size),
        }
    }

    pub fn has_proven(&self, digest: &Digest) -> bool {
        match &*self.proven.read() {
            Proven::All => true,
            // A manifest is proven by having been fetched.
            Proven::Only(blobs) => blobs.contains(digest) || self.manifests.contains_key(digest),
        }
    }

    /// Whether it has proven every one of its blobs.
    pub fn has_all_blobs(&self) -> bool {
        self.blobs.keys().all(|digest| self.has_proven(digest))
    }

    pub fn prove(&self, digest: &Digest) {
        if let Proven::Only(blobs) = &mut *self.proven.write() {
            blobs.insert(digest.clone());
        }
    }

    /// Takes over what `other` has proven, if that came from the same place.
    pub fn prove_like(&self, other: &Self) {
        if self.source == other.source && self.node_copy == other.node_copy {
            let proven = other.blobs.keys().filter(|blob| other.has_proven(blob));
            proven.for_each(|blob| self.prove(blob));
        }
    }

    pub fn prove_all(&self) {
        *self.proven.write() = Proven::All;
    }

    /// Whether what came for this image may go to an image of `repo`.
    pub fn trusts(&self, repo: &Repo) -> Trust {
        // What a node has sent may never have been in the repository that it is named after.
        let is_from_there = self.origin() == repo && self.node_copy.is_none();
        if self.visibility == Visibility::Public || is_from_there {
            Trust::Yes
        } else if self.origin().registry() == repo.registry() {
            Trust::IfListed
        } else {
            Trust::No
        }
    }

    /// Counts the blobs that are still to come in its [footprint](Self::footprint).
    pub fn reserve_room(&self) {
        self.has_room_reserved.store(true, Relaxed);
    }

    pub fn release_room(&self) {
        self.has_room_reserved.store(false, Relaxed);
    }

    /// Whether it has been stored whole, after which its footprint no longer changes.
    pub fn is_complete(&self) -> bool {
        matches!(*self.proven.read(), Proven::All)
    }

    /// Whether a fill or an import of this process is bringing its blobs.
    pub fn is_being_filled(&self) -> bool {
        self.has_room_reserved.load(Relaxed) && !self.is_complete()
    }

    /// Whether it has been stored whole, or has all its content and is about to be.
    pub fn is_whole(&self) -> bool {
        self.is_complete() || (self.is_being_filled() && self.has_all_blobs())
    }

    /// The content that takes room, or is about to.
    pub fn footprint(&self) -> impl Iterator<Item = (&Digest, u64)> {
        let is_reserved = self.has_room_reserved.load(Relaxed);
        self.content()
            .filter(move |(digest, _)| is_reserved || self.has_proven(digest))
    }

    pub fn mark_as_pulled(&self) {
        self.pulled_at
            .store(Timestamp::now().as_millisecond(), Relaxed);
        self.is_pulled_since_check.store(true, Relaxed);
    }

    /// Whether it has been pulled since the last call.
    pub fn take_is_pulled(&self) -> bool {
        self.is_pulled_since_check.swap(false, Relaxed)
    }

    /// When this replica last served it.
    pub fn pulled_at(&self) -> Timestamp {
        Timestamp::from_millisecond(self.pulled_at.load(Relaxed)).unwrap_or_default()
    }

    /// Every digest that it is indexed under.
    fn digests(&self) -> impl Iterator<Item = &Digest> {
        let content = self.content().map(|(digest, _)| digest);
        content.chain(self.skipped.keys())
    }
}

impl DigestIndex {
    /// Adds an image, which has proven none of its blobs yet.
    pub fn pin(&self, record: Record) -> Arc<PinnedImage> {
        let indexed = Arc::new(IndexedImage {
            record,
            proven: RwLock::new(Proven::Only(HashSet::new())),
            has_room_reserved: AtomicBool::new(false),
            pulled_at: AtomicI64::new(0),
            is_pulled_since_check: AtomicBool::new(false),
        });
        let mut tables = self.tables.write();
        let repo = indexed.image.repo().clone();
        *tables.images_per_repo.entry(repo).or_default() += 1;
        add_to(&mut tables.by_name, &indexed.image, &indexed);
        for digest in indexed.digests() {
            add_to(&mut tables.by_digest, digest, &indexed);
        }
        tables.changed.insert(indexed.image.clone());
        Arc::new(PinnedImage {
            indexed,
            index: self.clone(),
        })
    }

    fn unpin(&self, indexed: &Arc<IndexedImage>) {
        let mut tables = self.tables.write();
        let repo = indexed.image.repo();
        if let Some(count) = tables.images_per_repo.get_mut(repo) {
            *count -= 1;
            if *count == 0 {
                tables.images_per_repo.remove(repo);
            }
        }
        remove_from(&mut tables.by_name, &indexed.image, indexed);
        for digest in indexed.digests() {
            remove_from(&mut tables.by_digest, digest, indexed);
        }
        tables.changed.insert(indexed.image.clone());
    }

    /// Notes that an image takes other room than before, or has gained or lost a user.
    pub fn mark_as_changed(&self, image: &ImageRef) {
        let mut tables = self.tables.write();
        if tables.by_name.contains_key(image) {
            tables.changed.insert(image.clone());
        }
    }

    /// The names that have changed since the last call. Only one part may call this.
    pub fn take_changed(&self) -> HashSet<ImageRef> {
        std::mem::take(&mut self.tables.write().changed)
    }

    /// Every image that is pinned under this name.
    pub fn named(&self, image: &ImageRef) -> Vec<Arc<IndexedImage>> {
        self.tables
            .read()
            .by_name
            .get(image)
            .cloned()
            .unwrap_or_default()
    }

    /// Whether any image belongs to this repository.
    pub fn has_repo(&self, repo: &Repo) -> bool {
        self.tables.read().images_per_repo.contains_key(repo)
    }

    /// Whether any image needs this content.
    pub fn needs(&self, digest: &Digest) -> bool {
        let tables = self.tables.read();
        tables.images_with(digest).any(|image| image.needs(digest))
    }

    /// The images that need this content.
    pub fn needing(&self, digest: &Digest) -> Vec<Arc<IndexedImage>> {
        let tables = self.tables.read();
        let owners = tables.images_with(digest);
        owners
            .filter(|image| image.needs(digest))
            .cloned()
            .collect()
    }

    /// Whether an image that [is whole](IndexedImage::is_whole) needs this content.
    pub fn is_in_whole_image(&self, digest: &Digest) -> bool {
        let tables = self.tables.read();
        let mut owners = tables.images_with(digest);
        owners.any(|image| image.needs(digest) && image.is_whole())
    }

    /// The images that have this digest in any role.
    pub fn naming(&self, digest: &Digest) -> Vec<Arc<IndexedImage>> {
        self.tables.read().images_with(digest).cloned().collect()
    }

    /// The image under which `repo` serves a digest. One that has proven the digest is preferred,
    /// then a public one, and then one that upstream has shown.
    pub fn find(&self, repo: &Repo, role: Role, digest: &Digest) -> Option<Arc<IndexedImage>> {
        self.find_among(repo, role, digest, |_| true)
    }

    /// Like [`Self::find`], among the images that are `is_eligible`.
    pub fn find_among(
        &self,
        repo: &Repo,
        role: Role,
        digest: &Digest,
        is_eligible: impl Fn(&Record) -> bool,
    ) -> Option<Arc<IndexedImage>> {
        let tables = self.tables.read();
        tables
            .images_with(digest)
            .filter(|indexed| indexed.image.repo() == repo && indexed.has(role, digest))
            .filter(|indexed| is_eligible(indexed))
            .min_by_key(|indexed| {
                let is_unproven = !indexed.has_proven(digest);
                (is_unproven, indexed.visibility, indexed.is_unconfirmed())
            })
            .cloned()
    }

    /// The images of `repo` that have this manifest, the newest first.
    pub fn with_manifest(&self, repo: &Repo, digest: &Digest) -> Vec<Arc<IndexedImage>> {
        let tables = self.tables.read();
        tables
            .images_with(digest)
            .rev()
            .filter(|indexed| indexed.image.repo() == repo && indexed.has(Role::Manifest, digest))
            .cloned()
            .collect()
    }

    /// The images of `repo` that have proven some content.
    pub fn owners(&self, repo: &Repo, digest: &Digest) -> Vec<Arc<IndexedImage>> {
        let is_owner = |image: &&Arc<IndexedImage>| {
            image.image.repo() == repo && image.needs(digest) && image.has_proven(digest)
        };
        let tables = self.tables.read();
        tables
            .images_with(digest)
            .filter(is_owner)
            .cloned()
            .collect()
    }

    /// Whether the stored copy of a blob may go to an image of `repo`.
    pub fn trust(&self, digest: &Digest, repo: &Repo) -> Trust {
        let tables = self.tables.read();
        let mut surest = Trust::No;
        for owner in tables.images_with(digest) {
            if owner.needs(digest) && owner.has_proven(digest) {
                surest = surest.min(owner.trusts(repo));
            }
            // A base layer can have thousands of owners.
            if surest == Trust::Yes {
                break;
            }
        }
        surest
    }

    /// Every image that is pinned, stored or not.
    pub fn images(&self) -> Vec<Arc<IndexedImage>> {
        let tables = self.tables.read();
        tables.by_name.values().flatten().cloned().collect()
    }
}

fn add_to<K: Clone + Eq + Hash>(
    table: &mut HashMap<K, Vec<Arc<IndexedImage>>>,
    key: &K,
    indexed: &Arc<IndexedImage>,
) {
    // Most keys have one image, and a list would otherwise start with room for four.
    let images = table
        .entry(key.clone())
        .or_insert_with(|| Vec::with_capacity(1));
    images.push(indexed.clone());
}

fn remove_from<K: Eq + Hash>(
    table: &mut HashMap<K, Vec<Arc<IndexedImage>>>,
    key: &K,
    indexed: &Arc<IndexedImage>,
) {
    let Some(images) = table.get_mut(key) else {
        return;
    };
    images.retain(|other| !Arc::ptr_eq(other, indexed));
    if images.is_empty() {
        table.remove(key);
    }
}

impl PinnedImage {
    /// A handle to the image that does not keep its content from collection.
    pub fn unpinned(&self) -> Arc<IndexedImage> {
        self.indexed.clone()
    }

    pub fn record(&self) -> &Record {
        &self.indexed.record
    }
}

impl Drop for PinnedImage {
    fn drop(&mut self) {
        self.index.unpin(&self.indexed);
    }
}
