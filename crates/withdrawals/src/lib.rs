//! Which content a cluster has withdrawn, and who still has it.
//!
//! Each controller follows the ImageWithdrawals by itself, and asks [`Withdrawals`] before it keeps,
//! serves or chooses an image. A question costs a look-up in a hash table for each digest, however
//! many withdrawals there are.
//!
//! An image is withdrawn in three cases:
//!
//! 1. A withdrawal names its digest, or that of a manifest which it lists.
//! 2. It is the manifest of one platform of a withdrawn index.
//! 3. It is an index that lists nothing but such manifests.
//!
//! An index that merely shares a platform with a withdrawn one is not. It may be the good release
//! that the bad one was made from.

mod status;
pub mod survey;
#[cfg(test)]
mod tests;

use std::{fmt, sync::Arc};

use controller_kit::{
    Process,
    watch::{Cache, Key, list_if_installed},
};
use kube::{Api, Client, ResourceExt, api::ListParams, core::DeserializeGuard};
pub use kuik_core::api::withdrawal::WITHDRAWN;
use kuik_core::{
    Digest, ImageRef,
    api::{
        failover::ImageCopy,
        withdrawal::{ImageWithdrawal, ImageWithdrawalSpec},
    },
    content::ImageContent,
    record::Record,
};
use oci_registry::{Content, Manifest};
use tokio::sync::watch;

pub use self::status::set_condition;

/// An ImageWithdrawal with its digests parsed. Its `Display` is a clause for people.
#[derive(Debug)]
pub struct Withdrawal {
    /// The resource.
    pub object: ImageWithdrawal,
    /// The digest that it names.
    pub digest: Digest,
    /// The manifests of that index, as far as they are known.
    pub manifests: Vec<Digest>,
}

impl Withdrawal {
    /// Gives `None` for an object without a digest, which only an edited definition admits.
    pub fn of(object: ImageWithdrawal) -> Option<Self> {
        let Some(digest) = object.spec.digest() else {
            tracing::warn!("ImageWithdrawal {} names no digest", object.name_any());
            return None;
        };
        let listed = object.status.iter().flat_map(|status| &status.manifests);
        Some(Self {
            digest,
            manifests: listed.filter_map(|digest| digest.parse().ok()).collect(),
            object,
        })
    }

    /// The digest that it names, and those of its manifests.
    pub fn digests(&self) -> Vec<Digest> {
        let mut digests = self.manifests.clone();
        digests.push(self.digest.clone());
        digests
    }
}

impl fmt::Display for Withdrawal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = self.object.name_any();
        let reason = &self.object.spec.reason;
        write!(f, "it is withdrawn by ImageWithdrawal {name}: {reason}")
    }
}

/// Why a withdrawn image is refused.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{message}")]
pub struct Withdrawn {
    /// The digest that the withdrawal names.
    pub digest: Digest,
    message: String,
}

impl From<&Withdrawal> for Withdrawn {
    fn from(withdrawal: &Withdrawal) -> Self {
        Self {
            digest: withdrawal.digest.clone(),
            message: withdrawal.to_string(),
        }
    }
}

/// Fails if a question to [`Withdrawals`] has found one.
pub fn refuse_withdrawn(withdrawal: Option<Arc<Withdrawal>>) -> Result<(), Withdrawn> {
    match withdrawal {
        Some(withdrawal) => Err(withdrawal.as_ref().into()),
        None => Ok(()),
    }
}

/// All withdrawals. Clones share them.
#[derive(Clone)]
pub struct Withdrawals {
    /// The cluster's own.
    pub declared: Cache<Withdrawal, Digest>,
    /// Those that the image cache has found in its store, and that this cluster may not have.
    pub recorded: Cache<Withdrawal, Digest>,
}

impl Default for Withdrawals {
    fn default() -> Self {
        Self {
            declared: Cache::indexed(Withdrawal::digests),
            recorded: Cache::indexed(Withdrawal::digests),
        }
    }
}

/// Ways to learn of withdrawals.
impl Withdrawals {
    /// Follows the cluster's. There are none while the kind is not installed.
    pub fn watch(&self, process: &Process) {
        self.declared.watch_if_installed(process, Withdrawal::of);
    }

    /// Like [`Self::watch`], for a controller that may run under the role of the tool it replaces.
    pub fn watch_if_allowed(&self, process: &Process) {
        let keep = |guarded: DeserializeGuard<ImageWithdrawal>| {
            let warn = |error: &_| tracing::warn!("skipping an ImageWithdrawal: {error}");
            Withdrawal::of(guarded.0.inspect_err(warn).ok()?)
        };
        let declared = self.declared.clone();
        let watch = declared.watching_if_allowed(process.client.clone(), (), keep);
        process.spawn("imagewithdrawals", watch);
    }

    /// Reads the cluster's once.
    pub async fn list(client: &Client) -> kube::Result<Self> {
        let api = Api::all(client.clone());
        let listed = list_if_installed(&api, &ListParams::default(), Withdrawal::of).await?;
        Ok(Self::of(listed.unwrap_or_default()))
    }

    /// Just these.
    pub fn of(withdrawals: impl IntoIterator<Item = Withdrawal>) -> Self {
        let keyed = |withdrawal: Withdrawal| (Key::of(&withdrawal.object), withdrawal);
        let this = Self::default();
        this.declared.preload(withdrawals.into_iter().map(keyed));
        this
    }

    /// Adds a withdrawal of one digest, for a test of those who ask.
    pub fn add(&self, digest: &Digest, reason: &str) {
        let spec = ImageWithdrawalSpec {
            image: digest.to_string(),
            reason: reason.into(),
        };
        let object = ImageWithdrawal::new(digest.short_hex(), spec);
        let key = Key::of(&object);
        let withdrawal = Withdrawal::of(object).map(|withdrawal| (key, withdrawal));
        self.declared.preload(withdrawal);
    }

    /// Calls `listener` when other content is withdrawn than before.
    pub fn on_change(&self, listener: impl Fn() + Clone + Send + Sync + 'static) {
        for cache in [&self.declared, &self.recorded] {
            let listener = listener.clone();
            cache.on_change(move |_, old, new| {
                if old.map(Withdrawal::digests) != new.map(Withdrawal::digests) {
                    listener();
                }
            });
        }
    }

    /// The same as a channel, which gathers the changes that come while its reader is busy.
    pub fn changes(&self) -> watch::Receiver<()> {
        let (sender, receiver) = watch::channel(());
        self.on_change(move || sender.send_replace(()));
        receiver
    }
}

/// Each question gives a withdrawal that covers the image, if there is one.
impl Withdrawals {
    /// Whether nothing is withdrawn.
    pub fn is_empty(&self) -> bool {
        self.declared.len() == 0 && self.recorded.len() == 0
    }

    fn having(&self, digest: &Digest) -> impl Iterator<Item = Arc<Withdrawal>> + use<> {
        let declared = self.declared.find(digest).into_iter();
        declared.chain(self.recorded.find(digest))
    }

    /// For what a name stands for.
    pub fn of_digest(&self, root: &Digest) -> Option<Arc<Withdrawal>> {
        self.having(root).next()
    }

    /// For an image that is named by its digest. A tag alone tells nothing.
    pub fn of_name(&self, image: &ImageRef) -> Option<Arc<Withdrawal>> {
        self.of_digest(image.digest()?)
    }

    /// For a manifest that is reached through an index, which may be a good one.
    pub fn of_child(&self, child: &Digest) -> Option<Arc<Withdrawal>> {
        self.having(child)
            .find(|withdrawal| withdrawal.digest == *child)
    }

    fn of_index(&self, root: &Digest, children: &[&Digest]) -> Option<Arc<Withdrawal>> {
        let lists_all = |withdrawal: &Arc<Withdrawal>| {
            let listed = &withdrawal.manifests;
            children.iter().all(|child| listed.contains(child))
        };
        self.of_digest(root)
            .or_else(|| children.iter().find_map(|child| self.of_child(child)))
            .or_else(|| self.having(children.first()?).find(lists_all))
    }

    /// For the manifest or the index that a name stands for.
    pub fn of_manifest(&self, root: &Manifest) -> Option<Arc<Withdrawal>> {
        self.of_index(&root.digest, &platform_manifests(root))
    }

    /// For what a repository has under a name.
    pub fn of_content(&self, content: &ImageContent) -> Option<Arc<Withdrawal>> {
        let with_platform = content.platforms.iter().map(|(_, digest)| digest);
        let mut children: Vec<_> = with_platform.chain(&content.without_platform).collect();
        children.retain(|child| **child != content.digest);
        self.of_index(&content.digest, &children)
    }

    /// For a stored image. A record does not tell platforms from attachments, so the third case
    /// takes [`Self::of_manifest`].
    pub fn of_record(&self, record: &Record) -> Option<Arc<Withdrawal>> {
        if self.is_empty() {
            return None;
        }
        let mut children = record.manifests.keys().chain(record.skipped.keys());
        self.of_digest(&record.root)
            .or_else(|| children.find_map(|child| self.of_child(child)))
    }

    /// For a copy in a mirror, or a signature beside one.
    pub fn of_copy(&self, copy: &ImageCopy) -> Option<Arc<Withdrawal>> {
        let mut digests = copy.content_digests();
        digests.find_map(|digest| self.of_digest(&digest))
    }
}

/// The entries of an index that a node might run. A plain manifest has none.
pub fn platform_manifests(root: &Manifest) -> Vec<&Digest> {
    let Content::Index(children) = &root.content else {
        return Vec::new();
    };
    let runnable = children.iter().filter(|child| child.attests().is_none());
    runnable.map(|child| &child.descriptor.digest).collect()
}
