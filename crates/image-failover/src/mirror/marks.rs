//! The tags by which a copy is recognised from the mirror alone.
//!
//! Beside each tag that a source writes, it points a second tag at the same manifest. The name of that
//! *mark* follows from the tag and from the repository that it is a copy of. Whoever else writes the
//! tag leaves the mark behind, so the tag is a copy for as long as the two agree.
//!
//! Two tags cannot be moved at once. So a third, the next mark, announces what a tag is about to
//! stand for.

use kuik_core::{
    Digest, ImageRef, Reference,
    api::failover::ImageCopy,
    mirror_tags::{Mark, pinned_tag},
};
use oci_registry::Manifest;

use super::{destination::Mirror, error::FillError, ownership};

/// The tag of a pinned image spells its digest, and so is its own mark.
fn is_self_marked(name: &ImageRef, digest: &Digest) -> bool {
    name.tag() == Some(&pinned_tag(digest))
}

impl Mirror<'_> {
    /// Takes up a tag that stands for `found`, if the mirror shows it to be a copy from where `next`
    /// is from. Tells whether the tag is the source's now.
    pub async fn recognise(
        &self,
        name: &ImageRef,
        found: &Digest,
        next: &ImageCopy,
    ) -> Result<bool, FillError> {
        let earlier = self.records.get(name);
        if ownership::is_ours(earlier.as_ref(), found) {
            return Ok(true);
        }
        let has_mark = async |mark: Mark| {
            let marked = self.look_up(&mark.of(name, &next.from)).await?;
            Ok::<_, FillError>(marked.as_ref() == Some(found))
        };
        if !(is_self_marked(name, found)
            || has_mark(Mark::Current).await?
            || has_mark(Mark::Next).await?)
        {
            return Ok(false);
        }
        // What it was made of is not known, so it stands for nothing else.
        let recognised = ImageCopy {
            from: next.from.clone(),
            attached_to: next.attached_to.clone(),
            digest: Some(found.to_string()),
            ..ImageCopy::default()
        };
        self.records.set(name, &recognised)?;
        Ok(true)
    }

    /// Points a mark of `name` at a manifest.
    pub async fn write_mark(
        &self,
        mark: Mark,
        name: &ImageRef,
        from: &str,
        manifest: &Manifest,
    ) -> Result<(), FillError> {
        if is_self_marked(name, &manifest.digest) {
            return Ok(());
        }
        self.push_manifest(&mark.of(name, from), manifest).await
    }

    /// Mends the mark of a tag of ours that stands for `found`. A write may have been cut short, and
    /// an earlier release wrote no marks.
    pub async fn ensure_mark(
        &self,
        name: &ImageRef,
        from: &str,
        found: &Digest,
    ) -> Result<(), FillError> {
        if is_self_marked(name, found)
            || self.look_up(&Mark::Current.of(name, from)).await?.as_ref() == Some(found)
        {
            return Ok(());
        }
        let manifest = self
            .remote()
            .await?
            .manifest(&Reference::Digest(found.clone()))
            .await;
        self.write_mark(
            Mark::Current,
            name,
            from,
            &manifest.map_err(FillError::Write)?,
        )
        .await
    }
}
