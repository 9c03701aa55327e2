//! Tells which entries of a layout's index are images, and what each is called.
//!
//! | writer | its entries |
//! |---|---|
//! | kuik, Docker, crane with `--annotate-ref` | images, each with its whole name |
//! | skopeo, crane | images, each with a tag or with no name |
//! | oras | the same, and beside them each platform's manifest and each referrer |

use std::collections::HashSet;

use anyhow::{bail, ensure};
use kuik_core::{Digest, ImageRef, record::Attached, text::some_of};
use oci_registry::Content;
use serde_json::{Value, json};

use super::layout::{Entry, Extras, Layout, Name};

/// An image to import.
pub struct ListedImage {
    pub image: ImageRef,
    pub root: Digest,
    pub media_type: Option<String>,
    /// A layout that another tool wrote has none.
    pub extras: Option<Extras>,
}

/// The entries of a layout, by what they are.
pub struct Entries {
    images: Vec<Entry>,
    /// The signatures and other attachments that are entries of their own.
    attached: Attached,
}

impl Entries {
    pub fn read(layout: &Layout) -> anyhow::Result<Self> {
        let mut images = Vec::new();
        let mut attached = Attached::default();
        let mut children = HashSet::new();
        for entry in layout.entries()? {
            if let Name::Whole(_) = entry.name {
                images.push(entry);
                continue;
            }
            let manifest = layout.manifest(&entry.root, entry.media_type.as_deref())?;
            if let Content::Index(listed) = &manifest.content {
                children.extend(listed.iter().map(|child| child.descriptor.digest.clone()));
            }
            let json: Value = serde_json::from_slice(&manifest.bytes)?;
            match (&entry.name, Attached::digest(&json["subject"])) {
                (Name::Tag(tag), _) if Attached::subject(tag).is_some() => {
                    attached.tags.insert(tag.clone(), entry.root);
                }
                (_, Some(subject)) => {
                    let descriptor = json!({
                        "mediaType": manifest.media_type,
                        "digest": entry.root,
                        "size": manifest.bytes.len(),
                        "artifactType": json.get("artifactType").unwrap_or(&json["config"]["mediaType"]),
                        "annotations": json.get("annotations").unwrap_or(&json!({})),
                    });
                    attached
                        .referrers
                        .entry(subject)
                        .or_default()
                        .push(descriptor);
                }
                _ => images.push(entry),
            }
        }
        images.retain(|entry| entry.name != Name::None || !children.contains(&entry.root));
        Ok(Self { images, attached })
    }

    /// The images that were named, or else all that the layout has.
    pub fn choose(&self, named: &[ImageRef]) -> anyhow::Result<Vec<ListedImage>> {
        ensure!(!self.images.is_empty(), "the layout has no image");
        if named.is_empty() {
            return self.images.iter().map(under_own_name).collect();
        }
        let is_alone = named.len() == 1 && self.images.len() == 1;
        let mut chosen = Vec::new();
        let mut guessed = HashSet::new();
        for image in named.iter().map(ImageRef::pulled) {
            let fits = |entry: &&Entry| match (&entry.name, image.digest()) {
                (Name::Whole(name), _) => *name == image,
                (_, Some(digest)) => entry.root == *digest,
                (Name::Tag(tag), None) => image.tag() == Some(tag) || is_alone,
                (Name::None, None) => is_alone,
            };
            let fitting: Vec<_> = self.images.iter().filter(fits).collect();
            let Some(entry) = fitting
                .iter()
                .find(|entry| matches!(entry.name, Name::Whole(_)))
                .or(fitting.first())
            else {
                let names = self.images.iter().map(|entry| entry.describe());
                bail!(
                    "the layout does not have {image}, but {}",
                    some_of(names, 5)
                );
            };
            // One tag would otherwise give the same content to two repositories.
            if !matches!(entry.name, Name::Whole(_)) && image.digest().is_none() {
                ensure!(
                    guessed.insert((&entry.root, image.tag().map(str::to_owned))),
                    "the layout has one entry for {image} and another name; import each on its own"
                );
            }
            chosen.push(listed(entry, image));
        }
        Ok(chosen)
    }

    /// What the layout has attached to any of an image's `manifests`.
    pub fn attached_to(&self, manifests: &[Digest]) -> Attached {
        self.attached.only_of(manifests)
    }
}

fn under_own_name(entry: &Entry) -> anyhow::Result<ListedImage> {
    let Name::Whole(image) = &entry.name else {
        bail!(
            "the layout has no whole name for {}; give that after the path, as pods name the image",
            entry.describe()
        );
    };
    Ok(listed(entry, image.clone()))
}

fn listed(entry: &Entry, image: ImageRef) -> ListedImage {
    ListedImage {
        image,
        root: entry.root.clone(),
        media_type: entry.media_type.clone(),
        extras: entry.extras.clone(),
    }
}
