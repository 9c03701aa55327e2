//! The entries of an index that its copy goes without. A registry takes no index that lists a manifest
//! which it lacks, so the copy then gets an index of its own, with another digest.

use kuik_core::{Digest, Platform, Reference, record::Attached, text::some_of};
use oci_registry::{Child, Content, Error, Manifest, Remote};
use serde_json::Value;

use super::error::FillError;

/// Each entry by the reason for which it is left out.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Omitted {
    /// These are of none of `spec.fill.platforms`.
    unwanted: Vec<Digest>,
    /// The image's own registry lacks these.
    pub missing: Vec<Digest>,
    /// The mirror refuses these, since their layers have URLs.
    pub refused: Vec<Digest>,
}

fn children(root: &Manifest) -> &[Child] {
    match &root.content {
        Content::Index(children) => children,
        Content::Image { .. } => &[],
    }
}

impl Omitted {
    /// What `root` has for other platforms than `wanted`. With none wanted, that is nothing.
    pub fn for_platforms(root: &Manifest, wanted: &[Platform]) -> Self {
        let is_unwanted = |child: &&Child| {
            !wanted.is_empty()
                && child.attests().is_none()
                && !wanted.iter().any(|platform| child.serves(platform))
        };
        let unwanted = children(root).iter().filter(is_unwanted);
        Self {
            unwanted: unwanted
                .map(|child| child.descriptor.digest.clone())
                .collect(),
            ..Self::default()
        }
    }

    fn contains(&self, digest: &Digest) -> bool {
        [&self.unwanted, &self.missing, &self.refused]
            .iter()
            .any(|digests| digests.contains(digest))
    }

    /// The entries that stay. An attestation goes with the image that it is about.
    fn rest<'a>(&self, root: &'a Manifest) -> Vec<&'a Child> {
        let stays = |child: &&Child| {
            !self.contains(&child.descriptor.digest)
                && !child.attests().is_some_and(|image| self.contains(&image))
        };
        children(root).iter().filter(stays).collect()
    }

    /// Whether something that can be run stays.
    pub fn leaves_an_image(&self, root: &Manifest) -> bool {
        self.rest(root)
            .iter()
            .any(|child| child.attests().is_none())
    }

    /// What the mirror is given for `root`.
    pub fn cut(&self, root: &Manifest) -> Result<Manifest, FillError> {
        let rest = self.rest(root);
        if rest.len() == children(root).len() {
            return Ok(root.clone());
        }
        if !self.leaves_an_image(root) {
            return Err(FillError::NothingLeft);
        }
        let stays = |digest: &Digest| rest.iter().any(|child| child.descriptor.digest == *digest);
        without_children(root, |digest| !stays(digest))
    }

    /// Adds the entries that the image's registry lacks. This sends only HEADs.
    pub async fn add_missing(&mut self, upstream: &Remote, root: &Manifest) -> Result<(), Error> {
        for child in self.rest(root) {
            if !has_manifest(upstream, &child.descriptor.digest).await? {
                self.missing.push(child.descriptor.digest.clone());
            }
        }
        Ok(())
    }

    /// What the source did not ask to go without, as a sentence for its status.
    pub fn message(&self) -> Option<String> {
        let mut parts = Vec::new();
        if !self.missing.is_empty() {
            let missing = some_of(&self.missing, 5);
            parts.push(format!("{missing}, which the original's registry lacks"));
        }
        if !self.refused.is_empty() {
            parts.push(format!(
                "{}, which the mirror refuses since its layers have URLs (distribution takes such with \
                 its setting validation.manifests.urls.allow)",
                some_of(&self.refused, 5)
            ));
        }
        (!parts.is_empty()).then(|| {
            let parts = parts.join(", and ");
            format!("its index lists {parts}, so the copy has the rest under another digest")
        })
    }
}

pub async fn has_manifest(remote: &Remote, digest: &Digest) -> Result<bool, Error> {
    let finding = remote.find(&Reference::Digest(digest.clone())).await;
    Ok(finding.into_answer()?.is_some())
}

/// An index with fewer entries.
pub fn without_children(
    index: &Manifest,
    is_omitted: impl Fn(&Digest) -> bool,
) -> Result<Manifest, FillError> {
    let mut json: Value = serde_json::from_slice(&index.bytes).unwrap_or_default();
    if let Some(Value::Array(children)) = json.get_mut("manifests") {
        children.retain(|child| Attached::digest(child).is_some_and(|digest| !is_omitted(&digest)));
    }
    let bytes = json.to_string();
    Manifest::parse(Digest::of(&bytes), Some(index.media_type), bytes.into())
        .map_err(FillError::Read)
}
