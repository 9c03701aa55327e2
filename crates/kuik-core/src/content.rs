//! What a repository has under a name, and whether that may stand in for what pods run.

use std::collections::{BTreeMap, BTreeSet};

use crate::{
    Digest, Platform,
    api::failover::{ImageCopy, SourceStatus},
};

/// How many platforms of one index a status lists.
const MAX_PLATFORMS_ON_STATUS: usize = 32;

/// What a repository has under a name.
#[derive(Clone, Debug, PartialEq)]
pub struct ImageContent {
    /// The digest of its root.
    pub digest: Digest,
    /// The manifest for each platform, in the order of its index.
    pub platforms: Vec<(Platform, Digest)>,
    /// The manifests that state no platform.
    pub without_platform: Vec<Digest>,
}

/// Why an image is of no use.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Mismatch {
    /// It lacks this platform.
    #[error("it has nothing for {0}")]
    Platform(Platform),
    /// It is an index that leads to no image.
    #[error("its index lists no image")]
    Empty,
    /// It has this digest, and pods run another.
    #[error(
        "it has other content ({0}) than the running pods or the original; set \
         allowDifferentContent to accept that"
    )]
    Content(Digest),
}

/// What a source asks of an alternate.
pub struct Requirements<'a> {
    /// Whether any content will do.
    pub allows_different_content: bool,
    /// The source's record of the alternate, if that is one of its copies.
    pub copy: Option<&'a ImageCopy>,
    /// The platform of the pod's node, if it has one.
    pub platform: Option<&'a Platform>,
    /// What pods run under the original name. With none, any content will do.
    pub running: &'a [ImageContent],
}

impl ImageContent {
    /// A digest with nothing known of what it consists of.
    pub fn bare(digest: Digest) -> Self {
        Self {
            digest,
            platforms: Vec::new(),
            without_platform: Vec::new(),
        }
    }

    /// What a source has noted of an index before the outage, if it has.
    pub fn from_status(digest: &Digest, status: &SourceStatus) -> Option<Self> {
        let platforms = status.indexes.get(digest.as_str())?.iter();
        let parsed = platforms
            .filter_map(|(platform, digest)| Some((platform.parse().ok()?, digest.parse().ok()?)));
        Some(Self {
            platforms: parsed.collect(),
            ..Self::bare(digest.clone())
        })
    }

    /// The manifest of each platform. Where an index has several, the first counts, as on a node.
    pub fn to_status(&self) -> BTreeMap<String, String> {
        self.platforms
            .iter()
            .rev()
            .take(MAX_PLATFORMS_ON_STATUS)
            .map(|(platform, digest)| (platform.to_string(), digest.to_string()))
            .collect()
    }

    /// The manifest that a node of `platform` would pull.
    pub fn manifest_for(&self, platform: &Platform) -> Option<&Digest> {
        self.platforms
            .iter()
            .find(|(offered, _)| platform.accepts(offered))
            .map(|(_, digest)| digest)
    }

    /// The manifests that nodes of these platforms would pull, or any node if none is given. It
    /// fails if there is none at all.
    pub fn manifests_for(&self, platforms: &[Platform]) -> Result<BTreeSet<&Digest>, Mismatch> {
        // An image that states no platform is pulled by every node.
        let manifests: BTreeSet<_> = if self.platforms.is_empty() {
            self.without_platform.iter().collect()
        } else if platforms.is_empty() {
            self.platforms.iter().map(|(_, digest)| digest).collect()
        } else {
            let chosen = platforms.iter().map(|platform| self.manifest_for(platform));
            chosen.flatten().collect()
        };
        if !manifests.is_empty() {
            return Ok(manifests);
        }
        Err(match platforms.iter().min() {
            Some(platform) => Mismatch::Platform(platform.clone()),
            None => Mismatch::Empty,
        })
    }

    /// Like [`Self::from_status`], with only the digest where the status does not have the index.
    pub fn as_known_to(digest: &Digest, status: &SourceStatus) -> Self {
        Self::from_status(digest, status).unwrap_or_else(|| Self::bare(digest.clone()))
    }

    /// Whether a pod would get from this what it runs now, or what its source accepts in place of
    /// that.
    pub fn qualifies(&self, wanted: &Requirements) -> Result<(), Mismatch> {
        let mut ours = None;
        if let Some(platform) = wanted.platform
            && !self.platforms.is_empty()
        {
            let missing = || Mismatch::Platform(platform.clone());
            ours = Some(self.manifest_for(platform).ok_or_else(missing)?);
        }
        let stands_for = |running: &Self| {
            let theirs = wanted
                .platform
                .and_then(|platform| running.manifest_for(platform))
                .unwrap_or(&running.digest);
            running.digest == self.digest
                || ours == Some(theirs)
                || wanted
                    .copy
                    .is_some_and(|copy| copy.can_stand_in(&self.digest, &running.digest))
        };
        if wanted.allows_different_content
            || wanted.running.is_empty()
            || wanted.running.iter().any(stands_for)
        {
            return Ok(());
        }
        Err(Mismatch::Content(self.digest.clone()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn index(name: &str, children: &[(&str, &str)]) -> ImageContent {
        let platforms = children
            .iter()
            .map(|(platform, child)| (platform.parse().unwrap(), Digest::of(child)))
            .collect();
        ImageContent {
            platforms,
            ..ImageContent::bare(Digest::of(name))
        }
    }

    fn judge(
        offered: &ImageContent,
        platform: &str,
        running: &ImageContent,
    ) -> Result<(), Mismatch> {
        let wanted = Requirements {
            allows_different_content: false,
            copy: None,
            platform: Some(&platform.parse().unwrap()),
            running: std::slice::from_ref(running),
        };
        offered.qualifies(&wanted)
    }

    #[test]
    fn an_image_without_a_platform_serves_any_node() {
        let plain = index("plain", &[]);
        assert_eq!(judge(&plain, "arm64", &plain), Ok(()));
    }

    #[test]
    fn an_index_without_platforms_is_judged_by_its_children() {
        let amd64 = ["amd64".parse().unwrap()];
        let mut content = index("index", &[]);
        assert!(content.manifests_for(&amd64).is_err());
        let child = Digest::of("child");
        content.without_platform.push(child.clone());
        assert_eq!(content.manifests_for(&amd64), Ok([&child].into()));
    }

    #[test]
    fn a_partial_copy_is_the_same_content_for_the_platforms_that_it_has() {
        let original = index("all", &[("amd64", "x"), ("arm64", "y")]);
        let copy = index("some", &[("amd64", "x")]);
        assert_eq!(judge(&copy, "amd64", &original), Ok(()));
        assert_eq!(
            judge(&copy, "amd64", &index("x", &[])),
            Ok(()),
            "CRI-O reports the platform's manifest"
        );
        assert_eq!(
            judge(&copy, "arm64", &original),
            Err(Mismatch::Platform("arm64".parse().unwrap()))
        );
        assert_eq!(
            judge(&copy, "amd64", &index("all", &[])),
            Err(Mismatch::Content(copy.digest.clone())),
            "unproven"
        );
        let other = index("other", &[("amd64", "z")]);
        assert_eq!(
            judge(&other, "amd64", &original),
            Err(Mismatch::Content(other.digest.clone()))
        );
    }
}
