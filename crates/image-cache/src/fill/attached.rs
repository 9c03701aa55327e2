//! Adds signatures and attestations to an image's record, each on its own. A broken one costs no
//! other, and never fails its image.

use kuik_core::{
    Digest,
    record::{Attached, Record},
};
use oci_registry::{
    Child, Error, GatherError,
    attachments::{self, Discovery},
};

use crate::fill::{manifests::Manifests, resolve::Resolved};

/// What is attached to `image`, and to each of its platforms. `earlier` is what the stored copy has.
pub async fn discover(source: &Manifests<'_>, image: &Record, earlier: &Attached) -> Discovery {
    let manifests: Vec<_> = image.manifests.keys().cloned().collect();
    attachments::discover(source, &image.root, &manifests, earlier).await
}

/// The image with those of its build attestations and of `wanted` that can be had, and the first
/// error that is worth another try.
///
/// An attachment is left out unless each of its blobs `is_obtainable`. A tag whose new content is
/// left out keeps what it had in `earlier`.
pub async fn include(
    source: &Manifests<'_>,
    image: Resolved,
    wanted: &Attached,
    earlier: &Attached,
    is_obtainable: impl Fn(&Digest) -> bool,
) -> (Resolved, Option<Error>) {
    let build_attestations = image.build_attestations.clone();
    let mut assembly = Assembly {
        source,
        image,
        is_obtainable,
        failure: None,
    };
    let mut attached = Attached {
        left_out: wanted.left_out.clone(),
        ..Attached::default()
    };

    for (tag, digest) in &wanted.tags {
        for candidate in [Some(digest), earlier.tags.get(tag)].into_iter().flatten() {
            if assembly.add(candidate).await {
                attached.tags.insert(tag.clone(), candidate.clone());
                break;
            }
        }
    }
    for (subject, descriptors) in &wanted.referrers {
        for descriptor in descriptors {
            if let Some(digest) = Attached::digest(descriptor)
                && assembly.add(&digest).await
            {
                let included = attached.referrers.entry(subject.clone()).or_default();
                included.push(descriptor.clone());
            }
        }
    }
    for digest in &build_attestations {
        assembly.add(digest).await;
    }

    assembly.image.record.attached = attached;
    (assembly.image, assembly.failure)
}

struct Assembly<'a, F> {
    source: &'a Manifests<'a>,
    image: Resolved,
    is_obtainable: F,
    failure: Option<Error>,
}

impl<F: Fn(&Digest) -> bool> Assembly<'_, F> {
    /// Adds a manifest with all that is below it, or else nothing. Tells whether it is there now.
    async fn add(&mut self, digest: &Digest) -> bool {
        if self.image.record.manifests.contains_key(digest) {
            return true;
        }
        match self.try_to_add(digest).await {
            Ok(is_added) => return is_added,
            // Mirrors often leave attachments behind.
            Err(GatherError::Fetch(Error::NotFound { .. })) => {}
            Err(GatherError::Fetch(error)) => self.failure = self.failure.take().or(Some(error)),
            Err(why @ GatherError::TooLarge(_)) => {
                tracing::warn!("leaving the attachment {digest} out: {why}")
            }
        }
        false
    }

    async fn try_to_add(&mut self, digest: &Digest) -> Result<bool, GatherError> {
        let source = self.source;
        let every_child = |children| (children, Vec::new());
        let fetch = |child: Child| async move {
            match source.get(&child.descriptor.digest).await {
                Err(Error::NotFound { .. }) => Ok(None),
                fetched => fetched.map(Some),
            }
        };
        let mut record = self.image.record.clone();
        let root = source.get(digest).await?;
        let manifests = oci_registry::gather(&mut record, root, every_child, fetch).await?;

        let is_there =
            |blob| self.image.record.blobs.contains_key(blob) || (self.is_obtainable)(blob);
        if !record.blobs.keys().all(is_there) {
            return Ok(false);
        }
        self.image.record = record;
        self.image.manifests.extend(manifests);
        Ok(true)
    }
}
