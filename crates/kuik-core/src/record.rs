//! The cache's description of one image. Its JSON is part of the store's format, and of an
//! export's.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{Digest, ImageRef, Platform, Repo};

/// Everything that an image consists of.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Record {
    /// Its name.
    pub image: ImageRef,
    /// What that name resolves to.
    pub root: Digest,
    /// Its indexes and manifests, and those of what is attached to it.
    pub manifests: BTreeMap<Digest, ManifestEntry>,
    /// Configurations and layers, with their sizes.
    pub blobs: BTreeMap<Digest, u64>,
    /// Children of an index that were not fetched, with the platform that they were passed over
    /// for.
    pub skipped: BTreeMap<Digest, Option<String>>,
    /// When it was fetched.
    pub stored_at: Time,
    /// Who may have it.
    #[serde(default)]
    pub visibility: Visibility,
    /// The equivalent repository that it came from, while its own was down.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub source: Option<Repo>,
    /// Its signatures and attestations.
    #[serde(default)]
    pub attached: Attached,
    /// This is set if it came from a node, because upstream could not supply it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub node_copy: Option<Box<NodeCopy>>,
}

/// What is known of an image that came from a node.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct NodeCopy {
    /// The node that sent its manifest.
    pub node: String,
    /// The namespaces whose pods may have it.
    pub namespaces: BTreeSet<String>,
    /// Whether its digest was known before: from its name, from upstream, or from a lost copy.
    pub is_confirmed: bool,
}

/// A stored index or manifest.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ManifestEntry {
    /// What it is served as.
    pub media_type: Arc<str>,
    /// Its length.
    pub size: u64,
}

/// Who may have an image, the most open first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Visibility {
    /// Upstream gives it to anyone.
    Public,
    /// The record does not say. Until upstream has been asked, any node that runs a pod of its
    /// repository may.
    #[default]
    Unchecked,
    /// Upstream wants credentials for it.
    Private,
}

/// The manifests that are about an image, in the two ways that registries link them.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Attached {
    /// Tags that spell their subject's digest, such as `sha256-<hex>.sig`.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub tags: BTreeMap<String, Digest>,
    /// By subject: the descriptors of its referrers, as upstream listed them.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub referrers: BTreeMap<Digest, Vec<Value>>,
    /// By subject: how many more referrers upstream has listed, past the limits of their number and
    /// size.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub left_out: BTreeMap<Digest, usize>,
}

/// What follows the subject's digest in a tag: nothing for a list of referrers, or one of cosign's
/// suffixes.
pub const TAG_SUFFIXES: [&str; 4] = ["", ".sig", ".att", ".sbom"];

impl Attached {
    /// What of this is attached to any of `subjects`.
    pub fn only_of(&self, subjects: &[Digest]) -> Self {
        let is_wanted = |tag: &str| {
            let mut starts = subjects.iter().map(|subject| Self::tag(subject, ""));
            starts.any(|start| tag.starts_with(&start))
        };
        let mut attached = self.clone();
        attached.tags.retain(|tag, _| is_wanted(tag));
        attached
            .referrers
            .retain(|subject, _| subjects.contains(subject));
        attached
            .left_out
            .retain(|subject, _| subjects.contains(subject));
        attached
    }

    /// The tag under which something is attached to `subject`.
    pub fn tag(subject: &Digest, suffix: &str) -> String {
        format!("{}-{}{suffix}", subject.algorithm(), &subject.hex()[..64])
    }

    /// The digest that such a tag spells.
    pub fn subject(tag: &str) -> Option<Digest> {
        let (hex, suffix) = tag.strip_prefix("sha256-")?.split_at_checked(64)?;
        if !TAG_SUFFIXES.contains(&suffix) {
            return None;
        }
        format!("sha256:{hex}").parse().ok()
    }

    /// The digest in a referrer's descriptor.
    pub fn digest(descriptor: &Value) -> Option<Digest> {
        descriptor["digest"].as_str()?.parse().ok()
    }

    /// Every manifest that is attached.
    pub fn roots(&self) -> impl Iterator<Item = Digest> {
        let tagged = self.tags.values().cloned();
        let referrers = self.referrers.values().flatten().filter_map(Self::digest);
        tagged.chain(referrers)
    }
}

impl Record {
    /// A private image of which nothing is listed yet. The time is cut to the precision that it is
    /// stored with.
    pub fn new(image: ImageRef, root: Digest, now: Timestamp) -> Self {
        Self {
            image,
            root,
            manifests: BTreeMap::new(),
            blobs: BTreeMap::new(),
            skipped: BTreeMap::new(),
            stored_at: Time(crate::duration::whole_second(now)),
            visibility: Visibility::Private,
            source: None,
            attached: Attached::default(),
            node_copy: None,
        }
    }

    /// Whether only a node has said what its tag means.
    pub fn is_unconfirmed(&self) -> bool {
        self.node_copy
            .as_ref()
            .is_some_and(|copy| !copy.is_confirmed)
    }

    /// The repository that the bytes came from, which is the one to ask who may have them.
    pub fn origin(&self) -> &Repo {
        self.source.as_ref().unwrap_or(self.image.repo())
    }

    /// Every file that the image needs, with its size.
    pub fn content(&self) -> impl Iterator<Item = (&Digest, u64)> {
        let manifests = self
            .manifests
            .iter()
            .map(|(digest, entry)| (digest, entry.size));
        manifests.chain(self.blobs.iter().map(|(digest, size)| (digest, *size)))
    }

    /// The sum of those sizes.
    pub fn size(&self) -> u64 {
        self.content()
            .fold(0, |sum, (_, size)| sum.saturating_add(size))
    }

    /// Whether everything that upstream offered for `platforms` was fetched.
    pub fn covers(&self, platforms: &[Platform]) -> bool {
        let mut passed_over = self
            .skipped
            .values()
            .flatten()
            .filter_map(|platform| platform.parse().ok());
        !passed_over.any(|offered| platforms.iter().any(|wanted| wanted.accepts(&offered)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tag_spells_its_subject() {
        let subject = Digest::of("image");
        for suffix in TAG_SUFFIXES {
            assert_eq!(
                Attached::subject(&Attached::tag(&subject, suffix)),
                Some(subject.clone())
            );
        }
        for tag in [
            "latest",
            "sha256-abc.sig",
            &Attached::tag(&subject, "-debug"),
        ] {
            assert_eq!(Attached::subject(tag), None, "{tag}");
        }
    }
}
